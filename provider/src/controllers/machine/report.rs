//! Writes a machine's status if it differs, with its Events and metrics.

use std::time::{Duration, Instant};

use capkv_api::condition::READY;
use capkv_api::machine::KubevirtMachineStatus;
use capkv_runtime::client::Result;
use capkv_runtime::controller::actions::{Outcome, Performed};
use jiff::Timestamp;

use super::action::Action;
use super::plan::Plan;
use super::scope::Scope;
use super::status::{self, Findings};
use crate::status::{Failure, Severity, Verdict, conclude, has_outdated_facts};

/// A VM that is starting passes through several states, and each write wakes Cluster API too.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// For a deadline that has passed, and at which something is still to be done.
const OVERDUE_INTERVAL: Duration = Duration::from_secs(3);

pub async fn report(
    scope: &Scope<'_>,
    plan: &Plan<'_>,
    performed: &Performed<'_, Action<'_>, Failure>,
) -> Result<Outcome> {
    let now = Timestamp::now();
    if let Some(deadline) = plan.wake_at {
        scope.pass.wake_after(
            now.duration_until(deadline)
                .try_into()
                .unwrap_or(OVERDUE_INTERVAL),
        );
    }
    if plan.is_paused {
        scope.machine_state.gauge.set(None);
        write_status(scope, &status::paused(scope.machine(), now)).await?;
    } else if !has_outdated_facts(performed) {
        let mut findings = plan.findings.clone();
        for (action, failure) in &performed.failures {
            if !matches!(failure, Failure::Request(_)) {
                *condition_of(action, &mut findings) = failure.verdict().cloned();
            }
        }
        tell(scope, &findings, now).await?;
    }
    conclude(plan.outcome, performed)
}

/// The verdict that an action's failure replaces.
fn condition_of<'a>(action: &Action, findings: &'a mut Findings) -> &'a mut Option<Verdict> {
    match action {
        Action::SetNodeProviderId(_) => &mut findings.node_verdict,
        Action::GuardVm(..) => &mut findings.member,
        Action::Evacuate { .. } => &mut findings.evacuation,
        Action::Resize { .. } => &mut findings.resize,
        Action::RefreshUserData { .. } => &mut findings.user_data,
        _ => &mut findings.vm,
    }
}

async fn tell(scope: &Scope<'_>, findings: &Findings<'_>, now: Timestamp) -> Result<()> {
    let machine = scope.machine();
    let Some((status, ready)) = status::status(&scope.seen, findings, now) else {
        return Ok(());
    };
    scope.machine_state.gauge.set(Some(&ready));
    let is_progress = ready.severity == Severity::Waiting && status::is_progress(machine, &status);
    let age = scope
        .machine_state
        .last_report
        .lock()
        .map_or(Duration::MAX, |time| time.elapsed());
    match PROGRESS_INTERVAL.checked_sub(age) {
        Some(wait) if is_progress => scope.pass.wake_after(wait),
        _ => write_status(scope, &status).await?,
    }
    let before = machine
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    for (kind, verdict) in std::iter::once((READY, &ready)).chain(findings.transient()) {
        verdict.announce(kind, &scope.context.events, machine, before);
    }
    Ok(())
}

async fn write_status(scope: &Scope<'_>, status: &KubevirtMachineStatus) -> Result<()> {
    if scope.machine().status.as_ref() != Some(status) {
        scope
            .context
            .kubevirt_machines
            .merge_status(scope.pass, scope.machine(), status)
            .await?;
        *scope.machine_state.last_report.lock() = Some(Instant::now());
    }
    Ok(())
}
