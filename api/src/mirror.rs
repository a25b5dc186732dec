//! What a tenant may choose on a mirror. The CCM enforces it, and `capkv doctor` foretells it.

use k8s_openapi::api::core::v1::{Service, ServiceSpec};

use crate::meta::{Meta, is_tracking_key};

/// The fields of a Service's spec that its mirror takes.
///
/// `externalIPs` and `healthCheckNodePort` are not among them: they would let a tenant claim addresses and
/// ports of the infra cluster.
pub const FOLLOWED: [&str; 6] = [
    "externalTrafficPolicy",
    "ipFamilyPolicy",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
    "sessionAffinity",
    "sessionAffinityConfig",
];

/// The older way to give `loadBalancerSourceRanges`.
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

/// A Service's spec, with the [`FOLLOWED`] fields as its mirror is to have them.
pub fn asked_by(service: &Service) -> ServiceSpec {
    let mut spec = service.spec.clone().unwrap_or_default();
    if spec
        .load_balancer_source_ranges
        .as_ref()
        .is_none_or(Vec::is_empty)
    {
        let listed = service
            .annotation(SOURCE_RANGES)
            .filter(|list| !list.trim().is_empty());
        spec.load_balancer_source_ranges =
            listed.map(|list| list.split(',').map(|range| range.trim().into()).collect());
    }
    // A mirror gets the families that both clusters have, and the tenant has NodePorts only in those that it lists.
    if let Some(families) = &spec.ip_families {
        spec.ip_family_policy = Some(
            if families.len() > 1 {
                "PreferDualStack"
            } else {
                "SingleStack"
            }
            .into(),
        );
    }
    spec
}

/// Annotations that would let a tenant speak for us, or for MetalLB, or have the infra cluster make Secrets.
const ALWAYS_DENIED: [&str; 6] = [
    "capk.cluster.x-k8s.io/*",
    "cluster.x-k8s.io/*",
    "metallb.io/ip-allocated-from-pool",
    "metallb.universe.tf/ip-allocated-from-pool",
    "service.alpha.openshift.io/*",
    "service.beta.openshift.io/*",
];

/// Whether no setting of the operator's can let this annotation through.
pub fn is_always_denied(annotation: &str) -> bool {
    is_tracking_key(annotation) || ALWAYS_DENIED.iter().any(|pattern| matches(pattern, annotation))
}

/// A pattern is a key, or the beginning of one followed by `*`.
pub fn matches(pattern: &str, annotation: &str) -> bool {
    pattern
        .strip_suffix('*')
        .map_or(annotation == pattern, |start| annotation.starts_with(start))
}
