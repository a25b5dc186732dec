//! Tells the tenant what is wrong with a Service, and counts it in the metrics.

use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::actions::{Outcome, Performed};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::Service;

use super::action::Action;
use super::decide::Plan;
use super::lifecycle::{ingress, wants_mirror};
use super::state::State;
use crate::reason::Reason;

pub fn report(
    state: &State<'_>,
    pass: &Pass,
    service: &Service,
    plan: &Plan,
    performed: &Performed<Action, Error>,
) -> Result<Outcome> {
    if let Some(delay) = plan.wake_after {
        pass.wake_after(delay);
    }
    for (reason, message) in &plan.warnings {
        state.context.warn(pass, service, *reason, message);
    }
    let failures = performed
        .failures
        .iter()
        .map(|(_, error)| error)
        .chain(&plan.failure);
    // A conflict must not hide a failure that will last.
    if let Some(error) = failures.min_by_key(|error| error.is_conflict())
        && performed.outcome != Outcome::Changed
    {
        return report_failure(state, pass, service, error);
    }
    count(state, pass, &Key::of(service));
    Ok(plan.outcome.max(performed.outcome))
}

pub fn report_failure(state: &State<'_>, pass: &Pass, service: &Service, error: &Error) -> Result<Outcome> {
    count(state, pass, &Key::of(service));
    if error.is_conflict() {
        return Err(error.clone());
    }
    let is_wanted = wants_mirror(service, &state.policy);
    let reason = if is_wanted {
        Reason::SyncLoadBalancerFailed
    } else {
        Reason::DeleteLoadBalancerFailed
    };
    state.context.warn(pass, service, reason, &error.to_string());
    Ok(Outcome::Failed)
}

/// Counts the Service as it is after this pass's writes.
fn count(state: &State<'_>, pass: &Pass, key: &Key) {
    let mut gauges = state.gauges.lock();
    match state.services.get(pass, key) {
        Some(service) if wants_mirror(&service, &state.policy) => {
            gauges.set(key, !ingress(&service).is_empty())
        }
        _ => gauges.remove(key),
    }
}
