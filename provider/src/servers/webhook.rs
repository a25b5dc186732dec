//! Keeps the spec of a KubevirtMachineTemplate immutable. Cluster API rolls machines when a template's
//! name changes, so an edit in place would leave old and new machines silently different.
//!
//! A CEL rule cannot do this job, because it cannot tell the topology controller's dry runs.

use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use axum::{Json, Router};
use capkv_runtime::process::server::{self, Tls};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::flags::Flags;

const PATH: &str = "/validate-infrastructure-cluster-x-k8s-io-v1alpha1-kubevirtmachinetemplate";
/// A review holds the old and the new object, each of at most 3 MiB.
const MAX_REVIEW_BYTES: usize = 7 * 1024 * 1024;

/// `others` are served on the same port.
pub fn serve(flags: &Flags, others: Router) -> anyhow::Result<()> {
    let (certificate, key) = (
        flags.webhook_cert_dir.join("tls.crt"),
        flags.webhook_cert_dir.join("tls.key"),
    );
    if flags.webhook_port == 0 {
        return Ok(());
    }
    if !certificate.try_exists()? {
        tracing::warn!(
            missing = certificate.display().to_string(),
            "not serving the template webhook"
        );
        return Ok(());
    }
    let routes = Router::new()
        .route(
            PATH,
            post(async |Json(review): Json<Review>| Json(answer(&review))),
        )
        .merge(others)
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES));
    let tls = Tls::from_files(&certificate, &key, flags.tls_min_version)?;
    server::serve(
        (flags.webhook_host, flags.webhook_port).into(),
        server::few_at_a_time(routes),
        Some(tls),
    )
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Review {
    api_version: String,
    request: Request,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    dry_run: Option<bool>,
    object: Option<Template>,
    old_object: Option<Template>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    annotations: Option<Annotations>,
}

#[derive(Deserialize)]
struct Annotations {
    #[serde(rename = "topology.cluster.x-k8s.io/dry-run")]
    topology_dry_run: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    template: Machine,
}

#[derive(Default, Deserialize)]
struct Machine {
    /// As text, which the API server writes alike for both objects, since a tree takes many times the memory.
    spec: Option<Box<RawValue>>,
}

/// Answers in the version asked, as the Go provider's configuration asks in v1beta1, and on creation too.
fn answer(Review { api_version, request }: &Review) -> Value {
    let [old, new] = [&request.old_object, &request.object].map(|object| {
        object
            .as_ref()
            .and_then(|template| template.spec.template.spec.as_deref())
            .map(RawValue::get)
    });
    let mark = request
        .object
        .as_ref()
        .and_then(|object| object.metadata.annotations.as_ref()?.topology_dry_run.as_ref());
    let allowed = request.operation != "UPDATE"
        || (request.dry_run == Some(true) && mark.is_some())
        || is_same(old, new);
    let mut response = json!({ "uid": request.uid, "allowed": allowed });
    if !allowed {
        let message = "spec.template.spec is immutable; make a new KubevirtMachineTemplate and refer to that";
        response["status"] = json!({ "code": 403, "reason": "Forbidden", "message": message });
    }
    json!({ "apiVersion": api_version, "kind": "AdmissionReview", "response": response })
}

/// `kubectl apply` stores the null of an empty `labels:` when it creates, and removes it the next time.
fn is_same(old: Option<&str>, new: Option<&str>) -> bool {
    const NULLS: [&str; 3] = [r#""annotations":null"#, r#""labels":null"#, r#""namespace":null"#];
    let without_nulls = |text: &str| {
        let remove = |text: String, null: &&str| {
            text.replace(&format!("{null},"), "")
                .replace(&format!(",{null}"), "")
                .replace(null, "")
        };
        NULLS.iter().fold(text.to_owned(), remove)
    };
    old == new || old.map(without_nulls) == new.map(without_nulls)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_go_providers_configuration_is_answered_in_kind() {
        let request = json!({ "uid": "1", "operation": "CREATE", "object": { "spec": { "template": { "spec": {} } } } });
        let answer = answer(
            &serde_json::from_str(
                &json!({ "apiVersion": "admission.k8s.io/v1beta1", "request": request }).to_string(),
            )
            .unwrap(),
        );
        assert_eq!(answer["apiVersion"], "admission.k8s.io/v1beta1");
        assert_eq!(answer["response"], json!({ "uid": "1", "allowed": true }));
    }
}
