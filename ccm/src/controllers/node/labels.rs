//! The labels that a Node takes from its VM and that VM's host. No I/O.

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, is_label_value};
use capkv_api::node::Node;
use capkv_runtime::client::Patch;
use capkv_runtime::digest;

/// Each is a stable key and its old twin.
type Pair = (&'static str, &'static str);
const INSTANCE_TYPE: Pair = (
    "node.kubernetes.io/instance-type",
    "beta.kubernetes.io/instance-type",
);
const ZONE: Pair = (
    "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/zone",
);
const REGION: Pair = (
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/region",
);

#[derive(Debug, PartialEq)]
pub enum Host {
    NotWanted,
    Forbidden,
    Missing,
    Read(Box<Node>),
}

/// Whether the VM has moved or been resized since a CCM labelled the Node.
pub fn are_stale(node: &Node, vmi: &VirtualMachineInstance) -> bool {
    match node.annotation(annotation::VM_LABELS) {
        Some(recorded) => recorded != sources(vmi),
        None => [INSTANCE_TYPE, ZONE, REGION]
            .iter()
            .any(|(_, old)| node.label(old).is_some()),
    }
}

pub fn from_vm(vmi: &VirtualMachineInstance, host: &Host) -> Patch {
    let of_host = |(stable, _): Pair| match host {
        Host::NotWanted => None,
        Host::Forbidden | Host::Missing => vmi.spec.node_selector.get(stable).map(String::as_str),
        Host::Read(host) => host.label(stable),
    };
    let mut patch = Patch::new().annotation(annotation::VM_LABELS, sources(vmi).as_str());
    for ((stable, old), value) in [
        (INSTANCE_TYPE, instance_type(vmi)),
        (ZONE, of_host(ZONE)),
        (REGION, of_host(REGION)),
    ] {
        // Where the hosts have no zones, one that the kubelet was given stays.
        let Some(value) = value else { continue };
        let valid = (!value.is_empty() && is_label_value(value)).then_some(value);
        patch = patch.label(stable, valid).label(old, valid);
    }
    patch
}

/// Sets the stable labels that disagree with their twins, which win, as with every cloud provider.
pub fn from_twins(node: &Node) -> Option<Patch> {
    let mut patch = None;
    for (stable, old) in [INSTANCE_TYPE, ZONE, REGION] {
        if let Some(value) = node.label(old).filter(|value| node.label(stable) != Some(value)) {
            patch = Some(patch.unwrap_or_else(Patch::new).label(stable, value));
        }
    }
    patch
}

/// A digest, since the host's name is not the tenant's to know. The instance's UID, which the tenant does not know,
/// keeps it from guessing the name or comparing the digest with another tenant's.
fn sources(vmi: &VirtualMachineInstance) -> String {
    digest::hex(
        &[
            vmi.unique_id().as_bytes(),
            vmi.host().unwrap_or_default().as_bytes(),
            instance_type(vmi).unwrap_or_default().as_bytes(),
        ],
        12,
    )
}

fn instance_type(vmi: &VirtualMachineInstance) -> Option<&str> {
    vmi.annotation("kubevirt.io/instancetype-name")
        .or(vmi.annotation("kubevirt.io/cluster-instancetype-name"))
}
