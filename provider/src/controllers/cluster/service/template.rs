//! The Service in front of a tenant's API servers. No I/O.

use std::collections::BTreeMap;

use capkv_api::cluster::{KubevirtCluster, ServiceTemplateSpec};
use capkv_api::meta::{Meta, string_map, without_tracking_keys};
use capkv_api::names::{annotation, is_dns_label, label, role};
use capkv_runtime::client::Patch;
use capkv_runtime::digest;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::endpoint::{self, DEFAULT_PORT, Source};
use super::ports;
use crate::status::{Reason, Verdict};

type Strings = BTreeMap<String, String>;

/// The name that the Go provider would give the Service, if any version of Kubernetes accepts it.
pub fn plain_name(cluster: &str) -> Option<String> {
    Some(format!("{cluster}-lb")).filter(|name| is_dns_label(name))
}

/// A Cluster's name may have dots, a leading digit or 63 characters, and a Service's may not.
pub fn name(cluster: &str) -> String {
    plain_name(cluster)
        .filter(|name| name.starts_with(char::is_alphabetic))
        .unwrap_or_else(|| {
            format!(
                "api-{:.40}-{}-lb",
                cluster.replace('.', "-"),
                digest::hex(&[cluster.as_bytes()], 8)
            )
        })
}

/// The part of the Service that follows the template. An annotation of the Service holds it as it was last applied.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct Templated {
    metadata: TemplatedMetadata,
    spec: ServiceTemplateSpec,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
struct TemplatedMetadata {
    labels: Strings,
    annotations: Strings,
}

impl Templated {
    fn of(object: &KubevirtCluster) -> Self {
        let stated = object.spec.service_metadata().cloned().unwrap_or_default();
        let mut labels = without_tracking_keys(stated.labels);
        labels.retain(|key, _| key != label::CLUSTER_NAME && key != label::CLUSTER_NAMESPACE);
        let mut annotations = without_tracking_keys(stated.annotations);
        annotations.remove(annotation::APPLIED_TEMPLATE);
        let mut spec = object.spec.service_spec().cloned().unwrap_or_default();
        spec.service_type = Some(object.spec.service_type().into());
        Self {
            metadata: TemplatedMetadata { labels, annotations },
            spec,
        }
    }

    fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// The fields of the template's spec that have changed. One that has been removed is `Some(None)`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SpecChanges {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    service_type: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    load_balancer_class: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    load_balancer_source_ranges: Option<Option<Vec<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ip_families: Option<Option<Vec<String>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ip_family_policy: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ports: Option<Vec<ServicePort>>,
}

impl SpecChanges {
    fn between(old: &ServiceTemplateSpec, new: &ServiceTemplateSpec, service: &Service) -> Self {
        fn changed<T: Clone + PartialEq>(old: &T, new: &T) -> Option<T> {
            (old != new).then(|| new.clone())
        }
        // With no `..`, so that a new field of the template cannot be forgotten here.
        let ServiceTemplateSpec {
            service_type,
            load_balancer_class,
            load_balancer_source_ranges,
            ip_families,
            ip_family_policy,
            ports,
        } = new;
        let current = service.spec.as_ref().and_then(|spec| spec.ports.as_deref());
        let [before, after] = [&old.ports, ports].map(|list| list.as_deref().unwrap_or_default());
        Self {
            service_type: changed(&old.service_type, service_type),
            load_balancer_class: changed(&old.load_balancer_class, load_balancer_class),
            load_balancer_source_ranges: changed(
                &old.load_balancer_source_ranges,
                load_balancer_source_ranges,
            ),
            ip_families: changed(&old.ip_families, ip_families),
            ip_family_policy: changed(&old.ip_family_policy, ip_family_policy),
            ports: (before != after).then(|| ports::changed(current.unwrap_or_default(), before, after)),
        }
    }
}

pub fn build(object: &KubevirtCluster, cluster: &str, api_server_port: Option<i32>) -> Service {
    let templated = Templated::of(object);
    let applied = templated.to_json();
    let TemplatedMetadata {
        mut labels,
        mut annotations,
    } = templated.metadata;
    labels.extend(string_map([
        (label::CLUSTER_NAME, cluster),
        (label::CLUSTER_NAMESPACE, object.ns()),
    ]));
    annotations.insert(annotation::APPLIED_TEMPLATE.into(), applied);
    let metadata = ObjectMeta {
        name: Some(name(cluster)),
        labels: Some(labels),
        annotations: Some(annotations),
        ..ObjectMeta::default()
    };

    // The namespace keeps a cluster of the same name from receiving this one's traffic.
    let selector = string_map([
        (label::ROLE, role::CONTROL_PLANE),
        (label::CLUSTER_NAME, cluster),
        (label::MACHINE_NAMESPACE, object.ns()),
    ]);
    let mut spec = ServiceSpec {
        type_: templated.spec.service_type,
        load_balancer_class: templated.spec.load_balancer_class,
        load_balancer_source_ranges: templated.spec.load_balancer_source_ranges,
        ip_families: templated.spec.ip_families,
        ip_family_policy: templated.spec.ip_family_policy,
        selector: Some(selector),
        ..ServiceSpec::default()
    };
    let mut port = ServicePort {
        protocol: Some("TCP".into()),
        port: DEFAULT_PORT,
        target_port: Some(IntOrString::Int(api_server_port.unwrap_or(DEFAULT_PORT))),
        ..ServicePort::default()
    };
    endpoint::request(object, &mut spec, &mut port);
    spec.ports = Some(ports::changed(
        &[port],
        &[],
        &templated.spec.ports.unwrap_or_default(),
    ));
    Service {
        metadata,
        spec: Some(spec),
        status: None,
    }
}

