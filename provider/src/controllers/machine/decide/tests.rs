use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Thing {
    Absent,
    Foreign,
    Ours,
    OursTerminating,
}

/// The facts that a decision can depend on.
#[derive(Clone, Debug)]
struct World {
    deleting: bool,
    finalizer: bool,
    recorded: Option<&'static str>,
    provisioned: bool,
    pause: Option<&'static str>,
    ssh: bool,
    owned: bool,
    cluster_ready: bool,
    bootstrap_data: bool,
    reachable: bool,
    refused: bool,
    vm: Thing,
    vmi: Thing,
    address: bool,
    live: bool,
}

const RUNNING: World = World {
    deleting: false,
    finalizer: true,
    recorded: Some("here"),
    provisioned: true,
    pause: None,
    ssh: false,
    owned: true,
    cluster_ready: true,
    bootstrap_data: true,
    reachable: true,
    refused: false,
    vm: Thing::Ours,
    vmi: Thing::Ours,
    address: true,
    live: true,
};
const GONE: World = World { vm: Thing::Absent, vmi: Thing::Absent, ..RUNNING };
const NEW: World = World { finalizer: false, recorded: None, provisioned: false, ..GONE };
const SOME_TIME: &str = "2026-01-01T00:00:00Z";

fn parse<T: DeserializeOwned>(value: Value) -> Arc<T> {
    Arc::new(serde_json::from_value(value).unwrap())
}

fn thing<T: DeserializeOwned>(thing: Thing, status: Value) -> Option<Arc<T>> {
    let namespace = if thing == Thing::Foreign { "other" } else { "ns" };
    let metadata = json!({
        "labels": { label::MACHINE_NAME: "m", label::MACHINE_NAMESPACE: namespace },
        "deletionTimestamp": (thing == Thing::OursTerminating).then_some(SOME_TIME),
    });
    (thing != Thing::Absent).then(|| parse(json!({ "metadata": metadata, "status": status })))
}

impl World {
    fn observed(&self) -> Observed {
        let mut annotations = json!({});
        if let Some(cluster) = self.recorded {
            annotations = json!({
                annotation::CLAIMED_BY: "uid",
                annotation::INFRA_CLUSTER: cluster,
                annotation::INFRA_NAMESPACE: "ns",
                annotation::USER_DATA_SECRET: "boot-userdata",
            });
        }
        if let Some(key) = self.pause.filter(|pause| *pause != "cluster") {
            annotations[key] = json!("");
        }
        let machine = parse(json!({
            "metadata": {
                "name": "m", "namespace": "ns", "uid": "uid", "annotations": annotations,
                "finalizers": self.finalizer.then_some([finalizer::MACHINE]),
                "deletionTimestamp": self.deleting.then_some(SOME_TIME),
            },
            "spec": {
                "providerID": self.provisioned.then_some("kubevirt://m"),
                "virtualMachineBootstrapCheck": (!self.ssh).then(|| json!({ "checkStrategy": "none" })),
            },
        }));
        let bootstrap = json!({ "dataSecretName": self.bootstrap_data.then_some("boot") });
        let cluster = parse(json!({
            "spec": { "paused": self.pause == Some("cluster") },
            "status": { "initialization": { "infrastructureProvisioned": self.cluster_ready } },
        }));
        let vmi_status = json!({
            "phase": "Running",
            "nodeName": "rack-1",
            "conditions": [{ "type": "Ready", "status": "True" }],
            "interfaces": [{ "name": "default", "ipAddress": if self.address { "192.0.2.1" } else { "" } }],
        });
        let refusal = self.refused.then(|| Verdict::problem("NamespaceNotAllowed", ""));
        let infra = Infra {
            destinations: None,
            placement: Placement { cluster: "here".into(), namespace: "ns".into(), secret: None, refusal },
            vm: thing(self.vm, json!({})),
            vmi: thing(self.vmi, vmi_status),
            data_volumes: Vec::new(),
        };
        Observed {
            machine,
            owner: self.owned.then(|| parse(json!({ "spec": { "bootstrap": bootstrap } }))),
            cluster: Some(cluster),
            parent: None,
            check: None,
            last_error: None,
            infra: self.reachable.then_some(infra).ok_or(Halt::Watched(Verdict::unknown("Down", ""))),
            live: self.live,
        }
    }

