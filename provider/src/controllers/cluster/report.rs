//! Writes a KubevirtCluster's status if it differs, with its Events.

use capkv_api::cluster::KubevirtClusterStatus;
use capkv_api::condition::READY;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Result};
use capkv_runtime::controller::actions::{Outcome, Performed};
use jiff::Timestamp;

use super::action::Action;
use super::decide::Plan;
use super::lifecycle::is_managed;
use super::scope::Scope;
use super::status::{self, Findings};
use crate::status::{Failure, Severity, Verdict, conclude, has_outdated_facts};

pub async fn report(
    scope: &Scope<'_>,
    plan: &Plan<'_>,
    performed: &Performed<'_, Action<'_>, Failure>,
) -> Result<Outcome> {
    let object = scope.object();
    if let Some(delay) = plan.wake_after {
        scope.pass.wake_after(delay);
    }
    plan.notices.iter().for_each(|notice| notify(scope, notice));
    let mut findings = plan.findings.clone();
    for (action, failure) in &performed.failures {
        if let Some(verdict) = failure.verdict() {
            *condition_of(action, &mut findings) = Some(verdict.clone());
        }
    }
    if is_managed(object) {
        // Its status is not ours, so only an Event can say what holds up its deletion, its isolation or its add-ons.
        let is_trouble =
            |verdict: &&Verdict| matches!(verdict.severity, Severity::Problem | Severity::Unknown);
        findings
            .isolation
            .iter()
            .chain(&findings.addons)
            .filter(is_trouble)
            .for_each(|trouble| notify(scope, trouble));
        match findings.service.as_ref().filter(is_trouble) {
            Some(trouble) if object.is_deleting() => notify(scope, trouble),
            // The queue logs this, so that no pass counts as failed without a word.
            Some(trouble) if plan.outcome == Outcome::Failed => return Err(Error::other(&trouble.message)),
            _ => {}
        }
    } else if plan.is_paused {
        write_status(scope, &status::paused(object, Timestamp::now())).await?;
    } else if !has_outdated_facts(performed) {
        tell(scope, &findings).await?;
    }
    conclude(plan.outcome, performed)
}

/// The verdict that an action's failure replaces.
fn condition_of<'a>(action: &Action, findings: &'a mut Findings) -> &'a mut Option<Verdict> {
    match action {
        Action::UpdateService(..) => &mut findings.template,
        Action::SetSelector(..)
        | Action::MarkSlices(_)
        | Action::CreateSlice(..)
        | Action::UpdateSlice(..)
        | Action::DeleteSlice(_) => &mut findings.backends,
        Action::Isolate(_) => &mut findings.isolation,
        Action::Addon(..) => &mut findings.addons,
        _ => &mut findings.service,
    }
}

fn notify(scope: &Scope<'_>, notice: &Verdict) {
    let events = &scope.context.events;
    if notice.is_good() {
        notice.tell(events, scope.object());
    } else {
        events.warn_once(
            scope.pass,
            scope.object(),
            notice.reason.as_str(),
            &notice.message,
        );
    }
}

async fn tell(scope: &Scope<'_>, findings: &Findings) -> Result<()> {
    let object = scope.object();
    let Some(status) = status::status(object, findings, Timestamp::now()) else {
        return Ok(());
    };
    write_status(scope, &status).await?;
    let before = object
        .status
        .as_ref()
        .map_or(&[][..], |status| &status.conditions);
    let ready = Verdict::summary(&findings.service);
    for (kind, verdict) in std::iter::once((READY, &ready)).chain(findings.transient()) {
        verdict.announce(kind, &scope.context.events, object, before);
    }
    Ok(())
}

async fn write_status(scope: &Scope<'_>, status: &KubevirtClusterStatus) -> Result<()> {
    if scope.object().status.as_ref() != Some(status) {
        scope
            .context
            .kubevirt_clusters
            .merge_status(scope.pass, scope.object(), status)
            .await?;
    }
    Ok(())
}
