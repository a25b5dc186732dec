//! Reads a machine's bootstrap data.

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{Key, secret};
use capkv_runtime::controller::pass::Staleness;
use k8s_openapi::api::core::v1::Secret;

use super::ssh::keys;
use super::user_data::{self, DATA_KEY, invalid};
use crate::controllers::machine::scope::Scope;
use crate::status::{Blocked, Reason, Verdict};

/// A later change of the Secret wakes the pass, and shows in `staleness`.
pub async fn read(scope: &Scope<'_>, key: &Key, staleness: &Staleness) -> Result<Vec<u8>, Blocked> {
    let secrets = &scope.context.secrets;
    secrets.follow(scope.pass, key);
    let read = secrets.read(staleness.pass(), key).await;
    let source =
        read.map_err(|error| Blocked::UntilRetry(invalid(format!("Cannot read Secret {key}: {error}"))))?;
    let Some(source) = source else {
        let message = format!("Waiting for Secret {key} to exist");
        return Err(Blocked::UntilChange(Verdict::waiting(
            Reason::WaitingForBootstrapData,
            message,
        )));
    };
    match secret::value(&source, "value") {
        Some(data) if !data.is_empty() => Ok(data.to_vec()),
        _ => Err(Blocked::UntilChange(invalid(format!(
            "Secret {key} has no data under the key value"
        )))),
    }
}

/// The Go provider writes the user data first, so it leaves a Secret for a VM that it could not make.
/// Only its contents can show whose it is.
pub async fn was_left_by_go(scope: &Scope<'_>, existing: &Secret, source: &[u8]) -> bool {
    let Some(owner) = scope.seen.owner.as_deref() else {
        return false;
    };
    let data = secret::value(existing, DATA_KEY).unwrap_or_default();
    let is_of_cluster = existing
        .label(label::CLUSTER_NAME)
        .is_none_or(|name| name == owner.spec.cluster_name);
    if !user_data::is_unstamped(existing) || !is_of_cluster || data.is_empty() {
        return false;
    }
    data == source || has_our_key(scope, data).await
}

async fn has_our_key(scope: &Scope<'_>, data: &[u8]) -> bool {
    let Some(cluster) = scope.seen.parent.as_deref() else {
        return false;
    };
    let keys = keys::read(scope.context, scope.pass, cluster).await;
    matches!(keys, Ok(Some(keys)) if keys.is_in(&String::from_utf8_lossy(data)))
}
