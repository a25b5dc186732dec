//! Cleans up after a machine that went in spite of its finalizer.
//!
//! An API server that has begun to delete an object finishes even if a finalizer is added meanwhile, and by
//! then its Secrets and VM may have been made. Only a machine that was never provisioned, paused or seen to be
//! deleting, and whose VM we were making a moment ago, is taken for such a one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::capi::is_paused;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use serde_json::json;

use super::decide::{Step, decide};
use super::{Actor, observe};
use crate::context::Context;

/// No API server spends longer on one request.
const INFANCY: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Newborns(Mutex<HashMap<Key, Newborn>>);

struct Newborn {
    uid: String,
    /// The machine when we last tried to make its VM. Text takes a quarter of the memory.
    json: Box<str>,
    matters_until: Instant,
    has_vanished: bool,
}

impl Newborns {
    pub fn note(&self, machine: &KubevirtMachine) {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() == all.capacity() {
            all.retain(|_, it| it.matters_until > now);
        }
        let json = json!({ "metadata": machine.metadata, "spec": machine.spec }).to_string().as_str().into();
        let uid = machine.unique_id().into();
        all.insert(
            Key::of(machine),
            Newborn { uid, json, matters_until: now + INFANCY, has_vanished: false },
        );
    }

    pub fn review(&self, machine: &KubevirtMachine) {
        let (mut all, key) = (self.0.lock(), Key::of(machine));
        let is_successor = all.get(&key).is_some_and(|noted| noted.uid != machine.unique_id());
        if is_successor || machine.is_provisioned() || machine.is_deleting() || is_paused(machine, None) {
            all.remove(&key);
        }
    }

    /// The machine as it would be if its finalizer had held.
    fn ghost(&self, key: &Key) -> Option<Arc<KubevirtMachine>> {
        let (mut all, now) = (self.0.lock(), Instant::now());
        let noted = all.get_mut(key).filter(|it| it.matters_until > now)?;
        if !std::mem::replace(&mut noted.has_vanished, true) {
            noted.matters_until = now + PATIENCE;
        }
        let mut machine: KubevirtMachine = serde_json::from_str(&noted.json).ok()?;
        machine.metadata.deletion_timestamp = Some(Time(Timestamp::now()));
        Some(Arc::new(machine))
    }
}

/// Returns `None` once there is nothing to do.
pub async fn clean_up(context: &Context<'_>, pass: &Pass, key: &Key) -> Result<Option<Next>> {
    let Some(machine) = context.memory.newborns.ghost(key) else { return Ok(None) };
    if context.kubevirt_machines.get_live(pass, key).await?.is_none() {
        if context.pending_creates.delays_deletion(pass, machine.as_ref()) {
            return Ok(Some(Next::OnChange));
        }
        let (seen, access) = observe(context, pass, &machine, true).await?;
        let actor =
            Actor { context, pass, seen: &seen, machine: &machine, access, remembered: Arc::default() };
        match decide(&seen) {
            Step::DeleteVm(vm) if vm.annotation(annotation::MADE_FOR) == Some(machine.unique_id()) => {
                actor.infra()?.delete(vm, DeleteParams::background()).await?;
                return Ok(Some(Next::Retry));
            }
            Step::DeleteVmi(_) | Step::Report(_) | Step::Halt(_) => return Ok(Some(Next::Retry)),
            Step::Release(placement) => {
                actor.delete_secrets(placement).await?;
                actor.release_claims().await?;
                context.memory.departures.note(&machine, &placement.namespace, actor.access()?.vms.clone());
                tracing::warn!("cleaned up after a machine that went in spite of its finalizer");
            }
            _ => {}
        }
    }
    context.memory.newborns.0.lock().remove(key);
    Ok(None)
}
