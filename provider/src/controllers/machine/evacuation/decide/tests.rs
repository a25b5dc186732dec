use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::cluster::Evacuation;
use capkv_api::control_plane::Quorum;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;
use strum::VariantNames;

use super::*;
use crate::controllers::machine::evacuation::turn::Peers;

const PAST: &str = "2026-01-01T00:00:00Z";
const NOW: &str = "2026-01-01T01:00:00Z";
const FUTURE: &str = "2026-01-01T02:00:00Z";
const EMPTY: NodeState = NodeState::Cordoned { is_empty: true };
const BUSY: NodeState = NodeState::Cordoned { is_empty: false };

#[derive(Clone, Debug)]
struct World {
    marked: bool,
    migratable: bool,
    forgets: bool,
    may_lose_data: bool,
    our_cordon: bool,
    recorded: Option<&'static str>,
    migration_deadline: Option<&'static str>,
    quota_deadline: Option<&'static str>,
    run_deadline: Option<&'static str>,
    drain_deadline: Option<&'static str>,
    starts_by_itself: bool,
    is_stopping: bool,
    migration: Migration,
    node: NodeState,
    /// Its members, and how many of the others are steady.
    control_plane: Option<(usize, usize)>,
    keeps_address: bool,
    has_turn: bool,
    another_has_turn: bool,
    has_health_check: bool,
    is_owner_deleting: bool,
    is_rebooting: bool,
    down_since: Option<&'static str>,
}

const MARKED: World = World {
    marked: true,
    migratable: false,
    forgets: false,
    may_lose_data: false,
    our_cordon: false,
    recorded: Some("uid/host"),
    migration_deadline: None,
    quota_deadline: None,
    run_deadline: None,
    drain_deadline: None,
    starts_by_itself: true,
    is_stopping: false,
    migration: Migration::Absent,
    node: NodeState::Schedulable,
    control_plane: None,
    keeps_address: false,
    has_turn: true,
    another_has_turn: false,
    has_health_check: false,
    is_owner_deleting: false,
    is_rebooting: false,
    down_since: None,
};
const MIGRATING: World = World {
    migratable: true,
    migration_deadline: Some(FUTURE),
    ..MARKED
};
const DRAINING: World = World {
    drain_deadline: Some(FUTURE),
    our_cordon: true,
    ..MARKED
};
const OVERDUE: World = World {
    drain_deadline: Some(PAST),
    forgets: true,
    node: BUSY,
    ..MARKED
};
const BACK: World = World {
    marked: false,
    recorded: None,
    has_turn: false,
    node: BUSY,
    ..MARKED
};

impl World {
    fn plan(&self) -> Plan {
        let mut annotations = json!({
            EVACUATION: self.recorded,
            MIGRATION_DEADLINE: self.migration_deadline,
            MIGRATION_QUOTA_DEADLINE: self.quota_deadline,
            MIGRATION_RUN_DEADLINE: self.run_deadline,
            DRAIN_DEADLINE: self.drain_deadline,
            NODE_CORDONED: self.our_cordon.then_some("true"),
            ALLOW_DATA_LOSS: self.may_lose_data.then_some("true"),
        });
        annotations
            .as_object_mut()
            .unwrap()
            .retain(|_, value| !value.is_null());
        let conditions = json!([
            { "type": "Ready", "status": "True" },
            { "type": "LiveMigratable", "status": if self.migratable { "True" } else { "False" } },
        ]);
        let marked = if self.marked { "host" } else { "" };
        let mut vmi = json!({
            "metadata": { "uid": "uid", "deletionTimestamp": self.is_stopping.then_some(PAST) },
            "spec": { "evictionStrategy": "External" },
            "status": { "phase": "Running", "nodeName": "host", "evacuationNodeName": marked, "conditions": conditions },
        });
        if self.migration == Migration::Failed {
            vmi["status"]["migrationState"] = json!({ "failed": true, "failureReason": "no target" });
        }
        let ready = json!({ "type": "Ready", "status": "False", "lastTransitionTime": self.down_since });
        let labels = if self.has_turn {
            json!({ EVACUATING: "c" })
        } else {
            json!({})
        };
        let machine = json!({ "metadata": { "annotations": annotations, "labels": labels }, "status": { "conditions": [ready] } });
        decide(&Facts {
            machine: Arc::new(serde_json::from_value(machine).unwrap()),
            vmi: Some(Arc::new(serde_json::from_value(vmi).unwrap())),
            guest: Guest {
                can_migrate: self.migratable,
                forgets_on_restart: self.forgets,
                keeps_address_on_migration: self.keeps_address,
                keeps_address_on_restart: self.keeps_address,
                may_lose_data: self.may_lose_data,
            },
            starts_by_itself: self.starts_by_itself,
            is_owner_deleting: self.is_owner_deleting,
            has_health_check: self.has_health_check,
            limits: Evacuation::default(),
            migration: self.migration,
            node: self.node,
            is_rebooting: self.is_rebooting,
            quorum: self.control_plane.map(|(members, steady)| Quorum {
                members,
                desired: members,
                steady,
                answers: true,
            }),
            peers: Peers {
                has_turn: self.another_has_turn.then(|| "other".into()),
                ..Peers::default()
            },
            delete_command: "the deletion".into(),
            rollout_command: "the rollout".into(),
            now: NOW.parse().unwrap(),
        })
    }
}

