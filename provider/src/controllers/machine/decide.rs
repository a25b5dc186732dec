//! The next step for a KubevirtMachine, from what was observed. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::addresses;
use capkv_api::capi::is_paused;
use capkv_api::capi::{Cluster, Machine};
use capkv_api::cluster::{DomainSpec, KubevirtCluster};
use capkv_api::departure::Guest;
use capkv_api::kubevirt::{DataVolume, VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::{CheckStrategy, KubevirtMachine};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer, label};
use capkv_runtime::client::Key;
use capkv_runtime::infra::recorded_secret;

use super::{member, ssh};
use crate::connections::placement::{Placement, is_abandoned, is_original, stale_owner, with_way_out};
use crate::status::verdict::{Halt, Verdict};
use crate::vm::{failure_domain, kubestellar, readiness};

#[derive(Clone, Debug)]
pub struct Observed {
    pub machine: Arc<KubevirtMachine>,
    pub owner: Option<Arc<Machine>>,
    pub cluster: Option<Arc<Cluster>>,
    pub parent: Option<Arc<KubevirtCluster>>,
    pub infra: Result<Infra, Halt>,
    /// What the ssh check has found, while one runs.
    pub check: Option<Verdict>,
    /// KubeVirt's latest complaint since the VM last ran, which it may no longer show.
    pub last_error: Option<String>,
    /// The Cluster, VM and VMI were read from their API servers rather than from caches.
    pub live: bool,
}

/// What has the machine's name in the infra cluster, whoever it belongs to.
#[derive(Clone, Debug)]
pub struct Infra {
    pub placement: Placement,
    pub vm: Option<Arc<VirtualMachine>>,
    pub vmi: Option<Arc<VirtualMachineInstance>>,
    /// The VM's own, while it is not ready.
    pub data_volumes: Vec<Arc<DataVolume>>,
    /// The clusters that KubeStellar sends the VM to, if it does the sending and they can be seen.
    pub destinations: Option<BTreeSet<String>>,
}

impl Observed {
    pub fn domain(&self) -> Option<&DomainSpec> {
        failure_domain::listed(self.owner.as_deref(), self.parent.as_deref())
    }

    /// Whether KubeStellar delivers the VM, so that it has no instance in sight.
    pub fn is_delivered(&self) -> bool {
        self.machine.annotation(annotation::DESTINATION).is_some()
    }

    pub fn our_vm(&self) -> Option<&VirtualMachine> {
        self.infra.as_ref().ok()?.vm.as_deref().filter(|vm| owns(&self.machine, *vm))
    }

    pub fn our_vmi(&self) -> Option<&VirtualMachineInstance> {
        self.infra.as_ref().ok()?.vmi.as_deref().filter(|vmi| owns(&self.machine, *vmi))
    }

    /// Whether nothing is known of the VM: its infra cluster does not answer, or the credentials lead to another.
    pub fn is_out_of_sight(&self) -> bool {
        let is_elsewhere = |infra: &Infra| infra.placement.elsewhere(self.machine.as_ref()).is_some();
        self.our_vm().is_none() && self.infra.as_ref().map_or(true, is_elsewhere)
    }

    /// `None` while there is no instance.
    pub fn guest(&self) -> Option<Guest> {
        let cluster = self.parent.as_ref().map(|parent| &parent.spec);
        Some(Guest::of(self.machine.as_ref(), &self.machine.spec, cluster, self.our_vm()?, self.our_vmi()?))
    }

    /// The guest's, or the one that it will have.
    pub fn hostname(&self) -> Option<&str> {
        self.our_vmi().map(VirtualMachineInstance::hostname).or(self.our_vm().map(VirtualMachine::hostname))
    }
}

