use serde_json::{Value, json};

use super::*;

#[derive(Clone, Debug, Default)]
struct World {
    state: &'static str,
    spec: Option<Value>,
    vm_condition: Option<Value>,
    vmi: Option<Value>,
    disk_phase: Option<&'static str>,
    last_error: Option<&'static str>,
}

impl World {
    fn verdict(&self) -> Verdict {
        let status =
            json!({ "printableStatus": self.state, "conditions": Vec::from_iter(&self.vm_condition) });
        let vm = json!({ "spec": self.spec.clone().unwrap_or(json!({})), "status": status });
        let vmi = self.vmi.clone().map(|vmi| serde_json::from_value(vmi).unwrap());
        let disk = |phase| Arc::new(serde_json::from_value(json!({ "status": { "phase": phase } })).unwrap());
        let disks = Vec::from_iter(self.disk_phase.map(disk));
        why_not_ready(
            &serde_json::from_value(vm).unwrap(),
            vmi.as_ref(),
            &disks,
            self.last_error,
        )
    }

    #[track_caller]
    fn assert(&self, severity: Severity, words: &str) {
        let verdict = self.verdict();
        assert!(
            verdict.severity == severity && verdict.message.contains(words),
            "{words}: {verdict:?} for {self:?}"
        );
    }
}

fn at(state: &'static str) -> World {
    World {
        state,
        ..World::default()
    }
}

fn condition(kind: &str, status: &str, reason: &str, message: &str) -> Value {
    json!({ "type": kind, "status": status, "reason": reason, "message": message })
}

fn instance(phase: &str, condition: &Value) -> Option<Value> {
    Some(json!({ "status": { "phase": phase, "nodeName": "rack-1", "conditions": [condition] } }))
}

#[test]
fn kubevirts_cause_is_given_in_every_state() {
    let states = [
        "",
        "Starting",
        "Running",
        "Stopped",
        "Stopping",
        "Provisioning",
        "WaitingForVolumeBinding",
        "ErrorPvcNotFound",
        "DataVolumeError",
        "ErrImagePull",
        "CrashLoopBackOff",
        "Unknown",
    ];
    for world in states.map(at) {
        for reason in [
            "FailedCreate",
            "FailedPvcNotFound",
            "Synchronizing with the Domain failed.",
        ] {
            let error = condition("Synchronized", "False", reason, "the cause");
            let on_instance = World {
                vmi: instance("Pending", &error),
                ..world.clone()
            };
            on_instance.assert(Severity::Problem, "the cause");
            World {
                disk_phase: Some("WaitForFirstConsumer"),
                ..on_instance
            }
            .assert(Severity::Problem, "the cause");
            World {
                vm_condition: Some(error),
                ..world.clone()
            }
            .assert(Severity::Problem, "the cause");
        }
        World {
            last_error: Some("the cause"),
            ..world
        }
        .assert(Severity::Problem, "last error: the cause");
    }
}

#[test]
fn other_states_are_explained() {
    let with = |state, condition| World {
        vm_condition: Some(condition),
        ..at(state)
    };
    at("Starting").assert(Severity::Waiting, "The VM is not ready: Starting");
    with(
        "Starting",
        condition("Synchronized", "False", "BackendStorageNotReady", "PVC pending"),
    )
    .assert(Severity::Waiting, "PVC pending");
    with(
        "Paused",
        condition("Paused", "True", "PausedIOError", "low-level IO"),
    )
    .assert(Severity::Problem, "IO");
    with("Paused", condition("Paused", "True", "PausedByUser", "by user"))
        .assert(Severity::Waiting, "by user");
    let probe = condition("Ready", "False", "ContainersNotReady", "unready: [compute]");
    World {
        vmi: instance("Running", &probe),
        ..at("Running")
    }
    .assert(Severity::Waiting, "unready: [compute]");

    let importing = World {
        disk_phase: Some("ImportInProgress"),
        last_error: Some("old"),
        ..at("Provisioning")
    };
    assert_eq!(importing.verdict().reason, Reason::DVNotReady);
    let failure = condition("Failure", "True", "FailedCreate", "no second disk");
    World {
        vm_condition: Some(failure),
        ..importing
    }
    .assert(Severity::Problem, "no second disk");
}

#[test]
fn a_host_that_may_be_lost_is_named_with_the_way_out() {
    for (reason, deleted) in [
        ("", None),
        ("PodTerminating", None),
        ("Any", Some("2026-01-01T00:00:00Z")),
    ] {
        let mut vmi = instance("Running", &condition("Ready", "False", reason, "")).unwrap();
        vmi["metadata"]["deletionTimestamp"] = json!(deleted);
        let world = World {
            vmi: Some(vmi),
            ..at("Running")
        };
        world.assert(Severity::Waiting, "host rack-1. If that host is lost");
    }
}

#[test]
fn starting_is_advised_only_where_kubevirt_accepts_it() {
    for (strategy, is_advised) in [
        ("Always", false),
        ("Once", false),
        ("Halted", true),
        ("Manual", true),
    ] {
        let verdict = World {
            spec: Some(json!({ "runStrategy": strategy })),
            ..at("Stopped")
        }
        .verdict();
        assert_eq!(
            verdict.message.contains("virtctl start"),
            is_advised,
            "{verdict:?}"
        );
    }
}

#[test]
fn passt_without_ports_is_named_even_after_a_long_error() {
    let error = format!(
        "Child process (passt {}) failed: Too many open files",
        "--ééé ".repeat(400)
    );
    let error = condition("Synchronized", "False", "", &error);
    for (interface, is_advised) in [
        (json!({ "passtBinding": {} }), true),
        (json!({ "passtBinding": {}, "ports": [{ "port": 22 }] }), false),
        (json!({ "masquerade": {} }), false),
    ] {
        let spec =
            json!({ "template": { "spec": { "domain": { "devices": { "interfaces": [interface] } } } } });
        let unexplained = World {
            spec: Some(spec),
            ..at("CrashLoopBackOff")
        };
        assert_eq!(
            unexplained.verdict().message.contains(PASST_ADVICE),
            is_advised,
            "{interface}"
        );
        let verdict = World {
            vm_condition: Some(error.clone()),
            ..unexplained
        }
        .verdict();
        let stored = verdict.condition("Ready").message.unwrap();
        assert!(
            stored.contains("Too many open files") && stored.contains(PASST_ADVICE) == is_advised,
            "{stored}"
        );
    }
}
