//! KubevirtRemediation: restarts an unhealthy Machine's VM, and hands the Machine back if that fails.

mod decide;

use std::sync::Arc;

use capkv_api::capi::{self, MachineHealth, is_paused};
use capkv_api::condition::{self, Condition, READY, Truth};
use capkv_api::meta::Meta;
use capkv_api::remediation::KubevirtRemediation;
use capkv_runtime::client::{self, Error, Key};
use capkv_runtime::controller::actions::{Outcome, Performed};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use serde::Serialize;

use crate::connections::target::Source;
use crate::context::Context;
use crate::status::{Failure, Reason, Verdict, conclude, pause};
use crate::vm::control_plane::{self, ControlPlane};
use crate::vm::look_up::{InfraClients, look_up};
use crate::vm::member;
use decide::{Action, Facts, Plan, decide};

/// The part of a Machine's status that is written.
#[derive(Serialize)]
struct Conditions {
    conditions: Vec<Condition>,
}

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> client::Result<Next> {
    let remediation = match context.remediations.get(&pass, &key) {
        Some(remediation) if !remediation.is_deleting() => remediation,
        _ => return Ok(Next::Forget),
    };
    let Some((facts, infra)) = observe(context, &pass, remediation).await? else {
        return Ok(Next::OnChange);
    };
    let plan = decide(&facts);
    let performed = plan
        .actions
        .perform(async |action| act(context, &pass, &facts, infra.as_ref(), action).await)
        .await;
    report(context, &pass, &facts, &plan, &performed).await?.next()
}

/// `None` if the remediation is over, or is for no machine of ours.
async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    remediation: Arc<KubevirtRemediation>,
) -> client::Result<Option<(Facts, Option<InfraClients>)>> {
    let beside = |name: &str| Key::new(remediation.ns(), name);
    let ready = remediation
        .status
        .as_ref()
        .and_then(|status| condition::find(&status.conditions, READY));
    if ready.is_some_and(|ready| ready.status == Truth::True) {
        return Ok(None);
    }
    let owner_name = capi::owner(remediation.as_ref(), "Machine");
    let owner = match owner_name.and_then(|name| context.machines.get(pass, &beside(name))) {
        Some(owner) if !owner.is_deleting() && owner.spec.infrastructure_ref.kind == "KubevirtMachine" => {
            owner
        }
        _ => return Ok(None),
    };
    let machine = match context
        .kubevirt_machines
        .get(pass, &beside(&owner.spec.infrastructure_ref.name))
    {
        Some(machine) if !machine.is_deleting() && context.passes_filter(machine.as_ref()) => machine,
        _ => return Ok(None),
    };

    let (seen, infra) = look_up(context, pass, &machine, Source::Live).await?;
    let is_paused =
        is_paused(machine.as_ref(), seen.cluster.as_deref()) || is_paused(remediation.as_ref(), None);
    let mut quorum = None;
    if member::is_protected(&seen) && !is_paused {
        let control_plane = match &seen.cluster {
            Some(cluster) => control_plane::observe(context, pass, cluster, Source::Cache).await?,
            None => ControlPlane::default(),
        };
        quorum = Some(control_plane.quorum(machine.name()));
    }
    Ok(Some((
        Facts {
            remediation,
            owner,
            seen,
            is_paused,
            quorum,
            now: Timestamp::now(),
        },
        infra,
    )))
}

async fn act(
    context: &Context<'_>,
    pass: &Pass,
    facts: &Facts,
    infra: Option<&InfraClients>,
    action: &Action<'_>,
) -> Result<Outcome, Failure> {
    match action {
        Action::RestartVm(vmi) => {
            let infra = infra.ok_or_else(|| Error::other("the infra cluster was not observed"))?;
            let failed = |error: &Error| {
                Verdict::problem(Reason::RestartFailed, format!("Cannot restart the VM: {error}"))
            };
            let restarted =
                control_plane::restart_vm(context, pass, &facts.seen, &infra.connection.client, vmi).await;
            restarted.map_err(|error| Failure::unless_conflict(error, failed))?;
            let message = "Asked KubeVirt to restart the unhealthy VM";
            context.tell(facts.seen.machine.as_ref(), Reason::VMRestarted, message);
            Ok(Outcome::Changed)
        }
        Action::HandBack(cause) => {
            hand_back(context, &Key::of(facts.owner.as_ref()), cause).await?;
            Ok(Outcome::Settled)
        }
    }
}

/// Sets the condition that a MachineHealthCheck with no remediation template would have set.
async fn hand_back(context: &Context<'_>, machine: &Key, cause: &str) -> client::Result<()> {
    let Some(machine) = context.client.get::<MachineHealth>(machine).await? else {
        return Ok(());
    };
    let request = Condition::new("OwnerRemediated", Truth::False, "WaitingForRemediation", cause);
    let stored = machine
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    let conditions = condition::merge(stored, [request], machine.metadata.generation, Timestamp::now());
    context
        .client
        .merge_status(&machine, &Conditions { conditions })
        .await
        .map(drop)
}

async fn report(
    context: &Context<'_>,
    pass: &Pass,
    facts: &Facts,
    plan: &Plan<'_>,
    performed: &Performed<'_, Action<'_>, Failure>,
) -> client::Result<Outcome> {
    // A Machine that could not be handed back must not be reported as such.
    let outcome = conclude(plan.outcome, performed)?;
    if let Some(deadline) = plan.wake_at {
        pass.wake_after(facts.now.duration_until(deadline).unsigned_abs());
    }
    let failure = performed
        .failures
        .first()
        .and_then(|(_, failure)| failure.verdict());
    let verdict = failure.or(plan.verdict.as_ref());
    if verdict.is_none() && !facts.is_paused {
        return Ok(outcome);
    }
    let remediation = facts.remediation.as_ref();
    let fresh = verdict
        .map(|verdict| verdict.condition(READY))
        .into_iter()
        .chain([pause::condition(facts.is_paused)]);
    let mut status = plan.status.clone();
    status.conditions = condition::merge(
        &status.conditions,
        fresh,
        remediation.metadata.generation,
        facts.now,
    );
    if remediation.status.as_ref() != Some(&status) {
        context
            .remediations
            .merge_status(pass, remediation, &status)
            .await?;
    }
    if let Some(verdict) = verdict {
        verdict.announce(READY, &context.events, remediation, &plan.status.conditions);
    }
    Ok(outcome)
}
