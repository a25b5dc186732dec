//! The API endpoint: where it comes from, and keeping it. No I/O.
//!
//! It is in every certificate and kubeconfig, so once published it must never change.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use serde_json::{Value, json};

use crate::status::verdict::Verdict;

pub const DEFAULT_PORT: i64 = 6443;
const USUAL_NODE_PORTS: RangeInclusive<i64> = 30_000..=32_767;

/// The part of the Service that the endpoint leads to. Each is named as the Service type that brings it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    ClusterIp,
    NodePort,
    LoadBalancer,
}

impl Source {
    fn as_str(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::LoadBalancer => "LoadBalancer",
        }
    }

    pub fn recorded(object: &KubevirtCluster) -> Option<Self> {
        let is_current = object.annotation(annotation::SERVICE_ADDRESS) == object.spec.endpoint_host();
        let recorded = object.annotation(annotation::ENDPOINT_SOURCE).filter(|_| is_current)?;
        [Self::ClusterIp, Self::NodePort, Self::LoadBalancer].into_iter().find(|it| it.as_str() == recorded)
    }

    pub fn survives(self, service_type: &str) -> bool {
        self == Self::ClusterIp || [self.as_str(), Self::LoadBalancer.as_str()].contains(&service_type)
    }

    fn of(service: &Service, host: &str, port: i64) -> Option<Self> {
        if ingress(service).any(|address| address == host) {
            Some(Self::LoadBalancer)
        } else if cluster_ip(service) == Some(host) {
            Some(Self::ClusterIp)
        } else {
            (node_port(service) == Some(port)).then_some(Self::NodePort)
        }
    }
}

/// Has the spec of a new Service ask for the chosen port, and for what was published before.
pub fn request(object: &KubevirtCluster, spec: &mut Value) {
    let (host, port, source) =
        (object.spec.endpoint_host(), object.spec.endpoint_port(), Source::recorded(object));
    if let Some(ip) = host.filter(|host| host.parse::<IpAddr>().is_ok()) {
        match source {
            Some(Source::ClusterIp) => spec["clusterIP"] = json!(ip),
            Some(Source::LoadBalancer) if !is_pinned(object, ip) => spec["loadBalancerIP"] = json!(ip),
            _ => {}
        }
    }
    let Some(port) = port else { return };
    let wants_node_port = object.spec.service_type() == "NodePort" && USUAL_NODE_PORTS.contains(&port);
    match (host, source) {
        (None, _) | (_, Some(Source::ClusterIp | Source::LoadBalancer)) => {
            spec["ports"][0]["port"] = json!(port)
        }
        (_, Some(Source::NodePort)) => spec["ports"][0]["nodePort"] = json!(port),
        (_, None) if wants_node_port => spec["ports"][0]["nodePort"] = json!(port),
        (_, None) => {}
    }
}

/// MetalLB refuses a Service that asks for an address both in an annotation and in its spec.
fn is_pinned(object: &KubevirtCluster, ip: &str) -> bool {
    let annotations = object.spec.service_metadata().and_then(|metadata| metadata.annotations.as_ref());
    let mut pins = annotations.into_iter().flatten().filter(|(key, _)| key.to_lowercase().ends_with("ips"));
    pins.any(|(_, value)| value.split(',').any(|listed| listed.trim() == ip))
}

pub enum Step {
    /// A patch of the KubevirtCluster.
    Publish(Value),
    Report(Verdict),
}

pub fn decide(object: &KubevirtCluster, service: &Service) -> Step {
    let key = Key::of(service);
    let service_type = service.spec.as_ref().and_then(|spec| spec.type_.as_deref());
    let (stated_host, stated_port) = (object.spec.endpoint_host(), object.spec.endpoint_port());
    let own_address =
        if service_type == Some("LoadBalancer") { ingress(service).next() } else { cluster_ip(service) };
    let Some(host) = stated_host.or(own_address) else {
        let message =
            format!("Service {key} has no address yet. Is there a load balancer in the infra cluster?");
        return Step::Report(Verdict::waiting("WaitingForLoadBalancer", message));
    };
    let own_port = first_port(service).map_or(DEFAULT_PORT, |it| it.port.into());
    let port = match stated_host {
        None => own_port,
        Some(_) => stated_port
            .or(node_port(service).filter(|_| service_type == Some("NodePort")))
            .unwrap_or(own_port),
    };
    let (source, recorded) = (Source::of(service, host, port), Source::recorded(object));
    if stated_host.is_none() || stated_port.is_none() || (recorded.is_none() && source.is_some()) {
        let annotations = json!({
            annotation::SERVICE_ADDRESS: source.map(|_| host),
            annotation::ENDPOINT_SOURCE: source.map(Source::as_str),
        });
        let spec = json!({ "controlPlaneEndpoint": { "host": host, "port": port } });
        return Step::Publish(json!({ "metadata": { "annotations": annotations }, "spec": spec }));
    }
    Step::Report(match recorded.is_some() && source.is_none() {
        true => Verdict::problem(
            "EndpointAddressLost",
            format!(
                "Service {key} no longer has the published address {host}, port {port}. Give it that address"
            ),
        ),
        false => Verdict::good("LoadBalancerAvailable", ""),
    })
}

fn cluster_ip(service: &Service) -> Option<&str> {
    service.spec.as_ref()?.cluster_ip.as_deref().filter(|ip| !["", "None"].contains(ip))
}

fn ingress(service: &Service) -> impl Iterator<Item = &str> {
    let entries =
        service.status.iter().flat_map(|status| &status.load_balancer).flat_map(|it| &it.ingress).flatten();
    entries.flat_map(|it| [&it.ip, &it.hostname]).flatten().map(String::as_str).filter(|it| !it.is_empty())
}

fn first_port(service: &Service) -> Option<&ServicePort> {
    service.spec.as_ref()?.ports.as_ref()?.first()
}

fn node_port(service: &Service) -> Option<i64> {
    first_port(service)?.node_port.map(i64::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_asked_for_only_once() {
        for (annotations, asked) in [
            (json!({}), json!("192.0.2.1")),
            (json!({ "metallb.io/loadBalancerIPs": "192.0.2.1, fd00::1" }), Value::Null),
        ] {
            let object = json!({
                "metadata": { "annotations": { annotation::SERVICE_ADDRESS: "192.0.2.1", annotation::ENDPOINT_SOURCE: "LoadBalancer" } },
                "spec": {
                    "controlPlaneEndpoint": { "host": "192.0.2.1" },
                    "controlPlaneServiceTemplate": { "metadata": { "annotations": annotations } },
                },
            });
            let mut spec = json!({});
            request(&serde_json::from_value(object).unwrap(), &mut spec);
            assert_eq!(spec["loadBalancerIP"], asked);
        }
    }
}
