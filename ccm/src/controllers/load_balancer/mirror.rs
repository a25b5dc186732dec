//! What a mirror should look like, and how to get there from what it is. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::digest;
use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::copied::{self, Changes};
use super::policy::{Policy, Routing};

#[derive(Debug, PartialEq)]
pub struct Update {
    pub patch: Value,
    pub held_back: Vec<String>,
}

impl Update {
    pub fn digest(&self) -> Vec<u8> {
        digest::bytes(&[self.patch.to_string().as_bytes()])
    }
}

/// The mirror's ports, or `None` unless every port of the Service has a NodePort to aim at.
pub fn ports(service: &Service) -> Option<Vec<ServicePort>> {
    let aimed = |port: &ServicePort| {
        let node_port = port.node_port.filter(|number| *number != 0)?;
        Some(ServicePort {
            target_port: Some(IntOrString::Int(node_port)),
            node_port: None,
            ..port.clone()
        })
    };
    service.spec.as_ref()?.ports.as_ref()?.iter().map(aimed).collect()
}

pub fn build(name: &str, service: &Service, ports: &[ServicePort], policy: &Policy) -> Value {
    let Changes {
        spec, annotations, ..
    } = copied::changes(None, service, policy);
    let mut spec = Value::Object(spec);
    (spec["type"], spec["ports"]) = (json!("LoadBalancer"), json!(ports));
    spec["loadBalancerClass"] = json!(policy.infra_class(service).filter(|class| !class.is_empty()));
    // The policy brings the second family, if the infra cluster has one.
    if let Some(primary) = service
        .spec
        .as_ref()
        .and_then(|spec| spec.ip_families.as_ref()?.first())
    {
        spec["ipFamilies"] = json!([primary]);
    }
    if policy.routing == Routing::Selector {
        spec["selector"] = policy.selector();
    }
    json!({ "metadata": { "name": name, "labels": policy.labels(service), "annotations": annotations }, "spec": spec })
}

/// The same new mirror with no preferred IP family, if its Service has both. The infra cluster may lack the first.
pub fn in_any_family(mirror: &Value) -> Option<Value> {
    let mut mirror = Some(mirror)
        .filter(|mirror| mirror["spec"]["ipFamilyPolicy"] == "PreferDualStack")?
        .clone();
    mirror["spec"]["ipFamilies"].take();
    Some(mirror)
}

/// What brings `mirror` up to date, if it is not. It keeps the mirror's address and node ports.
pub fn update(
    mirror: &Service,
    service: &Service,
    ports: &[ServicePort],
    wants_selector: bool,
    policy: &Policy,
) -> Option<Update> {
    let Changes {
        mut spec,
        annotations,
        held_back,
    } = copied::changes(Some(mirror), service, policy);
    let current = mirror.spec.clone().unwrap_or_default();
    if current.type_.as_deref() != Some("LoadBalancer") {
        spec.insert("type".into(), json!("LoadBalancer"));
    }
    let ports = with_allocated_node_ports(ports, mirror);
    if Some(&ports) != current.ports.as_ref() {
        spec.insert("ports".into(), json!(ports));
    }
    let is_renamed = mirror.label(label::CLUSTER_NAME) != Some(policy.cluster);
    if (wants_selector && !has_selector(mirror)) || (is_renamed && has_selector(mirror)) {
        spec.insert("selector".into(), policy.selector());
    }
    let changed_labels = policy
        .labels(service)
        .into_iter()
        .filter(|(key, value)| mirror.label(key) != Some(value));
    let labels: BTreeMap<String, String> = changed_labels.collect();
    (!spec.is_empty() || !labels.is_empty() || !annotations.is_empty()).then(|| Update {
        patch: json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec }),
        held_back,
    })
}

pub fn has_selector(mirror: &Service) -> bool {
    mirror
        .spec
        .as_ref()
        .and_then(|spec| spec.selector.as_ref())
        .is_some_and(|selector| !selector.is_empty())
}

pub fn is_local(service: &Service) -> bool {
    service
        .spec
        .as_ref()
        .and_then(|spec| spec.external_traffic_policy.as_deref())
        == Some("Local")
}

fn with_allocated_node_ports(ports: &[ServicePort], mirror: &Service) -> Vec<ServicePort> {
    let allocated = |wanted: &ServicePort| {
        let mut current = mirror.spec.as_ref()?.ports.iter().flatten();
        current
            .find(|port| (port.port, &port.protocol) == (wanted.port, &wanted.protocol))?
            .node_port
    };
    ports
        .iter()
        .map(|port| ServicePort {
            node_port: allocated(port),
            ..port.clone()
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controllers::load_balancer::policy::tests::policy;

    #[test]
    fn fuzz_tenant_services() {
        let sample = json!({
            "metadata": { "name": "web", "namespace": "a", "uid": "1-2", "annotations": { "b": "c" } },
            "spec": {
                "ports": [{ "port": 80, "protocol": "TCP", "nodePort": 30080 }], "ipFamilies": ["IPv4", "IPv6"],
                "externalIPs": ["192.0.2.1"], "loadBalancerSourceRanges": ["192.0.2.0/24"], "healthCheckNodePort": 1,
            },
        });
        let policy = policy(json!({ "loadBalancer": { "readableNames": true } }));
        capkv_fuzz::run(&[&sample.to_string()], |input| {
            let Some((service, ports)) = serde_json::from_slice(input).ok().and_then(|service| {
                let ports = ports(&service)?;
                Some((service, ports))
            }) else {
                return false;
            };
            let mirror = build(&policy.names(&service)[0], &service, &ports, &policy);
            assert!(
                mirror["spec"]["externalIPs"].is_null() && mirror["spec"]["healthCheckNodePort"].is_null()
            );
            update(
                &serde_json::from_value(mirror).unwrap(),
                &service,
                &ports,
                true,
                &policy,
            )
            .is_some()
        });
    }

    #[test]
    fn a_mirror_aims_at_the_node_ports_and_is_then_current() {
        let port = json!({ "port": 80, "protocol": "TCP", "targetPort": "http", "nodePort": 30080 });
        let service = serde_json::from_value(json!({ "spec": { "ports": [port] } })).unwrap();
        let (ports, policy) = (ports(&service).unwrap(), policy(json!({})));
        let mut mirror = build("m", &service, &ports, &policy);
        assert_eq!(
            mirror["spec"]["ports"],
            json!([{ "port": 80, "protocol": "TCP", "targetPort": 30080 }])
        );
        mirror["spec"]["ports"][0]["nodePort"] = json!(31000);
        assert_eq!(
            update(
                &serde_json::from_value(mirror).unwrap(),
                &service,
                &ports,
                false,
                &policy
            ),
            None
        );
    }
}
