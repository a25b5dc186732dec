//! What can be known of a VM in a KubeStellar workload description space, where it has no instance.

use std::collections::BTreeSet;

use kube::core::ObjectMeta;
use serde::Deserialize;

use crate::addresses::PROVIDED_NODE_IP;
use crate::kubevirt::{Condition, Interface, VirtualMachine, VirtualMachineInstance, VmiSpec, VmiStatus};
use crate::meta::Meta;
use crate::node::Node;

resource! {
    /// What a BindingPolicy has come to select.
    Binding(BindingSpec) in "control.kubestellar.io", "v1alpha1", "bindings", ClusterResourceScope
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BindingSpec {
    workload: Workload,
    destinations: Vec<Destination>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Workload {
    namespace_scope: Vec<Selected>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Selected {
    resource: String,
    namespace: String,
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Destination {
    cluster_id: String,
}

impl Binding {
    pub fn keep_vms(&mut self) {
        self.spec
            .workload
            .namespace_scope
            .retain(|selected| selected.resource == "virtualmachines");
        self.metadata.generation = None;
    }
}

/// The clusters that the VM is sent to. KubeStellar documents a label with their number, but 0.30 sets none.
pub fn destinations<'a>(
    vm: &VirtualMachine,
    bindings: impl Iterator<Item = &'a Binding>,
) -> BTreeSet<String> {
    let is_it = |selected: &Selected| {
        (&*selected.resource, &*selected.namespace, &*selected.name)
            == ("virtualmachines", vm.ns(), vm.name())
    };
    let selecting = bindings.filter(|binding| binding.spec.workload.namespace_scope.iter().any(is_it));
    selecting
        .flat_map(|binding| &binding.spec.destinations)
        .map(|destination| destination.cluster_id.clone())
        .collect()
}

/// The instance that a ready VM must have somewhere, with its Node's addresses on `network`.
/// They are marked as the guest's word, which they are.
pub fn presumed_instance(
    vm: &VirtualMachine,
    node: Option<&Node>,
    network: Option<&str>,
) -> Option<VirtualMachineInstance> {
    if !vm.is_ready() {
        return None;
    }
    let provided = node
        .and_then(|node| node.annotation(PROVIDED_NODE_IP))
        .into_iter()
        .flat_map(|list| list.split(','));
    let ips = provided.chain(node.into_iter().flat_map(Node::internal_ips));
    let interface = Interface {
        name: network.unwrap_or("default").into(),
        ip_addresses: ips.map(|ip| ip.trim().into()).collect(),
        info_source: "guest-agent".into(),
        ..Interface::default()
    };
    let ObjectMeta {
        name,
        namespace,
        uid,
        labels,
        ..
    } = vm.metadata.clone();
    Some(VirtualMachineInstance {
        metadata: ObjectMeta {
            name,
            namespace,
            uid,
            labels,
            ..ObjectMeta::default()
        },
        spec: VmiSpec {
            hostname: vm.spec.template.spec.hostname.clone(),
            ..VmiSpec::default()
        },
        status: Some(VmiStatus {
            phase: "Running".into(),
            conditions: vec![Condition {
                kind: "Ready".into(),
                status: "True".into(),
                ..Condition::default()
            }],
            interfaces: vec![interface],
            ..VmiStatus::default()
        }),
    })
}
