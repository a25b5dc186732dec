//! The next step for a KubevirtCluster, and its status, from what was observed. No I/O.

use std::sync::Arc;

use capkv_api::capi::{self, Cluster};
use capkv_api::cluster::{KubevirtCluster, KubevirtClusterStatus};
use capkv_api::condition::{self, READY};
use capkv_api::meta::{Initialization, Meta};
use capkv_api::names::{annotation, finalizer, is_label_value, is_object_name, label};
use capkv_runtime::client::Key;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;

use super::service::{self, Ownership};
use crate::pause::{self, is_paused};
use crate::placement::Placement;
use crate::verdict::{Halt, Verdict};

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
    Claim(&'a Placement),
    CreateService(&'a Placement),
    StampService(&'a Service),
    PublishEndpoint(&'a str),
    DeleteService(&'a Service),
    /// Delete the CCM and its mirrors, and drop the finalizer.
    Release,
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
    if object.is_deleting() && !object.has_finalizer(finalizer::CLUSTER) {
        return Step::Nothing;
    }
    if is_paused(object, seen.cluster.as_deref()) {
        return Step::ReportPaused;
    }
    let (infra, cluster) = match (&seen.infra, cluster_name(object)) {
        (_, None) if object.is_deleting() => return Step::Release,
        (_, None) => return Step::Report(waiting_for_owner()),
        (Err(halt), _) => return Step::Halt(halt.clone()),
        (Ok(infra), Some(cluster)) => (infra, cluster),
    };
    let placement = &infra.placement;
    let ours = infra.service.as_deref().filter(|it| match service::ownership(it, object.ns(), cluster) {
        Ownership::Ours => true,
        Ownership::Unstamped => infra.selects_our_vms.unwrap_or(placement.refusal.is_none()),
        Ownership::Foreign => false,
    });
    if ours.is_none()
        && let Some(elsewhere) = placement.elsewhere(object)
    {
        return Step::Report(elsewhere);
    }
    let claimed = placement.is_claimed_by(object, finalizer::CLUSTER);
    let confirmed = |step| if seen.live { step } else { Step::Confirm };
    match (ours, &infra.service) {
        (Some(_), _) if !claimed => Step::Claim(placement),
        (Some(service), _) if service.is_deleting() => {
            let reason = if object.is_deleting() { "Deleting" } else { "ServiceTerminating" };
            Step::Report(Verdict::waiting(reason, format!("Waiting for Service {} to go", Key::of(service))))
        }
        (Some(service), _) if object.is_deleting() => confirmed(Step::DeleteService(service)),
        (None, _) if object.is_deleting() => confirmed(Step::Release),
        (Some(service), _) if service.label(label::CLUSTER_NAMESPACE).is_none() => {
            Step::StampService(service)
        }
        (Some(service), _) => publish(object, service),
        (None, Some(other)) => {
            let key = Key::of(other.as_ref());
            let message =
                format!("Service {key} exists and is not this cluster's. Remove it, or rename the Cluster");
            Step::Halt(Halt::Unwatched(Verdict::problem("ServiceNameConflict", message)))
        }
        (None, None) => match &placement.refusal {
            Some(refusal) => Step::Report(refusal.clone()),
            None if seen.cluster.is_none() => Step::Report(waiting_for_owner()),
            None if !claimed => Step::Claim(placement),
            None => confirmed(Step::CreateService(placement)),
        },
    }
}

fn publish<'a>(object: &KubevirtCluster, service: &'a Service) -> Step<'a> {
    let (key, addresses) = (Key::of(service), service::addresses(service));
    match (endpoint_host(object), addresses.first()) {
        (None, Some(address)) => Step::PublishEndpoint(address),
        (None, None) => {
            let message =
                format!("Service {key} has no address yet. Is there a load balancer in the infra cluster?");
            Step::Report(Verdict::waiting("WaitingForLoadBalancer", message))
        }
        (Some(host), _)
            if object.annotation(annotation::SERVICE_ADDRESS) == Some(host) && !addresses.contains(&host) =>
        {
            let message =
                format!("Service {key} no longer has the published address {host}. Give it that address");
            Step::Report(Verdict::problem("EndpointAddressLost", message))
        }
        (Some(_), _) => Step::Report(Verdict::good("LoadBalancerAvailable", "")),
    }
}

fn endpoint_host(object: &KubevirtCluster) -> Option<&str> {
    object.spec.control_plane_endpoint.as_ref().map(|it| it.host.as_str()).filter(|host| !host.is_empty())
}

pub fn waiting_for_owner() -> Verdict {
    Verdict::waiting(
        "WaitingForCluster",
        "Waiting for a Cluster to refer to this one in spec.infrastructureRef",
    )
}

/// Without a verdict the object is paused, and nothing else in the status changes.
pub fn status(object: &KubevirtCluster, verdict: Option<&Verdict>, now: Timestamp) -> KubevirtClusterStatus {
    let mut status = object.status.clone().unwrap_or_default();
    let mut conditions = Vec::new();
    if let Some(verdict) = verdict {
        conditions =
            vec![Verdict::summary([verdict]).condition(READY), verdict.condition("LoadBalancerAvailable")];
        if status.ready || verdict.is_good() {
            status.initialization = Some(Initialization { provisioned: Some(true) });
        }
        status.ready = verdict.is_good();
        status.observed_generation = object.metadata.generation;
    }
    conditions.push(pause::condition(verdict.is_none()));
    status.conditions = condition::merge(&status.conditions, conditions, object.metadata.generation, now);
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
            placement: Placement {
                cluster: "here".into(),
                namespace: "vms".into(),
                secret: None,
                secret_would_stay: false,
                refusal,
            },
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
                if deleted { matches!(step, Step::DeleteService(_)) } else { step == Step::Release },
                "{seen:?}"
            );
            seen.live = false;
            assert_eq!(decide(&seen), Step::Confirm);
        }
    }
}
