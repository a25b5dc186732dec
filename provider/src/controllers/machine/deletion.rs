//! What is deleted for a machine that is going. No I/O.

use capkv_api::ipam::IPAddressClaim;
use capkv_api::meta::Meta;
use k8s_openapi::api::core::v1::Secret;

use super::action::Action;
use super::bootstrap::user_data;
use super::network::decide::is_held_for;
use crate::vm::facts::{MachineFacts, owns};

/// What a machine leaves once its VM has gone, read live. Each may be somebody else's.
#[derive(Debug, Default)]
pub struct Leftovers {
    pub user_data: Option<Secret>,
    /// The Go provider wrote it for this machine, and then made no VM.
    pub was_user_data_left_by_go: bool,
    /// Another VM refers to it.
    pub is_user_data_in_use: bool,
    pub network_data: Option<Secret>,
    pub claims: Vec<IPAddressClaim>,
}

/// Deletes the VM or, if that has gone without it, its instance.
pub fn stop(seen: &MachineFacts) -> Option<Action<'_>> {
    seen.our_vm()
        .map(Action::DeleteVm)
        .or_else(|| seen.our_vmi().map(Action::DeleteVmi))
}

pub fn clean_up<'a>(seen: &MachineFacts, leftovers: &'a Leftovers) -> Vec<Action<'a>> {
    let machine = seen.machine.as_ref();
    let mut actions = Vec::new();
    let is_needed = is_needed_by_disowned_vm(seen, leftovers);
    if let Some(secret) = &leftovers.network_data
        && owns(machine, secret)
        && !is_needed
    {
        actions.push(Action::DeleteSecret(secret));
    }
    if let Some(secret) = &leftovers.user_data {
        let is_ours = user_data::is_ours(secret, machine) || leftovers.was_user_data_left_by_go;
        if is_ours && !leftovers.is_user_data_in_use && !is_needed {
            actions.push(Action::DeleteSecret(secret));
        } else if leftovers.was_user_data_left_by_go {
            // So that its last user deletes it.
            actions.push(Action::AdoptUserData(secret));
        }
    }
    let claims = leftovers
        .claims
        .iter()
        .filter(|claim| is_held_for(claim, machine));
    actions.extend(claims.map(Action::ReleaseClaim));
    actions
}

/// A VM that has lost its ownership labels is left alone, and still needs its Secrets.
fn is_needed_by_disowned_vm(seen: &MachineFacts, leftovers: &Leftovers) -> bool {
    let Some(vm) = seen.infra.as_ref().ok().and_then(|infra| infra.vm.as_deref()) else {
        return false;
    };
    let recorded = user_data::recorded_name(&seen.machine);
    vm.user_data_secret() == recorded.or(leftovers.user_data.as_ref().map(Meta::name))
}
