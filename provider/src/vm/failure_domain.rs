//! The failure domain that a machine's VM is to be made in. No I/O.
//!
//! It counts only until the machine has recorded its place, so an edit of the list moves nothing.

use capkv_api::capi::Machine;
use capkv_api::cluster::{DomainSpec, KubevirtCluster};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::infra;

use crate::connections::placement::Placement;
use crate::status::{Reason, Verdict};

/// The Machine's domain, if the list has it.
pub fn listed<'a>(owner: Option<&Machine>, parent: Option<&'a KubevirtCluster>) -> Option<&'a DomainSpec> {
    let wanted = &owner?.spec.failure_domain;
    parent?
        .spec
        .failure_domains()
        .iter()
        .find(|domain| domain.name == *wanted)
}

/// Whether KubeStellar delivers the machine's VM, or is to.
pub fn is_delivered(machine: &KubevirtMachine, domain: Option<&DomainSpec>) -> bool {
    machine.annotation(annotation::DESTINATION).is_some()
        || (domain.and_then(destination).is_some() && !infra::is_placed(machine, &machine.spec))
}

/// Why no VM can be made in the Machine's domain.
pub fn obstacle(
    machine: &KubevirtMachine,
    owner: &Machine,
    parent: Option<&KubevirtCluster>,
    placement: &Placement,
) -> Option<Verdict> {
    let name = Some(&owner.spec.failure_domain).filter(|name| !name.is_empty())?;
    let parent = parent?;
    let Some(domain) = listed(Some(owner), Some(parent)) else {
        // Whatever manages such a cluster publishes its own domains, and places the VMs by other means.
        let mut published = parent
            .status
            .iter()
            .flat_map(|status| &status.failure_domains)
            .flatten();
        let is_known = parent.annotation(annotation::MANAGED_BY).is_some()
            && published.any(|domain| domain.name == *name);
        let message = format!(
            "KubevirtCluster {} has no failure domain {name:?}. Add it to spec.failureDomains, or name another",
            parent.name()
        );
        return (!is_known).then(|| Verdict::problem(Reason::UnknownFailureDomain, message));
    };
    let secret = infra::named_secret(machine, domain.infra_cluster_secret_ref.as_ref());
    let conflict = if secret
        .as_ref()
        .map_or(machine.has_domain_credentials(), |_| secret != placement.secret)
    {
        "has other infra credentials than this machine. Name none in its template, and replace the Machine"
    } else if owner.is_control_plane() && !parent.spec.suits_control_plane(domain) {
        "is KubeStellar's, where the cluster's Service could not find a control plane. Use it for workers"
    } else {
        return None;
    };
    Some(Verdict::problem(
        Reason::FailureDomainConflict,
        format!("Failure domain {name:?} {conflict}"),
    ))
}

/// The annotations by which a machine remembers its domain.
pub fn record(domain: Option<&DomainSpec>) -> [(&'static str, Option<&str>); 3] {
    let has_credentials = domain.and_then(|domain| domain.infra_cluster_secret_ref.as_ref()?.name.as_deref());
    [
        (
            annotation::FAILURE_DOMAIN,
            domain.map(|domain| domain.name.as_str()),
        ),
        (
            annotation::DOMAIN_CREDENTIALS,
            has_credentials.filter(|name| !name.is_empty()).map(|_| ""),
        ),
        (annotation::DESTINATION, domain.and_then(destination)),
    ]
}

fn destination(domain: &DomainSpec) -> Option<&str> {
    Some(&domain.kube_stellar.as_ref()?.destination)
}
