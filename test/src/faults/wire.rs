//! One TCP connection from a replica. Faults here act below TLS, so they stop HTTP/2's pings too.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::replicas::Life;
use super::stage::Side;

/// How long the requests that a stall has piled up may take to be read.
const BACKLOG_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Open,
    /// Requests pass; replies wait.
    Deaf,
    Stalled,
    /// Nothing ever passes again, not even the news that the connection has closed.
    Dead,
}

pub struct Wire {
    pub side: Side,
    /// `None` for a client that is no replica.
    pub author: Option<Life>,
    pub closed: CancellationToken,
    flow: watch::Sender<Flow>,
    /// The start and the end of the last stall.
    stall: Mutex<Option<(Instant, Instant)>>,
}

impl Wire {
    pub fn new(side: Side, author: Option<Life>) -> Arc<Self> {
        let (closed, flow) = (CancellationToken::new(), watch::Sender::new(Flow::Open));
        Arc::new(Self {
            side,
            author,
            closed,
            flow,
            stall: Mutex::default(),
        })
    }

    pub fn flow(&self) -> Flow {
        *self.flow.borrow()
    }

    /// Does nothing if another fault has changed the flow meanwhile.
    pub fn change(&self, from: Flow, to: Flow) {
        self.flow
            .send_if_modified(|flow| *flow == from && std::mem::replace(flow, to) != to);
    }

    pub async fn stall(&self, duration: Duration) {
        let start = Instant::now();
        self.change(Flow::Open, Flow::Stalled);
        tokio::time::sleep(duration).await;
        *self.stall.lock() = Some((start, Instant::now()));
        self.change(Flow::Stalled, Flow::Open);
    }

    /// The earliest time at which a request that arrives now may have been sent.
    pub fn sent_at(&self) -> Instant {
        let recent = self.stall.lock().filter(|(_, end)| end.elapsed() < BACKLOG_TIME);
        recent.map_or_else(Instant::now, |(start, _)| start)
    }

    /// Carries bytes both ways until either end closes, or the wire is cut.
    pub async fn carry(&self, mut client: TcpStream, server: DuplexStream) {
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), tokio::io::split(server));
        tokio::select! {
            _ = self.pump(from_client, to_server, &[Flow::Open, Flow::Deaf]) => {}
            _ = self.pump(from_server, to_client, &[Flow::Open]) => {}
            () = self.closed.cancelled() => {}
        }
        self.closed.cancel();
        if self.flow() == Flow::Dead {
            let _ = tokio::io::copy(&mut client, &mut tokio::io::sink()).await;
        }
    }

    async fn pump(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        passes: &[Flow],
    ) -> anyhow::Result<()> {
        let (mut buffer, mut flow) = (vec![0; 16 * 1024], self.flow.subscribe());
        loop {
            let length = from.read(&mut buffer).await?;
            let now = *flow
                .wait_for(|flow| passes.contains(flow) || *flow == Flow::Dead)
                .await?;
            if length == 0 || now == Flow::Dead {
                return Ok(());
            }
            to.write_all(&buffer[..length]).await?;
        }
    }
}
