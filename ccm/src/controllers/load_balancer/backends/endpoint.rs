//! The endpoint that stands for a VM in a mirror's EndpointSlice. No I/O.

use capkv_api::addresses::backend_ip;
use capkv_api::meta::Meta;
use capkv_api::slice::Endpoint;

use super::candidates::{Candidate, RemoteVms};
use crate::config::cloud_config::LoadBalancer;

/// Only an endpoint in another infra cluster has its VM as its target.
pub const REMOTE_KIND: &str = "VirtualMachine";

/// `None` if the VM has no address of this family that may take traffic.
pub fn of(
    candidate: &Candidate,
    family: &str,
    remote: &RemoteVms,
    config: &LoadBalancer,
) -> Option<Endpoint> {
    let Candidate { vmi, launcher, .. } = candidate;
    let (network, is_ipv6) = (config.network.as_deref(), family == "IPv6");
    let reported = |is_believed| {
        let is_trusted = |ip: &_| config.backend_cidrs.iter().any(|range| range.contains(ip));
        backend_ip(vmi, network, is_ipv6, is_believed, is_trusted).map(Endpoint::ready)
    };
    // Another cluster's host is no Node of this one.
    if let Some(is_believed) = remote.is_believed.get(vmi.name()) {
        return Some(
            reported(*is_believed && config.backend_cidrs.is_empty())?.with_target(REMOTE_KIND, vmi.name()),
        );
    }
    let mut networks = vmi.spec.networks.iter();
    let goes_through_pod =
        networks.any(|own| own.is_primary() && network.is_none_or(|chosen| chosen == own.name));
    let pod = launcher.as_ref().filter(|_| goes_through_pod);
    let of_pod =
        pod.and_then(|pod| Some(Endpoint::ready(pod.address(is_ipv6)?).with_pod(pod.ns(), pod.name())));
    Some(
        of_pod
            .or_else(|| reported(true))?
            .on_node(vmi.host().map(Into::into)),
    )
}

pub fn address(endpoint: &Endpoint) -> &str {
    endpoint.addresses.first().map_or("", String::as_str)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::controllers::load_balancer::backends::candidates::Candidates;

    #[test]
    fn every_network_that_a_selector_would_reach_gives_a_backend() {
        let (pod, lan) = (
            json!({ "name": "n", "pod": {} }),
            json!({ "name": "n", "multus": {} }),
        );
        let replacement = json!({ "name": "n", "multus": { "default": true } });
        let (of_pod, of_vmi) = (Some("192.0.2.2"), Some("192.0.2.1"));
        for (network, reported, sees_pod, chosen, expected) in [
            (&pod, "192.0.2.1", true, None, of_pod),
            (&pod, "192.0.2.1", true, Some("n"), of_pod),
            (&pod, "192.0.2.1", true, Some("other"), None),
            (&pod, "192.0.2.1", false, None, of_vmi),
            (&pod, "", true, None, of_pod),
            (&replacement, "192.0.2.1", true, None, of_pod),
            (&replacement, "192.0.2.1", false, None, of_vmi),
            (&lan, "192.0.2.1", true, None, None),
        ] {
            let interface =
                json!({ "name": "n", "ipAddress": reported, "infoSource": "domain, guest-agent" });
            let vmi = json!({ "spec": { "networks": [network] }, "status": { "phase": "Running", "interfaces": [interface] } });
            let launcher = json!({ "metadata": { "name": "launcher" }, "status": { "podIPs": [{ "ip": "fd00::2" }, { "ip": "192.0.2.2" }] } });
            let candidates = Candidates::of(&[], &[Arc::new(serde_json::from_value(vmi).unwrap())])
                .with_launchers(|_| {
                    sees_pod.then(|| Arc::new(serde_json::from_value(launcher.clone()).unwrap()))
                });
            let config = serde_json::from_value(json!({ "network": chosen })).unwrap();
            let endpoint = of(
                candidates.iter().next().unwrap(),
                "IPv4",
                &RemoteVms::default(),
                &config,
            );
            assert_eq!(
                endpoint.as_ref().map(address),
                expected,
                "{network} {sees_pod} {chosen:?}"
            );
            assert_eq!(
                endpoint.is_some_and(|endpoint| endpoint.target("Pod").is_some()),
                expected == of_pod
            );
        }
    }
}