pub fn owns(machine: &KubevirtMachine, object: &impl Meta) -> bool {
    object.label(label::MACHINE_NAME) == Some(machine.name())
        && object.label(label::MACHINE_NAMESPACE) == Some(machine.ns())
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Nothing,
    ReportPaused,
    /// Write the status, with this verdict on the VM.
    Report(Verdict),
    Halt(Halt),
    /// Observe again, live: the step that would follow cannot be undone, or rests on an absence.
    Confirm,
    /// Add the finalizer, and record the placement and the Secrets.
    Claim {
        placement: &'a Placement,
        user_data: Option<String>,
    },
    CreateVm {
        placement: &'a Placement,
        owner: &'a Machine,
        bootstrap_secret: &'a str,
    },
    SetProviderId,
    DeleteVm(&'a VirtualMachine),
    DeleteVmi(&'a VirtualMachineInstance),
    /// Delete the user data, unless another VM needs it, and drop the finalizer.
    Release(&'a Placement),
    /// Drop the finalizer without having seen the VM go, as the operator asked.
    Abandon,
}

pub fn decide(seen: &Observed) -> Step<'_> {
    let machine = seen.machine.as_ref();
    if machine.is_deleting() && !machine.has_finalizer(finalizer::MACHINE) {
        return Step::Nothing;
    }
    if is_paused(machine, seen.cluster.as_deref()) {
        return Step::ReportPaused;
    }
    let infra = match &seen.infra {
        Ok(infra) => infra,
        Err(halt) => return out_of_sight(seen, halt.clone()),
    };
    if let Some(verdict) = stale_owner(machine, "Machine", seen.owner.as_deref()) {
        return out_of_sight(seen, Halt::Watched(verdict));
    }
    let placement = &infra.placement;
    if let Some(vm) = seen.our_vm() {
        if !placement.is_claimed_by(machine, finalizer::MACHINE) || !is_original(machine) {
            return Step::Claim { placement, user_data: vm.user_data_secret().map(Into::into) };
        }
    } else if let Some(elsewhere) = placement.elsewhere(machine) {
        return out_of_sight(seen, Halt::Watched(elsewhere));
    }
    match seen.our_vm() {
        _ if machine.is_deleting() => delete(seen, placement),
        Some(vm) => follow(seen, infra, vm),
        None => provision(seen, infra),
    }
}

fn out_of_sight<'a>(seen: &Observed, halt: Halt) -> Step<'a> {
    let is_abandoned =
        is_abandoned(seen.machine.as_ref()) || seen.parent.as_deref().is_some_and(is_abandoned);
    match halt {
        halt if !seen.machine.is_deleting() || halt == Halt::Loading => Step::Halt(halt),
        halt if !is_abandoned => Step::Halt(with_way_out(halt)),
        _ if seen.live => Step::Abandon,
        _ => Step::Confirm,
    }
}

fn delete<'a>(seen: &'a Observed, placement: &'a Placement) -> Step<'a> {
    let step = match (seen.our_vm(), seen.our_vmi()) {
        (Some(vm), _) if !vm.is_deleting() => Step::DeleteVm(vm),
        (None, Some(vmi)) if !vmi.is_deleting() => Step::DeleteVmi(vmi),
        (None, None) => Step::Release(placement),
        (_, vmi) => {
            let message = vmi.and_then(readiness::waiting_for_stop);
            let message = message.unwrap_or_else(|| "Waiting for the VM to stop and go".into());
            return Step::Report(Verdict::waiting("Deleting", message));
        }
    };
    if seen.live { step } else { Step::Confirm }
}

fn provision<'a>(seen: &'a Observed, infra: &'a Infra) -> Step<'a> {
    let (machine, placement) = (seen.machine.as_ref(), &infra.placement);
    let vm_key = Key::new(&placement.namespace, machine.name());
    if infra.vm.is_some() {
        // Whoever may not use the namespace may not learn what is in it.
        return placement.refusal.clone().map_or_else(|| Step::Halt(name_conflict(&vm_key)), Step::Report);
    }
    if machine.is_provisioned() {
        // Its join token has expired and its disk may be gone, so a new VM would never be this node.
        let advice = match is_original(machine) {
            true => "Delete the Machine to replace it",
            false => "Unless a restore is about to bring it back, delete the Machine to replace it",
        };
        let message = format!("VirtualMachine {vm_key} no longer exists. {advice}");
        return if seen.live {
            Step::Report(Verdict::problem(readiness::NOT_FOUND, message))
        } else {
            Step::Confirm
        };
    }
    let Some(owner) = seen.owner.as_deref() else {
        return Step::Report(Verdict::waiting("WaitingForMachine", "Waiting for a Machine to own this one"));
    };
    let progress = seen.cluster.as_deref().map(Cluster::initialization).unwrap_or_default();
    let lacks_domains = seen.parent.is_none()
        && !owner.spec.failure_domain.is_empty()
        && seen.cluster.as_ref().is_some_and(|it| it.spec.infrastructure_ref.kind == "KubevirtCluster");
    if !progress.infrastructure_provisioned || lacks_domains {
        return Step::Report(waiting_for_cluster());
    }
    if let Some(obstacle) = failure_domain::obstacle(machine, owner, seen.parent.as_deref(), placement) {
        return Step::Report(obstacle);
    }
    let Some(bootstrap_secret) = owner.spec.bootstrap.data_secret_name.as_deref().filter(|it| !it.is_empty())
    else {
        return Step::Report(match progress.control_plane_initialized || is_control_plane(owner) {
            true => Verdict::waiting("WaitingForBootstrapData", "Waiting for the Machine's bootstrap data"),
            false => {
                Verdict::waiting("WaitingForControlPlaneAvailable", "Waiting for the control plane to start")
            }
        });
    };
    if let Some(refusal) = placement.refusal.clone().or_else(|| namespace_conflict(seen, placement)) {
        return Step::Report(refusal);
    }
    let user_data = names::user_data_secret(bootstrap_secret);
    let claimed = placement.is_claimed_by(machine, finalizer::MACHINE)
        && is_original(machine)
        && failure_domain::record(seen.domain()).iter().all(|(key, value)| machine.annotation(key) == *value)
        && machine.annotation(annotation::USER_DATA_SECRET) == Some(&user_data)
        && (machine.annotation(annotation::NETWORK_DATA_SECRET).is_some()
            || !machine.spec.has_network_data());
    match claimed {
        true => Step::CreateVm { placement, owner, bootstrap_secret },
        false => Step::Claim { placement, user_data: Some(user_data) },
    }
}

/// The infra namespace of the machine's cluster, if the machine uses its credentials.
pub fn cluster_namespace<'a>(parent: Option<&'a KubevirtCluster>, secret: Option<&Key>) -> Option<&'a str> {
    let parent = parent.filter(|parent| recorded_secret(*parent).as_ref() == secret)?;
    parent.annotation(annotation::INFRA_NAMESPACE)
}

