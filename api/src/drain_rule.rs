//! The fields of Cluster API's MachineDrainRule that the provider reads.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;

resource! {
    MachineDrainRule(DrainRuleSpec) in "cluster.x-k8s.io", "v1beta2", "machinedrainrules"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DrainRuleSpec {
    pub drain: Drain,
    /// With none, the rule is for every Machine. Likewise for Pods.
    pub machines: Vec<MachineSelector>,
    pub pods: Vec<PodSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Drain {
    pub behavior: Behavior,
    /// Pods of a higher order are evicted once those of every lower one have gone.
    pub order: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Behavior {
    #[default]
    Drain,
    Skip,
    WaitCompleted,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSelector {
    pub selector: LabelSelector,
    pub cluster_selector: LabelSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSelector {
    pub selector: LabelSelector,
    pub namespace_selector: LabelSelector,
}
