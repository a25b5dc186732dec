//! Takes a VMI through its phases, one in each step, and keeps its conditions.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::guests::Guests;
use super::launcher::{self, VMI_UID_LABEL};
use super::objects::{Objects, annotation, entering, has_ended, phase};
use super::steer::{self, Migration, StartFailure};
use super::storage::{self, State};
use super::{VMI_FINALIZER, devices, scheduler};
use crate::api::{condition, is_deleting, merged, name, text, uid};
use crate::kinds::{POD, VMI};

/// How long the cause shows in each round of a crash loop.
const TIME_TO_CRASH: Duration = Duration::from_secs(1);

pub async fn step(objects: &mut Objects, guests: &Guests) -> Result<()> {
    let vmi = objects.vmi.clone().unwrap_or_default();
    if !["Scheduled", "Running"].contains(&phase(&vmi)) {
        guests.switch_off(objects);
    }
    if vmi.is_null() {
        return Ok(());
    }
    let is_own = |pod: &Value| pod["metadata"]["labels"][VMI_UID_LABEL] == uid(&vmi);
    if is_deleting(&vmi) {
        for pod in objects.pods.clone().iter().filter(|pod| is_own(pod)) {
            objects.delete(POD, pod).await?;
        }
    }
    if has_ended(&vmi) && !objects.pods.iter().any(is_own) {
        return objects.set_finalizer(VMI, &vmi, VMI_FINALIZER, false).await;
    }
    let pod = objects.pod(&launcher::current(&vmi)).cloned().unwrap_or_default();
    let conditions = conditions(&vmi, &pod);
    let mut step = Step {
        objects,
        guests,
        vmi: &vmi,
        pod: &pod,
        conditions,
        patch: json!({}),
    };
    if let Some(next) = step.next_phase().await? {
        step.conditions.remove("Synchronized");
        step.patch = merged(step.patch, json!({ "status": entering(&vmi, next) }));
    }
    let Step {
        conditions,
        mut patch,
        ..
    } = step;
    patch["status"]["conditions"] = json!(conditions.list());
    objects.patch(VMI, &vmi, patch).await.map(drop)
}

/// Those that follow from the VMI as it was before the step, so Ready comes one write after Running.
fn conditions(vmi: &Value, pod: &Value) -> Conditions {
    let (mut conditions, ready) = (Conditions::of(vmi), condition(pod, "Ready"));
    let is_judged_by_source = Migration::asked_of(vmi) == Migration::HoldAsSourceEnds
        && condition(pod, launcher::UNPAUSED).is_null();
    if pod.is_null() {
        conditions.set(
            "Ready",
            false,
            "PodNotExists",
            "virt-launcher pod has not yet been scheduled",
        );
    } else if is_deleting(pod) || has_ended(pod) || is_judged_by_source {
        conditions.set(
            "Ready",
            false,
            "PodTerminating",
            "virt-launcher pod is terminating",
        );
    } else if phase(vmi) != "Running" {
        conditions.set(
            "Ready",
            false,
            "GuestNotRunning",
            "Guest VM is not reported as running",
        );
    } else {
        conditions.set(
            "Ready",
            ready["status"] == "True",
            text(&ready["reason"]),
            text(&ready["message"]),
        );
    }
    if vmi["status"]["evacuationNodeName"].is_string() {
        conditions.set(
            "EvictionRequested",
            true,
            "EvictionRequested",
            "VMI is marked for eviction",
        )
    } else {
        conditions.remove("EvictionRequested")
    }
    conditions
}

struct Step<'a> {
    objects: &'a mut Objects,
    guests: &'a Guests,
    vmi: &'a Value,
    /// Null if there is none.
    pod: &'a Value,
    conditions: Conditions,
    patch: Value,
}

/// The phase to enter, if any.
type Next = Result<Option<&'static str>>;

