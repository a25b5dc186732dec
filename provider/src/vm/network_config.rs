//! Network data for a guest with static addresses, in the format of its cloud-init volume. No I/O.

use std::net::IpAddr;

use capkv_api::machine::{CloudInitKind, KubevirtMachine, KubevirtMachineSpec, StaticAddress};
use capkv_api::meta::Meta;
use ipnet::IpNet;
use serde_json::{Value, json};

use capkv_runtime::digest;

pub struct Interface {
    pub network: String,
    pub mac: String,
    pub is_on_pod_network: bool,
}

/// An address that a pool gave.
pub struct AssignedAddress<'a> {
    pub request: &'a StaticAddress,
    pub address: IpNet,
    pub gateway: Option<IpAddr>,
}

/// Locally administered, and another for each machine even if two management clusters share its name.
pub fn mac_address(machine: &KubevirtMachine, network: &str) -> String {
    let bytes = digest::bytes(&[machine.unique_id().as_bytes(), network.as_bytes()]);
    bytes
        .iter()
        .take(5)
        .fold("02".into(), |mac, byte| format!("{mac}:{byte:02x}"))
}

pub fn validate(spec: &KubevirtMachineSpec, interfaces: &[Interface]) -> Result<(), String> {
    if spec.network_data_source().is_some() {
        return Err("spec.staticAddresses and spec.cloudInit.networkDataSecretRef exclude each other".into());
    }
    for request in spec.static_addresses() {
        if !interfaces
            .iter()
            .any(|interface| interface.network == request.network && !interface.is_on_pod_network)
        {
            return Err(format!(
                "spec.staticAddresses: the template has no interface on a secondary network {:?}",
                request.network
            ));
        }
        if let Some(server) = nameservers(request).find(|server| server.parse::<IpAddr>().is_err()) {
            return Err(format!(
                "spec.staticAddresses: the name server {server:?} is not an IP address"
            ));
        }
    }
    Ok(())
}

/// JSON, which is also YAML.
pub fn render(kind: CloudInitKind, interfaces: &[Interface], addresses: &[AssignedAddress]) -> String {
    let has_pod_network = interfaces.iter().any(|interface| interface.is_on_pod_network);
    let mut routed_families = Vec::new();
    let mut links = Vec::new();
    for (index, interface) in interfaces.iter().enumerate() {
        let mut link = Link {
            id: format!("nic{index}"),
            mac: &interface.mac,
            uses_dhcp: false,
            addresses: Vec::new(),
        };
        for assigned in addresses
            .iter()
            .filter(|assigned| assigned.request.network == interface.network)
        {
            let is_ipv6 = assigned.address.addr().is_ipv6();
            let by_default = !has_pod_network && !routed_families.contains(&is_ipv6);
            let gateway = assigned
                .gateway
                .filter(|_| assigned.request.default_route.unwrap_or(by_default));
            routed_families.extend(gateway.map(|_| is_ipv6));
            link.addresses.push((assigned, gateway));
        }
        // Network data replaces cloud-init's own choice, which is DHCP on the main interface.
        link.uses_dhcp =
            link.addresses.is_empty() && (interface.is_on_pod_network || (!has_pod_network && index == 0));
        if link.uses_dhcp || !link.addresses.is_empty() {
            links.push(link);
        }
    }
    match kind {
        CloudInitKind::NoCloud => netplan(&links),
        CloudInitKind::ConfigDrive => openstack(&links),
    }
    .to_string()
}

struct Link<'a> {
    id: String,
    mac: &'a str,
    uses_dhcp: bool,
    /// Each with the gateway of its default route, if it has that.
    addresses: Vec<(&'a AssignedAddress<'a>, Option<IpAddr>)>,
}

