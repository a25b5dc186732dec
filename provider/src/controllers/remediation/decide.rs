//! The next step for a KubevirtRemediation. No I/O.

use capkv_api::control_plane::Quorum;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::remediation::KubevirtRemediation;
use jiff::{SignedDuration, Timestamp};

use crate::controllers::machine::{Observed, terminal};
use crate::status::verdict::{Halt, Verdict};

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

/// `quorum` is `None` unless the machine is an etcd member that must be protected.
pub fn decide<'a>(
    remediation: &KubevirtRemediation,
    seen: &'a Observed,
    quorum: Option<Quorum>,
    now: Timestamp,
) -> Step<'a> {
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
    // With no instance there is nothing to restart, and a try only waits for KubeVirt.
    if let Some((quorum, guest)) = quorum.zip(seen.guest()) {
        if !guest.keeps_address_on_restart {
            return Step::HandBack("A restart would change the address that etcd is bound to");
        }
        if quorum.members <= 2 {
            return Step::HandBack("etcd has no member to spare for a restart");
        }
        if !quorum.can_spare() {
            let message = "Another etcd member is down, so a restart of this one would cost the quorum";
            return Step::Halt(Halt::Watched(Verdict::waiting("WaitingForQuorum", message)));
        }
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