/// Neither the control-plane Service nor a mirror can reach a VM in another namespace.
fn namespace_conflict(seen: &Observed, placement: &Placement) -> Option<Verdict> {
    let expected = cluster_namespace(seen.parent.as_deref(), placement.secret.as_ref())?;
    (expected != placement.namespace && seen.parent.as_ref()?.spec.wants_service()).then(|| {
        let message = format!(
            "The VM would be in namespace {}, where the cluster's Services in {expected} cannot reach it. \
             Use a template that names {expected}, or no namespace",
            placement.namespace
        );
        Verdict::problem("NamespaceConflict", message)
    })
}

fn follow<'a>(seen: &Observed, infra: &Infra, vm: &VirtualMachine) -> Step<'a> {
    if !seen.live && seen.our_vmi().is_none() && member::has_lost_disk(seen) {
        return Step::Confirm;
    }
    if let Some(terminal) = readiness::terminal(vm, seen.our_vmi()) {
        return Step::Report(terminal);
    }
    let last_error = seen.last_error.as_deref();
    if seen.is_delivered() {
        return match kubestellar::verdict(vm, infra.destinations.as_ref(), last_error) {
            verdict if verdict.is_good() && !seen.machine.is_provisioned() => Step::SetProviderId,
            verdict => Step::Report(verdict),
        };
    }
    let Some(vmi) = seen.our_vmi().filter(|vmi| vmi.is_ready() && !vm.is_deleting()) else {
        return Step::Report(readiness::why_not_ready(vm, seen.our_vmi(), &infra.data_volumes, last_error));
    };
    if !seen.machine.is_provisioned() {
        if addresses::node_addresses(vmi, None).is_empty() {
            let message = "The VM runs but reports no IP address, or none that fits its addressRules. \
                           Off the pod network, it needs a guest agent";
            return Step::Report(Verdict::waiting("WaitingForAddress", message));
        }
        if bootstrap_check(seen).is_good() && !member::has_lost_disk(seen) {
            return Step::SetProviderId;
        }
    }
    Step::Report(Verdict::good("VMProvisioned", ""))
}

pub fn bootstrap_check(seen: &Observed) -> Verdict {
    let machine = seen.machine.as_ref();
    match (machine.spec.check_strategy(), machine.annotation(annotation::BOOTSTRAP_CHECK)) {
        (CheckStrategy::None, _) => Verdict::good(ssh::SKIPPED, "checkStrategy is none"),
        _ if seen.is_delivered() => Verdict::good(ssh::SKIPPED, "KubeStellar tells no address to log in to"),
        (CheckStrategy::Ssh, _) if !machine.is_provisioned() => {
            seen.check.clone().unwrap_or_else(ssh::not_yet)
        }
        (CheckStrategy::Ssh, Some(ssh::PASSED)) => ssh::passed(),
        (CheckStrategy::Ssh, Some(ssh::SKIPPED)) => ssh::skipped(),
        (CheckStrategy::Ssh, _) => Verdict::good(ssh::SKIPPED, "The machine was already provisioned"),
    }
}

pub fn is_control_plane(owner: &Machine) -> bool {
    owner.label(label::CONTROL_PLANE).is_some()
}

pub fn waiting_for_cluster() -> Verdict {
    Verdict::waiting(
        "WaitingForClusterInfrastructure",
        "Waiting for the Cluster's infrastructure; see its KubevirtCluster",
    )
}

pub fn name_conflict(vm: &Key) -> Halt {
    let message =
        format!("VirtualMachine {vm} exists and is not this machine's. Remove it, or use another name");
    Halt::Unwatched(Verdict::problem("VMNameConflict", message))
}

#[cfg(test)]
mod tests;
