//! A VM's DataVolumes and claims. Nothing is imported, and a DataVolume counts as its own claim.

use anyhow::Result;
use serde_json::{Value, json};

use super::objects::phase;
use crate::api::{Api, condition, controlled_by, items, merged, name, text, uid};
use crate::kinds::DATA_VOLUME;
use crate::stand_in::volumes::VOLUME_CLAIM;

/// Marks the DataVolumes that are filled at once. Those that a test makes, it takes through their phases itself.
const FILL_AT_ONCE: &str = "lab.test/fill-at-once";

pub struct Claim {
    pub name: String,
    pub state: State,
    pub is_shared: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Missing,
    Filling,
    Failing,
    Ready,
}

pub fn claim_of(volume: &Value) -> Option<&str> {
    volume["dataVolume"]["name"]
        .as_str()
        .or(volume["persistentVolumeClaim"]["claimName"].as_str())
}

/// The claims that a VMI's spec names.
pub async fn claims(api: &Api, spec: &Value) -> Result<Vec<Claim>> {
    let mut claims = Vec::new();
    for name in items(&spec["volumes"]).iter().filter_map(claim_of) {
        let (state, request) = match api.find(DATA_VOLUME, name).await? {
            Some(volume) => {
                let spec = &volume["spec"];
                (
                    state_of(&volume),
                    spec.get("pvc").unwrap_or(&spec["storage"]).clone(),
                )
            }
            None => match api.find(VOLUME_CLAIM, name).await? {
                Some(claim) => (State::Ready, claim["spec"].clone()),
                None => (State::Missing, Value::Null),
            },
        };
        let is_shared = items(&request["accessModes"])
            .iter()
            .any(|mode| mode == "ReadWriteMany");
        claims.push(Claim {
            name: name.into(),
            state,
            is_shared,
        });
    }
    Ok(claims)
}

/// Makes the DataVolumes of a VM's templates, and says whether they are far enough for a VMI to be made.
pub async fn provide(api: &Api, vm: &Value) -> Result<bool> {
    let mut are_ready = true;
    for template in items(&vm["spec"]["dataVolumeTemplates"]) {
        let metadata = json!({
            "labels": { "kubevirt.io/created-by": uid(vm) },
            "annotations": { FILL_AT_ONCE: "" },
            "ownerReferences": controlled_by(vm),
        });
        let wanted = merged(template.clone(), json!({ "metadata": metadata }));
        let mut volume = api.ensure(DATA_VOLUME, name(template), wanted).await?;
        if phase(&volume).is_empty() && volume["metadata"]["annotations"][FILL_AT_ONCE].is_string() {
            let filled = json!({ "phase": "Succeeded", "progress": "100.0%" });
            volume = api.patch_status(DATA_VOLUME, name(template), filled).await?;
        }
        are_ready &= ["Succeeded", "WaitForFirstConsumer", "PendingPopulation"].contains(&phase(&volume));
    }
    Ok(are_ready)
}

fn state_of(volume: &Value) -> State {
    let running = condition(volume, "Running");
    let is_stuck =
        running["status"] == "False" && ["Error", "ImagePullFailed"].contains(&text(&running["reason"]));
    match phase(volume) {
        "Succeeded" | "PendingPopulation" => State::Ready,
        "Failed" => State::Failing,
        _ if is_stuck => State::Failing,
        _ => State::Filling,
    }
}

/// The image that a volume was filled from, through any clones. It is empty if that is not known.
pub async fn image_of(api: &Api, volume: &Value) -> Result<String> {
    let mut claim = claim_of(volume).map(str::to_owned);
    while let Some(name) = claim {
        let source = api.find(DATA_VOLUME, &name).await?.unwrap_or_default()["spec"]["source"].clone();
        if let Some(url) = source["registry"]["url"].as_str() {
            return Ok(url.into());
        }
        claim = source["pvc"]["name"].as_str().map(str::to_owned);
    }
    Ok(text(&volume["containerDisk"]["image"]).into())
}
