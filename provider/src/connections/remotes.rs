//! One connection for each kubeconfig in a Secret.

use std::sync::Arc;

use capkv_runtime::client::kubeconfig;
use capkv_runtime::client::secret;
use capkv_runtime::client::{self, Client, Key, Role};
use capkv_runtime::controller::pass::{Pass, Shared, Staleness};
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::infra::Grant;
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::Mutex;

use super::connection::Connection;

/// The keys under which the two kinds of Secret hold their kubeconfig.
pub const INFRA: &str = "kubeconfig";
pub const TENANT: &str = "value";

/// A cluster reached through a kubeconfig in a Secret.
#[derive(Clone)]
pub struct Remote {
    pub connection: Arc<Connection>,
    pub grant: Grant,
    kubeconfig: Arc<[u8]>,
}

/// Connections by Secret, rebuilt when the kubeconfig changes and dropped when no pass uses them.
#[derive(Default)]
pub struct Remotes(Shared<(Key, &'static str), Mutex<Option<Loaded>>>);

struct Loaded {
    remote: Result<Remote, String>,
    staleness: Staleness,
}

impl Remotes {
    /// The inner error says what is wrong with the Secret; mending it wakes the pass.
    pub async fn get(
        &self,
        pass: &Pass,
        secrets: &Secrets,
        key: &Key,
        field: &'static str,
    ) -> client::Result<Result<Remote, String>> {
        secrets.follow(pass, key);
        let slot = self.0.get_or_start(pass, (key.clone(), field), Mutex::default);
        let mut slot = slot.lock().await;
        if let Some(loaded) = slot.as_ref().filter(|loaded| !loaded.staleness.is_stale()) {
            return Ok(loaded.remote.clone());
        }
        let staleness = Staleness::default();
        let secret = secrets.read(staleness.pass(), key).await?;
        let previous = slot.take().and_then(|loaded| loaded.remote.ok());
        let remote = connect(key, secret.as_ref(), field, previous);
        *slot = Some(Loaded { remote: remote.clone(), staleness });
        Ok(remote)
    }
}

fn connect(
    key: &Key,
    secret: Option<&Secret>,
    field: &str,
    previous: Option<Remote>,
) -> Result<Remote, String> {
    let secret = secret.ok_or_else(|| format!("Secret {key} does not exist"))?;
    let kubeconfig =
        secret::value(secret, field).ok_or_else(|| format!("Secret {key} has no key {field}"))?;
    let unusable = |cause: String| format!("The kubeconfig in Secret {key} cannot be used: {cause}");
    let connection = match previous.filter(|previous| *previous.kubeconfig == *kubeconfig) {
        Some(unchanged) => unchanged.connection,
        None => {
            let config =
                kubeconfig::untrusted(kubeconfig).map_err(|refusal| unusable(refusal.to_string()))?;
            let client = Client::untrusted(config).map_err(|error| unusable(error.to_string()))?;
            Connection::new(client.in_role(if field == TENANT { Role::Tenant } else { Role::Infra }))
        }
    };
    let grant = Grant::of(secret, &connection.client);
    Ok(Remote { connection, grant, kubeconfig: kubeconfig.into() })
}
