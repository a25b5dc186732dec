use std::cell::RefCell;
use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use strum::VariantNames;

use super::world::*;
use super::*;
use crate::controllers::machine::orphans::decide as orphans;

impl World {
    /// The reason that is reported of the VM, or else the name of the last action that is not upkeep.
    fn outcome(&self) -> &'static str {
        let (seen, facts) = (
            self.seen(),
            Facts {
                upkeep: None,
                ..self.facts()
            },
        );
        let plan = decide(&seen, &facts);
        plan.findings.vm.map_or_else(
            || plan.actions.iter().last().unwrap().into(),
            |verdict| verdict.reason.as_str(),
        )
    }
}

#[test]
fn each_state_has_its_step() {
    for (world, expected) in [
        (World { owned: false, ..NEW }, "WaitingForMachine"),
        (World { parent: None, ..NEW }, "WaitingForClusterInfrastructure"),
        (
            World {
                cluster_ready: false,
                ..NEW
            },
            "WaitingForClusterInfrastructure",
        ),
        (
            World {
                bootstrap_data: false,
                ..NEW
            },
            "WaitingForControlPlaneAvailable",
        ),
        (World { refused: true, ..NEW }, "NamespaceNotAllowed"),
        (
            World {
                vm: Thing::Foreign,
                ..NEW
            },
            "VMNameConflict",
        ),
        (
            World {
                vm: Thing::Foreign,
                refused: true,
                ..NEW
            },
            "NamespaceNotAllowed",
        ),
        (NEW, "RecordPlacement"),
        (
            World {
                provisioned: false,
                ..GONE
            },
            "CreateVm",
        ),
        (
            World {
                provisioned: false,
                address: false,
                ..RUNNING
            },
            "WaitingForAddress",
        ),
        (
            World {
                provisioned: false,
                ..RUNNING
            },
            "SetProviderId",
        ),
        (
            World {
                provisioned: false,
                ssh: true,
                ..RUNNING
            },
            "VMProvisioned",
        ),
        (
            World {
                address: false,
                refused: true,
                cluster_ready: false,
                ..RUNNING
            },
            "VMProvisioned",
        ),
        (
            World {
                vmi: Thing::Absent,
                ..RUNNING
            },
            "VMNotReady",
        ),
        (
            World {
                recorded: None,
                ..RUNNING
            },
            "RecordPlacement",
        ),
        (GONE, "VMNotFound"),
        (
            World {
                deleting: true,
                owned: false,
                ..RUNNING
            },
            "DeleteVm",
        ),
        (
            World {
                deleting: true,
                vm: Thing::OursTerminating,
                ..RUNNING
            },
            "Deleting",
        ),
        (
            World {
                deleting: true,
                vm: Thing::Absent,
                ..RUNNING
            },
            "DeleteVmi",
        ),
        (
            World {
                deleting: true,
                ..GONE
            },
            "RemoveFinalizer",
        ),
        (
            World {
                deleting: true,
                vm: Thing::Foreign,
                ..GONE
            },
            "RemoveFinalizer",
        ),
        (
            World {
                deleting: true,
                recorded: Some("https://there"),
                ..GONE
            },
            "InfraClusterChanged",
        ),
        (
            World {
                deleting: true,
                pending: true,
                ..GONE
            },
            "Deleting",
        ),
        (
            World {
                deleting: true,
                reachable: false,
                abandoned: Some("parent"),
                ..RUNNING
            },
            "Abandon",
        ),
        (
            World {
                provisioned: false,
                parent: Some("other"),
                ..GONE
            },
            "NamespaceConflict",
        ),
        (
            World {
                provisioned: false,
                has_namesake: true,
                ..GONE
            },
            "ClusterNameConflict",
        ),
        (
            World {
                provisioned: false,
                claim: Some(Claim::Waiting),
                ..GONE
            },
            "WaitingForIPAddress",
        ),
    ] {
        assert_eq!(world.outcome(), expected, "{world:?}");
    }
    assert!(lifecycle::needs_live_facts(&GONE.seen()) && !lifecycle::needs_live_facts(&RUNNING.seen()));
}

