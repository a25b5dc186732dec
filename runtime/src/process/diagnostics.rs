//! Serves `/metrics`, to those whom the cluster's RBAC allows to get that path.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use k8s_openapi::api::authentication::v1::TokenReview;
use k8s_openapi::api::authorization::v1::{
    NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::client::kubeconfig;
use crate::digest;
use crate::telemetry::metrics;

const PATH: &str = "/metrics";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// A token that was allowed this recently is reviewed out of turn, so that strangers cannot shut it out.
const KNOWN_FOR: Duration = Duration::from_secs(900);
/// With the next, so that strangers cannot turn this port against the API server.
const REVIEWS_AT_ONCE: usize = 2;
const REFUSAL_DELAY: Duration = Duration::from_millis(250);

pub enum Access {
    Open,
    /// Reviewed in the cluster of this kubeconfig or, with none, of the usual credentials.
    Reviewed(Option<PathBuf>),
}

struct Guard {
    access: Access,
    /// By the token's digest.
    allowed: Mutex<HashMap<Vec<u8>, Instant>>,
    reviews: Semaphore,
}

pub fn routes(access: Access) -> Router {
    let guard = Guard {
        access,
        allowed: Mutex::default(),
        reviews: Semaphore::new(REVIEWS_AT_ONCE),
    };
    Router::new().route(PATH, get(answer)).with_state(Arc::new(guard))
}

async fn answer(State(guard): State<Arc<Guard>>, headers: HeaderMap) -> Result<Response, StatusCode> {
    guard.admit(&headers).await?;
    let text = metrics::text().map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}

impl Guard {
    async fn admit(&self, headers: &HeaderMap) -> Result<(), StatusCode> {
        let Access::Reviewed(kubeconfig) = &self.access else {
            return Ok(());
        };
        let token = headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let token = token.ok_or(StatusCode::UNAUTHORIZED)?;
        let digest = digest::bytes(&[token.as_bytes()]);
        self.allowed.lock().retain(|_, since| since.elapsed() < KNOWN_FOR);
        let age = self.allowed.lock().get(&digest).map(Instant::elapsed);
        let _turn = match age {
            Some(age) if age < TRUSTED_FOR => return Ok(()),
            Some(_) => None,
            None => Some(
                self.reviews
                    .try_acquire()
                    .map_err(|_| StatusCode::TOO_MANY_REQUESTS)?,
            ),
        };
        let status = review(kubeconfig.as_ref(), token).await.unwrap_or_else(|error| {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot tell who asks for the metrics"
            );
            StatusCode::SERVICE_UNAVAILABLE
        });
        if !status.is_success() {
            self.allowed.lock().remove(&digest);
            tokio::time::sleep(REFUSAL_DELAY).await;
            return Err(status);
        }
        self.allowed.lock().insert(digest, Instant::now());
        Ok(())
    }
}

/// Reviews are rare, so connecting for each is the simplest way to follow rotated credentials.
async fn review(kubeconfig: Option<&PathBuf>, token: &str) -> anyhow::Result<StatusCode> {
    let client = kubeconfig::connect(kubeconfig.map(PathBuf::as_path), None)?;
    let mut question = TokenReview::default();
    question.spec.token = Some(token.into());
    let identity: TokenReview = client.create("", &question).await?;
    let authenticated = identity
        .status
        .filter(|status| status.authenticated == Some(true));
    let Some(user) = authenticated.and_then(|status| status.user) else {
        return Ok(StatusCode::UNAUTHORIZED);
    };
    let spec = SubjectAccessReviewSpec {
        user: user.username,
        uid: user.uid,
        groups: user.groups,
        extra: user.extra,
        non_resource_attributes: Some(NonResourceAttributes {
            path: Some(PATH.into()),
            verb: Some("get".into()),
        }),
        resource_attributes: None,
    };
    let question = SubjectAccessReview {
        spec,
        ..SubjectAccessReview::default()
    };
    let answer: SubjectAccessReview = client.create("", &question).await?;
    let is_allowed = answer.status.is_some_and(|status| status.allowed);
    Ok(if is_allowed {
        StatusCode::OK
    } else {
        StatusCode::FORBIDDEN
    })
}