fn netplan(links: &[Link]) -> Value {
    let mut ethernets = json!({});
    for link in links {
        let mut settings = json!({ "match": { "macaddress": link.mac }, "dhcp4": link.uses_dhcp });
        let addresses: Vec<_> = link
            .addresses
            .iter()
            .map(|(assigned, _)| assigned.address.to_string())
            .collect();
        let gateways = link.addresses.iter().filter_map(|(_, gateway)| *gateway);
        let routes: Vec<_> = gateways
            .map(|via| json!({ "to": format!("{}/0", everywhere(via)), "via": via }))
            .collect();
        let servers: Vec<_> = link
            .addresses
            .iter()
            .flat_map(|(assigned, _)| nameservers(assigned.request))
            .collect();
        if !addresses.is_empty() {
            (settings["addresses"], settings["routes"]) = (json!(addresses), json!(routes));
            settings["nameservers"] = json!({ "addresses": servers });
        }
        ethernets[&link.id] = settings;
    }
    json!({ "version": 2, "ethernets": ethernets })
}

fn openstack(links: &[Link]) -> Value {
    let (mut networks, mut services) = (Vec::new(), Vec::new());
    for link in links {
        if link.uses_dhcp {
            networks.push(json!({ "id": link.id, "link": link.id, "type": "ipv4_dhcp" }));
        }
        for (index, (assigned, gateway)) in link.addresses.iter().enumerate() {
            let route = gateway
                .map(|via| json!({ "network": everywhere(via), "netmask": everywhere(via), "gateway": via }));
            networks.push(json!({
                "id": format!("{}-{index}", link.id),
                "link": link.id,
                "type": if assigned.address.addr().is_ipv6() { "ipv6" } else { "ipv4" },
                "ip_address": assigned.address.addr(),
                "netmask": assigned.address.netmask(),
                "routes": Vec::from_iter(route),
            }));
            services.extend(
                nameservers(assigned.request).map(|server| json!({ "type": "dns", "address": server })),
            );
        }
    }
    let links: Vec<_> = links
        .iter()
        .map(|link| json!({ "id": link.id, "type": "phy", "ethernet_mac_address": link.mac }))
        .collect();
    json!({ "links": links, "networks": networks, "services": services })
}

fn nameservers(request: &StaticAddress) -> impl Iterator<Item = &String> {
    request.nameservers.iter().flatten()
}

fn everywhere(family_of: IpAddr) -> &'static str {
    if family_of.is_ipv6() { "::" } else { "0.0.0.0" }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gateways(has_pod_network: bool, stated: Option<bool>) -> Vec<String> {
        let interface = |network: &str| Interface {
            network: network.into(),
            mac: "m".into(),
            is_on_pod_network: network == "pod",
        };
        let interfaces = ["a", "b", if has_pod_network { "pod" } else { "c" }].map(interface);
        let request = |network: &str, default_route| StaticAddress {
            network: network.into(),
            default_route,
            ..Default::default()
        };
        let requests = [request("a", stated), request("b", None), request("b", None)];
        let given = [
            ("10.0.0.2/24", "10.0.0.1"),
            ("10.1.0.2/24", "10.1.0.1"),
            ("fd00::2/64", "fd00::1"),
        ];
        let assigned = requests
            .iter()
            .zip(given)
            .map(|(request, (address, gateway))| AssignedAddress {
                request,
                address: address.parse().unwrap(),
                gateway: gateway.parse().ok(),
            });
        let data: Value = render(
            CloudInitKind::ConfigDrive,
            &interfaces,
            &assigned.collect::<Vec<_>>(),
        )
        .parse()
        .unwrap();
        let networks = data["networks"].as_array().unwrap();
        networks
            .iter()
            .filter_map(|network| network["routes"][0]["gateway"].as_str())
            .map(Into::into)
            .collect()
    }

    #[test]
    fn each_family_has_one_default_route_unless_the_pod_network_has_it() {
        assert_eq!(gateways(false, None), ["10.0.0.1", "fd00::1"]);
        assert_eq!(gateways(false, Some(false)), ["10.1.0.1", "fd00::1"]);
        assert_eq!(gateways(true, None), [""; 0]);
        assert_eq!(gateways(true, Some(true)), ["10.0.0.1"]);
    }
}
