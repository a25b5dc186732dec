//! Which VMs should receive a Service's traffic. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{label, role};
use capkv_api::node::Node;
use capkv_api::slice::EndpointSlice;

use crate::infra::instance;

const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// The Nodes with a ready Pod of a Service. `None` if an endpoint names no Node, as then any may serve.
pub fn hosting_nodes(slices: &[Arc<EndpointSlice>]) -> Option<BTreeSet<&str>> {
    let endpoints = slices.iter().flat_map(|slice| slice.endpoints.iter());
    endpoints
        .filter(|endpoint| endpoint.conditions.ready != Some(false))
        .map(|endpoint| endpoint.node_name.as_deref())
        .collect()
}

/// What is special about VMs in other infra clusters than the mirrors'.
#[derive(Debug, Default, PartialEq)]
pub struct RemoteVms {
    /// By the VM's name: whether its cluster's word for its address is enough.
    pub is_believed: BTreeMap<String, bool>,
    /// The VMs of Ready Nodes that cannot be seen. Those of other clusters stay backends where they already are.
    pub unseen: BTreeSet<String>,
}

pub fn unseen_vms(nodes: &[Arc<Node>], vmis: &[Arc<VirtualMachineInstance>]) -> BTreeSet<String> {
    let serving = nodes
        .iter()
        .filter(|node| node.is_ready() && !node.has_taint(AUTOSCALER_TAINT));
    let unmatched = serving.filter(|node| instance::find(node, vmis).is_err());
    unmatched
        .filter_map(|node| Some(instance::stated_name(node).ok()?.unwrap_or(node.name()).into()))
        .collect()
}

/// The VMs that could take traffic. It is the same for every Service, so it is worked out once.
#[derive(Debug, Default, PartialEq)]
pub struct Candidates(Vec<Candidate>);

#[derive(Debug, PartialEq)]
struct Candidate {
    node: Option<String>,
    vmi: Arc<VirtualMachineInstance>,
    is_booting: bool,
    /// A cordon comes before a shutdown, so traffic leaves in good time.
    is_last_resort: bool,
}

impl Candidates {
    pub fn of(nodes: &[Arc<Node>], vmis: &[Arc<VirtualMachineInstance>]) -> Self {
        let running = |node: &Node| instance::find(node, vmis).ok().filter(|vmi| vmi.is_running());

        // More likely the control plane has lost sight of its Nodes than that all have failed.
        if nodes.iter().all(|node| !node.is_ready()) {
            let node_of: BTreeMap<_, _> = nodes
                .iter()
                .filter_map(|node| Some((running(node)?.name(), node.name())))
                .collect();
            let candidate = |vmi: &Arc<VirtualMachineInstance>| Candidate {
                node: node_of.get(vmi.name()).map(|name| (*name).into()),
                vmi: vmi.clone(),
                is_booting: false,
                is_last_resort: vmi.label(label::ROLE) == Some(role::CONTROL_PLANE),
            };
            return Self(
                vmis.iter()
                    .filter(|vmi| vmi.is_running())
                    .map(candidate)
                    .collect(),
            );
        }

        let candidate = |node: &Arc<Node>| {
            let vmi = running(node).filter(|_| node.is_ready())?;
            (!node.is_deleting() && !node.has_taint(AUTOSCALER_TAINT)).then(|| Candidate {
                node: Some(node.name().into()),
                vmi: vmi.clone(),
                is_booting: node.is_ready_only_from_before(vmi.metadata.creation_timestamp.as_ref()),
                is_last_resort: node.spec.unschedulable,
            })
        };
        let included: Vec<_> = nodes
            .iter()
            .filter(|node| !is_excluded(node))
            .filter_map(candidate)
            .collect();
        // kubeadm gives control-plane Nodes the exclusion label, which would leave a cluster with no working worker nothing.
        Self(if included.is_empty() {
            nodes
                .iter()
                .filter(|node| node.label(CONTROL_PLANE_LABEL).is_some())
                .filter_map(candidate)
                .collect()
        } else {
            included
        })
    }

