//! Which VMs should receive a Service's traffic. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{label, role};
use capkv_api::node::Node;
use capkv_api::slice::EndpointSlice;

use crate::infra::instance;
use crate::infra::launcher::Launcher;

const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// The Nodes that have a Service's Pods.
#[derive(Default)]
pub struct Hosting<'a> {
    ready: BTreeSet<&'a str>,
    /// With a Pod that is going, and still serves.
    terminating: BTreeSet<&'a str>,
}

impl<'a> Hosting<'a> {
    /// `None` if a ready endpoint names no Node, as then any may serve.
    pub fn of(slices: &'a [Arc<EndpointSlice>]) -> Option<Self> {
        let mut hosting = Self::default();
        for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
            let node = endpoint.node_name.as_deref();
            if endpoint.is_ready() {
                hosting.ready.insert(node?);
            } else if endpoint.conditions.serving == Some(true) {
                hosting.terminating.extend(node);
            }
        }
        Some(hosting)
    }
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
    let unmatched = serving.filter(|node| instance::find_for_traffic(node, vmis).is_none());
    unmatched.map(|node| instance::likely_name(node).into()).collect()
}

/// The VMs that could take traffic. It is the same for every Service, so it is worked out once.
#[derive(Debug, Default, PartialEq)]
pub struct Candidates {
    running: Vec<Candidate>,
    /// The VM's name by its Node's, where the Node could serve and the VM does not run.
    absent: BTreeMap<String, String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Candidate {
    pub vmi: Arc<VirtualMachineInstance>,
    pub launcher: Option<Arc<Launcher>>,
    node: Option<String>,
    is_booting: bool,
    /// A control-plane VM, while no Node can say what it is for.
    is_last_resort: bool,
    /// A cordon comes before a shutdown, so traffic leaves in good time.
    is_cordoned: bool,
    /// Its Node is about to be removed.
    is_leaving: bool,
}

/// The backends of one Service.
#[derive(Default)]
pub struct Selection<'a> {
    pub ready: Vec<&'a Candidate>,
    /// They keep their open connections.
    pub terminating: Vec<&'a Candidate>,
    /// The VMs that would serve if they ran and were ready.
    pub awaited: Vec<&'a str>,
}

impl Candidates {
    pub fn of(nodes: &[Arc<Node>], vmis: &[Arc<VirtualMachineInstance>]) -> Self {
        let is_identified = |node: &Node| {
            matches!(instance::stated_name(node), Ok(Some(_)))
                || instance::find_for_traffic(node, vmis).is_some()
        };
        // More likely the control plane has lost sight of its Nodes than that all have failed.
        if !nodes.iter().any(|node| node.is_ready() && is_identified(node)) {
            return Self::all_running(nodes, vmis);
        }
        let candidate = |node: &Arc<Node>| {
            let vmi =
                instance::find_for_traffic(node, vmis).filter(|vmi| vmi.is_running() && node.is_ready())?;
            Some(Candidate {
                node: Some(node.name().into()),
                vmi: vmi.clone(),
                is_booting: node.is_ready_only_from_before(vmi.metadata.creation_timestamp.as_ref()),
                is_cordoned: node.spec.unschedulable,
                is_leaving: is_leaving(node),
                ..Candidate::default()
            })
        };
        let (excluded, included): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| is_excluded(node));
        let mut candidates: Vec<_> = included.iter().copied().filter_map(candidate).collect();
        let is_in_service = |node: &Node| node.is_ready() && !node.spec.unschedulable && !is_leaving(node);
        let absent = included
            .into_iter()
            .filter(|node| is_in_service(node) && candidate(node).is_none())
            .map(|node| (node.name().into(), instance::likely_name(node).into()))
            .collect();
        // kubeadm gives control-plane Nodes the exclusion label, which would leave a cluster with no working worker nothing.
        if !candidates
            .iter()
            .any(|candidate| candidate.vmi.is_ready() && !candidate.is_leaving)
        {
            let control_plane = excluded
                .into_iter()
                .filter(|node| node.label(CONTROL_PLANE_LABEL).is_some());
            candidates.extend(control_plane.filter_map(candidate).map(|candidate| Candidate {
                is_last_resort: true,
                ..candidate
            }));
        }
        Self {
            running: candidates,
            absent,
        }
    }

    fn all_running(nodes: &[Arc<Node>], vmis: &[Arc<VirtualMachineInstance>]) -> Self {
        let node_of: BTreeMap<_, _> = nodes
            .iter()
            .filter_map(|node| Some((instance::find_for_traffic(node, vmis)?.name(), node.name())))
            .collect();
        let candidate = |vmi: &Arc<VirtualMachineInstance>| Candidate {
            node: node_of.get(vmi.name()).map(|name| (*name).into()),
            vmi: vmi.clone(),
            is_last_resort: vmi.label(label::ROLE) == Some(role::CONTROL_PLANE),
            ..Candidate::default()
        };
        let running = vmis
            .iter()
            .filter(|vmi| vmi.is_running())
            .map(candidate)
            .collect();
        Self {
            running,
            ..Self::default()
        }
    }

    pub fn with_launchers(mut self, find: impl Fn(&VirtualMachineInstance) -> Option<Arc<Launcher>>) -> Self {
        for candidate in &mut self.running {
            candidate.launcher = find(&candidate.vmi);
        }
        self
    }

    /// A VM whose guest agent has gone quiet keeps the addresses that it had on this host.
    pub fn remembering(mut self, previous: &Self) -> Self {
        for candidate in self
            .running
            .iter_mut()
            .filter(|candidate| !reports_an_address(&candidate.vmi))
        {
            let is_same = |old: &&Candidate| {
                (old.vmi.unique_id(), old.vmi.host()) == (candidate.vmi.unique_id(), candidate.vmi.host())
            };
            if let Some(old) = previous
                .running
                .iter()
                .find(is_same)
                .and_then(|old| old.vmi.status.as_ref())
                && let Some(status) = &mut Arc::make_mut(&mut candidate.vmi).status
            {
                status.interfaces.clone_from(&old.interfaces);
            }
        }
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = &Candidate> {
        self.running.iter()
    }

    /// `hosting` makes the choice for `externalTrafficPolicy: Local`, where a Node's own Pods need it.
    pub fn select(&self, hosting: Option<&Hosting>) -> Selection<'_> {
        let knows_no_node = self.iter().all(|candidate| candidate.node.is_none());
        let has_ready_pod = |candidate: &Candidate| {
            hosting.is_none_or(|hosting| {
                candidate.is_among(&hosting.ready) || (knows_no_node && !hosting.ready.is_empty())
            })
        };
        let able = self
            .iter()
            .filter(|candidate| has_ready_pod(candidate) && !candidate.is_leaving);
        let mut ready = prefer_ready(able.collect());
        ready = prefer(ready, |candidate| !candidate.is_booting);
        if hosting.is_none() {
            ready = prefer(ready, |candidate| !candidate.is_last_resort);
            ready = prefer(ready, |candidate| !candidate.is_cordoned);
        }
        let is_terminating = |candidate: &&Candidate| {
            let is_going = (has_ready_pod(candidate) && (candidate.is_cordoned || candidate.is_leaving))
                || hosting.is_some_and(|hosting| candidate.is_among(&hosting.terminating));
            is_going && candidate.vmi.is_ready() && !candidate.is_booting && !ready.contains(candidate)
        };
        let unready = self.iter().filter(|candidate| {
            let is_in_service = !(candidate.is_cordoned || candidate.is_leaving || candidate.is_last_resort);
            is_in_service
                && has_ready_pod(candidate)
                && !candidate.vmi.is_ready()
                && !ready.contains(candidate)
        });
        let absent = self
            .absent
            .iter()
            .filter(|(node, _)| hosting.is_none_or(|hosting| hosting.ready.contains(node.as_str())));
        Selection {
            awaited: unready
                .map(|candidate| candidate.vmi.name())
                .chain(absent.map(|(_, vm)| vm.as_str()))
                .collect(),
            terminating: self.iter().filter(is_terminating).collect(),
            ready,
        }
    }
}