    /// The reason reported, or else the name of the step.
    fn outcome(&self) -> String {
        match decide(&self.observed()) {
            Step::Report(verdict) | Step::Halt(Halt::Watched(verdict) | Halt::Unwatched(verdict)) => {
                verdict.reason.into()
            }
            step => format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
        }
    }
}

#[test]
fn each_state_has_its_step() {
    for (world, expected) in [
        (World { owned: false, ..NEW }, "WaitingForMachine"),
        (World { cluster_ready: false, ..NEW }, "WaitingForClusterInfrastructure"),
        (World { bootstrap_data: false, ..NEW }, "WaitingForControlPlaneAvailable"),
        (World { refused: true, ..NEW }, "NamespaceNotAllowed"),
        (World { vm: Thing::Foreign, ..NEW }, "VMNameConflict"),
        (World { vm: Thing::Foreign, refused: true, ..NEW }, "NamespaceNotAllowed"),
        (NEW, "Claim"),
        (World { provisioned: false, ..GONE }, "CreateVm"),
        (World { provisioned: false, address: false, ..RUNNING }, "WaitingForAddress"),
        (World { provisioned: false, ..RUNNING }, "SetProviderId"),
        (World { provisioned: false, ssh: true, ..RUNNING }, "VMProvisioned"),
        (World { address: false, refused: true, cluster_ready: false, ..RUNNING }, "VMProvisioned"),
        (World { vmi: Thing::Absent, ..RUNNING }, "VMNotReady"),
        (World { recorded: None, ..RUNNING }, "Claim"),
        (World { live: false, ..GONE }, "Confirm"),
        (GONE, "VMNotFound"),
        (World { deleting: true, owned: false, ..RUNNING }, "DeleteVm"),
        (World { deleting: true, vm: Thing::OursTerminating, ..RUNNING }, "Deleting"),
        (World { deleting: true, vm: Thing::Absent, ..RUNNING }, "DeleteVmi"),
        (World { deleting: true, ..GONE }, "Release"),
        (World { deleting: true, vm: Thing::Foreign, ..GONE }, "Release"),
        (World { deleting: true, recorded: Some("there"), ..GONE }, "InfraClusterChanged"),
    ] {
        assert_eq!(world.outcome(), expected, "{world:?}");
    }
}

#[test]
fn a_deletion_names_the_host_and_the_way_out_if_it_is_lost() {
    for vm in [Thing::OursTerminating, Thing::Absent] {
        let seen = World { deleting: true, vm, vmi: Thing::OursTerminating, ..RUNNING }.observed();
        let Step::Report(Verdict { message, .. }) = decide(&seen) else { panic!("{seen:?}") };
        assert!(message.contains("host rack-1") && message.contains("out-of-service"), "{message}");
    }
}

