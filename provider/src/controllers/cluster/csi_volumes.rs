//! The disks that a tenant's CSI driver made in the infra cluster. They hold users' data.

use capkv_api::cluster::{DeletionPolicy, KubevirtCluster};
use capkv_api::kubevirt::{DataVolume, InstanceVolumes, VirtualMachine, Volume};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{annotation, is_label_key, is_label_value, label};
use capkv_runtime::client::{Client, Error, Key, Result};
use capkv_runtime::controller::pass::Pass;
use jiff::Timestamp;
use kube::api::DeleteParams;

use crate::context::Context;
use crate::status::verdict::Verdict;

/// Applies the policy for a cluster, given by its name and infra namespace. Returns what is being
/// waited for, if anything; its end wakes the pass.
pub async fn settle(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    infra: &Client,
    cluster: &Key,
) -> Result<Option<Verdict>> {
    let policy = object.spec.csi_volumes.as_ref().and_then(|it| it.deletion_policy);
    let names = |volumes: &[DataVolume]| volumes.iter().map(Meta::name).collect::<Vec<_>>().join(", ");
    let listed = list(object, infra, cluster).await;
    if policy != Some(DeletionPolicy::Delete) {
        // Keeping them needs no rights, so a failure to name them holds nothing up.
        if let Some(kept) = listed.ok().filter(|volumes| !volumes.is_empty()) {
            let message =
                format!("Kept these DataVolumes in namespace {}: {}", cluster.namespace, names(&kept));
            context.events.normal(object, "VolumesKept", &message);
        }
        return Ok(None);
    }

    if !super::machines_of(context, pass, object, &cluster.name).is_empty() {
        return Ok(Some(Verdict::waiting(
            "Deleting",
            "Waiting for the machines to go, before their volumes do",
        )));
    }
    let volumes = listed?;
    if volumes.is_empty() {
        return Ok(None);
    }
    let (vms, instances) = tokio::try_join!(
        infra.list::<VirtualMachine>(&cluster.namespace, ""),
        infra.list::<InstanceVolumes>(&cluster.namespace, "")
    )?;
    let has_namesake = vms.iter().any(|vm| vm.label(label::CLUSTER_NAME) == Some(&cluster.name));
    let specs = vms.iter().map(|vm| &vm.spec.template.spec).chain(instances.iter().map(|it| &it.spec));
    let in_use: Vec<&str> = specs.flat_map(|spec| &spec.volumes).filter_map(Volume::claim).collect();
    let created = object.annotation(annotation::CREATED).and_then(|it| it.parse::<Timestamp>().ok());
    let is_younger = |volume: &DataVolume| {
        volume.metadata.creation_timestamp.as_ref().zip(created).is_some_and(|(it, created)| it.0 >= created)
    };
    let (ours, doubtful): (Vec<_>, Vec<_>) = volumes
        .into_iter()
        .partition(|volume| !has_namesake && is_younger(volume) && !in_use.contains(&volume.name()));
    for volume in &ours {
        infra.delete(volume, DeleteParams::background()).await?;
    }
    if !ours.is_empty() {
        context.events.normal(
            object,
            "VolumesDeleted",
            &format!("Deleted these DataVolumes: {}", names(&ours)),
        );
    }
    if !doubtful.is_empty() {
        let message =
            format!("These are older than this cluster, or may be other VMs': {}", names(&doubtful));
        context.events.warning(object, "VolumesKept", &message);
    }
    Ok(None)
}

async fn list(object: &KubevirtCluster, infra: &Client, cluster: &Key) -> Result<Vec<DataVolume>> {
    let stated =
        object.spec.csi_volumes.as_ref().and_then(|it| it.match_labels.clone()).filter(|it| !it.is_empty());
    let labels = stated.unwrap_or_else(|| string_map([(label::CLUSTER_NAME, cluster.name.as_str())]));
    if !labels.iter().all(|(key, value)| is_label_key(key) && is_label_value(value)) {
        return Err(Error::other("spec.csiVolumes.matchLabels holds an invalid label"));
    }
    let selector: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut volumes = infra.list_if_served::<DataVolume>(&cluster.namespace, &selector.join(",")).await?;
    // A VM's own disks have an owner.
    volumes.retain(|volume| {
        volume.metadata.owner_references.as_ref().is_none_or(Vec::is_empty)
            && volume.label(label::CLUSTER_NAMESPACE).is_none_or(|namespace| namespace == object.ns())
    });
    Ok(volumes)
}
