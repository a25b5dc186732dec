//! What Kubernetes does for launcher Pods: places them, starts them, reports on them and removes them.

use anyhow::Result;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::guests::Guests;
use super::launcher::{self, MIGRATION_LABEL, UNPAUSED, VMI_UID_LABEL};
use super::objects::{Objects, annotation, has_ended, phase};
use super::{devices, scheduler, steer};
use crate::api::{condition, is_deleting, items, name, text, uid};
use crate::kinds::{POD, SECRET};
use crate::network;
use crate::vm_specs::MISSING_IMAGE;

pub async fn step(objects: &mut Objects, guests: &Guests) -> Result<()> {
    for pod in objects.pods.clone() {
        let is_owner = |vmi: &Value| pod["metadata"]["labels"][VMI_UID_LABEL] == uid(vmi);
        let vmi = objects.vmi.clone().filter(is_owner).unwrap_or_default();
        let holds_guest = phase(&vmi) == "Running" && launcher::current(&vmi) == name(&pod);
        let host = objects
            .hosts
            .iter()
            .find(|host| pod["spec"]["nodeName"] == name(host));
        match host.map(scheduler::is_lost) {
            None if pod["spec"]["nodeName"].is_null() => schedule(objects, &pod, &vmi).await?,
            // Its Node was deleted.
            None => objects.remove_pod(&pod).await?,
            Some(true) if host.is_some_and(is_out_of_service) => objects.remove_pod(&pod).await?,
            Some(true) => {
                let mut conditions = Conditions::of(&pod);
                conditions.set("Ready", false, "", "");
                objects
                    .set_status(POD, &pod, json!({ "conditions": conditions.list() }))
                    .await?;
                objects.wait_for("a lost host");
            }
            Some(false) if is_deleting(&pod) && !holds_guest => objects.remove_pod(&pod).await?,
            Some(false) if has_ended(&pod) || vmi.is_null() => {}
            Some(false) if has_ended(&vmi) => end(objects, &pod, "Succeeded").await?,
            Some(false) if phase(&pod) == "Pending" => start(objects, &pod, &vmi, guests).await?,
            Some(false) => {
                objects
                    .set_status(POD, &pod, json!({ "conditions": readiness(&pod, &vmi) }))
                    .await?
            }
        }
    }
    Ok(())
}

fn is_out_of_service(host: &Value) -> bool {
    items(&host["spec"]["taints"])
        .iter()
        .any(|taint| taint["key"] == "node.kubernetes.io/out-of-service")
}

/// Its containers exit.
pub async fn end(objects: &mut Objects, pod: &Value, phase: &str) -> Result<()> {
    let mut conditions = Conditions::of(pod);
    conditions.set("Ready", false, "PodCompleted", "");
    objects
        .set_status(
            POD,
            pod,
            json!({ "phase": phase, "conditions": conditions.list() }),
        )
        .await
}

async fn schedule(objects: &mut Objects, pod: &Value, vmi: &Value) -> Result<()> {
    let hosts = objects.hosts.clone();
    if scheduler::is_real(&hosts) {
        return Ok(());
    }
    if let Some(host) = scheduler::choose(&hosts, pod, text(&vmi["status"]["nodeName"])) {
        return objects.bind_pod(pod, host).await;
    }
    objects.wait_for("a host");
    if !condition(pod, "PodScheduled").is_null() {
        return Ok(());
    }
    let (count, mut conditions) = (hosts.len(), Conditions::of(pod));
    let message =
        format!("0/{count} nodes are available: {count} node(s) didn't match Pod's node affinity/selector.");
    conditions.set("PodScheduled", false, "Unschedulable", &message);
    objects
        .set_status(POD, pod, json!({ "conditions": conditions.list() }))
        .await
}

async fn start(objects: &mut Objects, pod: &Value, vmi: &Value, guests: &Guests) -> Result<()> {
    let volumes = items(&vmi["spec"]["volumes"]);
    for source in volumes.iter().filter_map(devices::cloud_init) {
        for secret in ["secretRef", "networkDataSecretRef"]
            .iter()
            .filter_map(|field| source[field]["name"].as_str())
        {
            if objects.api.find(SECRET, secret).await?.is_none() {
                objects.wait_for(format!("Secret {secret}"));
                return Ok(());
            }
        }
    }
    if volumes
        .iter()
        .any(|volume| volume["containerDisk"]["image"] == MISSING_IMAGE)
    {
        return fail_to_pull(objects, pod, vmi).await;
    }
    // A guest that really runs cannot change its address, so its target Pod gets the same one.
    let kept = objects
        .pod(&launcher::current(vmi))
        .and_then(|current| current["status"]["podIP"].as_str());
    let address = match kept.filter(|_| guests.really_run()) {
        Some(address) => address.to_owned(),
        None => network::next_address().to_string(),
    };
    let status = json!({
        "phase": "Running", "hostIP": network::GATEWAY, "podIP": address, "podIPs": [{ "ip": address }], "conditions": readiness(pod, vmi),
    });
    objects.set_status(POD, pod, status).await
}

/// The pull fails once, and from then on waits for another try.
async fn fail_to_pull(objects: &mut Objects, pod: &Value, vmi: &Value) -> Result<()> {
    let waiting = if condition(vmi, "Synchronized").is_null() {
        json!({ "reason": "ErrImagePull", "message": format!("failed to pull image \"{MISSING_IMAGE}\"") })
    } else {
        json!({ "reason": "ImagePullBackOff", "message": format!("Back-off pulling image \"{MISSING_IMAGE}\"") })
    };
    if pod["status"]["containerStatuses"][0]["state"]["waiting"] == waiting {
        return Ok(());
    }
    let container = json!({
        "name": "compute", "image": MISSING_IMAGE, "imageID": "", "ready": false, "restartCount": 0,
        "state": { "waiting": waiting },
    });
    objects
        .set_status(POD, pod, json!({ "containerStatuses": [container] }))
        .await
}

/// A Pod is Ready before its guest starts. A migration's target is not, until the migration opens its gate.
fn readiness(pod: &Value, vmi: &Value) -> Vec<Value> {
    let mut conditions = Conditions::of(pod);
    let is_gated =
        pod["metadata"]["labels"][MIGRATION_LABEL].is_string() && condition(pod, UNPAUSED).is_null();
    let is_paused = condition(vmi, "Paused")["status"] == "True";
    if !is_gated {
        conditions.set(
            UNPAUSED,
            !is_paused,
            if is_paused { "Paused" } else { "NotPaused" },
            "",
        );
    }
    if annotation(vmi, steer::PROBE_FAILS).is_some() {
        conditions.set(
            "Ready",
            false,
            "ContainersNotReady",
            "containers with unready status: [compute]",
        );
    } else if is_gated || is_paused {
        conditions.set(
            "Ready",
            false,
            "ReadinessGatesNotReady",
            &format!("{UNPAUSED} is not True"),
        );
    } else {
        conditions.set("Ready", true, "", "");
    }
    conditions.list()
}
