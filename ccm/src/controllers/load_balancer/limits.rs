//! What the operator lets one tenant ask for. What a mirror has already is never taken from it. No I/O.

use std::iter::Sum;
use std::ops::Add;

use capkv_api::meta::Meta;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};

use super::mirror;
use super::policy::Policy;
use crate::config::cloud_config::TrafficPolicy;

/// By these the load balancers that we know are asked for an address, as by `spec.loadBalancerIP`.
const ADDRESS_ANNOTATIONS: [&str; 5] = [
    "io.cilium/lb-ipam-ips",
    "kube-vip.io/loadbalancerIPs",
    "lbipam.cilium.io/ips",
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub mirrors: usize,
    /// With the health-check port of each `Local` mirror, which takes a NodePort too.
    pub ports: usize,
}

impl Usage {
    pub fn of(mirror: &Service) -> Self {
        Self::with_policy(mirror, mirror::is_local(mirror))
    }

    fn with_policy(service: &Service, is_local: bool) -> Self {
        let ports = service.spec.iter().flat_map(|spec| &spec.ports).flatten();
        Self {
            mirrors: 1,
            ports: ports.count() + usize::from(is_local),
        }
    }

    /// What it would add to give this Service a mirror, or to bring its mirror up to date.
    pub fn growth(service: &Service, mirror: Option<&Service>, policy: &Policy) -> Self {
        let is_local = policy
            .forced_traffic_policy()
            .map_or(mirror::is_local(service), |forced| forced == TrafficPolicy::Local);
        let (wanted, present) = (
            Self::with_policy(service, is_local),
            mirror.map(Self::of).unwrap_or_default(),
        );
        Self {
            mirrors: wanted.mirrors - present.mirrors,
            ports: wanted.ports.saturating_sub(present.ports),
        }
    }
}

/// What a patch adds to a mirror, but for a health-check port that the operator's traffic policy brings.
pub fn growth_by(patch: &Value, mirror: &Service, policy: &Policy) -> Usage {
    let mut patched = json!(mirror);
    json_patch::merge(&mut patched, patch);
    let mut patched: Service = serde_json::from_value(patched).unwrap_or_default();
    if policy.forced_traffic_policy().is_some() {
        keep_traffic_policy(&mut patched, mirror);
    }
    Usage {
        mirrors: 0,
        ports: Usage::of(&patched).ports.saturating_sub(Usage::of(mirror).ports),
    }
}

fn keep_traffic_policy(service: &mut Service, mirror: &Service) {
    let present = mirror
        .spec
        .as_ref()
        .and_then(|spec| spec.external_traffic_policy.clone());
    service.spec.get_or_insert_default().external_traffic_policy = present;
}

