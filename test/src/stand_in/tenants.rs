//! In place of tenants' API servers, of which the lab cannot run a thousand. A request's token names its tenant.
//!
//! It stores objects by their paths, and validates nothing. Its watches tell of no change.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures::stream;
use http::{HeaderMap, Method, StatusCode, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use super::Task;
use crate::api::name;
use crate::network::{GATEWAY, next_port};
use crate::{pki, plane};

/// Its Nodes change as fast as they are read, and each has 100,000 labels.
pub const HOSTILE: &str = "hostile";
/// It answers nothing.
pub const DEAD: &str = "dead";

/// By token, and then by path.
type Objects = Arc<Mutex<HashMap<String, BTreeMap<String, Value>>>>;

pub struct Tenants {
    objects: Objects,
    address: String,
    authority: String,
    _server: Task,
}

impl Tenants {
    pub async fn start() -> Result<Self> {
        let (identity, objects) = (pki::issue(["kubernetes"])?, Objects::default());
        let (tls, listener) = (
            identity.acceptor()?,
            TcpListener::bind((GATEWAY, next_port())).await?,
        );
        let address = listener.local_addr()?.to_string();
        let service = TowerToHyperService::new(Router::new().fallback(answer).with_state(objects.clone()));
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, service) = (tls.clone(), service.clone());
                tokio::spawn(async move {
                    stream.set_nodelay(true).ok()?;
                    let stream = TokioIo::new(tls.accept(stream).await.ok()?);
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, service)
                        .await
                        .ok()
                });
            }
        });
        Ok(Self {
            objects,
            address,
            authority: identity.authority,
            _server: Task::new(server),
        })
    }

    /// Makes a tenant with these objects, by their paths, and returns its kubeconfig.
    pub fn add(&self, token: &str, objects: impl IntoIterator<Item = (String, Value)>) -> String {
        let system = json!({ "metadata": { "name": "kube-system", "uid": token } });
        let all = objects
            .into_iter()
            .chain([("/api/v1/namespaces/kube-system".into(), system)]);
        self.objects.lock().insert(token.into(), all.collect());
        plane::kubeconfig(&self.address, &self.authority, token, "default")
    }
}

async fn answer(
    State(all): State<Objects>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let bearer = headers
        .get(http::header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    let token = bearer.unwrap_or_default().trim_start_matches("Bearer ");
    let (path, query) = (
        uri.path().trim_end_matches("/status"),
        uri.query().unwrap_or_default(),
    );
    if token == DEAD {
        return std::future::pending().await;
    }
    if query.contains("watch=true") {
        return watch(token == HOSTILE && path.ends_with("/nodes")).into_response();
    }
    let mut all = all.lock();
    let objects = all.entry(token.into()).or_default();
    let (last, body) = (
        path.rsplit('/').next().unwrap_or_default(),
        serde_json::from_slice(&body).unwrap_or_default(),
    );
    if method == Method::POST {
        let mut body: Value = body;
        body["metadata"]["namespace"] = json!(path.rsplit('/').nth(1));
        objects.insert(format!("{path}/{}", name(&body)), body.clone());
        return Json(body).into_response();
    }
    if query.contains("limit=") {
        let of_kind = objects
            .iter()
            .filter(|(path, _)| path.rsplit('/').nth(1) == Some(last));
        let items: Vec<_> = of_kind.map(|(_, object)| object).collect();
        return Json(json!({ "metadata": { "resourceVersion": "1" }, "items": items })).into_response();
    }
    let Some(object) = objects.get_mut(path) else {
        let status =
            json!({ "status": "Failure", "reason": "NotFound", "code": 404, "details": { "name": last } });
        return (StatusCode::NOT_FOUND, Json(status)).into_response();
    };
    if method == Method::PATCH {
        let version = object["metadata"]["resourceVersion"]
            .as_str()
            .and_then(|text| text.parse().ok());
        json_patch::merge(object, &body);
        object["metadata"]["resourceVersion"] = json!((version.unwrap_or(1_u64) + 1).to_string());
    }
    Json(object.clone()).into_response()
}

fn watch(is_flood: bool) -> Body {
    if !is_flood {
        return Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
    }
    let labels = Map::from_iter((0..100_000).map(|index| (format!("{index:x}"), json!(""))));
    let node = json!({ "metadata": { "name": "large", "resourceVersion": "2", "labels": labels } });
    let event = Bytes::from(format!("{{\"type\":\"MODIFIED\",\"object\":{node}}}\n"));
    Body::from_stream(stream::repeat(Ok::<_, Infallible>(event)))
}