fn worlds() -> impl Strategy<Value = World> {
    use proptest::bool::weighted;
    use proptest::sample::select;
    let things = || select(&[Thing::Absent, Thing::Foreign, Thing::Ours, Thing::OursTerminating][..]);
    let pauses = proptest::option::weighted(
        0.2,
        select(&["cluster", annotation::PAUSED, annotation::DELETE_FOR_MOVE][..]),
    );
    let recorded = select(&[None, Some("here"), Some("here"), Some("there")][..]);
    (any::<[bool; 4]>(), [weighted(0.8); 7], pauses, recorded, things(), things()).prop_map(
        |([deleting, provisioned, ssh, live], usual, pause, recorded, vm, vmi)| {
            let [finalizer, owned, cluster_ready, bootstrap_data, reachable, allowed, address] = usual;
            let refused = !allowed;
            World {
                deleting,
                finalizer,
                recorded,
                provisioned,
                pause,
                ssh,
                owned,
                cluster_ready,
                bootstrap_data,
                reachable,
                refused,
                vm,
                vmi,
                address,
                live,
            }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_state_destroys_or_leaks_a_vm(world in worlds()) {
        let may_act = world.pause.is_none() && world.reachable;
        let may_destroy = may_act && world.deleting && world.live;
        let not_ours = |thing| matches!(thing, Thing::Absent | Thing::Foreign);
        match decide(&world.observed()) {
            Step::DeleteVm(_) => prop_assert!(may_destroy && world.vm == Thing::Ours),
            Step::DeleteVmi(_) => prop_assert!(may_destroy && world.vmi == Thing::Ours),
            Step::Release(_) => {
                prop_assert!(may_destroy && not_ours(world.vm) && not_ours(world.vmi) && world.recorded != Some("there"));
            }
            Step::CreateVm { .. } => {
                prop_assert!(may_act && !world.deleting && !world.provisioned && !world.refused);
                prop_assert!(world.finalizer && world.recorded == Some("here") && world.vm == Thing::Absent);
            }
            Step::SetProviderId => prop_assert!(may_act && !world.ssh && world.vm == Thing::Ours && world.address),
            Step::Claim { .. } => prop_assert!(may_act && (world.recorded != Some("there") || !not_ours(world.vm))),
            Step::Confirm => prop_assert!(!world.live),
            Step::Abandon => prop_assert!(false, "nobody asked for it"),
            Step::Nothing | Step::ReportPaused | Step::Report(_) | Step::Halt(_) => {}
        }
    }
}

/// What can happen between two passes.
#[derive(Clone, Copy, Debug)]
enum Happening {
    MachineDeleted,
    Paused(bool),
    Reachable(bool),
    VmDeletedByHand,
    NamesakeAppears,
    KubeVirtWorks,
    CacheCatchesUp,
}

impl World {
    fn undergo(&mut self, happening: Happening) {
        match happening {
            Happening::MachineDeleted => self.deleting = true,
            Happening::Paused(paused) => self.pause = paused.then_some("cluster"),
            Happening::Reachable(reachable) => self.reachable = reachable,
            Happening::VmDeletedByHand if self.vm == Thing::Ours => self.vm = Thing::OursTerminating,
            Happening::NamesakeAppears if self.vm == Thing::Absent => self.vm = Thing::Foreign,
            Happening::KubeVirtWorks => match (self.vm, self.vmi) {
                (Thing::Ours, Thing::Absent) => self.vmi = Thing::Ours,
                (Thing::OursTerminating, Thing::Ours) => self.vmi = Thing::OursTerminating,
                (_, Thing::OursTerminating) => self.vmi = Thing::Absent,
                (Thing::OursTerminating, _) => self.vm = Thing::Absent,
                _ => {}
            },
            _ => {}
        }
    }

    fn has_vm(&self) -> bool {
        [self.vm, self.vmi].iter().any(|it| matches!(it, Thing::Ours | Thing::OursTerminating))
    }

    /// Runs one pass that starts from the `cached` VM and VMI, and applies its step.
    fn pass(&mut self, (vm, vmi): (Thing, Thing)) {
        let mut seen = World { vm, vmi, live: false, ..self.clone() }.observed();
        if decide(&seen) == Step::Confirm {
            seen = World { live: true, ..self.clone() }.observed();
        }
        let may_destroy = self.deleting && self.pause.is_none();
        match decide(&seen) {
            Step::Claim { .. } => (self.finalizer, self.recorded) = (true, Some("here")),
            Step::CreateVm { .. } if self.vm == Thing::Absent => self.vm = Thing::Ours,
            Step::SetProviderId => self.provisioned = true,
            Step::DeleteVm(_) => {
                assert!(may_destroy && self.vm == Thing::Ours, "{self:?}");
                self.vm = Thing::OursTerminating;
            }
            Step::DeleteVmi(_) => {
                assert!(may_destroy && self.vmi == Thing::Ours, "{self:?}");
                self.vmi = Thing::OursTerminating;
            }
            Step::Release(_) | Step::Abandon => self.finalizer = false,
            _ => {}
        }
        assert!(self.finalizer || !self.has_vm(), "a VM has no finalizer to guard it: {self:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_history_destroys_or_leaks_a_vm(history in prop::collection::vec(prop_oneof![
        1 => Just(Happening::MachineDeleted),
        1 => Just(Happening::VmDeletedByHand),
        1 => Just(Happening::NamesakeAppears),
        2 => proptest::bool::weighted(0.3).prop_map(Happening::Paused),
        2 => proptest::bool::weighted(0.7).prop_map(Happening::Reachable),
        5 => Just(Happening::KubeVirtWorks),
        5 => Just(Happening::CacheCatchesUp),
    ], 0..30)) {
        let (mut world, mut cached) = (NEW, (Thing::Absent, Thing::Absent));
        for happening in history {
            world.undergo(happening);
            if matches!(happening, Happening::CacheCatchesUp) {
                cached = (world.vm, world.vmi);
            }
            world.pass(cached);
        }
        world = World { deleting: true, pause: None, reachable: true, ..world };
        for _ in 0..6 {
            world.undergo(Happening::KubeVirtWorks);
            world.pass((world.vm, world.vmi));
        }
        prop_assert!(!world.finalizer && !world.has_vm(), "{world:?}");
    }
}
