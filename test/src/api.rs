//! An administrator's client for one API server, on plain JSON. It shares no types with the product,
//! so a misnamed field cannot cancel out.

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use serde_json::{Value, json};

use crate::kinds::{EVENT, Kind, SECRET, SERVICE_ACCOUNT};
use crate::wait::eventually;

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";

/// Works in one namespace or, with none, on cluster-scoped objects and across namespaces.
#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    pub namespace: String,
}

impl Api {
    pub fn within(&self, namespace: &str) -> Self {
        Self {
            client: self.client.clone(),
            namespace: namespace.to_owned(),
        }
    }

    pub async fn find(&self, kind: Kind, name: &str) -> Result<Option<Value>> {
        match self.send(Method::GET, kind, &format!("/{name}"), None).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    pub async fn get(&self, kind: Kind, name: &str) -> Result<Value> {
        self.find(kind, name)
            .await?
            .with_context(|| format!("{} {name} does not exist", kind.name))
    }

    pub async fn list(&self, kind: Kind, labels: &str) -> Result<Vec<Value>> {
        let mut list = self
            .send(Method::GET, kind, &format!("?labelSelector={labels}"), None)
            .await?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    pub async fn create(&self, kind: Kind, name: &str, object: Value) -> Result<Value> {
        Ok(self
            .send(Method::POST, kind, "", Some(named(kind, name, object)))
            .await?)
    }

    /// Returns what [`Self::create`] would store, and stores nothing.
    pub async fn dry_run(&self, kind: Kind, name: &str, object: Value) -> Result<Value> {
        Ok(self
            .send(Method::POST, kind, "?dryRun=All", Some(named(kind, name, object)))
            .await?)
    }

    /// As [`Self::dry_run`], by server-side apply.
    pub async fn dry_run_apply(&self, kind: Kind, name: &str, object: Value) -> Result<Value> {
        let target = format!("/{name}?dryRun=All&fieldManager=lab");
        Ok(self
            .send_as(
                "application/apply-patch+yaml",
                Method::PATCH,
                kind,
                &target,
                Some(named(kind, name, object)),
            )
            .await?)
    }

    /// Returns the object of this name, creating it if need be.
    pub async fn ensure(&self, kind: Kind, name: &str, object: Value) -> Result<Value> {
        match self.find(kind, name).await? {
            Some(existing) => Ok(existing),
            None => self.create(kind, name, object).await,
        }
    }

    /// A JSON merge patch. `name` may end in a query.
    pub async fn patch(&self, kind: Kind, name: &str, patch: Value) -> Result<Value> {
        Ok(self
            .send(Method::PATCH, kind, &format!("/{name}"), Some(patch))
            .await?)
    }

    pub async fn patch_status(&self, kind: Kind, name: &str, status: Value) -> Result<Value> {
        self.patch(kind, &format!("{name}/status"), json!({ "status": status }))
            .await
    }

    pub async fn post(&self, kind: Kind, subresource: &str, body: Value) -> Result<Value> {
        Ok(self
            .send(Method::POST, kind, &format!("/{subresource}"), Some(body))
            .await?)
    }

    /// Succeeds if the object is already gone. `name` may end in a query.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<()> {
        match self.send(Method::DELETE, kind, &format!("/{name}"), None).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            other => Ok(other.map(drop)?),
        }
    }

    pub async fn set_finalizer(
        &self,
        kind: Kind,
        object: &Value,
        finalizer: &str,
        present: bool,
    ) -> Result<()> {
        let held = items(&object["metadata"]["finalizers"]);
        if held.iter().any(|other| other == finalizer) != present {
            let others = held.iter().map(text).filter(|other| *other != finalizer);
            let finalizers: Vec<_> = others.chain(present.then_some(finalizer)).collect();
            let metadata =
                json!({ "finalizers": finalizers, "resourceVersion": object["metadata"]["resourceVersion"] });
            self.patch(kind, name(object), json!({ "metadata": metadata }))
                .await?;
        }
        Ok(())
    }

    pub async fn create_secret(&self, name: &str, key: &str, bytes: impl AsRef<[u8]>) -> Result<Value> {
        self.create(SECRET, name, json!({ "data": { key: encode(bytes) } }))
            .await
    }

    pub async fn token(&self, service_account: &str) -> Result<String> {
        let request = json!({ "spec": { "expirationSeconds": 86_400 } });
        let answer = self
            .post(SERVICE_ACCOUNT, &format!("{service_account}/token"), request)
            .await?;
        Ok(text(&answer["status"]["token"]).to_owned())
    }

    /// Waits until the object exists and `holds`.
    pub async fn until(&self, kind: Kind, name: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(|| async {
            let mut object = self.get(kind, name).await?;
            object["metadata"]["managedFields"].take();
            ensure!(holds(&object), "{} {name} is {object}", kind.name);
            Ok(object)
        })
        .await
    }

    pub async fn until_exists(&self, kind: Kind, name: &str) -> Result<Value> {
        self.until(kind, name, |_| true).await
    }

