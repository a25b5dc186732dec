//! What a tenant may choose on a mirror. The CCM enforces it, and `capkv doctor` foretells it.

use crate::meta::is_tracking_key;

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
