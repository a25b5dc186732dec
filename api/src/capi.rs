//! The fields of Cluster API's v1beta2 kinds that the provider reads.

use k8s_openapi::api::core::v1::Taint;
use kube::Resource;
use serde::Deserialize;

use crate::condition::Condition;
use crate::meta::{Meta, Present, TemplateMetadata};
use crate::names::annotation;

pub const GROUP: &str = "cluster.x-k8s.io";

resource! {
    Cluster(ClusterSpec, ClusterStatus) in "cluster.x-k8s.io", "v1beta2", "clusters"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub paused: bool,
    pub control_plane_ref: Reference,
    pub infrastructure_ref: Reference,
    pub cluster_network: ClusterNetwork,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterNetwork {
    pub api_server_port: Option<i32>,
    pub pods: NetworkRanges,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRanges {
    pub cidr_blocks: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    pub initialization: ClusterInitialization,
    pub control_plane: Replicas,
    pub workers: Replicas,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Replicas {
    pub desired_replicas: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterInitialization {
    pub infrastructure_provisioned: bool,
    pub control_plane_initialized: bool,
}

impl Cluster {
    pub fn initialization(&self) -> ClusterInitialization {
        self.status
            .as_ref()
            .map(|status| status.initialization)
            .unwrap_or_default()
    }
}

resource! {
    Machine(MachineSpec, MachineProgress) in "cluster.x-k8s.io", "v1beta2", "machines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineProgress {
    pub node_ref: Option<Present>,
}

impl Machine {
    pub fn is_control_plane(&self) -> bool {
        self.label(crate::names::label::CONTROL_PLANE).is_some()
    }

    /// Whether Cluster API has ever found its Node.
    pub fn has_joined(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| status.node_ref.is_some())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    pub cluster_name: String,
    pub version: String,
    pub bootstrap: Bootstrap,
    pub infrastructure_ref: Reference,
    pub failure_domain: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    pub data_secret_name: Option<String>,
}

resource! {
    /// A Machine, read for its conditions, which change too often to be cached.
    MachineHealth(Present, MachineStatus) in "cluster.x-k8s.io", "v1beta2", "machines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct MachineStatus {
    pub conditions: Vec<Condition>,
}

resource! {
    /// A Machine, read for whether it has a Node.
    PoolMember(MachineSpec, MemberStatus) in "cluster.x-k8s.io", "v1beta2", "machines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberStatus {
    pub node_ref: Option<Reference>,
}

resource! {
    MachineDeployment(DeploymentSpec) in "cluster.x-k8s.io", "v1beta2", "machinedeployments"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentSpec {
    pub cluster_name: String,
    pub replicas: i32,
    pub template: DeploymentTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DeploymentTemplate {
    pub metadata: TemplateMetadata,
    pub spec: MemberSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberSpec {
    pub infrastructure_ref: Reference,
    pub failure_domain: String,
    pub taints: Vec<Taint>,
}

/// `clusterctl move` deletes the source objects before it strips their finalizers, and replaces their
/// annotations with its own mark, so that mark must count too, or a move would destroy the VMs.
pub fn is_paused(object: &impl Meta, cluster: Option<&Cluster>) -> bool {
    cluster.is_some_and(|cluster| cluster.spec.paused)
        || object.annotation(annotation::PAUSED).is_some()
        || object.annotation(annotation::DELETE_FOR_MOVE).is_some()
}

/// The name of the object's Cluster API owner of this kind, at any version, controller or not.
pub fn owner<'a>(object: &'a impl Resource, kind: &str) -> Option<&'a str> {
    let mut owners = object.meta().owner_references.iter().flatten();
    owners
        .find(|owner| owner.kind == kind && owner.api_version.split('/').next() == Some(GROUP))
        .map(|owner| owner.name.as_str())
}