/// A refused Service, less what it is refused for. Its other edits, and the operator's rules, still reach its mirror.
pub fn permitted_part(service: &Service, mirror: &Service, used: Usage, policy: &Policy) -> Service {
    let (mut permitted, present) = (service.clone(), mirror.spec.clone().unwrap_or_default());
    if new_address_setting(service, Some(mirror), policy).is_some() {
        permitted.spec.get_or_insert_default().load_balancer_ip = present.load_balancer_ip;
        let annotations = permitted.metadata.annotations.get_or_insert_default();
        for key in ADDRESS_ANNOTATIONS {
            annotations.remove(key);
            annotations.extend(mirror.annotation(key).map(|value| (key.into(), value.into())));
        }
    }
    if excess(used, Usage::growth(service, Some(mirror), policy), policy).is_some() {
        keep_traffic_policy(&mut permitted, mirror);
        let is_there = |asked: &ServicePort| {
            let mut ports = present.ports.iter().flatten();
            ports.any(|port| (port.port, &port.protocol) == (asked.port, &asked.protocol))
        };
        let ports = &mut permitted.spec.get_or_insert_default().ports;
        ports.get_or_insert_default().retain(is_there);
    }
    permitted
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            mirrors: self.mirrors + other.mirrors,
            ports: self.ports + other.ports,
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// Why the Service may not have what it asks for, while the tenant's mirrors have `used` this much.
pub fn refusal(service: &Service, mirror: Option<&Service>, used: Usage, policy: &Policy) -> Option<String> {
    excess(used, Usage::growth(service, mirror, policy), policy).or_else(|| {
        let setting = new_address_setting(service, mirror, policy)?;
        Some(format!("This cluster may not choose addresses; remove {setting}"))
    })
}

pub fn excess(used: Usage, growth: Usage, policy: &Policy) -> Option<String> {
    let config = &policy.config.load_balancer;
    let (max_mirrors, max_ports) = (config.max_mirrors(), config.max_ports());
    if growth.mirrors > 0 && used.mirrors + growth.mirrors > max_mirrors {
        return Some(format!(
            "This cluster already has its limit of {max_mirrors} load balancers"
        ));
    }
    (growth.ports > 0 && used.ports + growth.ports > max_ports).then(|| {
        format!(
            "This Service needs {} more ports, which would pass the cluster's limit of {max_ports} on load balancers",
            growth.ports
        )
    })
}

/// The setting by which the Service asks for an address that its mirror does not ask for yet, if that is forbidden.
fn new_address_setting(service: &Service, mirror: Option<&Service>, policy: &Policy) -> Option<&'static str> {
    fn stated(service: &Service) -> Option<&str> {
        let address = service.spec.as_ref()?.load_balancer_ip.as_deref();
        address.filter(|address| !address.is_empty())
    }
    if policy.config.load_balancer.allow_load_balancer_ip {
        return None;
    }
    if stated(service).is_some() && stated(service) != mirror.and_then(stated) {
        return Some("spec.loadBalancerIP");
    }
    ADDRESS_ANNOTATIONS.into_iter().find(|key| {
        let asked = service.annotation(key);
        asked.is_some()
            && asked != mirror.and_then(|mirror| mirror.annotation(key))
            && policy.lets_through(key)
            && !policy.config.infra_annotations.contains_key(*key)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controllers::load_balancer::policy::tests::policy;

    fn service(object: Value) -> Service {
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn only_growth_past_a_limit_is_refused() {
        let policy = policy(json!({ "loadBalancer": { "maxMirrors": 3, "maxPorts": 10 } }));
        let with = |ports, traffic| {
            service(
                json!({ "spec": { "ports": vec![json!({ "port": 1 }); ports], "externalTrafficPolicy": traffic } }),
            )
        };
        for (asked, present, (mirrors, ports), refused_for) in [
            (with(4, "Cluster"), None, (2, 6), ""),
            (with(5, "Cluster"), None, (2, 6), "limit of 10"),
            (with(4, "Local"), None, (2, 6), "limit of 10"),
            (with(1, "Cluster"), None, (3, 3), "limit of 3"),
            (with(5, "Cluster"), Some(with(4, "Cluster")), (3, 9), ""),
            (
                with(6, "Cluster"),
                Some(with(4, "Cluster")),
                (3, 9),
                "limit of 10",
            ),
            (with(50, "Cluster"), Some(with(50, "Cluster")), (9, 99), ""),
            (with(49, "Local"), Some(with(50, "Cluster")), (9, 99), ""),
        ] {
            let refusal =
                refusal(&asked, present.as_ref(), Usage { mirrors, ports }, &policy).unwrap_or_default();
            assert!(
                refusal.contains(refused_for) && refusal.is_empty() == refused_for.is_empty(),
                "{refusal} {asked:?}"
            );
        }
    }

    #[test]
    fn a_new_choice_of_address_can_be_refused_in_either_form() {
        let (open, strict) = (
            policy(json!({})),
            policy(json!({ "loadBalancer": { "allowLoadBalancerIP": false } })),
        );
        let by_field = |ip: &str| service(json!({ "spec": { "loadBalancerIP": ip } }));
        let by_annotation = |ip: &str| {
            service(json!({ "metadata": { "annotations": { "metallb.io/loadBalancerIPs": ip } } }))
        };
        for asking in [&by_field as &dyn Fn(&str) -> Service, &by_annotation] {
            let (old, new) = (asking("192.0.2.1"), asking("192.0.2.2"));
            let is_refused =
                |service, mirror, policy| refusal(service, mirror, Usage::default(), policy).is_some();
            assert!(is_refused(&new, None, &strict) && is_refused(&new, Some(&old), &strict));
            assert!(!is_refused(&old, Some(&old), &strict) && !is_refused(&new, None, &open));
        }
    }
}
