//! In place of KubeVirt 1.9, and of the scheduler and kubelets under it: takes VMs through VMIs to launcher
//! Pods, state by state. What runs inside, if anything, is up to a [`Hypervisor`].
//!
//! Tests bring about failures and delays with [`steer`]. The tests in [`crate::contract`] run against both
//! this and the real KubeVirt.

mod admission;
mod conditions;
mod defaults;
mod devices;
mod eviction;
mod guests;
mod instance;
mod kubelet;
mod launcher;
mod migration;
mod objects;
mod resize;
mod rules;
mod run_strategy;
mod scheduler;
pub mod steer;
mod storage;
mod vm_status;

use std::sync::Arc;

use anyhow::{Result, bail};
use kube::api::DynamicObject;

use super::{Source, Task, control, itself};
use crate::api::Api;
use crate::kinds::{MIGRATION, POD, VM, VMI};
use crate::sandbox;
pub use admission::until_serving;
use guests::Guests;
pub use guests::{Guest, Hypervisor};
pub(super) use objects::MANAGER;
use objects::Objects;

/// On the hosts of a cluster whose launcher Pods the real scheduler places.
pub const REAL_SCHEDULER_LABEL: &str = "lab.test/real-scheduler";
pub const LAUNCHER_LABEL: (&str, &str) = ("kubevirt.io", "virt-launcher");

/// On a VM and on its VMI.
const VM_FINALIZER: &str = "kubevirt.io/virtualMachineControllerFinalize";
const VMI_FINALIZER: &str = "kubevirt.io/foregroundDeleteVirtualMachine";
const MIGRATION_FINALIZER: &str = "kubevirt.io/migrationJobFinalize";

pub fn start(api: &Api, hypervisor: Option<Arc<dyn Hypervisor>>) -> Task {
    let shared = Arc::new((Guests::new(hypervisor), migration::Queue::default()));
    let sources: [Source; 4] = [
        (VM, itself),
        (VMI, itself),
        (POD, launched),
        (MIGRATION, migrated),
    ];
    let api = api.clone();
    Task::new(tokio::spawn(async move {
        // First, so that no VMI is ever without its defaults and its protection.
        if let Err(error) = admission::install(&api.within("")).await {
            return sandbox::log(format!("kubevirt cannot start: {error:#}"));
        }
        let controller = control("kubevirt", &api, &sources, move |api, name| {
            let shared = shared.clone();
            async move { reconcile(Objects::read(api, name).await?, &shared.0, &shared.1).await }
        });
        let _ = controller.await;
    }))
}

/// Lets each part take one step in turn, until none has anything to do.
async fn reconcile(mut objects: Objects, guests: &Guests, queue: &migration::Queue) -> Result<()> {
    loop {
        (objects.has_changed, objects.waits_for) = (false, None);
        let failure = run_strategy::step(&mut objects).await?;
        vm_status::step(&mut objects, failure).await?;
        kubelet::step(&mut objects, guests).await?;
        instance::step(&mut objects, guests).await?;
        eviction::step(&mut objects).await?;
        resize::step(&mut objects).await?;
        migration::step(&mut objects, queue).await?;
        match &objects.waits_for {
            _ if objects.has_changed => {}
            Some(what) => bail!("waiting for {what}"),
            None => return Ok(()),
        }
    }
}

fn launched(pod: &DynamicObject) -> Option<String> {
    pod.metadata
        .annotations
        .as_ref()?
        .get(launcher::VMI_ANNOTATION)
        .cloned()
}

fn migrated(migration: &DynamicObject) -> Option<String> {
    migration.data["spec"]["vmiName"].as_str().map(Into::into)
}
