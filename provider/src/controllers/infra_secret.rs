//! Looks after the infra Secrets that are in use.
//!
//! A finalizer keeps one until its last user has cleaned up, since a deleted namespace or a GitOps prune
//! removes it along with them. A label has `clusterctl move` take it along.

use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{Key, Kind, Result, finalizers};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use capkv_runtime::infra::is_invited;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::context::Context;
use crate::vm::movable::OUR_MOVE_LABEL;

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let secret = match context.infra_secrets.get(&pass, &key) {
        Some(cached) => Some(cached.as_ref().clone()),
        None => context.client.get::<Secret>(&key).await?,
    };
    let Some(secret) = secret else { return Ok(Next::Forget) };
    let allowed = secret.annotation(annotation::ALLOWED_NAMESPACES).unwrap_or_default();
    let may_use = |namespace: &str| {
        namespace == key.namespace || is_invited(allowed, namespace) || context.flags.allow_cross_namespace
    };
    let is_used_from = |counts: &dyn Fn(&str) -> bool| {
        has_user(&context.kubevirt_clusters, &pass, &key, finalizer::CLUSTER, counts)
            || has_user(&context.kubevirt_clusters, &pass, &key, finalizer::MIRRORS, counts)
            || has_user(&context.kubevirt_machines, &pass, &key, finalizer::MACHINE, counts)
    };

    let (is_held, is_marked) =
        (secret.has_finalizer(finalizer::INFRA_SECRET), secret.label(label::INFRA_SECRET).is_some());
    let holds = is_used_from(&may_use) && (is_held || !secret.is_deleting());
    let mut labels = json!({ label::INFRA_SECRET: holds.then_some("") });
    // A move deletes the Secret at its source, so one that other namespaces use must stay.
    let is_shared = !allowed.is_empty() || is_used_from(&|namespace| namespace != key.namespace);
    let relabels = match secret.label(label::MOVE) {
        None => holds && !is_shared,
        Some(value) => value == OUR_MOVE_LABEL && is_shared,
    };
    if relabels {
        labels[label::MOVE] = json!((!is_shared).then_some(OUR_MOVE_LABEL));
    }
    if relabels || is_held != holds || is_marked != holds {
        let finalizers = finalizers(&secret, finalizer::INFRA_SECRET, holds);
        context
            .client
            .patch(&secret, json!({ "metadata": { "labels": labels, "finalizers": finalizers } }))
            .await?;
    }
    Ok(if holds { Next::OnChange } else { Next::Forget })
}

/// Follows only the first user, since the others matter only once it has gone.
fn has_user<K: Kind + PartialEq>(
    cache: &Cache<K>,
    pass: &Pass,
    secret: &Key,
    finalizer: &str,
    counts: impl Fn(&str) -> bool,
) -> bool {
    let candidates = cache.group(&Pass::unwatched(), secret);
    let mut users = candidates.iter().filter(|user| user.has_finalizer(finalizer) && counts(user.ns()));
    users.any(|user| cache.get(pass, &Key::of(user.as_ref())).is_some())
}
