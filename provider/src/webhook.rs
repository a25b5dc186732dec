//! Keeps the spec of a KubevirtMachineTemplate immutable. Cluster API rolls machines when a template's
//! name changes, so an edit in place would leave old and new machines silently different.
//!
//! A CEL rule cannot do this job, because it cannot tell the topology controller's dry runs.

use std::net::Ipv6Addr;

use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use axum::{Json, Router};
use capkv_runtime::server::{self, Tls};
use serde_json::{Value, json};

use crate::flags::Flags;

const PATH: &str = "/validate-infrastructure-cluster-x-k8s-io-v1alpha1-kubevirtmachinetemplate";
const TOPOLOGY_DRY_RUN: &str = "topology.cluster.x-k8s.io/dry-run";
/// A review holds the old and the new object, each of at most 3 MiB.
const MAX_REVIEW_BYTES: usize = 7 * 1024 * 1024;

pub fn serve(flags: &Flags) -> anyhow::Result<()> {
    let (certificate, key) = (flags.webhook_cert_dir.join("tls.crt"), flags.webhook_cert_dir.join("tls.key"));
    if flags.webhook_port == 0 {
        return Ok(());
    }
    if !certificate.try_exists()? {
        tracing::warn!(missing = certificate.display().to_string(), "not serving the template webhook");
        return Ok(());
    }
    let routes = Router::new()
        .route(PATH, post(async |Json(review): Json<Value>| Json(answer(&review))))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES));
    let tls = Tls::from_files(&certificate, &key, flags.tls_min_version)?;
    server::serve((Ipv6Addr::UNSPECIFIED, flags.webhook_port).into(), routes, Some(tls))
}

/// Answers in the version asked, as the Go provider's configuration asks in v1beta1, and on creation too.
fn answer(review: &Value) -> Value {
    let request = &review["request"];
    let (old, new) = (&request["oldObject"], &request["object"]);
    let topology_probe =
        request["dryRun"] == true && new["metadata"]["annotations"][TOPOLOGY_DRY_RUN].is_string();
    let allowed =
        request["operation"] != "UPDATE" || topology_probe || machine_spec(old) == machine_spec(new);
    let mut response = json!({ "uid": request["uid"], "allowed": allowed });
    if !allowed {
        let message = "spec.template.spec is immutable; make a new KubevirtMachineTemplate and refer to that";
        response["status"] = json!({ "code": 403, "reason": "Forbidden", "message": message });
    }
    json!({ "apiVersion": review["apiVersion"], "kind": "AdmissionReview", "response": response })
}

fn machine_spec(template: &Value) -> &Value {
    &template["spec"]["template"]["spec"]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_go_providers_configuration_is_answered_in_kind() {
        let request = json!({ "uid": "1", "operation": "CREATE", "object": { "spec": { "template": { "spec": {} } } } });
        let answer = answer(&json!({ "apiVersion": "admission.k8s.io/v1beta1", "request": request }));
        assert_eq!(answer["apiVersion"], "admission.k8s.io/v1beta1");
        assert_eq!(answer["response"], json!({ "uid": "1", "allowed": true }));
    }
}
