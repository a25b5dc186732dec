//! When to ask a MachineHealthCheck, through an annotation on the Machine, to replace it. No I/O.

use capkv_api::capi::Machine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer};

use super::decide::Observed;
use crate::connections::placement::is_original;
use crate::status::verdict::Verdict;
use crate::vm::readiness::{NOT_FOUND, TERMINAL};

/// Cluster API reads only the annotation's presence. Its value tells our requests from other people's.
const OURS: &str = "capkv: ";
const EVACUATING: &str = "capkv: evacuating ";

/// Whether this verdict means that the VM will never run again.
pub fn is_dead(seen: &Observed, vm: &Verdict) -> bool {
    // A machine that has never been seen with its VM may have the wrong credentials, or be the first part of a restore.
    let machine = seen.machine.as_ref();
    let has_seen_vm = is_original(machine)
        && seen.infra.as_ref().is_ok_and(|infra| infra.placement.is_claimed_by(machine, finalizer::MACHINE));
    has_seen_vm && [NOT_FOUND, TERMINAL].contains(&vm.reason)
}

/// The annotation's next value, if it must change.
pub fn change(
    seen: &Observed,
    owner: &Machine,
    vm: &Verdict,
    is_dead: bool,
    for_evacuation: bool,
) -> Option<Option<String>> {
    let instance = seen.our_vmi().map(Meta::unique_id);
    match owner.annotation(annotation::REMEDIATE_MACHINE) {
        _ if owner.is_deleting() => None,
        None if is_dead => Some(Some(format!("{OURS}{}", vm.reason))),
        None if for_evacuation => Some(Some(format!("{EVACUATING}{}", instance?))),
        Some(request) if request.starts_with(OURS) && vm.is_good() && !for_evacuation => {
            // Once the instance that was to be evacuated has been restarted, the node is lost.
            request.strip_prefix(EVACUATING).is_none_or(|uid| Some(uid) == instance).then_some(None)
        }
        _ => None,
    }
}
