//! Connections to one API server.
//!
//! kube's own speak HTTP/1.1, which takes a connection for each watch and cannot tell a quiet one from a
//! dead one. HTTP/2 shares one, and pings it.

use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ClientBuilder, ConfigExt, DynBody};
use parking_lot::Mutex;
use tower::retry::RetryLayer;
use tower::util::BoxService;
use tower::{BoxError, ServiceBuilder};

use super::proxy::{self, FirstHop};
use super::query::Query;
use super::retry::{Pauses, RetryPolicy};
use super::short_watch::fail_if_short;
use super::{tls, url};

const CONNECT_DEADLINE: Duration = Duration::from_secs(8);
/// For an answer to begin, retries included. A watch that cannot start must not pass for a quiet one.
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);
/// A connection is given up after this long without a frame and as long again without an answer to a ping.
const PING_INTERVAL: Duration = Duration::from_secs(8);
/// API servers allow 100 by default, and hyper would queue the next behind watches that never end.
const STREAMS_PER_CONNECTION: usize = 64;

type Connector = TimeoutConnector<HttpsConnector<FirstHop>>;
type Connection = Arc<hyper_util::client::legacy::Client<Connector, Body>>;
type Stack = BoxService<Request<Body>, Response<Box<DynBody>>, BoxError>;

pub fn builder(config: kube::Config) -> Result<ClientBuilder<Stack>, BoxError> {
    let mut https = HttpsConnectorBuilder::new()
        .with_tls_config(tls::settings(&config)?)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    let mut connector = TimeoutConnector::new(
        https
            .enable_all_versions()
            .wrap_connector(proxy::first_hop(&config)?),
    );
    connector.set_connect_timeout(Some(CONNECT_DEADLINE));
    let pool = Arc::new(Pool {
        server: config.cluster_url.clone(),
        connector,
        connections: Mutex::default(),
        pauses: Pauses::default(),
    });
    let stack = ServiceBuilder::new()
        .timeout(ANSWER_DEADLINE)
        .layer(RetryLayer::new(RetryPolicy::default()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |request| pool.clone().send(request));
    Ok(ClientBuilder::new(
        BoxService::new(stack),
        config.default_namespace,
    ))
}

struct Pool {
    server: Uri,
    connector: Connector,
    /// Each call holds a reference to its connection until its answer ends, and so they count the streams.
    connections: Mutex<Vec<Connection>>,
    pauses: Pauses,
}

impl Pool {
    async fn send(self: Arc<Self>, mut request: Request<Body>) -> Result<Response<Box<DynBody>>, BoxError> {
        *request.uri_mut() = url::join(&self.server, request.uri())?;
        let (connection, is_watch) = (self.with_room(), Query::of(&request).is_watch);
        let answer = self
            .pauses
            .send(request, |request| connection.request(request))
            .await?;
        let holding_on = move |error| {
            let _in_use = &connection;
            BoxError::from(error)
        };
        let answer = answer.map(|body| Box::new(body.map_err(holding_on)) as _);
        if is_watch && answer.status().is_success() {
            return Ok(answer.map(fail_if_short));
        }
        Ok(answer)
    }

    fn with_room(&self) -> Connection {
        let mut connections = self.connections.lock();
        if let Some(roomy) = connections
            .iter()
            .find(|connection| Arc::strong_count(connection) <= STREAMS_PER_CONNECTION)
        {
            return roomy.clone();
        }
        let connection = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_INTERVAL)
            .http2_keep_alive_while_idle(true)
            .http2_initial_stream_window_size(256 * 1024)
            .build(self.connector.clone());
        let connection = Arc::new(connection);
        connections.push(connection.clone());
        connection
    }
}
