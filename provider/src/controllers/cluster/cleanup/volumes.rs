//! The disks and snapshots that a tenant's CSI driver made in the infra cluster. They hold users' data. No I/O.

use capkv_api::cluster::{DeletionPolicy, KubevirtCluster};
use capkv_api::kubevirt::{InstanceVolumes, VirtualMachine, Volume};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{annotation, is_label_key, is_label_value, label};
use capkv_runtime::client::{self, Error};
use jiff::Timestamp;

/// Every VM and instance in the infra namespace.
#[derive(Debug, Default)]
pub struct Users {
    pub vms: Vec<VirtualMachine>,
    pub instances: Vec<InstanceVolumes>,
}

/// Whether the cluster's policy is to delete them.
pub fn are_deleted(object: &KubevirtCluster) -> bool {
    object
        .spec
        .csi_volumes
        .as_ref()
        .and_then(|volumes| volumes.deletion_policy)
        == Some(DeletionPolicy::Delete)
}

pub fn selector(object: &KubevirtCluster, cluster: &str) -> Result<String, Error> {
    let stated = object
        .spec
        .csi_volumes
        .as_ref()
        .and_then(|volumes| volumes.match_labels.clone());
    let labels = stated
        .filter(|labels| !labels.is_empty())
        .unwrap_or_else(|| string_map([(label::CLUSTER_NAME, cluster)]));
    if !labels
        .iter()
        .all(|(key, value)| is_label_key(key) && is_label_value(value))
    {
        return Err(Error::other("spec.csiVolumes.matchLabels holds an invalid label"));
    }
    Ok(client::selector(
        labels
            .iter()
            .map(|(key, value)| (key.as_str(), Some(value.as_str()))),
    ))
}

/// Those of the selected volumes that may be this tenant's. A VM's own disks have an owner.
pub fn candidates<'a, K: Meta>(object: &KubevirtCluster, selected: &'a [K]) -> Vec<&'a K> {
    let may_be_ours = |volume: &&K| {
        volume.meta().owner_references.as_ref().is_none_or(Vec::is_empty)
            && volume
                .label(label::CLUSTER_NAMESPACE)
                .is_none_or(|namespace| namespace == object.ns())
    };
    selected.iter().filter(may_be_ours).collect()
}

/// Whether a candidate is surely this tenant's: no namesake has VMs here, it is not older than the cluster, and
/// no VM uses it.
pub fn is_ours(volume: &impl Meta, object: &KubevirtCluster, cluster: &str, users: &Users) -> bool {
    let has_namesake = users
        .vms
        .iter()
        .any(|vm| vm.label(label::CLUSTER_NAME) == Some(cluster));
    let cluster_created = object
        .annotation(annotation::CREATED)
        .and_then(|text| text.parse::<Timestamp>().ok());
    let volume_created = volume.meta().creation_timestamp.as_ref().map(|time| time.0);
    let is_younger = volume_created
        .zip(cluster_created)
        .is_some_and(|(volume, cluster)| volume >= cluster);
    let specs = users.vms.iter().map(|vm| &vm.spec.template.spec);
    let specs = specs.chain(users.instances.iter().map(|instance| &instance.spec));
    let is_in_use = specs
        .flat_map(|spec| &spec.volumes)
        .filter_map(Volume::claim)
        .any(|claim| claim == volume.name());
    !has_namesake && is_younger && !is_in_use
}

pub fn names(volumes: &[&impl Meta]) -> String {
    volumes
        .iter()
        .map(|volume| volume.name())
        .collect::<Vec<_>>()
        .join(", ")
}
