//! Whether a machine is a member of the control plane, and whether its guest still has its data. No I/O.

use capkv_api::capi::Machine;
use capkv_api::departure::may_lose_data;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label, role};

use super::facts::MachineFacts;

/// The VM's own role counts too, so that a machine which has lost its Machine is still protected.
pub fn is_member(seen: &MachineFacts) -> bool {
    seen.owner.as_deref().is_some_and(Machine::is_control_plane)
        || seen
            .our_vm()
            .is_some_and(|vm| vm.label(label::ROLE) == Some(role::CONTROL_PLANE))
}

/// Whether the machine is a member whose operator has not accepted the loss of its data.
pub fn is_protected(seen: &MachineFacts) -> bool {
    is_member(seen) && !may_lose_data(seen.machine.as_ref())
}

/// The VM, if it is a member's whose disk lasts only as long as one instance.
pub fn fragile_vm(seen: &MachineFacts) -> Option<&VirtualMachine> {
    seen.our_vm()
        .filter(|vm| vm.forgets_on_restart() && is_protected(seen))
}

pub fn has_lost_disk(seen: &MachineFacts) -> bool {
    let Some(vm) = fragile_vm(seen).filter(|_| !seen.is_delivered()) else {
        return false;
    };
    let recorded = seen.machine.annotation(annotation::MEMBER_INSTANCE);
    let has_run = recorded.is_some()
        || seen.machine.is_provisioned()
        || vm.annotation(annotation::STATED_RUN_STRATEGY).is_some();
    match seen.our_vmi().filter(|vmi| vmi.is_running()) {
        Some(vmi) => {
            vmi.label(label::ROLE) == Some(role::WIPED) || recorded.is_some_and(|uid| uid != vmi.unique_id())
        }
        None => has_run,
    }
}
