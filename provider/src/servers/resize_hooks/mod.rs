//! Cluster API's hooks for updates in place. They only answer: the machine controller does the resizing.
//!
//! A standby is called too, and has no caches, so every answer rests on live reads of the management cluster.

mod verdict;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::routing::post;
use axum::{Json, Router};
use capkv_api::condition::{self, Truth};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Present;
use capkv_api::names::{is_label_value, label};
use capkv_api::resource;
use capkv_runtime::client::{Client, Error, Key, Result, selector};
use capkv_runtime::controller::events::Events;
use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::status::Reason;
use crate::vm::size::RESIZED;
use verdict::{Change, Version};

const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";
/// As in `config/live-resize`.
const EXTENSION: &str = "capkv";
const HOOKS: [&str; 3] = ["CanUpdateMachine", "CanUpdateMachineSet", "UpdateMachine"];
const RETRY_SECONDS: u32 = 5;

resource! {
    ExtensionConfig(Present) in "runtime.cluster.x-k8s.io", "v1beta2", "extensionconfigs", ClusterResourceScope
}

struct Hooks {
    client: Client,
    events: Events,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Request {
    current: Value,
    desired: Value,
}

pub fn routes(client: Client, events: Events) -> Router {
    Router::new()
        .route(&format!("/{API_VERSION}/discovery"), post(async || discover()))
        .route(&format!("/{API_VERSION}/{{hook}}/{{handler}}"), post(answer))
        .with_state(Arc::new(Hooks { client, events }))
}

fn discover() -> Json<Value> {
    let handlers = HOOKS.map(|hook| json!({ "name": hook.to_lowercase(), "requestHook": { "apiVersion": API_VERSION, "hook": hook } }));
    Json(json!({ "status": "Success", "handlers": handlers }))
}

/// Cluster API sends no content type, which axum's `Json` would refuse. It tries again after a failure.
async fn answer(
    State(hooks): State<Arc<Hooks>>,
    Path((hook, _)): Path<(String, String)>,
    body: Bytes,
) -> Json<Value> {
    Json(match hooks.answer(&hook, &body).await {
        Ok(mut reply) => {
            reply["status"] = json!("Success");
            reply
        }
        Err(error) => json!({ "status": "Failure", "message": error.to_string() }),
    })
}

impl Hooks {
    async fn answer(&self, hook: &str, body: &[u8]) -> Result<Value> {
        // Callers are not authenticated, so nothing is read for them until the operator has turned this on.
        if !matches!(
            self.client.get::<ExtensionConfig>(&Key::new("", EXTENSION)).await,
            Ok(Some(_))
        ) {
            return Err(Error::other(format!(
                "capkv cannot read the ExtensionConfig {EXTENSION}"
            )));
        }
        let request: &Request =
            &serde_json::from_slice(body).map_err(|_| Error::other("the request is not a hook's"))?;
        match hook {
            "canupdatemachine" => self.can_update_machine(request).await,
            "canupdatemachineset" => self.can_update_set(request).await,
            "updatemachine" => self.progress(&request.desired["infrastructureMachine"]).await,
            _ => Err(Error::other("there is no such hook")),
        }
    }

    async fn can_update_machine(&self, Request { current, desired }: &Request) -> Result<Value> {
        let object = &current["infrastructureMachine"];
        if object["kind"] != "KubevirtMachine" {
            return Ok(json!({}));
        }
        let machines = Vec::from_iter(self.client.get(&key_of(object)).await?);
        let patch = self.judge(&[current, desired].map(Version::of_machine), &machines);
        Ok(reply(
            "infrastructureMachinePatch",
            patch.map(|spec| json!({ "spec": spec })),
        ))
    }

    async fn can_update_set(&self, Request { current, desired }: &Request) -> Result<Value> {
        let set = key_of(&current["machineSet"]);
        if current["infrastructureMachineTemplate"]["kind"] != "KubevirtMachineTemplate"
            || !is_label_value(&set.name)
        {
            return Ok(json!({}));
        }
        let labels = selector([(label::SET_NAME, Some(set.name.as_str()))]);
        let machines = self.client.list(&set.namespace, &labels).await?;
        let patch = self.judge(&[current, desired].map(Version::of_set), &machines);
        let patch = patch.map(|spec| json!({ "spec": { "template": { "spec": spec } } }));
        Ok(reply("infrastructureMachineTemplatePatch", patch))
    }

    /// The patch of a KubevirtMachine's spec that all these machines can follow, if there is one.
    fn judge(&self, [current, desired]: &[Version; 2], machines: &[KubevirtMachine]) -> Option<Value> {
        let decline = |machine: &KubevirtMachine, cause: &str| {
            let message = format!("Cluster API is to replace the Machine, since {cause}");
            self.events
                .normal(machine, Reason::ResizeDeclined.as_str(), &message);
            None
        };
        let first = machines.first()?;
        let change = match Change::between(current, desired) {
            Ok(change) => change,
            Err(cause) => return decline(first, cause),
        };
        for machine in machines {
            if let Err(cause) = change.fits(machine) {
                return decline(machine, &cause);
            }
        }
        Some(change.patch)
    }

    /// Another provider's machine gets here only if nothing about it changes, so it is done at once.
    async fn progress(&self, object: &Value) -> Result<Value> {
        if object["kind"] != "KubevirtMachine" {
            return Ok(json!({ "retryAfterSeconds": 0 }));
        }
        let machine = self
            .client
            .get::<KubevirtMachine>(&key_of(object))
            .await?
            .unwrap_or_default();
        let told = machine
            .status
            .as_ref()
            .and_then(|status| condition::find(&status.conditions, RESIZED));
        Ok(
            match told.filter(|told| told.observed_generation == machine.metadata.generation) {
                Some(told) if told.status == Truth::True => json!({ "retryAfterSeconds": 0 }),
                // The condition's message may name a host, which is not for an unknown caller.
                _ => {
                    json!({ "retryAfterSeconds": RETRY_SECONDS, "message": format!("See the KubevirtMachine's condition {RESIZED}") })
                }
            },
        )
    }
}

/// With no patch, Cluster API replaces the machines as usual.
fn reply(field: &str, patch: Option<Value>) -> Value {
    patch.map_or(json!({}), |patch| {
        json!({ field: { "patchType": "JSONMergePatch", "patch": ByteString(patch.to_string().into_bytes()) } })
    })
}

fn key_of(object: &Value) -> Key {
    let [namespace, name] =
        ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default());
    Key::new(namespace, name)
}
