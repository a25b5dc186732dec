//! Deletes the mirrors whose Service went without our finalizer, or while we were not running.

use std::sync::Arc;

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;

use super::lifecycle::{finalizer_for, wants_mirror};
use super::policy::Policy;
use super::state::State;

struct Facts {
    mirror: Arc<Service>,
    /// The one that the mirror's labels name, read live.
    service: Option<Arc<Service>>,
    /// Of the cluster that has answered. The tenant's address may by now lead to another, in which every Service
    /// is missing.
    tenant_uid: String,
}

#[derive(Debug, PartialEq)]
enum Action<'a> {
    DeleteMirror(&'a Service),
}

pub async fn reconcile(state: &State<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(mirror) = state.mirrors.get(&pass, &key) else {
        return Ok(Next::Forget);
    };
    let Some(facts) = observe(state, &pass, mirror).await? else {
        return Ok(Next::OnChange);
    };
    if let Some(Action::DeleteMirror(mirror)) = decide(&facts, &state.policy) {
        state
            .context
            .infra
            .delete(mirror, DeleteParams::background())
            .await?;
        tracing::info!(
            service = service_of(mirror).map(|key| key.to_string()),
            "deleted a mirror that has no Service"
        );
    }
    Ok(Next::OnChange)
}

/// `None` if the cache already shows that the mirror is no orphan.
async fn observe(state: &State<'_>, pass: &Pass, mirror: Arc<Service>) -> Result<Option<Facts>> {
    let Some(key) = service_of(&mirror) else {
        return Ok(None);
    };
    if !is_orphan(&mirror, state.services.get(pass, &key).as_deref(), &state.policy) {
        return Ok(None);
    }
    let service = state.live_service(pass, &key).await?;
    Ok(Some(Facts {
        mirror,
        service,
        tenant_uid: state.context.tenant.cluster_uid().await?,
    }))
}

fn service_of(mirror: &Service) -> Option<Key> {
    Some(Key::new(
        mirror.label(label::TENANT_SERVICE_NAMESPACE)?,
        mirror.label(label::TENANT_SERVICE_NAME)?,
    ))
}

fn decide<'a>(facts: &'a Facts, policy: &Policy) -> Option<Action<'a>> {
    let is_sure = Some(&facts.tenant_uid) == policy.tenant_uid.as_ref();
    (is_sure && is_orphan(&facts.mirror, facts.service.as_deref(), policy))
        .then_some(Action::DeleteMirror(&facts.mirror))
}

/// Whether a mirror stamped by this tenant has outlived the Service that its labels name.
fn is_orphan(mirror: &Service, service: Option<&Service>, policy: &Policy) -> bool {
    // While the finalizer is there, the Service's own pass does the deleting, and reports it.
    let looked_after = |service: &Service| {
        policy.names(service).iter().any(|name| name == mirror.name())
            && (wants_mirror(service, policy) || service.has_finalizer(finalizer_for(service)))
    };
    policy
        .tenant_uid
        .as_deref()
        .is_some_and(|ours| mirror.label(label::TENANT_UID) == Some(ours))
        && !mirror.is_deleting()
        && !service.is_some_and(looked_after)
}

#[cfg(test)]
mod tests {
    use capkv_api::names::finalizer;
    use serde_json::json;

    use super::*;
    use crate::controllers::load_balancer::policy::tests::policy;

    #[test]
    fn only_this_tenants_own_word_orphans_and_only_a_mirror_with_its_stamp() {
        let service = |uid, has_finalizer: bool| {
            let metadata =
                json!({ "uid": uid, "finalizers": has_finalizer.then_some([finalizer::LOAD_BALANCER]) });
            Some(Arc::new(
                serde_json::from_value(json!({ "metadata": metadata })).unwrap(),
            ))
        };
        let services = [
            (None, true),
            (service("successor", true), true),
            (service("1", false), true),
            (service("1", true), false),
        ];
        let stamps = [Some("t"), Some("other"), None];
        let places = stamps
            .into_iter()
            .flat_map(|stamp| [(stamp, "t"), (stamp, "other")]);
        for ((stamp, tenant_uid), (service, has_gone)) in
            places.flat_map(|place| services.clone().map(|service| (place, service)))
        {
            let is_deleted = has_gone && stamp == Some("t") && tenant_uid == "t";
            let metadata =
                json!({ "name": "a1", "labels": stamp.map(|stamp| json!({ label::TENANT_UID: stamp })) });
            let mirror = Arc::new(serde_json::from_value(json!({ "metadata": metadata })).unwrap());
            let facts = Facts {
                mirror,
                service,
                tenant_uid: tenant_uid.into(),
            };
            assert_eq!(
                decide(&facts, &policy(json!({}))).is_some(),
                is_deleted,
                "{stamp:?} {:?}",
                facts.service
            );
        }
    }
}
