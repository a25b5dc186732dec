//! The labels that a Node takes from its VM and that VM's host. No I/O.

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, is_label_value};
use capkv_api::node::Node;
use capkv_runtime::digest;
use serde_json::{Map, Value, json};

/// Each is a stable key and its old twin.
type Pair = (&'static str, &'static str);
const INSTANCE_TYPE: Pair = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type");
const ZONE: Pair = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone");
const REGION: Pair = ("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region");

pub enum Host {
    NotWanted,
    Unreadable,
    Read(Box<Node>),
}

/// Whether the VM has moved or been resized since a CCM labelled the Node.
pub fn are_stale(node: &Node, vmi: &VirtualMachineInstance) -> bool {
    match node.annotation(annotation::VM_LABELS) {
        Some(recorded) => recorded != sources(vmi),
        None => [INSTANCE_TYPE, ZONE, REGION].iter().any(|(_, old)| node.label(old).is_some()),
    }
}

/// The metadata to patch.
pub fn patch(vmi: &VirtualMachineInstance, host: &Host) -> Value {
    let mut labels = json!({});
    let mut set = |(stable, old): Pair, value: Option<&str>| {
        let value = value.filter(|value| !value.is_empty() && is_label_value(value));
        (labels[stable], labels[old]) = (json!(value), json!(value));
    };
    instance_type(vmi).into_iter().for_each(|name| set(INSTANCE_TYPE, Some(name)));
    for pair in [ZONE, REGION] {
        let value = match host {
            Host::NotWanted => None,
            Host::Unreadable => vmi.spec.node_selector.get(pair.0).map(String::as_str),
            Host::Read(host) => host.label(pair.0),
        };
        // Where the hosts have no zones, one that the kubelet was given stays.
        value.into_iter().for_each(|value| set(pair, Some(value)));
    }
    json!({ "labels": labels, "annotations": { annotation::VM_LABELS: sources(vmi) } })
}

/// The stable labels that disagree with their twins, which win, as with every cloud provider.
pub fn from_twins(node: &Node) -> Map<String, Value> {
    let pairs = [INSTANCE_TYPE, ZONE, REGION]
        .into_iter()
        .filter(|(stable, old)| node.label(stable) != node.label(old));
    pairs.filter_map(|(stable, old)| Some((stable.into(), json!(node.label(old)?)))).collect()
}

/// A digest, since the host's name is not the tenant's to know.
fn sources(vmi: &VirtualMachineInstance) -> String {
    digest::hex(
        &[vmi.host().unwrap_or_default().as_bytes(), instance_type(vmi).unwrap_or_default().as_bytes()],
        12,
    )
}

fn instance_type(vmi: &VirtualMachineInstance) -> Option<&str> {
    vmi.annotation("kubevirt.io/instancetype-name")
        .or(vmi.annotation("kubevirt.io/cluster-instancetype-name"))
}
