//! Looks after the infra Secrets that are in use.
//!
//! A finalizer keeps one until its last user has cleaned up, since a deleted namespace or a GitOps prune
//! removes it along with them. A label has `clusterctl move` take it along.

use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::cache::Cache;
use capkv_runtime::client::{Key, Kind, Result, finalizers};
use capkv_runtime::pass::Pass;
use capkv_runtime::queue::Next;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::context::Context;
use crate::placement::is_invited;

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
    let is_used = has_user(&context.kubevirt_clusters, &pass, &key, finalizer::CLUSTER, may_use)
        || has_user(&context.kubevirt_machines, &pass, &key, finalizer::MACHINE, may_use);

    let (is_held, is_marked) =
        (secret.has_finalizer(finalizer::INFRA_SECRET), secret.label(label::INFRA_SECRET).is_some());
    let holds = is_used && (is_held || !secret.is_deleting());
    let mut labels = json!({ label::INFRA_SECRET: holds.then_some("") });
    // A move deletes the Secret at its source, so one that other namespaces use must stay.
    let should_move = holds
        && allowed.is_empty()
        && secret.label(label::MOVE).is_none()
        && !has_user(&context.kubevirt_clusters, &pass, &key, finalizer::CLUSTER, |it| {
            it != key.namespace && may_use(it)
        });
    if should_move {
        labels[label::MOVE] = json!("");
    }
    if should_move || is_held != holds || is_marked != holds {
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
