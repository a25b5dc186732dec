//! One contract test's namespace, and every version of KubeVirt's objects in it.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use kube::runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Subject;
use crate::api::{Api, condition, is_ready, name, text, uid};
use crate::kinds::{Kind, MIGRATION, NAMESPACE, POD, QUOTA, SERVICE_ACCOUNT, VM, VMI};
use crate::kubevirt::IDLE_IMAGE;
use crate::plane::Plane;
use crate::stand_in::{Task, watchable};
use crate::vm_specs;
use crate::wait::eventually;

type Versions = Arc<Mutex<Vec<Value>>>;

pub struct Case<S> {
    pub plane: &'static Plane,
    pub api: Api,
    versions: Versions,
    subject: PhantomData<S>,
}

impl<S: Subject> Case<S> {
    /// Deletes the namespace however the test ends, so that its VMs do not slow down the next one.
    pub async fn run(test: impl AsyncFnOnce(&Self) -> Result<()>) -> Result<()> {
        let plane = S::plane().await?;
        let api = plane
            .namespace(&format!("contract-{:08x}", fastrand::u32(..)))
            .await?;
        let case = Self {
            plane,
            api,
            versions: Versions::default(),
            subject: PhantomData,
        };
        let _watches = tokio::try_join!(case.record(VM), case.record(VMI), case.record(MIGRATION))?;
        case.api.until(SERVICE_ACCOUNT, "default", |_| true).await?;
        let outcome = AssertUnwindSafe(test(&case)).catch_unwind().await;
        plane.api.delete(NAMESPACE, &case.api.namespace).await?;
        outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
        case.api.until_none(&[VM, VMI, POD], "").await
    }

    /// Returns once no change can be missed.
    async fn record(&self, kind: Kind) -> Result<Task> {
        let mut events = watcher(watchable(&self.api, kind), watcher::Config::default())
            .default_backoff()
            .boxed();
        while !matches!(
            events.next().await.context("the watch ended")??,
            watcher::Event::InitDone
        ) {}
        let versions = self.versions.clone();
        Ok(Task::new(tokio::spawn(events.touched_objects().for_each(
            move |object| {
                versions.lock().extend(object.ok().map(|object| json!(object)));
                std::future::ready(())
            },
        ))))
    }

    /// Waits until the VM's `printableStatus` is this.
    pub async fn until_state(&self, vm: &str, state: &str) -> Result<Value> {
        self.api
            .until(VM, vm, |vm| self::state(vm) == state)
            .await
            .with_context(|| format!("expected {state}"))
    }

    /// Waits for a version of `object` for which `is_last` holds, and returns all its versions up to that one.
    pub async fn history(&self, object: &Value, is_last: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        eventually(|| async {
            let mut versions = self.versions.lock().clone();
            versions.retain(|version| uid(version) == uid(object));
            let last = versions.iter().position(&is_last).with_context(|| {
                format!(
                    "{} {} got to {}",
                    object["kind"],
                    name(object),
                    versions.last().unwrap_or(object)["status"]
                )
            })?;
            versions.truncate(last + 1);
            Ok(versions)
        })
        .await
    }

    /// Makes a VM with the idle guest, and these patches for its spec.
    pub async fn vm(&self, name: &str, patches: impl IntoIterator<Item = Value>) -> Result<Value> {
        let spec = vm_specs::with([vm_specs::container_disk(IDLE_IMAGE)].into_iter().chain(patches));
        self.api.create(VM, name, json!({ "spec": spec })).await
    }

    /// Makes a VM, and returns its VMI once the guest has booted.
    pub async fn boot(&self, name: &str, patches: impl IntoIterator<Item = Value>) -> Result<Value> {
        self.vm(name, patches).await?;
        self.until_booted(name, &Value::Null).await
    }

    /// Waits for the guest of another VMI than `previous`.
    pub async fn until_booted(&self, name: &str, previous: &Value) -> Result<Value> {
        let vmi = self
            .api
            .until(VMI, name, |vmi| is_ready(vmi) && uid(vmi) != uid(previous))
            .await?;
        S::until_booted(&self.api, &vmi).await.map(|()| vmi)
    }

    /// Gives KubeVirt the chance to do what it is expected not to, by waiting until it has dealt with a later VM.
    pub async fn settle(&self) -> Result<()> {
        self.vm("later", [json!({ "runStrategy": "Halted" })]).await?;
        self.until_state("later", "Stopped").await?;
        self.api.delete(VM, "later").await?;
        self.api.until_gone(VM, "later").await
    }

    /// Makes the quota `none`, under which no further Pod can be made.
    pub async fn forbid_pods(&self) -> Result<()> {
        self.api
            .create(QUOTA, "none", json!({ "spec": { "hard": { "pods": "0" } } }))
            .await?;
        self.api
            .until(QUOTA, "none", |quota| quota["status"]["used"]["pods"].is_string())
            .await
            .map(drop)
    }
}

pub fn phase(object: &Value) -> &str {
    text(&object["status"]["phase"])
}

pub fn has_ended(object: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&phase(object))
}

pub fn state(vm: &Value) -> &str {
    text(&vm["status"]["printableStatus"])
}

pub fn address(vmi: &Value) -> &str {
    text(&vmi["status"]["interfaces"][0]["ipAddress"])
}

/// A condition's status and reason.
pub fn verdict<'a>(object: &'a Value, kind: &str) -> (&'a str, &'a str) {
    let condition = condition(object, kind);
    (text(&condition["status"]), text(&condition["reason"]))
}

/// The values that something took in a history, without repeats in a row and without the empty one.
pub fn course<'a>(history: &'a [Value], of: impl Fn(&'a Value) -> &'a str) -> Vec<&'a str> {
    let mut values: Vec<_> = history.iter().map(of).filter(|value| !value.is_empty()).collect();
    values.dedup();
    values
}

pub fn eviction_strategy(strategy: &str) -> Value {
    vm_specs::instance(json!({ "evictionStrategy": strategy }))
}

#[track_caller]
pub fn assert_says(object: &Value, kind: &str, words: &str) {
    let condition = condition(object, kind);
    assert!(
        text(&condition["message"]).contains(words),
        "{kind} lacks {words:?}: {condition}"
    );
}

#[track_caller]
pub fn assert_refused(outcome: Result<Value>, words: &str) {
    let answer = outcome.map_or_else(|error| format!("{error:#}"), |_| "it was accepted".into());
    assert!(
        answer.contains("denied the request") && answer.contains(words),
        "not {words:?}: {answer}"
    );
}
