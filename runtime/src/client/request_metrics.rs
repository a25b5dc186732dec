//! Counts a client's requests, and keeps track of whether its cluster answers.

use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use tower::Service;

use crate::telemetry::metrics::{Counters, GaugeGuard, Gauges};

/// A caller that gives up sooner than this says nothing about the cluster.
const SILENCE: Duration = Duration::from_secs(4);

static REQUESTS: LazyLock<Counters> = LazyLock::new(|| {
    Counters::new(
        "api_requests",
        "Requests to API servers, by the cluster's role, verb and result",
    )
});
static CLUSTERS: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new(
        "clusters",
        "API servers in use, by role and by whether the last request got through",
    )
});

/// What a cluster is to this process.
#[derive(Clone, Copy, Debug, Default)]
pub enum Role {
    #[default]
    Management,
    Infra,
    Tenant,
}

#[derive(Default)]
pub struct Reachability {
    pub role: Role,
    last: Option<(bool, GaugeGuard)>,
}

impl Reachability {
    fn note(&mut self, verb: &'static str, result: &'static str) {
        let cluster = ("cluster", ["management", "infra", "tenant"][self.role as usize]);
        REQUESTS.add(&[cluster, ("verb", verb), ("result", result)], 1);
        let is_reachable = !["failed", "unauthorized"].contains(&result);
        if self.last.as_ref().is_none_or(|(was, _)| *was != is_reachable) {
            CLUSTERS.declare(&[cluster, ("state", "unreachable")]);
            let state = ("state", if is_reachable { "reachable" } else { "unreachable" });
            self.last = Some((is_reachable, CLUSTERS.count(&[cluster, state])));
        }
    }
}

pub struct RequestMetrics<S> {
    pub inner: S,
    pub reachability: Arc<Mutex<Reachability>>,
}

impl<S, In, Out> Service<Request<In>> for RequestMetrics<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let call = Call {
            reachability: self.reachability.clone(),
            verb: verb(&request),
            start: Instant::now(),
            result: None,
        };
        self.inner
            .call(request)
            .inspect(move |answer| call.end(answer.as_ref().ok().map(Response::status)))
            .boxed()
    }
}

struct Call {
    reachability: Arc<Mutex<Reachability>>,
    verb: &'static str,
    start: Instant,
    result: Option<&'static str>,
}

impl Call {
    fn end(mut self, status: Option<StatusCode>) {
        self.result = Some(match status.map(|status| status.as_u16()) {
            Some(..400) => "ok",
            Some(401) => "unauthorized",
            Some(404) => "not_found",
            Some(409) => "conflict",
            Some(429) => "throttled",
            Some(..500) => "refused",
            Some(500) => "error",
            Some(_) | None => "failed",
        });
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(result) = self
            .result
            .or((self.start.elapsed() > SILENCE).then_some("failed"))
        {
            self.reachability.lock().note(self.verb, result);
        }
    }
}

pub fn verb<B>(request: &Request<B>) -> &'static str {
    match *request.method() {
        Method::POST => "create",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ if request
            .uri()
            .query()
            .is_some_and(|query| query.contains("watch=true")) =>
        {
            "watch"
        }
        _ if request.extensions().get::<&'static str>() == Some(&"list") => "list",
        _ => "get",
    }
}