    /// Waits until the object's Ready condition gives this reason.
    pub async fn until_reason(&self, kind: Kind, name: &str, reason: &str) -> Result<Value> {
        let reached = self
            .until(kind, name, |object| {
                condition(object, "Ready")["reason"] == reason
            })
            .await;
        reached.with_context(|| format!("expected the reason {reason}"))
    }

    /// Waits until the object's condition of this type gives this reason, and returns its message.
    pub async fn until_condition(
        &self,
        kind: Kind,
        name: &str,
        of_type: &str,
        reason: &str,
    ) -> Result<String> {
        let reached = self
            .until(kind, name, |object| {
                condition(object, of_type)["reason"] == reason
            })
            .await;
        let object = reached.with_context(|| format!("expected {of_type} to give the reason {reason}"))?;
        Ok(text(&condition(&object, of_type)["message"]).to_owned())
    }

    pub async fn annotate(&self, kind: Kind, name: &str, key: &str, value: Option<&str>) -> Result<Value> {
        self.patch(
            kind,
            name,
            json!({ "metadata": { "annotations": { key: value } } }),
        )
        .await
    }

    pub async fn until_gone(&self, kind: Kind, name: &str) -> Result<()> {
        eventually(|| async {
            match self.find(kind, name).await? {
                Some(object) => bail!("{} {name} remains: {}", kind.name, object["status"]),
                None => Ok(()),
            }
        })
        .await
    }

    /// Waits until there are `count` objects of a kind, and all are ready.
    pub async fn until_all_ready(&self, kind: Kind, count: u64) -> Result<Vec<Value>> {
        eventually(|| async {
            let objects = self.list(kind, "").await?;
            if let Some(waiting) = objects.iter().find(|object| !is_ready(object)) {
                bail!(
                    "{} {} is not ready: {}",
                    kind.name,
                    name(waiting),
                    condition(waiting, "Ready")
                );
            }
            ensure!(
                objects.len() as u64 == count,
                "there are {} of {count} {}",
                objects.len(),
                kind.plural()
            );
            Ok(objects)
        })
        .await
    }

    /// The kind, name and UID of every object of these kinds, to show later that none was replaced.
    pub async fn identities(&self, kinds: &[Kind]) -> Result<Vec<String>> {
        let mut identities = Vec::new();
        for kind in kinds {
            for object in self
                .list(*kind, "")
                .await?
                .iter()
                .filter(|object| !is_deleting(object))
            {
                identities.push(format!(
                    "{} {} {}",
                    kind.name,
                    name(object),
                    object["metadata"]["uid"]
                ));
            }
        }
        Ok(identities)
    }

    pub async fn until_none(&self, kinds: &[Kind], labels: &str) -> Result<()> {
        for kind in kinds {
            eventually(|| async {
                let left = self.list(*kind, labels).await?;
                ensure!(
                    left.is_empty(),
                    "{} left: {:?}",
                    kind.plural(),
                    left.iter().map(name).collect::<Vec<_>>()
                );
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Waits for an Event about the object of this name, and returns its message.
    pub async fn until_event(&self, about: &str, reason: &str) -> Result<String> {
        eventually(|| async {
            let events = self.list(EVENT, "").await?;
            let event = events
                .iter()
                .find(|event| event["involvedObject"]["name"] == about && event["reason"] == reason);
            Ok(
                text(&event.with_context(|| format!("no {reason} Event about {about}"))?["message"])
                    .to_owned(),
            )
        })
        .await
    }

    async fn send(&self, method: Method, kind: Kind, rest: &str, body: Option<Value>) -> kube::Result<Value> {
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        self.send_as(content_type, method, kind, rest, body).await
    }

    async fn send_as(
        &self,
        content_type: &str,
        method: Method,
        kind: Kind,
        rest: &str,
        body: Option<Value>,
    ) -> kube::Result<Value> {
        let root = if kind.api_version.contains('/') {
            "apis"
        } else {
            "api"
        };
        let scope = if self.namespace.is_empty() {
            String::new()
        } else {
            format!("/namespaces/{}", self.namespace)
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!(
                "/{root}/{}{scope}/{}{rest}",
                kind.api_version,
                kind.plural()
            ))
            .header(http::header::CONTENT_TYPE, content_type)
            .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default());
        self.client
            .request(request.map_err(kube::Error::HttpError)?)
            .await
    }
}

fn named(kind: Kind, name: &str, mut object: Value) -> Value {
    (object["apiVersion"], object["kind"]) = (json!(kind.api_version), json!(kind.name));
    object["metadata"]["name"] = json!(name);
    object
}

/// Applies a JSON merge patch.
pub fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Null if the object has no such condition.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

/// The first address of a LoadBalancer Service, or nothing.
pub fn ingress(service: &Value) -> &str {
    text(&service["status"]["loadBalancer"]["ingress"][0]["ip"])
}

pub fn owned_by(owner: &Value) -> Value {
    let metadata = &owner["metadata"];
    json!([{ "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": metadata["name"], "uid": metadata["uid"] }])
}

pub fn controlled_by(owner: &Value) -> Value {
    let mut references = owned_by(owner);
    references[0]["controller"] = json!(true);
    references
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn decode(value: &Value) -> Result<Vec<u8>> {
    Ok(BASE64_STANDARD.decode(value.as_str().context("the Secret lacks this key")?)?)
}
