//! In place of a storage system and its CSI driver: gives each claim a folder on the host that its first Pod is put on.
//! A snapshot or a clone is a copy of that folder. No size is enforced, so to grow a claim is to say that it has grown.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Task, control, itself};
use crate::api::{Api, is_deleting, name, text, uid};
use crate::kinds::{CSI_DRIVER, Kind, SNAPSHOT, SNAPSHOT_CLASS, SNAPSHOT_CONTENT, STORAGE_CLASS};
use crate::plane::Plane;
use crate::process::{command, run};

pub const VOLUME_CLAIM: Kind = Kind {
    api_version: "v1",
    name: "PersistentVolumeClaim",
};
pub const VOLUME: Kind = Kind {
    api_version: "v1",
    name: "PersistentVolume",
};
/// The default StorageClass.
pub const CLASS: &str = "lab";
const DRIVER: &str = "folders.lab.test";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// Gives the folder that is a host's root.
type DiskOf = fn(&str) -> Result<PathBuf>;

pub async fn start(plane: &Plane, disk_of: DiskOf) -> Result<[Task; 2]> {
    let api = &plane.api;
    plane
        .install(&[SNAPSHOT, SNAPSHOT_CLASS, SNAPSHOT_CONTENT])
        .await?;
    // By this CDI knows that it may fill a claim as it does on real storage, with its populators.
    api.create(CSI_DRIVER, DRIVER, json!({ "spec": {} })).await?;
    let class = json!({
        "metadata": { "annotations": { "storageclass.kubernetes.io/is-default-class": "true" } },
        "provisioner": DRIVER,
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    api.create(STORAGE_CLASS, CLASS, class).await?;
    let class = json!({ "driver": DRIVER, "deletionPolicy": "Delete" });
    api.create(SNAPSHOT_CLASS, CLASS, class).await?;
    let volumes = control(
        "volumes",
        api,
        &[(VOLUME_CLAIM, itself), (VOLUME, itself)],
        move |api, name| async move {
            if api.namespace.is_empty() {
                return reclaim(&api, &name, disk_of).await;
            }
            match api.find(VOLUME_CLAIM, &name).await? {
                Some(claim) if is_deleting(&claim) => Ok(()),
                Some(claim) if claim["status"]["phase"] == "Bound" => grow(&api, &claim).await,
                Some(claim) => provision(&api, &claim, disk_of).await,
                None => Ok(()),
            }
        },
    );
    let snapshots = control(
        "snapshots",
        api,
        &[(SNAPSHOT, itself)],
        move |api, name| async move {
            match api.find(SNAPSHOT, &name).await? {
                Some(snapshot) if snapshot["status"].is_null() => take(&api, &snapshot, disk_of).await,
                _ => Ok(()),
            }
        },
    );
    Ok([volumes, snapshots])
}

async fn provision(api: &Api, claim: &Value, disk_of: DiskOf) -> Result<()> {
    let (metadata, spec) = (&claim["metadata"], &claim["spec"]);
    let host = text(&metadata["annotations"]["volume.kubernetes.io/selected-node"]);
    let (volumes, volume) = (api.within(""), format!("pvc-{}", uid(claim)));
    if host.is_empty() || !spec["volumeName"].is_null() || volumes.find(VOLUME, &volume).await?.is_some() {
        return Ok(());
    }
    let (folder, source) = (
        disk_of(host)?.join("volumes").join(&volume),
        &spec["dataSourceRef"],
    );
    match text(&source["kind"]) {
        "" => std::fs::create_dir_all(folder)?,
        "PersistentVolumeClaim" => {
            let original = api.get(VOLUME_CLAIM, text(&source["name"])).await?;
            copy(&folder_of(api, &original, disk_of).await?, &folder).await?
        }
        "VolumeSnapshot" => {
            let snapshot = api.get(SNAPSHOT, text(&source["name"])).await?;
            let content = volumes.get(SNAPSHOT_CONTENT, &content_name(&snapshot)).await?;
            copy(text(&content["status"]["snapshotHandle"]).as_ref(), &folder).await?
        }
        // A populator fills a claim of its own, and hands that one's volume over.
        _ => return Ok(()),
    }
    let on_host = json!({ "matchExpressions": [{ "key": HOSTNAME, "operator": "In", "values": [host] }] });
    let spec = json!({
        "storageClassName": spec["storageClassName"],
        "accessModes": spec["accessModes"],
        "capacity": spec["resources"]["requests"],
        "claimRef": { "namespace": api.namespace, "name": name(claim), "uid": uid(claim) },
        "local": { "path": format!("/volumes/{volume}") },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [on_host] } },
    });
    let object = json!({ "metadata": { "labels": { HOSTNAME: host } }, "spec": spec });
    volumes.create(VOLUME, &volume, object).await.map(drop)
}

