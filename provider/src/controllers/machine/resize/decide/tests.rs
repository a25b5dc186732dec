use capkv_api::quantity::Amount;

use super::*;

const GIB: u64 = 1 << 30;

fn domain(sockets: u32, gibibytes: u64) -> Value {
    json!({ "cpu": { "sockets": sockets }, "memory": { "guest": format!("{gibibytes}Gi") } })
}

fn vm(domain: Value, conditions: Value) -> Arc<VirtualMachine> {
    let vm = json!({ "spec": { "template": { "spec": { "domain": domain } } }, "status": { "conditions": conditions } });
    Arc::new(serde_json::from_value(vm).unwrap())
}

fn vmi(sockets: u32, gibibytes: u64, more: Value) -> Option<Arc<VirtualMachineInstance>> {
    let mut status = json!({ "phase": "Running", "currentCPUTopology": { "sockets": sockets }, "memory": { "guestCurrent": gibibytes * GIB } });
    json_patch::merge(&mut status, &more);
    Some(Arc::new(
        serde_json::from_value(json!({ "status": status })).unwrap(),
    ))
}

fn pending(kinds: &[&str]) -> Value {
    json!({ "conditions": Vec::from_iter(kinds.iter().map(|kind| json!({ "type": kind, "status": "True" }))) })
}

fn capacity(cpus: u64, bytes: u64) -> Option<Capacity> {
    Some(Capacity {
        cpu: Amount(cpus),
        memory: Amount(bytes),
    })
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A worker that is to go from 1 CPU and 1 GiB to 2 of each.
fn asked() -> Facts {
    Facts {
        wanted: domain(2, 2),
        record: None,
        vm: vm(domain(1, 1), json!([])),
        vmi: vmi(1, 1, json!({})),
        limits: Some(ResizeLimits {
            sockets: Some(4),
            memory: Some(4 << 30),
            obstacle: None,
        }),
        migration: Migration::Absent,
        capacity: capacity(1, GIB / 10 * 9),
        quorum: None,
        time_limit: SignedDuration::from_secs(100),
        now: at(0),
    }
}

fn recorded() -> Facts {
    let Some(Action::Record(patch)) = decide(&asked()).action else {
        unreachable!()
    };
    let machine: capkv_api::machine::KubevirtMachine = serde_json::from_value(json!(patch)).unwrap();
    Facts {
        record: Record::of(&machine),
        ..asked()
    }
}

fn edited() -> Facts {
    Facts {
        vm: vm(domain(2, 2), json!([])),
        ..recorded()
    }
}

fn prepared() -> Facts {
    Facts {
        vmi: vmi(1, 1, pending(&["HotVCPUChange", "HotMemoryChange"])),
        ..edited()
    }
}

fn grown() -> Facts {
    Facts {
        vmi: vmi(2, 2, json!({})),
        ..edited()
    }
}

fn member(members: usize, steady: usize, facts: Facts) -> Facts {
    Facts {
        quorum: Some(Quorum {
            members,
            desired: 3,
            steady,
            answers: true,
        }),
        ..facts
    }
}

fn late(facts: Facts) -> Facts {
    Facts {
        now: at(100),
        ..facts
    }
}

/// Out of time, after it has been given a second try.
fn late_again(mut facts: Facts) -> Facts {
    facts.record.as_mut().unwrap().is_renewed = true;
    late(facts)
}

#[test]
fn each_state_has_its_next_step() {
    let moving = json!({ "migrationState": { "completed": false } });
    let restart = json!([{ "type": "RestartRequired", "status": "True", "message": "too many" }]);
    let whole = capacity(2, GIB / 10 * 19);
    for (index, (facts, action, words)) in [
        (
            Facts {
                wanted: domain(1, 1),
                ..asked()
            },
            "None",
            "have the size",
        ),
        (
            Facts {
                wanted: json!({}),
                ..asked()
            },
            "None",
            "have the size",
        ),
        (asked(), "Record", ""),
        (
            Facts {
                wanted: domain(3, 2),
                ..grown()
            },
            "Record",
            "",
        ),
        (recorded(), "Grow", "raising"),
        (
            Facts {
                limits: Some(ResizeLimits::default()),
                ..recorded()
            },
            "DeleteMachine",
            "more sockets",
        ),
        (
            Facts {
                vmi: None,
                ..recorded()
            },
            "None",
            "to run",
        ),
        (edited(), "None", "plug"),
        (
            Facts {
                vmi: vmi(1, 1, pending(&["HotVCPUChange"])),
                ..edited()
            },
            "None",
            "plug",
        ),
        (
            Facts {
                vm: vm(domain(2, 2), restart),
                ..edited()
            },
            "DeleteMachine",
            "RestartRequired: too many",
        ),
        (prepared(), "Migrate", "starting"),
        (
            Facts {
                vmi: vmi(1, 1, moving),
                ..edited()
            },
            "None",
            "to migrate",
        ),
        (
            Facts {
                migration: Migration::Unseen,
                ..prepared()
            },
            "None",
            "to migrate",
        ),
        (
            Facts {
                migration: Migration::OverQuota,
                ..prepared()
            },
            "None",
            "ResourceQuota",
        ),
        (
            Facts {
                migration: Migration::Failed,
                ..prepared()
            },
            "DeleteMachine",
            "migration failed",
        ),
        (
            late(Facts {
                migration: Migration::UnderWay,
                ..prepared()
            }),
            "DeleteMachine",
            "second host",
        ),
        (grown(), "None", "restart its kubelet"),
        (
            Facts {
                capacity: capacity(2, GIB),
                ..grown()
            },
            "None",
            "restart its kubelet",
        ),
        (late(grown()), "DeleteMachine", "restart its kubelet"),
        (
            late(Facts {
                capacity: None,
                ..grown()
            }),
            "None",
            "cannot be seen",
        ),
        (
            late(Facts {
                capacity: whole,
                ..grown()
            }),
            "None",
            "have the size",
        ),
        (member(3, 2, recorded()), "Grow", ""),
        (member(3, 1, recorded()), "None", "other members"),
        (member(3, 1, prepared()), "None", "other members"),
        (member(2, 1, recorded()), "Grow", ""),
        (
            member(3, 1, late_again(recorded())),
            "None",
            "waiting for the other members",
        ),
        (member(3, 2, late(recorded())), "Record", ""),
        (late(prepared()), "Record", ""),
        (late_again(prepared()), "DeleteMachine", "starting a migration"),
        (member(3, 2, late(edited())), "DeleteMachine", "is replaced"),
        (member(2, 1, late(edited())), "DeleteMachine", "is replaced"),
        (member(3, 1, late(edited())), "None", "once all other members"),
        (member(1, 0, late(edited())), "None", "only etcd member"),
    ]
    .into_iter()
    .enumerate()
    {
        let plan = decide(&facts);
        let (planned, message) = (
            format!("{:?}", plan.action),
            plan.verdict.map(|verdict| verdict.message),
        );
        let is_right = planned.trim_start_matches("Some(").starts_with(action);
        assert!(
            is_right && message.as_deref().unwrap_or_default().contains(words),
            "{index}: {planned}, {message:?}"
        );
    }
}

#[test]
fn only_the_fields_that_change_are_edited() {
    let stated = Size {
        sockets: 1,
        memory: GIB,
    };
    let patch = growth(&domain(1, 2), stated);
    assert_eq!(
        patch["spec"]["template"]["spec"]["domain"],
        json!({ "memory": { "guest": "2Gi" } })
    );
}
