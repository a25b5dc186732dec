//! Gives a DataVolume its claim, and provisions and grows that.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::disks::Disks;
use super::{IMMEDIATE_CLASS, file_of};
use crate::api::{Api, controlled_by, is_deleting, merged, name, text, uid};
use crate::kinds::{DATA_VOLUME, SNAPSHOT, STORAGE_CLASS};
use crate::process::{command, run};
use crate::stand_in::volumes::VOLUME_CLAIM;

/// On a claim: it is needed now.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Every claim is a filesystem that takes this share for itself.
const OVERHEAD: f64 = 0.06;
const MIB: u64 = 1 << 20;

pub async fn reconcile(api: Api, name: String, disks: Arc<Disks>) -> Result<()> {
    let (volume, claim) = (
        api.find(DATA_VOLUME, &name).await?,
        api.find(VOLUME_CLAIM, &name).await?,
    );
    let is_its_own = |claim: &Value| {
        volume
            .as_ref()
            .is_some_and(|volume| claim["metadata"]["ownerReferences"][0]["uid"] == uid(volume))
    };
    match (&volume, &claim) {
        (_, Some(claim)) if !is_its_own(claim) || is_deleting(claim) => remove(&api, &name).await,
        // A VM's own disks are left to the stand-in for KubeVirt.
        (Some(volume), None) if volume["metadata"]["ownerReferences"].is_null() => {
            make_claim(&api, volume).await
        }
        (Some(volume), Some(claim)) if claim["status"]["phase"] != "Bound" => {
            provision(&api, volume, claim).await
        }
        (Some(volume), Some(claim)) => {
            report(&api, volume, "Succeeded", "Bound", "").await?;
            grow(&api, claim, &disks).await
        }
        _ => Ok(()),
    }
}

async fn remove(api: &Api, name: &str) -> Result<()> {
    api.patch(VOLUME_CLAIM, name, json!({ "metadata": { "finalizers": null } }))
        .await?;
    api.delete(VOLUME_CLAIM, name).await?;
    let _ = std::fs::remove_file(file_of(api, VOLUME_CLAIM, name));
    Ok(())
}

async fn make_claim(api: &Api, volume: &Value) -> Result<()> {
    let (metadata, storage) = (&volume["metadata"], &volume["spec"]["storage"]);
    let class = storage["storageClassName"].as_str().unwrap_or(IMMEDIATE_CLASS);
    if api.within("").find(STORAGE_CLASS, class).await?.is_none() {
        let message = "DataVolume.storage spec is missing accessMode and no storageClass to choose profile";
        return report(api, volume, "", "ErrClaimNotValid", message).await;
    }
    let size = (bytes(&storage["resources"]["requests"])? as f64 * (1.0 + OVERHEAD)).ceil();
    let claim = json!({
        "metadata": {
            "labels": metadata["labels"], "annotations": metadata["annotations"], "ownerReferences": controlled_by(volume),
        },
        "spec": {
            "storageClassName": class,
            "accessModes": storage.get("accessModes").unwrap_or(&json!(["ReadWriteOnce"])),
            "resources": { "requests": { "storage": size.to_string() } },
        },
    });
    let outcome = api.create(VOLUME_CLAIM, name(volume), claim).await;
    if let Some(error) = outcome
        .as_ref()
        .err()
        .map(ToString::to_string)
        .filter(|error| error.contains("exceeded quota"))
    {
        report(api, volume, "Pending", "ErrExceededQuota", &error).await?;
    }
    outcome.map(drop)
}

