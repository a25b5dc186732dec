//! Accepts a listener's connections, within limits that no caller can turn against another.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;
use tower::{BoxError, ServiceExt};

const MAX_CONNECTIONS: usize = 256;
/// Room for a large bearer token.
const MAX_HEADER_BYTES: u16 = 32 * 1024;
const MAX_STREAMS: u32 = 4;
const STREAM_WINDOW_BYTES: u32 = 64 * 1024;
/// For the handshake and the first request's headers.
const FIRST_REQUEST_DEADLINE: Duration = Duration::from_secs(10);
/// From one request to the next. Go's clients give up an idle connection after 90 seconds, and so close it first.
const IDLE_DEADLINE: Duration = Duration::from_secs(120);
/// An error such as a lack of file descriptors would come again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The settings for the next handshake.
pub type TlsSettings = Arc<Mutex<Arc<ServerConfig>>>;
/// When a connection is closed, unless a request comes first.
type Deadline = Arc<Mutex<Instant>>;

/// It is closed when this is dropped.
struct Connection {
    peer: IpAddr,
    deadline: Deadline,
    task: AbortOnDropHandle<()>,
}

/// Never returns. Each request has its caller's `IpAddr` as an extension.
pub async fn accept(listener: TcpListener, routes: Router, tls: Option<TlsSettings>) {
    let mut open: Vec<Connection> = Vec::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        open.retain(|connection| !connection.task.is_finished());
        if open.len() >= MAX_CONNECTIONS {
            let candidates: Vec<_> = open
                .iter()
                .map(|open| (open.peer, *open.deadline.lock()))
                .collect();
            open.swap_remove(first_to_close(&candidates));
        }
        let deadline = Arc::new(Mutex::new(Instant::now() + FIRST_REQUEST_DEADLINE));
        let tls = tls.as_ref().map(|settings| settings.lock().clone());
        let serving = serve_until(
            deadline.clone(),
            stream,
            routes.clone().layer(Extension(peer.ip())),
            tls,
        );
        open.push(Connection {
            peer: peer.ip(),
            deadline,
            task: AbortOnDropHandle::new(tokio::spawn(serving)),
        });
        // So that a connection is served before a flood of later ones can close it.
        tokio::task::yield_now().await;
    }
}

/// Of the address that has the most, the one whose deadline is nearest. Refusing the new connection instead would let
/// one caller shut out the rest.
fn first_to_close(open: &[(IpAddr, Instant)]) -> usize {
    let mut counts = HashMap::<IpAddr, usize>::new();
    for (peer, _) in open {
        *counts.entry(*peer).or_default() += 1;
    }
    let ranked = open.iter().enumerate();
    ranked
        .min_by_key(|(_, (peer, deadline))| (std::cmp::Reverse(counts.get(peer)), *deadline))
        .map_or(0, |(index, _)| index)
}

async fn serve_until(deadline: Deadline, stream: TcpStream, routes: Router, tls: Option<Arc<ServerConfig>>) {
    let expiry = async {
        loop {
            let end = *deadline.lock();
            if end <= Instant::now() {
                break;
            }
            sleep_until(end).await;
        }
    };
    let serving = async {
        let Some(settings) = tls else {
            return serve(stream, routes, deadline.clone(), false).await;
        };
        let stream = TlsAcceptor::from(settings).accept(stream).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        serve(stream, routes, deadline.clone(), is_http2).await
    };
    // A caller's failure is not ours to log.
    tokio::select! {
        () = expiry => {}
        _ = serving => {}
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    deadline: Deadline,
    is_http2: bool,
) -> Result<(), BoxError> {
    let note_request = move |request: http::Request<hyper::body::Incoming>| {
        *deadline.lock() = Instant::now() + IDLE_DEADLINE;
        request
    };
    let (stream, service) = (
        TokioIo::new(stream),
        TowerToHyperService::new(routes.map_request(note_request)),
    );
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .max_header_list_size(MAX_HEADER_BYTES.into())
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW_BYTES);
        Ok(builder.serve_connection(stream, service).await?)
    } else {
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_HEADER_BYTES.into());
        Ok(builder.serve_connection(stream, service).await?)
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn room_is_made_at_the_cost_of_the_address_with_the_most() {
        let at = |host, seconds| {
            (
                IpAddr::from([192, 0, 2, host]),
                Instant::now() + Duration::from_secs(seconds),
            )
        };
        assert_eq!(
            first_to_close(&[at(1, 0), at(2, 9), at(2, 5), at(2, 7), at(1, 1)]),
            2
        );
    }

    #[tokio::test]
    async fn an_unfinished_or_idle_connection_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept(
            listener,
            Router::new().route("/", get(async || "ok")),
            None,
        ));
        for (request, deadline) in [
            ("GET / HTTP/1.1\r\nA: b", FIRST_REQUEST_DEADLINE),
            ("GET / HTTP/1.1\r\n\r\nGET /", IDLE_DEADLINE),
        ] {
            let (start, mut stream) = (Instant::now(), TcpStream::connect(address).await.unwrap());
            stream.write_all(request.as_bytes()).await.unwrap();
            if deadline == IDLE_DEADLINE {
                stream.readable().await.unwrap();
            }
            tokio::time::pause();
            let _closed = stream.read_to_end(&mut Vec::new()).await;
            assert!(start.elapsed() >= deadline, "{request}");
            tokio::time::resume();
        }
    }
}