fn record(key: &str, value: &str) -> Option<Action> {
    Some(Action::Record(Patch::new().annotation(key, value)))
}

#[test]
fn each_state_has_its_step() {
    let drain_begins = || record(DRAIN_DEADLINE, "2026-01-01T01:10:00Z");
    let reset = [
        MIGRATION_DEADLINE,
        MIGRATION_QUOTA_DEADLINE,
        MIGRATION_RUN_DEADLINE,
        DRAIN_DEADLINE,
    ]
    .into_iter()
    .fold(Patch::new().annotation(EVACUATION, "uid/host"), |patch, key| {
        patch.annotation(key, None)
    });
    for (world, expected) in [
        (
            World {
                recorded: None,
                ..DRAINING
            },
            record(EVACUATION, "uid/host"),
        ),
        (
            World {
                recorded: Some("uid/earlier"),
                ..OVERDUE
            },
            Some(Action::Record(reset)),
        ),
        (
            World {
                migratable: true,
                ..MARKED
            },
            record(MIGRATION_DEADLINE, "2026-01-01T01:15:00Z"),
        ),
        (MIGRATING, Some(Action::Migrate)),
        (
            World {
                migration: Migration::UnderWay,
                run_deadline: Some(FUTURE),
                ..MIGRATING
            },
            None,
        ),
        (
            World {
                migration: Migration::UnderWay,
                run_deadline: Some(PAST),
                ..MIGRATING
            },
            Some(Action::AbortMigration),
        ),
        (
            World {
                migration: Migration::Failed,
                ..MIGRATING
            },
            drain_begins(),
        ),
        (
            World {
                migration_deadline: Some(PAST),
                ..MIGRATING
            },
            drain_begins(),
        ),
        (
            World {
                drain_deadline: Some("soon"),
                ..MARKED
            },
            drain_begins(),
        ),
        (
            World {
                our_cordon: false,
                ..DRAINING
            },
            record(NODE_CORDONED, "true"),
        ),
        (DRAINING, Some(Action::Cordon)),
        (
            World {
                our_cordon: false,
                node: BUSY,
                ..DRAINING
            },
            Some(Action::Evict),
        ),
        (
            World {
                node: NodeState::Unseen,
                ..DRAINING
            },
            None,
        ),
        (
            World {
                node: EMPTY,
                ..DRAINING
            },
            Some(Action::Restart),
        ),
        (
            World {
                node: EMPTY,
                forgets: true,
                ..DRAINING
            },
            None,
        ),
        (
            World {
                node: NodeState::Absent,
                forgets: true,
                ..DRAINING
            },
            Some(Action::Restart),
        ),
        (OVERDUE, Some(Action::Restart)),
        (
            World {
                has_health_check: true,
                ..OVERDUE
            },
            None,
        ),
        (
            World {
                has_health_check: true,
                is_owner_deleting: true,
                ..OVERDUE
            },
            Some(Action::Restart),
        ),
        (
            World {
                has_turn: false,
                ..OVERDUE
            },
            Some(Action::TakeTurn),
        ),
        (
            World {
                has_turn: false,
                another_has_turn: true,
                ..OVERDUE
            },
            None,
        ),
        (
            World {
                has_turn: false,
                another_has_turn: true,
                ..MIGRATING
            },
            Some(Action::Migrate),
        ),
        (
            World {
                control_plane: Some((1, 0)),
                has_turn: false,
                ..OVERDUE
            },
            None,
        ),
        (
            World {
                control_plane: Some((3, 1)),
                ..OVERDUE
            },
            Some(Action::EndTurn),
        ),
        (
            World {
                control_plane: Some((3, 2)),
                ..OVERDUE
            },
            None,
        ),
        (
            World {
                control_plane: Some((3, 2)),
                forgets: false,
                ..OVERDUE
            },
            None,
        ),
        (
            World {
                control_plane: Some((3, 2)),
                forgets: false,
                keeps_address: true,
                ..OVERDUE
            },
            Some(Action::Restart),
        ),
        (
            World {
                control_plane: Some((3, 2)),
                ..MIGRATING
            },
            None,
        ),
        (
            World {
                control_plane: Some((3, 2)),
                keeps_address: true,
                ..MIGRATING
            },
            Some(Action::Migrate),
        ),
        (
            World {
                control_plane: Some((1, 0)),
                may_lose_data: true,
                ..OVERDUE
            },
            Some(Action::Restart),
        ),
        (BACK, None),
        (
            World {
                our_cordon: true,
                has_turn: true,
                ..BACK
            },
            Some(Action::Uncordon),
        ),
        (
            World {
                our_cordon: true,
                is_rebooting: true,
                ..BACK
            },
            None,
        ),
        (
            World {
                has_turn: true,
                is_rebooting: true,
                ..BACK
            },
            None,
        ),
        (
            World {
                has_turn: true,
                is_rebooting: true,
                down_since: Some(NOW),
                ..BACK
            },
            None,
        ),
        (
            World {
                has_turn: true,
                is_rebooting: true,
                down_since: Some(PAST),
                ..BACK
            },
            Some(Action::EndTurn),
        ),
        (
            World {
                has_turn: true,
                ..BACK
            },
            Some(Action::EndTurn),
        ),
    ] {
        assert_eq!(world.plan().action, expected, "{world:?}");
    }
}

