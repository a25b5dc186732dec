//! The Service in front of a tenant's API servers. No I/O.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{InfraMetadata, Meta, string_map};
use capkv_api::names::{self, annotation, label, role};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

pub const PORT: i32 = 6443;
const LOAD_BALANCER: &str = "LoadBalancer";

pub fn template_metadata(object: &KubevirtCluster) -> Option<&InfraMetadata> {
    object.spec.control_plane_service_template.as_ref()?.metadata.as_ref()
}

pub fn build(object: &KubevirtCluster, cluster: &str, api_server_port: Option<i32>) -> Value {
    let metadata = template_metadata(object).cloned().unwrap_or_default();
    let mut labels = metadata.labels.unwrap_or_default();
    labels.extend(string_map([(label::CLUSTER_NAME, cluster), (label::CLUSTER_NAMESPACE, object.ns())]));
    let template =
        object.spec.control_plane_service_template.as_ref().and_then(|template| template.spec.as_ref());
    let service_type = template.and_then(|spec| spec.service_type.as_deref()).filter(|it| !it.is_empty());
    let mut spec = json!({
        "type": service_type.unwrap_or("ClusterIP"),
        "ports": [{ "protocol": "TCP", "port": PORT, "targetPort": api_server_port.unwrap_or(PORT) }],
        // The namespace keeps a cluster of the same name from receiving this one's traffic.
        "selector": {
            label::ROLE: role::CONTROL_PLANE,
            label::CLUSTER_NAME: cluster,
            label::MACHINE_NAMESPACE: object.ns(),
        },
    });
    // The endpoint is in every certificate and kubeconfig, so a replacement asks for the same address.
    if let Some(ip) =
        object.annotation(annotation::SERVICE_ADDRESS).filter(|it| it.parse::<std::net::IpAddr>().is_ok())
    {
        spec[if service_type == Some(LOAD_BALANCER) { "loadBalancerIP" } else { "clusterIP" }] = json!(ip);
    }
    let name = names::control_plane_service(cluster);
    json!({ "metadata": { "name": name, "labels": labels, "annotations": metadata.annotations }, "spec": spec })
}

/// Every address that the Service answers on, the one to publish first. Empty until it has that one.
pub fn addresses(service: &Service) -> Vec<&str> {
    let spec = service.spec.as_ref();
    let cluster_ip = spec.and_then(|spec| spec.cluster_ip.as_deref()).filter(|ip| !["", "None"].contains(ip));
    if spec.and_then(|spec| spec.type_.as_deref()) != Some(LOAD_BALANCER) {
        return cluster_ip.into_iter().collect();
    }
    let ingress =
        service.status.iter().flat_map(|status| &status.load_balancer).flat_map(|it| &it.ingress).flatten();
    let external = ingress.flat_map(|ingress| [&ingress.ip, &ingress.hostname]).flatten().map(String::as_str);
    let mut addresses: Vec<&str> = external.filter(|address| !address.is_empty()).collect();
    if !addresses.is_empty() {
        addresses.extend(cluster_ip);
    }
    addresses
}

#[derive(Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// As the Go provider made it, for a cluster of this name in whichever namespace.
    Unstamped,
    Foreign,
}

pub fn ownership(service: &Service, namespace: &str, cluster: &str) -> Ownership {
    let selects = |key: &str| service.spec.as_ref()?.selector.as_ref()?.get(key).map(String::as_str);
    match (service.label(label::CLUSTER_NAME) == Some(cluster), service.label(label::CLUSTER_NAMESPACE)) {
        (true, Some(stamp)) if stamp == namespace => Ownership::Ours,
        (true, None) if selects(label::CLUSTER_NAME) == Some(cluster) => Ownership::Unstamped,
        _ => Ownership::Foreign,
    }
}
