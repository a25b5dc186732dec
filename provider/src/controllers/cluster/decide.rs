//! The next step for a KubevirtCluster, and its status, from what was observed. No I/O.

use std::sync::Arc;

use capkv_api::capi::is_paused;
use capkv_api::capi::{self, Cluster};
use capkv_api::cluster::{FailureDomain, KubevirtCluster, KubevirtClusterStatus};
use capkv_api::condition::{self, READY};
use capkv_api::meta::{Initialization, Meta};
use capkv_api::names::{annotation, finalizer, is_label_value, is_object_name, label};
use capkv_runtime::client::Key;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;

use super::service::{self, Ownership};
use crate::connections::placement::{Placement, is_abandoned, is_original, stale_owner, with_way_out};
use crate::status::pause;
use crate::status::verdict::{Halt, Verdict};

/// Apart from Ready, because a cluster that is not ready has its health checks suspended.
pub const UP_TO_DATE: &str = "ServiceUpToDate";
pub const DOMAINS_SERVED: &str = "DomainsServed";

/// A condition that is there only while it is false.
pub type Note = (&'static str, Verdict);

#[derive(Clone, Debug)]
pub struct Observed {
    pub object: Arc<KubevirtCluster>,
    pub cluster: Option<Arc<Cluster>>,
    pub infra: Result<Infra, Halt>,
    /// The Cluster and the Service were read from their API servers rather than from caches.
    pub live: bool,
}

#[derive(Clone, Debug)]
pub struct Infra {
    pub placement: Placement,
    /// What has the Service's name, whoever it belongs to.
    pub service: Option<Arc<Service>>,
    /// Whether the VMs that an unstamped Service selects are this cluster's. `None` if there are none.
    pub selects_our_vms: Option<bool>,
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Nothing,
    ReportPaused,
    /// Write the status, with this verdict on the Service.
    Report(Verdict),
    Halt(Halt),
    /// Observe again, live: the step that would follow cannot be undone, or rests on an absence.
    Confirm,
    /// Add the finalizer though nothing can be made, so that the extra resources are still removed.
    Hold,
    Claim(&'a Placement),
    CreateService(&'a Placement),
    /// Keep the Service up to date, and publish its endpoint.
    Serve(&'a Service),
    DeleteService(&'a Service),
    /// Delete the CCM and, in this place, its mirrors; then drop the finalizer.
    Release(Option<&'a Placement>),
}

/// The owning Cluster's name. The label still gives it once the owner reference has been removed.
pub fn cluster_name(object: &KubevirtCluster) -> Option<&str> {
    let from_label =
        || object.label(label::CLUSTER_NAME).filter(|_| object.has_finalizer(finalizer::CLUSTER));
    capi::owner(object, "Cluster")
        .or_else(from_label)
        .filter(|name| is_object_name(name) && is_label_value(name))
}

pub fn decide(seen: &Observed) -> Step<'_> {
    let object = seen.object.as_ref();
    let has_finalizer = object.has_finalizer(finalizer::CLUSTER);
    if object.is_deleting() && !has_finalizer {
        return Step::Nothing;
    }
    if is_paused(object, seen.cluster.as_deref()) {
        return Step::ReportPaused;
    }
    let step = match (&seen.infra, cluster_name(object)) {
        (_, None) if object.is_deleting() => Step::Release(None),
        (_, None) => Step::Report(waiting_for_owner(object)),
        (Err(halt), _) => out_of_sight(object, halt.clone()),
        (Ok(infra), Some(cluster)) => in_sight(seen, infra, cluster),
    };
    match step {
        Step::CreateService(_) | Step::DeleteService(_) | Step::Release(_) if !seen.live => Step::Confirm,
        Step::Report(_) | Step::Halt(Halt::Watched(_) | Halt::Unwatched(_))
            if !has_finalizer && seen.cluster.is_some() =>
        {
            Step::Hold
        }
        step => step,
    }
}

fn out_of_sight<'a>(object: &KubevirtCluster, halt: Halt) -> Step<'a> {
    let may_go = is_abandoned(object) || object.annotation(annotation::NOTHING_MADE).is_some();
    match halt {
        Halt::Watched(_) | Halt::Unwatched(_) if object.is_deleting() && may_go => Step::Release(None),
        halt if object.is_deleting() => Step::Halt(with_way_out(halt)),
        halt => Step::Halt(halt),
    }
}

fn in_sight<'a>(seen: &'a Observed, infra: &'a Infra, cluster: &str) -> Step<'a> {
    let (object, placement) = (seen.object.as_ref(), &infra.placement);
    if let Some(verdict) = stale_owner(object, "Cluster", seen.cluster.as_deref()) {
        return out_of_sight(object, Halt::Watched(verdict));
    }
    let ours = infra.service.as_deref().filter(|it| match service::ownership(it, object, cluster) {
        Ownership::Ours => true,
        Ownership::Unstamped => infra.selects_our_vms.unwrap_or(placement.refusal.is_none()),
        Ownership::Foreign => false,
    });
    if ours.is_none()
        && let Some(elsewhere) = placement.elsewhere(object)
    {
        return out_of_sight(object, Halt::Watched(elsewhere));
    }
    let claimed = placement.is_claimed_by(object, finalizer::CLUSTER);
    match (ours, &infra.service) {
        _ if claimed && !is_original(object) && !object.is_deleting() => Step::Claim(placement),
        (Some(_), _) if !claimed => Step::Claim(placement),
        (Some(service), _) if service.is_deleting() => {
            let reason = if object.is_deleting() { "Deleting" } else { "ServiceTerminating" };
            Step::Report(Verdict::waiting(reason, format!("Waiting for Service {} to go", Key::of(service))))
        }
        (Some(service), _) if object.is_deleting() => Step::DeleteService(service),
        // Mirrors and disks do not name a management namespace, so they are ours only where we may create.
        (None, _) if object.is_deleting() => {
            Step::Release(Some(placement).filter(|it| claimed && it.refusal.is_none()))
        }
        (Some(service), _) => Step::Serve(service),
        (None, Some(other)) if object.spec.wants_service() && placement.refusal.is_none() => {
            let key = Key::of(other.as_ref());
            let message =
                format!("Service {key} exists and is not this cluster's. Remove it, or rename the Cluster");
            Step::Halt(Halt::Unwatched(Verdict::problem("ServiceNameConflict", message)))
        }
        (None, _) => match &placement.refusal {
            Some(refusal) => Step::Report(refusal.clone()),
            None if seen.cluster.is_none() => Step::Report(waiting_for_owner(object)),
            None if !claimed => Step::Claim(placement),
            None if object.spec.wants_service() => Step::CreateService(placement),
            None => Step::Report(Verdict::good("ServiceNotWanted", "The Service's type is None")),
        },
    }
}

pub fn waiting_for_owner(object: &KubevirtCluster) -> Verdict {
    if capi::owner(object, "Cluster").is_some_and(|name| !is_label_value(name)) {
        return Verdict::problem(
            "InvalidClusterName",
            "The Cluster's name goes into labels, so it must be at most 63 characters",
        );
    }
    Verdict::waiting(
        "WaitingForCluster",
        "Waiting for a Cluster to refer to this one in spec.infrastructureRef",
    )
}

/// Without a verdict the object is paused, and nothing else in the status changes.
pub fn status(
    object: &KubevirtCluster,
    verdict: Option<&Verdict>,
    notes: &[Note],
    now: Timestamp,
) -> KubevirtClusterStatus {
    let mut status = object.status.clone().unwrap_or_default();
    let mut conditions = Vec::new();
    if let Some(verdict) = verdict {
        conditions =
            vec![Verdict::summary([verdict]).condition(READY), verdict.condition("LoadBalancerAvailable")];
        conditions.extend(notes.iter().map(|(kind, note)| note.condition(kind)));
        let published = object.spec.failure_domains().iter().map(|domain| FailureDomain {
            name: domain.name.clone(),
            control_plane: Some(
                domain.control_plane.unwrap_or(true) && object.spec.suits_control_plane(domain),
            ),
            attributes: None,
        });
        status.failure_domains = Some(published.collect()).filter(|all: &Vec<_>| !all.is_empty());
        if status.ready || verdict.is_good() {
            status.initialization = Some(Initialization { provisioned: Some(true) });
        }
        status.ready = verdict.is_good();
        status.observed_generation = object.metadata.generation;
    }
    conditions.push(pause::condition(verdict.is_none()));
    let transient: &[&str] = if verdict.is_some() { &[UP_TO_DATE, DOMAINS_SERVED] } else { &[] };
    status.conditions = condition::merge_transient(
        &status.conditions,
        conditions,
        transient,
        object.metadata.generation,
        now,
    );
    status
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A deleted KubevirtCluster `ns/c`, read live, and a Service with this namespace stamp.
    fn deleting(stamp: Option<&str>, selects_our_vms: Option<bool>, refused: bool) -> Observed {
        let object = json!({ "metadata": {
            "namespace": "ns",
            "deletionTimestamp": "2026-01-01T00:00:00Z",
            "finalizers": [finalizer::CLUSTER],
            "labels": { label::CLUSTER_NAME: "c" },
            "annotations": { annotation::INFRA_CLUSTER: "here", annotation::INFRA_NAMESPACE: "vms" },
        } });
        let mut service = json!({
            "metadata": { "labels": { label::CLUSTER_NAME: "c" } },
            "spec": { "selector": { label::CLUSTER_NAME: "c" } },
        });
        if let Some(stamp) = stamp {
            service["metadata"]["labels"][label::CLUSTER_NAMESPACE] = json!(stamp);
        }
        let refusal = refused.then(|| Verdict::problem("NamespaceNotAllowed", ""));
        let infra = Infra {
            placement: Placement { cluster: "here".into(), namespace: "vms".into(), secret: None, refusal },
            service: Some(Arc::new(serde_json::from_value(service).unwrap())),
            selects_our_vms,
        };
        Observed {
            object: Arc::new(serde_json::from_value(object).unwrap()),
            cluster: None,
            infra: Ok(infra),
            live: true,
        }
    }

    #[test]
    fn only_our_own_service_is_deleted() {
        for (stamp, selects_our_vms, refused, deleted) in [
            (Some("ns"), None, true, true),
            (Some("namesake"), Some(true), false, false),
            (None, None, false, true),
            (None, None, true, false),
            (None, Some(true), true, true),
            (None, Some(false), false, false),
        ] {
            let mut seen = deleting(stamp, selects_our_vms, refused);
            let step = decide(&seen);
            assert!(
                if deleted {
                    matches!(step, Step::DeleteService(_))
                } else {
                    matches!(step, Step::Release(_))
                },
                "{seen:?}"
            );
            seen.live = false;
            assert_eq!(decide(&seen), Step::Confirm);
        }
    }
}
