use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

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
    control_plane: Option<(usize, usize)>,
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
};
const MIGRATING: World = World { migratable: true, migration_deadline: Some(FUTURE), ..MARKED };
const DRAINING: World = World { drain_deadline: Some(FUTURE), our_cordon: true, ..MARKED };
const OVERDUE: World = World { drain_deadline: Some(PAST), forgets: true, node: BUSY, ..MARKED };
const BACK: World = World { marked: false, recorded: None, node: BUSY, ..MARKED };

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
        annotations.as_object_mut().unwrap().retain(|_, value| !value.is_null());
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
        decide(&Facts {
            machine: &serde_json::from_value(json!({ "metadata": { "annotations": annotations } })).unwrap(),
            vmi: Some(&serde_json::from_value(vmi).unwrap()),
            forgets_on_restart: self.forgets,
            starts_by_itself: self.starts_by_itself,
            is_doomed: false,
            limits: Evacuation::default(),
            migration: self.migration,
            node: self.node,
            control_plane: self.control_plane.map(|(members, steady)| ControlPlane {
                members,
                steady,
                is_founder: false,
            }),
            now: NOW.parse().unwrap(),
        })
    }
}

#[test]
fn each_state_has_its_step() {
    let drain_begins = || Step::Record(json!({ DRAIN_DEADLINE: "2026-01-01T01:10:00Z" }));
    let reset = json!({
        EVACUATION: "uid/host", MIGRATION_DEADLINE: null, MIGRATION_QUOTA_DEADLINE: null,
        MIGRATION_RUN_DEADLINE: null, DRAIN_DEADLINE: null,
    });
    for (world, expected) in [
        (World { recorded: None, ..DRAINING }, Step::Record(json!({ EVACUATION: "uid/host" }))),
        (World { recorded: Some("uid/earlier"), ..OVERDUE }, Step::Record(reset)),
        (
            World { migratable: true, ..MARKED },
            Step::Record(json!({ MIGRATION_DEADLINE: "2026-01-01T01:15:00Z" })),
        ),
        (MIGRATING, Step::Migrate),
        (World { migration: Migration::UnderWay, run_deadline: Some(FUTURE), ..MIGRATING }, Step::Rest),
        (
            World { migration: Migration::UnderWay, run_deadline: Some(PAST), ..MIGRATING },
            Step::AbortMigration,
        ),
        (World { migration: Migration::Failed, ..MIGRATING }, drain_begins()),
        (World { migration_deadline: Some(PAST), ..MIGRATING }, drain_begins()),
        (World { drain_deadline: Some("soon"), ..MARKED }, drain_begins()),
        (World { our_cordon: false, ..DRAINING }, Step::Record(json!({ NODE_CORDONED: "true" }))),
        (DRAINING, Step::Cordon),
        (World { our_cordon: false, node: BUSY, ..DRAINING }, Step::Evict),
        (World { node: NodeState::Unseen, ..DRAINING }, Step::Rest),
        (World { node: EMPTY, ..DRAINING }, Step::Restart),
        (World { node: EMPTY, forgets: true, ..DRAINING }, Step::Rest),
        (World { node: NodeState::Absent, forgets: true, ..DRAINING }, Step::Restart),
        (OVERDUE, Step::Restart),
        (World { control_plane: Some((1, 0)), ..OVERDUE }, Step::Rest),
        (World { control_plane: Some((3, 1)), ..OVERDUE }, Step::Rest),
        (World { control_plane: Some((3, 2)), ..OVERDUE }, Step::Restart),
        (World { control_plane: Some((1, 0)), forgets: false, ..OVERDUE }, Step::Restart),
        (World { control_plane: Some((1, 0)), may_lose_data: true, ..OVERDUE }, Step::Restart),
        (BACK, Step::Rest),
        (World { our_cordon: true, ..BACK }, Step::Uncordon),
    ] {
        assert_eq!(world.plan().step, expected, "{world:?}");
    }
}

