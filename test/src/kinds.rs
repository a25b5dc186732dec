//! The kinds that the lab handles, and minimal CRDs for those of other projects.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
}

macro_rules! kinds {
    ($($api_version:literal: $($constant:ident = $name:literal),+;)+) => {
        $($(pub const $constant: Kind = Kind { api_version: $api_version, name: $name };)+)+
    };
}

kinds! {
    "v1": CONFIG_MAP = "ConfigMap", ENDPOINTS = "Endpoints", EVENT = "Event", NAMESPACE = "Namespace", NODE = "Node", POD = "Pod",
        QUOTA = "ResourceQuota", SECRET = "Secret", SERVICE = "Service", SERVICE_ACCOUNT = "ServiceAccount";
    "admissionregistration.k8s.io/v1": MUTATING_WEBHOOKS = "MutatingWebhookConfiguration",
        VALIDATING_WEBHOOKS = "ValidatingWebhookConfiguration";
    "apiextensions.k8s.io/v1": CRD = "CustomResourceDefinition";
    "addons.cluster.x-k8s.io/v1beta2": RESOURCE_SET = "ClusterResourceSet";
    "apiregistration.k8s.io/v1": API_SERVICE = "APIService";
    "snapshot.storage.k8s.io/v1": SNAPSHOT = "VolumeSnapshot", SNAPSHOT_CLASS = "VolumeSnapshotClass",
        SNAPSHOT_CONTENT = "VolumeSnapshotContent";
    "apps/v1": DEPLOYMENT = "Deployment";
    "coordination.k8s.io/v1": LEASE = "Lease";
    "discovery.k8s.io/v1": SLICE = "EndpointSlice";
    "networking.k8s.io/v1": NETWORK_POLICY = "NetworkPolicy";
    "rbac.authorization.k8s.io/v1": CLUSTER_ROLE = "ClusterRole", ROLE = "Role", ROLE_BINDING = "RoleBinding";
    "policy/v1": BUDGET = "PodDisruptionBudget";
    "storage.k8s.io/v1": CSI_DRIVER = "CSIDriver", STORAGE_CLASS = "StorageClass", VOLUME_ATTACHMENT = "VolumeAttachment";
    "cdi.kubevirt.io/v1beta1": DATA_VOLUME = "DataVolume";
    "ipam.cluster.x-k8s.io/v1beta2": IP_ADDRESS = "IPAddress", IP_CLAIM = "IPAddressClaim";
    "instancetype.kubevirt.io/v1beta1": INSTANCETYPE = "VirtualMachineInstancetype",
        CLUSTER_INSTANCETYPE = "VirtualMachineClusterInstancetype";
    "control.kubestellar.io/v1alpha1": BINDING = "Binding", BINDING_POLICY = "BindingPolicy";
    "monitoring.coreos.com/v1": POD_MONITOR = "PodMonitor", SERVICE_MONITOR = "ServiceMonitor", PROMETHEUS_RULE = "PrometheusRule";
    "cert-manager.io/v1": CERTIFICATE = "Certificate", ISSUER = "Issuer";
    "cluster.x-k8s.io/v1beta2": CLUSTER = "Cluster", DRAIN_RULE = "MachineDrainRule", HEALTH_CHECK = "MachineHealthCheck", MACHINE = "Machine",
        MACHINE_DEPLOYMENT = "MachineDeployment";
    "clusterctl.cluster.x-k8s.io/v1alpha3": PROVIDER = "Provider";
    "bootstrap.cluster.x-k8s.io/v1beta2": KUBEADM_TEMPLATE = "KubeadmConfigTemplate";
    "controlplane.cluster.x-k8s.io/v1beta2": CONTROL_PLANE = "KubeadmControlPlane";
    "infrastructure.cluster.x-k8s.io/v1alpha1": KV_CLUSTER = "KubevirtCluster", KV_MACHINE = "KubevirtMachine",
        KV_CLUSTER_TEMPLATE = "KubevirtClusterTemplate", KV_MACHINE_TEMPLATE = "KubevirtMachineTemplate",
        KV_REMEDIATION = "KubevirtRemediation", KV_REMEDIATION_TEMPLATE = "KubevirtRemediationTemplate";
    "kubevirt.io/v1": INSTALLATION = "KubeVirt", VM = "VirtualMachine", VMI = "VirtualMachineInstance",
        MIGRATION = "VirtualMachineInstanceMigration";
}

pub const CLUSTER_API: [Kind; 9] = [
    CLUSTER,
    DRAIN_RULE,
    MACHINE,
    MACHINE_DEPLOYMENT,
    HEALTH_CHECK,
    CONTROL_PLANE,
    KUBEADM_TEMPLATE,
    IP_ADDRESS,
    IP_CLAIM,
];
pub const KUBEVIRT: [Kind; 6] = [
    VM,
    VMI,
    MIGRATION,
    DATA_VOLUME,
    INSTANCETYPE,
    CLUSTER_INSTANCETYPE,
];
pub const KUBESTELLAR: [Kind; 2] = [BINDING, BINDING_POLICY];
pub const PROMETHEUS: [Kind; 3] = [POD_MONITOR, SERVICE_MONITOR, PROMETHEUS_RULE];
pub const CERT_MANAGER: [Kind; 2] = [CERTIFICATE, ISSUER];

impl Kind {
    pub fn plural(self) -> String {
        let ending = match self {
            ENDPOINTS => "",
            IP_ADDRESS | SNAPSHOT_CLASS | STORAGE_CLASS => "es",
            BINDING_POLICY | NETWORK_POLICY => return self.name.to_lowercase().replace("policy", "policies"),
            _ => "s",
        };
        self.name.to_lowercase() + ending
    }

    pub fn group_and_version(self) -> (&'static str, &'static str) {
        self.api_version.split_once('/').unwrap_or(("", self.api_version))
    }

    /// Accepts any content, except that a VM's spec is closed, so that strict validation has an effect.
    pub fn minimal_crd(self) -> Value {
        let (group, version) = self.group_and_version();
        let open = json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true });
        let mut schema = open.clone();
        if self == VM {
            let spec = json!({ "type": "object", "properties": {
                "dataVolumeTemplates": { "type": "array", "items": open },
                "instancetype": open, "preference": open, "template": open,
                "runStrategy": { "type": "string" }, "running": { "type": "boolean" },
            } });
            schema["properties"] = json!({ "spec": spec });
        }
        let subresources = if self == VMI {
            json!({})
        } else {
            json!({ "status": {} })
        };
        json!({
            "apiVersion": CRD.api_version,
            "kind": CRD.name,
            "metadata": {
                "name": format!("{}.{group}", self.plural()),
                "annotations": { "api-approved.kubernetes.io": "unapproved" },
            },
            "spec": {
                "group": group,
                "scope": if [CLUSTER_INSTANCETYPE, SNAPSHOT_CLASS, SNAPSHOT_CONTENT].contains(&self) || KUBESTELLAR.contains(&self) { "Cluster" } else { "Namespaced" },
                "names": { "kind": self.name, "plural": self.plural() },
                "versions": [{
                    "name": version, "served": true, "storage": true,
                    "schema": { "openAPIV3Schema": schema }, "subresources": subresources,
                }],
            },
        })
    }
}
