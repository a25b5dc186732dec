//! Switches guests on and off, if there is a [`Hypervisor`] to run them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;

use super::objects::Objects;
use super::{devices, storage};
use crate::api::{decode, items, text};
use crate::kinds::SECRET;
use crate::network::Host;
use crate::sandbox;
use crate::stand_in::Task;

pub struct Guest {
    pub hostname: String,
    pub user_data: Vec<u8>,
    /// What its root disk was made from.
    pub image: String,
    /// Names the root disk, if that outlives the VMI.
    pub persistent_disk: Option<String>,
    pub host: Arc<Host>,
}

pub trait Hypervisor: Send + Sync {
    /// Runs the guest. Dropping the future switches it off.
    fn run(self: Arc<Self>, guest: Guest) -> BoxFuture<'static, Result<()>>;

    /// How long a guest goes on after it is asked to stop.
    fn shutdown_time(&self) -> Duration {
        Duration::ZERO
    }
}

/// A guest's network namespace, and the task that runs it.
type Running = (Arc<Host>, Task);

pub struct Guests {
    hypervisor: Option<Arc<dyn Hypervisor>>,
    /// By namespace and name.
    running: Mutex<HashMap<(String, String), Running>>,
}

impl Guests {
    pub fn new(hypervisor: Option<Arc<dyn Hypervisor>>) -> Self {
        Self {
            hypervisor,
            running: Mutex::default(),
        }
    }

    pub fn really_run(&self) -> bool {
        self.hypervisor.is_some()
    }

    /// Does nothing if the guest is on already.
    pub async fn switch_on(&self, objects: &Objects, vmi: &Value, address: &str) -> Result<()> {
        let Some(hypervisor) = self.hypervisor.clone() else {
            return Ok(());
        };
        let (hostname, boot_volume) = (devices::hostname(vmi), devices::boot_volume(vmi));
        if self.running.lock().contains_key(&key(objects)) {
            return Ok(());
        }
        // KubeVirt calls such a VMI Running and Ready all the same.
        if boot_volume.is_null() || devices::cloud_init(boot_volume).is_some() {
            sandbox::log(format!("guest {hostname} has nothing to boot on its first disk"));
            return Ok(());
        }
        let source = items(&vmi["spec"]["volumes"])
            .iter()
            .find_map(devices::cloud_init);
        let user_data = match source.and_then(|source| source["secretRef"]["name"].as_str()) {
            Some(secret) => decode(&objects.api.get(SECRET, secret).await?["data"]["userdata"])?,
            None => Vec::new(),
        };
        let vm_uid = text(&vmi["metadata"]["ownerReferences"][0]["uid"]);
        let host = Arc::new(Host::attach(address.parse()?).await?);
        let guest = hypervisor.run(Guest {
            hostname: hostname.clone(),
            user_data,
            image: storage::image_of(&objects.api, boot_volume).await?,
            persistent_disk: storage::claim_of(boot_volume).map(|_| vm_uid.into()),
            host: host.clone(),
        });
        let task =
            tokio::spawn(async move { sandbox::log(format!("guest {hostname} ended: {:?}", guest.await)) });
        self.running.lock().insert(key(objects), (host, Task::new(task)));
        Ok(())
    }

    /// As in a real guest, its programs end before its network does, so their connections are closed.
    pub async fn shut_down(&self, objects: &Objects) {
        let guest = self.running.lock().remove(&key(objects));
        if let (Some((_network, programs)), Some(hypervisor)) = (guest, &self.hypervisor) {
            tokio::time::sleep(hypervisor.shutdown_time()).await;
            drop(programs);
            tokio::time::sleep(hypervisor.shutdown_time() / 2).await;
        }
    }

    /// As in a crash, its connections fall silent.
    pub fn switch_off(&self, objects: &Objects) {
        let guest = self.running.lock().remove(&key(objects));
        guest.inspect(|(network, _)| network.unplug());
    }
}

fn key(objects: &Objects) -> (String, String) {
    (objects.api.namespace.clone(), objects.name.clone())
}
