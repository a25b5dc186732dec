//! What to do for a tenant Service, from what was observed. No I/O.

use std::sync::Arc;
use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_runtime::client::Error;
use capkv_runtime::controller::actions::{Actions, Outcome};
use k8s_openapi::api::core::v1::{Event, Service, ServicePort};
use k8s_openapi::jiff::Timestamp;

use super::action::Action;
use super::backends::{routing, sharing};
use super::lifecycle::{self, Stage, ingress};
use super::limits::{self, Usage};
use super::policy::{Policy, Routing};
use super::{mirror, status};
use crate::reason::Reason;

/// The same patch is needed twice running only if something undoes it, and that must not become a race.
const REPEAT_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Facts {
    pub service: Arc<Service>,
    pub mirror_name: String,
    /// Whatever has that name.
    pub mirror: Option<Arc<Service>>,
    /// It has another cluster name, which a CCM was once given by mistake.
    pub is_misnamed: bool,
    /// It is to have a selector, or to keep the one that it has.
    pub wants_selector: bool,
    /// How long it is until it must be touched.
    pub touch_in: Option<Duration>,
    /// By the tenant's mirrors. It is counted only if this Service would add to it.
    pub used: Usage,
    /// A creation that got no clear answer may still land.
    pub is_creation_pending: bool,
    /// The digest of the mirror's last patch, and its age.
    pub last_patch: Option<(Vec<u8>, Duration)>,
    /// `None` unless a mirror is served and its slices are ours to write.
    pub routing: Option<routing::Facts>,
    /// The infra cluster's about the mirror.
    pub infra_warnings: Vec<Arc<Event>>,
    /// When this process began to serve the tenant.
    pub started: Timestamp,
}

impl Facts {
    pub fn stage(&self, policy: &Policy) -> Stage<'_> {
        lifecycle::stage(
            &self.service,
            self.mirror.as_deref(),
            self.is_misnamed,
            self.used,
            policy,
        )
    }

    fn was_just_patched(&self) -> bool {
        self.last_patch
            .as_ref()
            .is_some_and(|(_, age)| *age < REPEAT_INTERVAL)
    }
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub actions: Actions<Action<'a>>,
    pub warnings: Vec<(Reason, String)>,
    /// Why the backends cannot be worked out.
    pub failure: Option<Error>,
    pub wake_after: Option<Duration>,
    pub outcome: Outcome,
}

impl Plan<'_> {
    fn wake_within(&mut self, delay: Duration) {
        self.wake_after = Some(self.wake_after.map_or(delay, |earlier| earlier.min(delay)));
    }
}

pub fn decide<'a>(facts: &'a Facts, policy: &Policy) -> Plan<'a> {
    let create = |ports: &[ServicePort]| {
        let mirror = mirror::build(&facts.mirror_name, &facts.service, ports, policy);
        Action::CreateMirror(sharing::with_needed_selector(mirror, policy))
    };
    let mut plan = Plan::default();
    let stage = facts.stage(policy);
    match &stage {
        Stage::Idle | Stage::Serving(_, None) => {}
        Stage::Refused(cause, mirror) => {
            if let Some(mirror) = mirror {
                update_permitted_part(facts, mirror, policy, &mut plan);
            }
            plan.warnings
                .push((Reason::SyncLoadBalancerFailed, cause.clone()));
            plan.outcome = Outcome::Waiting;
        }
        Stage::NeedsFinalizer(ports) => {
            plan.actions.add_in_order(
                [Action::AddFinalizer]
                    .into_iter()
                    .chain(ports.as_deref().map(create)),
            );
        }
        Stage::Creating(ports) => plan.actions.add_each([create(ports)]),
        // An update puts off what follows it. Something that undoes each one must not keep the backends stale.
        Stage::Serving(mirror, Some(ports)) if facts.was_just_patched() => {
            serve(facts, mirror, policy, &mut plan);
            update(facts, &facts.service, mirror, ports, policy, &mut plan);
            return plan;
        }
        Stage::Serving(mirror, Some(ports)) => {
            update(facts, &facts.service, mirror, ports, policy, &mut plan)
        }
        Stage::Deleting(_) | Stage::Releasing if facts.is_creation_pending => {}
        Stage::Deleting(mirror) => plan.actions.add_each([Action::DeleteMirror(mirror)]),
        Stage::ClearingAddress => plan.actions.add_each(
            status::change(&facts.service, None, &policy.config.load_balancer).map(Action::ClearAddress),
        ),
        Stage::Releasing => plan.actions.add_each([Action::RemoveFinalizer]),
    }
    if let Some(mirror) = stage.served_mirror() {
        serve(facts, mirror, policy, &mut plan);
    }
    plan
}