impl Step<'_> {
    async fn next_phase(&mut self) -> Next {
        let is_on_lost_host = self
            .objects
            .hosts
            .iter()
            .any(|host| self.pod["spec"]["nodeName"] == name(host) && scheduler::is_lost(host));
        match phase(self.vmi) {
            "Pending" => self.while_pending().await,
            _ if has_ended(self.vmi) => Ok(None),
            _ if self.pod.is_null() || has_ended(self.pod) => Ok(Some("Failed")),
            "Scheduling" => Ok(self.while_scheduling()),
            // From here on it is the host's agent that reports.
            _ if is_on_lost_host => Ok(None),
            "Scheduled" => self.while_scheduled().await,
            _ => Ok(self.while_running().await),
        }
    }

    async fn while_pending(&mut self) -> Next {
        if !self.pod.is_null() {
            return Ok(Some("Scheduling"));
        }
        if is_deleting(self.vmi) {
            return Ok(Some("Failed"));
        }
        let claims = storage::claims(&self.objects.api, &self.vmi["spec"]).await?;
        if let Some(claim) = claims.iter().find(|claim| claim.state == State::Missing) {
            let message = format!("PVC {}/{} does not exist", self.objects.api.namespace, claim.name);
            self.conditions
                .set("PodScheduled", false, "Unschedulable", &message);
            self.conditions
                .set("Synchronized", false, "FailedPvcNotFound", &message);
            self.objects.wait_for("a claim");
            return Ok(None);
        }
        self.conditions.remove("PodScheduled");
        let refusal = if claims.iter().all(|claim| claim.state == State::Ready) {
            launcher::create(self.objects, self.vmi, None).await?
        } else {
            self.objects.wait_for("a DataVolume");
            None
        };
        match refusal.map(|cause| format!("failed to create virtual machine pod: {cause}")) {
            Some(message) => self
                .conditions
                .set("Synchronized", false, "FailedCreate", &message),
            None => self.conditions.remove("Synchronized"),
        }
        Ok(None)
    }

    fn while_scheduling(&mut self) -> Option<&'static str> {
        let scheduled = condition(self.pod, "PodScheduled");
        if scheduled["status"] == "False" {
            self.conditions.set(
                "PodScheduled",
                false,
                "Unschedulable",
                text(&scheduled["message"]),
            )
        } else {
            self.conditions.remove("PodScheduled")
        }
        if let Some(waiting) = self.pod.pointer("/status/containerStatuses/0/state/waiting") {
            self.conditions.set(
                "Synchronized",
                false,
                text(&waiting["reason"]),
                text(&waiting["message"]),
            );
        }
        if is_deleting(self.pod) {
            return Some("Failed");
        }
        (phase(self.pod) == "Running").then(|| {
            let host = &self.pod["spec"]["nodeName"];
            self.patch = json!({
                "metadata": { "labels": { "kubevirt.io/nodeName": host } },
                "status": { "nodeName": host, "interfaces": devices::interfaces(self.vmi, None) },
            });
            "Scheduled"
        })
    }

    async fn while_scheduled(&mut self) -> Next {
        if is_deleting(self.pod) {
            return Ok(Some("Failed"));
        }
        let claims = storage::claims(&self.objects.api, &self.vmi["spec"]).await?;
        match devices::why_not_migratable(self.vmi, &claims) {
            Some((reason, message)) => self.conditions.set("LiveMigratable", false, reason, &message),
            None => self.conditions.set("LiveMigratable", true, "", ""),
        }
        if let Some((failure, cause)) = StartFailure::asked_of(self.vmi) {
            return self.fail_to_start(failure, cause).await;
        }
        let address = text(&self.pod["status"]["podIP"]);
        self.guests.switch_on(self.objects, self.vmi, address).await?;
        self.patch["status"]["interfaces"] = json!(devices::interfaces(self.vmi, Some(address)));
        Ok(Some("Running"))
    }

    async fn fail_to_start(&mut self, failure: StartFailure, cause: &str) -> Next {
        let is_shown = !condition(self.vmi, "Synchronized").is_null();
        if failure == StartFailure::CrashLoop && is_shown {
            tokio::time::sleep(TIME_TO_CRASH).await;
            return Ok(Some("Failed"));
        }
        self.objects.warn(self.vmi, "SyncFailed", cause).await?;
        if failure != StartFailure::StuckWithOnlyAnEvent {
            self.conditions.set(
                "Synchronized",
                false,
                "Synchronizing with the Domain failed.",
                cause,
            );
        }
        Ok(None)
    }

    async fn while_running(&mut self) -> Option<&'static str> {
        // The guest is asked to stop only once everyone can see that it is not Ready.
        if is_deleting(self.pod) && condition(self.vmi, "Ready")["reason"] == "PodTerminating" {
            self.guests.shut_down(self.objects).await;
            return Some("Succeeded");
        }
        annotation(self.vmi, steer::ENDING).map(|ending| {
            if ending == "Succeeded" {
                "Succeeded"
            } else {
                "Failed"
            }
        })
    }
}
