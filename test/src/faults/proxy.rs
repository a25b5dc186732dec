//! Stands between the replicas and the API servers. It ends TLS, speaks HTTP/2, shows each request to the
//! request checks, and springs traps.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::body::{Body, Bytes};
use futures::StreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use http::{Method, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::replicas::{Program, Replicas};
use super::request_checks::{Call, Purpose, RETRY_AFTER_SECONDS, RequestChecks, WRITES};
use super::stage::Side;
use super::wire::{Flow, Wire};
use crate::network::{self, GATEWAY};
use crate::pki::{self, Identity};
use crate::plane::{self, Plane};
use crate::process::Signal;
use crate::stand_in::Task;

/// What happens to the request that springs a trap.
pub enum Effect {
    Refuse(u16),
    /// A gateway answers with this code and a page of its own.
    Page(u16),
    LoseReply,
    /// Its author dies once the write is done, and so before any that would follow from it.
    KillAuthor,
    /// It goes on to the API server only when the token is cancelled.
    Hold(CancellationToken),
}

struct Trap {
    program: Program,
    purposes: &'static [Purpose],
    path_end: &'static str,
    effect: Effect,
    sprung: oneshot::Sender<Call>,
}

struct OpenWatch {
    wire: Arc<Wire>,
    path: String,
    expire: oneshot::Sender<()>,
}

pub struct Proxy {
    identity: Identity,
    replicas: Arc<Replicas>,
    checks: Arc<RequestChecks>,
    wires: Mutex<Vec<Arc<Wire>>>,
    watches: Mutex<Vec<OpenWatch>>,
    traps: Mutex<Vec<Trap>>,
    /// An API server remembers a good token for ten seconds, so revocation is done here.
    pub revoked: Mutex<HashSet<String>>,
    /// The tokens that requests have carried since someone last removed them.
    pub presented: Mutex<HashSet<String>>,
    /// While this is some list, every write that succeeds joins it, and kills its author.
    pub last_writes: Mutex<Option<Vec<String>>>,
    ports: [u16; 3],
}

impl Proxy {
    pub fn new(replicas: Arc<Replicas>, checks: Arc<RequestChecks>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            identity: pki::issue(["kubernetes"])?,
            replicas,
            checks,
            wires: Mutex::default(),
            watches: Mutex::default(),
            traps: Mutex::default(),
            revoked: Mutex::default(),
            presented: Mutex::default(),
            last_writes: Mutex::default(),
            ports: Side::ALL.map(|_| network::next_port()),
        }))
    }

    pub fn kubeconfig(&self, side: Side, token: &str, namespace: &str) -> String {
        let address = format!("{GATEWAY}:{}", self.ports[side as usize]);
        plane::kubeconfig(&address, &self.identity.authority, token, namespace)
    }

    pub async fn listen(self: Arc<Self>, side: Side, plane: &Plane) -> Result<Task> {
        let tls = self.identity.acceptor()?;
        let mut config = kube::Config::try_from(kube::config::Kubeconfig::read_from(&plane.kubeconfig)?)?;
        (config.auth_info, config.default_retry) = (Default::default(), false);
        let upstream = kube::Client::try_from(config)?;
        let listener = TcpListener::bind((GATEWAY, self.ports[side as usize])).await?;
        Ok(Task::new(tokio::spawn(async move {
            while let Ok((client, peer)) = listener.accept().await {
                let wire = Wire::new(side, self.replicas.at(peer.ip()));
                tokio::spawn(self.clone().serve(wire, client, tls.clone(), upstream.clone()));
            }
        })))
    }

    /// The replicas' connections that no fault affects yet.
    pub fn open_wires(&self) -> Vec<Arc<Wire>> {
        self.wires()
            .into_iter()
            .filter(|wire| wire.flow() == Flow::Open && wire.author.is_some())
            .collect()
    }

    pub fn wires(&self) -> Vec<Arc<Wire>> {
        let mut wires = self.wires.lock();
        wires.retain(|wire| !wire.closed.is_cancelled());
        wires.clone()
    }

    /// Kills this side's API server, with the connections to it, and starts it again.
    pub async fn restart(&self, side: Side, plane: &mut Plane) -> Result<()> {
        plane.api_server.signal(Signal::KILL)?;
        for wire in self.wires().iter().filter(|wire| wire.side == side) {
            wire.closed.cancel();
        }
        plane.restart().await
    }

    /// Ends one watch with 410, and returns its path.
    pub fn expire_watch(&self, random: &mut fastrand::Rng) -> Option<String> {
        let mut watches = self.watches.lock();
        watches.retain(|watch| !watch.expire.is_closed() && watch.wire.flow() != Flow::Dead);
        let index = random.choice(0..watches.len())?;
        let OpenWatch { path, expire, .. } = watches.swap_remove(index);
        expire.send(()).ok().map(|()| path)
    }

    /// Waits for a request of this program that has one of these purposes, and a path that ends so.
    pub async fn trap(
        &self,
        program: Program,
        (purposes, path_end): (&'static [Purpose], &'static str),
        effect: Effect,
        patience: Duration,
    ) -> Option<Call> {
        let (sprung, mut hit) = oneshot::channel();
        self.traps.lock().push(Trap {
            program,
            purposes,
            path_end,
            effect,
            sprung,
        });
        if let Ok(hit) = tokio::time::timeout(patience, &mut hit).await {
            return hit.ok();
        }
        // A trap that a request has taken meanwhile still counts.
        hit.close();
        hit.try_recv().ok()
    }

    async fn serve(
        self: Arc<Self>,
        wire: Arc<Wire>,
        client: TcpStream,
        tls: TlsAcceptor,
        upstream: kube::Client,
    ) {
        let _ = client.set_nodelay(true);
        self.wires.lock().push(wire.clone());
        let (near, far) = tokio::io::duplex(64 * 1024);
        let service = hyper::service::service_fn(|request| {
            // Spawned, so that a write which has arrived is carried out even if its author hangs up.
            let answer = tokio::spawn(self.clone().answer(wire.clone(), upstream.clone(), request));
            async move { answer.await? }
        });
        let http = async {
            let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            server
                .serve_connection(TokioIo::new(tls.accept(far).await?), service)
                .await
        };
        let _ = tokio::join!(wire.carry(client, near), http);
    }

    async fn answer(
        self: Arc<Self>,
        wire: Arc<Wire>,
        upstream: kube::Client,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let sent_at = wire.sent_at();
        let (mut head, body) = request.into_parts();
        let body = axum::body::to_bytes(Body::new(body), usize::MAX).await?;
        let target = head.uri.path_and_query().context("no path")?.to_string();
        let call = Call {
            wire,
            method: head.method.clone(),
            target,
            body,
            sent_at,
        };
        self.checks.arrived(&call);

        let token = head
            .headers
            .get(AUTHORIZATION)
            .context("no credentials")?
            .to_str()?;
        let token = token.trim_start_matches("Bearer ");
        self.presented.lock().insert(token.into());
        if self.revoked.lock().contains(token) {
            return refusal(401);
        }
        let mut after_success = None;
        if let (Some(Trap { effect, sprung, .. }), Some(author)) = (self.take_trap(&call), call.wire.author) {
            let sprung_by = call.clone();
            let report = move || sprung.send(sprung_by).is_ok();
            match effect {
                Effect::Refuse(code) => {
                    if report() {
                        self.checks.refused(&call, code);
                        return refusal(code);
                    }
                }
                Effect::Page(code) => {
                    if report() {
                        return Ok(Response::builder()
                            .status(code)
                            .body(format!("{code} from a gateway").into())?);
                    }
                }
                Effect::Hold(release) => {
                    report();
                    release.cancelled().await;
                }
                effect => after_success = Some((effect, author, report)),
            }
        }

        (head.uri, head.version) = (call.target.parse()?, http::Version::HTTP_11);
        head.extensions.clear();
        head.headers.remove(http::header::HOST);
        let forwarded = Request::from_parts(head, kube::client::Body::from(call.body.to_vec()));
        // The replica must see an API server that is down as a broken connection.
        let reply = upstream
            .send(forwarded)
            .await
            .inspect_err(|_| call.wire.closed.cancel())?
            .map(Body::new);
        if !reply.status().is_success() {
            return Ok(reply);
        }
        self.checks.succeeded(&call);
        if let (Some(last_writes), Some(author)) = (self.last_writes.lock().as_mut(), call.wire.author)
            && WRITES.contains(&call.purpose())
        {
            self.replicas.signal(author, Signal::KILL);
            crate::sandbox::log(format!("killed after {call}"));
            last_writes.push(call.to_string());
            bail!("the reply is lost");
        }
        if let Some((effect, author, report)) = after_success
            && report()
        {
            if matches!(effect, Effect::KillAuthor) {
                self.replicas.signal(author, Signal::KILL);
            }
            bail!("the reply is lost");
        }
        let is_watch = call.method == Method::GET && call.target.contains("watch=true");
        Ok(if is_watch {
            reply.map(|events| self.expirable(&call, events))
        } else {
            reply
        })
    }

    fn take_trap(&self, call: &Call) -> Option<Trap> {
        let (program, purpose) = (call.wire.author?.program, call.purpose());
        let mut traps = self.traps.lock();
        traps.retain(|trap| !trap.sprung.is_closed());
        let index = traps.iter().position(|trap| {
            trap.program == program
                && trap.purposes.contains(&purpose)
                && call.path().ends_with(trap.path_end)
        })?;
        Some(traps.remove(index))
    }

    fn expirable(&self, call: &Call, events: Body) -> Body {
        let (expire, expired) = oneshot::channel();
        self.watches.lock().push(OpenWatch {
            wire: call.wire.clone(),
            path: call.to_string(),
            expire,
        });
        let start = Some((events.into_data_stream(), expired, true));
        Body::from_stream(futures::stream::unfold(start, async |state| {
            let (mut events, mut expired, is_between_events) = state?;
            tokio::select! {
                chunk = events.next() => {
                    let chunk = chunk?;
                    let is_whole = chunk.as_ref().is_ok_and(|bytes| bytes.ends_with(b"\n"));
                    Some((chunk, Some((events, expired, is_whole))))
                }
                _ = &mut expired, if is_between_events => {
                    let event = json!({ "type": "ERROR", "object": status(410) });
                    Some((Ok(Bytes::from(format!("{event}\n"))), None))
                }
            }
        }))
    }
}

fn status(code: u16) -> Value {
    let reason = match code {
        401 => "Unauthorized",
        409 => "Conflict",
        410 => "Expired",
        429 => "TooManyRequests",
        _ => "InternalError",
    };
    let message = format!("injected {code}");
    json!({ "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message })
}

fn refusal(code: u16) -> Result<Response<Body>> {
    let mut reply = Response::builder()
        .status(code)
        .header(CONTENT_TYPE, "application/json");
    if code == 429 {
        reply = reply.header(RETRY_AFTER, RETRY_AFTER_SECONDS);
    }
    Ok(reply.body(status(code).to_string().into())?)
}
