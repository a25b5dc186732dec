//! Carries plugged volumes from a VM to its instance, and from there to the guest, one write at a time.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::cdi::SELECTED_NODE;
use super::disks::Disks;
use super::{HOLD, file_of, has_old_gate};
use crate::api::{Api, is_deleting, items, merged, name, text, uid};
use crate::kinds::{Kind, VM, VMI};
use crate::stand_in::kubevirt::MANAGER;
use crate::stand_in::volumes::VOLUME_CLAIM;

pub async fn reconcile(api: Api, name: String, disks: Arc<Disks>) -> Result<()> {
    let vm = api.find(VM, &name).await?.unwrap_or_default();
    let running = |vmi: &Value| vmi["status"]["phase"] == "Running";
    let mut vmi = api.find(VMI, &name).await?.filter(running).unwrap_or_default();
    disks.forget_others(&api, &name, uid(&vmi)).await?;
    let template = &vm["spec"]["template"]["spec"];
    let queued = items(&vm["status"]["volumeRequests"]);
    let is_changeable = !vmi.is_null() && !is_deleting(&vmi);
    if !queued.is_empty() {
        if is_changeable {
            write(&api, VMI, &vmi, json!({ "spec": edited(&vmi["spec"], queued) })).await?;
        }
        let vm = write(
            &api,
            VM,
            &vm,
            json!({ "spec": { "template": { "spec": edited(template, queued) } } }),
        )
        .await?;
        return write(&api, VM, &vm, json!({ "status": { "volumeRequests": null } }))
            .await
            .map(drop);
    }
    if vmi.is_null() {
        return Ok(());
    }
    if !vm.is_null() {
        if is_changeable && !has_old_gate(&api).await? {
            let requests = differences(template, &vmi);
            if !requests.is_empty() {
                vmi = write(
                    &api,
                    VMI,
                    &vmi,
                    json!({ "spec": edited(&vmi["spec"], &requests) }),
                )
                .await?;
            }
        }
        write(
            &api,
            VM,
            &vm,
            json!({ "status": { "desiredGeneration": vm["metadata"]["generation"] } }),
        )
        .await?;
    }
    report(
        &api,
        &vmi,
        &disks,
        vm["metadata"]["annotations"][HOLD].is_string(),
    )
    .await
}

fn plugged(spec: &Value) -> impl Iterator<Item = &Value> {
    items(&spec["volumes"])
        .iter()
        .filter(|volume| volume["dataVolume"]["hotpluggable"] == true)
}

fn named<'a>(list: &'a Value, name: &Value) -> Option<&'a Value> {
    items(list).iter().find(|entry| entry["name"] == *name)
}

/// The requests that would make an instance like its VM. A volume that is on its way out is not added again yet.
fn differences(template: &Value, vmi: &Value) -> Vec<Value> {
    let removed =
        plugged(&vmi["spec"]).filter(|volume| named(&template["volumes"], &volume["name"]).is_none());
    let mut requests: Vec<_> = removed
        .map(|volume| json!({ "removeVolumeOptions": { "name": volume["name"] } }))
        .collect();
    for volume in plugged(template) {
        let name = &volume["name"];
        if named(&vmi["spec"]["volumes"], name)
            .or(named(&vmi["status"]["volumeStatus"], name))
            .is_none()
        {
            let (disk, source) = (
                named(&template["domain"]["devices"]["disks"], name),
                &volume["dataVolume"],
            );
            requests.push(json!({ "addVolumeOptions": { "name": name, "disk": disk, "volumeSource": { "dataVolume": source } } }));
        }
    }
    requests
}

/// A merge patch for an instance's spec.
pub fn edited<'a>(spec: &Value, requests: impl IntoIterator<Item = &'a Value>) -> Value {
    let (mut volumes, mut disks) = (
        items(&spec["volumes"]).to_vec(),
        items(&spec["domain"]["devices"]["disks"]).to_vec(),
    );
    for request in requests {
        let (addition, removed) = (
            &request["addVolumeOptions"],
            &request["removeVolumeOptions"]["name"],
        );
        volumes.retain(|volume| volume["name"] != *removed);
        disks.retain(|disk| disk["name"] != *removed);
        if addition.is_object() && !volumes.iter().any(|volume| volume["name"] == addition["name"]) {
            let fixed = json!({ "name": addition["name"], "dataVolume": { "hotpluggable": true } });
            volumes.push(merged(addition["volumeSource"].clone(), fixed));
            disks.push(merged(
                addition["disk"].clone(),
                json!({ "name": addition["name"] }),
            ));
        }
    }
    json!({ "volumes": volumes, "domain": { "devices": { "disks": disks } } })
}

async fn report(api: &Api, vmi: &Value, disks: &Disks, is_held: bool) -> Result<()> {
    let (spec, stored) = (&vmi["spec"], &vmi["status"]["volumeStatus"]);
    let (mut statuses, mut are_bound) = (Vec::new(), true);
    for volume in plugged(spec) {
        let (name, claim) = (&volume["name"], text(&volume["dataVolume"]["name"]));
        let found = api.find(VOLUME_CLAIM, claim).await?;
        let (phase, message) = if named(stored, name).is_some_and(|status| status["phase"] == "Ready") {
            ("Ready", "")
        } else if found
            .as_ref()
            .is_none_or(|claim| claim["status"]["phase"] != "Bound")
        {
            are_bound = false;
            if found.is_some() {
                api.annotate(
                    VOLUME_CLAIM,
                    claim,
                    SELECTED_NODE,
                    vmi["status"]["nodeName"].as_str(),
                )
                .await?;
            }
            ("Pending", "PVC is in phase ClaimPending")
        } else if is_held {
            ("AttachedToNode", "Created hotplug attachment pod")
        } else {
            let disk = named(&spec["domain"]["devices"]["disks"], name).unwrap_or(&Value::Null);
            disks
                .plug(api, vmi, disk, &file_of(api, VOLUME_CLAIM, claim))
                .await?;
            ("Ready", "")
        };
        let claim = found.map(|claim| json!({ "accessModes": claim["spec"]["accessModes"] }));
        let status =
            json!({ "name": name, "target": "", "phase": phase, "message": message, "hotplugVolume": {} });
        statuses.push(merged(status, json!({ "persistentVolumeClaimInfo": claim })));
    }
    for leaving in items(stored)
        .iter()
        .filter(|status| named(&spec["volumes"], &status["name"]).is_none())
    {
        if is_held {
            statuses.push(leaving.clone());
        } else if leaving["phase"] != "Detaching" {
            disks.unplug(vmi, text(&leaving["name"])).await?;
            statuses.push(merged(leaving.clone(), json!({ "phase": "Detaching" })));
        }
    }
    let statuses = Some(statuses).filter(|all| !all.is_empty());
    write(api, VMI, vmi, json!({ "status": { "volumeStatus": statuses } })).await?;
    ensure!(are_bound, "waiting for a claim");
    Ok(())
}

/// A merge patch as KubeVirt's own, which fails if `object` is out of date.
pub async fn write(api: &Api, kind: Kind, object: &Value, patch: Value) -> Result<Value> {
    if merged(object.clone(), patch.clone()) == *object {
        return Ok(object.clone());
    }
    let subresource = if kind == VM && patch.get("status").is_some() {
        "/status"
    } else {
        ""
    };
    let guard = json!({ "metadata": { "resourceVersion": object["metadata"]["resourceVersion"] } });
    api.patch(
        kind,
        &format!("{}{subresource}?fieldManager={MANAGER}", name(object)),
        merged(patch, guard),
    )
    .await
}
