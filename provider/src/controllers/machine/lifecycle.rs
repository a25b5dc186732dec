//! Which stage of its life a machine is in. No I/O.

use capkv_api::addresses;
use capkv_api::capi::{Cluster, Machine, is_paused};
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer};
use capkv_runtime::client::{Key, Patch};
use capkv_runtime::infra::cluster_namespace;

use super::bootstrap::ssh::verdicts;
use crate::connections::placement::{Placement, is_abandoned, is_original, stale_owner, with_abandon_hint};
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::facts::{Infra, MachineFacts, waiting_for_cluster};
use crate::vm::{failure_domain, kubestellar, member, readiness};

/// What is known of a guest's start, beyond what its VM shows.
#[derive(Clone, Debug, Default)]
pub struct Startup {
    /// What the ssh check has found, while one runs.
    pub check: Option<Verdict>,
    /// KubeVirt's latest complaint since the VM last ran, which it may no longer show.
    pub last_error: Option<String>,
}

#[derive(Debug)]
pub enum Stage<'a> {
    /// Our finalizer is off.
    Finished,
    Paused,
    Blocked(Blocked),
    /// Nothing is to be made or deleted now. The verdict is on the VM.
    Steady(Verdict),
    /// This patch has to record the placement first.
    Unrecorded(Patch),
    Creating(NewMachine<'a>),
    /// The guest has come up for the first time.
    Provisioned,
    /// The machine is being deleted, and its VM or else its instance is not yet.
    Stopping,
    /// The VM and its instance have gone.
    Releasing(&'a Placement),
    Abandoning,
    /// A restored copy goes, to be restored again. All that it names is still in use.
    Discarding,
}

/// A machine that has all that it needs from Cluster API.
#[derive(Debug)]
pub struct NewMachine<'a> {
    pub placement: &'a Placement,
    pub owner: &'a Machine,
    pub bootstrap_secret: &'a str,
}

/// Whether what would follow cannot be undone, or rests on an absence, which a cache cannot prove.
pub fn needs_live_facts(seen: &MachineFacts) -> bool {
    match stage(seen, &Startup::default()) {
        Stage::Stopping | Stage::Releasing(_) | Stage::Abandoning | Stage::Discarding => true,
        Stage::Steady(verdict) => {
            verdict.reason == Reason::VMNotFound || (seen.our_vmi().is_none() && member::has_lost_disk(seen))
        }
        Stage::Finished
        | Stage::Paused
        | Stage::Blocked(_)
        | Stage::Unrecorded(_)
        | Stage::Creating(_)
        | Stage::Provisioned => false,
    }
}

pub fn stage<'a>(seen: &'a MachineFacts, startup: &Startup) -> Stage<'a> {
    let machine = seen.machine.as_ref();
    if machine.is_deleting() && !machine.has_finalizer(finalizer::MACHINE) {
        return Stage::Finished;
    }
    if is_paused(machine, seen.cluster.as_deref()) {
        return Stage::Paused;
    }
    let infra = match &seen.infra {
        Ok(infra) => infra,
        Err(blocked) => return when_unreachable(seen, blocked.clone()),
    };
    if let Some(verdict) = stale_owner(machine, "Machine", seen.owner.as_deref()) {
        return when_unreachable(seen, Blocked::UntilChange(verdict));
    }
    let placement = &infra.placement;
    if let Some(vm) = seen.our_vm() {
        if !is_recorded(seen, placement) {
            return Stage::Unrecorded(record(seen, placement, vm.user_data_secret()));
        }
    } else if let Some(elsewhere) = placement.elsewhere(machine) {
        return when_unreachable(seen, Blocked::UntilChange(elsewhere));
    }
    if machine.is_deleting() {
        return when_deleting(seen, placement);
    }
    match seen.our_vm() {
        Some(vm) => with_vm(seen, startup, infra, vm),
        None => without_vm(seen, infra),
    }
}

