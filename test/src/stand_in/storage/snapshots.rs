//! Takes a snapshot by copying its claim's file.

use anyhow::Result;
use serde_json::json;

use super::{BROKEN_CLASS, file_of};
use crate::api::{Api, text};
use crate::kinds::SNAPSHOT;
use crate::process::{command, run};
use crate::stand_in::volumes::VOLUME_CLAIM;

pub async fn reconcile(api: Api, name: String) -> Result<()> {
    let file = file_of(&api, SNAPSHOT, &name);
    let Some(snapshot) = api.find(SNAPSHOT, &name).await? else {
        let _ = std::fs::remove_file(file);
        return Ok(());
    };
    if !snapshot["status"].is_null() {
        return Ok(());
    }
    let status = if snapshot["spec"]["volumeSnapshotClassName"] == BROKEN_CLASS {
        json!({ "readyToUse": false, "error": { "message": "the pool is full" } })
    } else {
        let source = text(&snapshot["spec"]["source"]["persistentVolumeClaimName"]);
        let size = api.get(VOLUME_CLAIM, source).await?["status"]["capacity"]["storage"].take();
        run(command("cp", "--sparse=always")
            .arg(file_of(&api, VOLUME_CLAIM, source))
            .arg(file))
        .await?;
        json!({ "readyToUse": true, "restoreSize": size, "creationTime": format!("{:.0}", jiff::Timestamp::now()) })
    };
    api.patch_status(SNAPSHOT, &name, status).await.map(drop)
}
