//! When to ask a MachineHealthCheck, through an annotation on the Machine, to replace it. No I/O.

use capkv_api::capi::Machine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer};

use crate::connections::placement::is_original;
use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;

/// Cluster API reads only the annotation's presence. Its value tells our requests from other people's.
const OURS: &str = "capkv: ";
const EVACUATING: &str = "capkv: evacuating ";

/// Whether this verdict means that the VM will never run again.
pub fn is_dead(seen: &MachineFacts, vm: &Verdict) -> bool {
    // A machine that has never been seen with its VM may have the wrong credentials, or be the first part of a restore.
    let machine = seen.machine.as_ref();
    let has_seen_vm = is_original(machine)
        && seen.infra.as_ref().is_ok_and(|infra| {
            infra
                .placement
                .is_recorded_with_finalizer(machine, finalizer::MACHINE)
        });
    has_seen_vm && [Reason::VMNotFound, Reason::VMTerminal].contains(&vm.reason)
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// With this value of the annotation.
    Request(String),
    Withdraw,
}

/// What has become of a machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It runs, or may run again.
    Open,
    Dead,
    /// It is a member that is lost, and its disks may be needed to recover etcd.
    DeadAndNeeded,
}

pub fn change(
    seen: &MachineFacts,
    owner: &Machine,
    vm: &Verdict,
    fate: Fate,
    for_evacuation: bool,
) -> Option<Change> {
    let instance = seen.our_vmi().map(Meta::unique_id);
    match owner.annotation(annotation::REMEDIATE_MACHINE) {
        _ if owner.is_deleting() => None,
        None if fate == Fate::Dead => Some(Change::Request(format!("{OURS}{}", vm.reason.as_str()))),
        None if for_evacuation => Some(Change::Request(format!("{EVACUATING}{}", instance?))),
        Some(request) if request.starts_with(OURS) && fate == Fate::DeadAndNeeded => Some(Change::Withdraw),
        Some(request) if request.starts_with(OURS) && vm.is_good() && !for_evacuation => {
            // Once the instance that was to be evacuated has been restarted, the node is lost.
            request
                .strip_prefix(EVACUATING)
                .is_none_or(|uid| Some(uid) == instance)
                .then_some(Change::Withdraw)
        }
        _ => None,
    }
}
