//! Deletes a VM whose creation arrives after its machine has gone.
//!
//! One that a slow network or a frozen former leader held up for longer than a deletion waits for it still
//! succeeds. Only a VM that names the departed machine's UID is touched.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use kube::api::DeleteParams;
use parking_lot::Mutex;

const VIGIL: Duration = Duration::from_secs(300);

/// By the machine's key.
#[derive(Default)]
pub struct Departures(Mutex<HashMap<Key, Arc<Departure>>>);

struct Departure {
    uid: String,
    vm: Key,
    vms: Arc<Cache<VirtualMachine>>,
    at: Instant,
}

impl Departures {
    pub fn note(&self, machine: &KubevirtMachine, namespace: &str, vms: Arc<Cache<VirtualMachine>>) {
        let (uid, vm) = (machine.unique_id().into(), Key::new(namespace, machine.name()));
        self.0.lock().insert(Key::of(machine), Arc::new(Departure { uid, vm, vms, at: Instant::now() }));
    }

    /// The pass over a machine that does not exist.
    pub async fn keep_vigil(&self, pass: &Pass, machine: &Key) -> Result<Next> {
        let departure = self.0.lock().get(machine).cloned();
        let Some((left, departure)) =
            departure.and_then(|it| Some((VIGIL.checked_sub(it.at.elapsed())?, it)))
        else {
            self.0.lock().remove(machine);
            return Ok(Next::Forget);
        };
        pass.wake_after(left);
        let Departure { uid, vm, vms, .. } = departure.as_ref();
        if vms.get(pass, vm).is_some_and(|vm| !vm.is_deleting())
            && let Some(late) = vms.get_live(pass, vm).await?
            && late.annotation(annotation::MADE_FOR) == Some(uid)
        {
            vms.client().delete(late.as_ref(), DeleteParams::background()).await?;
            tracing::warn!(vm = vm.to_string(), "deleted a VM that was made after its machine had gone");
        }
        Ok(Next::OnChange)
    }

    /// A successor of the same name takes over whatever VM arrives.
    pub fn forget_predecessor(&self, machine: &KubevirtMachine) {
        let (mut all, key) = (self.0.lock(), Key::of(machine));
        if all.get(&key).is_some_and(|it| it.uid != machine.unique_id()) {
            all.remove(&key);
        }
    }
}
