//! Performs one action on a cluster's NetworkPolicies.

use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Key};
use capkv_runtime::controller::actions::Outcome;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::decide::{Action, name_is_taken};
use super::place::Place;
use crate::controllers::cluster::scope::Scope;
use crate::status::{Failure, Reason, Verdict};

pub async fn act(scope: &Scope<'_>, action: &Action<'_>) -> Result<Outcome, Failure> {
    let Scope { context, pass, .. } = *scope;
    let object = scope.object();
    let policies = async |place: &Place| {
        let target = context.infra(pass, object, place.location()).await?;
        Ok::<_, Failure>(target.connection.network_policies(pass, target.scope()))
    };
    let failed = |place: &Place, error: &Error| {
        let message = format!("Cannot write the NetworkPolicy in {place}: {error}");
        Verdict::problem(Reason::NetworkPolicyFailed, message)
    };
    match action {
        Action::RecordPlaces(patch) => {
            context.kubevirt_clusters.merge(pass, object, patch).await?;
            return Ok(Outcome::Changed);
        }
        Action::Create(place, policy) => {
            let created = policies(place)
                .await?
                .create(pass, &place.namespace, policy)
                .await;
            created.map_err(|error| {
                if error.is_conflict() {
                    name_is_taken(&Key::new(&place.namespace, policy.name()))
                } else {
                    failed(place, &error)
                }
            })?;
            tracing::info!(place = place.to_string(), "created the NetworkPolicy");
        }
        Action::Update(place, old, new) => {
            let updated = policies(place)
                .await?
                .patch(pass, old, replacing_spec(old, new))
                .await;
            updated.map_err(|error| Failure::unless_conflict(error, |error| failed(place, error)))?;
            tracing::info!(place = place.to_string(), "updated the NetworkPolicy");
        }
        Action::Delete(place, policy) => {
            let policies = policies(place).await?;
            let deleted = policies
                .client()
                .delete(*policy, DeleteParams::background())
                .await;
            deleted.map_err(|error| failed(place, &error))?;
            tracing::info!(place = place.to_string(), "deleted the NetworkPolicy");
        }
    }
    Ok(Outcome::Settled)
}

/// A merge patch replaces lists, but would keep whatever else has been added to the selector.
fn replacing_spec(old: &NetworkPolicy, new: &NetworkPolicySpec) -> Value {
    let mut spec = json!(new);
    let selector = &mut spec["podSelector"];
    selector["matchExpressions"] = Value::Null;
    let selectors = old.spec.iter().flat_map(|spec| &spec.pod_selector);
    for (key, _) in selectors.flat_map(|selector| &selector.match_labels).flatten() {
        if selector["matchLabels"].get(key).is_none() {
            selector["matchLabels"][key] = Value::Null;
        }
    }
    json!({ "spec": spec })
}
