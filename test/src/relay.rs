//! Forwards connections to an API server, and resets them on request, as a load balancer in between would.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::network::GATEWAY;
use crate::plane::Plane;
use crate::sandbox;
use crate::stand_in::Task;

pub struct Relay<'a> {
    plane: &'a Plane,
    address: SocketAddr,
    reset: Arc<Notify>,
    _task: Task,
}

impl<'a> Relay<'a> {
    pub async fn to(plane: &'a Plane) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let server = SocketAddr::from((GATEWAY, plane.port));
        let reset = Arc::<Notify>::default();
        let signal = reset.clone();
        let task = tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(forward(caller, server, signal.clone()));
            }
        });
        Ok(Self {
            plane,
            address,
            reset,
            _task: Task::new(task),
        })
    }

    /// The path of a kubeconfig that leads through the relay, with a ServiceAccount's rights.
    pub async fn kubeconfig_of(&self, namespace: &str, account: &str) -> Result<String> {
        let token = self.plane.api.within(namespace).token(account).await?;
        let text = self
            .plane
            .kubeconfig_text(&token, namespace, Some(&self.address.to_string()));
        sandbox::write(&format!("relay-{}", self.address.port()), text)
    }

    /// Ends every open connection with a TCP reset.
    pub fn reset(&self) {
        self.reset.notify_waiters();
    }
}

async fn forward(mut caller: TcpStream, server: SocketAddr, reset: Arc<Notify>) -> Result<()> {
    let mut server = TcpStream::connect(server).await?;
    caller.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut caller, &mut server) => {
            copied?;
        }
        () = reset.notified() => caller.set_zero_linger()?,
    }
    Ok(())
}
