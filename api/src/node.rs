//! The fields of a Node that the controllers read. The whole type takes four times the memory.

use k8s_openapi::api::core::v1::{NodeAddress, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

use crate::quantity::Amount;

resource! {
    Node(NodeSpec, NodeStatus) in "", "v1", "nodes", ClusterResourceScope
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    pub unschedulable: bool,
    pub taints: Option<Vec<Taint>>,
}

/// The fields of a Node's spec that a patch sets.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct NodeSpecPatch {
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unschedulable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taints: Option<Vec<Taint>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub conditions: Vec<NodeCondition>,
    pub node_info: SystemInfo,
    pub capacity: Capacity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Capacity {
    pub cpu: Amount,
    pub memory: Amount,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    pub last_heartbeat_time: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SystemInfo {
    #[serde(rename = "systemUUID")]
    pub system_uuid: String,
    #[serde(rename = "kubeletVersion")]
    pub kubelet_version: String,
}

impl NodeCondition {
    fn says_ready(&self) -> bool {
        self.kind == "Ready" && self.status == "True"
    }
}

impl Node {
    pub fn provider_id(&self) -> Option<&str> {
        Some(self.spec.provider_id.as_str()).filter(|id| !id.is_empty())
    }

    /// The Ready condition, if it is true.
    pub fn readiness(&self) -> Option<&NodeCondition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.says_ready())
    }

    pub fn is_ready(&self) -> bool {
        self.readiness().is_some()
    }

    /// Whether it says Ready, but has not reported since this time. A Node stays Ready for most of a minute
    /// after its VM is restarted.
    pub fn is_ready_only_from_before(&self, start: Option<&Time>) -> bool {
        let heartbeat = self
            .readiness()
            .and_then(|ready| ready.last_heartbeat_time.as_ref());
        heartbeat
            .zip(start)
            .is_some_and(|(heartbeat, start)| heartbeat.0 < start.0)
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().flatten().any(|taint| taint.key == key)
    }

    pub fn addresses(&self) -> &[NodeAddress] {
        self.status.as_ref().map_or(&[], |status| &status.addresses)
    }

    pub fn internal_ips(&self) -> impl Iterator<Item = &str> {
        self.addresses()
            .iter()
            .filter(|entry| entry.type_ == "InternalIP")
            .map(|entry| entry.address.as_str())
    }

    /// For a cache, which should neither hold the other conditions nor wake anyone for them.
    pub fn keep_readiness(&mut self) {
        self.status
            .iter_mut()
            .for_each(|status| status.conditions.retain(NodeCondition::says_ready));
    }
}
