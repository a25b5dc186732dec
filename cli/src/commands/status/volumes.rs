//! The lines for a tenant's volumes. No I/O.

use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Meta;
use capkv_runtime::client::Key;

use super::line::Line;
use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::reader::known;
use crate::read::storage::{InfraStorage, PersistentVolume};
use crate::read::survey::Survey;

pub fn lines(survey: &Survey, cluster: &Cluster, object: &KubevirtCluster) -> Vec<Line> {
    let in_tenant = survey
        .tenant(cluster)
        .map_or(&[][..], |tenant| known(&tenant.storage.volumes));
    let mut lines = Vec::new();
    for storage in survey.sites.values().flatten().map(|site| &site.storage) {
        let ours = storage.volumes_of(object, cluster.name()).into_iter();
        lines.extend(ours.map(|volume| line(volume, storage, in_tenant)));
    }
    lines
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
