//! A VM's status, which follows its VMI's a moment later.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::objects::{Objects, has_ended, phase};
use super::storage::{self, Claim, State};
use super::{VM_FINALIZER, run_strategy};
use crate::api::{condition, is_deleting, is_ready, items, text};
use crate::kinds::{VM, VMI};

/// `failure` is why no VMI could be made.
pub async fn step(objects: &mut Objects, failure: Option<String>) -> Result<()> {
    let vmi = objects.vmi.clone();
    if let Some(vm) = objects.vm.clone() {
        let claims = if vmi.as_ref().is_some_and(|vmi| phase(vmi) != "Pending") {
            Vec::new()
        } else {
            storage::claims(&objects.api, &vm["spec"]["template"]["spec"]).await?
        };
        let vmi = vmi.as_ref();
        let start_failure = start_failure(&vm, vmi);
        let has_started = vmi.is_some() || vm["status"]["runStrategy"].is_string();
        let status = json!({
            "created": vmi.is_some().then_some(true),
            "ready": vmi.is_some_and(is_ready).then_some(true),
            "printableStatus": state(&vm, vmi, &claims, !start_failure.is_null()),
            "runStrategy": has_started.then(|| run_strategy::of(&vm)),
            "conditions": conditions(&vm, vmi, failure).list(),
            "startFailure": start_failure,
            "stateChangeRequests": open_requests(&vm, vmi),
        });
        objects.set_status(VM, &vm, status).await?;
    }
    // The VM has now taken note of how its VMI ended.
    match vmi.filter(has_ended) {
        Some(vmi) => objects.set_finalizer(VMI, &vmi, VM_FINALIZER, false).await,
        None => Ok(()),
    }
}

/// The first that applies.
fn state(vm: &Value, vmi: Option<&Value>, claims: &[Claim], has_failed_to_start: bool) -> &'static str {
    let vmi = vmi.unwrap_or(&Value::Null);
    let (migration, error) = (
        &vmi["status"]["migrationState"],
        &condition(vmi, "Synchronized")["reason"],
    );
    let any_claim = |state| claims.iter().any(|claim| claim.state == state);
    match phase(vmi) {
        _ if is_deleting(vm) => "Terminating",
        _ if is_deleting(vmi) && !has_ended(vmi) => "Stopping",
        "Running" if migration["startTimestamp"].is_string() && migration["endTimestamp"].is_null() => {
            "Migrating"
        }
        "Running" if condition(vmi, "Paused")["status"] == "True" => "Paused",
        "Running" => "Running",
        _ if error == "FailedPvcNotFound" => "ErrorPvcNotFound",
        _ if any_claim(State::Failing) => "DataVolumeError",
        _ if condition(vmi, "PodScheduled")["reason"] == "Unschedulable" => "ErrorUnschedulable",
        _ if any_claim(State::Filling) => "Provisioning",
        _ if error == "ErrImagePull" => "ErrImagePull",
        _ if error == "ImagePullBackOff" => "ImagePullBackOff",
        "Pending" | "Scheduling" | "Scheduled" => "Starting",
        _ if has_failed_to_start => "CrashLoopBackOff",
        _ => "Stopped",
    }
}

/// While there is no VMI, those of the last one stay.
fn conditions(vm: &Value, vmi: Option<&Value>, failure: Option<String>) -> Conditions {
    let mut conditions = Conditions::of(vm);
    match vmi {
        None => conditions.set("Ready", false, "VMINotExists", "VMI does not exist"),
        Some(vmi) => {
            conditions.retain(|kind| kind == "Ready" || !condition(vmi, kind).is_null());
            items(&vmi["status"]["conditions"])
                .iter()
                .for_each(|condition| conditions.put(condition.clone()));
            if condition(vmi, "Ready").is_null() {
                conditions.set(
                    "Ready",
                    false,
                    "VMIConditionMissing",
                    "VMI is missing the Ready condition",
                );
            }
        }
    }
    match failure {
        Some(message) => conditions.set("Failure", true, "FailedCreate", &message),
        None => conditions.remove("Failure"),
    }
    conditions
}

/// Counts the VMIs in a row that ended without having run. The back-off is a tenth of KubeVirt's.
fn start_failure(vm: &Value, vmi: Option<&Value>) -> Value {
    let (known, vmi) = (&vm["status"]["startFailure"], vmi.unwrap_or(&Value::Null));
    let has_run = items(&vmi["status"]["phaseTransitionTimestamps"])
        .iter()
        .any(|transition| transition["phase"] == "Running");
    if has_run || ["Manual", "Halted"].contains(&run_strategy::of(vm)) {
        return Value::Null;
    }
    if !has_ended(vmi) || known["lastFailedVMIUID"] == vmi["metadata"]["uid"] {
        return known.clone();
    }
    let count = known["consecutiveFailCount"].as_i64().unwrap_or(0) + 1;
    let retry_after = Timestamp::now() + SignedDuration::from_secs((count * count).min(30));
    json!({
        "consecutiveFailCount": count,
        "lastFailedVMIUID": vmi["metadata"]["uid"],
        "retryAfterTimestamp": format!("{retry_after:.0}"),
    })
}

/// The requests to start and stop, less the first if it has been met.
fn open_requests<'a>(vm: &'a Value, vmi: Option<&Value>) -> Option<&'a [Value]> {
    let requests = items(&vm["status"]["stateChangeRequests"]);
    let first = requests.first()?;
    let is_met = match text(&first["action"]) {
        "Stop" => vmi.is_none_or(|vmi| vmi["metadata"]["uid"] != first["uid"]),
        _ => vmi.is_some_and(|vmi| !is_deleting(vmi) && !has_ended(vmi)),
    };
    Some(&requests[usize::from(is_met)..]).filter(|rest| !rest.is_empty())
}
