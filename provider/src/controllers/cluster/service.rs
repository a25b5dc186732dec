//! The Service in front of a tenant's API servers. No I/O.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{Meta, without_tracking_keys};
use capkv_api::names::{annotation, is_dns_label, label, role};
use k8s_openapi::api::core::v1::Service;
use serde_json::{Map, Value, json};

use super::endpoint::{self, DEFAULT_PORT, Source};
use crate::status::verdict::Verdict;
use capkv_runtime::digest;

/// The name that the Go provider would give the Service, if any version of Kubernetes accepts it.
pub fn plain_name(cluster: &str) -> Option<String> {
    Some(format!("{cluster}-lb")).filter(|name| is_dns_label(name))
}

/// A Cluster's name may have dots, a leading digit or 63 characters, and a Service's may not.
pub fn name(cluster: &str) -> String {
    plain_name(cluster).filter(|name| name.starts_with(char::is_alphabetic)).unwrap_or_else(|| {
        format!("api-{:.40}-{}-lb", cluster.replace('.', "-"), digest::hex(&[cluster.as_bytes()], 8))
    })
}

/// The part of the Service that follows the template.
fn templated(object: &KubevirtCluster) -> Value {
    let metadata = object.spec.service_metadata().cloned().unwrap_or_default();
    let (mut labels, mut annotations) =
        (without_tracking_keys(metadata.labels), without_tracking_keys(metadata.annotations));
    labels.retain(|key, _| key != label::CLUSTER_NAME && key != label::CLUSTER_NAMESPACE);
    annotations.remove(annotation::APPLIED_TEMPLATE);
    let mut spec = json!(object.spec.service_spec().cloned().unwrap_or_default());
    spec["type"] = json!(object.spec.service_type());
    json!({ "metadata": { "labels": labels, "annotations": annotations }, "spec": spec })
}

pub fn build(object: &KubevirtCluster, cluster: &str, api_server_port: Option<i32>) -> Value {
    let mut service = templated(object);
    service["metadata"]["annotations"][annotation::APPLIED_TEMPLATE] = json!(service.to_string());
    let metadata = &mut service["metadata"];
    metadata["name"] = json!(name(cluster));
    metadata["labels"][label::CLUSTER_NAME] = json!(cluster);
    metadata["labels"][label::CLUSTER_NAMESPACE] = json!(object.ns());
    let spec = &mut service["spec"];
    // The namespace keeps a cluster of the same name from receiving this one's traffic.
    spec["selector"] = json!({
        label::ROLE: role::CONTROL_PLANE,
        label::CLUSTER_NAME: cluster,
        label::MACHINE_NAMESPACE: object.ns(),
    });
    let target_port = api_server_port.map_or(DEFAULT_PORT, i64::from);
    spec["ports"] = json!([{ "protocol": "TCP", "port": DEFAULT_PORT, "targetPort": target_port }]);
    endpoint::request(object, spec);
    service
}

/// The patch that brings the Service up to date with its template, if it needs one.
///
/// Only what changed in the template since it was last applied is sent, so other people's settings stay.
/// For a Service of the Go provider's, the template as it is now counts as applied.
pub fn edit(object: &KubevirtCluster, service: &Service) -> Result<Option<Value>, Verdict> {
    let wanted = templated(object);
    let applied = service
        .annotation(annotation::APPLIED_TEMPLATE)
        .and_then(|it| serde_json::from_str::<Value>(it).ok());
    let is_stamped = service.label(label::CLUSTER_NAMESPACE).is_some();
    if !object.spec.wants_service() || (is_stamped && applied.as_ref() == Some(&wanted)) {
        return Ok(None);
    }
    let mut patch = difference(applied.as_ref().unwrap_or(&wanted), &wanted);
    if let (Some(new_type), Some(source)) = (patch["spec"]["type"].as_str(), Source::recorded(object))
        && !source.survives(new_type)
    {
        let message =
            format!("A Service of type {new_type} would lose the published endpoint. Undo that edit");
        return Err(Verdict::problem("WouldLoseEndpoint", message));
    }
    patch["metadata"]["labels"][label::CLUSTER_NAMESPACE] = json!(object.ns());
    patch["metadata"]["annotations"][annotation::APPLIED_TEMPLATE] = json!(wanted.to_string());
    Ok(Some(patch))
}

/// The merge patch from one object to another.
fn difference(old: &Value, new: &Value) -> Value {
    let (Some(old_fields), Some(new_fields)) = (old.as_object(), new.as_object()) else { return new.clone() };
    let changed = old_fields.keys().chain(new_fields.keys()).filter(|key| old[key] != new[key]);
    Value::Object(changed.map(|key| (key.clone(), difference(&old[key], &new[key]))).collect::<Map<_, _>>())
}

#[derive(Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// As the Go provider made it, for a cluster of this name in whichever namespace.
    Unstamped,
    Foreign,
}

pub fn ownership(service: &Service, object: &KubevirtCluster, cluster: &str) -> Ownership {
    let selects = |key: &str| service.spec.as_ref()?.selector.as_ref()?.get(key).map(String::as_str);
    match (service.label(label::CLUSTER_NAME) == Some(cluster), service.label(label::CLUSTER_NAMESPACE)) {
        (true, Some(stamp)) if stamp == object.ns() => Ownership::Ours,
        (true, None) if object.spec.wants_service() && selects(label::CLUSTER_NAME) == Some(cluster) => {
            Ownership::Unstamped
        }
        _ => Ownership::Foreign,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cluster_name_gives_its_own_valid_service_name() {
        assert_eq!(name("demo"), "demo-lb");
        let (long, longer) = ("a".repeat(61), "a".repeat(63));
        let names = ["a.b", "a-b", "1", "1.2", &long, &longer].map(name);
        for (index, name) in names.iter().enumerate() {
            assert!(is_dns_label(name) && name.starts_with(char::is_alphabetic), "{name}");
            assert!(!names[..index].contains(name), "{name}");
        }
    }
}
