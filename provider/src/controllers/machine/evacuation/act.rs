//! Performs one action of an evacuation.

use std::time::Instant;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::node::NodeSpecPatch;
use capkv_api::workload::Pod;
use capkv_runtime::client::{Error, Key, Patch, Result, selector};
use capkv_runtime::controller::actions::Outcome;
use futures::{StreamExt, stream};
use kube::api::DeleteParams;

use super::decide::{self, Action};
use super::facts::Subjects;
use super::pods::Round;
use crate::connections::tenant::with_tenant_timeout;
use crate::controllers::machine::migration;
use crate::controllers::machine::scope::Scope;
use crate::status::{Failure, Reason, Verdict};
use crate::vm::control_plane;

const EVICTIONS_AT_ONCE: usize = 16;

/// `verdict` is what the condition was to say, to which a failure is added.
pub async fn act(
    scope: &Scope<'_>,
    action: &Action,
    subjects: &Subjects,
    verdict: Option<&Verdict>,
) -> std::result::Result<Outcome, Failure> {
    let (purpose, outcome) = match action {
        Action::Record(patch) => return Ok(scope.patch_machine(patch).await?),
        Action::TakeTurn => return take_turn(scope).await,
        Action::EndTurn => return Ok(end_turn(scope).await?),
        Action::Migrate => ("start the migration", start_migration(scope).await),
        Action::AbortMigration => ("abort the migration", abort_migration(scope, subjects).await),
        Action::Cordon => ("cordon the Node", set_cordon(scope, subjects, true).await),
        Action::Uncordon => ("uncordon the Node", set_cordon(scope, subjects, false).await),
        Action::Evict => ("evict every Pod", evict(scope, subjects).await),
        Action::Restart => ("restart the VM", restart(scope).await),
    };
    outcome.map_err(|error| {
        let planned = verdict.cloned();
        let mut verdict =
            planned.unwrap_or_else(|| Verdict::problem(Reason::UncordonFailed, "The VM has left its host"));
        verdict.message = format!("{}. Cannot {purpose} yet: {error}", verdict.message);
        if error.is_too_many_requests() || error.is_conflict() {
            Failure::Deferred(verdict)
        } else {
            verdict.into()
        }
    })
}

/// Reads the others live, because the cache may lack a write whose reply was lost.
async fn take_turn(scope: &Scope<'_>) -> std::result::Result<Outcome, Failure> {
    let machine = scope.machine();
    let cluster = scope.seen.cluster.as_deref().map_or(machine.name(), Meta::name);
    let _lock = scope
        .context
        .lock_cluster(scope.pass, Key::new(machine.ns(), cluster))
        .await;
    let labels = selector([(label::EVACUATING, Some(cluster))]);
    let holders = scope
        .context
        .client
        .list::<KubevirtMachine>(machine.ns(), &labels)
        .await?;
    if let Some(holder) = holders.iter().find(|holder| holder.name() != machine.name()) {
        let message = format!("Waiting to leave its host: it is the turn of {}", holder.name());
        return Err(Failure::Deferred(Verdict::waiting(
            Reason::EvacuationQueued,
            message,
        )));
    }
    Ok(scope
        .patch_machine(&Patch::new().label(label::EVACUATING, cluster))
        .await?)
}

async fn end_turn(scope: &Scope<'_>) -> Result<Outcome> {
    *scope.machine_state.eviction_round.lock() = None;
    scope
        .patch_machine(
            &Patch::new()
                .label(label::EVACUATING, None)
                .annotation(annotation::DRAIN_DEADLINE, None),
        )
        .await
}

async fn start_migration(scope: &Scope<'_>) -> Result<Outcome> {
    let machine = scope.machine();
    let vmi = instance(scope)?;
    let Some(key) = decide::migration_key(&scope.seen) else {
        return Ok(Outcome::Settled);
    };
    match migration::start(scope, vmi, &key).await {
        Err(error) if error.is_forbidden() => {
            scope.context.warn(
                machine,
                Reason::MigrationRefused,
                &format!("Draining instead: {error}"),
            );
            scope.patch_machine(&decide::give_up_migration()).await
        }
        started => started.map(|()| Outcome::Settled),
    }
}

async fn abort_migration(scope: &Scope<'_>, subjects: &Subjects) -> Result<Outcome> {
    let Some(migration) = subjects.migration.as_deref() else {
        return Ok(Outcome::Settled);
    };
    match scope
        .infra_client()?
        .delete(migration, DeleteParams::background())
        .await
    {
        Ok(()) => {
            scope.context.warn(
                scope.machine(),
                Reason::MigrationTimedOut,
                "Gave up the migration; draining instead",
            );
            Ok(Outcome::Settled)
        }
        Err(error) if error.is_forbidden() => scope.patch_machine(&decide::give_up_migration()).await,
        Err(error) => Err(error),
    }
}

async fn set_cordon(scope: &Scope<'_>, subjects: &Subjects, is_cordoned: bool) -> Result<Outcome> {
    let node = subjects
        .node
        .as_deref()
        .ok_or_else(|| Error::other("there is no Node"))?;
    let patch = Patch::new().spec(NodeSpecPatch {
        unschedulable: Some(is_cordoned),
        ..NodeSpecPatch::default()
    });
    with_tenant_timeout(scope.tenant()?.nodes.merge(scope.pass, node, &patch)).await?;
    let reason = if is_cordoned {
        Reason::Cordoned
    } else {
        Reason::Uncordoned
    };
    scope.context.tell(
        scope.machine(),
        reason,
        &format!("{} Node {}", reason.as_str(), node.name()),
    );
    Ok(Outcome::Changed)
}

async fn evict(scope: &Scope<'_>, subjects: &Subjects) -> Result<Outcome> {
    let Some(remaining) = &subjects.pods else {
        return Ok(Outcome::Settled);
    };
    let remaining = remaining.as_ref().map_err(Clone::clone)?;
    let due: Vec<&Pod> = {
        let now = Instant::now();
        let mut round = scope.machine_state.eviction_round.lock();
        round.take_if(|round| round.time_left(now).is_none());
        let round = round.get_or_insert_with(|| Round::begin(remaining, now));
        scope.pass.wake_after(round.time_left(now).unwrap_or_default());
        remaining.due().filter(|pod| round.includes(pod)).collect()
    };
    let client = &scope.tenant()?.connection.client;
    let evictions = stream::iter(due)
        .map(async |pod| client.evict(pod).await.map_err(|error| error.about(Key::of(pod))))
        .buffered(EVICTIONS_AT_ONCE);
    // Every Pod is tried before the first refusal is told.
    let all = async {
        evictions
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect::<Result<()>>()
    };
    with_tenant_timeout(all).await?;
    Ok(Outcome::Settled)
}

async fn restart(scope: &Scope<'_>) -> Result<Outcome> {
    let vmi = instance(scope)?;
    control_plane::restart_vm(scope.context, scope.pass, &scope.seen, scope.infra_client()?, vmi).await?;
    let message = format!(
        "Asked KubeVirt to restart the VM off host {}",
        vmi.host().unwrap_or_default()
    );
    scope.context.tell(scope.machine(), Reason::VMRestarted, &message);
    Ok(Outcome::Settled)
}

fn instance<'a>(scope: &'a Scope<'_>) -> Result<&'a VirtualMachineInstance> {
    scope
        .seen
        .our_vmi()
        .ok_or_else(|| Error::other("the VM has no instance"))
}