async fn grow(api: &Api, claim: &Value) -> Result<()> {
    let wanted = &claim["spec"]["resources"]["requests"];
    if *wanted != claim["status"]["capacity"] {
        let volume = text(&claim["spec"]["volumeName"]);
        let capacity = json!({ "capacity": wanted });
        api.within("")
            .patch(VOLUME, volume, json!({ "spec": capacity }))
            .await?;
        api.patch_status(VOLUME_CLAIM, name(claim), capacity).await?;
    }
    Ok(())
}

/// The copy and its VolumeSnapshotContent stay until the lab ends.
async fn take(api: &Api, snapshot: &Value, disk_of: DiskOf) -> Result<()> {
    let source = text(&snapshot["spec"]["source"]["persistentVolumeClaimName"]);
    let (claim, content) = (api.get(VOLUME_CLAIM, source).await?, content_name(snapshot));
    let original = folder_of(api, &claim, disk_of).await?;
    let folder = original.with_file_name(&content);
    copy(&original, &folder).await?;
    let (contents, spec) = (
        api.within(""),
        json!({ "driver": DRIVER, "sourceVolumeMode": "Filesystem" }),
    );
    contents
        .ensure(SNAPSHOT_CONTENT, &content, json!({ "spec": spec }))
        .await?;
    contents
        .patch_status(SNAPSHOT_CONTENT, &content, json!({ "snapshotHandle": folder }))
        .await?;
    // The snapshot controller fills the default class in, and CDI restores no snapshot without.
    let class = json!({ "spec": { "volumeSnapshotClassName": CLASS } });
    api.patch(SNAPSHOT, name(snapshot), class).await?;
    let status = json!({
        "readyToUse": true, "boundVolumeSnapshotContentName": content,
        "restoreSize": claim["status"]["capacity"]["storage"], "creationTime": format!("{:.0}", jiff::Timestamp::now()),
    });
    api.patch_status(SNAPSHOT, name(snapshot), status).await.map(drop)
}

async fn reclaim(api: &Api, name: &str, disk_of: DiskOf) -> Result<()> {
    let Some(volume) = api.find(VOLUME, name).await? else {
        return Ok(());
    };
    if volume["status"]["phase"] == "Released" && !is_deleting(&volume) {
        api.delete(VOLUME, name).await?;
        std::fs::remove_dir_all(folder(&volume, disk_of)?)?;
    }
    Ok(())
}

fn content_name(snapshot: &Value) -> String {
    format!("snapcontent-{}", uid(snapshot))
}

fn folder(volume: &Value, disk_of: DiskOf) -> Result<PathBuf> {
    let host = text(&volume["metadata"]["labels"][HOSTNAME]);
    Ok(disk_of(host)?.join("volumes").join(name(volume)))
}

async fn folder_of(api: &Api, claim: &Value, disk_of: DiskOf) -> Result<PathBuf> {
    let volume = claim["spec"]["volumeName"]
        .as_str()
        .context("the source is not bound")?;
    folder(&api.within("").get(VOLUME, volume).await?, disk_of)
}

async fn copy(from: &Path, to: &Path) -> Result<()> {
    std::fs::create_dir_all(to)?;
    run(command("cp", "--archive --sparse=always --no-target-directory").args([from, to]))
        .await
        .map(drop)
}
