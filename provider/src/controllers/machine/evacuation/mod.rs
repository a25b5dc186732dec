//! Gets a VM with evictionStrategy External off a host that is being drained.

mod decide;
mod observe;
mod pods;
mod turn;

use std::time::{Duration, Instant};

use capkv_api::departure::may_lose_data;
use capkv_api::kubevirt::{VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::node::Node;
use capkv_api::workload::Pod;
use capkv_runtime::client::{Error, Key, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Resource;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::decide::Observed;
use super::observe::Tenant;
use super::{Actor, member};
use crate::status::verdict::Verdict;
use crate::vm::control_plane;
use decide::{Plan, Step};
pub use pods::Round;

/// A tenant that has stopped answering must not keep a worker.
const TENANT_PATIENCE: Duration = Duration::from_secs(3);
const EVICTIONS_AT_ONCE: usize = 16;

pub enum Progress {
    /// Something was changed, and another pass is due.
    Stepped,
    Resting(Option<Verdict>),
    Retrying(Verdict),
}

pub fn concerns(seen: &Observed) -> bool {
    let mut marks = decide::PROGRESS.into_iter().chain([annotation::NODE_CORDONED]);
    seen.our_vmi().is_some_and(|vmi| vmi.host_to_leave().is_some())
        || seen.machine.label(label::EVACUATING).is_some()
        || marks.any(|key| seen.machine.annotation(key).is_some())
}

impl Actor<'_> {
    pub(super) async fn evacuate(&self, plan: Plan, tenant: Option<&Tenant>) -> Result<Progress> {
        if let Some(deadline) = plan.deadline {
            self.pass
                .wake_after(Timestamp::now().duration_until(deadline).try_into().unwrap_or(TENANT_PATIENCE));
        }
        let vmi = || self.seen.our_vmi().ok_or_else(|| Error::other("the VM has no instance"));
        let node = || {
            tenant
                .and_then(|it| Some((it, self.own_node(it)?)))
                .ok_or_else(|| Error::other("there is no Node"))
        };
        let (action, outcome) = match plan.step {
            Step::Rest => return Ok(Progress::Resting(plan.verdict)),
            Step::Record(annotations) => return self.record(annotations).await,
            Step::TakeTurn => return self.take_turn().await,
            Step::EndTurn => return self.end_turn().await,
            Step::Cordon => ("cordon the Node", self.set_cordon(node()?, true).await),
            Step::Uncordon => ("uncordon the Node", self.set_cordon(node()?, false).await),
            Step::Evict => ("evict every Pod", self.evict(node()?).await),
            Step::AbortMigration => ("abort the migration", self.abort_migration().await),
            Step::Restart => ("restart the VM", self.restart(vmi()?).await),
            Step::Migrate => match self.start_migration(vmi()?).await {
                Err(error) if error.is_forbidden() => {
                    self.context.events.warning(
                        self.machine,
                        "MigrationRefused",
                        &format!("Draining instead: {error}"),
                    );
                    return self.record(json!({ annotation::MIGRATION_DEADLINE: Timestamp::now() })).await;
                }
                outcome => ("start the migration", outcome),
            },
        };
        match outcome {
            Ok(true) => Ok(Progress::Stepped),
            Ok(false) => Ok(Progress::Resting(plan.verdict)),
            Err(error) => {
                let verdict = plan
                    .verdict
                    .unwrap_or_else(|| Verdict::problem("UncordonFailed", "The VM has left its host"));
                Ok(Progress::Retrying(Verdict {
                    message: format!("{}. Cannot {action} yet: {error}", verdict.message),
                    ..verdict
                }))
            }
        }
    }

    async fn record(&self, annotations: Value) -> Result<Progress> {
        self.patch(json!({ "metadata": { "annotations": annotations } })).await.map(|_| Progress::Stepped)
    }

    /// Reads the others live, because the cache may lack a write whose reply was lost.
    async fn take_turn(&self) -> Result<Progress> {
        let Self { context, pass, machine, seen, .. } = *self;
        let cluster = Key::new(machine.ns(), seen.cluster.as_deref().map_or(machine.name(), Meta::name));
        let lock = context.memory.cluster_locks.get_or_start(pass, cluster.clone(), Default::default);
        let _alone = lock.lock().await;
        let selector = format!("{}={}", label::EVACUATING, cluster.name);
        let holders = context.client.list::<KubevirtMachine>(&cluster.namespace, &selector).await?;
        if let Some(holder) = holders.iter().find(|holder| holder.name() != machine.name()) {
            let message = format!("Waiting to leave its host: it is the turn of {}", holder.name());
            return Ok(Progress::Retrying(Verdict::waiting("EvacuationQueued", message)));
        }
        let patch = json!({ "metadata": { "labels": { label::EVACUATING: cluster.name } } });
        self.patch(patch).await.map(|_| Progress::Stepped)
    }

    async fn end_turn(&self) -> Result<Progress> {
        *self.remembered.eviction_round.lock() = None;
        let metadata = json!({ "labels": { label::EVACUATING: null }, "annotations": { annotation::DRAIN_DEADLINE: null } });
        self.patch(json!({ "metadata": metadata })).await.map(|_| Progress::Stepped)
    }

    // Each action returns whether another pass is due at once.

    async fn start_migration(&self, vmi: &VirtualMachineInstance) -> Result<bool> {
        let Some(key) = self.migration_key() else { return Ok(false) };
        let labels =
            json!({ label::MACHINE_NAME: self.machine.name(), label::MACHINE_NAMESPACE: self.machine.ns() });
        let migration = json!({
            "apiVersion": VirtualMachineInstanceMigration::api_version(&()),
            "kind": VirtualMachineInstanceMigration::kind(&()),
            "metadata": { "name": key.name, "labels": labels, "ownerReferences": [vmi.owner_ref(&())] },
            "spec": { "vmiName": vmi.name() },
        });
        match self
            .access()?
            .connection
            .migrations(self.pass, &key.namespace)
            .create(self.pass, &key.namespace, &migration)
            .await
        {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(false),
        }
    }

    async fn abort_migration(&self) -> Result<bool> {
        if let Some(migration) = self.migration().await? {
            match self.infra()?.delete(migration.as_ref(), DeleteParams::background()).await {
                Ok(()) => self.context.events.warning(
                    self.machine,
                    "MigrationTimedOut",
                    "Gave up the migration; draining instead",
                ),
                Err(error) if !error.is_forbidden() => return Err(error),
                // Without the right to abort it, the migration is forgotten instead.
                Err(_) => {
                    return self
                        .record(json!({ annotation::MIGRATION_DEADLINE: Timestamp::UNIX_EPOCH }))
                        .await
                        .map(|_| true);
                }
            }
        }
        Ok(false)
    }

    async fn set_cordon(&self, (tenant, node): (&Tenant, &Node), cordoned: bool) -> Result<bool> {
        let patch = json!({ "spec": { "unschedulable": cordoned.then_some(true) } });
        promptly(tenant.nodes.patch(self.pass, node, patch)).await?;
        let reason = if cordoned { "Cordoned" } else { "Uncordoned" };
        self.context.events.normal(self.machine, reason, &format!("{reason} Node {}", node.name()));
        Ok(true)
    }

    async fn evict(&self, (tenant, node): (&Tenant, &Node)) -> Result<bool> {
        let Some(remaining) = self.remaining_pods(tenant, node).await? else { return Ok(false) };
        let due: Vec<&Pod> = {
            let (mut round, now) = (self.remembered.eviction_round.lock(), Instant::now());
            round.take_if(|round| round.time_left(now).is_none());
            let round = round.get_or_insert_with(|| Box::new(Round::begin(&remaining, now)));
            self.pass.wake_after(round.time_left(now).unwrap_or_default());
            remaining.due().filter(|pod| round.includes(pod)).collect()
        };
        let evictions = stream::iter(due).map(|pod| async move {
            let evicted = tenant.connection.client.evict(pod).await;
            evicted.map_err(|error| Error::other(format!("{}: {error}", Key::of(pod))))
        });
        let all =
            async { evictions.buffered(EVICTIONS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect() };
        promptly(all).await.map(|()| false)
    }

    /// The precondition keeps a VM that has just finished migrating from being restarted all the same.
    async fn restart(&self, vmi: &VirtualMachineInstance) -> Result<bool> {
        let Self { context, pass, machine, seen, .. } = *self;
        match seen.cluster.as_deref().filter(|_| member::is_member(seen) && !may_lose_data(machine)) {
            Some(cluster) => {
                control_plane::restart_member(context, pass, cluster, self.infra()?, vmi).await?
            }
            None => self.infra()?.delete_unchanged(vmi, DeleteParams::background()).await?,
        }
        let host = vmi.host().unwrap_or_default();
        context.events.normal(
            machine,
            "VMRestarted",
            &format!("Asked KubeVirt to restart the VM off host {host}"),
        );
        Ok(false)
    }
}

pub async fn promptly<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TENANT_PATIENCE, call)
        .await
        .map_err(|_| Error::other("the tenant is slow to answer"))?
}
