//! The check that a tenant's classes lead to infra classes, and that its volumes are known as its own. No I/O.

use capkv_api::meta::Meta;
use k8s_openapi::api::storage::v1::StorageClass;

use super::facts::Facts;
use super::findings::{Findings, named};
use crate::read::kinds::{Cluster, KubevirtCluster};
use crate::read::reader::{Obstacle, known};
use crate::read::storage::PersistentVolume;

/// CDI takes a class with either for the default.
const DEFAULT_MARKS: [&str; 2] = [
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.kubevirt.io/is-default-virt-class",
];

pub fn check(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    if !facts.sees_cluster_api(findings) {
        return;
    }
    for cluster in &survey.inventory.clusters {
        let Some(object) = survey.inventory.infrastructure(cluster) else {
            continue;
        };
        let storage = match survey.tenant(cluster) {
            Ok(tenant) => &tenant.storage,
            // It has not started yet, and so has no classes.
            Err(Obstacle::Missing(_)) => continue,
            Err(obstacle) => {
                findings.not_checked(named(cluster), obstacle.cause(), obstacle.remedy());
                continue;
            }
        };
        for class in findings
            .need(&storage.classes, "StorageClasses", named(cluster))
            .into_iter()
            .flatten()
        {
            check_class(facts, cluster, object, class, findings);
        }
        if let Some(volumes) = findings.need(&storage.volumes, "PersistentVolumes", named(cluster)) {
            check_labels(facts, cluster, object, volumes, findings);
        }
    }
}

fn check_class(
    facts: &Facts,
    cluster: &Cluster,
    object: &KubevirtCluster,
    class: &StorageClass,
    findings: &mut Findings,
) {
    let home = facts.survey.home(object);
    let Some((_, _, infra)) = facts.site(&home, findings) else {
        return;
    };
    let subject = format!("{} of {}", named(class), named(cluster));
    if infra.has_cdi == Ok(false) {
        return findings.fail(
            subject,
            "The infra cluster has no CDI, so it can make no volume",
            "Install CDI",
        );
    }
    let Some(offered) = findings.need(&infra.storage_classes, "StorageClasses", home.cluster()) else {
        return;
    };
    let wanted = class
        .parameters
        .as_ref()
        .and_then(|all| all.get("infraStorageClassName"))
        .filter(|name| !name.is_empty());
    let is_it = |other: &&StorageClass| match wanted {
        Some(name) => other.name() == name,
        None => DEFAULT_MARKS
            .iter()
            .any(|mark| other.annotation(mark) == Some("true")),
    };
    let remedy = "Name another infraStorageClassName in the driver's configuration";
    match offered.iter().find(is_it) {
        None => {
            let lacking = wanted.map_or("default StorageClass".into(), |name| {
                format!("StorageClass {name}")
            });
            findings.fail(subject, format!("The infra cluster has no {lacking}"), remedy);
        }
        Some(found)
            if class.allow_volume_expansion == Some(true) && found.allow_volume_expansion != Some(true) =>
        {
            findings.warn(
                subject,
                format!(
                    "Its volumes cannot grow, since the infra class {} does not allow that",
                    found.name()
                ),
                remedy,
            );
        }
        Some(_) => {}
    }
}

fn check_labels(
    facts: &Facts,
    cluster: &Cluster,
    object: &KubevirtCluster,
    volumes: &[PersistentVolume],
    findings: &mut Findings,
) {
    let home = facts.survey.home(object);
    let Some((_, site, _)) = (!volumes.is_empty())
        .then(|| facts.site(&home, findings))
        .flatten()
    else {
        return;
    };
    findings.need(&site.storage.volumes, "DataVolumes", &home);
    let selected = site.storage.volumes_of(object, cluster.name());
    let is_missed = |name: &&str| {
        known(&site.storage.volumes)
            .iter()
            .any(|volume| volume.name() == *name)
            && !selected.iter().any(|volume| volume.name() == *name)
    };
    if let Some(missed) = volumes.iter().map(PersistentVolume::data_volume).find(is_missed) {
        findings.warn(
            named(object),
            format!("spec.csiVolumes does not select its volume {missed}, which would outlive it unnoticed"),
            "Set spec.csiVolumes.matchLabels to the driver's --infra-cluster-labels",
        );
    }
}