/// The patch that brings the Service up to date with its template, if it needs one.
///
/// Only what changed in the template since it was last applied is sent, so other people's settings stay.
/// For a Service of the Go provider's, the template as it is now counts as applied.
pub fn edit(object: &KubevirtCluster, service: &Service) -> Result<Option<Patch<SpecChanges>>, Verdict> {
    let wanted = Templated::of(object);
    let applied = service.annotation(annotation::APPLIED_TEMPLATE);
    let applied = applied.and_then(|text| serde_json::from_str::<Templated>(text).ok());
    let is_stamped = service.label(label::CLUSTER_NAMESPACE).is_some();
    if !object.spec.wants_service() || (is_stamped && applied.as_ref() == Some(&wanted)) {
        return Ok(None);
    }
    let applied = applied.as_ref().unwrap_or(&wanted);
    let spec = SpecChanges::between(&applied.spec, &wanted.spec, service);
    if let Some(Some(new_type)) = &spec.service_type
        && Source::recorded(object).is_some_and(|source| !source.survives(new_type))
    {
        let message =
            format!("A Service of type {new_type} would lose the published endpoint. Undo that edit");
        return Err(Verdict::problem(Reason::WouldLoseEndpoint, message));
    }
    let mut patch = Patch::new();
    for (key, value) in differences(&applied.metadata.labels, &wanted.metadata.labels) {
        patch = patch.label(key, value);
    }
    for (key, value) in differences(&applied.metadata.annotations, &wanted.metadata.annotations) {
        patch = patch.annotation(key, value);
    }
    let patch = patch.label(label::CLUSTER_NAMESPACE, object.ns());
    Ok(Some(
        patch
            .annotation(annotation::APPLIED_TEMPLATE, wanted.to_json().as_str())
            .spec(spec),
    ))
}

/// Each key whose value has changed, with its new value if it has one.
fn differences<'a>(old: &'a Strings, new: &'a Strings) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
    let changed = old
        .keys()
        .chain(new.keys())
        .filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.as_str(), new.get(key).map(String::as_str)))
}

#[derive(Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// As the Go provider made it, for a cluster of this name in whichever namespace.
    Unstamped,
    Foreign,
}

pub fn ownership(service: &Service, object: &KubevirtCluster, cluster: &str) -> Ownership {
    let selects = |key: &str| {
        service
            .spec
            .as_ref()?
            .selector
            .as_ref()?
            .get(key)
            .map(String::as_str)
    };
    match (
        service.label(label::CLUSTER_NAME) == Some(cluster),
        service.label(label::CLUSTER_NAMESPACE),
    ) {
        (true, Some(stamp)) if stamp == object.ns() => Ownership::Ours,
        (true, None) if object.spec.wants_service() && selects(label::CLUSTER_NAME) == Some(cluster) => {
            Ownership::Unstamped
        }
        _ => Ownership::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_changed_since_an_earlier_release_applied_the_template_is_sent() {
        let applied = r#"{"metadata":{"annotations":{"old":"1"},"labels":{"kept":"1"}},"spec":{"ipFamilies":null,
            "ipFamilyPolicy":null,"loadBalancerClass":null,"loadBalancerSourceRanges":["10.0.0.0/8"],"type":"ClusterIP"}}"#;
        let metadata = json!({ "labels": { label::CLUSTER_NAMESPACE: "" }, "annotations": { annotation::APPLIED_TEMPLATE: applied } });
        let service = serde_json::from_value(json!({ "metadata": metadata })).unwrap();
        let patch = |annotations, spec| {
            let template = json!({ "metadata": { "labels": { "kept": "1" }, "annotations": annotations }, "spec": spec });
            let object = json!({ "spec": { "controlPlaneServiceTemplate": template } });
            json!(edit(&serde_json::from_value(object).unwrap(), &service).unwrap())
        };
        assert_eq!(
            patch(
                json!({ "old": "1" }),
                json!({ "loadBalancerSourceRanges": ["10.0.0.0/8"] })
            ),
            json!(null)
        );
        let mut edited = patch(json!({ "new": "2" }), json!({ "type": "NodePort" }));
        edited["metadata"]["annotations"]
            .as_object_mut()
            .unwrap()
            .remove(annotation::APPLIED_TEMPLATE)
            .unwrap();
        let expected = json!({
            "metadata": { "labels": { label::CLUSTER_NAMESPACE: "" }, "annotations": { "old": null, "new": "2" } },
            "spec": { "type": "NodePort", "loadBalancerSourceRanges": null },
        });
        assert_eq!(edited, expected);
    }

    #[test]
    fn every_cluster_name_gives_its_own_valid_service_name() {
        assert_eq!(name("demo"), "demo-lb");
        let (long, longer) = ("a".repeat(61), "a".repeat(63));
        let names = ["a.b", "a-b", "1", "1.2", &long, &longer].map(name);
        for (index, name) in names.iter().enumerate() {
            assert!(
                is_dns_label(name) && name.starts_with(char::is_alphabetic),
                "{name}"
            );
            assert!(!names[..index].contains(name), "{name}");
        }
    }
}
