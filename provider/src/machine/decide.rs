//! The next step for a KubevirtMachine, from what was observed. No I/O.

use std::sync::Arc;

use capkv_api::addresses;
use capkv_api::capi::{Cluster, Machine};
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::{CheckStrategy, KubevirtMachine};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer, label};
use capkv_runtime::client::Key;

use crate::pause::is_paused;
use crate::placement::Placement;
use crate::verdict::{Halt, Verdict};

#[derive(Clone, Debug)]
pub struct Observed {
    pub machine: Arc<KubevirtMachine>,
    pub owner: Option<Arc<Machine>>,
    pub cluster: Option<Arc<Cluster>>,
    pub infra: Result<Infra, Halt>,
    /// The Cluster, VM and VMI were read from their API servers rather than from caches.
    pub live: bool,
}

/// What has the machine's name in the infra cluster, whoever it belongs to.
#[derive(Clone, Debug)]
pub struct Infra {
    pub placement: Placement,
    pub vm: Option<Arc<VirtualMachine>>,
    pub vmi: Option<Arc<VirtualMachineInstance>>,
}

impl Observed {
    pub fn our_vm(&self) -> Option<&VirtualMachine> {
        self.infra.as_ref().ok()?.vm.as_deref().filter(|vm| owns(&self.machine, *vm))
    }

    pub fn our_vmi(&self) -> Option<&VirtualMachineInstance> {
        self.infra.as_ref().ok()?.vmi.as_deref().filter(|vmi| owns(&self.machine, *vmi))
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
    /// Add the finalizer, and record the placement and the user-data Secret.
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
        Err(halt) => return Step::Halt(halt.clone()),
    };
    let placement = &infra.placement;
    if let Some(vm) = seen.our_vm() {
        if !placement.is_claimed_by(machine, finalizer::MACHINE) {
            return Step::Claim { placement, user_data: vm.user_data_secret().map(Into::into) };
        }
    } else if let Some(elsewhere) = placement.elsewhere(machine) {
        return Step::Report(elsewhere);
    }
    match seen.our_vm() {
        _ if machine.is_deleting() => delete(seen, placement),
        Some(vm) => follow(seen, vm),
        None => provision(seen, infra),
    }
}

fn delete<'a>(seen: &'a Observed, placement: &'a Placement) -> Step<'a> {
    let step = match (seen.our_vm(), seen.our_vmi()) {
        (Some(vm), _) if !vm.is_deleting() => Step::DeleteVm(vm),
        (None, Some(vmi)) if !vmi.is_deleting() => Step::DeleteVmi(vmi),
        (None, None) => Step::Release(placement),
        _ => return Step::Report(Verdict::waiting("Deleting", "Waiting for the VM to stop and go")),
    };
    if seen.live { step } else { Step::Confirm }
}

fn provision<'a>(seen: &'a Observed, infra: &'a Infra) -> Step<'a> {
    let (machine, placement) = (seen.machine.as_ref(), &infra.placement);
    let vm_key = Key::new(&placement.namespace, machine.name());
    if infra.vm.is_some() {
        return Step::Halt(name_conflict(&vm_key));
    }
    if machine.is_provisioned() {
        // Its join token has expired and its disk may be gone, so a new VM would never be this node.
        let message = format!("VirtualMachine {vm_key} no longer exists. Delete the Machine to replace it");
        return if seen.live { Step::Report(Verdict::problem("VMNotFound", message)) } else { Step::Confirm };
    }
    let Some(owner) = seen.owner.as_deref() else {
        return Step::Report(Verdict::waiting("WaitingForMachine", "Waiting for a Machine to own this one"));
    };
    let progress = seen.cluster.as_deref().map(Cluster::initialization).unwrap_or_default();
    if !progress.infrastructure_provisioned {
        return Step::Report(waiting_for_cluster());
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
    if let Some(refusal) = &placement.refusal {
        return Step::Report(refusal.clone());
    }
    let user_data = names::user_data_secret(bootstrap_secret);
    let claimed = placement.is_claimed_by(machine, finalizer::MACHINE)
        && machine.annotation(annotation::USER_DATA_SECRET) == Some(&user_data);
    match claimed {
        true => Step::CreateVm { placement, owner, bootstrap_secret },
        false => Step::Claim { placement, user_data: Some(user_data) },
    }
}

fn follow<'a>(seen: &Observed, vm: &VirtualMachine) -> Step<'a> {
    let machine = seen.machine.as_ref();
    let Some(vmi) = seen.our_vmi().filter(|vmi| vmi.is_ready() && !vm.is_deleting()) else {
        return Step::Report(why_not_ready(vm));
    };
    if !machine.is_provisioned() {
        if addresses::node_ips(vmi).is_empty() {
            let message =
                "The VM runs but reports no IP address. Off the pod network, that takes a guest agent";
            return Step::Report(Verdict::waiting("WaitingForAddress", message));
        }
        if bootstrap_check(machine).is_good() {
            return Step::SetProviderId;
        }
    }
    Step::Report(Verdict::good("VMProvisioned", ""))
}

fn why_not_ready(vm: &VirtualMachine) -> Verdict {
    let state = vm.status.as_ref().map(|status| status.printable_status.as_str()).filter(|it| !it.is_empty());
    let message = format!("The VM is not ready: {}", state.unwrap_or("KubeVirt has not reported on it yet"));
    // A VM keeps the conditions of its last VMI, so the state decides whether they still apply.
    let unscheduled = vm.condition("PodScheduled").filter(|_| state == Some("ErrorUnschedulable"));
    match (unscheduled, vm.condition("Failure").filter(|failure| failure.is_true())) {
        (Some(cause), _) => {
            Verdict::problem("Unschedulable", format!("No host can run the VM: {}", cause.message))
        }
        (None, Some(cause)) => Verdict::problem("VMNotReady", format!("{message}: {}", cause.message)),
        (None, None) => Verdict::waiting("VMNotReady", message),
    }
}

pub fn bootstrap_check(machine: &KubevirtMachine) -> Verdict {
    match machine.spec.check_strategy() {
        CheckStrategy::None => Verdict::good("BootstrapCheckSkipped", "checkStrategy is none"),
        CheckStrategy::Ssh if machine.is_provisioned() => {
            Verdict::good("BootstrapCheckSkipped", "The machine was already provisioned")
        }
        CheckStrategy::Ssh => Verdict::problem(
            "SSHCheckNotSupported",
            "This version cannot run the ssh bootstrap check, which is also the default. \
             Set spec.virtualMachineBootstrapCheck.checkStrategy to none",
        ),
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
