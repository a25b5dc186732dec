//! Why a VM is not ready, and whether it ever can be. No I/O.

use std::sync::Arc;

use capkv_api::kubevirt::{Condition, DataVolume, VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{OUT_OF_SERVICE_TAINT, label};

use crate::status::{Reason, Severity, Verdict};

/// Of each end of a long error. libvirt's begin with a command line, and end with the cause.
const KEPT_BYTES: usize = 300;
const PASST_ADVICE: &str = "With no `ports` on its interface, passt opens a socket for every port. Raise the \
                            hosts' hard limit of open files for containers, or list the ports";

/// A verdict if the VM will not run again. One that is merely stopped can be started.
pub fn terminal(vm: &VirtualMachine, vmi: Option<&VirtualMachineInstance>) -> Option<Verdict> {
    let cause = match vm
        .label(label::VM_IS_TERMINAL)
        .or(vmi.and_then(|vmi| vmi.label(label::VM_IS_TERMINAL)))
    {
        Some(value) => format!("is labelled {}={value}", label::VM_IS_TERMINAL),
        None if vm.spec.run_strategy == "Once" && vmi?.has_ended() && !vmi?.is_deleting() => {
            "has ended, and runs only once".into()
        }
        None => return None,
    };
    Some(Verdict::problem(
        Reason::VMTerminal,
        format!("The VM {cause}. Delete the Machine to replace it"),
    ))
}

/// `last_error` is one that KubeVirt may no longer show.
pub fn why_not_ready(
    vm: &VirtualMachine,
    vmi: Option<&VirtualMachineInstance>,
    data_volumes: &[Arc<DataVolume>],
    last_error: Option<&str>,
) -> Verdict {
    // A VM keeps the conditions of its last VMI, so the state decides whether this still applies.
    if let Some(cause) = vm
        .condition("PodScheduled")
        .filter(|_| vm.state() == "ErrorUnschedulable")
    {
        return Verdict::problem(
            Reason::Unschedulable,
            format!("No host can run the VM: {}", cause.message),
        );
    }
    let failure = vm.condition("Failure").filter(|failure| failure.is_true());
    // With no instance in sight, these states mean that there is one.
    let has_instance =
        vmi.is_some() || !matches!(vm.state(), "Stopped" | "CrashLoopBackOff" | "Provisioning");
    let (present, past) = match sync_error(vm, vmi) {
        error if has_instance => (error.or(failure), last_error),
        error => (failure, last_error.or(error.map(|error| error.message.as_str()))),
    };
    let disk = data_volumes.iter().find_map(|volume| unfinished(volume));
    if let Some(disk) = disk
        .as_ref()
        .filter(|disk| disk.severity == Severity::Problem || present.is_none())
    {
        return disk.clone();
    }

    let state = Some(vm.state())
        .filter(|state| !state.is_empty())
        .unwrap_or("KubeVirt has not reported on it yet");
    let mut message = format!("The VM is not ready: {state}");
    let is_problem = match (present, past) {
        (Some(error), _) => {
            message += &format!(": {}", shortened(&error.message));
            !is_ordinary_wait(error)
        }
        (None, Some(error)) => {
            message += &format!(". KubeVirt's last error: {}", shortened(error));
            true
        }
        (None, None) => {
            let pause = vm
                .condition("Paused")
                .filter(|paused| paused.is_true() && state == "Paused");
            let unready = vmi
                .filter(|vmi| vmi.is_running())
                .and_then(|vmi| vmi.condition("Ready"));
            if let Some(cause) = pause
                .or(unready)
                .filter(|condition| !condition.message.is_empty())
            {
                message += &format!(": {}", shortened(&cause.message));
            }
            state == "CrashLoopBackOff" || pause.is_some_and(|pause| pause.reason == "PausedIOError")
        }
    };
    let error = present.map(|condition| condition.message.as_str()).or(past);
    for sentence in disk
        .map(|disk| disk.message)
        .into_iter()
        .chain(advice(vm, vmi, error))
    {
        message = format!("{}. {sentence}", message.trim_end_matches('.'));
    }
    if is_problem {
        Verdict::problem(Reason::VMNotReady, message)
    } else {
        Verdict::waiting(Reason::VMNotReady, message)
    }
}

/// What KubeVirt could not do for the instance. The VM has a copy, which is late and outlasts the instance.
pub fn sync_error<'a>(
    vm: &'a VirtualMachine,
    vmi: Option<&'a VirtualMachineInstance>,
) -> Option<&'a Condition> {
    let conditions = [
        vmi.and_then(|vmi| vmi.condition("Synchronized")),
        vm.condition("Synchronized"),
    ];
    conditions
        .into_iter()
        .flatten()
        .find(|condition| !condition.is_true() && !condition.message.is_empty())
}

