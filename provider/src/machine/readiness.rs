//! Why a VM is not ready, and whether it ever can be. No I/O.

use std::sync::Arc;

use capkv_api::kubevirt::{DataVolume, VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::label;

use crate::verdict::Verdict;

pub const TERMINAL: &str = "VMTerminal";
pub const NOT_FOUND: &str = "VMNotFound";

/// A verdict if the VM will not run again. One that is merely stopped can be started.
pub fn terminal(vm: &VirtualMachine, vmi: Option<&VirtualMachineInstance>) -> Option<Verdict> {
    let cause = match vm.label(label::VM_IS_TERMINAL).or(vmi.and_then(|it| it.label(label::VM_IS_TERMINAL))) {
        Some(value) => format!("is labelled {}={value}", label::VM_IS_TERMINAL),
        None if vm.spec.run_strategy == "Once" && vmi?.has_ended() && !vmi?.is_deleting() => {
            "has ended, and runs only once".into()
        }
        None => return None,
    };
    Some(Verdict::problem(TERMINAL, format!("The VM {cause}. Delete the Machine to replace it")))
}

pub fn why_not_ready(vm: &VirtualMachine, data_volumes: &[Arc<DataVolume>]) -> Verdict {
    let state = vm.status.as_ref().map(|status| status.printable_status.as_str()).filter(|it| !it.is_empty());
    let message = format!("The VM is not ready: {}", state.unwrap_or("KubeVirt has not reported on it yet"));
    // A VM keeps the conditions of its last VMI, so the state decides whether they still apply.
    if let Some(cause) = vm.condition("PodScheduled").filter(|_| state == Some("ErrorUnschedulable")) {
        return Verdict::problem("Unschedulable", format!("No host can run the VM: {}", cause.message));
    }
    if let Some(unfinished) = data_volumes.iter().find_map(|volume| unfinished(volume)) {
        return unfinished;
    }
    let pull =
        vm.condition("Synchronized").filter(|_| matches!(state, Some("ErrImagePull" | "ImagePullBackOff")));
    // As when a quota refuses the launcher Pod.
    let refusal =
        vm.condition("Synchronized").filter(|it| state == Some("Starting") && it.reason == "FailedCreate");
    match pull.or(refusal).or(vm.condition("Failure").filter(|failure| failure.is_true())) {
        Some(cause) => Verdict::problem("VMNotReady", format!("{message}: {}", cause.message)),
        None if state == Some("CrashLoopBackOff") => Verdict::problem("VMNotReady", message),
        None => Verdict::waiting("VMNotReady", message),
    }
}

fn unfinished(volume: &DataVolume) -> Option<Verdict> {
    let status = volume.status.clone().unwrap_or_default();
    let obstacle = |kind: &str| {
        status.conditions.iter().find(|it| it.kind == kind && !it.is_true() && !it.message.is_empty())
    };
    let obstacle = obstacle("Running").or(obstacle("Bound"));
    let progress = status.progress.ends_with('%').then_some(status.progress.as_str());
    let details = [
        Some(status.phase.as_str()).filter(|it| !it.is_empty()),
        progress,
        obstacle.map(|it| it.message.as_str()),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    let message = format!("DataVolume {} is not ready: {}", volume.name(), details.join(", "));
    Some(match (status.phase.as_str(), obstacle.map(|it| it.reason.as_str())) {
        ("Succeeded", _) => return None,
        (_, Some("ImagePullFailed")) => Verdict::problem("DVImagePullFailed", message),
        ("Failed", _) | (_, Some("Error" | "CrashLoopBackOff")) => Verdict::problem("DVFailed", message),
        ("" | "Pending", _) => Verdict::waiting("DVPending", message),
        _ => Verdict::waiting("DVNotReady", message),
    })
}