#[test]
fn waiting_spends_none_of_a_migrations_time() {
    use Migration::*;
    let late = |migration| World {
        migration,
        migration_deadline: Some(PAST),
        ..MIGRATING
    };
    let starts = |key: &str| record(key, "2026-01-01T01:15:00Z");
    let drain_begins = record(DRAIN_DEADLINE, "2026-01-01T01:10:00Z");
    for (world, step, reason) in [
        (
            World {
                migration: Queued,
                ..MIGRATING
            },
            None,
            Some("Migrating"),
        ),
        (late(Queued), None, Some("MigrationNotStarted")),
        (late(Unseen), None, Some("Migrating")),
        (late(UnderWay), starts(MIGRATION_RUN_DEADLINE), None),
        (
            World {
                run_deadline: Some(FUTURE),
                ..late(UnderWay)
            },
            None,
            Some("Migrating"),
        ),
        (late(OverQuota), starts(MIGRATION_QUOTA_DEADLINE), None),
        (
            World {
                quota_deadline: Some(FUTURE),
                ..late(OverQuota)
            },
            None,
            Some("MigrationOverQuota"),
        ),
        (
            World {
                quota_deadline: Some(PAST),
                ..late(OverQuota)
            },
            Some(Action::AbortMigration),
            Some("MigrationOverQuota"),
        ),
        (
            World {
                quota_deadline: Some(PAST),
                ..late(UnderWay)
            },
            starts(MIGRATION_RUN_DEADLINE),
            None,
        ),
        (
            World {
                run_deadline: Some(PAST),
                ..MIGRATING
            },
            drain_begins,
            None,
        ),
    ] {
        let plan = world.plan();
        assert_eq!(
            (plan.action, plan.verdict.map(|verdict| verdict.reason.as_str())),
            (step, reason),
            "{world:?}"
        );
    }
    assert_eq!(
        late(Queued).plan().deadline,
        None,
        "a deadline in the past would wake it again and again"
    );
}

