//! KubevirtMachine: one VM, made once, followed by watch and deleted before the finalizer goes.

mod create;
mod decide;
mod evacuation;
mod last_error;
mod member;
mod member_upkeep;
mod metrics;
mod network_data;
mod observe;
mod replacement;
mod ssh;
mod status;
mod straggler;
mod tend;
mod user_data;
mod vanished;

use std::sync::Arc;
use std::time::Instant;

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer};
use capkv_runtime::client::{Client, Error, Key, Result, finalizers};
use capkv_runtime::controller::pass::{Pass, Shared};
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::RwLock;

use crate::connections::placement::Placement;
use crate::context::Context;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::failure_domain;
pub use crate::vm::readiness::terminal;
use create::NameLock;
#[cfg(test)]
pub use decide::Infra;
pub use decide::{Observed, cluster_namespace, is_control_plane};
use decide::{Step, decide};
pub use member::{has_lost_disk, is_member};
pub use observe::{Access, observe};

/// What outlasts a pass. None of it is needed after a restart.
#[derive(Default)]
pub struct Memory {
    /// Keeps one machine from deleting a shared user-data Secret while another starts to use it.
    user_data_locks: Shared<Key, RwLock<()>>,
    /// By Cluster. Held while a machine takes its turn to leave a host, and while a member is restarted.
    pub cluster_locks: Shared<Key, tokio::sync::Mutex<()>>,
    /// By infra namespace and cluster name. Keeps two clusters of one name from both making a first VM there.
    name_locks: Shared<Key, NameLock>,
    /// By the machine's UID.
    machines: Shared<String, Remembered>,
    checks: ssh::Checks,
    departures: straggler::Departures,
    newborns: vanished::Newborns,
}

#[derive(Default)]
struct Remembered {
    last_error: Mutex<Option<String>>,
    eviction_round: Mutex<Option<Box<evacuation::Round>>>,
    last_sync: user_data::LastSync,
    last_report: Mutex<Option<Instant>>,
    tally: metrics::Tally,
}

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(machine) = context.kubevirt_machines.get(&pass, &key) else {
        return match vanished::clean_up(context, &pass, &key).await? {
            Some(next) => Ok(next),
            None => context.memory.departures.keep_vigil(&pass, &key).await,
        };
    };
    context.memory.newborns.review(&machine);
    context.memory.departures.forget_predecessor(&machine);
    if !context.passes_filter(machine.as_ref()) {
        return Ok(Next::Forget);
    }
    let remembered =
        context.memory.machines.get_or_start(&pass, machine.unique_id().into(), Default::default);
    let (mut seen, mut access) = observe(context, &pass, &machine, false).await?;
    if decide(&seen) == Step::Confirm {
        (seen, access) = observe(context, &pass, &machine, true).await?;
    }
    if let Some(access) = &access {
        seen.check = ssh::check(context, &pass, &seen, &access.connection.client).await;
        seen.last_error =
            last_error::follow(context, &pass, &seen, &access.connection, &remembered.last_error);
    }
    Actor { context, pass: &pass, seen: &seen, machine: &machine, access, remembered }
        .perform(decide(&seen))
        .await
}

struct Actor<'a> {
    context: &'a Context<'a>,
    pass: &'a Pass,
    seen: &'a Observed,
    machine: &'a KubevirtMachine,
    access: Option<Access>,
    remembered: Arc<Remembered>,
}

