//! What to do for a KubevirtCluster, from what was observed. No I/O.

use std::time::Duration;

use capkv_api::cluster::{KubevirtCluster, KubevirtClusterStatus};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer};
use capkv_runtime::client::{Error, Patch};
use capkv_runtime::controller::actions::{Actions, Outcome};
use k8s_openapi::api::core::v1::Service;

use super::action::Action;
use super::addons::decide as addons;
use super::cleanup::decide::{self as cleanup, Progress};
use super::images;
use super::isolation::decide as isolation;
use super::lifecycle::{self, ClusterFacts, Stage, finalizer_of, is_managed};
use super::service::endpoint::{self, Endpoint};
use super::service::{backends, template};
use super::spread;
use super::status::Findings;
use crate::connections::placement::Placement;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::control_plane::ControlPlane;

/// What is observed beyond the cluster and its Service. Each part is read only in the stage that needs it.
#[derive(Default)]
pub struct Facts {
    /// A creation that got no clear answer may still land.
    pub is_creation_pending: bool,
    /// The one that the API servers listen on, if it may not be the usual one.
    pub api_server_port: Option<Result<i32, Blocked>>,
    pub backends: Option<Result<backends::Facts, Error>>,
    /// Read only if there are no backends, whose facts have it too.
    pub control_plane: Option<ControlPlane>,
    pub leftovers: Option<Result<cleanup::Leftovers, Error>>,
    pub isolation: Option<isolation::Facts>,
    pub addons: Option<addons::Facts>,
    pub images: Option<Result<images::Facts, Error>>,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub actions: Actions<Action<'a>>,
    /// As they are if no action fails.
    pub findings: Findings,
    /// What is told in Events only.
    pub notices: Vec<Verdict>,
    pub is_paused: bool,
    pub wake_after: Option<Duration>,
    pub outcome: Outcome,
}

impl Plan<'_> {
    pub fn is_working(&self) -> bool {
        self.findings.service.as_ref().is_some_and(Verdict::is_good)
    }

    fn block(&mut self, blocked: &Blocked) {
        self.findings.service = blocked.verdict().cloned();
        self.outcome = blocked.outcome();
    }
}

pub fn decide<'a>(seen: &'a ClusterFacts, facts: &'a Facts) -> Plan<'a> {
    let object = seen.object.as_ref();
    let mut plan = Plan::default();
    let stage = lifecycle::stage(seen);
    if stage != Stage::Paused && lacks_provisioned_mark(object) {
        plan.actions.add_each([Action::MarkProvisioned]);
    }
    let api_service = match stage {
        Stage::Serving(_, service) => Some(service),
        _ => None,
    };
    let isolate = |facts| isolation::decide(object, seen.cluster.as_deref(), api_service, facts);
    let policies = facts.isolation.as_ref().map(isolate).unwrap_or_default();
    let images = facts.images.as_ref().map(images::decide).unwrap_or_default();
    match &stage {
        Stage::Ignored => {}
        Stage::Paused => plan.is_paused = true,
        Stage::Blocked(blocked) => plan.block(blocked),
        Stage::Steady(verdict) => plan.findings.service = Some(verdict.clone()),
        Stage::NeedsFinalizer => plan.actions.add_each([add_finalizer(object)]),
        Stage::Unrecorded(placement) => plan.actions.add_each([record_placement(object, placement)]),
        Stage::Creating(cluster) => match &facts.api_server_port {
            Some(Err(blocked)) => plan.block(blocked),
            port => {
                let service = template::build(object, cluster.name(), port.clone().and_then(Result::ok));
                plan.actions.add_each([Action::CreateService(Box::new(service))]);
            }
        },
        Stage::Serving(placement, service) => serve(object, placement, service, facts, &mut plan),
        Stage::DeletingService(..) | Stage::Releasing(Some(_)) if facts.is_creation_pending => {
            plan.findings.service = Some(Verdict::postponed());
        }
        Stage::DeletingService(_, service) => {
            clean_up(seen, &stage, facts, Action::DeleteService(service), &mut plan)
        }
        Stage::Discarding => plan
            .actions
            .add_each([Action::RemoveFinalizer(finalizer_of(object))]),
        Stage::Releasing(_) if policies.is_removing => {
            let waiting = || Verdict::waiting(Reason::Deleting, "Waiting for the NetworkPolicies to go");
            plan.findings.service = Some(policies.verdict.clone().unwrap_or_else(waiting));
        }
        Stage::Releasing(_) if images.delay.is_some() || !images.actions.is_empty() => {
            let waiting = || Verdict::waiting(Reason::Deleting, "Letting go of the cached images");
            plan.findings.service = Some(images.delay.clone().unwrap_or_else(waiting));
            plan.outcome = Outcome::Waiting;
        }
        Stage::Releasing(_) => clean_up(
            seen,
            &stage,
            facts,
            Action::RemoveFinalizer(finalizer_of(object)),
            &mut plan,
        ),
    }
    plan.actions
        .add_each(policies.actions.into_iter().map(Action::Isolate));
    let behind_service = facts
        .backends
        .iter()
        .flatten()
        .map(|backends| &backends.control_plane);
    plan.findings.spread = behind_service
        .chain(&facts.control_plane)
        .find_map(spread::verdict);
    plan.findings.isolation = policies.verdict;
    plan.notices.extend(policies.notices);
    if plan
        .actions
        .iter()
        .any(|action| matches!(action, Action::RemoveFinalizer(_)))
    {
        plan.notices.extend(policies.still_needed);
    }
    plan.outcome = plan.outcome.max(policies.outcome);
    if let Some(((cluster, placement), facts)) =
        lifecycle::living_place(seen, &stage).zip(facts.addons.as_ref())
    {
        let addons = addons::decide(object, cluster, placement, facts);
        plan.actions.add_each(
            addons
                .actions
                .into_iter()
                .map(|(kind, action)| Action::Addon(kind, action)),
        );
        (plan.findings.addons, plan.findings.has_no_addons) = (addons.verdict, addons.is_finished);
    }
    plan.actions
        .add_each(images.actions.into_iter().map(Action::Image));
    if images.delay.is_some() {
        plan.outcome = plan.outcome.max(Outcome::Waiting);
    }
    plan
}

