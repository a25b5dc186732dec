//! Takes a migration through its phases, one write in each step, and hands the VMI over to the target Pod.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use super::conditions::Conditions;
use super::launcher::{self, UNPAUSED};
use super::objects::{Objects, entering, has_ended, has_finalizer, now, phase};
use super::steer::Migration;
use super::{MIGRATION_FINALIZER, devices, kubelet, resize, scheduler};
use crate::api::{condition, is_deleting, items, merged, name, text, uid};
use crate::kinds::{MIGRATION, POD, VMI};

const AT_ONCE_FROM_A_HOST: usize = 2;
const REJECTED_BY_QUOTA: &str = "migrationRejectedByResourceQuota";
/// How long the VMI is not Ready at the handover, and how long it then keeps its old address.
const MOMENT: Duration = Duration::from_millis(200);

/// Held while a migration counts the others and takes its place among them.
pub type Queue = tokio::sync::Mutex<()>;

pub async fn step(objects: &mut Objects, queue: &Queue) -> Result<()> {
    // One that has ended is wound up before the next begins.
    let open = objects
        .migrations
        .iter()
        .filter(|migration| has_finalizer(migration, MIGRATION_FINALIZER));
    let Some(migration) = open.max_by_key(|migration| has_ended(migration)).cloned() else {
        return Ok(());
    };
    let vmi = objects.vmi.clone().unwrap_or_default();
    let target = objects
        .pod(&launcher::name_for(&vmi, &migration))
        .cloned()
        .unwrap_or_default();
    let state =
        Some(&vmi["status"]["migrationState"]).filter(|state| state["migrationUid"] == uid(&migration));
    let state = state.unwrap_or(&Value::Null);
    Step {
        objects,
        migration: &migration,
        vmi: &vmi,
        target: &target,
        state,
    }
    .take(queue)
    .await
}

/// Each of the last three is null while there is none.
struct Step<'a> {
    objects: &'a mut Objects,
    migration: &'a Value,
    vmi: &'a Value,
    target: &'a Value,
    /// The VMI's record of this migration.
    state: &'a Value,
}

