//! KubevirtMachine and its template. The doc comments become `kubectl explain`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::addresses::AddressRule;
use crate::condition::Condition;
use crate::meta::{InfraMetadata, Initialization, Meta, ObjectReference, Opaque, TemplateMetadata};
use crate::names;

resource! {
    /// One tenant node: a KubeVirt VirtualMachine of the same name.
    #[derive(JsonSchema)]
    KubevirtMachine(KubevirtMachineSpec, KubevirtMachineStatus) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtmachines"
}

/// The VM to make, and how to tell that it has started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtMachineSpec {
    /// The VirtualMachine. It is created once; later edits here do not reach it, but for a live resize.
    pub virtual_machine_template: Option<VirtualMachineTemplate>,
    /// Identifies the VM to Cluster API, as kubevirt://NAME. The provider sets it once the VM is up.
    #[serde(rename = "providerID")]
    pub provider_id: Option<String>,
    /// What must be true, beyond a running VM, before the machine counts as provisioned.
    /// Leaving it out means ssh.
    pub virtual_machine_bootstrap_check: Option<BootstrapCheck>,
    /// A Secret with credentials for the cluster that runs this VM. Defaults to the KubevirtCluster's.
    pub infra_cluster_secret_ref: Option<ObjectReference>,
    /// How bootstrap data and network configuration reach the guest.
    pub cloud_init: Option<CloudInit>,
    /// Addresses to claim from Cluster API's IPAM pools and write into the guest's network data.
    pub static_addresses: Option<Vec<StaticAddress>>,
    /// Which of the VM's addresses the Machine and the Node show. The first rule that matches an address
    /// gives its type, and one that matches none is left out. With no rules, all are InternalIP.
    pub address_rules: Option<Vec<AddressRule>>,
}

impl KubevirtMachine {
    /// Whether it was placed with its failure domain's own credentials.
    pub fn has_domain_credentials(&self) -> bool {
        self.annotation(names::annotation::DOMAIN_CREDENTIALS).is_some()
    }

    /// Whether the VM has ever come up. The provider ID is the record of that, as it survives a move.
    pub fn is_provisioned(&self) -> bool {
        self.spec.is_provisioned_as(self.name())
    }
}

impl KubevirtMachineSpec {
    /// Whether the provider ID names the VM of a machine with this name.
    pub fn is_provisioned_as(&self, name: &str) -> bool {
        self.provider_id.as_deref().and_then(names::vm_of_provider_id) == Some(name)
    }

    pub fn check_strategy(&self) -> CheckStrategy {
        self.virtual_machine_bootstrap_check
            .as_ref()
            .map(|check| check.check_strategy)
            .unwrap_or_default()
    }

    pub fn static_addresses(&self) -> &[StaticAddress] {
        self.static_addresses.as_deref().unwrap_or_default()
    }

    pub fn network_data_source(&self) -> Option<&str> {
        Some(&self.cloud_init.as_ref()?.network_data_secret_ref.as_ref()?.name)
    }

    pub fn vm_spec(&self) -> Map<String, Value> {
        let stated = self
            .virtual_machine_template
            .as_ref()
            .and_then(|template| template.spec.as_ref());
        stated.map(Opaque::to_object).unwrap_or_default()
    }

    pub fn has_network_data(&self) -> bool {
        self.network_data_source().is_some() || !self.static_addresses().is_empty()
    }

    pub fn vm_metadata(&self) -> Option<&InfraMetadata> {
        self.virtual_machine_template.as_ref()?.metadata.as_ref()
    }
}

/// A KubeVirt VirtualMachine without a name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VirtualMachineTemplate {
    /// Namespace, labels and annotations of the VirtualMachine.
    pub metadata: Option<InfraMetadata>,
    /// A VirtualMachine spec; see `kubectl explain virtualmachine.spec` in the infra cluster, which
    /// validates it. The provider adds a cloud-init volume and its own labels, and prefixes the names
    /// of dataVolumeTemplates with the machine's.
    pub spec: Option<Opaque>,
}

/// The guest's cloud-init volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CloudInit {
    /// ConfigDrive or NoCloud. Defaults to the kind of the template's own cloud-init volume, if it has
    /// one, and else to ConfigDrive.
    #[serde(rename = "type")]
    pub kind: Option<CloudInitKind>,
    /// A Secret in this namespace with network configuration under the key networkdata: cloud-init's
    /// format for NoCloud, OpenStack's for ConfigDrive. It is copied when the VM is made.
    pub network_data_secret_ref: Option<LocalReference>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CloudInitKind {
    ConfigDrive,
    NoCloud,
}

/// Names an object in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LocalReference {
    /// Name of the object.
    pub name: String,
}

