//! The machines that could leave an orphan: those whose VM was just made, and those that have just been let go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::capi::is_paused;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_runtime::client::Key;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ObjectMeta;
use parking_lot::Mutex;

use crate::connections::placement::Placement;
use crate::vm::look_up::InfraClients;

/// No API server spends longer on one deletion.
const DELETE_RACE_WINDOW: Duration = Duration::from_secs(60);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(600);
const LATE_VM_WINDOW: Duration = Duration::from_secs(300);

/// By the machine's key.
#[derive(Default)]
pub struct RecentMachines(Mutex<HashMap<Key, Record>>);

#[derive(Clone)]
pub struct Record {
    pub machine: Arc<KubevirtMachine>,
    pub phase: Phase,
    pub until: Instant,
}

#[derive(Clone)]
pub enum Phase {
    /// Its VM is being made, and it has never been provisioned, paused or seen to be deleting.
    Creating,
    /// It then went, in spite of its finalizer.
    Vanished,
    /// We have cleaned up after it, in this place.
    Released(Placement, InfraClients),
}

impl RecentMachines {
    pub fn note_creation(&self, machine: Arc<KubevirtMachine>) {
        self.insert(machine, Phase::Creating, DELETE_RACE_WINDOW);
    }

    pub fn note_release(&self, machine: &KubevirtMachine, placement: Placement, infra: InfraClients) {
        let ObjectMeta {
            name, namespace, uid, ..
        } = machine.metadata.clone();
        let metadata = ObjectMeta {
            name,
            namespace,
            uid,
            ..ObjectMeta::default()
        };
        let identity = Arc::new(KubevirtMachine {
            metadata,
            ..KubevirtMachine::default()
        });
        self.insert(identity, Phase::Released(placement, infra), LATE_VM_WINDOW);
    }

    fn insert(&self, machine: Arc<KubevirtMachine>, phase: Phase, window: Duration) {
        let now = Instant::now();
        let mut records = self.0.lock();
        if records.len() == records.capacity() {
            records.retain(|_, record| record.until > now);
        }
        records.insert(
            Key::of(machine.as_ref()),
            Record {
                machine,
                phase,
                until: now + window,
            },
        );
    }

    /// Drops the record that this existing machine outdates. A successor of the same name takes over any VM.
    pub fn review(&self, machine: &KubevirtMachine) {
        let key = Key::of(machine);
        let is_past_creation = machine.is_provisioned() || machine.is_deleting() || is_paused(machine, None);
        let is_outdated = |record: &Record| {
            record.machine.unique_id() != machine.unique_id()
                || (is_past_creation && !matches!(record.phase, Phase::Released(..)))
        };
        if self.0.lock().get(&key).is_some_and(is_outdated) {
            self.forget(&key);
        }
    }

    /// The record of a machine that the cache no longer has, unless it has expired.
    pub fn missing(&self, key: &Key) -> Option<Record> {
        let now = Instant::now();
        let mut records = self.0.lock();
        let mut record = records.remove(key).filter(|record| record.until > now)?;
        if matches!(record.phase, Phase::Creating) {
            // From here on it is treated as it would be if its finalizer had held.
            Arc::make_mut(&mut record.machine).metadata.deletion_timestamp = Some(Time(Timestamp::now()));
            record.phase = Phase::Vanished;
            record.until = now + CLEANUP_TIMEOUT;
        }
        records.insert(key.clone(), record.clone());
        Some(record)
    }

    pub fn forget(&self, key: &Key) {
        self.0.lock().remove(key);
    }
}
