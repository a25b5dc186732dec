//! Which of the addresses that a VMI reports stand for its node. The provider and the CCM both ask here,
//! and the rules travel on the VMI, so a Machine and its Node cannot disagree.

use std::net::IpAddr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kubevirt::{Interface, VirtualMachineInstance};
use crate::meta::Meta;
use crate::names::annotation;
use crate::node::Node;

/// The address that a kubelet was told to use, or a pair of them.
pub const PROVIDED_NODE_IP: &str = "alpha.kubernetes.io/provided-node-ip";
/// A guest can report any number of addresses, and a Machine holds at most 256.
const MAX_ADDRESSES: usize = 64;

/// Matches the addresses that fit all that it states.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AddressRule {
    /// InternalIP or ExternalIP.
    #[serde(rename = "type")]
    pub kind: AddressKind,
    /// The name of a network in the VM's template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// A range of addresses, such as 192.0.2.0/24.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cidr: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum AddressKind {
    InternalIP,
    ExternalIP,
}

impl AddressKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InternalIP => "InternalIP",
            Self::ExternalIP => "ExternalIP",
        }
    }
}

impl AddressRule {
    fn matches(&self, network: &str, ip: IpAddr) -> bool {
        let contains = |cidr: &String| cidr.parse::<IpNet>().is_ok_and(|range| range.contains(&ip));
        self.network.as_ref().is_none_or(|name| name == network) && self.cidr.as_ref().is_none_or(contains)
    }
}

/// The node's addresses: internal ones first, and within a kind the preferred one of each IP family.
///
/// The kubelet's own address leads, whatever the rules say, since its serving certificate names it. It
/// counts only if the VMI reports it somewhere, because a Node is the tenant's word. One that the kubelet
/// was given is the only internal one, as with other cloud providers.
pub fn node_addresses(vmi: &VirtualMachineInstance, node: Option<&Node>) -> Vec<(AddressKind, IpAddr)> {
    let own: Vec<_> = node
        .into_iter()
        .flat_map(kubelet_ips)
        .filter(|ip| is_reported(vmi, *ip))
        .collect();
    let is_exclusive =
        !own.is_empty() && node.is_some_and(|node| node.annotation(PROVIDED_NODE_IP).is_some());
    let others = ruled(vmi).filter(|(kind, _)| !(is_exclusive && *kind == AddressKind::InternalIP));
    let mut addresses = Vec::new();
    for (kind, ip) in own
        .into_iter()
        .map(|ip| (AddressKind::InternalIP, ip))
        .chain(others)
    {
        if addresses.len() < MAX_ADDRESSES && addresses.iter().all(|(_, known)| *known != ip) {
            addresses.push((kind, ip));
        }
    }
    let mut families = Vec::new();
    let mut ranked: Vec<_> = addresses
        .into_iter()
        .map(|(kind, ip)| {
            let is_spare = families.contains(&(kind, ip.is_ipv6()));
            families.push((kind, ip.is_ipv6()));
            (is_spare, kind, ip)
        })
        .collect();
    ranked.sort_by_key(|(is_spare, kind, _)| (*kind, *is_spare));
    ranked.into_iter().map(|(_, kind, ip)| (kind, ip)).collect()
}

/// An address that the Node's kubelet was given and its VM does not report.
pub fn missing_provided_ip(vmi: &VirtualMachineInstance, node: &Node) -> Option<IpAddr> {
    node.annotation(PROVIDED_NODE_IP)?;
    kubelet_ips(node).into_iter().find(|ip| !is_reported(vmi, *ip))
}

/// The addresses that the guest shares with its Pod. It shares none behind `masquerade`, or off the pod network.
pub fn pod_addresses(vmi: &VirtualMachineInstance) -> Vec<IpAddr> {
    let shared = attached(vmi).filter(|interface| is_on_pod_network(vmi, interface) && !vmi.is_masqueraded());
    shared.flat_map(usable_ips).collect()
}

/// Whether the VMI has this address on any interface.
pub fn is_reported(vmi: &VirtualMachineInstance, ip: IpAddr) -> bool {
    interfaces(vmi)
        .flat_map(usable_ips)
        .any(|reported| reported == ip)
}

fn kubelet_ips(node: &Node) -> Vec<IpAddr> {
    let stated = node
        .annotation(PROVIDED_NODE_IP)
        .or(node.internal_ips().next())
        .unwrap_or_default();
    stated
        .split(',')
        .take(2)
        .filter_map(|text| text.trim().parse().ok())
        .collect()
}

