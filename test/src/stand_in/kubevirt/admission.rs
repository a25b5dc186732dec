//! The webhooks of virt-api: they add defaults, refuse what is invalid, guard a VMI's status and judge evictions.

use anyhow::{Result, ensure};
use axum::extract::State;
use axum::{Json, Router, routing};
use capkv_runtime::process::server::{self, Tls, TlsVersion};
use serde_json::{Value, json};

use super::objects::MANAGER;
use super::{defaults, eviction, rules};
use crate::api::{Api, encode, text};
use crate::kinds::{MIGRATION, MUTATING_WEBHOOKS, VM, VMI};
use crate::network::{self, GATEWAY};
use crate::wait::eventually;
use crate::{pki, sandbox};

pub enum Answer {
    /// With the object as it is to be stored.
    Admit(Value),
    Refuse(u16, String),
}

/// The webhooks are served until the lab ends.
pub async fn install(api: &Api) -> Result<()> {
    let (identity, port) = (pki::issue([GATEWAY])?, network::next_port());
    let certificate = sandbox::write(&format!("virt-api-{port}/tls.crt"), identity.certificate)?;
    let key = sandbox::write(&format!("virt-api-{port}/tls.key"), identity.key)?;
    let tls = Tls::from_files(certificate.as_ref(), key.as_ref(), TlsVersion::Tls13)?;
    let routes = Router::new()
        .route("/", routing::post(review))
        .with_state(api.clone());
    server::serve((GATEWAY, port).into(), routes, Some(tls))?;

    let client =
        json!({ "url": format!("https://{GATEWAY}:{port}/"), "caBundle": encode(identity.authority) });
    let is_anothers = format!("request.?options.?fieldManager.orValue('') != '{MANAGER}'");
    let webhook = |name: &str, group: &str, resource: &str, operations: &[&str]| {
        json!({
            "name": format!("{name}.kubevirt.io"),
            "rules": [{ "apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": operations }],
            "matchConditions": [{ "name": "not-kubevirt", "expression": is_anothers }],
            "clientConfig": client, "admissionReviewVersions": ["v1"], "sideEffects": "NoneOnDryRun", "timeoutSeconds": 30,
        })
    };
    let webhooks = json!({ "webhooks": [
        webhook("virtualmachine-validator", "kubevirt.io", &VM.plural(), &["CREATE", "UPDATE"]),
        webhook("virtualmachineinstances-validator", "kubevirt.io", &VMI.plural(), &["CREATE", "UPDATE"]),
        webhook("migration-create-validator", "kubevirt.io", &MIGRATION.plural(), &["CREATE"]),
        webhook("virt-launcher-eviction-interceptor", "", "pods/eviction", &["CREATE"]),
    ] });
    eventually(|| api.ensure(MUTATING_WEBHOOKS, "virt-api", webhooks.clone())).await?;
    until_serving(api).await
}

/// Waits until the API server calls the webhooks. A VM made sooner is stored unchecked.
pub async fn until_serving(api: &Api) -> Result<()> {
    eventually(|| async {
        let outcome = api
            .within("default")
            .dry_run(VM, "probe", json!({ "spec": {} }))
            .await;
        ensure!(
            format!("{outcome:?}").contains("denied the request"),
            "the webhooks are not in force"
        );
        Ok(())
    })
    .await
}

async fn review(State(api): State<Api>, Json(review): Json<Value>) -> Json<Value> {
    let request = &review["request"];
    let answer = answer(&api.within(text(&request["namespace"])), request).await;
    let mut response = match answer.unwrap_or_else(|error| Answer::Refuse(500, format!("{error:#}"))) {
        Answer::Admit(object) => {
            let parts = ["metadata", "spec", "status"]
                .into_iter()
                .filter(|field| object[field] != request["object"][field]);
            let patch: Value = parts
                .map(|field| json!({ "op": "add", "path": format!("/{field}"), "value": object[field] }))
                .collect();
            json!({ "allowed": true, "patchType": "JSONPatch", "patch": encode(patch.to_string()) })
        }
        Answer::Refuse(code, message) => {
            json!({ "allowed": false, "status": { "code": code, "message": message } })
        }
    };
    response["uid"] = request["uid"].clone();
    Json(json!({ "apiVersion": review["apiVersion"], "kind": review["kind"], "response": response }))
}

async fn answer(api: &Api, request: &Value) -> Result<Answer> {
    let (mut object, old) = (request["object"].clone(), &request["oldObject"]);
    let checked = match text(&request["kind"]["kind"]) {
        "Eviction" => return eviction::judge(api, request).await,
        kind if kind == MIGRATION.name => {
            let checked = rules::check_migration(api, &object).await?;
            object = defaults::of_migration(object);
            checked
        }
        kind if kind == VM.name => {
            let checked = rules::check_vm(&object["spec"]);
            if old.is_null() && checked.is_ok() {
                // The request's UID serves as a random UUID.
                object = defaults::of_vm(object, text(&request["uid"]));
            }
            checked
        }
        _ if old.is_null() => {
            object = defaults::of_vmi(object);
            rules::check_vmi(&object["spec"])
        }
        _ => {
            object["status"] = old["status"].clone();
            (object["spec"] == old["spec"])
                .then_some(())
                .ok_or("update of VMI object is restricted".into())
        }
    };
    Ok(checked.map_or_else(|message| Answer::Refuse(422, message), |()| Answer::Admit(object)))
}