fn when_unreachable<'a>(seen: &MachineFacts, blocked: Blocked) -> Stage<'a> {
    if !seen.machine.is_deleting() || blocked == Blocked::Loading {
        return Stage::Blocked(blocked);
    }
    if is_abandoned(seen.machine.as_ref()) || seen.parent.as_deref().is_some_and(is_abandoned) {
        return match stale_owner(seen.machine.as_ref(), "Machine", seen.owner.as_deref()) {
            Some(_) => Stage::Discarding,
            None => Stage::Abandoning,
        };
    }
    Stage::Blocked(with_abandon_hint(blocked))
}

fn when_deleting<'a>(seen: &MachineFacts, placement: &'a Placement) -> Stage<'a> {
    match (seen.our_vm(), seen.our_vmi()) {
        (Some(vm), _) if !vm.is_deleting() => Stage::Stopping,
        (None, Some(vmi)) if !vmi.is_deleting() => Stage::Stopping,
        (None, None) => Stage::Releasing(placement),
        (_, vmi) => {
            let message = vmi.and_then(readiness::waiting_for_stop);
            let message = message.unwrap_or_else(|| "Waiting for the VM to stop and go".into());
            Stage::Steady(Verdict::waiting(Reason::Deleting, message))
        }
    }
}

fn without_vm<'a>(seen: &'a MachineFacts, infra: &'a Infra) -> Stage<'a> {
    let machine = seen.machine.as_ref();
    let placement = &infra.placement;
    let vm_key = Key::new(&placement.namespace, machine.name());
    if infra.vm.is_some() {
        // Whoever may not use the namespace may not learn what is in it.
        return match &placement.refusal {
            Some(refusal) => Stage::Steady(refusal.clone()),
            None => Stage::Blocked(name_conflict(&vm_key)),
        };
    }
    if machine.is_provisioned() {
        // Its join token has expired and its disk may be gone, so a new VM would never be this node.
        let advice = if is_original(machine) {
            "Delete the Machine to replace it"
        } else {
            "Unless a restore is about to bring it back, delete the Machine to replace it"
        };
        let message = format!("VirtualMachine {vm_key} no longer exists. {advice}");
        return Stage::Steady(Verdict::problem(Reason::VMNotFound, message));
    }
    let new = match new_machine(seen, placement) {
        Ok(new) => new,
        Err(verdict) => return Stage::Steady(verdict),
    };
    let user_data = names::user_data_secret(new.bootstrap_secret);
    let has_domain = failure_domain::record(seen.domain())
        .iter()
        .all(|(key, value)| machine.annotation(key) == *value);
    let has_secrets = machine.annotation(annotation::USER_DATA_SECRET) == Some(&user_data)
        && (machine.annotation(annotation::NETWORK_DATA_SECRET).is_some()
            || !machine.spec.has_network_data());
    if is_recorded(seen, placement) && has_domain && has_secrets {
        Stage::Creating(new)
    } else {
        Stage::Unrecorded(record(seen, placement, Some(&user_data)))
    }
}

/// The error says what is still missing, or what forbids the VM.
fn new_machine<'a>(seen: &'a MachineFacts, placement: &'a Placement) -> Result<NewMachine<'a>, Verdict> {
    let Some(owner) = seen.owner.as_deref() else {
        return Err(Verdict::waiting(
            Reason::WaitingForMachine,
            "Waiting for a Machine to own this one",
        ));
    };
    let progress = seen
        .cluster
        .as_deref()
        .map(Cluster::initialization)
        .unwrap_or_default();
    // Only it knows the failure domains, and whether the VM must wait for a NetworkPolicy.
    let lacks_parent = seen.parent.is_none()
        && seen
            .cluster
            .as_ref()
            .is_some_and(|cluster| cluster.spec.infrastructure_ref.kind == "KubevirtCluster");
    if !progress.infrastructure_provisioned || lacks_parent {
        return Err(waiting_for_cluster());
    }
    if let Some(obstacle) = failure_domain::obstacle(&seen.machine, owner, seen.parent.as_deref(), placement)
    {
        return Err(obstacle);
    }
    let bootstrap_secret = owner
        .spec
        .bootstrap
        .data_secret_name
        .as_deref()
        .unwrap_or_default();
    if bootstrap_secret.is_empty() {
        return Err(
            if progress.control_plane_initialized || owner.is_control_plane() {
                Verdict::waiting(
                    Reason::WaitingForBootstrapData,
                    "Waiting for the Machine's bootstrap data",
                )
            } else {
                Verdict::waiting(
                    Reason::WaitingForControlPlaneAvailable,
                    "Waiting for the control plane to start",
                )
            },
        );
    }
    match placement
        .refusal
        .clone()
        .or_else(|| namespace_conflict(seen, placement))
    {
        Some(refusal) => Err(refusal),
        None => Ok(NewMachine {
            placement,
            owner,
            bootstrap_secret,
        }),
    }
}

