//! One connection for each kubeconfig in a Secret.

use std::sync::Arc;

use capkv_runtime::client::{self, Key, Role};
use capkv_runtime::controller::pass::{Pass, Shared, Staleness};
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::infra::{self, Credentials, Grant};
use tokio::sync::Mutex;

use super::connection::Connection;

/// A cluster reached through a kubeconfig in a Secret.
#[derive(Clone)]
pub struct Remote {
    pub connection: Arc<Connection>,
    pub grant: Grant,
    /// Of the kubeconfig.
    digest: Vec<u8>,
}

/// Connections by Secret, rebuilt when the kubeconfig changes and dropped when no pass uses them.
pub struct Remotes {
    role: Role,
    loaded: Shared<Key, Mutex<Option<Loaded>>>,
}

struct Loaded {
    remote: Result<Remote, String>,
    staleness: Staleness,
}

impl Remotes {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            loaded: Shared::default(),
        }
    }

    /// The inner error says what is wrong with the Secret; mending it wakes the pass.
    pub async fn get(
        &self,
        pass: &Pass,
        secrets: &Secrets,
        key: &Key,
    ) -> client::Result<Result<Remote, String>> {
        secrets.follow(pass, key);
        let slot = self.loaded.get_or_start(pass, key.clone(), Mutex::default);
        let mut slot = slot.lock().await;
        if let Some(loaded) = slot.as_ref().filter(|loaded| !loaded.staleness.is_stale()) {
            return Ok(loaded.remote.clone());
        }
        let staleness = Staleness::default();
        let credentials = match secrets.read(staleness.pass(), key).await? {
            Some(secret) => infra::connect(&secret, self.role),
            None => Err(format!("Secret {key} does not exist")),
        };
        let previous = slot.take().and_then(|loaded| loaded.remote.ok());
        let remote = credentials.map(|credentials| succeed(previous, credentials));
        *slot = Some(Loaded {
            remote: remote.clone(),
            staleness,
        });
        Ok(remote)
    }
}

/// The connection and its watches last for as long as the kubeconfig is the same.
fn succeed(
    previous: Option<Remote>,
    Credentials {
        client,
        grant,
        digest,
    }: Credentials,
) -> Remote {
    let connection = match previous {
        Some(previous) if previous.digest == digest => previous.connection,
        _ => Connection::new(client),
    };
    Remote {
        connection,
        grant,
        digest,
    }
}
