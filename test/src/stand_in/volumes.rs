//! In place of a storage provisioner: gives each claim a folder on the host that its first Pod is put on.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::{Task, control, itself};
use crate::api::{Api, is_deleting, text};
use crate::kinds::{Kind, STORAGE_CLASS};

pub const VOLUME_CLAIM: Kind = Kind {
    api_version: "v1",
    name: "PersistentVolumeClaim",
};
pub const VOLUME: Kind = Kind {
    api_version: "v1",
    name: "PersistentVolume",
};
const HOSTNAME: &str = "kubernetes.io/hostname";

/// Gives the folder that is a host's root.
type DiskOf = fn(&str) -> Result<PathBuf>;

/// Also makes the default StorageClass.
pub async fn start(api: &Api, disk_of: DiskOf) -> Result<Task> {
    let class = json!({
        "metadata": { "annotations": { "storageclass.kubernetes.io/is-default-class": "true" } },
        "provisioner": "lab.test/folders",
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    api.create(STORAGE_CLASS, "lab", class).await?;
    Ok(control(
        "volumes",
        api,
        &[(VOLUME_CLAIM, itself), (VOLUME, itself)],
        move |api, name| async move {
            if api.namespace.is_empty() {
                reclaim(&api, &name, disk_of).await
            } else {
                provision(&api, &name, disk_of).await
            }
        },
    ))
}

async fn provision(api: &Api, name: &str, disk_of: DiskOf) -> Result<()> {
    let Some(claim) = api.find(VOLUME_CLAIM, name).await? else {
        return Ok(());
    };
    let (metadata, spec) = (&claim["metadata"], &claim["spec"]);
    let host = text(&metadata["annotations"]["volume.kubernetes.io/selected-node"]);
    if host.is_empty() || is_deleting(&claim) || !spec["volumeName"].is_null() {
        return Ok(());
    }
    let volume = format!("pvc-{}", text(&metadata["uid"]));
    std::fs::create_dir_all(disk_of(host)?.join("volumes").join(&volume))?;
    let on_host = json!({ "matchExpressions": [{ "key": HOSTNAME, "operator": "In", "values": [host] }] });
    let spec = json!({
        "storageClassName": spec["storageClassName"],
        "accessModes": spec["accessModes"],
        "capacity": spec["resources"]["requests"],
        "claimRef": { "namespace": api.namespace, "name": name, "uid": metadata["uid"] },
        "local": { "path": format!("/volumes/{volume}") },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [on_host] } },
    });
    let object = json!({ "metadata": { "labels": { HOSTNAME: host } }, "spec": spec });
    api.within("").ensure(VOLUME, &volume, object).await.map(drop)
}

async fn reclaim(api: &Api, name: &str, disk_of: DiskOf) -> Result<()> {
    let Some(volume) = api.find(VOLUME, name).await? else {
        return Ok(());
    };
    if volume["status"]["phase"] == "Released" && !is_deleting(&volume) {
        api.delete(VOLUME, name).await?;
        let host = text(&volume["metadata"]["labels"][HOSTNAME]);
        std::fs::remove_dir_all(disk_of(host)?.join("volumes").join(name))?;
    }
    Ok(())
}
