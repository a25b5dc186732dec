//! Which stage of its life a KubevirtCluster is in. No I/O.

use std::sync::Arc;

use capkv_api::capi::{self, Cluster, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, is_label_value, is_object_name, label};
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::Service;

use super::service::template::{self, Ownership};
use crate::connections::placement::{Placement, is_abandoned, is_original, stale_owner, with_abandon_hint};
use crate::status::{Blocked, Reason, Verdict};

#[derive(Clone, Debug)]
pub struct ClusterFacts {
    pub object: Arc<KubevirtCluster>,
    pub cluster: Option<Arc<Cluster>>,
    pub infra: Result<Infra, Blocked>,
}

#[derive(Clone, Debug)]
pub struct Infra {
    pub placement: Placement,
    /// What has the Service's name, whoever it belongs to. It is not read for a managed cluster.
    pub service: Option<Arc<Service>>,
    /// Whether the VMs that an unstamped Service selects are this cluster's. `None` if there are none.
    pub selects_our_vms: Option<bool>,
    /// It has mirrors, a CCM, add-ons, cached images, isolation or a policy for volumes. Read only for a managed cluster.
    pub needs_cleanup: bool,
}

#[derive(Debug, PartialEq)]
pub enum Stage<'a> {
    /// Nothing is to be written.
    Ignored,
    Paused,
    Blocked(Blocked),
    /// Nothing is to be made or deleted now. The verdict is on the Service.
    Steady(Verdict),
    NeedsFinalizer,
    Unrecorded(&'a Placement),
    Creating(&'a Cluster),
    Serving(&'a Placement, &'a Service),
    DeletingService(&'a Placement, &'a Service),
    /// The Service has gone. Mirrors and volumes are deleted only if there is a place.
    Releasing(Option<&'a Placement>),
    /// A restored copy goes, to be restored again. All that it names is still in use.
    Discarding,
}

/// Whether something else manages the cluster, as every hosted control plane does. Then its spec and status are not
/// ours. It gets a finalizer once it has something that nothing else would delete.
pub fn is_managed(object: &KubevirtCluster) -> bool {
    // The finalizer may outlast the annotation.
    object.annotation(annotation::MANAGED_BY).is_some()
        || (object.is_deleting() && object.has_finalizer(finalizer::MIRRORS))
}

pub fn finalizer_of(object: &KubevirtCluster) -> &'static str {
    if is_managed(object) {
        finalizer::MIRRORS
    } else {
        finalizer::CLUSTER
    }
}

/// The owning Cluster's name. The label still gives it once the owner reference has been removed.
pub fn cluster_name(object: &KubevirtCluster) -> Option<&str> {
    let believes_label = is_managed(object) || object.has_finalizer(finalizer::CLUSTER);
    let from_label = object.label(label::CLUSTER_NAME).filter(|_| believes_label);
    capi::owner(object, "Cluster")
        .or(from_label)
        .filter(|name| is_object_name(name) && is_label_value(name))
}

/// The Cluster and its place, if that is recorded, may be used, and is not being given up.
pub fn living_place<'a>(seen: &'a ClusterFacts, stage: &Stage) -> Option<(&'a Cluster, &'a Placement)> {
    let (object, placement) = (seen.object.as_ref(), &seen.infra.as_ref().ok()?.placement);
    let is_living = matches!(stage, Stage::Serving(..) | Stage::Steady(_))
        && !object.is_deleting()
        && placement.refusal.is_none()
        && placement.is_recorded_with_finalizer(object, finalizer_of(object));
    is_living.then_some((seen.cluster.as_deref()?, placement))
}

/// Whether what would follow cannot be undone, or rests on an absence, which a cache cannot prove.
pub fn needs_live_facts(seen: &ClusterFacts) -> bool {
    match stage(seen) {
        Stage::Creating(_) | Stage::DeletingService(..) | Stage::Releasing(_) | Stage::Discarding => true,
        Stage::Ignored
        | Stage::Paused
        | Stage::Blocked(_)
        | Stage::Steady(_)
        | Stage::NeedsFinalizer
        | Stage::Unrecorded(_)
        | Stage::Serving(..) => false,
    }
}

pub fn stage(seen: &ClusterFacts) -> Stage<'_> {
    let object = seen.object.as_ref();
    let has_finalizer = object.has_finalizer(finalizer_of(object));
    if object.is_deleting() && !has_finalizer {
        return Stage::Ignored;
    }
    if is_paused(object, seen.cluster.as_deref()) {
        return Stage::Paused;
    }
    let stage = match (&seen.infra, cluster_name(object)) {
        (_, None) if object.is_deleting() => Stage::Releasing(None),
        (_, None) => Stage::Steady(waiting_for_owner(object)),
        (Err(blocked), _) => when_unreachable(object, blocked.clone()),
        (Ok(infra), Some(cluster)) => match stale_owner(object, "Cluster", seen.cluster.as_deref()) {
            Some(verdict) => when_unreachable(object, Blocked::UntilChange(verdict)),
            None if is_managed(object) => when_managed(seen, infra),
            None => when_reachable(seen, infra, cluster),
        },
    };
    if stage == Stage::Releasing(None) && stale_owner(object, "Cluster", seen.cluster.as_deref()).is_some() {
        return Stage::Discarding;
    }
    let rests = matches!(
        stage,
        Stage::Steady(_) | Stage::Blocked(Blocked::UntilChange(_) | Blocked::UntilRetry(_))
    );
    if rests && !has_finalizer && !is_managed(object) && seen.cluster.is_some() {
        return Stage::NeedsFinalizer;
    }
    stage
}

