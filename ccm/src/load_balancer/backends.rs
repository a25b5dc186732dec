//! Which VMs should receive a Service's traffic. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{label, role};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::discovery::v1::EndpointSlice;

use crate::instance::{self, has_taint};

const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// The Nodes with a ready Pod of a Service. `None` if an endpoint names no Node, as then any may serve.
pub fn hosting_nodes(slices: &[Arc<EndpointSlice>]) -> Option<BTreeSet<&str>> {
    let endpoints = slices.iter().flat_map(|slice| slice.endpoints.iter());
    endpoints
        .filter(|endpoint| {
            endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false)
        })
        .map(|endpoint| endpoint.node_name.as_deref())
        .collect()
}

/// `hosting` narrows the choice for `externalTrafficPolicy: Local`.
pub fn select<'a>(
    nodes: &[Arc<Node>],
    vmis: &'a [Arc<VirtualMachineInstance>],
    hosting: Option<&BTreeSet<&str>>,
) -> Vec<&'a VirtualMachineInstance> {
    let running = |node: &Node| instance::find(node, vmis).ok().filter(|vmi| vmi.is_running());
    let nodes = || nodes.iter().map(Arc::as_ref);
    let hosts_pod = |node: &&Node| hosting.is_none_or(|hosting| hosting.contains(node.name()));

    // More likely the control plane has lost sight of its Nodes than that all have failed.
    if !nodes().any(is_ready) {
        let all = match hosting {
            Some(_) => nodes().filter(hosts_pod).filter_map(running).collect(),
            None => vmis.iter().map(Arc::as_ref).filter(|vmi| vmi.is_running()).collect(),
        };
        return prefer(all, |vmi| vmi.label(label::ROLE) != Some(role::CONTROL_PLANE));
    }

    // kubeadm gives control-plane Nodes the exclusion label, which would leave such a cluster nothing.
    let has_workers = nodes().any(|node| node.label(CONTROL_PLANE_LABEL).is_none());
    let eligible = nodes()
        .filter(|node| is_ready(node) && !node.is_deleting() && !has_taint(node, AUTOSCALER_TAINT))
        .filter(|node| !(has_workers && is_excluded(node)))
        .filter(hosts_pod)
        .filter_map(|node| Some((node, running(node)?)));
    // A cordon comes before a shutdown, so traffic leaves in good time, unless the Node's own Pods need it.
    let stays = |(node, _): &(&Node, _)| hosting.is_some() || !is_cordoned(node);
    prefer(eligible.collect(), stays).into_iter().map(|(_, vmi)| vmi).collect()
}

/// The preferred items or, if there are none, all.
fn prefer<T>(mut items: Vec<T>, preferred: impl Fn(&T) -> bool) -> Vec<T> {
    if items.iter().any(&preferred) {
        items.retain(preferred);
    }
    items
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

fn is_excluded(node: &Node) -> bool {
    node.label(EXCLUSION_LABEL)
        .is_some_and(|value| !["false", "f", "0"].contains(&value.to_lowercase().as_str()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each node is named for its traits, and the names are in order.
    fn selected(names: &[&str], hosting: Option<&[&str]>) -> Vec<String> {
        let (mut nodes, mut vmis) = (Vec::new(), Vec::new());
        for name in names {
            let mut labels = json!({});
            if name.contains("cp") {
                labels = json!({ CONTROL_PLANE_LABEL: "", EXCLUSION_LABEL: "" });
            } else if name.contains("excluded") {
                labels = json!({ EXCLUSION_LABEL: "true" });
            }
            let taints =
                name.contains("doomed").then(|| json!([{ "key": AUTOSCALER_TAINT, "effect": "NoSchedule" }]));
            let ready = if name.contains("sick") { "Unknown" } else { "True" };
            nodes.push(json!({
                "metadata": { "name": name, "labels": labels },
                "spec": { "unschedulable": name.contains("cordoned"), "taints": taints },
                "status": { "conditions": [{ "type": "Ready", "status": ready }] },
            }));
            let role = if name.contains("cp") { role::CONTROL_PLANE } else { role::WORKER };
            vmis.push(json!({
                "metadata": { "name": name, "labels": { label::ROLE: role } },
                "status": { "phase": if name.contains("stopped") { "Succeeded" } else { "Running" } },
            }));
        }
        let nodes: Vec<_> =
            nodes.into_iter().map(|it| Arc::new(serde_json::from_value(it).unwrap())).collect();
        let vmis: Vec<_> = vmis.into_iter().map(|it| Arc::new(serde_json::from_value(it).unwrap())).collect();
        let hosting = hosting.map(|names| names.iter().copied().collect());
        select(&nodes, &vmis, hosting.as_ref()).into_iter().map(|vmi| vmi.name().to_owned()).collect()
    }

    #[test]
    fn only_healthy_workers_get_traffic() {
        let all = ["cordoned", "cp", "doomed", "excluded", "fine", "sick", "stopped"];
        assert_eq!(selected(&all, None), ["fine"]);
    }

    #[test]
    fn a_service_is_not_left_without_backends_needlessly() {
        assert_eq!(selected(&["cp"], None), ["cp"]);
        assert_eq!(selected(&["cordoned", "cp"], None), ["cordoned"]);
        assert_eq!(selected(&["cp-sick", "sick", "sick-stopped"], None), ["sick"]);
    }

    #[test]
    fn local_traffic_goes_only_where_the_pods_are() {
        assert_eq!(selected(&["a", "b", "cordoned"], Some(&["b", "cordoned"])), ["b", "cordoned"]);
        assert_eq!(selected(&["a"], Some(&[])), [""; 0]);
    }
}
