//! HTTP and HTTPS listeners.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::middleware::Next;
use http::StatusCode;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{RootCertStore, ServerConfig};
use tokio::sync::Semaphore;

use super::connections::{self, TlsSettings};
use crate::client::crypto;

const LARGE_REQUESTS_AT_ONCE: usize = 4;
/// A review of an ordinary template is a tenth of this.
const SMALL_REQUEST_BYTES: u64 = 64 * 1024;
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
const AUTHORITY_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The oldest TLS version to accept, by its Go name.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum TlsVersion {
    #[value(name = "VersionTLS12", aliases = ["", "VersionTLS10", "VersionTLS11"])]
    Tls12,
    #[value(name = "VersionTLS13")]
    Tls13,
}

pub struct Tls(TlsSettings);

impl Tls {
    /// Serves the certificate in these PEM files, and any that replaces it.
    pub fn from_files(certificate: &Path, key: &Path, oldest: TlsVersion) -> anyhow::Result<Self> {
        Self::new(Files::load(certificate, key)?, oldest)
    }

    /// For gRPC, with a folder's `tls.crt` and `tls.key`, to callers whose certificates its `ca.crt` signed.
    /// All three may be replaced.
    pub fn mutual(folder: &Path) -> anyhow::Result<Self> {
        let (files, path) = (
            Files::load(&folder.join("tls.crt"), &folder.join("tls.key"))?,
            folder.join("ca.crt"),
        );
        let mut trusted = certificates(&path)?;
        let config = trusting(&trusted, files.clone()).context("cannot use ca.crt")?;
        let config = Arc::new(Mutex::new(config));
        let served = config.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(AUTHORITY_CHECK_INTERVAL).await;
                let Some(current) = certificates(&path).ok().filter(|current| *current != trusted) else {
                    continue;
                };
                match trusting(&current, files.clone()) {
                    Ok(renewed) => *served.lock() = renewed,
                    Err(error) => tracing::warn!(error = error.to_string(), "trusting the previous ca.crt"),
                }
                trusted = current;
            }
        });
        Ok(Self(config))
    }

    pub fn self_signed(oldest: TlsVersion) -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        Self::new(
            Arc::new(SingleCertAndKey::from(certified(
                vec![made.cert.der().clone()],
                key,
            )?)),
            oldest,
        )
    }

    fn new(certificates: Arc<dyn ResolvesServerCert>, oldest: TlsVersion) -> anyhow::Result<Self> {
        let versions: &[_] = match oldest {
            TlsVersion::Tls12 => &[&TLS13, &TLS12],
            TlsVersion::Tls13 => &[&TLS13],
        };
        let config = ServerConfig::builder_with_provider(Arc::new(crypto::provider()))
            .with_protocol_versions(versions)?
            .with_no_client_auth()
            .with_cert_resolver(certificates);
        Ok(Self(Arc::new(Mutex::new(Arc::new(config)))))
    }
}

fn trusting(authorities: &[CertificateDer<'static>], files: Arc<Files>) -> anyhow::Result<Arc<ServerConfig>> {
    let (mut roots, crypto) = (RootCertStore::empty(), Arc::new(crypto::provider()));
    authorities
        .iter()
        .try_for_each(|authority| roots.add(authority.clone()))?;
    let mut config = ServerConfig::builder_with_provider(crypto.clone())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots.into(), crypto).build()?)
        .with_cert_resolver(files);
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config))
}

/// Reads only a few large requests at a time, so that their bodies' limit is also one on memory. Each caller gets
/// one of those turns, and a small request needs none.
pub fn few_at_a_time(routes: Router) -> Router {
    let turns = Arc::new(Semaphore::new(LARGE_REQUESTS_AT_ONCE));
    let callers = Arc::new(Mutex::new(HashMap::<Option<IpAddr>, Arc<Semaphore>>::new()));
    routes.layer(axum::middleware::from_fn(move |request: Request, next: Next| {
        let (turns, mut callers) = (turns.clone(), callers.lock());
        callers.retain(|_, own| Arc::strong_count(own) > 1);
        let own = callers
            .entry(request.extensions().get().copied())
            .or_insert_with(|| Semaphore::new(1).into())
            .clone();
        async move {
            let length = request.body().size_hint().upper();
            let is_small = length.is_some_and(|bytes| bytes <= SMALL_REQUEST_BYTES);
            let _turn = if is_small {
                None
            } else {
                Some((own.acquire().await, turns.acquire().await))
            };
            tokio::time::timeout(REQUEST_DEADLINE, next.run(request))
                .await
                .map_err(|_| StatusCode::REQUEST_TIMEOUT)
        }
    }))
}

/// Binds at once, so that a taken port is a start-up error, and serves in the background.
pub fn serve(address: SocketAddr, routes: Router, tls: Option<Tls>) -> anyhow::Result<()> {
    let listener = bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::spawn(connections::accept(
        listener,
        routes,
        tls.map(|Tls(settings)| settings),
    ));
    Ok(())
}

/// As in Go, an unspecified address means both IP families where the host has them.
fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    if !address.ip().is_unspecified() {
        return TcpListener::bind(address);
    }
    TcpListener::bind((Ipv6Addr::UNSPECIFIED, address.port())).or_else(|error| match error.kind() {
        ErrorKind::AddrInUse => Err(error),
        _ => TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())),
    })
}

/// Handshakes are rare, so reading the files for each one is cheaper than watching them.
#[derive(Debug)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    last_good: Mutex<Arc<CertifiedKey>>,
}

impl Files {
    fn load(certificate: &Path, key: &Path) -> anyhow::Result<Arc<Self>> {
        let last_good = Mutex::new(load(certificate, key)?);
        Ok(Arc::new(Self {
            certificate: certificate.into(),
            key: key.into(),
            last_good,
        }))
    }
}

impl ResolvesServerCert for Files {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut last_good = self.last_good.lock();
        match load(&self.certificate, &self.key) {
            Ok(current) => *last_good = current,
            Err(error) => tracing::warn!(error = format!("{error:#}"), "serving the previous certificate"),
        }
        Some(last_good.clone())
    }
}

fn load(certificate: &Path, key: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = certificates(certificate)?;
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read the key {}", key.display()))?;
    let pair = certified(chain, key).with_context(|| format!("cannot use {}", certificate.display()))?;
    Ok(Arc::new(pair))
}

fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    read.with_context(|| format!("cannot read the certificate {}", path.display()))
}

fn certified(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> anyhow::Result<CertifiedKey> {
    Ok(CertifiedKey::from_der(chain, key, &crypto::provider())?)
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, Bytes};
    use tokio::time::Instant;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_stalls_delays_no_other_nor_its_own_small_requests() {
        let routes = few_at_a_time(Router::new().fallback(async |_: Bytes| ()));
        let send = |host, body| {
            let request = Request::builder().extension(IpAddr::from([192, 0, 2, host]));
            tokio::spawn(routes.clone().oneshot(request.body(body).unwrap()))
        };
        for _ in 0..20 {
            send(
                1,
                Body::from_stream(futures::stream::pending::<std::io::Result<Bytes>>()),
            );
        }
        let start = Instant::now();
        for (host, length) in [(2, 1_000_000), (1, 1000)] {
            let answer = send(host, Body::from(vec![0; length])).await.unwrap().unwrap();
            assert_eq!(
                (answer.status(), start.elapsed()),
                (StatusCode::OK, Duration::ZERO)
            );
        }
    }
}
