//! The whole status of a KubevirtCluster. No I/O.

use capkv_api::cluster::{FailureDomain, KubevirtCluster, KubevirtClusterStatus};
use capkv_api::condition::{self, READY};
use capkv_api::meta::Initialization;
use jiff::Timestamp;

use crate::status::{Verdict, pause};

/// Apart from Ready, because a cluster that is not ready has its health checks suspended.
const UP_TO_DATE: &str = "ServiceUpToDate";
const DOMAINS_SERVED: &str = "DomainsServed";
const SPREAD: &str = "ControlPlaneSpread";
const ISOLATED: &str = "Isolated";
/// It also notes that the cluster may have add-ons, until the last has gone.
pub const ADDONS_INSTALLED: &str = "AddonsInstalled";

/// What the conditions of a cluster are to say.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// Without it there is nothing to tell yet, and no status is written.
    pub service: Option<Verdict>,
    pub template: Option<Verdict>,
    pub backends: Option<Verdict>,
    pub spread: Option<Verdict>,
    /// Without it the condition stays as it is, for as long as the cluster wants isolation.
    pub isolation: Option<Verdict>,
    /// Without it the condition stays as it is, unless the cluster is known to have no add-ons.
    pub addons: Option<Verdict>,
    pub has_no_addons: bool,
}

impl Findings {
    /// The conditions that are not always there.
    pub fn transient(&self) -> impl Iterator<Item = (&'static str, &Verdict)> {
        [
            (UP_TO_DATE, &self.template),
            (DOMAINS_SERVED, &self.backends),
            (SPREAD, &self.spread),
            (ISOLATED, &self.isolation),
            (ADDONS_INSTALLED, &self.addons),
        ]
        .into_iter()
        .filter_map(|(kind, verdict)| Some((kind, verdict.as_ref()?)))
    }
}

pub fn status(
    object: &KubevirtCluster,
    findings: &Findings,
    now: Timestamp,
) -> Option<KubevirtClusterStatus> {
    let service = findings.service.as_ref()?;
    let mut status = object.status.clone().unwrap_or_default();
    let domains = object.spec.failure_domains().iter().map(|domain| FailureDomain {
        name: domain.name.clone(),
        control_plane: Some(domain.control_plane.unwrap_or(true) && object.spec.suits_control_plane(domain)),
        attributes: None,
    });
    status.failure_domains = Some(domains.collect()).filter(|domains: &Vec<_>| !domains.is_empty());
    if status.ready || service.is_good() {
        status.initialization = Some(Initialization {
            provisioned: Some(true),
        });
    }
    status.ready = service.is_good();
    status.observed_generation = object.metadata.generation;

    let mut fresh = vec![
        Verdict::summary([service]).condition(READY),
        service.condition("LoadBalancerAvailable"),
    ];
    fresh.extend(
        findings
            .transient()
            .map(|(kind, verdict)| verdict.condition(kind)),
    );
    fresh.push(pause::condition(false));
    let mut transient = vec![UP_TO_DATE, DOMAINS_SERVED, SPREAD];
    transient.extend(object.spec.isolation.is_none().then_some(ISOLATED));
    transient.extend(findings.has_no_addons.then_some(ADDONS_INSTALLED));
    status.conditions = condition::merge_transient(
        &status.conditions,
        fresh,
        &transient,
        object.metadata.generation,
        now,
    );
    Some(status)
}

/// Nothing else in the status changes.
pub fn paused(object: &KubevirtCluster, now: Timestamp) -> KubevirtClusterStatus {
    let mut status = object.status.clone().unwrap_or_default();
    status.conditions = condition::merge(
        &status.conditions,
        [pause::condition(true)],
        object.metadata.generation,
        now,
    );
    status
}
