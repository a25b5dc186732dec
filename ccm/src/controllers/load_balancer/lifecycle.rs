//! Which stage a tenant Service and its mirror are in. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::finalizer;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service, ServicePort};

use super::limits::{self, Usage};
use super::mirror;
use super::policy::{Policy, class_of};

#[derive(Debug, PartialEq)]
pub enum Stage<'a> {
    Idle,
    /// For this cause. A mirror that exists is still routed.
    Refused(String, Option<&'a Service>),
    /// With the ports of the mirror, if that can be made at once.
    NeedsFinalizer(Option<Vec<ServicePort>>),
    Creating(Vec<ServicePort>),
    /// With the ports that the mirror should have, unless it is to stay as it is.
    Serving(&'a Service, Option<Vec<ServicePort>>),
    Deleting(&'a Service),
    /// The address went with the mirror, and may already be someone else's.
    ClearingAddress,
    Releasing,
}

impl<'a> Stage<'a> {
    /// A stale view must neither delete a mirror nor bring one back.
    pub fn needs_live_facts(&self) -> bool {
        match self {
            Self::Creating(_) | Self::Deleting(_) | Self::ClearingAddress | Self::Releasing => true,
            // A patch that succeeds shows that the Service was current, and a creation fails if its name is taken.
            Self::NeedsFinalizer(_) => false,
            Self::Idle | Self::Refused(..) | Self::Serving(..) => false,
        }
    }

    /// The mirror whose backends and address are to be kept right.
    pub fn served_mirror(&self) -> Option<&'a Service> {
        match *self {
            Self::Refused(_, mirror) => mirror,
            Self::Serving(mirror, _) => Some(mirror),
            _ => None,
        }
    }
}

/// `found` is whatever has the mirror's name. If it `is_misnamed`, it is ours under another cluster name.
/// `used` is by all of the tenant's mirrors.
pub fn stage<'a>(
    service: &Service,
    found: Option<&'a Service>,
    is_misnamed: bool,
    used: Usage,
    policy: &Policy,
) -> Stage<'a> {
    let ours = found.filter(|mirror| is_misnamed || policy.owns(mirror));
    let has_finalizer = service.has_finalizer(finalizer_for(service));
    if !wants_mirror(service, policy) {
        return if has_finalizer {
            when_unwanted(service, ours)
        } else {
            Stage::Idle
        };
    }
    // A mirror that has no finalizer yet is taken over first, so that it goes with its Service.
    if (found.is_none() || (has_finalizer && ours.is_some_and(|mirror| !mirror.is_deleting())))
        && let Some(cause) = limits::refusal(service, ours, used, policy)
    {
        return Stage::Refused(cause, ours);
    }
    let Some(ports) = mirror::ports(service) else {
        return Stage::Refused(
            "Every port needs a NodePort; remove allocateLoadBalancerNodePorts: false".into(),
            ours,
        );
    };
    let has_address = !ingress(service).is_empty();
    match (ours, found) {
        (None, Some(other)) => Stage::Refused(
            format!("Infra Service {} exists and is not this cluster's", other.name()),
            None,
        ),
        _ if !has_finalizer => Stage::NeedsFinalizer((found.is_none() && !has_address).then_some(ports)),
        (Some(mirror), _) if mirror.is_deleting() => Stage::Idle,
        (Some(mirror), _) => Stage::Serving(mirror, Some(ports)),
        (None, None) if has_address => Stage::ClearingAddress,
        (None, None) => Stage::Creating(ports),
    }
}

fn when_unwanted<'a>(service: &Service, mirror: Option<&'a Service>) -> Stage<'a> {
    // A mirror whose class is no longer mapped keeps working until its Service goes.
    if is_load_balancer(service) && !service.is_deleting() {
        return mirror.map_or(Stage::Idle, |mirror| Stage::Serving(mirror, None));
    }
    match mirror {
        Some(mirror) if mirror.is_deleting() => Stage::Idle,
        Some(mirror) => Stage::Deleting(mirror),
        None if !service.is_deleting() && !ingress(service).is_empty() => Stage::ClearingAddress,
        None => Stage::Releasing,
    }
}

pub fn is_load_balancer(service: &Service) -> bool {
    service.spec.as_ref().and_then(|spec| spec.type_.as_deref()) == Some("LoadBalancer")
}

pub fn wants_mirror(service: &Service, policy: &Policy) -> bool {
    is_load_balancer(service) && !service.is_deleting() && policy.infra_class(service).is_some()
}

pub fn finalizer_for(service: &Service) -> &'static str {
    if class_of(service).is_some() || service.has_finalizer(finalizer::CLASSED_LOAD_BALANCER) {
        finalizer::CLASSED_LOAD_BALANCER
    } else {
        finalizer::LOAD_BALANCER
    }
}

/// With the default that API servers apply, so that those of different versions compare equal.
pub fn ingress(service: &Service) -> Vec<LoadBalancerIngress> {
    let status = service
        .status
        .as_ref()
        .and_then(|status| status.load_balancer.as_ref());
    let mut ingress = status
        .and_then(|status| status.ingress.clone())
        .unwrap_or_default();
    for entry in ingress.iter_mut().filter(|entry| entry.ip.is_some()) {
        entry.ip_mode.get_or_insert_with(|| "VIP".into());
    }
    ingress
}
