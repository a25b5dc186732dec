//! The first hop to an API server: a TCP connection to it, or a tunnel through an HTTP proxy.

use http::Uri;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use kube::client::ConfigExt;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

/// The stream is encrypted only if it leads to a proxy that speaks HTTPS.
pub type FirstHop = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub fn first_hop(config: &kube::Config) -> Result<FirstHop, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(url) = &config.proxy_url else {
        return Ok(FirstHop::new(
            tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from),
        ));
    };
    // The URL is not quoted, since it may hold a password.
    let proxy = Matcher::builder()
        .all(url.to_string())
        .build()
        .intercept(&config.cluster_url)
        .filter(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")))
        .ok_or("its proxy must be an http:// or https:// URL")?;
    let mut tunnel = Tunnel::new(
        proxy.uri().clone(),
        config.rustls_https_connector_with_connector(tcp)?,
    );
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(FirstHop::new(tunnel.map_err(BoxError::from)))
}
