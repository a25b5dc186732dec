//! A machine's Node in the tenant. No I/O.

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names;
use capkv_api::node::Node;

use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;

/// A CCM would set the same ID, so there is no need to know whether one runs.
pub fn needs_provider_id(seen: &MachineFacts, node: &Node) -> bool {
    node.provider_id().is_none() && seen.machine.is_provisioned() && seen.our_vm().is_some()
}

/// A Node that has the machine's name and another provider ID is somebody else's.
pub fn is_own(machine: &KubevirtMachine, node: &Node) -> bool {
    node.provider_id()
        .is_none_or(|stated| stated == names::provider_id(machine.name()))
}

pub fn verdict(machine: &KubevirtMachine, node: Option<&Node>) -> Verdict {
    match node.map(|node| (node.name(), node.provider_id())) {
        None => Verdict::waiting(
            Reason::WaitingForNode,
            "No Node of this machine's name has registered in the tenant",
        ),
        Some((name, None)) => Verdict::waiting(
            Reason::SettingProviderID,
            format!("Node {name} has no provider ID yet"),
        ),
        Some((_, Some(id))) if id == names::provider_id(machine.name()) => {
            Verdict::good(Reason::ProviderIDSet, "")
        }
        Some((name, Some(id))) if name != machine.name() && names::vm_of_provider_id(id).is_some() => {
            let message = format!(
                "Node {name} has provider ID {id}, so another VM has this one's hostname. Delete the Machine \
                 to replace it"
            );
            Verdict::problem(Reason::ForeignProviderID, message)
        }
        Some((name, Some(id))) => Verdict::problem(
            Reason::ForeignProviderID,
            format!(
                "Node {name} has provider ID {id}, so Cluster API will not find it. Check the kubelet's flags"
            ),
        ),
    }
}