#[test]
fn a_migrations_status_gives_its_stage() {
    let refused = json!([{ "type": "migrationRejectedByResourceQuota", "status": "True" }]);
    for (status, expected) in [
        (json!(null), Migration::Queued),
        (json!({ "phase": "Pending" }), Migration::Queued),
        (
            json!({ "phase": "Pending", "conditions": refused }),
            Migration::OverQuota,
        ),
        (
            json!({ "phase": "Scheduling", "conditions": refused }),
            Migration::UnderWay,
        ),
        (json!({ "phase": "Succeeded" }), Migration::UnderWay),
        (json!({ "phase": "Failed" }), Migration::Failed),
    ] {
        let migration = serde_json::from_value(json!({ "status": status })).unwrap();
        assert_eq!(Migration::of(&migration), expected, "{status}");
    }
}

#[test]
fn the_message_claims_only_what_will_happen() {
    let manual = World {
        starts_by_itself: false,
        ..DRAINING
    };
    for (world, reason, words) in [
        (DRAINING, "Draining", "is restarted off host host"),
        (
            World {
                migration: Migration::Failed,
                ..DRAINING
            },
            "Draining",
            "migration failed: no target",
        ),
        (
            World {
                is_stopping: true,
                ..DRAINING
            },
            "Restarting",
            "If that host is lost",
        ),
        (
            World {
                has_health_check: true,
                ..OVERDUE
            },
            "EvacuationBlocked",
            "the deletion",
        ),
        (
            World {
                control_plane: Some((1, 0)),
                has_turn: false,
                ..MARKED
            },
            "EvacuationBlocked",
            "the rollout",
        ),
        (
            World {
                control_plane: Some((3, 2)),
                ..MARKED
            },
            "WaitingForReplacement",
            "the deletion",
        ),
        (manual.clone(), "Draining", "will need `virtctl restart`"),
        (
            World {
                node: EMPTY,
                ..manual.clone()
            },
            "EvacuationBlocked",
            "it would stay off",
        ),
        (
            World {
                is_stopping: true,
                ..manual
            },
            "Stopping",
            "to stop on host host",
        ),
    ] {
        let verdict = world.plan().verdict.unwrap();
        assert!(
            verdict.reason.as_str() == reason && verdict.message.contains(words),
            "{verdict:?}"
        );
    }
}

fn worlds() -> impl Strategy<Value = World> {
    let deadlines = || select(&[None, Some(PAST), Some(FUTURE), Some("soon")][..]);
    (
        (
            any::<[bool; 5]>(),
            any::<[bool; 5]>(),
            [proptest::bool::weighted(0.2); 3],
            deadlines(),
        ),
        select(&[None, Some("uid/host"), Some("uid/host"), Some("other/host")][..]),
        [deadlines(), deadlines(), deadlines(), deadlines()],
        select(
            &[
                Migration::Unseen,
                Migration::Absent,
                Migration::Queued,
                Migration::OverQuota,
                Migration::UnderWay,
                Migration::Failed,
            ][..],
        ),
        select(
            &[
                NodeState::Unseen,
                NodeState::Absent,
                NodeState::Schedulable,
                EMPTY,
                BUSY,
            ][..],
        ),
        proptest::option::of((1..6_usize).prop_flat_map(|members| (Just(members), 0..members))),
    )
        .prop_map(|(flags, recorded, deadlines, migration, node, control_plane)| {
            let [migration_deadline, quota_deadline, run_deadline, drain_deadline] = deadlines;
            let [marked, migratable, forgets, may_lose_data, our_cordon] = flags.0;
            let [
                keeps_address,
                has_turn,
                another_has_turn,
                has_health_check,
                is_owner_deleting,
            ] = flags.1;
            let [stays_off, is_stopping, is_rebooting] = flags.2;
            World {
                keeps_address,
                has_turn,
                another_has_turn,
                has_health_check,
                is_owner_deleting,
                marked,
                migratable,
                forgets,
                may_lose_data,
                our_cordon,
                recorded,
                migration_deadline,
                quota_deadline,
                run_deadline,
                drain_deadline,
                migration,
                node,
                control_plane,
                starts_by_itself: !stays_off,
                is_stopping,
                is_rebooting,
                down_since: flags.3.filter(|time| *time != "soon"),
            }
        })
}

