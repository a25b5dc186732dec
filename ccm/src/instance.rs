//! Which VMI a Node runs on. No I/O.

use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names;
use k8s_openapi::api::core::v1::Node;

const INSTANCE_ID_LABEL: &str = "node.kubernetes.io/instance-id";

#[derive(Debug, PartialEq, Eq)]
pub enum NoMatch {
    Missing,
    Ambiguous,
    ForeignProviderId,
}

/// A provider ID or instance label settles it; otherwise the Node's name is a VMI's name or hostname.
/// `vmis` must be ordered by name.
pub fn find<'a>(
    node: &Node,
    vmis: &'a [Arc<VirtualMachineInstance>],
) -> Result<&'a VirtualMachineInstance, NoMatch> {
    let named = |name: &str| {
        let index = vmis.binary_search_by(|vmi| vmi.name().cmp(name)).map_err(|_| NoMatch::Missing)?;
        Ok(vmis[index].as_ref())
    };
    if let Some(id) = provider_id(node) {
        return named(names::vm_of_provider_id(id).ok_or(NoMatch::ForeignProviderId)?);
    }
    if let Some(name) = node.label(INSTANCE_ID_LABEL) {
        return named(name);
    }
    named(node.name()).or_else(|_| {
        let hostname = node.name().split('.').next().unwrap_or_default();
        let mut matches = vmis.iter().filter(|vmi| vmi.hostname() == hostname);
        match (matches.next(), matches.next()) {
            (Some(only), None) => Ok(only.as_ref()),
            (None, _) => Err(NoMatch::Missing),
            (Some(_), Some(_)) => Err(NoMatch::Ambiguous),
        }
    })
}

pub fn provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
}

pub fn has_taint(node: &Node, key: &str) -> bool {
    node.spec.iter().flat_map(|spec| &spec.taints).flatten().any(|taint| taint.key == key)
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
                find(&serde_json::from_value(node).unwrap(), &vmis).map(Meta::name),
                expected,
                "{name} {id}"
            );
        }
    }
}
