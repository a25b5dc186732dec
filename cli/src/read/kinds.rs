//! The fields that the command reads. The controllers' types leave many out, to keep their caches small,
//! and these must also read what the Go provider stored.

use capkv_api::capi::{ClusterInitialization, MachineSpec, Reference, Replicas};
use capkv_api::cluster::{DomainSpec, KubevirtClusterSpec};
use capkv_api::condition::Condition;
use capkv_api::machine::KubevirtMachineSpec;
use capkv_api::meta::Present;
use capkv_api::resource;
use serde::Deserialize;

resource! {
    Cluster(ClusterSpec, Status) in "cluster.x-k8s.io", "v1beta2", "clusters"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    pub control_plane_ref: Reference,
    pub infrastructure_ref: Reference,
    pub cluster_network: ClusterNetwork,
    pub topology: Versioned,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Versioned {
    pub version: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ClusterNetwork {
    pub pods: Ranges,
    pub services: Ranges,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ranges {
    pub cidr_blocks: Vec<String>,
}

resource! {
    Machine(MachineSpec, Status) in "cluster.x-k8s.io", "v1beta2", "machines"
}

resource! {
    KubevirtCluster(KubevirtClusterSpec, Status) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtclusters"
}

impl KubevirtCluster {
    pub fn domain(&self, name: &str) -> Option<&DomainSpec> {
        self.spec
            .failure_domains()
            .iter()
            .find(|domain| domain.name == name)
    }
}

resource! {
    KubevirtMachine(KubevirtMachineSpec, Status) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtmachines"
}

/// The status of any of the above. Each kind fills in its part.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub conditions: Vec<Condition>,
    pub ready: bool,
    pub initialization: ClusterInitialization,
    pub control_plane: Replicas,
    pub workers: Replicas,
    pub failure_domain: String,
    pub failure_message: String,
}

resource! {
    KubeVirt(Present, KubeVirtStatus) in "kubevirt.io", "v1", "kubevirts"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeVirtStatus {
    pub observed_kube_virt_version: String,
    pub conditions: Vec<capkv_api::kubevirt::Condition>,
}

resource! {
    /// Stands for the API group that virt-api serves itself.
    VirtApi(Present) in "subresources.kubevirt.io", "v1", "expand-vm-spec"
}

#[cfg(test)]
pub fn object<K: serde::de::DeserializeOwned>(key: &str, mut rest: serde_json::Value) -> K {
    let (namespace, name) = key.split_once('/').unwrap_or(("", key));
    (rest["metadata"]["namespace"], rest["metadata"]["name"]) = (namespace.into(), name.into());
    serde_json::from_value(rest).unwrap()
}
