//! The lines for a tenant's volumes. No I/O.

use capkv_api::cluster::DeletionPolicy;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::Key;
use k8s_openapi::jiff::Timestamp;

use super::line::Line;
use crate::read::inventory::cluster_location;
use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::reader::known;
use crate::read::storage::{InfraStorage, PersistentVolume};
use crate::read::survey::{InfraSnapshot, Survey};

pub fn lines(survey: &Survey, cluster: &Cluster, object: &KubevirtCluster) -> Vec<Line> {
    let in_tenant = survey
        .tenant(cluster)
        .map_or(&[][..], |tenant| known(&tenant.storage.volumes));
    let mut lines = Vec::new();
    let home = survey.place(&cluster_location(object));
    for (place, site) in &survey.sites {
        let Ok(InfraSnapshot { storage, .. }) = site else {
            continue;
        };
        for volume in storage.volumes_of(object, cluster.name()) {
            let fate = if *place == home && goes_with(object, volume) {
                "deleted with the cluster"
            } else {
                "outlives the cluster"
            };
            lines.push(line(volume, storage, in_tenant).showing([fate]));
        }
    }
    lines
}

/// Of a volume in the cluster's own infra namespace. One that is older than the cluster may be another's.
fn goes_with(object: &KubevirtCluster, volume: &DataVolume) -> bool {
    let policy = object
        .spec
        .csi_volumes
        .as_ref()
        .and_then(|volumes| volumes.deletion_policy);
    let cluster_created = object
        .annotation(annotation::CREATED)
        .and_then(|text| text.parse::<Timestamp>().ok());
    let volume_created = volume.metadata.creation_timestamp.as_ref().map(|time| time.0);
    policy == Some(DeletionPolicy::Delete) && cluster_created.is_some() && volume_created >= cluster_created
}

fn line(volume: &DataVolume, storage: &InfraStorage, in_tenant: &[PersistentVolume]) -> Line {
    let mut line = Line::new("Volume", Key::of(volume));
    if let Some(spec) = in_tenant
        .iter()
        .find(|other| other.data_volume() == volume.name())
        .map(|found| &found.spec)
    {
        let claim = Key::new(&spec.claim_ref.namespace, &spec.claim_ref.name);
        line = line
            .showing(spec.capacity.get("storage"))
            .showing((!claim.name.is_empty()).then(|| format!("for {claim}")));
    }
    let status = volume.status.clone().unwrap_or_default();
    if status.phase != "Succeeded" {
        let unbound = status
            .conditions
            .iter()
            .find(|condition| condition.kind == "Bound" && !condition.is_true());
        line = line.not_ready(&status.phase, unbound.map_or("", |condition| &condition.message));
    }
    for (vm, plugged) in storage
        .plugged()
        .filter(|(_, plugged)| plugged.name == volume.name())
    {
        line = line.showing([format!("on VM {vm}")]);
        if plugged.phase != "Ready" {
            line = line.not_ready(&plugged.phase, &plugged.message);
        }
    }
    line
}
