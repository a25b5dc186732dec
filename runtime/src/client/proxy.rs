//! The first hop to an API server: a TCP connection to it, or a tunnel through a proxy.

use std::net::IpAddr;
use std::time::Duration;

use http::Uri;
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::tls;

/// It is shared out among a name's addresses, so that one which drops packets leaves time for the next.
const TCP_DEADLINE: Duration = Duration::from_secs(6);

/// The stream is encrypted only if it leads to a proxy that speaks HTTPS.
pub type FirstHop = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub fn first_hop(config: &kube::Config) -> Result<FirstHop, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TCP_DEADLINE));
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
        .filter(|proxy| {
            matches!(
                proxy.uri().scheme_str(),
                Some("http" | "https" | "socks5" | "socks5h")
            )
        })
        .ok_or("its proxy must be an http://, https:// or socks5:// URL")?;
    if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return Ok(FirstHop::new(
            socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from),
        ));
    }
    let https = HttpsConnectorBuilder::new()
        .with_tls_config(tls::settings(config)?)
        .https_or_http();
    let mut tunnel = Tunnel::new(proxy.uri().clone(), https.enable_http1().wrap_connector(tcp));
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(FirstHop::new(tunnel.map_err(BoxError::from)))
}

/// The proxy that a Go program would use for this server, given its environment.
pub fn from_environment(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let read = |name: &str| {
        let spellings = [name.to_uppercase(), name.to_owned()];
        spellings
            .iter()
            .filter_map(|name| variable(name))
            .find(|value| !value.is_empty())
    };
    let proxy = read(&format!("{}_proxy", server.scheme_str()?))?;
    let host = server.host()?.to_lowercase();
    let is_loopback = host
        .trim_matches(['[', ']'])
        .parse()
        .is_ok_and(|ip: IpAddr| ip.is_loopback());
    let exceptions = read("no_proxy").unwrap_or_default().to_lowercase();
    let mut exceptions = exceptions.split(',').map(str::trim);
    let is_direct =
        host == "localhost" || is_loopback || exceptions.any(|entry| is_excepted(server, &host, entry));
    (!is_direct).then_some(proxy)
}

/// The matcher has curl's rules. Go's also know ports, and take `.name` and `*.name` for subdomains only.
fn is_excepted(server: &Uri, host: &str, entry: &str) -> bool {
    let default_port = if server.scheme_str() == Some("http") {
        80
    } else {
        443
    };
    let port = format!(":{}", server.port_u16().unwrap_or(default_port));
    let entry = entry
        .strip_suffix(&port)
        .unwrap_or(entry)
        .trim_matches(['[', ']']);
    match entry.strip_prefix('*').unwrap_or(entry) {
        "" => entry == "*",
        suffix if suffix.starts_with('.') => host.ends_with(suffix),
        _ => Matcher::builder()
            .all("proxy")
            .no(entry)
            .build()
            .intercept(server)
            .is_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_means_what_it_means_in_go() {
        for (server, no_proxy, is_direct) in [
            ("api.corp.example.test", "", false),
            ("api.corp.example.test", "example.test", true),
            ("api.corp.example.test", "a, .Example.test ,,", true),
            ("api.corp.example.test", "*.example.test", true),
            ("api.corp.example.test", "ample.test", false),
            ("example.test", ".example.test", false),
            ("example.test:6443", "example.test:6443", true),
            ("example.test:6443", "example.test:443", false),
            ("example.test", "example.test:443", true),
            ("192.0.2.1", "*", true),
            ("192.0.2.1:6443", "192.0.2.0/24", true),
            ("192.0.2.1:6443", "192.0.2.10", false),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:6443", "2001:db8::/32", true),
            ("localhost:6443", "", true),
            ("127.0.0.2:6443", "", true),
        ] {
            let variable = |name: &str| match name {
                "HTTPS_PROXY" => Some(String::new()),
                "https_proxy" => Some("proxy.test:3128".into()),
                "NO_PROXY" => Some(no_proxy.into()),
                _ => None,
            };
            let proxy = from_environment(&format!("https://{server}").parse().unwrap(), variable);
            assert_eq!(
                proxy.as_deref(),
                (!is_direct).then_some("proxy.test:3128"),
                "{server} {no_proxy}"
            );
        }
    }
}
