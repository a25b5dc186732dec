//! KubevirtCluster and its template. The doc comments become `kubectl explain`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::addons::Addons;
use crate::condition::Condition;
use crate::isolation::Isolation;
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
    /// Address of the tenant's API server. What is left out is filled in from the control-plane Service.
    pub control_plane_endpoint: Option<Endpoint>,
    /// Settings for the control-plane Service, which is named after the Cluster with the suffix -lb.
    pub control_plane_service_template: Option<ServiceTemplate>,
    /// The key pair of the ssh bootstrap check. By default one is made when a machine first needs it, in
    /// the Secret NAME-ssh-keys.
    pub ssh_keys: Option<SshKeys>,
    /// A Secret with credentials for the cluster that runs KubeVirt: key kubeconfig and, optionally,
    /// key namespace. Without it, VMs run in the management cluster.
    pub infra_cluster_secret_ref: Option<ObjectReference>,
    /// How long VMs with evictionStrategy External may take to leave a host that is being drained.
    pub evacuation: Option<Evacuation>,
    /// Says that the infra cluster's network gives a VM the same addresses after a restart or a migration.
    /// Only then may a control-plane VM be restarted or migrated, since etcd is bound to its address.
    pub network_keeps_addresses: Option<bool>,
    /// Keeps a NetworkPolicy for the VMs, which closes the infra cluster and other tenants in both directions.
    /// An empty object gives the defaults. Without it there is no policy.
    pub isolation: Option<Isolation>,
    /// What the provider runs for the cluster: a CCM, storage, a network plugin and an autoscaler.
    pub addons: Option<Addons>,
    /// Imports a node image once for the infra namespace, and has new VMs clone their disks from that.
    /// An empty object gives the defaults. Without it each VM imports its own.
    pub image_cache: Option<ImageCache>,
    /// Once a Node shows that an image lacks the version of Kubernetes that its Machine asks for, no further
    /// VM is made from that pair. Otherwise this is only reported.
    pub stop_on_version_mismatch: Option<bool>,
    /// What becomes of the disks that the tenant's CSI driver made, when the cluster is deleted.
    pub csi_volumes: Option<CsiVolumes>,
    /// Places that Cluster API can spread machines over. An edit affects only VMs that are not made yet.
    #[schemars(length(max = 100))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub failure_domains: Option<Vec<DomainSpec>>,
}

/// How node images are kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ImageCache {
    /// Room for one image, such as 25Gi. Disks of this size or more then share it. Defaults to each disk's own size.
    #[schemars(regex(pattern = r"^[0-9]{1,12}[MGT]i?$"))]
    pub size: Option<String>,
}

/// A group of hosts, another infra cluster, or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!has(self.kubeStellar) || has(self.infraClusterSecretRef)",
    "message": "kubeStellar needs an infraClusterSecretRef that leads to the workload description space"
}]))]
pub struct DomainSpec {
    /// The name that Machines use for it.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Whether control-plane machines may go there. Defaults to true.
    pub control_plane: Option<bool>,
    /// Labels of the hosts. They are added to the node selector of the VM's template.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// A Secret with credentials for the domain's infra cluster. Defaults to the KubevirtCluster's.
    pub infra_cluster_secret_ref: Option<ObjectReference>,
    /// Says that those credentials lead to a KubeStellar workload description space.
    pub kube_stellar: Option<KubeStellar>,
}

/// How KubeStellar delivers a domain's VMs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KubeStellar {
    /// The value of the label capk.cluster.x-k8s.io/destination on the VMs and their Secrets, by which a
    /// BindingPolicy sends them to one cluster.
    #[schemars(
        length(max = 63),
        regex(pattern = r"^[A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?$")
    )]
    pub destination: String,
}

/// Time limits for leaving a host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Evacuation {
    /// After this long a live migration is given up, and the Node is drained. Time in KubeVirt's queue
    /// does not count. Defaults to 900; with 0, no migration is tried.
    #[schemars(range(max = i32::MAX))]
    pub migration_timeout_seconds: Option<u32>,
    /// This long after its turn has come, the VM is restarted, whether or not its Node is drained. Defaults
    /// to 600. A VM that is to be replaced goes on waiting if the replacement has not begun.
    #[schemars(range(max = i32::MAX))]
    pub drain_timeout_seconds: Option<u32>,
}

