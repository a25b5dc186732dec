//! Gathers the facts about a cluster's add-ons. It changes no object.

use std::sync::Arc;

use capkv_api::condition;
use capkv_api::meta::Meta;
use capkv_runtime::client::Key;

use super::decide::Facts;
use super::watches::Watches;
use crate::controllers::cluster::lifecycle::{Stage, living_place};
use crate::controllers::cluster::scope::Scope;
use crate::controllers::cluster::status::ADDONS_INSTALLED;

/// `None` if the cluster has no add-ons and wants none, or nothing may be done for it in this stage.
pub fn observe(scope: &Scope<'_>, stage: &Stage<'_>) -> Option<Facts> {
    let (object, flags) = (scope.object(), scope.context.flags);
    let had_addons = object
        .status
        .iter()
        .any(|status| condition::find(&status.conditions, ADDONS_INSTALLED).is_some());
    let (cluster, _) =
        living_place(&scope.seen, stage).filter(|_| had_addons || object.spec.addons.is_some())?;
    Some(Facts {
        existing: watches(scope).of_cluster(scope.pass, &Key::of(cluster)),
        is_allowed: flags.addon_namespaces.is_empty()
            || flags
                .addon_namespaces
                .iter()
                .any(|allowed| allowed == cluster.ns()),
        images: scope.context.images.clone(),
    })
}

/// They run only while some cluster has add-ons.
pub fn watches(scope: &Scope<'_>) -> Arc<Watches> {
    let start = || Watches::start(scope.context.client, scope.context.flags.namespace());
    scope.state.addons.get_or_start(scope.pass, (), start)
}
