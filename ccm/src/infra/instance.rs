//! Which VMI a Node runs on. No I/O.

use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names;
use capkv_api::node::Node;

const INSTANCE_ID_LABEL: &str = "node.kubernetes.io/instance-id";

#[derive(Debug, PartialEq, Eq)]
pub enum NoMatch {
    Missing,
    Ambiguous,
    ForeignProviderId,
}

/// The name of the VM, if the Node states it.
pub fn stated_name(node: &Node) -> Result<Option<&str>, NoMatch> {
    match node.provider_id() {
        Some(id) => names::vm_of_provider_id(id)
            .map(Some)
            .ok_or(NoMatch::ForeignProviderId),
        None => Ok(node.label(INSTANCE_ID_LABEL)),
    }
}

/// The name that the Node's VM has, if nothing else is known.
pub fn likely_name(node: &Node) -> &str {
    stated_name(node).ok().flatten().unwrap_or(node.name())
}

/// A provider ID or instance label settles it; otherwise the Node has a VMI's name, system UUID or hostname.
/// `vmis` must be ordered by name.
pub fn find<'a>(
    node: &Node,
    vmis: &'a [Arc<VirtualMachineInstance>],
) -> Result<&'a Arc<VirtualMachineInstance>, NoMatch> {
    find_by(stated_name(node)?, node, vmis)
}

/// As [`find`], also for a Node that a distribution has given a provider ID of its own, such as `k3s://name`.
/// That is enough to send traffic to its VM, and not to change the Node.
pub fn find_for_traffic<'a>(
    node: &Node,
    vmis: &'a [Arc<VirtualMachineInstance>],
) -> Option<&'a Arc<VirtualMachineInstance>> {
    find_by(
        stated_name(node).unwrap_or(node.label(INSTANCE_ID_LABEL)),
        node,
        vmis,
    )
    .ok()
}

fn find_by<'a>(
    stated: Option<&str>,
    node: &Node,
    vmis: &'a [Arc<VirtualMachineInstance>],
) -> Result<&'a Arc<VirtualMachineInstance>, NoMatch> {
    let named = |name: &str| {
        vmis.binary_search_by(|vmi| vmi.name().cmp(name))
            .map(|index| &vmis[index])
            .map_err(|_| NoMatch::Missing)
    };
    if let Some(name) = stated {
        return named(name);
    }
    let only = |fits: &dyn Fn(&VirtualMachineInstance) -> bool| {
        let mut matches = vmis.iter().filter(|vmi| fits(vmi));
        match (matches.next(), matches.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(NoMatch::Missing),
            (Some(_), Some(_)) => Err(NoMatch::Ambiguous),
        }
    };
    let uuid = node
        .status
        .as_ref()
        .map_or("", |status| &status.node_info.system_uuid);
    let hostname = node.name().split('.').next().unwrap_or_default();
    named(node.name())
        .or_else(|_| {
            only(&|vmi| !uuid.is_empty() && vmi.spec.domain.firmware.uuid.eq_ignore_ascii_case(uuid))
        })
        .or_else(|by_uuid| {
            only(&|vmi| vmi.hostname() == hostname)
                .map_err(|cause| if cause == NoMatch::Missing { by_uuid } else { cause })
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nodes_find_their_vm() {
        let vmis = [("a", ""), ("b", "host"), ("c", "twin"), ("d", "twin")].map(|(name, hostname)| {
            let vmi = json!({ "metadata": { "name": name }, "spec": { "hostname": hostname } });
            Arc::new(serde_json::from_value(vmi).unwrap())
        });
        for (name, id, labels, expected) in [
            ("a", "", json!({}), Ok("a")),
            ("a.example.test", "", json!({}), Ok("a")),
            ("host", "", json!({}), Ok("b")),
            ("a", "", json!({ INSTANCE_ID_LABEL: "c" }), Ok("c")),
            ("a", "kubevirt://d", json!({ INSTANCE_ID_LABEL: "c" }), Ok("d")),
            ("a", "kubevirt://gone", json!({}), Err(NoMatch::Missing)),
            ("a", "other://a", json!({}), Err(NoMatch::ForeignProviderId)),
            ("twin", "", json!({}), Err(NoMatch::Ambiguous)),
        ] {
            let node =
                json!({ "metadata": { "name": name, "labels": labels }, "spec": { "providerID": id } });
            assert_eq!(
                find(&serde_json::from_value(node).unwrap(), &vmis).map(|vmi| vmi.name()),
                expected,
                "{name} {id}"
            );
        }
    }
}
