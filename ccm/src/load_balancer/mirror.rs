//! What a mirror should look like, and how to get there from what it is. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::{Meta, is_tracking_key, string_map};
use capkv_api::names::{annotation, label, role};
use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Map, Value, json};

/// Annotations that would let a tenant speak for us, or have the infra cluster make Secrets.
const DENIED_PREFIXES: [&str; 4] = [
    "capk.cluster.x-k8s.io/",
    "cluster.x-k8s.io/",
    "service.alpha.openshift.io/",
    "service.beta.openshift.io/",
];

/// Fields of the spec that follow the tenant's. `externalIPs` and `healthCheckNodePort` are not among
/// them: they would let a tenant claim addresses and ports of the infra cluster.
const FOLLOWED: [&str; 6] = [
    "externalTrafficPolicy",
    "ipFamilyPolicy",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
    "sessionAffinity",
    "sessionAffinityConfig",
];

/// Who decides where a mirror's traffic goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routing {
    OurSlices,
    Selector,
    ThirdParty,
}

#[derive(Debug)]
pub struct Policy<'a> {
    pub cluster: &'a str,
    pub tenant_uid: String,
    pub infra_labels: &'a BTreeMap<String, String>,
    pub routing: Routing,
}

impl Policy<'_> {
    /// For a Service with the name that derives from a tenant Service's UID. The Go CCM left no stamp.
    pub fn owns(&self, mirror: &Service) -> bool {
        mirror.label(label::CLUSTER_NAME) == Some(self.cluster)
            && mirror.label(label::TENANT_SERVICE_NAME).is_some()
            && mirror.label(label::TENANT_UID).is_none_or(|stamp| stamp == self.tenant_uid)
    }

    fn labels(&self, service: &Service) -> BTreeMap<String, String> {
        let mut labels = self.infra_labels.clone();
        labels.extend(string_map([
            (label::CLUSTER_NAME, self.cluster),
            (label::TENANT_SERVICE_NAME, service.name()),
            (label::TENANT_SERVICE_NAMESPACE, service.ns()),
            (label::TENANT_UID, &self.tenant_uid),
        ]));
        labels
    }

    fn selector(&self) -> Value {
        json!({ label::ROLE: role::WORKER, label::CLUSTER_NAME: self.cluster })
    }
}

/// The mirror's ports, or `None` unless every port of the Service has a NodePort to aim at.
pub fn ports(service: &Service) -> Option<Vec<ServicePort>> {
    let aimed = |port: &ServicePort| {
        let node_port = port.node_port.filter(|number| *number != 0)?;
        Some(ServicePort { target_port: Some(IntOrString::Int(node_port)), node_port: None, ..port.clone() })
    };
    service.spec.as_ref()?.ports.as_ref()?.iter().map(aimed).collect()
}

pub fn build(name: &str, service: &Service, ports: &[ServicePort], policy: &Policy) -> Value {
    let tenant_spec = json!(service.spec);
    let mut spec = json!({ "type": "LoadBalancer", "ports": ports });
    for field in FOLLOWED {
        spec[field] = tenant_spec[field].clone();
    }
    if let Some(primary) = tenant_spec["ipFamilies"].get(0) {
        spec["ipFamilies"] = json!([primary]);
    }
    if policy.routing == Routing::Selector {
        spec["selector"] = policy.selector();
    }
    let metadata =
        json!({ "name": name, "labels": policy.labels(service), "annotations": annotations(service) });
    json!({ "metadata": metadata, "spec": spec })
}

/// The merge patch that brings `mirror` up to date, if it needs one. It keeps the mirror's address
/// and node ports, and whatever other controllers have added.
pub fn patch(mirror: &Service, service: &Service, ports: &[ServicePort], policy: &Policy) -> Option<Value> {
    let (tenant_spec, current_spec) = (json!(service.spec), json!(mirror.spec));
    let differing = FOLLOWED.into_iter().filter(|field| tenant_spec[field] != current_spec[field]);
    let mut spec: Map<String, Value> =
        differing.map(|field| (field.into(), tenant_spec[field].clone())).collect();
    if current_spec["type"] != "LoadBalancer" {
        spec.insert("type".into(), json!("LoadBalancer"));
    }
    let ports = with_allocated_node_ports(ports, mirror);
    if json!(ports) != current_spec["ports"] {
        spec.insert("ports".into(), json!(ports));
    }
    // An existing selector stays in any case: dropping it would strand the endpoints made from it.
    if policy.routing == Routing::Selector && !has_selector(mirror) {
        spec.insert("selector".into(), policy.selector());
    }

    let changed_labels =
        policy.labels(service).into_iter().filter(|(key, value)| mirror.label(key) != Some(value));
    let labels: BTreeMap<String, String> = changed_labels.collect();
    let wanted = annotations(service);
    let copied_before =
        mirror.annotation(annotation::COPIED_ANNOTATIONS).into_iter().flat_map(|keys| keys.split(','));
    let keys = copied_before.chain(wanted.keys().map(String::as_str)).chain([annotation::COPIED_ANNOTATIONS]);
    let annotations: BTreeMap<&str, Option<&str>> = keys
        .map(|key| (key, wanted.get(key).map(String::as_str)))
        .filter(|(key, value)| mirror.annotation(key) != *value)
        .collect();

    (!spec.is_empty() || !labels.is_empty() || !annotations.is_empty())
        .then(|| json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec }))
}