/// The address of one family, on the first network or a chosen one, that load-balancer traffic may go to.
///
/// An address that may have come from the guest agent is the tenant's word, and could aim the infra
/// cluster at anything, so it counts only if `vouched_for` accepts it. So does any address, unless
/// the API server that reports it `is_believed`.
pub fn backend_ip(
    vmi: &VirtualMachineInstance,
    network: Option<&str>,
    ipv6: bool,
    is_believed: bool,
    vouched_for: impl Fn(&IpAddr) -> bool,
) -> Option<IpAddr> {
    attached(vmi)
        .filter(|interface| network.is_none_or(|name| name == interface.name))
        .find_map(|interface| {
            let mut ips = usable_ips(interface).filter(|ip| ip.is_ipv6() == ipv6);
            // On the pod network KubeVirt prefers the Pod's own address to the agent's.
            let mut networks = vmi.spec.networks.iter();
            let is_pods = networks.any(|network| network.name == interface.name && network.is_primary());
            if is_believed && (is_pods || !interface.info_source.contains("guest-agent")) {
                ips.next()
            } else {
                ips.find(&vouched_for)
            }
        })
}

/// What the rules let through, in an order that does not depend on the guest agent's.
fn ruled(vmi: &VirtualMachineInstance) -> impl Iterator<Item = (AddressKind, IpAddr)> {
    let stated = vmi
        .annotation(annotation::ADDRESS_RULES)
        .and_then(|text| serde_json::from_str(text).ok());
    let rules: Vec<AddressRule> = stated.unwrap_or_default();
    let mut ranked = Vec::new();
    for (position, interface) in attached(vmi).enumerate() {
        for ip in usable_ips(interface) {
            let rule = rules.iter().position(|rule| rule.matches(&interface.name, ip));
            if rule.is_some() || rules.is_empty() {
                let is_secondary = interface.ip_address.parse() != Ok(ip);
                ranked.push((rule, position, is_autoconfigured(ip), is_secondary, ip));
            }
        }
    }
    ranked.sort();
    ranked
        .into_iter()
        .map(move |(rule, .., ip)| (rule.map_or(AddressKind::InternalIP, |at| rules[at].kind), ip))
}

fn interfaces(vmi: &VirtualMachineInstance) -> impl Iterator<Item = &Interface> {
    vmi.status.iter().flat_map(|status| &status.interfaces)
}

/// The pod network, then the others as the spec lists them. The guest's own bridges and tunnels have no name.
fn attached(vmi: &VirtualMachineInstance) -> impl Iterator<Item = &Interface> {
    let mut named: Vec<_> = interfaces(vmi)
        .filter(|interface| !interface.name.is_empty())
        .collect();
    named.sort_by_key(|interface| {
        let position = vmi
            .spec
            .networks
            .iter()
            .position(|network| network.name == interface.name);
        (!is_on_pod_network(vmi, interface), position.unwrap_or(usize::MAX))
    });
    named.into_iter()
}

fn is_on_pod_network(vmi: &VirtualMachineInstance, interface: &Interface) -> bool {
    vmi.spec
        .networks
        .iter()
        .any(|network| network.name == interface.name && network.pod.is_some())
}

/// Made from a MAC address, and so not the one that anybody assigned.
fn is_autoconfigured(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.octets()[11..13] == [0xff, 0xfe])
}