/// Neither the control-plane Service nor a mirror can reach a VM in another namespace.
fn namespace_conflict(seen: &MachineFacts, placement: &Placement) -> Option<Verdict> {
    let parent = seen.parent.as_deref()?;
    let expected = cluster_namespace(parent, placement.secret.as_ref())?;
    if expected == placement.namespace || !parent.spec.wants_service() {
        return None;
    }
    let message = format!(
        "The VM would be in namespace {}, where the cluster's Services in {expected} cannot reach it. \
         Use a template that names {expected}, or no namespace",
        placement.namespace
    );
    Some(Verdict::problem(Reason::NamespaceConflict, message))
}

fn with_vm<'a>(seen: &MachineFacts, startup: &Startup, infra: &Infra, vm: &VirtualMachine) -> Stage<'a> {
    if let Some(terminal) = readiness::terminal(vm, seen.our_vmi()) {
        return Stage::Steady(terminal);
    }
    let last_error = startup.last_error.as_deref();
    if seen.is_delivered() {
        return match kubestellar::verdict(vm, infra.destinations.as_ref(), last_error) {
            verdict if verdict.is_good() && !seen.machine.is_provisioned() => Stage::Provisioned,
            verdict => Stage::Steady(verdict),
        };
    }
    let Some(vmi) = seen.our_vmi().filter(|vmi| vmi.is_ready() && !vm.is_deleting()) else {
        return Stage::Steady(readiness::why_not_ready(
            vm,
            seen.our_vmi(),
            &infra.data_volumes,
            last_error,
        ));
    };
    if !seen.machine.is_provisioned() {
        if addresses::node_addresses(vmi, None).is_empty() {
            let message = "The VM runs but reports no IP address, or none that fits its addressRules. \
                           Off the pod network, it needs a guest agent";
            return Stage::Steady(Verdict::waiting(Reason::WaitingForAddress, message));
        }
        if verdicts::of_machine(seen, startup.check.as_ref()).is_good() && !member::has_lost_disk(seen) {
            return Stage::Provisioned;
        }
    }
    Stage::Steady(Verdict::good(Reason::VMProvisioned, ""))
}

fn is_recorded(seen: &MachineFacts, placement: &Placement) -> bool {
    placement.is_recorded_with_finalizer(seen.machine.as_ref(), finalizer::MACHINE)
        && is_original(seen.machine.as_ref())
}

fn record(seen: &MachineFacts, placement: &Placement, user_data: Option<&str>) -> Patch {
    let machine = seen.machine.as_ref();
    let mut patch = placement
        .record(machine, finalizer::MACHINE)
        .annotation(annotation::USER_DATA_SECRET, user_data);
    // A VM that exists was not made for the domain that the Machine names now.
    if seen.our_vm().is_none() {
        for (key, value) in failure_domain::record(seen.domain()) {
            patch = patch.annotation(key, value);
        }
    }
    if machine.spec.has_network_data() {
        let name = names::network_data_secret(machine.name());
        patch = patch.annotation(annotation::NETWORK_DATA_SECRET, name.as_str());
    }
    patch
}

pub fn name_conflict(vm: &Key) -> Blocked {
    let message =
        format!("VirtualMachine {vm} exists and is not this machine's. Remove it, or use another name");
    Blocked::UntilRetry(Verdict::problem(Reason::VMNameConflict, message))
}
