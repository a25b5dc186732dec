//! The API endpoint: where it comes from, and keeping it. No I/O.
//!
//! It is in every certificate and kubeconfig, so once published it must never change.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use capkv_api::cluster::{self, KubevirtCluster};
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Patch};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use serde::Serialize;

use crate::status::{Reason, Verdict};

pub const DEFAULT_PORT: i32 = 6443;
const USUAL_NODE_PORTS: RangeInclusive<i32> = 30_000..=32_767;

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
        let recorded = object
            .annotation(annotation::ENDPOINT_SOURCE)
            .filter(|_| is_current)?;
        [Self::ClusterIp, Self::NodePort, Self::LoadBalancer]
            .into_iter()
            .find(|kind| kind.as_str() == recorded)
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
pub fn request(object: &KubevirtCluster, spec: &mut ServiceSpec, port: &mut ServicePort) {
    let host = object.spec.endpoint_host();
    let source = Source::recorded(object);
    if let Some(ip) = host.filter(|host| host.parse::<IpAddr>().is_ok()) {
        match source {
            Some(Source::ClusterIp) => spec.cluster_ip = Some(ip.into()),
            Some(Source::LoadBalancer) if !is_pinned(object, ip) => spec.load_balancer_ip = Some(ip.into()),
            _ => {}
        }
    }
    let Some(number) = object.spec.endpoint_port() else {
        return;
    };
    // The API server says what is wrong with a number that is no port.
    let number = i32::try_from(number).unwrap_or(i32::MAX);
    let wants_node_port = object.spec.service_type() == "NodePort" && USUAL_NODE_PORTS.contains(&number);
    match (host, source) {
        (None, _) | (_, Some(Source::ClusterIp | Source::LoadBalancer)) => port.port = number,
        (_, Some(Source::NodePort)) => port.node_port = Some(number),
        (_, None) if wants_node_port => port.node_port = Some(number),
        (_, None) => {}
    }
}

/// MetalLB refuses a Service that asks for an address both in an annotation and in its spec.
fn is_pinned(object: &KubevirtCluster, ip: &str) -> bool {
    let annotations = object
        .spec
        .service_metadata()
        .and_then(|metadata| metadata.annotations.as_ref());
    let mut pins = annotations
        .into_iter()
        .flatten()
        .filter(|(key, _)| key.to_lowercase().ends_with("ips"));
    pins.any(|(_, value)| value.split(',').any(|listed| listed.trim() == ip))
}

/// The part of a KubevirtCluster's spec that the provider writes.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Published {
    control_plane_endpoint: cluster::Endpoint,
}

pub enum Endpoint {
    /// This patch of the KubevirtCluster publishes it.
    Unpublished(Patch<Published>),
    Judged(Verdict),
}

pub fn decide(object: &KubevirtCluster, service: &Service) -> Endpoint {
    let key = Key::of(service);
    let service_type = service.spec.as_ref().and_then(|spec| spec.type_.as_deref());
    let (stated_host, stated_port) = (object.spec.endpoint_host(), object.spec.endpoint_port());
    let own_address = if service_type == Some("LoadBalancer") {
        ingress(service).next()
    } else {
        cluster_ip(service)
    };
    let Some(host) = stated_host.or(own_address) else {
        let message =
            format!("Service {key} has no address yet. Is there a load balancer in the infra cluster?");
        return Endpoint::Judged(Verdict::waiting(Reason::WaitingForLoadBalancer, message));
    };
    let own_port = i64::from(first_port(service).map_or(DEFAULT_PORT, |port| port.port));
    let port = match stated_host {
        None => own_port,
        Some(_) => stated_port
            .or(node_port(service).filter(|_| service_type == Some("NodePort")))
            .unwrap_or(own_port),
    };
    let (source, recorded) = (Source::of(service, host, port), Source::recorded(object));
    if stated_host.is_none() || stated_port.is_none() || (recorded.is_none() && source.is_some()) {
        let endpoint = cluster::Endpoint {
            host: Some(host.into()),
            port: Some(port),
        };
        let patch = Patch::new()
            .annotation(annotation::SERVICE_ADDRESS, source.map(|_| host))
            .annotation(annotation::ENDPOINT_SOURCE, source.map(Source::as_str));
        return Endpoint::Unpublished(patch.spec(Published {
            control_plane_endpoint: endpoint,
        }));
    }
    if recorded.is_some() && source.is_none() {
        let message = format!(
            "Service {key} no longer has the published address {host}, port {port}. Give it that address"
        );
        return Endpoint::Judged(Verdict::problem(Reason::EndpointAddressLost, message));
    }
    Endpoint::Judged(Verdict::good(Reason::LoadBalancerAvailable, ""))
}

fn cluster_ip(service: &Service) -> Option<&str> {
    service
        .spec
        .as_ref()?
        .cluster_ip
        .as_deref()
        .filter(|ip| !["", "None"].contains(ip))
}

fn ingress(service: &Service) -> impl Iterator<Item = &str> {
    let entries = service
        .status
        .iter()
        .flat_map(|status| &status.load_balancer)
        .flat_map(|balancer| &balancer.ingress)
        .flatten();
    entries
        .flat_map(|entry| [&entry.ip, &entry.hostname])
        .flatten()
        .map(String::as_str)
        .filter(|host| !host.is_empty())
}

fn first_port(service: &Service) -> Option<&ServicePort> {
    service.spec.as_ref()?.ports.as_ref()?.first()
}

fn node_port(service: &Service) -> Option<i64> {
    first_port(service)?.node_port.map(i64::from)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_address_is_asked_for_only_once() {
        for (annotations, asked) in [
            (json!({}), json!("192.0.2.1")),
            (
                json!({ "metallb.io/loadBalancerIPs": "192.0.2.1, fd00::1" }),
                Value::Null,
            ),
        ] {
            let object = json!({
                "metadata": { "annotations": { annotation::SERVICE_ADDRESS: "192.0.2.1", annotation::ENDPOINT_SOURCE: "LoadBalancer" } },
                "spec": {
                    "controlPlaneEndpoint": { "host": "192.0.2.1" },
                    "controlPlaneServiceTemplate": { "metadata": { "annotations": annotations } },
                },
            });
            let mut spec = ServiceSpec::default();
            request(
                &serde_json::from_value(object).unwrap(),
                &mut spec,
                &mut ServicePort::default(),
            );
            assert_eq!(json!(spec)["loadBalancerIP"], asked);
        }
    }
}