/// One address of one interface. Dual stack takes two.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StaticAddress {
    /// The name of a secondary network in the VM's template.
    pub network: String,
    /// The pool to claim the address from.
    pub pool_ref: PoolReference,
    /// Whether the pool's gateway is the default route. Defaults to true if the VM has no pod network,
    /// for the first address of each IP family.
    pub default_route: Option<bool>,
    /// Addresses of DNS servers.
    pub nameservers: Option<Vec<String>>,
}

/// Names an IPAM pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PoolReference {
    /// API group of the pool.
    pub api_group: String,
    /// Kind of the pool.
    pub kind: String,
    /// Name of the pool.
    pub name: String,
}

/// How bootstrap is checked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BootstrapCheck {
    /// With none, a ready VM with an address is enough. With ssh, the provider adds the account capk to
    /// a cloud-config, and logs in to see that bootstrap succeeded; that takes a route to the VM.
    #[serde(default)]
    pub check_strategy: CheckStrategy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckStrategy {
    None,
    #[default]
    #[serde(alias = "")]
    Ssh,
}

/// What the provider last saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtMachineStatus {
    /// True while the machine is provisioned and its VM is ready.
    #[serde(default)]
    pub ready: bool,
    /// Tells Cluster API that the machine has come up.
    pub initialization: Option<Initialization>,
    /// The VM's names and IP addresses. The last known ones stay while the VM reports none.
    pub addresses: Option<Vec<MachineAddress>>,
    /// Ready, VMProvisioned, BootstrapExecSucceeded, VMLiveMigratable, NodeProviderIDSet, Paused and,
    /// only while false, HostEvacuated, MemberSafe, UserDataUpToDate and VersionMatches. Resized is there
    /// while Cluster API updates the machine in place.
    /// The message of Ready says what is being waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The failure domain that the VM was made in.
    pub failure_domain: Option<String>,
    /// How far the VM can grow while it runs. It is absent while the VM does not run.
    pub resize_limits: Option<ResizeLimits>,
    /// True while the tenant's Node carries this machine's provider ID.
    #[serde(rename = "nodeupdated")]
    pub node_updated: Option<bool>,
    /// Accepted and not used.
    pub load_balancer_configured: Option<bool>,
    /// Set only by the Go provider, and cleared once the machine is ready. See conditions.
    pub failure_reason: Option<String>,
    /// Set only by the Go provider, and cleared once the machine is ready. See conditions.
    pub failure_message: Option<String>,
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
}

/// The ceilings that KubeVirt fixed when the VM started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResizeLimits {
    /// The most CPU sockets. It is absent if none can be added.
    pub sockets: Option<i64>,
    /// The most memory, in bytes. It is absent if none can be added.
    pub memory: Option<i64>,
    /// Why the VM cannot grow at all: NotMigratable, AddressWouldChange or RestartRequired.
    pub obstacle: Option<ResizeObstacle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ResizeObstacle {
    NotMigratable,
    AddressWouldChange,
    RestartRequired,
}

/// One way to address a machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineAddress {
    /// Hostname, InternalIP, ExternalIP, InternalDNS or ExternalDNS.
    #[serde(rename = "type")]
    pub kind: String,
    /// The name or IP address.
    pub address: String,
}

resource! {
    /// The pattern from which Cluster API makes KubevirtMachines.
    #[derive(JsonSchema)]
    KubevirtMachineTemplate(KubevirtMachineTemplateSpec, KubevirtMachineTemplateStatus) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtmachinetemplates"
}

/// The KubevirtMachines to make. To change it, make a new template and refer to that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KubevirtMachineTemplateSpec {
    /// Metadata and spec of each KubevirtMachine.
    pub template: MachineTemplateResource,
}

/// Metadata and spec of a KubevirtMachine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineTemplateResource {
    /// Labels and annotations of the KubevirtMachine.
    pub metadata: Option<TemplateMetadata>,
    /// Spec of the KubevirtMachine.
    pub spec: KubevirtMachineSpec,
}

/// What a machine made from the template would offer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtMachineTemplateStatus {
    /// The CPUs, memory and GPUs of one machine, so that an autoscaler can scale from zero.
    #[schemars(extend("additionalProperties" = { "x-kubernetes-int-or-string": true }))]
    pub capacity: Option<BTreeMap<String, IntOrString>>,
    /// What its Node would report.
    pub node_info: Option<NodeInfo>,
    /// VMAccepted, which tells of a dry run in the infra cluster, and CapacityKnown. While that is not
    /// true, the last known capacity stays.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
}

/// The platform of a Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    /// The VM's architecture, else the one in its node selector, else the provider's own.
    pub architecture: Option<String>,
    /// windows if the name of the VM's preference begins so, and else linux.
    pub operating_system: Option<String>,
}
