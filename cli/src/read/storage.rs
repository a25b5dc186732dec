//! A tenant's volumes and classes, in its infra clusters and in itself.

use std::collections::BTreeMap;

use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::{Meta, Present};
use capkv_api::names::label;
use capkv_api::resource;
use k8s_openapi::api::storage::v1::StorageClass;
use serde::Deserialize;

use super::kinds::KubevirtCluster;
use super::reader::{Reader, Seen, known};

const DRIVER: &str = "csi.kubevirt.io";

resource! {
    /// A VirtualMachineInstance, read for the state of its volumes.
    InstanceStatus(Present, Volumes) in "kubevirt.io", "v1", "virtualmachineinstances"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volumes {
    volume_status: Vec<VolumeStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    pub name: String,
    pub phase: String,
    pub message: String,
    hotplug_volume: Option<Present>,
    persistent_volume_claim_info: Option<ClaimInfo>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimInfo {
    access_modes: Vec<String>,
}

resource! {
    PersistentVolume(VolumeSpec) in "", "v1", "persistentvolumes", ClusterResourceScope
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub capacity: BTreeMap<String, String>,
    pub claim_ref: Claim,
    csi: Source,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    driver: String,
    volume_handle: String,
}

impl PersistentVolume {
    /// In a failure domain, the handle begins with that domain's name and a slash.
    pub fn data_volume(&self) -> &str {
        self.spec.csi.volume_handle.rsplit('/').next().unwrap_or_default()
    }
}

impl VolumeStatus {
    pub fn prevents_migration(&self) -> bool {
        let claim = self.persistent_volume_claim_info.as_ref();
        claim.is_some_and(|claim| !claim.access_modes.iter().any(|mode| mode == "ReadWriteMany"))
    }
}

/// Of one infra namespace.
pub struct InfraStorage {
    pub volumes: Seen<Vec<DataVolume>>,
    /// Empty if they cannot be listed, or if the namespace has no DataVolumes.
    pub instances: Vec<InstanceStatus>,
}

/// Those of the KubeVirt driver.
pub struct TenantStorage {
    pub classes: Seen<Vec<StorageClass>>,
    pub volumes: Seen<Vec<PersistentVolume>>,
}

impl InfraStorage {
    pub async fn read(reader: &Reader, namespace: &str) -> Self {
        let volumes = reader.list_if_served(namespace).await;
        let mut instances = Vec::new();
        if !volumes.as_ref().is_ok_and(Vec::is_empty) {
            instances = reader.list(namespace, "").await.unwrap_or_default();
        }
        Self { volumes, instances }
    }

    /// Those that `spec.csiVolumes` selects. A VM's own disks have an owner.
    pub fn volumes_of(&self, object: &KubevirtCluster, cluster: &str) -> Vec<&DataVolume> {
        let stated = object
            .spec
            .csi_volumes
            .as_ref()
            .and_then(|volumes| volumes.match_labels.clone());
        let labels = stated.filter(|labels| !labels.is_empty());
        let labels = labels.unwrap_or_else(|| [(label::CLUSTER_NAME.into(), cluster.into())].into());
        let is_selected = |volume: &&DataVolume| {
            volume
                .metadata
                .owner_references
                .as_ref()
                .is_none_or(Vec::is_empty)
                && labels.iter().all(|(key, value)| volume.label(key) == Some(value))
        };
        known(&self.volumes).iter().filter(is_selected).collect()
    }

    /// Each hot-plugged volume, with the name of its VM.
    pub fn plugged(&self) -> impl Iterator<Item = (&str, &VolumeStatus)> {
        self.instances.iter().flat_map(|instance| {
            let all = instance.status.iter().flat_map(|status| &status.volume_status);
            all.filter(|volume| volume.hotplug_volume.is_some())
                .map(|volume| (instance.name(), volume))
        })
    }
}

impl TenantStorage {
    pub async fn read(reader: &Reader) -> Self {
        let (mut classes, mut volumes) = tokio::join!(
            reader.list::<StorageClass>("", ""),
            reader.list::<PersistentVolume>("", "")
        );
        classes
            .iter_mut()
            .for_each(|all| all.retain(|class| class.provisioner == DRIVER));
        volumes
            .iter_mut()
            .for_each(|all| all.retain(|volume| volume.spec.csi.driver == DRIVER));
        Self { classes, volumes }
    }
}
