//! One login to a guest. Nothing that the guest says is repeated in a verdict.

use std::io::ErrorKind;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use russh::client::{self, Config, Handler};
use russh::keys::{PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{ChannelMsg, Disconnect};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::account::NAME;
use super::keys::KeyPair;
use crate::status::{Reason, Verdict};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// A guest is at its busiest while it bootstraps, and each login that is given up adds to its load.
const LOGIN_DEADLINE: Duration = Duration::from_secs(30);
const SENTINEL: &str = "/run/cluster-api/bootstrap-success.complete";
const FOUND: &str = "sentinel-found";
const MAX_OUTPUT_BYTES: usize = 4096;

pub async fn attempt(address: IpAddr, keys: &KeyPair, token: Option<&str>) -> Verdict {
    let address = SocketAddr::new(address, 22);
    let socket = match timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await {
        Ok(Ok(socket)) => socket,
        Ok(Err(error)) => return not_connected(address, error.kind()),
        Err(_) => return not_connected(address, ErrorKind::TimedOut),
    };
    let failure = match timeout(LOGIN_DEADLINE, ask(socket, keys)).await {
        Ok(Ok(Some(output))) => return judge(address, &output, token),
        Ok(Ok(None)) => "the key is not accepted yet".into(),
        Ok(Err(russh::Error::IO(error))) => error.kind().to_string(),
        Ok(Err(_)) => "the SSH exchange failed".into(),
        Err(_) => format!("no answer within {LOGIN_DEADLINE:?}"),
    };
    still_booting(address, &failure)
}

/// A refusal proves that there is a route. Silence does not disprove it: a guest is silent until its network is up.
fn not_connected(address: SocketAddr, error: ErrorKind) -> Verdict {
    if matches!(error, ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) {
        return still_booting(address, &error.to_string());
    }
    let failure = match error {
        ErrorKind::TimedOut => format!("no answer within {CONNECT_DEADLINE:?}"),
        other => other.to_string(),
    };
    let message = format!(
        "Cannot reach {address}: {failure}. The guest may still be booting. If that lasts because the provider has \
         no route to VMs, set checkStrategy to none"
    );
    Verdict::waiting(Reason::Bootstrapping, message)
}

fn still_booting(address: SocketAddr, failure: &str) -> Verdict {
    let message = format!(
        "The guest is still booting. Cannot log in to {address}: {failure}. If that lasts, see the VM's console"
    );
    Verdict::waiting(Reason::Bootstrapping, message)
}

fn judge(address: SocketAddr, output: &str, token: Option<&str>) -> Verdict {
    if token.is_some_and(|token| !output.contains(token)) {
        Verdict::problem(
            Reason::WrongGuest,
            format!("What answers at {address} did not boot from this machine's user data"),
        )
    } else if output.contains(FOUND) {
        super::verdicts::passed()
    } else {
        Verdict::waiting(
            Reason::Bootstrapping,
            format!("The guest has no {SENTINEL} yet. If that lasts, see cloud-init's log there"),
        )
    }
}

/// `None` if the key is refused.
async fn ask(socket: TcpStream, keys: &KeyPair) -> Result<Option<String>, russh::Error> {
    let socket = socket.into_std()?;
    let _hang_up = HangUp(socket.try_clone()?);
    let mut session =
        client::connect_stream(Arc::new(Config::default()), TcpStream::from_std(socket)?, AnyHost).await?;
    if !session
        .authenticate_publickey(NAME, PrivateKeyWithHashAlg::new(keys.private.clone(), None))
        .await?
        .success()
    {
        return Ok(None);
    }
    let mut channel = session.channel_open_session().await?;
    channel
        .exec(
            true,
            format!("test -e {SENTINEL} && echo {FOUND}; grep '^{NAME}:' /etc/passwd"),
        )
        .await?;
    let mut output = Vec::new();
    while output.len() < MAX_OUTPUT_BYTES {
        match channel.wait().await {
            Some(ChannelMsg::Data { data }) => output.extend_from_slice(&data),
            Some(ChannelMsg::Eof | ChannelMsg::Close) | None => break,
            Some(_) => {}
        }
    }
    // The answer is in hand, whether or not the goodbye arrives.
    let _ = session.disconnect(Disconnect::ByApplication, "", "").await;
    Ok(Some(String::from_utf8_lossy(&output).into_owned()))
}

/// The session runs in a task of its own, which a silent guest could otherwise keep for ever.
struct HangUp(std::net::TcpStream);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// A login by key gives an impostor nothing to reuse, and the token unmasks one.
struct AnyHost;

impl Handler for AnyHost {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_silence_casts_doubt_on_the_route() {
        for (error, doubts_route) in [
            (ErrorKind::ConnectionRefused, false),
            (ErrorKind::ConnectionReset, false),
            (ErrorKind::HostUnreachable, true),
            (ErrorKind::NetworkUnreachable, true),
            (ErrorKind::TimedOut, true),
        ] {
            let message = not_connected("192.0.2.1:22".parse().unwrap(), error).message;
            assert!(
                message.contains("booting") && message.contains("checkStrategy") == doubts_route,
                "{message}"
            );
        }
    }
}