#[test]
fn a_deletion_names_the_host_and_the_way_out_if_it_is_lost() {
    for vm in [Thing::OursTerminating, Thing::Absent] {
        let world = World {
            deleting: true,
            vm,
            vmi: Thing::OursTerminating,
            ..RUNNING
        };
        let message = decide(&world.seen(), &world.facts()).findings.vm.unwrap().message;
        assert!(
            message.contains("host rack-1") && message.contains("out-of-service"),
            "{message}"
        );
    }
}

/// Whether this action is right in this world. `is_live` says that its facts are read from the API servers.
fn is_right(action: &Action, world: &World, is_live: bool) -> bool {
    let is_ours = |thing| matches!(thing, Thing::Ours | Thing::OursTerminating);
    let is_in_place = world.reachable && world.recorded != Some("https://there");
    let is_abandoned =
        world.abandoned == Some("machine") || (world.abandoned.is_some() && world.parent.is_some());
    let may_destroy = world.reachable && world.deleting && is_live && !world.pending;
    let may_clean_up = may_destroy && is_in_place && !is_ours(world.vm) && !is_ours(world.vmi);
    let may_create = !world.deleting
        && !world.provisioned
        && !world.refused
        && !world.has_namesake
        && world.reachable
        && world.finalizer
        && world.recorded == Some("here")
        && world.parent == Some("ns")
        && world.vm == Thing::Absent;
    let has_address = world.claim.is_none_or(|claim| claim == Claim::Bound);
    let lives = !world.deleting;
    let has_lost_disk = is_ours(world.vm)
        && world.member.is_some()
        && (world.member == Some(Some("earlier")) || world.vmi != Thing::Ours);
    match action {
        Action::AdoptUserData(_) => {
            world.reachable && world.secrets == Some("go") && (is_ours(world.vm) || may_clean_up)
        }
        Action::RecordPlacement(_) => world.reachable && (is_in_place || is_ours(world.vm)),
        Action::Image(_) => may_create,
        Action::Resize { .. } => false,
        Action::CreateClaim(_) => may_create && world.claim == Some(Claim::Absent),
        Action::CreateNetworkData(_) => may_create && has_address && world.secrets.is_none(),
        Action::UpdateNetworkData(..) => may_create && has_address && world.secrets == Some("ns"),
        Action::WriteUserData { .. } | Action::CreateVm(_) => may_create && has_address,
        Action::SetProviderId(_) => {
            lives && !world.ssh && world.vm == Thing::Ours && world.address && !has_lost_disk
        }
        Action::SetNodeProviderId(_) => lives && world.provisioned && is_ours(world.vm) && !world.node_has_id,
        Action::RecordMember(_) => lives && world.member.is_some(),
        Action::GuardVm(..) => lives && world.vm == Thing::Ours && world.member.flatten().is_some(),
        Action::RequestReplacement(..) => {
            let is_gone =
                is_live && world.provisioned && world.vm == Thing::Absent && world.recorded == Some("here");
            lives && world.reachable && world.marked.is_none() && (is_gone || has_lost_disk)
        }
        Action::WithdrawReplacement(_) => {
            lives && world.marked == Some("capkv: VMNotFound") && world.vm == Thing::Ours && !has_lost_disk
        }
        Action::Evacuate { .. } => lives && world.has_turn && is_in_place && !is_ours(world.vm),
        Action::OwnClaim(_) => lives && world.claim != Some(Claim::Foreign),
        Action::RefreshUserData { .. } => lives && world.vm == Thing::Ours && world.bootstrap_data,
        Action::DeleteVm(_) => may_destroy && world.vm == Thing::Ours,
        Action::DeleteVmi(_) => may_destroy && world.vmi == Thing::Ours && !is_ours(world.vm),
        Action::DeleteOrphanVm(_) => may_destroy && world.vm == Thing::Ours && world.made_for_it,
        Action::DeleteSecret(secret) => {
            let is_unused = match secret.name() {
                "boot-userdata" => world.secrets != Some("other") && !world.user_data_in_use,
                _ => world.secrets == Some("ns"),
            };
            may_clean_up && is_unused && world.vm == Thing::Absent
        }
        Action::ReleaseClaim(_) if lives => may_create && world.claim == Some(Claim::Deleting),
        Action::ReleaseClaim(_) => {
            world.claim != Some(Claim::Foreign) && (may_clean_up || (is_live && is_abandoned))
        }
        Action::RemoveFinalizer(_) => may_clean_up,
        Action::Abandon => world.deleting && is_live && is_abandoned && !is_in_place,
    }
}