    /// A VM whose guest agent has gone quiet keeps the addresses that it had on this host.
    pub fn remembering(mut self, previous: &Self) -> Self {
        let is_silent = |candidate: &&mut Candidate| {
            candidate
                .vmi
                .status
                .iter()
                .flat_map(|status| &status.interfaces)
                .all(|interface| interface.ip_address.is_empty() && interface.ip_addresses.is_empty())
        };
        for candidate in self.0.iter_mut().filter(is_silent) {
            let is_same = |old: &&Candidate| {
                (old.vmi.unique_id(), old.vmi.host()) == (candidate.vmi.unique_id(), candidate.vmi.host())
            };
            if let Some(old) = previous.0.iter().find(is_same) {
                candidate.vmi = old.vmi.clone();
            }
        }
        self
    }

    /// `hosting` makes the choice for `externalTrafficPolicy: Local`, where a Node's own Pods need it.
    pub fn select(&self, hosting: Option<&BTreeSet<&str>>) -> Vec<&VirtualMachineInstance> {
        let hosts_pod = |candidate: &&Candidate| {
            hosting.is_none_or(|hosting| {
                candidate
                    .node
                    .as_deref()
                    .is_some_and(|node| hosting.contains(node))
            })
        };
        let booted = prefer(self.0.iter().filter(hosts_pod).collect(), |candidate| {
            !candidate.is_booting
        });
        prefer(booted, |candidate| hosting.is_some() || !candidate.is_last_resort)
            .into_iter()
            .map(|candidate| candidate.vmi.as_ref())
            .collect()
    }
}

/// The preferred items or, if there are none, all.
fn prefer<T>(mut items: Vec<T>, preferred: impl Fn(&T) -> bool) -> Vec<T> {
    if items.iter().any(&preferred) {
        items.retain(preferred);
    }
    items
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
            let taints = name
                .contains("doomed")
                .then(|| json!([{ "key": AUTOSCALER_TAINT, "effect": "NoSchedule" }]));
            let ready = if name.contains("sick") { "Unknown" } else { "True" };
            nodes.push(json!({
                "metadata": { "name": name, "labels": labels },
                "spec": { "unschedulable": name.contains("cordoned"), "taints": taints },
                "status": { "conditions": [{ "type": "Ready", "status": ready, "lastHeartbeatTime": "2026-01-02T00:00:00Z" }] },
            }));
            let role = if name.contains("cp") {
                role::CONTROL_PLANE
            } else {
                role::WORKER
            };
            let started = if name.contains("rebooting") {
                "2026-01-03T00:00:00Z"
            } else {
                "2026-01-01T00:00:00Z"
            };
            vmis.push(json!({
                "metadata": { "name": name, "labels": { label::ROLE: role }, "creationTimestamp": started },
                "status": { "phase": if name.contains("stopped") { "Succeeded" } else { "Running" } },
            }));
        }
        let nodes: Vec<_> = nodes
            .into_iter()
            .map(|node| Arc::new(serde_json::from_value(node).unwrap()))
            .collect();
        let vmis: Vec<_> = vmis
            .into_iter()
            .map(|vmi| Arc::new(serde_json::from_value(vmi).unwrap()))
            .collect();
        let hosting = hosting.map(|names| names.iter().copied().collect());
        Candidates::of(&nodes, &vmis)
            .select(hosting.as_ref())
            .into_iter()
            .map(|vmi| vmi.name().to_owned())
            .collect()
    }

    #[test]
    fn only_healthy_workers_get_traffic() {
        let all = [
            "cordoned",
            "cp",
            "doomed",
            "excluded",
            "fine",
            "rebooting",
            "sick",
            "stopped",
        ];
        assert_eq!(selected(&all, None), ["fine"]);
    }

    #[test]
    fn a_service_is_not_left_without_backends_needlessly() {
        assert_eq!(selected(&["cp"], None), ["cp"]);
        assert_eq!(selected(&["cp", "doomed", "excluded", "sick"], None), ["cp"]);
        assert_eq!(selected(&["cordoned", "cp"], None), ["cordoned"]);
        assert_eq!(selected(&["cp-sick", "sick", "sick-stopped"], None), ["sick"]);
    }

    #[test]
    fn local_traffic_goes_only_where_the_pods_are() {
        assert_eq!(
            selected(&["a", "b", "cordoned"], Some(&["b", "cordoned"])),
            ["b", "cordoned"]
        );
        assert_eq!(selected(&["a", "rebooting"], Some(&["a", "rebooting"])), ["a"]);
        assert_eq!(selected(&["a"], Some(&[])), [""; 0]);
    }
}
