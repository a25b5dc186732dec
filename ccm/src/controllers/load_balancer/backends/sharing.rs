//! Mirrors that share an address under `externalTrafficPolicy: Local`. No I/O.
//!
//! MetalLB lets them share only if their selectors are equal, and Cilium only if they also have one.

use std::sync::Arc;

use capkv_api::meta::Meta;
use k8s_openapi::api::core::v1::Service;
use serde_json::Value;

use crate::config::cloud_config::LoadBalancer;
use crate::controllers::load_balancer::mirror::{has_selector, is_local};
use crate::controllers::load_balancer::policy::{Policy, Routing};

const METALLB_KEYS: [&str; 2] = [
    "metallb.io/allow-shared-ip",
    "metallb.universe.tf/allow-shared-ip",
];
const CILIUM_KEYS: [&str; 2] = ["lbipam.cilium.io/sharing-key", "io.cilium/lb-ipam-sharing-key"];

/// Two mirrors cannot lose their selectors at the same moment, so under MetalLB none does. `all` gives the tenant's.
pub fn needs_selector(
    mirror: &Service,
    config: &LoadBalancer,
    all: impl FnOnce() -> Vec<Arc<Service>>,
) -> bool {
    // With its own slices the Go CCM gave `Local` mirrors none. And a selector reaches only the pod network.
    if config.enable_eps_controller || (config.network.is_some() && !has_selector(mirror)) {
        return false;
    }
    if sharing_key(mirror, CILIUM_KEYS).is_some() {
        return true;
    }
    let Some(key) = sharing_key(mirror, METALLB_KEYS) else {
        return false;
    };
    has_selector(mirror)
        || all()
            .iter()
            .any(|other| sharing_key(other, METALLB_KEYS) == Some(key) && has_selector(other))
}

/// A mirror that is about to be made. Given its selector only afterwards, it would get an address of its own first.
pub fn with_needed_selector(mut mirror: Value, policy: &Policy) -> Value {
    let needs_it = |typed: Service| needs_selector(&typed, &policy.config.load_balancer, Vec::new);
    if policy.routing == Routing::OurSlices && serde_json::from_value(mirror.clone()).is_ok_and(needs_it) {
        mirror["spec"]["selector"] = policy.selector();
    }
    mirror
}

fn sharing_key<'a>(mirror: &'a Service, annotations: [&str; 2]) -> Option<&'a str> {
    let key = annotations
        .into_iter()
        .find_map(|annotation| mirror.annotation(annotation));
    key.filter(|key| is_local(mirror) && !key.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn mirror(annotation: &str, key: &str, policy: &str, has_selector: bool) -> Service {
        let spec =
            json!({ "externalTrafficPolicy": policy, "selector": has_selector.then(|| json!({ "a": "b" })) });
        serde_json::from_value(json!({ "metadata": { "annotations": { annotation: key } }, "spec": spec }))
            .unwrap()
    }

    #[test]
    fn only_those_that_could_not_share_without_it_have_a_selector() {
        let all = || vec![Arc::new(mirror(METALLB_KEYS[1], "old", "Local", true))];
        for (annotation, key, policy, has_selector, expected) in [
            (METALLB_KEYS[0], "new", "Local", true, true),
            (METALLB_KEYS[0], "old", "Local", false, true),
            (METALLB_KEYS[0], "new", "Local", false, false),
            (METALLB_KEYS[0], "old", "Cluster", true, false),
            (CILIUM_KEYS[0], "new", "Local", false, true),
            (CILIUM_KEYS[0], "new", "Cluster", false, false),
            ("other", "old", "Local", true, false),
        ] {
            let mirror = mirror(annotation, key, policy, has_selector);
            assert_eq!(
                needs_selector(&mirror, &LoadBalancer::default(), all),
                expected,
                "{mirror:?}"
            );
            let on_lan = serde_json::from_value(json!({ "network": "lan" })).unwrap();
            assert_eq!(
                needs_selector(&mirror, &on_lan, all),
                expected && has_selector,
                "{mirror:?}"
            );
        }
    }
}