#[test]
fn a_vanished_machines_vm_and_secrets_do_not_wait_for_a_pending_creation() {
    for (world, expected) in [
        (RUNNING, &["DeleteOrphanVm"][..]),
        (GONE, &["DeleteSecret", "DeleteSecret"]),
    ] {
        let world = World {
            deleting: true,
            claim: Some(Claim::Bound),
            secrets: Some("ns"),
            ..world
        };
        let (seen, leftovers) = (world.seen(), world.leftovers(true));
        let (actions, then) = orphans::clean_up(&seen, Some(&leftovers), true);
        let names: Vec<&str> = actions.iter().map(Into::into).collect();
        assert_eq!((&names[..], then), (expected, orphans::Then::LookAgain));
    }
}

#[test]
fn no_state_destroys_or_leaks_a_vm() {
    let config = ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    let kinds = RefCell::new(BTreeSet::<&str>::new());
    let check = |world: World| {
        let (seen, facts) = (world.seen(), world.facts());
        let plan = decide(&seen, &facts);
        // The same world, had the machine gone in spite of its finalizer.
        let leftovers = world.leftovers(true);
        let has_vanished = world.deleting && !world.pending;
        let orphaned = if has_vanished {
            orphans::clean_up(&seen, Some(&leftovers), false).0
        } else {
            Vec::new()
        };
        let is_live = lifecycle::needs_live_facts(&seen);
        for action in plan.actions.iter().chain(&orphaned) {
            kinds.borrow_mut().insert(action.into());
            prop_assert!(
                world.pause.is_none() && is_right(action, &world, is_live),
                "{action:?}"
            );
        }
        let names: Vec<&str> = plan.actions.iter().map(Into::into).collect();
        if names.contains(&"RemoveFinalizer") {
            let leaves_secrets =
                world.secrets == Some("ns") && world.vm == Thing::Absent && !names.contains(&"DeleteSecret");
            let holds_claim = world
                .claim
                .is_some_and(|claim| ![Claim::Absent, Claim::Foreign].contains(&claim));
            prop_assert!(!leaves_secrets && holds_claim == names.contains(&"ReleaseClaim"));
            prop_assert_eq!(names.last(), Some(&"RemoveFinalizer"));
        }
        Ok(())
    };
    TestRunner::new(config).run(&worlds(), check).unwrap();
    // The image cache is tested on a real API server, whose preconditions it rests on. A resize has its own table.
    assert_eq!(
        kinds.take(),
        Action::VARIANTS
            .iter()
            .copied()
            .filter(|kind| !["Image", "Resize"].contains(kind))
            .collect()
    );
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
        [self.vm, self.vmi]
            .iter()
            .any(|thing| matches!(thing, Thing::Ours | Thing::OursTerminating))
    }

    /// Runs one pass that starts from the `cached` VM and VMI, and applies its actions.
    fn pass(&mut self, (vm, vmi): (Thing, Thing)) {
        let cached = World {
            vm,
            vmi,
            ..self.clone()
        };
        let observed = if lifecycle::needs_live_facts(&cached.seen()) {
            self.clone()
        } else {
            cached
        };
        let (seen, facts) = (observed.seen(), observed.facts());
        let may_destroy = self.deleting && self.pause.is_none();
        for action in decide(&seen, &facts).actions.iter() {
            match action {
                Action::RecordPlacement(_) => (self.finalizer, self.recorded) = (true, Some("here")),
                Action::CreateVm(_) if self.vm == Thing::Absent => self.vm = Thing::Ours,
                Action::SetProviderId(_) => self.provisioned = true,
                Action::DeleteVm(_) => {
                    assert!(may_destroy && self.vm == Thing::Ours, "{self:?}");
                    self.vm = Thing::OursTerminating;
                }
                Action::DeleteVmi(_) => {
                    assert!(may_destroy && self.vmi == Thing::Ours, "{self:?}");
                    self.vmi = Thing::OursTerminating;
                }
                Action::RemoveFinalizer(_) | Action::Abandon => self.finalizer = false,
                _ => {}
            }
        }
        assert!(
            self.finalizer || !self.has_vm(),
            "a VM has no finalizer to guard it: {self:?}"
        );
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
