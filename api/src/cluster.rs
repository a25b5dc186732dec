//! KubevirtCluster and its template. The doc comments become `kubectl explain`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;
use crate::meta::{InfraMetadata, Initialization, ObjectReference, TemplateMetadata};

resource! {
    /// The infrastructure of one tenant cluster: the Service in front of its API servers.
    #[derive(JsonSchema)]
    KubevirtCluster(KubevirtClusterSpec, KubevirtClusterStatus) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtclusters"
}

/// Where the cluster's VMs run, and how its API server is reached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtClusterSpec {
    /// Address of the tenant's API server. Left empty, it is filled in from the control-plane Service.
    pub control_plane_endpoint: Option<Endpoint>,
    /// Settings for the control-plane Service, which is named after the Cluster with the suffix -lb.
    pub control_plane_service_template: Option<ServiceTemplate>,
    /// The key pair of the ssh bootstrap check. Kept as stored; this version does not use it.
    pub ssh_keys: Option<SshKeys>,
    /// A Secret with credentials for the cluster that runs KubeVirt: key kubeconfig and, optionally,
    /// key namespace. Without it, VMs run in the management cluster.
    pub infra_cluster_secret_ref: Option<ObjectReference>,
}

/// A host and a port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    /// IP address or DNS name.
    pub host: String,
    /// TCP port.
    pub port: i64,
}

/// Settings for a Service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceTemplate {
    /// Namespace, labels and annotations of the Service. It must share a namespace with the VMs.
    pub metadata: Option<InfraMetadata>,
    /// How the Service is exposed.
    pub spec: Option<ServiceTemplateSpec>,
}

/// How a Service is exposed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceTemplateSpec {
    /// ClusterIP (the default) reaches the API server from inside the infra cluster only.
    /// LoadBalancer needs a load-balancer implementation there.
    #[serde(rename = "type")]
    pub service_type: Option<String>,
}

/// Where an SSH key pair is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SshKeys {
    /// The Secret that holds the keys.
    pub config_ref: Option<ObjectReference>,
    /// Name of a Secret with the keys pub and key.
    pub data_secret_name: Option<String>,
}

/// What the provider last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtClusterStatus {
    /// True while the control-plane endpoint is in place.
    #[serde(default)]
    pub ready: bool,
    /// Tells Cluster API that machines can be made.
    pub initialization: Option<Initialization>,
    /// Ready, LoadBalancerAvailable and Paused. The message of Ready says what is being waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Places that machines can be spread over. This version publishes none.
    pub failure_domains: Option<Vec<FailureDomain>>,
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
}

/// A place that machines can be put in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailureDomain {
    /// The name that Machines use for it.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Whether control-plane machines may go there.
    pub control_plane: Option<bool>,
    /// Free-form details.
    pub attributes: Option<BTreeMap<String, String>>,
}

resource! {
    /// The pattern from which a ClusterClass makes KubevirtClusters.
    #[derive(JsonSchema)]
    KubevirtClusterTemplate(KubevirtClusterTemplateSpec) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtclustertemplates"
}

/// The KubevirtCluster to make. It cannot be changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    { "rule": "self == oldSelf", "message": "spec is immutable; make a new KubevirtClusterTemplate" }
]))]
pub struct KubevirtClusterTemplateSpec {
    /// Metadata and spec of each KubevirtCluster.
    pub template: ClusterTemplateResource,
}

/// Metadata and spec of a KubevirtCluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterTemplateResource {
    /// Labels and annotations of the KubevirtCluster.
    pub metadata: Option<TemplateMetadata>,
    /// Spec of the KubevirtCluster.
    pub spec: KubevirtClusterSpec,
}