async fn provision(api: &Api, volume: &Value, claim: &Value) -> Result<()> {
    let (name, spec) = (name(volume), &volume["spec"]);
    let class = api
        .within("")
        .get(STORAGE_CLASS, text(&claim["spec"]["storageClassName"]))
        .await?;
    if class["volumeBindingMode"] != "Immediate" && claim["metadata"]["annotations"][SELECTED_NODE].is_null()
    {
        return report(
            api,
            volume,
            "PendingPopulation",
            "Pending",
            &format!("PVC {name} Pending"),
        )
        .await;
    }
    let file = file_of(api, VOLUME_CLAIM, name);
    std::fs::create_dir_all(file.parent().context("no folder")?)?;
    let sources = [
        (SNAPSHOT, &spec["source"]["snapshot"]),
        (VOLUME_CLAIM, &spec["storage"]["dataSourceRef"]),
    ];
    match sources.into_iter().find(|(_, source)| source.is_object()) {
        Some((kind, source)) => {
            let original = api.get(kind, text(&source["name"])).await?;
            let least = match kind {
                SNAPSHOT => bytes(&json!({ "storage": original["status"]["restoreSize"] }))?,
                _ => bytes(&original["status"]["capacity"])?,
            };
            if bytes(&claim["spec"]["resources"]["requests"])? < least {
                bail!("{name} is smaller than its source");
            }
            run(command("cp", "--sparse=always")
                .arg(file_of(api, kind, text(&source["name"])))
                .arg(&file))
            .await?;
        }
        None => drop(std::fs::File::create(&file)?),
    }
    lengthen(
        api,
        name,
        bytes(&spec["storage"]["resources"]["requests"])?.next_multiple_of(MIB),
    )?;
    api.patch(
        VOLUME_CLAIM,
        name,
        json!({ "spec": { "volumeName": uid(claim) } }),
    )
    .await?;
    let status = json!({ "phase": "Bound", "capacity": claim["spec"]["resources"]["requests"] });
    api.patch_status(VOLUME_CLAIM, name, status).await.map(drop)
}

/// As KubeVirt does, this holds the overhead back from the room that the filesystem has left.
async fn grow(api: &Api, claim: &Value, disks: &Disks) -> Result<()> {
    let requests = &claim["spec"]["resources"]["requests"];
    if bytes(requests)? > bytes(&claim["status"]["capacity"])? {
        let usable = (bytes(requests)? as f64 * (1.0 - OVERHEAD).powi(2)) as u64;
        lengthen(api, name(claim), usable / MIB * MIB)?;
        disks
            .show_new_size(&file_of(api, VOLUME_CLAIM, name(claim)))
            .await?;
        api.patch_status(VOLUME_CLAIM, name(claim), json!({ "capacity": requests }))
            .await?;
    }
    Ok(())
}

fn lengthen(api: &Api, claim: &str, length: u64) -> Result<()> {
    let file = std::fs::File::options()
        .write(true)
        .open(file_of(api, VOLUME_CLAIM, claim))?;
    Ok(file.set_len(length.max(file.metadata()?.len()))?)
}

async fn report(api: &Api, volume: &Value, phase: &str, reason: &str, message: &str) -> Result<()> {
    let truth = if reason == "Bound" { "True" } else { "False" };
    let bound = json!({ "type": "Bound", "status": truth, "reason": reason, "message": message });
    let status = json!({ "phase": phase, "conditions": [bound] });
    if merged(volume["status"].clone(), status.clone()) != volume["status"] {
        api.patch_status(DATA_VOLUME, name(volume), status).await?;
    }
    Ok(())
}

/// Of requests or a capacity, in the forms that an API server gives to whole bytes.
fn bytes(resources: &Value) -> Result<u64> {
    let quantity = text(&resources["storage"]);
    let units = [
        ("Ki", 1 << 10),
        ("Mi", MIB),
        ("Gi", 1 << 30),
        ("k", 1000),
        ("M", 1_000_000),
        ("G", 1_000_000_000),
    ];
    let stripped = units
        .into_iter()
        .find_map(|(suffix, unit)| Some((quantity.strip_suffix(suffix)?, unit)));
    let (count, unit) = stripped.unwrap_or((quantity, 1));
    Ok(count
        .parse::<u64>()
        .with_context(|| format!("the size {quantity:?}"))?
        * unit)
}