/// The DataVolumes and VolumeSnapshots of a tenant's CSI driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CsiVolumes {
    /// Retain, the default, keeps them and names them in an Event. Delete deletes them after the last VM.
    pub deletion_policy: Option<DeletionPolicy>,
    /// The labels that the driver gives them. Defaults to cluster.x-k8s.io/cluster-name with the Cluster's name.
    pub match_labels: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    Retain,
    Delete,
}

impl KubevirtClusterSpec {
    pub fn endpoint_host(&self) -> Option<&str> {
        self.control_plane_endpoint
            .as_ref()?
            .host
            .as_deref()
            .filter(|host| !host.is_empty())
    }

    pub fn endpoint_port(&self) -> Option<i64> {
        self.control_plane_endpoint
            .as_ref()?
            .port
            .filter(|port| *port != 0)
    }

    pub fn service_metadata(&self) -> Option<&InfraMetadata> {
        self.control_plane_service_template.as_ref()?.metadata.as_ref()
    }

    pub fn service_spec(&self) -> Option<&ServiceTemplateSpec> {
        self.control_plane_service_template.as_ref()?.spec.as_ref()
    }

    pub fn service_type(&self) -> &str {
        let stated = self.service_spec().and_then(|spec| spec.service_type.as_deref());
        stated.filter(|kind| !kind.is_empty()).unwrap_or("ClusterIP")
    }

    pub fn failure_domains(&self) -> &[DomainSpec] {
        self.failure_domains.as_deref().unwrap_or_default()
    }

    /// In a KubeStellar domain only a Node tells its VM's address, and no Node registers until the
    /// Service has one to send to.
    pub fn suits_control_plane(&self, domain: &DomainSpec) -> bool {
        domain.kube_stellar.is_none() || !self.wants_service()
    }

    pub fn wants_service(&self) -> bool {
        self.service_type() != "None"
    }
}

/// A host and a port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Endpoint {
    /// IP address or DNS name. Defaults to the Service's address.
    pub host: Option<String>,
    /// TCP port. Defaults to 6443 or, for a NodePort Service and a given host, to the node port. If no
    /// host is given, the Service listens on it.
    pub port: Option<i64>,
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
#[serde(rename_all = "camelCase")]
pub struct ServiceTemplateSpec {
    /// ClusterIP (the default) reaches the API server from inside the infra cluster only.
    /// LoadBalancer needs a load-balancer implementation there. NodePort needs a host in
    /// controlPlaneEndpoint. None makes no Service, for a control plane that brings its own endpoint.
    #[serde(rename = "type")]
    pub service_type: Option<String>,
    /// The load-balancer implementation to use. Kubernetes lets it be set only once.
    pub load_balancer_class: Option<String>,
    /// The CIDRs that may reach the load balancer. Include the management cluster and the VMs.
    pub load_balancer_source_ranges: Option<Vec<String>>,
    /// IPv4, IPv6, or both in order of preference.
    pub ip_families: Option<Vec<String>>,
    /// SingleStack, PreferDualStack or RequireDualStack.
    pub ip_family_policy: Option<String>,
    /// Further ports of the control-plane VMs, such as RKE2's 9345. An entry with the API's own port gives
    /// that one's name and targetPort.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ports: Option<Vec<TemplatePort>>,
}

/// A port of a Service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplatePort {
    /// Defaults to its protocol and number, as in tcp-9345.
    pub name: Option<String>,
    /// The port of the Service.
    pub port: i32,
    /// The port of the VMs. Defaults to port.
    pub target_port: Option<i32>,
    /// TCP (the default), UDP or SCTP.
    pub protocol: Option<String>,
}

/// Where an SSH key pair is kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SshKeys {
    /// Written by the Go provider, and not used.
    pub config_ref: Option<ObjectReference>,
    /// Name of a Secret whose key `key` is an unencrypted ECDSA or Ed25519 private key.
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
    /// Ready, LoadBalancerAvailable, Paused, with spec.isolation Isolated, with spec.addons
    /// AddonsInstalled and, only while false, ServiceUpToDate, DomainsServed and ControlPlaneSpread.
    /// The message of Ready says what is being waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The failure domains of the spec, as Cluster API reads them.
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