impl Candidate {
    fn is_among(&self, nodes: &BTreeSet<&str>) -> bool {
        self.node.as_deref().is_some_and(|node| nodes.contains(node))
    }
}

fn is_leaving(node: &Node) -> bool {
    node.is_deleting() || node.has_taint(AUTOSCALER_TAINT)
}

pub fn reports_an_address(vmi: &VirtualMachineInstance) -> bool {
    let mut interfaces = vmi.status.iter().flat_map(|status| &status.interfaces);
    interfaces.any(|interface| !interface.ip_address.is_empty() || !interface.ip_addresses.is_empty())
}

/// A VM that is paused, or fails its probe, serves only if no other can.
pub fn prefer_ready(candidates: Vec<&Candidate>) -> Vec<&Candidate> {
    prefer(candidates, |candidate| candidate.vmi.is_ready())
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

    /// Each node is named for its traits, and the names are in order. A terminating Pod or backend is marked with `~`.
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
            let id = if name.contains("k3s") {
                format!("k3s://{name}")
            } else {
                String::new()
            };
            nodes.push(json!({
                "metadata": { "name": name.replace("renamed", "other"), "labels": labels },
                "spec": { "unschedulable": name.contains("cordoned"), "taints": taints, "providerID": id },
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
                "status": {
                    "phase": if name.contains("stopped") { "Succeeded" } else { "Running" },
                    "conditions": [{ "type": "Ready", "status": if name.contains("paused") { "False" } else { "True" } }],
                },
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
        let hosting = hosting.map(|names| Hosting {
            ready: names
                .iter()
                .copied()
                .filter(|name| !name.starts_with('~'))
                .collect(),
            terminating: names.iter().filter_map(|name| name.strip_prefix('~')).collect(),
        });
        let candidates = Candidates::of(&nodes, &vmis);
        let Selection {
            ready, terminating, ..
        } = candidates.select(hosting.as_ref());
        let terminating = terminating
            .iter()
            .map(|candidate| format!("~{}", candidate.vmi.name()));
        ready
            .iter()
            .map(|candidate| candidate.vmi.name().to_owned())
            .chain(terminating)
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
            "k3s",
            "paused",
            "rebooting",
            "sick",
            "stopped",
        ];
        assert_eq!(selected(&all, None), ["fine", "k3s", "~cordoned", "~doomed"]);
    }

    #[test]
    fn a_service_is_not_left_without_backends_needlessly() {
        assert_eq!(selected(&["cp"], None), ["cp"]);
        assert_eq!(
            selected(&["cp", "doomed", "excluded", "sick"], None),
            ["cp", "~doomed"]
        );
        assert_eq!(selected(&["cp", "paused"], None), ["cp"]);
        assert_eq!(selected(&["cordoned", "paused"], None), ["cordoned"]);
        assert_eq!(selected(&["paused"], None), ["paused"]);
        assert_eq!(selected(&["renamed"], None), ["renamed"]);
        assert_eq!(selected(&["renamed"], Some(&["other"])), ["renamed"]);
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
        assert_eq!(selected(&["a", "b", "c"], Some(&["a", "~a", "~b"])), ["a", "~b"]);
        assert_eq!(selected(&["a", "paused"], Some(&["~a", "~paused"])), ["~a"]);
    }
}
