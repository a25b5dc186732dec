//! The writes that make a machine's VM, after the Secrets that it needs. No I/O.

use std::collections::BTreeSet;

use capkv_api::meta::Meta;
use capkv_runtime::client::Key;

use super::action::Action;
use super::bootstrap::user_data::UserData;
use super::images;
use super::lifecycle::NewMachine;
use super::network::decide as network;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::facts::MachineFacts;
use crate::vm::spec;

/// A machine keeps its copy of the template, and a control plane waits for it.
pub const REMEDY: &str = "If the template is wrong, refer to a corrected one, then delete this Machine";

#[derive(Debug, Default)]
pub struct Facts {
    /// Another machine of the cluster may have the hostname that this one states.
    pub has_hostname_rival: bool,
    /// The management namespaces whose cluster of this name has a VM in this place.
    pub neighbours: BTreeSet<String>,
    /// `None` if the machine has no network data.
    pub network: Option<Result<network::Facts, Blocked>>,
    /// The cluster wants isolation, and this NetworkPolicy is not known to be there.
    pub missing_policy: Option<Key>,
    /// `None` if the VM is to import its own disks.
    pub images: Option<Result<images::Facts, Blocked>>,
    /// Another machine has shown that this one's image lacks its version, and the cluster stops at that.
    pub version_mismatch: Option<Verdict>,
    /// No VM refers to the user-data Secret.
    pub is_user_data_unused: bool,
}

/// Adds what can be done now to `actions`. The error says what keeps the VM from being made.
pub fn decide<'a>(
    seen: &MachineFacts,
    new: &NewMachine,
    facts: &'a Facts,
    actions: &mut Vec<Action<'a>>,
) -> Result<(), Blocked> {
    let machine = seen.machine.as_ref();
    let user_data = UserData::new(machine.ns(), new.bootstrap_secret, &new.placement.namespace);
    let mut vm = spec::build(
        machine,
        new.owner,
        seen.domain(),
        &user_data.target.name,
        facts.has_hostname_rival,
    )
    .map_err(|cause| {
        Blocked::UntilChange(Verdict::problem(
            Reason::InvalidVMTemplate,
            format!("Cannot make a VM: {cause}"),
        ))
        .adding(REMEDY)
    })?;
    if yields_to_namesake(machine.ns(), &facts.neighbours) {
        let message = format!(
            "Namespace {} has VMs of another cluster named {}. Use another name or infra namespace",
            new.placement.namespace, new.owner.spec.cluster_name
        );
        return Err(Blocked::UntilRetry(Verdict::problem(
            Reason::ClusterNameConflict,
            message,
        )));
    }
    if let Some(mismatch) = &facts.version_mismatch {
        return Err(Blocked::UntilChange(mismatch.clone()));
    }
    if let Some(policy) = &facts.missing_policy {
        let message =
            format!("Waiting for NetworkPolicy {policy}. The KubevirtCluster says what holds it up");
        return Err(Blocked::UntilChange(Verdict::waiting(
            Reason::WaitingForNetworkPolicy,
            message,
        )));
    }
    if let Some(cache) = &facts.images {
        let (steps, delay) = images::decide(&mut vm.object.spec, new, cache.as_ref().map_err(Clone::clone)?);
        actions.extend(steps.into_iter().map(Action::Image));
        delay.map_or(Ok(()), Err)?;
    }
    if let Some(network) = &facts.network {
        network::decide(
            machine,
            new,
            &vm,
            network.as_ref().map_err(Clone::clone)?,
            actions,
        )?;
    }
    actions.push(Action::WriteUserData {
        user_data,
        is_unused: facts.is_user_data_unused,
    });
    actions.push(Action::CreateVm(Box::new(vm.object)));
    Ok(())
}

/// The CCM and the Go programs' Services find VMs by their cluster's name alone, so two clusters of one
/// name in one infra namespace would receive each other's traffic. Where both have VMs already, the one whose
/// namespace sorts first may add more.
fn yields_to_namesake(namespace: &str, neighbours: &BTreeSet<String>) -> bool {
    neighbours.first().is_some_and(|first| first != namespace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_namesakes_only_one_adds_vms() {
        for (neighbours, yields) in [
            ("", false),
            ("b", false),
            ("a", true),
            ("c", true),
            ("a b", true),
            ("b c", false),
        ] {
            let neighbours = neighbours.split_whitespace().map(String::from).collect();
            assert_eq!(yields_to_namesake("b", &neighbours), yields, "{neighbours:?}");
        }
    }
}
