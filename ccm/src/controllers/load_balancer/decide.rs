//! The next step for a tenant Service. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::{finalizer, label};
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use serde_json::Value;

use super::mirror::{self, Update};
use super::policy::{Policy, class_of};

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Nothing,
    /// Read both Services live: a stale view must neither delete a mirror nor bring one back.
    Confirm,
    /// A mirror that exists is still routed.
    Refuse(String, Option<&'a Service>),
    AddFinalizer,
    Create(Value),
    Update(&'a Service, Update),
    /// The mirror is right; see to its backends, then to the tenant's status.
    Route(&'a Service),
    Delete(&'a Service),
    ClearStatus,
    RemoveFinalizer,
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

/// `found` is whatever has the mirror's `name`.
pub fn decide<'a>(
    service: &Service,
    name: &str,
    found: Option<&'a Service>,
    live: bool,
    policy: &Policy,
) -> Step<'a> {
    let confirmed = |step| if live { step } else { Step::Confirm };
    let ours = found.filter(|mirror| policy.owns(mirror));
    let has_finalizer = service.has_finalizer(finalizer_for(service));
    if !wants_mirror(service, policy) {
        return match ours {
            // A mirror whose class is no longer mapped keeps working until its Service goes.
            Some(mirror) if has_finalizer && is_load_balancer(service) && !service.is_deleting() => {
                Step::Route(mirror)
            }
            _ if !has_finalizer || (is_load_balancer(service) && !service.is_deleting()) => Step::Nothing,
            Some(mirror) if mirror.is_deleting() => Step::Nothing,
            Some(mirror) => confirmed(Step::Delete(mirror)),
            None if !service.is_deleting() && !ingress(service).is_empty() => confirmed(Step::ClearStatus),
            None => confirmed(Step::RemoveFinalizer),
        };
    }
    let Some(ports) = mirror::ports(service) else {
        return Step::Refuse(
            "Every port needs a NodePort; remove allocateLoadBalancerNodePorts: false".into(),
            ours,
        );
    };
    match (ours, found) {
        (None, Some(_)) => {
            Step::Refuse(format!("Infra Service {name} exists and is not this cluster's"), None)
        }
        _ if !has_finalizer => Step::AddFinalizer,
        (Some(mirror), _) if mirror.is_deleting() => Step::Nothing,
        (Some(mirror), _) => mirror::update(mirror, service, &ports, policy)
            .map_or(Step::Route(mirror), |it| Step::Update(mirror, it)),
        // The address went with the old mirror, and may already be someone else's.
        (None, None) if !ingress(service).is_empty() => confirmed(Step::ClearStatus),
        (None, None) => confirmed(Step::Create(mirror::build(name, service, &ports, policy))),
    }
}

/// Whether a mirror stamped by this tenant has outlived the Service that its labels name.
pub fn is_orphan(mirror: &Service, service: Option<&Service>, policy: &Policy) -> bool {
    // While the finalizer is there, the Service's own pass does the deleting, and reports it.
    let looked_after = |service: &Service| {
        policy.names(service).iter().any(|name| name == mirror.name())
            && (wants_mirror(service, policy) || service.has_finalizer(finalizer_for(service)))
    };
    mirror.label(label::TENANT_UID) == Some(&policy.tenant_uid)
        && !mirror.is_deleting()
        && !service.is_some_and(looked_after)
}

/// With the default that API servers apply, so that those of different versions compare equal.
pub fn ingress(service: &Service) -> Vec<LoadBalancerIngress> {
    let status = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
    let mut ingress = status.and_then(|status| status.ingress.clone()).unwrap_or_default();
    for entry in ingress.iter_mut().filter(|entry| entry.ip.is_some()) {
        entry.ip_mode.get_or_insert_with(|| "VIP".into());
    }
    ingress
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controllers::load_balancer::policy::tests::policy;

    #[test]
    fn only_a_live_read_deletes_and_only_our_own_mirror() {
        let policy = policy(json!({}));
        let retyped =
            json!({ "metadata": { "uid": "1", "finalizers": [finalizer::LOAD_BALANCER] }, "spec": {} });
        let retyped: Service = serde_json::from_value(retyped).unwrap();
        for (cluster, stamp, deleted, orphaned) in [
            ("c", Some("t"), true, true),
            ("c", None, true, false),
            ("c", Some("other"), false, false),
            ("d", None, false, false),
        ] {
            let mut labels = json!({ label::CLUSTER_NAME: cluster, label::TENANT_SERVICE_NAME: "web" });
            stamp.into_iter().for_each(|stamp| labels[label::TENANT_UID] = json!(stamp));
            let mirror =
                serde_json::from_value(json!({ "metadata": { "name": "a1", "labels": labels } })).unwrap();
            let expected = if deleted { Step::Delete(&mirror) } else { Step::RemoveFinalizer };
            assert_eq!(decide(&retyped, "a1", Some(&mirror), true, &policy), expected);
            assert_eq!(decide(&retyped, "a1", Some(&mirror), false, &policy), Step::Confirm);
            assert_eq!(is_orphan(&mirror, None, &policy), orphaned);
            assert!(!is_orphan(&mirror, Some(&retyped), &policy));
        }
    }
}