fn update_permitted_part<'a>(facts: &'a Facts, mirror: &'a Service, policy: &Policy, plan: &mut Plan<'a>) {
    if mirror.is_deleting()
        || !facts
            .service
            .has_finalizer(lifecycle::finalizer_for(&facts.service))
    {
        return;
    }
    let permitted = limits::permitted_part(&facts.service, mirror, facts.used, policy);
    // A Service must have a port, so with none left the mirror keeps those that it has.
    let ports = mirror::ports(&permitted).filter(|ports| !ports.is_empty());
    if let Some(ports) = ports.or_else(|| mirror.spec.as_ref()?.ports.clone()) {
        update(facts, &permitted, mirror, &ports, policy, plan);
    }
}

fn update<'a>(
    facts: &'a Facts,
    service: &Service,
    mirror: &'a Service,
    ports: &[ServicePort],
    policy: &Policy,
    plan: &mut Plan<'a>,
) {
    let Some(update) = mirror::update(mirror, service, ports, facts.wants_selector, policy) else {
        return;
    };
    let repeated = facts
        .last_patch
        .as_ref()
        .filter(|(digest, _)| *digest == update.digest());
    if let Some(delay) = repeated.and_then(|(_, age)| REPEAT_INTERVAL.checked_sub(*age)) {
        return plan.wake_within(delay);
    }
    let gains_selector = facts.wants_selector && !mirror::has_selector(mirror);
    let handovers = facts
        .routing
        .iter()
        .filter(|_| gains_selector)
        .flat_map(routing::hand_over);
    plan.actions
        .add_in_order(handovers.chain([Action::UpdateMirror(mirror, update)]));
}

/// A refused update keeps no backends stale, and a failure of the backends keeps no address from the tenant.
fn serve<'a>(facts: &'a Facts, mirror: &'a Service, policy: &Policy, plan: &mut Plan<'a>) {
    if policy.spans_clusters && policy.routing == Routing::Selector {
        let message = "The CCM gives mirrors a selector, which reaches no VM in another infra cluster";
        plan.warnings.push((Reason::DomainsNotServed, message.into()));
    }
    let route = |routing| {
        if facts.wants_selector {
            Ok(routing::beside_selector(routing))
        } else {
            routing::decide(mirror, routing, policy)
        }
    };
    match facts.routing.as_ref().map(route) {
        None => {}
        Some(Err(error)) => plan.failure = Some(error),
        Some(Ok(routed)) => {
            if routed.is_waiting {
                plan.outcome = Outcome::Waiting;
            }
            plan.actions.add_in_order(routed.actions);
            plan.warnings.extend(
                routed
                    .unavailable
                    .map(|cause| (Reason::UnAvailableLoadBalancer, cause.into())),
            );
        }
    }
    plan.warnings
        .extend(latest_warning(facts, mirror).map(|message| (Reason::InfraWarning, message)));
    let status = status::change(&facts.service, Some(mirror), &policy.config.load_balancer);
    plan.actions.add_each(status.map(Action::PublishAddress));
    match facts.touch_in {
        Some(Duration::ZERO) => plan.actions.add_each([Action::TouchMirror(mirror)]),
        Some(delay) => plan.wake_within(delay),
        None => {}
    }
}

/// The load-balancer implementation explains itself in Events that the tenant cannot see.
fn latest_warning(facts: &Facts, mirror: &Service) -> Option<String> {
    // An earlier process has told of those before our start, and the load balancer has got over them.
    let is_past = |event: &Event| {
        last_seen(event).is_some_and(|time| time.as_second() < facts.started.as_second())
            && !ingress(mirror).is_empty()
    };
    let current = facts
        .infra_warnings
        .iter()
        .map(Arc::as_ref)
        .filter(|event| !is_past(event));
    let latest = current.max_by_key(|event| (last_seen(event), event.name()))?;
    Some(format!(
        "{}: {}",
        latest.reason.as_deref().unwrap_or_default(),
        latest.message.as_deref().unwrap_or_default()
    ))
}

fn last_seen(event: &Event) -> Option<Timestamp> {
    let repeated = event
        .series
        .as_ref()
        .and_then(|series| series.last_observed_time.as_ref());
    let precise = repeated.or(event.event_time.as_ref()).map(|time| time.0);
    event.last_timestamp.as_ref().map(|time| time.0).or(precise)
}

#[cfg(test)]
mod tests;
