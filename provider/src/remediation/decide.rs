//! The next step for a KubevirtRemediation. No I/O.

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::remediation::KubevirtRemediation;
use jiff::{SignedDuration, Timestamp};

use crate::machine::{Observed, terminal};
use crate::verdict::Halt;

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Halt(Halt),
    /// Note a try before making it, so that a crash in between repeats none.
    Count,
    Restart(&'a VirtualMachineInstance),
    WaitUntil(Timestamp),
    /// For this cause.
    HandBack(&'static str),
}

pub fn decide<'a>(remediation: &KubevirtRemediation, seen: &'a Observed, now: Timestamp) -> Step<'a> {
    let vm = match (&seen.infra, seen.our_vm()) {
        (Err(halt), _) => return Step::Halt(halt.clone()),
        (Ok(_), Some(vm)) => vm,
        (Ok(infra), None) => {
            let elsewhere = infra.placement.elsewhere(seen.machine.as_ref());
            return elsewhere
                .map_or(Step::HandBack("There is no VM to restart"), |it| Step::Halt(Halt::Watched(it)));
        }
    };
    if terminal(vm, seen.our_vmi()).is_some() {
        return Step::HandBack("The VM cannot recover");
    }
    if seen.is_delivered() {
        return Step::HandBack("KubeStellar offers no way to restart the VM");
    }
    if vm.forgets_on_restart() {
        return Step::HandBack("A restart would wipe the VM's disk");
    }
    if !vm.starts_by_itself() {
        return Step::HandBack("KubeVirt would not start the VM again");
    }
    let status = remediation.status.clone().unwrap_or_default();
    let counted =
        seen.our_vmi().filter(|vmi| status.restarted_instance_uid.as_deref() == Some(vmi.unique_id()));
    if let Some(vmi) = counted.filter(|vmi| !vmi.is_deleting()) {
        return Step::Restart(vmi);
    }
    let timeout = SignedDuration::from_secs(remediation.spec.timeout_seconds.unwrap_or(300).into());
    match status.last_remediated.and_then(|last| last.0.checked_add(timeout).ok()) {
        Some(deadline) if now < deadline => Step::WaitUntil(deadline),
        _ if status.retry_count.unwrap_or(0) < remediation.spec.retry_limit.unwrap_or(1) => Step::Count,
        _ => Step::HandBack("Restarting did not help"),
    }
}
