//! Whether a Node has its VM's addresses, which it needs before it is initialised. No I/O.

use std::net::IpAddr;

use capkv_api::addresses;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_api::node::Node;
use k8s_openapi::api::core::v1::NodeAddress;
use serde_json::json;

use crate::config::cloud_config::Instances;

pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

#[derive(Debug, PartialEq)]
pub enum Step {
    Nothing,
    SetAddresses(Vec<NodeAddress>),
    /// Note on the Node which of the VM's addresses it was last given.
    RecordAddresses(String),
    Initialize,
    /// The kubelet was given this address, and the VM does not have it.
    WaitForAddress(IpAddr),
}

/// The instance without the addresses that the operator ignores, and with the operator's rules unless it has its own.
pub fn under_operators_rules(vmi: &VirtualMachineInstance, config: &Instances) -> VirtualMachineInstance {
    let mut vmi = vmi.clone();
    let is_ignored = |text: &String| {
        text.parse()
            .is_ok_and(|ip: IpAddr| config.ignored_addresses.iter().any(|range| range.contains(&ip)))
    };
    for interface in vmi.status.iter_mut().flat_map(|status| &mut status.interfaces) {
        interface.ip_addresses.retain(|address| !is_ignored(address));
        if is_ignored(&interface.ip_address) {
            interface.ip_address.clear();
        }
    }
    let annotations = vmi.metadata.annotations.get_or_insert_default();
    annotations
        .entry(annotation::ADDRESS_RULES.into())
        .or_insert_with(|| json!(config.address_rules).to_string());
    vmi
}

/// Addresses come first, so that no Pod lands on a Node that has none.
///
/// A kubelet that was not told of an external cloud provider sets addresses itself. To avoid a fight
/// with it, they are written only when the VM's have changed or the Node has none.
pub fn decide(node: &Node, vmi: &VirtualMachineInstance, may_set: bool) -> Step {
    if let Some(missing) = addresses::missing_provided_ip(vmi, node) {
        return Step::WaitForAddress(missing);
    }
    let current = node.addresses();
    let ips = addresses::node_addresses(vmi, Some(node));
    let record = ips
        .iter()
        .map(|(_, ip)| ip.to_string())
        .collect::<Vec<_>>()
        .join(",");
    let recorded = ips.is_empty() || node.annotation(annotation::VM_ADDRESSES) == Some(&record);
    let has_ip = current.iter().any(|address| address.type_.ends_with("IP"));
    let is_settled = ips.is_empty() || (recorded && has_ip);
    if may_set && !is_settled {
        let typed = ips.iter().map(|(kind, ip)| NodeAddress {
            type_: kind.as_str().into(),
            address: ip.to_string(),
        });
        let hostnames = current
            .iter()
            .filter(|address| address.type_ == "Hostname")
            .cloned();
        let wanted: Vec<NodeAddress> = typed.chain(hostnames).collect();
        if wanted != current {
            return Step::SetAddresses(wanted);
        }
    }
    match (recorded, node.has_taint(UNINITIALIZED)) {
        (false, _) => Step::RecordAddresses(record),
        // Until it runs it has no host, and so no zone.
        (true, true) if vmi.is_running() => Step::Initialize,
        (true, _) => Step::Nothing,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn step(annotations: Value, node_ip: &str, vm_ips: &[&str]) -> Step {
        let addresses = json!([{ "type": "InternalIP", "address": node_ip }]);
        let node =
            json!({ "metadata": { "annotations": annotations }, "status": { "addresses": addresses } });
        let vmi = json!({ "status": { "interfaces": [{ "name": "default", "ipAddresses": vm_ips }] } });
        decide(
            &serde_json::from_value(node).unwrap(),
            &serde_json::from_value(vmi).unwrap(),
            true,
        )
    }

    fn set(ips: &[&str]) -> Step {
        Step::SetAddresses(
            ips.iter()
                .map(|ip| NodeAddress {
                    type_: "InternalIP".into(),
                    address: (*ip).into(),
                })
                .collect(),
        )
    }

    #[test]
    fn addresses_follow_the_vm_without_fighting_the_kubelet() {
        let recorded = || json!({ annotation::VM_ADDRESSES: "10.0.0.1" });
        assert_eq!(step(json!({}), "10.0.2.2", &["10.0.0.1"]), set(&["10.0.0.1"]));
        assert_eq!(
            step(json!({}), "10.0.0.1", &["10.0.0.1"]),
            Step::RecordAddresses("10.0.0.1".into())
        );
        assert_eq!(step(recorded(), "10.0.2.2", &["10.0.0.1"]), Step::Nothing);
        assert_eq!(step(recorded(), "10.0.0.1", &["10.0.0.9"]), set(&["10.0.0.9"]));
        assert_eq!(step(recorded(), "10.0.0.1", &[]), Step::Nothing);
    }

    #[test]
    fn only_a_running_vm_initialises_its_node() {
        let node = json!({ "spec": { "taints": [{ "key": UNINITIALIZED, "effect": "NoSchedule" }] } });
        for (phase, expected) in [("Scheduling", Step::Nothing), ("Running", Step::Initialize)] {
            let vmi = serde_json::from_value(json!({ "status": { "phase": phase } })).unwrap();
            assert_eq!(
                decide(&serde_json::from_value(node.clone()).unwrap(), &vmi, true),
                expected
            );
        }
    }

    #[test]
    fn the_kubelets_choice_is_the_address_or_is_waited_for() {
        let provided = || json!({ addresses::PROVIDED_NODE_IP: "10.1.0.1" });
        assert_eq!(
            step(provided(), "10.0.0.1", &["10.0.0.1", "10.1.0.1"]),
            set(&["10.1.0.1"])
        );
        assert_eq!(
            step(provided(), "10.0.0.1", &["10.0.0.1"]),
            Step::WaitForAddress("10.1.0.1".parse().unwrap())
        );
    }
}
