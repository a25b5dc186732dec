//! Which of the addresses that a VMI reports stand for its node.

use std::net::IpAddr;

use crate::kubevirt::{Interface, VirtualMachineInstance};

/// A guest can report any number of addresses, and a Machine holds at most 256.
const MAX_ADDRESSES: usize = 64;

/// The node's IP addresses, in KubeVirt's order, which puts the pod network first.
pub fn node_ips(vmi: &VirtualMachineInstance) -> Vec<IpAddr> {
    let mut ips = Vec::new();
    for ip in attached(vmi).flat_map(usable_ips) {
        if ips.len() < MAX_ADDRESSES && !ips.contains(&ip) {
            ips.push(ip);
        }
    }
    ips
}

/// The address of one family that load-balancer traffic may be sent to.
///
/// An address that may have come from the guest agent is the tenant's word, and could aim the infra
/// cluster at anything, so it counts only if `vouched_for` accepts it.
pub fn backend_ip(
    vmi: &VirtualMachineInstance,
    ipv6: bool,
    vouched_for: impl Fn(&IpAddr) -> bool,
) -> Option<IpAddr> {
    attached(vmi).find_map(|interface| {
        let on_pod_network =
            vmi.spec.networks.iter().any(|network| network.name == interface.name && network.pod.is_some());
        let mut ips = usable_ips(interface).filter(|ip| ip.is_ipv6() == ipv6);
        // On the pod network KubeVirt prefers the Pod's own address to the agent's.
        if on_pod_network || !interface.info_source.contains("guest-agent") {
            ips.next()
        } else {
            ips.find(&vouched_for)
        }
    })
}

/// Leaves out the guest's own bridges and tunnels, which belong to no network of the VM.
fn attached(vmi: &VirtualMachineInstance) -> impl Iterator<Item = &Interface> {
    vmi.status.iter().flat_map(|status| &status.interfaces).filter(|interface| !interface.name.is_empty())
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
        assert_eq!(node_ips(&vmi(json!([{ "name": "pod", "ipAddresses": many }]))).len(), MAX_ADDRESSES);
    }

    #[test]
    fn backends_are_chosen_per_family() {
        let vmi = vmi(json!([
            { "name": "pod", "ipAddresses": ["10.0.0.2", "fd00::2"], "infoSource": "domain, guest-agent" },
        ]));
        assert_eq!(backend_ip(&vmi, false, |_| false), Some(ip("10.0.0.2")));
        assert_eq!(backend_ip(&vmi, true, |_| false), Some(ip("fd00::2")));
    }

    #[test]
    fn the_guest_agents_word_needs_vouching_for() {
        let reported =
            |source| vmi(json!([{ "name": "lan", "ipAddress": "192.0.2.7", "infoSource": source }]));
        assert_eq!(backend_ip(&reported("domain, guest-agent"), false, |_| false), None);
        assert_eq!(backend_ip(&reported("domain, guest-agent"), false, |_| true), Some(ip("192.0.2.7")));
        assert_eq!(backend_ip(&reported("domain, multus-status"), false, |_| false), Some(ip("192.0.2.7")));
    }
}
