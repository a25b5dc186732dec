//! What the eviction of a launcher Pod leads to, by the VMI's eviction strategy.

use anyhow::Result;
use serde_json::{Value, json};

use super::admission::Answer;
use super::launcher::VMI_ANNOTATION;
use super::objects::{Objects, annotation, has_ended, phase};
use super::steer::{self, Migration};
use crate::api::{Api, condition, is_deleting, name, text, uid};
use crate::kinds::{MIGRATION, POD, VMI};

/// Answers an Eviction. A refusal has the code with which a drain tries again.
pub async fn judge(api: &Api, request: &Value) -> Result<Answer> {
    let (admit, refuse) = (Answer::Admit(request["object"].clone()), |why| {
        Ok(Answer::Refuse(429, why))
    });
    let pod = api.find(POD, text(&request["name"])).await?.unwrap_or_default();
    let Some(vmi_name) = annotation(&pod, VMI_ANNOTATION).filter(|_| !has_ended(&pod)) else {
        return Ok(admit);
    };
    let vmi = api.get(VMI, vmi_name).await?;
    let can_migrate = condition(&vmi, "LiveMigratable")["status"] == "True";
    match (text(&vmi["spec"]["evictionStrategy"]), can_migrate) {
        ("LiveMigrate", false) => return refuse(format!("VMI {vmi_name} is not live-migratable")),
        ("External", _) | ("LiveMigrate" | "LiveMigrateIfPossible", true) => {}
        _ => return Ok(admit),
    }
    let evacuation = format!(
        "Eviction triggered evacuation of VMI \"{}/{vmi_name}\"",
        api.namespace
    );
    if vmi["status"]["evacuationNodeName"].is_string() {
        return refuse(format!("Evacuation in progress: {evacuation}"));
    }
    if vmi["status"]["nodeName"] != pod["spec"]["nodeName"] {
        return refuse("Eviction request for target Pod".into());
    }
    if request["dryRun"] != true {
        steer::report(
            api,
            vmi_name,
            json!({ "evacuationNodeName": pod["spec"]["nodeName"] }),
        )
        .await?;
    }
    refuse(evacuation)
}

/// Migrates a marked VMI, unless its strategy leaves that to someone else.
pub async fn step(objects: &mut Objects) -> Result<()> {
    let Some(vmi) = objects.vmi.clone() else {
        return Ok(());
    };
    let is_due = vmi["status"]["evacuationNodeName"].is_string()
        && vmi["spec"]["evictionStrategy"] != "External"
        && phase(&vmi) == "Running"
        && !is_deleting(&vmi);
    // KubeVirt would go on trying, ever more slowly.
    let is_hopeless = Migration::asked_of(&vmi) == Migration::Fail && !objects.migrations.is_empty();
    if !is_due || is_hopeless || !objects.migrations.iter().all(has_ended) {
        return Ok(());
    }
    let migration = format!(
        "kubevirt-evacuation-{:.5}-{}",
        uid(&vmi),
        text(&vmi["metadata"]["resourceVersion"])
    );
    objects
        .create(
            MIGRATION,
            &migration,
            json!({ "spec": { "vmiName": name(&vmi) } }),
        )
        .await
}