fn usable_ips(interface: &Interface) -> impl Iterator<Item = IpAddr> {
    std::iter::once(&interface.ip_address)
        .chain(&interface.ip_addresses)
        .filter_map(|text| text.parse::<IpAddr>().ok())
        .map(|ip| ip.to_canonical())
        .filter(|ip| {
            let link_local = match ip {
                IpAddr::V4(ip) => ip.is_link_local(),
                IpAddr::V6(ip) => ip.is_unicast_link_local(),
            };
            !(link_local || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn vmi(interfaces: Value) -> VirtualMachineInstance {
        let networks = json!([{ "name": "pod", "pod": {} }, { "name": "lan", "multus": {} }]);
        serde_json::from_value(
            json!({ "spec": { "networks": networks }, "status": { "interfaces": interfaces } }),
        )
        .unwrap()
    }

    fn node_ips(vmi: &VirtualMachineInstance) -> Vec<IpAddr> {
        node_addresses(vmi, None).into_iter().map(|(_, ip)| ip).collect()
    }

    fn shown(vmi: &VirtualMachineInstance, node: Value) -> String {
        let addresses = node_addresses(vmi, Some(&serde_json::from_value(node).unwrap()));
        addresses
            .iter()
            .map(|(kind, ip)| format!("{:.1}{ip}", kind.as_str()))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn rules_choose_and_type_addresses() {
        let mut vmi = vmi(json!([
            { "name": "pod", "ipAddress": "10.0.0.2" },
            { "name": "lan", "ipAddresses": ["198.51.100.7", "192.0.2.7"] },
            { "name": "storage", "ipAddress": "172.16.0.2" },
        ]));
        let rules = json!([
            { "type": "ExternalIP", "cidr": "198.51.100.0/24" },
            { "type": "InternalIP", "network": "lan" },
            { "type": "InternalIP", "network": "pod" },
        ]);
        vmi.metadata.annotations = Some([(annotation::ADDRESS_RULES.into(), rules.to_string())].into());
        assert_eq!(shown(&vmi, json!({})), "I192.0.2.7 I10.0.0.2 E198.51.100.7");
    }

    #[test]
    fn the_order_is_stable_and_each_family_leads() {
        let slaac = "fd00::1:ff:fe00:1";
        for reported in [
            [slaac, "10.0.0.9", "fd00:1::5", "10.0.0.3"],
            ["10.0.0.3", "fd00:1::5", "10.0.0.9", slaac],
        ] {
            let vmi = vmi(json!([
                { "name": "lan", "ipAddress": "192.0.2.7" },
                { "name": "pod", "ipAddress": "10.0.0.9", "ipAddresses": reported },
            ]));
            assert_eq!(
                shown(&vmi, json!({})),
                format!("I10.0.0.9 Ifd00:1::5 I10.0.0.3 I{slaac} I192.0.2.7")
            );
        }
    }

    #[test]
    fn the_kubelets_address_is_kept_if_the_vm_has_it() {
        let vmi = vmi(json!([{ "name": "pod", "ipAddress": "10.0.0.2" }, { "ipAddress": "192.0.2.7" }]));
        let provided = |ip| json!({ "metadata": { "annotations": { PROVIDED_NODE_IP: ip } } });
        let chosen = json!({ "status": { "addresses": [{ "type": "InternalIP", "address": "192.0.2.7" }] } });
        assert_eq!(shown(&vmi, provided("192.0.2.7")), "I192.0.2.7");
        assert_eq!(shown(&vmi, chosen), "I192.0.2.7 I10.0.0.2");
        assert_eq!(shown(&vmi, provided("203.0.113.1")), "I10.0.0.2");
    }

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn junk_and_guest_only_addresses_are_left_out() {
        let vmi = vmi(json!([
            { "name": "pod", "ipAddress": "10.0.0.2", "ipAddresses": ["10.0.0.2", "fe80::1", "fd00::2", "x"] },
            { "interfaceName": "cni0", "ipAddress": "10.244.0.1" },
            { "name": "lan", "ipAddresses": ["169.254.3.3", "::ffff:127.0.0.1", "192.0.2.7"] },
        ]));
        assert_eq!(node_ips(&vmi), [ip("10.0.0.2"), ip("fd00::2"), ip("192.0.2.7")]);
    }

    #[test]
    fn a_guest_cannot_overflow_the_list() {
        let many: Vec<_> = (0..300).map(|n| format!("fd00::{n:x}")).collect();
        assert_eq!(
            node_ips(&vmi(json!([{ "name": "pod", "ipAddresses": many }]))).len(),
            MAX_ADDRESSES
        );
    }

    #[test]
    fn backends_are_chosen_per_family() {
        let vmi = vmi(json!([
            { "name": "pod", "ipAddresses": ["10.0.0.2", "fd00::2"], "infoSource": "domain, guest-agent" },
        ]));
        assert_eq!(
            backend_ip(&vmi, None, false, true, |_| false),
            Some(ip("10.0.0.2"))
        );
        assert_eq!(backend_ip(&vmi, None, true, true, |_| false), Some(ip("fd00::2")));
        assert_eq!(
            backend_ip(&vmi, None, false, false, |_| false),
            None,
            "its API server is not believed"
        );
    }

    #[test]
    fn the_guest_agents_word_needs_vouching_for() {
        let reported =
            |source| vmi(json!([{ "name": "lan", "ipAddress": "192.0.2.7", "infoSource": source }]));
        assert_eq!(
            backend_ip(&reported("domain, guest-agent"), None, false, true, |_| false),
            None
        );
        assert_eq!(
            backend_ip(&reported("domain, guest-agent"), None, false, true, |_| true),
            Some(ip("192.0.2.7"))
        );
        assert_eq!(
            backend_ip(&reported("domain, multus-status"), None, false, true, |_| false),
            Some(ip("192.0.2.7"))
        );
    }
}