#[test]
fn waiting_spends_none_of_a_migrations_time() {
    use Migration::*;
    let late = |migration| World { migration, migration_deadline: Some(PAST), ..MIGRATING };
    let starts = |key: &str| Step::Record(json!({ key: "2026-01-01T01:15:00Z" }));
    let drain_begins = Step::Record(json!({ DRAIN_DEADLINE: "2026-01-01T01:10:00Z" }));
    for (world, step, reason) in [
        (World { migration: Queued, ..MIGRATING }, Step::Rest, Some("Migrating")),
        (late(Queued), Step::Rest, Some("MigrationNotStarted")),
        (late(Unseen), Step::Rest, Some("Migrating")),
        (late(UnderWay), starts(MIGRATION_RUN_DEADLINE), None),
        (World { run_deadline: Some(FUTURE), ..late(UnderWay) }, Step::Rest, Some("Migrating")),
        (late(OverQuota), starts(MIGRATION_QUOTA_DEADLINE), None),
        (World { quota_deadline: Some(FUTURE), ..late(OverQuota) }, Step::Rest, Some("MigrationOverQuota")),
        (
            World { quota_deadline: Some(PAST), ..late(OverQuota) },
            Step::AbortMigration,
            Some("MigrationOverQuota"),
        ),
        (World { quota_deadline: Some(PAST), ..late(UnderWay) }, starts(MIGRATION_RUN_DEADLINE), None),
        (World { run_deadline: Some(PAST), ..MIGRATING }, drain_begins, None),
    ] {
        let plan = world.plan();
        assert_eq!((plan.step, plan.verdict.map(|it| it.reason)), (step, reason), "{world:?}");
    }
    assert_eq!(late(Queued).plan().deadline, None, "a deadline in the past would wake it again and again");
}

#[test]
fn a_migrations_status_gives_its_stage() {
    let refused = json!([{ "type": "migrationRejectedByResourceQuota", "status": "True" }]);
    for (status, expected) in [
        (json!(null), Migration::Queued),
        (json!({ "phase": "Pending" }), Migration::Queued),
        (json!({ "phase": "Pending", "conditions": refused }), Migration::OverQuota),
        (json!({ "phase": "Scheduling", "conditions": refused }), Migration::UnderWay),
        (json!({ "phase": "Succeeded" }), Migration::UnderWay),
        (json!({ "phase": "Failed" }), Migration::Failed),
    ] {
        let migration = serde_json::from_value(json!({ "status": status })).unwrap();
        assert_eq!(Migration::of(&migration), expected, "{status}");
    }
}

#[test]
fn the_message_claims_only_what_will_happen() {
    let manual = World { starts_by_itself: false, ..DRAINING };
    for (world, reason, words) in [
        (DRAINING, "Draining", "is restarted off host host"),
        (World { migration: Migration::Failed, ..DRAINING }, "Draining", "migration failed: no target"),
        (World { is_stopping: true, ..DRAINING }, "Restarting", "If that host is lost"),
        (manual.clone(), "Draining", "will need `virtctl restart`"),
        (World { node: EMPTY, ..manual.clone() }, "EvacuationBlocked", "it would stay off"),
        (World { is_stopping: true, ..manual }, "Stopping", "to stop on host host"),
    ] {
        let verdict = world.plan().verdict.unwrap();
        assert!(verdict.reason == reason && verdict.message.contains(words), "{verdict:?}");
    }
}

fn worlds() -> impl Strategy<Value = World> {
    let deadlines = || select(&[None, Some(PAST), Some(FUTURE), Some("soon")][..]);
    (
        any::<[bool; 5]>(),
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
        select(&[NodeState::Unseen, NodeState::Absent, NodeState::Schedulable, EMPTY, BUSY][..]),
        proptest::option::of((1..6_usize).prop_flat_map(|members| (Just(members), 0..members))),
    )
        .prop_map(|(flags, recorded, deadlines, migration, node, control_plane)| {
            let [migration_deadline, quota_deadline, run_deadline, drain_deadline] = deadlines;
            let [marked, migratable, forgets, may_lose_data, our_cordon] = flags;
            World {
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
                ..MARKED
            }
        })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_state_restarts_or_uncordons_what_it_should_not(world in worlds()) {
        let plan = world.plan();
        match plan.step {
            Step::Restart => {
                prop_assert!(world.marked && world.recorded == Some("uid/host"));
                prop_assert!(world.drain_deadline == Some(PAST) || [EMPTY, NodeState::Absent].contains(&world.node));
                let keeps_quorum = world.control_plane.is_none_or(|(members, steady)| steady > members / 2);
                prop_assert!(keeps_quorum || !world.forgets || world.may_lose_data);
            }
            Step::AbortMigration => {
                let overdue = [(Migration::UnderWay, world.run_deadline), (Migration::OverQuota, world.quota_deadline)];
                prop_assert!(overdue.contains(&(world.migration, Some(PAST))));
            }
            Step::Cordon => prop_assert!(world.marked && world.our_cordon),
            Step::Uncordon => prop_assert!(!world.marked && world.our_cordon),
            _ => {}
        }
        prop_assert!(!plan.wants_replacement || (world.marked && world.forgets));
    }
}
