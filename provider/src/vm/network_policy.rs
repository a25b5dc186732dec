//! How the NetworkPolicy of a cluster's VMs is named and recognised. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::{Meta, string_map};
use capkv_api::names::label;
use capkv_runtime::client::Key;
use k8s_openapi::api::networking::v1::NetworkPolicy;

/// `cluster` is the Cluster's own key.
pub fn key(cluster: &Key, infra_namespace: &str) -> Key {
    Key::new(infra_namespace, &format!("{}-isolation", cluster.name))
}

pub fn labels(cluster: &Key) -> BTreeMap<String, String> {
    string_map([
        (label::CLUSTER_NAME, cluster.name.as_str()),
        (label::CLUSTER_NAMESPACE, &cluster.namespace),
    ])
}

pub fn is_of(policy: &NetworkPolicy, cluster: &Key) -> bool {
    labels(cluster)
        .iter()
        .all(|(key, value)| policy.label(key) == Some(value))
}