pub fn has_selector(mirror: &Service) -> bool {
    mirror.spec.as_ref().and_then(|spec| spec.selector.as_ref()).is_some_and(|selector| !selector.is_empty())
}

/// The tenant's annotations that may cross over, with a list of them, so that a removal can follow.
fn annotations(service: &Service) -> BTreeMap<String, String> {
    let mut copied = service.metadata.annotations.clone().unwrap_or_default();
    copied.retain(|key, _| {
        !is_tracking_key(key) && !DENIED_PREFIXES.iter().any(|denied| key.starts_with(denied))
    });
    if !copied.is_empty() {
        let keys = copied.keys().map(String::as_str).collect::<Vec<_>>().join(",");
        copied.insert(annotation::COPIED_ANNOTATIONS.into(), keys);
    }
    copied
}

fn with_allocated_node_ports(ports: &[ServicePort], mirror: &Service) -> Vec<ServicePort> {
    let allocated = |wanted: &ServicePort| {
        let mut current = mirror.spec.as_ref()?.ports.iter().flatten();
        current.find(|port| (port.port, &port.protocol) == (wanted.port, &wanted.protocol))?.node_port
    };
    ports.iter().map(|port| ServicePort { node_port: allocated(port), ..port.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    static NO_LABELS: BTreeMap<String, String> = BTreeMap::new();

    fn policy() -> Policy<'static> {
        Policy { cluster: "c", tenant_uid: "t".into(), infra_labels: &NO_LABELS, routing: Routing::OurSlices }
    }

    fn service(annotations: Value) -> Service {
        serde_json::from_value(json!({
            "metadata": { "name": "web", "namespace": "default", "annotations": annotations },
            "spec": {
                "ports": [{ "port": 80, "protocol": "TCP", "targetPort": "http", "nodePort": 30080 }],
                "externalIPs": ["192.0.2.1"],
                "healthCheckNodePort": 30999,
                "loadBalancerSourceRanges": ["192.0.2.0/24"],
            },
        }))
        .unwrap()
    }

    /// As the infra cluster would store it.
    fn stored(service: &Service) -> Service {
        let mut mirror = build("m", service, &ports(service).unwrap(), &policy());
        mirror["spec"]["ports"][0]["nodePort"] = json!(31000);
        mirror["metadata"]["annotations"]["added-by-another"] = json!("x");
        serde_json::from_value(mirror).unwrap()
    }

    #[test]
    fn a_tenant_cannot_claim_infra_resources() {
        let service =
            service(json!({ "kluctl.io/x": "", annotation::COPIED_ANNOTATIONS: "added-by-another" }));
        let mirror = build("m", &service, &ports(&service).unwrap(), &policy());
        assert_eq!(mirror["spec"]["ports"], json!([{ "port": 80, "protocol": "TCP", "targetPort": 30080 }]));
        assert_eq!(mirror["metadata"]["annotations"], json!({}));
        assert!(mirror["spec"]["externalIPs"].is_null() && mirror["spec"]["healthCheckNodePort"].is_null());
    }

    #[test]
    fn a_current_mirror_needs_no_patch() {
        let service = service(json!({ "pool": "a" }));
        assert_eq!(patch(&stored(&service), &service, &ports(&service).unwrap(), &policy()), None);
    }

    #[test]
    fn removals_follow_and_spare_what_others_added() {
        let mut edited = service(json!({}));
        edited.spec.as_mut().unwrap().load_balancer_source_ranges = None;
        let patch =
            patch(&stored(&service(json!({ "pool": "a" }))), &edited, &ports(&edited).unwrap(), &policy())
                .unwrap();
        assert_eq!(
            patch["metadata"]["annotations"],
            json!({ "pool": null, annotation::COPIED_ANNOTATIONS: null })
        );
        assert_eq!(patch["spec"], json!({ "loadBalancerSourceRanges": null }));
    }
}
