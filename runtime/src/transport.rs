//! Connections to one API server.
//!
//! kube's own speak HTTP/1.1, which takes a connection for each watch and cannot tell a quiet one from a
//! dead one. HTTP/2 shares one, and pings it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body::Frame;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ClientBuilder, ConfigExt, DynBody};
use parking_lot::Mutex;
use tower::retry::{Policy, RetryLayer};
use tower::util::BoxService;
use tower::{BoxError, Service, ServiceBuilder};

const CONNECT_DEADLINE: Duration = Duration::from_secs(8);
/// A connection is given up after this long without a frame and as long again without an answer to a ping.
const PING_INTERVAL: Duration = Duration::from_secs(8);
/// API servers allow 100 by default, and hyper would queue the next behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 64;

type Connector = TimeoutConnector<HttpsConnector<HttpConnector>>;
type Connection = Arc<hyper_util::client::legacy::Client<Connector, Body>>;
type Stack = BoxService<Request<Body>, Response<Box<DynBody>>, BoxError>;

pub fn builder(config: kube::Config) -> Result<ClientBuilder<Stack>, BoxError> {
    if config.proxy_url.is_some() {
        return Ok(ClientBuilder::try_from(config)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut tls =
        HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut connector = TimeoutConnector::new(tls.enable_all_versions().wrap_connector(tcp));
    connector.set_connect_timeout(Some(CONNECT_DEADLINE));
    let stack = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(RetryLayer::new(Patience(RetryPolicy::server_retry())))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(Pool(Arc::new((connector, Mutex::default()))));
    Ok(ClientBuilder::new(BoxService::new(stack), config.default_namespace))
}

/// Waits as long as a busy API server asks, except over an eviction: there 429 is a disruption budget's
/// refusal, which a worker must not sit out.
#[derive(Clone)]
struct Patience(RetryPolicy);

impl<B> Policy<Request<Body>, Response<B>, BoxError> for Patience {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        answer: &mut Result<Response<B>, BoxError>,
    ) -> Option<Self::Future> {
        let is_eviction =
            request.method() == http::Method::POST && request.uri().path().ends_with("/eviction");
        if is_eviction { None } else { self.0.retry(request, answer) }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<B>, _>::clone_request(&mut self.0, request)
    }
}

/// Each call holds a reference to its connection until its answer ends, and so they count the streams.
#[derive(Clone)]
struct Pool(Arc<(Connector, Mutex<Vec<Connection>>)>);

impl Pool {
    fn with_room(&self) -> Connection {
        let (connector, connections) = &*self.0;
        let mut connections = connections.lock();
        connections.iter().find(|it| Arc::strong_count(it) <= STREAMS_PER_CONNECTION).cloned().unwrap_or_else(
            || {
                let connection = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
                    .timer(TokioTimer::new())
                    .pool_timer(TokioTimer::new())
                    .http2_keep_alive_interval(PING_INTERVAL)
                    .http2_keep_alive_timeout(PING_INTERVAL)
                    .http2_keep_alive_while_idle(true)
                    .http2_initial_stream_window_size(256 * 1024)
                    .build(connector.clone());
                let connection = Arc::new(connection);
                connections.push(connection.clone());
                connection
            },
        )
    }
}

impl Service<Request<Body>> for Pool {
    type Response = Response<Box<DynBody>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let connection = self.with_room();
        let answer = connection.request(request);
        answer
            .map(|answer| Ok(answer?.map(|body| Box::new(Stream { body, _connection: connection }) as _)))
            .boxed()
    }
}

struct Stream {
    body: hyper::body::Incoming,
    _connection: Connection,
}

impl HttpBody for Stream {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.body).poll_frame(context).map_err(Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_429_is_waited_out_unless_it_refuses_an_eviction() {
        for (path, expected) in [("/api/v1/nodes", Some(3)), ("/api/v1/namespaces/a/pods/b/eviction", None)] {
            let mut request = Request::post(path).body(Body::empty()).unwrap();
            let answer = Response::builder().status(429).header("Retry-After", 3).body(()).unwrap();
            let wait = Patience(RetryPolicy::server_retry()).retry(&mut request, &mut Ok(answer));
            assert_eq!(wait.map(|it| (it.deadline() - tokio::time::Instant::now()).as_secs()), expected);
        }
    }
}
