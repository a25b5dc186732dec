//! Looks after the infra Secrets that are in use.
//!
//! A finalizer keeps one until its last user has cleaned up, since a deleted namespace or a GitOps prune
//! removes it along with them. A label has `clusterctl move` take it along.

use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{Key, Kind, Patch, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use capkv_runtime::infra::is_invited;
use k8s_openapi::api::core::v1::Secret;

use crate::context::Context;
use crate::vm::movable::OUR_MOVE_LABEL;

struct Facts {
    secret: Secret,
    /// An object that may use the Secret has yet to clean up with it.
    is_in_use: bool,
    is_used_from_other_namespaces: bool,
}

#[derive(Debug, PartialEq)]
enum Action {
    /// Sets the Secret's finalizer and labels.
    Mark(Patch),
}

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(facts) = observe(context, &pass, &key).await? else {
        return Ok(Next::Forget);
    };
    if let Some(Action::Mark(patch)) = decide(&facts) {
        context.client.merge(&facts.secret, &patch).await?;
    }
    Ok(if needs_finalizer(&facts) {
        Next::OnChange
    } else {
        Next::Forget
    })
}

async fn observe(context: &Context<'_>, pass: &Pass, key: &Key) -> Result<Option<Facts>> {
    let secret = match context.infra_secrets.get(pass, key) {
        Some(cached) => Some(cached.as_ref().clone()),
        None => context.client.get::<Secret>(key).await?,
    };
    let Some(secret) = secret else { return Ok(None) };
    let may_use = |namespace: &str| {
        namespace == key.namespace
            || is_invited(invitations(&secret), namespace)
            || context.flags.allow_cross_namespace
    };
    let is_used_from = |counts: &dyn Fn(&str) -> bool| {
        has_user(&context.kubevirt_clusters, pass, key, finalizer::CLUSTER, counts)
            || has_user(&context.kubevirt_clusters, pass, key, finalizer::MIRRORS, counts)
            || has_user(&context.kubevirt_machines, pass, key, finalizer::MACHINE, counts)
    };
    Ok(Some(Facts {
        is_in_use: is_used_from(&may_use),
        is_used_from_other_namespaces: is_used_from(&|namespace| namespace != key.namespace),
        secret,
    }))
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
    let mut users = candidates
        .iter()
        .filter(|user| user.has_finalizer(finalizer) && counts(user.ns()));
    users.any(|user| cache.get(pass, &Key::of(user.as_ref())).is_some())
}

fn decide(facts: &Facts) -> Option<Action> {
    let secret = &facts.secret;
    let is_needed = needs_finalizer(facts);
    // A move deletes the Secret at its source, so one that other namespaces use must stay.
    let is_shared = !invitations(secret).is_empty() || facts.is_used_from_other_namespaces;
    let move_label = match secret.label(label::MOVE) {
        None if is_needed && !is_shared => Some(OUR_MOVE_LABEL),
        Some(OUR_MOVE_LABEL) if is_shared => None,
        unchanged => unchanged,
    };
    let is_current = secret.has_finalizer(finalizer::INFRA_SECRET) == is_needed
        && secret.label(label::INFRA_SECRET).is_some() == is_needed
        && secret.label(label::MOVE) == move_label;
    if is_current {
        return None;
    }
    let patch = Patch::new()
        .label(label::INFRA_SECRET, is_needed.then_some(""))
        .label(label::MOVE, move_label);
    Some(Action::Mark(if is_needed {
        patch.add_finalizer(secret, finalizer::INFRA_SECRET)
    } else {
        patch.remove_finalizer(secret, finalizer::INFRA_SECRET)
    }))
}

/// A Secret that is being deleted takes no new finalizer.
fn needs_finalizer(
    Facts {
        secret, is_in_use, ..
    }: &Facts,
) -> bool {
    *is_in_use && (secret.has_finalizer(finalizer::INFRA_SECRET) || !secret.is_deleting())
}

fn invitations(secret: &Secret) -> &str {
    secret
        .annotation(annotation::ALLOWED_NAMESPACES)
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn in_every_state_one_patch_keeps_a_used_secret_and_moves_no_shared_one() {
        let move_labels = [None, Some(OUR_MOVE_LABEL), Some("a user's")];
        for (bits, move_label) in (0..32).flat_map(|bits| move_labels.map(|value| (bits, value))) {
            let [is_in_use, is_shared, is_deleting, has_finalizer, is_marked] =
                [0, 1, 2, 3, 4].map(|bit| bits >> bit & 1 == 1);
            let labels = [
                (label::MOVE, move_label),
                (label::INFRA_SECRET, is_marked.then_some("")),
            ];
            let labels: serde_json::Value = labels.into_iter().filter(|(_, value)| value.is_some()).collect();
            let mut secret = json!({ "metadata": {
                "labels": labels,
                "finalizers": has_finalizer.then_some([finalizer::INFRA_SECRET]),
                "deletionTimestamp": is_deleting.then_some("2026-01-01T00:00:00Z"),
            } });
            let facts = |secret: &serde_json::Value| Facts {
                secret: serde_json::from_value(secret.clone()).unwrap(),
                is_in_use,
                is_used_from_other_namespaces: is_shared,
            };
            if let Some(Action::Mark(patch)) = decide(&facts(&secret)) {
                json_patch::merge(&mut secret, &json!(patch));
            }
            let after = facts(&secret);
            let is_kept = is_in_use && (has_finalizer || !is_deleting);
            assert_eq!(decide(&after), None, "{secret}");
            assert_eq!(
                after.secret.has_finalizer(finalizer::INFRA_SECRET),
                is_kept,
                "{secret}"
            );
            match after.secret.label(label::MOVE) {
                Some(OUR_MOVE_LABEL) => assert!(!is_shared && move_label != Some("a user's")),
                Some(other) => assert_eq!(Some(other), move_label),
                None => assert!((is_shared || !is_kept) && move_label != Some("a user's")),
            }
        }
    }
}
