//! What the driver tells the kubelet of its Node. No I/O.

use capkv_api::meta::Meta;
use capkv_api::node::Node;

use crate::protocol::{NodeInfo, Topology};
use crate::volume::{INFRA_VM_NAME, topology, vm_of_node};

/// Where the Go driver finds the first part of its ID, for a Node with a provider ID and for one without.
const CLUSTER_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";
const INFRA_VM_NAMESPACE: &str = "csi.kubevirt.io/infra-vm-namespace";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The error says what the Node still lacks. The kubelet asks only once, so a part of the answer will not do.
pub fn of(node: &Node, max_volumes: u8, has_topology: bool) -> Result<NodeInfo, String> {
    let vm = vm_of_node(node).ok_or(format!(
        "a provider ID of KubeVirt's, or the annotation {INFRA_VM_NAME}"
    ))?;
    let has_provider_id = node.provider_id().is_some_and(|id| id.starts_with("kubevirt://"));
    let namespace = node.annotation(if has_provider_id {
        CLUSTER_NAMESPACE
    } else {
        INFRA_VM_NAMESPACE
    });
    if has_topology && node.has_taint(UNINITIALIZED) {
        return Err("its zone, which the CCM gives".into());
    }
    if has_topology && node.label(topology::DOMAIN).is_none() {
        return Err(format!(
            "the label {}, which the driver's controller gives",
            topology::DOMAIN
        ));
    }
    let labels = [topology::DOMAIN, topology::ZONE].into_iter();
    let segments = labels
        .filter_map(|key| Some((key.into(), node.label(key)?.into())))
        .collect();
    Ok(NodeInfo {
        id: namespace.map_or(vm.into(), |namespace| format!("{namespace}/{vm}")),
        max_volumes: max_volumes.into(),
        place: has_topology.then_some(Topology { segments }),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_id_is_the_go_drivers() {
        let all = json!({ CLUSTER_NAMESPACE: "team", INFRA_VM_NAMESPACE: "vms", INFRA_VM_NAME: "stated" });
        for (id, annotations, expected) in [
            ("kubevirt://m", &all, Some("team/m")),
            ("k3s://m", &all, Some("vms/stated")),
            ("kubevirt://m", &json!({}), Some("m")),
            ("", &json!({ CLUSTER_NAMESPACE: "team" }), None),
        ] {
            let node = json!({ "metadata": { "annotations": annotations }, "spec": { "providerID": id } });
            let info = of(&serde_json::from_value(node).unwrap(), 1, false).ok();
            assert_eq!(
                info.map(|info| (info.id, info.place)),
                expected.map(|id| (id.into(), None))
            );
        }
    }

    #[test]
    fn a_place_is_told_only_once_it_is_whole() {
        let (domain, both) = (
            json!({ topology::DOMAIN: "a" }),
            json!({ topology::DOMAIN: "a", topology::ZONE: "b" }),
        );
        for (labels, taint, is_told) in [
            (&both, "a", true),
            (&domain, "a", true),
            (&domain, UNINITIALIZED, false),
            (&json!({}), "a", false),
        ] {
            let node = json!({ "metadata": { "labels": labels }, "spec": { "providerID": "kubevirt://m", "taints": [{ "key": taint }] } });
            let info = of(&serde_json::from_value(node).unwrap(), 1, true).ok();
            assert_eq!(
                info.map(|info| json!(info.place.unwrap().segments)).as_ref(),
                is_told.then_some(labels)
            );
        }
    }
}
