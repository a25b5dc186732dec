//! Forwards connections to an API server, and resets or holds them on request, as a load balancer in between would.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};

use crate::network::GATEWAY;
use crate::plane::Plane;
use crate::sandbox;
use crate::stand_in::Task;

pub struct Relay<'a> {
    plane: &'a Plane,
    address: SocketAddr,
    reset: Arc<Notify>,
    is_held: watch::Sender<bool>,
    _task: Task,
}

impl<'a> Relay<'a> {
    pub async fn to(plane: &'a Plane) -> Result<Self> {
        let listener = TcpListener::bind((GATEWAY, 0)).await?;
        let address = listener.local_addr()?;
        let server = SocketAddr::from((GATEWAY, plane.port));
        let reset = Arc::<Notify>::default();
        let signal = reset.clone();
        let (is_held, hold) = watch::channel(false);
        let task = tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(forward(caller, server, signal.clone(), hold.clone()));
            }
        });
        Ok(Self {
            plane,
            address,
            reset,
            is_held,
            _task: Task::new(task),
        })
    }

    /// The path of a kubeconfig that leads through the relay, with a ServiceAccount's rights.
    pub async fn kubeconfig_of(&self, namespace: &str, account: &str) -> Result<String> {
        let text = self.kubeconfig_text(namespace, account).await?;
        sandbox::write(&format!("relay-{}", self.address.port()), text)
    }

    pub async fn kubeconfig_text(&self, namespace: &str, account: &str) -> Result<String> {
        let token = self.plane.api.within(namespace).token(account).await?;
        Ok(self
            .plane
            .kubeconfig_text(&token, namespace, Some(&self.address.to_string())))
    }

    /// While it is held the relay forwards nothing, and loses nothing.
    pub fn hold(&self, is_held: bool) {
        self.is_held.send_replace(is_held);
    }

    /// Ends every open connection with a TCP reset.
    pub fn reset(&self) {
        self.reset.notify_waiters();
    }
}

async fn forward(
    mut caller: TcpStream,
    server: SocketAddr,
    reset: Arc<Notify>,
    is_held: watch::Receiver<bool>,
) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    caller.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        copied = copy(&mut caller, &mut server, is_held) => copied?,
        () = reset.notified() => caller.set_zero_linger()?,
    }
    Ok(())
}

async fn copy(
    caller: &mut TcpStream,
    server: &mut TcpStream,
    mut is_held: watch::Receiver<bool>,
) -> Result<()> {
    let mut copying = pin!(tokio::io::copy_bidirectional(caller, server));
    loop {
        is_held.wait_for(|is_held| !is_held).await?;
        tokio::select! {
            copied = &mut copying => return Ok(copied.map(drop)?),
            changed = is_held.changed() => changed?,
        }
    }
}
