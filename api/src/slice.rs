//! The fields of an EndpointSlice that capkv reads and writes. An endpoint of the whole type takes three
//! times the memory.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{EndpointConditions, EndpointPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::Resource;
use kube::core::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};

use crate::meta::{Meta, string_map};
use crate::names::label;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub metadata: ObjectMeta,
    pub address_type: String,
    #[serde(deserialize_with = "empty_if_null")]
    pub endpoints: Vec<Endpoint>,
    pub ports: Option<Vec<EndpointPort>>,
}

resource! { impl EndpointSlice in "discovery.k8s.io", "v1", "endpointslices", NamespaceResourceScope }

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<String>,
    pub conditions: EndpointConditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target_ref: Option<Box<Target>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Target {
    kind: String,
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
}

impl EndpointSlice {
    /// One that the Service owns, aimed at its target ports.
    pub fn of(service: &Service, manager: &str, name: &str, family: &str, endpoints: Vec<Endpoint>) -> Self {
        let ports = service
            .spec
            .iter()
            .flat_map(|spec| &spec.ports)
            .flatten()
            .map(|port| EndpointPort {
                name: Some(port.name.clone().unwrap_or_default()),
                protocol: port.protocol.clone(),
                app_protocol: port.app_protocol.clone(),
                port: match port.target_port {
                    Some(IntOrString::Int(number)) => Some(number),
                    _ => Some(port.port),
                },
            });
        let labels = string_map([
            (
                label::CLUSTER_NAME,
                service.label(label::CLUSTER_NAME).unwrap_or_default(),
            ),
            (label::SLICE_SERVICE, service.name()),
            (label::SLICE_MANAGER, manager),
        ]);
        Self {
            metadata: ObjectMeta {
                name: Some(name.to_owned()),
                labels: Some(labels),
                owner_references: service.controller_owner_ref(&()).map(|owner| vec![owner]),
                ..ObjectMeta::default()
            },
            address_type: family.to_owned(),
            ports: Some(ports.collect()),
            endpoints,
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.addresses)
            .filter_map(|text| text.parse().ok())
    }

    /// Whether writing `wanted` over this would change anything that matters.
    pub fn differs_from(&self, wanted: &Self) -> bool {
        (&self.endpoints, &self.ports, &self.metadata.owner_references)
            != (
                &wanted.endpoints,
                &wanted.ports,
                &wanted.metadata.owner_references,
            )
    }
}

impl Endpoint {
    pub fn ready(address: IpAddr) -> Self {
        let conditions = EndpointConditions {
            ready: Some(true),
            serving: Some(true),
            terminating: Some(false),
        };
        Self {
            addresses: vec![address.to_string()],
            conditions,
            ..Self::default()
        }
    }

    pub fn with_target(self, kind: &str, name: &str) -> Self {
        Self {
            target_ref: Some(Box::new(Target {
                kind: kind.into(),
                name: name.into(),
                namespace: String::new(),
            })),
            ..self
        }
    }

    pub fn with_pod(self, namespace: &str, name: &str) -> Self {
        let pod = Target {
            kind: "Pod".into(),
            name: name.into(),
            namespace: namespace.into(),
        };
        Self {
            target_ref: Some(Box::new(pod)),
            ..self
        }
    }

    /// It keeps its open connections, and gets new ones only if no endpoint is ready.
    pub fn terminating(self) -> Self {
        let conditions = EndpointConditions {
            ready: Some(false),
            serving: Some(true),
            terminating: Some(true),
        };
        Self { conditions, ..self }
    }

    pub fn is_ready(&self) -> bool {
        self.conditions.ready != Some(false)
    }

    pub fn on_node(self, node_name: Option<String>) -> Self {
        Self { node_name, ..self }
    }

    /// The name of its target, if that is of this kind.
    pub fn target(&self, kind: &str) -> Option<&str> {
        self.target_ref
            .as_ref()
            .filter(|target| target.kind == kind)
            .map(|target| target.name.as_str())
    }

    /// Drops all but where it runs and whether it is ready.
    pub fn keep_placement(&mut self) {
        (self.addresses, self.target_ref) = Default::default();
    }
}

/// API servers send null for a slice with no endpoints.
fn empty_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Endpoint>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}