impl Actor<'_> {
    async fn perform(&self, step: Step<'_>) -> Result<Next> {
        let outcome = match step {
            Step::Nothing => Ok(Next::OnChange),
            Step::Confirm => Ok(Next::Retry),
            Step::Halt(halt) => Err(halt),
            Step::Report(verdict) => return self.tend(&verdict).await,
            Step::ReportPaused => {
                self.remembered.tally.set(None);
                self.write_status(status::paused(self.machine, Timestamp::now())).await?;
                Ok(Next::OnChange)
            }
            Step::Claim { placement, user_data } => return self.claim(placement, user_data).await,
            Step::CreateVm { placement, owner, bootstrap_secret } => {
                self.context.memory.newborns.note(self.machine);
                self.create_vm(placement, owner, bootstrap_secret).await
            }
            Step::SetProviderId => {
                let mut patch = json!({ "spec": { "providerID": names::provider_id(self.machine.name()) } });
                if let Some(check) = &self.seen.check {
                    patch["metadata"]["annotations"][annotation::BOOTSTRAP_CHECK] = json!(check.reason);
                }
                let next = self.patch(patch).await?;
                metrics::provisioned(
                    self.machine,
                    self.seen.owner.as_deref().is_some_and(decide::is_control_plane),
                );
                Ok(next)
            }
            Step::DeleteVm(_) | Step::Release(_)
                if self.context.pending_creates.delays_deletion(self.pass, self.machine) =>
            {
                Err(Halt::Watched(Verdict::postponed()))
            }
            Step::DeleteVm(vm) => self.deleted(self.infra()?.delete(vm, DeleteParams::background()).await),
            Step::DeleteVmi(vmi) => self.deleted(self.infra()?.delete(vmi, DeleteParams::background()).await),
            Step::Release(placement) => match self.delete_secrets(placement).await {
                Ok(()) => {
                    let vms = self.access()?.vms.clone();
                    self.context.memory.departures.note(self.machine, &placement.namespace, vms);
                    return self.release().await;
                }
                Err(error) => Err(deletion_failed("the VM's Secrets", &error)),
            },
            Step::Abandon => {
                self.context.events.warning(
                    self.machine,
                    "Abandoned",
                    "Left the VM, which could not be seen",
                );
                return self.release().await;
            }
        };
        match outcome {
            Ok(next) => Ok(next),
            Err(Halt::Loading) => Ok(Next::OnChange),
            Err(Halt::Watched(verdict)) => self.tend(&verdict).await,
            Err(Halt::Unwatched(verdict)) => self.tend(&verdict).await.map(|_| Next::Retry),
        }
    }

    async fn claim(&self, placement: &Placement, user_data: Option<String>) -> Result<Next> {
        if let Some(vm) = self.seen.our_vm() {
            user_data::adopt(self.infra()?, vm, self.machine).await?;
        }
        let mut patch = placement.claim(self.machine, finalizer::MACHINE);
        let annotations = &mut patch["metadata"]["annotations"];
        annotations[annotation::USER_DATA_SECRET] = json!(user_data);
        if self.seen.our_vm().is_none() {
            for (key, value) in failure_domain::record(self.seen.domain()) {
                annotations[key] = json!(value);
            }
        }
        if self.machine.spec.has_network_data() {
            annotations[annotation::NETWORK_DATA_SECRET] =
                json!(names::network_data_secret(self.machine.name()));
        }
        self.patch(patch).await
    }

    fn deleted(&self, outcome: Result<()>) -> std::result::Result<Next, Halt> {
        outcome.map_err(|error| deletion_failed("the VM", &error))?;
        self.context.events.normal(self.machine, "VMDeleted", "Asked KubeVirt to delete the VM");
        Ok(Next::OnChange)
    }

    async fn delete_secrets(&self, placement: &Placement) -> Result<()> {
        let recorded = |key| {
            let name = self.machine.annotation(key).filter(|name| names::is_object_name(name))?;
            Some(Key::new(&placement.namespace, name))
        };
        let user_data = match recorded(annotation::USER_DATA_SECRET) {
            None if placement.refusal.is_none() => self.adopt_leftover(&placement.namespace).await?,
            key => key,
        };
        // A VM that has lost its ownership labels is left alone, and still needs its Secrets.
        let disowned_vm = self.seen.infra.as_ref().ok().and_then(|infra| infra.vm.as_deref());
        if disowned_vm
            .is_some_and(|vm| vm.user_data_secret() == user_data.as_ref().map(|key| key.name.as_str()))
        {
            return Ok(());
        }
        if let Some(key) = recorded(annotation::NETWORK_DATA_SECRET) {
            network_data::delete(self.infra()?, &key, self.machine).await?;
        }
        match user_data {
            Some(key) => self.delete_user_data(&key).await,
            None => Ok(()),
        }
    }

    async fn release_claims(&self) -> Result<()> {
        // A name that is no label value never got as far as a claim.
        if self.machine.annotation(annotation::NETWORK_DATA_SECRET).is_some()
            && names::is_label_value(self.machine.name())
        {
            network_data::release_claims(self.context.client, self.machine).await?;
        }
        Ok(())
    }

    async fn release(&self) -> Result<Next> {
        self.release_claims().await?;
        let remaining = finalizers(self.machine, finalizer::MACHINE, false);
        self.patch(json!({ "metadata": { "finalizers": remaining } })).await?;
        tracing::info!("removed the finalizer");
        Ok(Next::OnChange)
    }

    async fn patch(&self, patch: Value) -> Result<Next> {
        self.context.kubevirt_machines.patch(self.pass, self.machine, patch).await.map(|_| Next::Now)
    }

    async fn attempt<T>(&self, creation: impl Future<Output = Result<T>>) -> Result<T> {
        self.context.pending_creates.track(self.machine, creation).await
    }

    fn access(&self) -> Result<&Access> {
        self.access.as_ref().ok_or_else(|| Error::other("the infra cluster was not observed"))
    }

    fn infra(&self) -> Result<&Client> {
        Ok(&self.access()?.connection.client)
    }
}

fn deletion_failed(what: &str, error: &Error) -> Halt {
    Halt::Unwatched(Verdict::problem("DeletionFailed", format!("Cannot delete {what}: {error}")))
}
