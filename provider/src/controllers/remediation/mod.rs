//! KubevirtRemediation: restarts an unhealthy Machine's VM, and hands the Machine back if that fails.

mod decide;

use capkv_api::capi::is_paused;
use capkv_api::capi::{self, MachineHealth};
use capkv_api::condition::{self, Condition, READY, Truth};
use capkv_api::departure::may_lose_data;
use capkv_api::meta::Meta;
use capkv_api::remediation::{KubevirtRemediation, KubevirtRemediationStatus};
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::DeleteParams;
use serde_json::json;

use crate::context::Context;
use crate::controllers::machine::{is_member, observe};
use crate::status::pause;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::control_plane::{self, ControlPlane};
use decide::{Step, decide};

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(remediation) = context.remediations.get(&pass, &key).filter(|it| !it.is_deleting()) else {
        return Ok(Next::Forget);
    };
    let beside = |name: &str| Key::new(&key.namespace, name);
    let owner = capi::owner(remediation.as_ref(), "Machine")
        .and_then(|name| context.machines.get(&pass, &beside(name)));
    let owner = owner.filter(|it| !it.is_deleting() && it.spec.infrastructure_ref.kind == "KubevirtMachine");
    let machine = owner
        .as_ref()
        .and_then(|it| context.kubevirt_machines.get(&pass, &beside(&it.spec.infrastructure_ref.name)));
    let machine = machine.filter(|it| !it.is_deleting() && context.passes_filter(it.as_ref()));
    let mut status = remediation.status.clone().unwrap_or_default();
    let is_over = condition::find(&status.conditions, READY).is_some_and(|it| it.status == Truth::True);
    let (Some(owner), Some(machine), false) = (owner, machine, is_over) else { return Ok(Next::OnChange) };

    let (seen, access) = observe(context, &pass, &machine, true).await?;
    if is_paused(machine.as_ref(), seen.cluster.as_deref()) || is_paused(remediation.as_ref(), None) {
        return report(context, &pass, &remediation, status, None).await.map(|()| Next::OnChange);
    }
    let is_protected = is_member(&seen) && !may_lose_data(machine.as_ref());
    let members_cluster = seen.cluster.as_deref().filter(|_| is_protected);
    let control_plane = match members_cluster {
        Some(cluster) => Some(control_plane::observe(context, &pass, cluster, false).await?),
        None => is_protected.then(ControlPlane::default),
    };
    let quorum = control_plane.map(|control_plane| control_plane.quorum(machine.name()));
    let now = Timestamp::now();
    let restarting = |status: &KubevirtRemediationStatus| {
        let count = status.retry_count.unwrap_or(0);
        let message = match status.restarted_instance_uid {
            Some(_) => format!("Restart {count} of the VM; waiting for the Machine to be healthy"),
            None => format!("Try {count} found the VM off; waiting for KubeVirt to start it"),
        };
        Verdict::waiting("Restarting", message)
    };
    let (verdict, next) = match (decide(&remediation, &seen, quorum, now), access) {
        (Step::Halt(Halt::Loading), _) | (Step::Restart(_), None) => return Ok(Next::OnChange),
        (Step::Halt(Halt::Watched(verdict)), _) => (verdict, Next::OnChange),
        (Step::Halt(Halt::Unwatched(verdict)), _) => (verdict, Next::Retry),
        (Step::Count, _) => {
            status.retry_count = Some(status.retry_count.unwrap_or(0).saturating_add(1));
            status.last_remediated = Some(Time(now));
            status.restarted_instance_uid = seen.our_vmi().map(|vmi| vmi.unique_id().into());
            (restarting(&status), Next::Now)
        }
        (Step::Restart(vmi), Some(access)) => {
            let infra = &access.connection.client;
            let restarted = match members_cluster {
                Some(cluster) => control_plane::restart_member(context, &pass, cluster, infra, vmi).await,
                None => infra.delete(vmi, DeleteParams::background()).await,
            };
            match restarted {
                Ok(()) => {
                    context.events.normal(
                        machine.as_ref(),
                        "VMRestarted",
                        "Asked KubeVirt to restart the unhealthy VM",
                    );
                    (restarting(&status), Next::Now)
                }
                Err(error) => (
                    Verdict::problem("RestartFailed", format!("Cannot restart the VM: {error}")),
                    Next::Retry,
                ),
            }
        }
        (Step::WaitUntil(deadline), _) => {
            pass.wake_after(now.duration_until(deadline).unsigned_abs());
            (restarting(&status), Next::OnChange)
        }
        (Step::HandBack(cause), _) => {
            hand_back(context, &Key::of(owner.as_ref()), cause).await?;
            (
                Verdict::good("HandedBack", format!("{cause}, so the Machine's owner is to replace it")),
                Next::OnChange,
            )
        }
    };
    report(context, &pass, &remediation, status, Some(&verdict)).await.map(|()| next)
}

/// Sets the condition that a MachineHealthCheck with no remediation template would have set.
async fn hand_back(context: &Context<'_>, machine: &Key, cause: &str) -> Result<()> {
    let Some(machine) = context.client.get::<MachineHealth>(machine).await? else { return Ok(()) };
    let request = Condition::new("OwnerRemediated", Truth::False, "WaitingForRemediation", cause);
    let stored = machine.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = condition::merge(stored, [request], machine.metadata.generation, Timestamp::now());
    context.client.patch_status(&machine, json!({ "conditions": conditions })).await.map(drop)
}

/// Without a verdict the remediation is paused.
async fn report(
    context: &Context<'_>,
    pass: &Pass,
    remediation: &KubevirtRemediation,
    mut status: KubevirtRemediationStatus,
    verdict: Option<&Verdict>,
) -> Result<()> {
    let before = std::mem::take(&mut status.conditions);
    let fresh =
        verdict.map(|it| it.condition(READY)).into_iter().chain([pause::condition(verdict.is_none())]);
    status.conditions = condition::merge(&before, fresh, remediation.metadata.generation, Timestamp::now());
    if remediation.status.as_ref() != Some(&status) {
        context.remediations.patch_status(pass, remediation, json!(status)).await?;
    }
    verdict.inspect(|it| it.announce(READY, &context.events, remediation, &before));
    Ok(())
}