/// Kamaji and HyperShift write only `status.ready`, which Cluster API does not read under our contract.
fn lacks_provisioned_mark(object: &KubevirtCluster) -> bool {
    let is_unmarked = |status: &KubevirtClusterStatus| {
        status.ready
            && status
                .initialization
                .as_ref()
                .and_then(|progress| progress.provisioned)
                != Some(true)
    };
    is_managed(object) && !object.is_deleting() && object.status.as_ref().is_some_and(is_unmarked)
}

fn add_finalizer<'a>(object: &KubevirtCluster) -> Action<'a> {
    let is_new = object.annotation(annotation::INFRA_CLUSTER).is_none();
    let patch = Patch::new().add_finalizer(object, finalizer::CLUSTER);
    Action::AddFinalizer(patch.annotation(annotation::NOTHING_MADE, is_new.then_some("")))
}

fn record_placement<'a>(object: &KubevirtCluster, placement: &Placement) -> Action<'a> {
    let mut patch = placement.record(object, finalizer_of(object));
    // A move or a restore gives the object a new creation time, and the first tells which volumes may be its own.
    if object.annotation(annotation::CREATED).is_none() {
        let created = object
            .metadata
            .creation_timestamp
            .as_ref()
            .map(|time| time.0.to_string());
        patch = patch.annotation(annotation::CREATED, created.as_deref());
    }
    Action::RecordPlacement(patch)
}

fn serve<'a>(
    object: &KubevirtCluster,
    home: &Placement,
    service: &'a Service,
    facts: &'a Facts,
    plan: &mut Plan<'a>,
) {
    match template::edit(object, service) {
        Ok(patch) => plan
            .actions
            .add_each(patch.map(|patch| Action::UpdateService(service, Box::new(patch)))),
        Err(verdict) => plan.findings.template = Some(verdict),
    }
    match endpoint::decide(object, service) {
        Endpoint::Unpublished(patch) => return plan.actions.add_each([Action::PublishEndpoint(patch)]),
        Endpoint::Judged(verdict) => plan.findings.service = Some(verdict),
    }
    let routing = match &facts.backends {
        None => return,
        Some(Ok(facts)) => backends::decide(object, home, service, facts),
        Some(Err(error)) => backends::Routing {
            trouble: Some(Blocked::UntilRetry(backends::failed(error))),
            ..backends::Routing::default()
        },
    };
    plan.actions.add_each(routing.actions);
    plan.wake_after = routing.wake_after;
    if let Some(trouble) = routing.trouble {
        plan.findings.backends = trouble.verdict().cloned();
        plan.outcome = trouble.outcome();
    }
}

/// `last` follows only once nothing else is left.
fn clean_up<'a>(
    seen: &'a ClusterFacts,
    stage: &Stage<'a>,
    facts: &'a Facts,
    last: Action<'a>,
    plan: &mut Plan<'a>,
) {
    let Some(extent) = cleanup::extent(&seen.object, stage) else {
        return plan.actions.add_each([last]);
    };
    let mut cleanup = match &facts.leftovers {
        None => return,
        Some(Err(error)) => return plan.block(&Blocked::UntilRetry(cleanup::failed(error))),
        Some(Ok(leftovers)) => cleanup::decide(&seen.object, &extent, leftovers),
    };
    match cleanup.progress {
        Progress::Unread(_) => plan.outcome = Outcome::Waiting,
        Progress::Waiting(verdict) => plan.findings.service = Some(verdict),
        Progress::Failed(verdict) => plan.block(&Blocked::UntilRetry(verdict)),
        Progress::Finished => cleanup.actions.push(last),
    }
    plan.actions.add_in_order(cleanup.actions);
    plan.notices = cleanup.notices;
}

#[cfg(test)]
mod tests;
