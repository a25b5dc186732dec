//! The ports of the API Service: the one that the API servers listen on, and the template's further ones.

use capkv_api::capi::Cluster;
use capkv_api::cluster::TemplatePort;
use capkv_api::meta::Meta;
use capkv_api::resource;
use capkv_runtime::client::{Client, Key};
use k8s_openapi::api::core::v1::ServicePort;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use super::endpoint::DEFAULT_PORT;
use crate::status::{Blocked, Reason, Verdict};

const BIND_PORT: &str = "/kubeadmConfigSpec/initConfiguration/localAPIEndpoint/bindPort";

resource! {
    KubeadmControlPlane(Value) in "controlplane.cluster.x-k8s.io", "v1beta2", "kubeadmcontrolplanes"
}

/// `None` unless the Cluster asks for an unusual port. Cluster API does not pass that on to kubeadm, whose own
/// setting therefore decides.
pub async fn api_server_port(client: &Client, cluster: &Cluster) -> Option<Result<i32, Blocked>> {
    let asked = cluster
        .spec
        .cluster_network
        .api_server_port
        .filter(|port| *port != DEFAULT_PORT)?;
    let reference = &cluster.spec.control_plane_ref;
    if reference.kind != "KubeadmControlPlane" {
        return Some(Ok(asked));
    }
    let key = Key::new(cluster.ns(), &reference.name);
    let cause = match client.get::<KubeadmControlPlane>(&key).await {
        Ok(Some(control_plane)) => {
            let stated = control_plane.spec.pointer(BIND_PORT).and_then(Value::as_i64);
            return Some(Ok(stated
                .and_then(|port| port.try_into().ok())
                .unwrap_or(DEFAULT_PORT)));
        }
        Err(error) if error.is_forbidden() => {
            client.warn_of_missing(
                "get kubeadmcontrolplanes",
                "API servers are taken to listen on 6443",
            );
            return Some(Ok(DEFAULT_PORT));
        }
        Ok(None) => "it does not exist".into(),
        Err(error) => error.to_string(),
    };
    let message = format!("Cannot read the API servers' port from KubeadmControlPlane {key}: {cause}");
    Some(Err(Blocked::UntilRetry(Verdict::waiting(
        Reason::LoadBalancerProvisioningFailed,
        message,
    ))))
}

/// The Service's ports once the template's have changed from `old` to `new`. The API's own is the first, and stays.
/// So do those that others have added.
pub fn changed(current: &[ServicePort], old: &[TemplatePort], new: &[TemplatePort]) -> Vec<ServicePort> {
    let is_listed = |port: &ServicePort, list: &[TemplatePort]| list.iter().any(|entry| is_same(port, entry));
    let stays =
        |(index, port): &(usize, &ServicePort)| *index == 0 || is_listed(port, new) || !is_listed(port, old);
    let mut ports: Vec<_> = current
        .iter()
        .enumerate()
        .filter(stays)
        .map(|(_, port)| port.clone())
        .collect();
    for entry in new {
        let target = entry.target_port.map(IntOrString::Int);
        match ports.iter().position(|port| is_same(port, entry)) {
            Some(index) => {
                let port = &mut ports[index];
                let by_default = if index == 0 {
                    port.target_port.take()
                } else {
                    Some(IntOrString::Int(entry.port))
                };
                (port.name, port.target_port) =
                    (entry.name.clone().or(port.name.take()), target.or(by_default));
            }
            None => ports.push(ServicePort {
                name: entry.name.clone(),
                port: entry.port,
                protocol: Some(protocol(entry.protocol.as_deref()).into()),
                target_port: target.or(Some(IntOrString::Int(entry.port))),
                ..ServicePort::default()
            }),
        }
    }
    // Of several ports, each needs a name.
    if ports.len() > 1 {
        for port in ports
            .iter_mut()
            .filter(|port| port.name.as_deref().is_none_or(str::is_empty))
        {
            port.name = Some(format!(
                "{}-{}",
                protocol(port.protocol.as_deref()).to_lowercase(),
                port.port
            ));
        }
    }
    ports
}

fn is_same(port: &ServicePort, entry: &TemplatePort) -> bool {
    port.port == entry.port && protocol(port.protocol.as_deref()) == protocol(entry.protocol.as_deref())
}

fn protocol(stated: Option<&str>) -> &str {
    stated.filter(|name| !name.is_empty()).unwrap_or("TCP")
}
