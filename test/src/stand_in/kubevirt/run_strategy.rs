//! Makes and deletes a VM's VMI, as its run strategy and the requests to start and stop it say.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::objects::{Objects, has_ended, has_finalizer, phase, refusal};
use super::{VM_FINALIZER, storage};
use crate::api::{Api, controlled_by, is_deleting, items, merged, name, text};
use crate::kinds::{CLUSTER_INSTANCETYPE, INSTANCETYPE, VM, VMI};

pub fn of(vm: &Value) -> &str {
    match vm["spec"]["running"].as_bool() {
        Some(true) => "Always",
        Some(false) => "Halted",
        None => text(&vm["spec"]["runStrategy"]),
    }
}

/// Returns why no VMI could be made, if that is so.
pub async fn step(objects: &mut Objects) -> Result<Option<String>> {
    let Some(vm) = objects.vm.clone() else {
        return Ok(None);
    };
    let request = &vm["status"]["stateChangeRequests"][0];
    match objects.vmi.clone() {
        None if is_deleting(&vm) => objects.set_finalizer(VM, &vm, VM_FINALIZER, false).await?,
        Some(vmi) if is_deleting(&vm) => objects.delete(VMI, &vmi).await?,
        _ if !has_finalizer(&vm, VM_FINALIZER) => objects.set_finalizer(VM, &vm, VM_FINALIZER, true).await?,
        Some(vmi) => {
            let is_asked_to_stop = request["action"] == "Stop" && request["uid"] == vmi["metadata"]["uid"];
            let must_go = match of(&vm) {
                "Always" | "RerunOnFailure" => is_asked_to_stop || has_ended(&vmi),
                "Manual" => is_asked_to_stop,
                strategy => strategy == "Halted",
            };
            // Only a failure of its own counts, so a VMI that someone deleted is not run again.
            if of(&vm) == "RerunOnFailure" && phase(&vmi) == "Failed" && !is_deleting(&vmi) {
                objects
                    .set_status(VM, &vm, json!({ "stateChangeRequests": [{ "action": "Start" }] }))
                    .await?;
            }
            if must_go {
                objects.delete(VMI, &vmi).await?;
            }
        }
        None => return start_if_due(objects, &vm).await,
    }
    Ok(None)
}

async fn start_if_due(objects: &mut Objects, vm: &Value) -> Result<Option<String>> {
    let is_asked = items(&vm["status"]["stateChangeRequests"])
        .first()
        .is_some_and(|request| request["action"] == "Start");
    let is_wanted = match of(vm) {
        "Always" | "Once" => true,
        "RerunOnFailure" => is_asked || vm["status"]["runStrategy"] != of(vm),
        "Manual" => is_asked,
        _ => false,
    };
    let retry_after = text(&vm["status"]["startFailure"]["retryAfterTimestamp"]).parse::<Timestamp>();
    // The status first shows that the last VMI has gone.
    if !is_wanted || vm["status"]["created"] == true {
        return Ok(None);
    }
    if retry_after.is_ok_and(|time| time > Timestamp::now()) {
        objects.wait_for("the end of a back-off");
        return Ok(None);
    }
    let cause = match start(objects, vm).await {
        Ok(None) => return Ok(None),
        Ok(Some(cause)) => cause,
        Err(error) => refusal(error)?,
    };
    objects.wait_for(format!("a VMI: {cause}"));
    Ok(Some(format!("Failure while starting VMI: {cause}")))
}

/// Returns what is missing, if that is a failure rather than a wait.
async fn start(objects: &mut Objects, vm: &Value) -> Result<Option<String>> {
    if !storage::provide(&objects.api, vm).await? {
        objects.wait_for("a DataVolume");
        return Ok(None);
    }
    let Some(size) = size_of(&objects.api, &vm["spec"]["instancetype"]).await? else {
        return Ok(Some(format!(
            "instancetype {} not found",
            vm["spec"]["instancetype"]["name"]
        )));
    };
    let metadata = json!({ "finalizers": [VM_FINALIZER], "ownerReferences": controlled_by(vm) });
    let vmi = merged(
        merged(vm["spec"]["template"].clone(), size),
        json!({ "metadata": metadata }),
    );
    objects.create(VMI, name(vm), vmi).await.map(|()| None)
}

/// What an instancetype adds to a VMI, or nothing if it does not exist.
async fn size_of(api: &Api, reference: &Value) -> Result<Option<Value>> {
    if reference.is_null() {
        return Ok(Some(json!({})));
    }
    let wanted = reference["name"]
        .as_str()
        .context("the instancetype has no name")?;
    let (found, key) = if text(&reference["kind"])
        .to_lowercase()
        .starts_with("virtualmachineinstancetype")
    {
        (
            api.find(INSTANCETYPE, wanted).await?,
            "kubevirt.io/instancetype-name",
        )
    } else {
        (
            api.within("").find(CLUSTER_INSTANCETYPE, wanted).await?,
            "kubevirt.io/cluster-instancetype-name",
        )
    };
    Ok(found.map(|found| {
        let spec = &found["spec"];
        let domain = json!({
            "cpu": { "sockets": spec["cpu"]["guest"] },
            "memory": { "guest": spec["memory"]["guest"] },
            "devices": { "gpus": spec["gpus"] },
        });
        json!({ "metadata": { "annotations": { key: wanted } }, "spec": { "domain": domain } })
    }))
}
