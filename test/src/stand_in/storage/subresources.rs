//! virt-api's `addvolume` and `removevolume`, as an aggregated API. They answer before anything has happened.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing};
use capkv_runtime::process::server::{self, Tls, TlsVersion};
use serde_json::{Value, json};

use super::hotplug::{edited, write};
use super::{Requests, has_old_gate};
use crate::api::{Api, condition, items};
use crate::kinds::{API_SERVICE, Kind, SERVICE, SLICE, VM, VMI};
use crate::network::{self, GATEWAY};

const GROUP: &str = "subresources.kubevirt.io";

/// They are served until the lab ends.
pub(super) async fn install(api: &Api, requests: Arc<Requests>) -> Result<()> {
    let discovery = json!({ "kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{GROUP}/v1"), "resources": [
        { "name": "virtualmachines/addvolume", "singularName": "", "namespaced": true, "kind": "", "verbs": [] },
    ] });
    let routes = Router::new()
        .route(&format!("/apis/{GROUP}/v1"), routing::get(Json(discovery)))
        .route(
            &format!("/apis/{GROUP}/v1/namespaces/{{namespace}}/{{plural}}/{{name}}/{{action}}"),
            routing::put(answer),
        )
        .with_state((api.clone(), requests));
    let port = network::next_port();
    server::serve(
        (GATEWAY, port).into(),
        routes,
        Some(Tls::self_signed(TlsVersion::Tls13)?),
    )?;

    api.create(
        SERVICE,
        "virt-api",
        json!({ "spec": { "ports": [{ "name": "api", "port": 443 }] } }),
    )
    .await?;
    let slice = json!({
        "metadata": { "labels": { "kubernetes.io/service-name": "virt-api" } },
        "addressType": "IPv4", "ports": [{ "name": "api", "port": port }], "endpoints": [{ "addresses": [GATEWAY] }],
    });
    api.create(SLICE, "virt-api", slice).await?;
    let spec = json!({
        "group": GROUP, "version": "v1", "groupPriorityMinimum": 1000, "versionPriority": 15,
        "service": { "namespace": api.namespace, "name": "virt-api" }, "insecureSkipTLSVerify": true,
    });
    let (cluster, name) = (api.within(""), format!("v1.{GROUP}"));
    cluster
        .create(API_SERVICE, &name, json!({ "spec": spec }))
        .await?;
    cluster
        .until(API_SERVICE, &name, |service| {
            condition(service, "Available")["status"] == "True"
        })
        .await
        .map(drop)
}

async fn answer(
    State((api, requests)): State<(Api, Arc<Requests>)>,
    Path((namespace, plural, name, action)): Path<(String, String, String, String)>,
    body: String,
) -> Response {
    // Like KubeVirt, it asks for no content type. Go's client sends none.
    let Ok(options) = serde_json::from_str::<Value>(&body) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    requests.all.fetch_add(1, Ordering::Relaxed);
    let kind = if plural == VM.plural() { VM } else { VMI };
    let key = if action == "addvolume" {
        "addVolumeOptions"
    } else {
        "removeVolumeOptions"
    };
    let outcome = accept(&api.within(&namespace), kind, &name, json!({ key: options })).await;
    let (code, message) = match outcome {
        Ok(None) => return StatusCode::ACCEPTED.into_response(),
        Ok(Some((code, message))) => (code, message.to_owned()),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
    };
    if code == StatusCode::UNPROCESSABLE_ENTITY {
        requests.collided.fetch_add(1, Ordering::Relaxed);
    }
    let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
    let status = json!({ "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message });
    (code, Json(status)).into_response()
}

/// Returns the refusal, if there is one.
async fn accept(
    api: &Api,
    kind: Kind,
    name: &str,
    request: Value,
) -> Result<Option<(StatusCode, &'static str)>> {
    let is_old = has_old_gate(api).await?;
    if kind == VMI && !is_old {
        return Ok(Some((StatusCode::BAD_REQUEST, "the VMI is owned by a VM")));
    }
    let added = &request["addVolumeOptions"]["name"];
    let volume = if added.is_null() {
        &request["removeVolumeOptions"]["name"]
    } else {
        added
    };
    let mut first_seen = None;
    loop {
        let Some(object) = api.find(kind, name).await? else {
            return Ok(Some((StatusCode::NOT_FOUND, "not found")));
        };
        let spec = if kind == VM {
            &object["spec"]["template"]["spec"]
        } else {
            &object["spec"]
        };
        let queued = &object["status"]["volumeRequests"];
        // KubeVirt's patch tests the list that it changes, and nothing else.
        let list = if kind == VM && is_old {
            queued
        } else {
            &spec["volumes"]
        };
        if *first_seen.get_or_insert_with(|| list.clone()) != *list {
            return Ok(Some((
                StatusCode::UNPROCESSABLE_ENTITY,
                "the server rejected our request",
            )));
        }
        let is_there = items(&spec["volumes"])
            .iter()
            .any(|entry| entry["name"] == *volume);
        if is_there != added.is_null() || items(queued).contains(&request) {
            return Ok(Some((
                StatusCode::CONFLICT,
                "the volume already exists, or does not exist",
            )));
        }
        let patch = match kind {
            VM if is_old => {
                json!({ "status": { "volumeRequests": ([items(queued), std::slice::from_ref(&request)].concat()) } })
            }
            VM => json!({ "spec": { "template": { "spec": edited(spec, [&request]) } } }),
            _ => json!({ "spec": edited(spec, [&request]) }),
        };
        match write(api, kind, &object, patch).await {
            Err(error) if error.to_string().contains("Conflict") => {}
            outcome => return outcome.map(|_| None),
        }
    }
}