impl Step<'_> {
    async fn take(&mut self, queue: &Queue) -> Result<()> {
        let has_moved = !self.state.is_null() && self.state["targetNode"] == self.vmi["status"]["nodeName"];
        let has_lost_target = self.target.is_null() || is_deleting(self.target);
        let is_on_lost_host = self
            .objects
            .hosts
            .iter()
            .any(|host| self.vmi["status"]["nodeName"] == name(host) && scheduler::is_lost(host));
        match (phase(self.migration), Migration::asked_of(self.vmi)) {
            ("Succeeded" | "Failed", _) => self.wind_up().await,
            ("", _) => self.enter("Pending").await,
            _ if self.vmi.is_null() || has_ended(self.vmi) => self.fail("the VMI has ended").await,
            (_, asked) if has_moved => self.finish_handover(asked).await,
            _ if is_deleting(self.migration) => self.abort().await,
            ("Pending", _) if self.target.is_null() => self.make_target(queue).await,
            ("Pending", _) => self.enter("Scheduling").await,
            _ if has_lost_target => self.fail("the target Pod has gone").await,
            ("Scheduling", _) if phase(self.target) == "Running" => self.enter("Scheduled").await,
            ("Scheduling", _) => Ok(()),
            ("Scheduled", _) if self.state.is_null() => self.announce().await,
            ("Scheduled", _) => self.enter("PreparingTarget").await,
            ("PreparingTarget", _) => self.enter("TargetReady").await,
            _ if is_on_lost_host => Ok(()),
            _ if self.state["startTimestamp"].is_null() => {
                self.record(json!({ "startTimestamp": now() })).await
            }
            ("TargetReady", _) => self.enter("Running").await,
            (_, Migration::Hold) => Ok(()),
            (_, Migration::Fail) => self.fail("the test made it fail").await,
            _ => self.hand_over().await,
        }
    }

    /// Only the migrations of its own namespace count, so that tests which share a host do not wait for each other.
    async fn make_target(&mut self, queue: &Queue) -> Result<()> {
        if phase(self.vmi) != "Running" {
            return Ok(());
        }
        let _turn = queue.lock().await;
        let api = &self.objects.api;
        let (vmis, migrations) = tokio::try_join!(api.list(VMI, ""), api.list(MIGRATION, ""))?;
        let is_neighbour = |other: &Value| other["status"]["nodeName"] == self.vmi["status"]["nodeName"];
        let under_way = migrations
            .iter()
            .filter(|migration| !has_ended(migration) && !["", "Pending"].contains(&phase(migration)));
        let from_host = under_way.filter(|migration| {
            vmis.iter()
                .any(|vmi| migration["spec"]["vmiName"] == name(vmi) && is_neighbour(vmi))
        });
        if from_host.count() >= AT_ONCE_FROM_A_HOST {
            self.objects.wait_for("other migrations");
            return Ok(());
        }
        match launcher::create(self.objects, self.vmi, Some(self.migration)).await? {
            None => self.enter("Scheduling").await,
            Some(refusal) if refusal.contains("exceeded quota") => {
                self.add_condition(REJECTED_BY_QUOTA).await
            }
            Some(_) => Ok(()),
        }
    }

    /// Replaces the VMI's record of any earlier migration.
    async fn announce(&mut self) -> Result<()> {
        let host = &self.target["spec"]["nodeName"];
        let state = json!({
            "migrationUid": uid(self.migration),
            "sourceNode": self.vmi["status"]["nodeName"], "sourcePod": launcher::current(self.vmi),
            "targetNode": host, "targetPod": name(self.target),
            "startTimestamp": null, "endTimestamp": null, "completed": null,
            "failed": null, "failureReason": null, "abortRequested": null, "abortStatus": null,
        });
        let patch = json!({
            "metadata": { "labels": { "kubevirt.io/migrationTargetNodeName": host } },
            "status": { "migrationState": state },
        });
        self.objects.patch(VMI, self.vmi, patch).await.map(drop)
    }

    async fn hand_over(&mut self) -> Result<()> {
        let host = &self.state["targetNode"];
        let patch = json!({
            "metadata": { "labels": { "kubevirt.io/nodeName": host } },
            "status": { "nodeName": host, "evacuationNodeName": null, "migrationState": { "endTimestamp": now() } },
        });
        self.objects.patch(VMI, self.vmi, patch).await.map(drop)
    }

    /// The VMI is not Ready until the target Pod's gate opens.
    async fn finish_handover(&mut self, asked: Migration) -> Result<()> {
        if !self.target.is_null() && condition(self.target, UNPAUSED).is_null() {
            let is_held = [Migration::HoldAtHandover, Migration::HoldAsSourceEnds].contains(&asked);
            // A step that has just changed something may not have reached the VM's status yet.
            if is_held || self.objects.has_changed {
                return Ok(());
            }
            tokio::time::sleep(MOMENT).await;
            let mut conditions = Conditions::of(self.target);
            conditions.set(UNPAUSED, true, "NotPaused", "");
            self.objects
                .set_status(POD, self.target, json!({ "conditions": conditions.list() }))
                .await
        } else if self.state["completed"] != true {
            let completed = json!({ "migrationState": { "completed": true } });
            self.objects
                .set_status(VMI, self.vmi, merged(resize::plugged_in(self.vmi), completed))
                .await
        } else {
            self.enter("Succeeded").await
        }
    }

    async fn abort(&mut self) -> Result<()> {
        if condition(self.migration, "migrationAbortRequested").is_null() {
            self.add_condition("migrationAbortRequested").await
        } else if !self.state.is_null() && self.state["abortRequested"] != true {
            self.record(json!({ "abortRequested": true, "abortStatus": "Succeeded" }))
                .await
        } else {
            self.fail("aborted").await
        }
    }

    async fn fail(&mut self, why: &str) -> Result<()> {
        if !self.state.is_null() && self.state["failed"] != true {
            let end =
                json!({ "failed": true, "failureReason": why, "completed": true, "endTimestamp": now() });
            self.record(end).await?;
        }
        self.enter("Failed").await
    }

    /// Ends the Pod that is left over. After a success, the VMI's address changes last of all.
    async fn wind_up(&mut self) -> Result<()> {
        if phase(self.migration) == "Succeeded" && !self.state.is_null() {
            if let Some(source) = self.objects.pod(text(&self.state["sourcePod"])).cloned() {
                kubelet::end(self.objects, &source, "Succeeded").await?;
            }
            tokio::time::sleep(MOMENT).await;
            self.change_address().await?;
        } else if phase(self.target) == "Pending" {
            self.objects.delete(POD, self.target).await?;
        } else if phase(self.target) == "Running" && launcher::current(self.vmi) != name(self.target) {
            kubelet::end(self.objects, self.target, "Failed").await?;
        }
        self.objects
            .set_finalizer(MIGRATION, self.migration, MIGRATION_FINALIZER, false)
            .await
    }

    async fn change_address(&mut self) -> Result<()> {
        let Some(address) = self.target["status"]["podIP"].as_str() else {
            return Ok(());
        };
        let moved = |interface: &Value| {
            if interface["name"].is_string() && interface["name"] == devices::pod_interface(self.vmi)["name"]
            {
                merged(
                    interface.clone(),
                    json!({ "ipAddress": address, "ipAddresses": [address] }),
                )
            } else {
                interface.clone()
            }
        };
        let interfaces: Vec<_> = items(&self.vmi["status"]["interfaces"])
            .iter()
            .map(moved)
            .collect();
        self.objects
            .set_status(VMI, self.vmi, json!({ "interfaces": interfaces }))
            .await
    }

    async fn record(&mut self, state: Value) -> Result<()> {
        self.objects
            .set_status(VMI, self.vmi, json!({ "migrationState": state }))
            .await
    }

    async fn enter(&mut self, phase: &str) -> Result<()> {
        let (mut status, mut conditions) = (entering(self.migration, phase), Conditions::of(self.migration));
        conditions.remove(REJECTED_BY_QUOTA);
        status["conditions"] = json!(conditions.list());
        self.objects.set_status(MIGRATION, self.migration, status).await
    }

    async fn add_condition(&mut self, kind: &str) -> Result<()> {
        let mut conditions = Conditions::of(self.migration);
        conditions.set(kind, true, "", "");
        self.objects
            .set_status(
                MIGRATION,
                self.migration,
                json!({ "conditions": conditions.list() }),
            )
            .await
    }
}
