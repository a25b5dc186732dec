//! Checks of the infra clusters' load balancers and address ranges. No I/O.

use std::collections::BTreeSet;
use std::net::IpAddr;

use capkv_api::addresses::backend_ip;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use ipnet::IpNet;

use super::facts::{Facts, Infra};
use super::findings::{Findings, named};
use crate::read::inventory::{InfraTarget, domain_location};
use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::reader::known;
use crate::read::survey::{InfraSnapshot, Survey, ingress, is_load_balancer};

/// Implementations have nothing in common but their effect, and making a Service would be a change.
pub fn load_balancer(facts: &Facts, findings: &mut Findings) {
    for (place, site, infra) in facts.sites(findings) {
        if !facts.survey.holds_services(place) {
            continue;
        }
        let Some(own) = findings.need(&site.services, "Services", place) else {
            continue;
        };
        let visible = || {
            own.iter()
                .chain(known(&infra.services))
                .filter(|service| is_load_balancer(service))
        };
        let works = visible().any(|service| !ingress(service).is_empty());
        let ours = own
            .iter()
            .filter(|service| is_load_balancer(service) && service.label(label::CLUSTER_NAME).is_some());
        if works {
            for service in ours.filter(|service| ingress(service).is_empty()) {
                let remedy = format!(
                    "See its Events in {}; an address pool may be empty",
                    place.cluster()
                );
                findings.warn(
                    named(service),
                    "It has no address, though other Services have",
                    remedy,
                );
            }
        } else if let Some(waiting) = visible().next() {
            findings.fail(
                place.cluster(),
                format!(
                    "No LoadBalancer Service in sight has an address, and {} waits for one",
                    named(waiting)
                ),
                "Install a load-balancer implementation such as MetalLB, and give it a pool of addresses",
            );
        } else {
            findings.not_checked(
                place.cluster(),
                "There is no LoadBalancer Service in sight to judge by",
                "Make one, and run this again",
            );
        }
    }
}

pub fn ranges(facts: &Facts, findings: &mut Findings) {
    let (survey, inventory) = (&facts.survey, &facts.survey.inventory);
    facts.sees_cluster_api(findings);
    for cluster in &inventory.clusters {
        let Some(object) = inventory.infrastructure(cluster) else {
            continue;
        };
        let tenant_ranges = tenant_ranges(cluster, findings);
        let places = places_of(survey, object);
        for place in places.iter().filter(|_| !tenant_ranges.is_empty()) {
            if survey.only_delivers(place) {
                let message = "The clusters that KubeStellar delivers to cannot be seen from here";
                findings.not_checked(named(cluster), message, "Compare its ranges with theirs yourself");
                continue;
            }
            let Some((_, site, infra)) = facts.site(place, findings) else {
                continue;
            };
            let taken = infra_ranges(place, site, infra, findings);
            for (field, range) in &tenant_ranges {
                if let Some((what, other)) = taken
                    .iter()
                    .find(|(_, used)| used.contains(range) || range.contains(used))
                {
                    findings.fail(
                        named(cluster),
                        format!("Its {field} range {range} overlaps {other}, {what} in {}", place.cluster()),
                        format!("Make the cluster anew with another spec.clusterNetwork.{field}; it cannot be changed"),
                    );
                }
            }
        }
    }
}

/// Where a cluster has its Service and its VMs, or would put them.
pub fn places_of(survey: &Survey, object: &KubevirtCluster) -> BTreeSet<InfraTarget> {
    let inventory = &survey.inventory;
    let domains = object
        .spec
        .failure_domains()
        .iter()
        .map(|domain| survey.place(&domain_location(object, domain)));
    let machines = inventory
        .kubevirt_machines
        .iter()
        .filter(|machine| inventory.parent(machine) == Some(object));
    domains
        .chain(machines.map(|machine| survey.machine_place(machine)))
        .chain([survey.home(object)])
        .collect()
}

fn tenant_ranges(cluster: &Cluster, findings: &mut Findings) -> Vec<(&'static str, IpNet)> {
    let network = &cluster.spec.cluster_network;
    let mut ranges = Vec::new();
    for (field, stated) in [
        ("pods", &network.pods.cidr_blocks),
        ("services", &network.services.cidr_blocks),
    ] {
        let parsed: Vec<IpNet> = stated.iter().filter_map(|range| range.parse().ok()).collect();
        if stated.is_empty() || parsed.len() < stated.len() {
            let message = format!("spec.clusterNetwork.{field} is missing, or not a list of CIDRs");
            findings.not_checked(
                named(cluster),
                message,
                "Compare that range with the infra cluster's yourself",
            );
        }
        ranges.extend(parsed.into_iter().map(|range| (field, range)));
    }
    ranges
}

/// The ranges come first. Addresses in use follow, which show an overlap to credentials that see no ranges.
pub fn infra_ranges(
    place: &InfraTarget,
    site: &InfraSnapshot,
    infra: &Infra,
    findings: &mut Findings,
) -> Vec<(&'static str, IpNet)> {
    let subject = place.cluster();
    let service_ranges = findings.need(&infra.service_ranges, "ServiceCIDRs", &subject);
    let service_ranges: Option<Vec<_>> = service_ranges.map(|all| {
        all.iter()
            .flat_map(|object| &object.spec)
            .flat_map(|spec| &spec.cidrs)
            .flatten()
            .collect()
    });
    let nodes = findings.need(&infra.nodes, "Nodes", &subject);
    let pod_ranges: Option<Vec<_>> = nodes.map(|all| {
        all.iter()
            .flat_map(|node| &node.spec)
            .flat_map(|spec| &spec.pod_cidrs)
            .flatten()
            .collect()
    });

    let mut taken = Vec::new();
    for (what, ranges) in [("a Service range", service_ranges), ("a Pod range", pod_ranges)] {
        if ranges.as_ref().is_some_and(Vec::is_empty) {
            let message = format!("It does not publish {what}, so only addresses in use were compared");
            findings.not_checked(&subject, message, "Compare the tenants' ranges with it yourself");
        }
        taken.extend(
            ranges
                .into_iter()
                .flatten()
                .filter_map(|range| Some((what, range.parse().ok()?))),
        );
    }
    let hosts = known(&infra.nodes)
        .iter()
        .flat_map(|node| &node.status)
        .flat_map(|status| &status.addresses)
        .flatten();
    let hosts = hosts.filter_map(|entry| Some(("a host's address", entry.address.parse::<IpAddr>().ok()?)));
    let services = known(&site.services)
        .iter()
        .flat_map(|service| &service.spec)
        .flat_map(|spec| &spec.cluster_ips)
        .flatten();
    let services = services.filter_map(|address| Some(("a Service's address", address.parse().ok()?)));
    let vms = known(&site.vmis)
        .iter()
        .flat_map(|vmi| [false, true].map(|ipv6| backend_ip(vmi, None, ipv6, true, |_| false)));
    let vms = vms.flatten().map(|ip| ("a VM's address", ip));
    taken.extend(
        hosts
            .chain(services)
            .chain(vms)
            .map(|(what, ip)| (what, ip.into())),
    );
    taken
}