#[test]
fn no_state_restarts_or_uncordons_what_it_should_not() {
    let config = ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    let seen = RefCell::new(BTreeSet::<&str>::new());
    let check = |world: World| {
        let (plan, member) = (world.plan(), world.control_plane.filter(|_| !world.may_lose_data));
        seen.borrow_mut().extend(plan.action.as_ref().map(<&str>::from));
        match plan.action {
            Some(Action::Restart) => {
                prop_assert!(world.marked && world.recorded == Some("uid/host"));
                prop_assert!(world.starts_by_itself && !world.is_stopping);
                prop_assert!(
                    world.drain_deadline == Some(PAST) || [EMPTY, NodeState::Absent].contains(&world.node)
                );
                let survives =
                    |(members, steady)| steady > members / 2 && world.keeps_address && !world.forgets;
                prop_assert!(member.is_none_or(survives));
                if world.node != NodeState::Absent {
                    prop_assert!(
                        world.has_turn
                            && (!world.forgets || !world.has_health_check || world.is_owner_deleting)
                    );
                }
            }
            Some(Action::Migrate) => {
                let is_spared = |(members, steady)| steady > members / 2 || steady + 1 == members;
                prop_assert!(
                    member.is_none_or(|member| is_spared(member) && world.keeps_address && world.has_turn)
                );
            }
            Some(Action::TakeTurn) => {
                let next = World {
                    has_turn: true,
                    ..world.clone()
                }
                .plan()
                .action;
                prop_assert!(!world.another_has_turn && next != Some(Action::EndTurn));
            }
            Some(Action::AbortMigration) => {
                let overdue = [
                    (Migration::UnderWay, world.run_deadline),
                    (Migration::OverQuota, world.quota_deadline),
                ];
                prop_assert!(overdue.contains(&(world.migration, Some(PAST))));
            }
            Some(Action::Cordon) => prop_assert!(world.marked && world.our_cordon && world.has_turn),
            Some(Action::Uncordon) => prop_assert!(!world.marked && world.our_cordon && !world.is_rebooting),
            Some(Action::Evict) => prop_assert!(world.marked && world.has_turn && world.node == BUSY),
            Some(Action::EndTurn) => prop_assert!(world.has_turn),
            Some(Action::Record(_)) | None => {}
        }
        prop_assert!(
            !plan.wants_replacement
                || (world.marked && world.has_turn && (world.forgets || member.is_some()))
        );
        prop_assert!(
            !plan.wants_replacement
                || member.is_none_or(|(members, steady)| members > 1 && steady + 1 == members)
        );
        Ok(())
    };
    TestRunner::new(config).run(&worlds(), check).unwrap();
    assert_eq!(seen.take(), Action::VARIANTS.iter().copied().collect());
}

#[test]
fn only_a_machine_that_is_younger_than_its_vm_is_given_time_to_show_a_health_check() {
    let made_at = |time: &str| json!({ "metadata": { "creationTimestamp": time } });
    for (created, expected) in [(PAST, None), (NOW, None), (FUTURE, Some("2026-01-01T02:05:00Z"))] {
        let (owner, vm) = (
            serde_json::from_value(made_at(created)).unwrap(),
            serde_json::from_value(made_at(NOW)).unwrap(),
        );
        assert_eq!(
            awaits_health_check_until(&owner, &vm),
            expected.map(|time| time.parse().unwrap())
        );
    }
}