fn when_unreachable<'a>(object: &KubevirtCluster, blocked: Blocked) -> Stage<'a> {
    if !object.is_deleting() || blocked == Blocked::Loading {
        return Stage::Blocked(blocked);
    }
    if is_abandoned(object) || object.annotation(annotation::NOTHING_MADE).is_some() {
        return Stage::Releasing(None);
    }
    Stage::Blocked(with_abandon_hint(blocked))
}

fn when_managed<'a>(seen: &ClusterFacts, infra: &'a Infra) -> Stage<'a> {
    let object = seen.object.as_ref();
    let placement = &infra.placement;
    if let Some(obstacle) = placement.refusal.clone().or_else(|| placement.elsewhere(object)) {
        return when_unreachable(object, Blocked::UntilChange(obstacle));
    }
    if object.is_deleting() {
        return Stage::Releasing(Some(placement));
    }
    if seen.cluster.is_none() || !(infra.needs_cleanup || object.has_finalizer(finalizer::MIRRORS)) {
        return Stage::Ignored;
    }
    if !placement.is_recorded_with_finalizer(object, finalizer::MIRRORS) || !is_original(object) {
        return Stage::Unrecorded(placement);
    }
    Stage::Steady(Verdict::good(Reason::Ready, ""))
}

fn when_reachable<'a>(seen: &'a ClusterFacts, infra: &'a Infra, cluster: &str) -> Stage<'a> {
    let object = seen.object.as_ref();
    let placement = &infra.placement;
    let ours =
        infra
            .service
            .as_deref()
            .filter(|service| match template::ownership(service, object, cluster) {
                _ if placement.is_proven_elsewhere(object) => false,
                Ownership::Ours => true,
                Ownership::Unstamped => infra.selects_our_vms.unwrap_or(placement.refusal.is_none()),
                Ownership::Foreign => false,
            });
    if ours.is_none()
        && let Some(elsewhere) = placement.elsewhere(object)
    {
        return when_unreachable(object, Blocked::UntilChange(elsewhere));
    }
    let is_recorded = placement.is_recorded_with_finalizer(object, finalizer::CLUSTER);
    let is_restored_copy = is_recorded && !is_original(object) && !object.is_deleting();
    match ours {
        _ if is_restored_copy => Stage::Unrecorded(placement),
        Some(_) if !is_recorded => Stage::Unrecorded(placement),
        Some(service) if service.is_deleting() => {
            let reason = if object.is_deleting() {
                Reason::Deleting
            } else {
                Reason::ServiceTerminating
            };
            Stage::Steady(Verdict::waiting(
                reason,
                format!("Waiting for Service {} to go", Key::of(service)),
            ))
        }
        Some(service) if object.is_deleting() => Stage::DeletingService(placement, service),
        Some(service) => Stage::Serving(placement, service),
        // Mirrors and disks do not name a management namespace, so they are ours only where we may create.
        None if object.is_deleting() => {
            Stage::Releasing((is_recorded && placement.refusal.is_none()).then_some(placement))
        }
        None => without_service(seen, infra, is_recorded),
    }
}

fn without_service<'a>(seen: &'a ClusterFacts, infra: &'a Infra, is_recorded: bool) -> Stage<'a> {
    let object = seen.object.as_ref();
    if let Some(refusal) = &infra.placement.refusal {
        return Stage::Steady(refusal.clone());
    }
    if let Some(other) = infra.service.as_deref().filter(|_| object.spec.wants_service()) {
        let key = Key::of(other);
        let message =
            format!("Service {key} exists and is not this cluster's. Remove it, or rename the Cluster");
        return Stage::Blocked(Blocked::UntilRetry(Verdict::problem(
            Reason::ServiceNameConflict,
            message,
        )));
    }
    match seen.cluster.as_deref() {
        None => Stage::Steady(waiting_for_owner(object)),
        Some(_) if !is_recorded => Stage::Unrecorded(&infra.placement),
        Some(cluster) if object.spec.wants_service() => Stage::Creating(cluster),
        Some(_) => Stage::Steady(Verdict::good(
            Reason::ServiceNotWanted,
            "The Service's type is None",
        )),
    }
}

pub fn waiting_for_owner(object: &KubevirtCluster) -> Verdict {
    if capi::owner(object, "Cluster").is_some_and(|name| !is_label_value(name)) {
        return Verdict::problem(
            Reason::InvalidClusterName,
            "The Cluster's name goes into labels, so it must be at most 63 characters",
        );
    }
    Verdict::waiting(
        Reason::WaitingForCluster,
        "Waiting for a Cluster to refer to this one in spec.infrastructureRef",
    )
}
