//! The fields of the infra cluster's kinds that the driver reads. No I/O.

use std::collections::BTreeMap;

use capkv_api::kubevirt::{Condition, DataVolumeStatus, Named};
use capkv_api::meta::Meta;
use capkv_api::{quantity, resource};
use k8s_openapi::api::core::v1::VolumeResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;

/// On a volume, its claim and its snapshots: the bytes that the tenant was given. The infra cluster's own sizes
/// include overhead.
pub const SIZE: &str = "capk.cluster.x-k8s.io/size";
/// On a volume and its snapshots: the zone that they are kept to.
pub const ZONE: &str = "capk.cluster.x-k8s.io/zone";

pub fn stated_size(object: &impl Meta) -> Option<i64> {
    object.annotation(SIZE)?.parse().ok()
}

pub fn bytes(quantity: &Quantity) -> i64 {
    quantity::parse(&quantity.0).map_or(0, |bytes| bytes.ceil() as i64)
}

/// Of a claim's requests or capacity.
pub fn storage(resources: Option<&BTreeMap<String, Quantity>>) -> i64 {
    resources.and_then(|all| all.get("storage")).map_or(0, bytes)
}

resource! {
    DataVolume(DataVolumeSpec, DataVolumeStatus) in "cdi.kubevirt.io", "v1beta1", "datavolumes"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DataVolumeSpec {
    #[serde(alias = "pvc")]
    pub storage: Storage,
    pub source: DataVolumeSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    pub access_modes: Vec<String>,
    pub resources: VolumeResourceRequirements,
    pub storage_class_name: String,
    pub data_source_ref: Named,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DataVolumeSource {
    pub snapshot: Named,
}

impl DataVolume {
    /// At its creation.
    pub fn size(&self) -> i64 {
        stated_size(self).unwrap_or_else(|| storage(self.spec.storage.resources.requests.as_ref()))
    }

    /// Whether it was made for several Nodes. Its claim may allow that even if not, so that its VM can migrate.
    pub fn is_multi_node(&self) -> bool {
        self.spec
            .storage
            .access_modes
            .iter()
            .any(|mode| mode == "ReadWriteMany")
    }

    pub fn phase(&self) -> &str {
        self.status.as_ref().map_or("", |status| &status.phase)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    /// CDI's own words for why it is not ready.
    pub fn progress(&self) -> String {
        let unmet = ["Bound", "Running"]
            .into_iter()
            .filter_map(|kind| self.condition(kind));
        let messages = unmet
            .filter(|condition| !condition.is_true())
            .map(|condition| condition.message.as_str());
        let words: Vec<_> = [self.phase()]
            .into_iter()
            .chain(messages)
            .filter(|words| !words.is_empty())
            .collect();
        if words.is_empty() {
            "CDI has not answered".into()
        } else {
            words.join(": ")
        }
    }
}

resource! {
    VolumeSnapshot(SnapshotSpec, SnapshotStatus) in "snapshot.storage.k8s.io", "v1", "volumesnapshots"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SnapshotSpec {
    pub source: SnapshotSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSource {
    pub persistent_volume_claim_name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotStatus {
    pub creation_time: Option<Time>,
    pub ready_to_use: bool,
    pub restore_size: Quantity,
    pub error: Option<SnapshotError>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SnapshotError {
    pub message: String,
}

resource! {
    VirtualMachine(VmSpec, VmStatus) in "kubevirt.io", "v1", "virtualmachines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmSpec {
    pub template: Template,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Template {
    pub spec: InstanceSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmStatus {
    /// The generation that KubeVirt last acted on, while there was an instance.
    pub desired_generation: Option<i64>,
    /// Under the gate `HotplugVolumes`, the changes that are not yet in the spec.
    pub volume_requests: Vec<VolumeRequest>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeRequest {
    pub add_volume_options: Named,
    pub remove_volume_options: Named,
}

resource! {
    VirtualMachineInstance(InstanceSpec, InstanceStatus) in "kubevirt.io", "v1", "virtualmachineinstances"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct InstanceSpec {
    pub domain: Domain,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Domain {
    pub devices: Devices,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Devices {
    pub disks: Vec<Disk>,
    pub disable_hotplug: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Disk {
    pub name: String,
    pub disk: DiskTarget,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DiskTarget {
    pub readonly: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Volume {
    pub name: String,
    #[serde(rename = "dataVolume", alias = "persistentVolumeClaim")]
    pub claim: ClaimSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ClaimSource {
    #[serde(alias = "claimName")]
    pub name: String,
    pub hotpluggable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceStatus {
    pub phase: String,
    pub volume_status: Vec<VolumeStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeStatus {
    pub name: String,
    pub phase: String,
    pub message: String,
}

resource! {
    KubeVirt(KubeVirtSpec, KubeVirtStatus) in "kubevirt.io", "v1", "kubevirts"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct KubeVirtSpec {
    pub configuration: KubeVirtConfiguration,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeVirtConfiguration {
    pub developer_configuration: Gates,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Gates {
    pub feature_gates: Vec<String>,
    pub disabled_feature_gates: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeVirtStatus {
    pub observed_kube_virt_version: String,
}

resource! {
    CDIConfig(capkv_api::meta::Present, CdiStatus) in "cdi.kubevirt.io", "v1beta1", "cdiconfigs", ClusterResourceScope
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CdiStatus {
    pub filesystem_overhead: Overhead,
}

/// Each is a fraction, such as `0.06`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Overhead {
    pub global: String,
    pub storage_class: BTreeMap<String, String>,
}
