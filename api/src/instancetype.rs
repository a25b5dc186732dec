//! The fields of KubeVirt's instancetypes that tell a VM's size.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

resource! {
    VirtualMachineInstancetype(InstancetypeSpec) in "instancetype.kubevirt.io", "v1beta1", "virtualmachineinstancetypes"
}

resource! {
    VirtualMachineClusterInstancetype(InstancetypeSpec) in "instancetype.kubevirt.io", "v1beta1", "virtualmachineclusterinstancetypes", ClusterResourceScope
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstancetypeSpec {
    pub cpu: Guest,
    pub memory: Guest,
    pub gpus: Vec<Device>,
    pub node_selector: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Guest {
    /// A quantity, which may be a number or a string.
    pub guest: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Device {
    pub device_name: String,
}
