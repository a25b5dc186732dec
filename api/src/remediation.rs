//! KubevirtRemediation and its template. The doc comments become `kubectl explain`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Condition;

resource! {
    /// A MachineHealthCheck's request to mend the Machine of the same name. It deletes this once that is healthy.
    #[derive(JsonSchema)]
    KubevirtRemediation(KubevirtRemediationSpec, KubevirtRemediationStatus) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtremediations"
}

/// How often to restart the VM before the Machine is handed back to be replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtRemediationSpec {
    /// How many restarts to try. Defaults to 1.
    #[schemars(range(max = i32::MAX))]
    pub retry_limit: Option<u32>,
    /// How long each restart has to make the Machine healthy. Defaults to 300.
    #[schemars(range(max = i32::MAX))]
    pub timeout_seconds: Option<u32>,
}

/// What has been tried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtRemediationStatus {
    /// Restarts so far.
    #[schemars(range(max = i32::MAX))]
    pub retry_count: Option<u32>,
    /// When the last one began.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_remediated: Option<Time>,
    /// The UID of the VirtualMachineInstance that the last one ended.
    #[serde(rename = "restartedInstanceUID")]
    pub restarted_instance_uid: Option<String>,
    /// Ready, which is true once the Machine has been handed back, and Paused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

resource! {
    /// Name this in a MachineHealthCheck's remediation.templateRef to have unhealthy VMs restarted first.
    #[derive(JsonSchema)]
    KubevirtRemediationTemplate(KubevirtRemediationTemplateSpec) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtremediationtemplates"
}

/// The KubevirtRemediations to make.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubevirtRemediationTemplateSpec {
    /// Each KubevirtRemediation.
    pub template: RemediationTemplateResource,
}

/// A KubevirtRemediation without a name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RemediationTemplateResource {
    /// Spec of the KubevirtRemediation.
    pub spec: KubevirtRemediationSpec,
}