/// Every VM with a persistent TPM or EFI state waits for the claim that holds it.
pub fn is_ordinary_wait(error: &Condition) -> bool {
    error.reason == "BackendStorageNotReady"
}

/// `None` if the instance is on no host. One on a lost host stays until its Pod has been removed.
pub fn waiting_for_stop(vmi: &VirtualMachineInstance) -> Option<String> {
    Some(format!(
        "Waiting for the VM to stop on host {}. {}",
        vmi.host()?,
        if_host_is_lost()
    ))
}

fn if_host_is_lost() -> String {
    format!(
        "If that host is lost, make sure that it is off, then delete its Node or give it the taint \
         {OUT_OF_SERVICE_TAINT}"
    )
}

/// Leaves out the middle of a long error.
pub fn shortened(error: &str) -> String {
    if error.len() <= 2 * KEPT_BYTES {
        return error.into();
    }
    let (head, tail) = (
        error.floor_char_boundary(KEPT_BYTES),
        error.floor_char_boundary(error.len() - KEPT_BYTES),
    );
    format!("{} ... {}", &error[..head], &error[tail..])
}

fn advice(vm: &VirtualMachine, vmi: Option<&VirtualMachineInstance>, error: Option<&str>) -> Option<String> {
    let mut interfaces = vm.spec.template.spec.domain.devices.interfaces.iter();
    let may_be_passt = error.map_or(vm.state() == "CrashLoopBackOff", |error| {
        error.contains("passt") || error.contains("open files")
    });
    if may_be_passt
        && interfaces.any(|interface| interface.passt_binding.is_some() && interface.ports.is_empty())
    {
        return Some(PASST_ADVICE.into());
    }
    if vm.waits_to_be_started() {
        return Some(format!(
            "It runs {}, so if it stays off, run `virtctl start`",
            vm.run_strategy()
        ));
    }
    let vmi = vmi?;
    if vmi.is_deleting() {
        return waiting_for_stop(vmi);
    }
    // Kubernetes gives no reason when it takes the Pods of a silent Node for not ready, and later evicts them.
    let ready = vmi
        .condition("Ready")
        .filter(|ready| matches!(ready.reason.as_str(), "" | "PodTerminating"));
    let host = vmi.host().filter(|_| vmi.is_running() && ready.is_some())?;
    Some(format!("It is on host {host}. {}", if_host_is_lost()))
}

/// `None` once the DataVolume is filled.
pub fn unfinished(volume: &DataVolume) -> Option<Verdict> {
    let status = volume.status.clone().unwrap_or_default();
    let obstacle = |kind: &str| {
        status
            .conditions
            .iter()
            .find(|condition| condition.kind == kind && !condition.is_true() && !condition.message.is_empty())
    };
    let obstacle = obstacle("Running").or(obstacle("Bound"));
    let progress = status.progress.ends_with('%').then_some(status.progress.as_str());
    let details = [
        Some(status.phase.as_str()).filter(|phase| !phase.is_empty()),
        progress,
        obstacle.map(|obstacle| obstacle.message.as_str()),
    ];
    let details: Vec<_> = details.into_iter().flatten().collect();
    let message = format!(
        "DataVolume {} is not ready: {}",
        volume.name(),
        details.join(", ")
    );
    Some(
        match (
            status.phase.as_str(),
            obstacle.map(|obstacle| obstacle.reason.as_str()),
        ) {
            ("Succeeded", _) => return None,
            (_, Some("ImagePullFailed")) => Verdict::problem(Reason::DVImagePullFailed, message),
            ("Failed", _) | (_, Some("Error" | "CrashLoopBackOff")) => {
                Verdict::problem(Reason::DVFailed, message)
            }
            ("" | "Pending", _) => Verdict::waiting(Reason::DVPending, message),
            _ => Verdict::waiting(Reason::DVNotReady, message),
        },
    )
}

#[cfg(test)]
mod tests;
