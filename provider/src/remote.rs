//! One connection for each cluster that the provider talks to, and its watches there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::cache::{Cache, Watch};
use capkv_runtime::client::{self, Client, Key};
use capkv_runtime::kubeconfig;
use capkv_runtime::pass::{Pass, Shared};
use capkv_runtime::secrets::{self, Secrets};
use k8s_openapi::api::core::v1::{Node, NodeSpec, Secret, Service};
use tokio::sync::{Mutex, OnceCell};

use crate::placement::Grant;

/// A namespace, or all of them.
type Scope = Option<String>;

/// Each watch starts when a pass first asks for it, and ends when no pass uses it.
pub struct Connection {
    pub client: Client,
    uid: OnceCell<Option<String>>,
    vms: Shared<Scope, Cache<VirtualMachine>>,
    vmis: Shared<Scope, Cache<VirtualMachineInstance>>,
    services: Shared<Scope, Cache<Service>>,
    nodes: Shared<(), Cache<Node>>,
}

impl Connection {
    pub fn new(client: Client) -> Arc<Self> {
        let (vms, vmis, services, nodes) = Default::default();
        Arc::new(Self { client, uid: OnceCell::new(), vms, vmis, services, nodes })
    }

    /// The cluster's UID, or `None` if the credentials may not read it.
    pub async fn uid(&self) -> client::Result<Option<&str>> {
        let read = async || match self.client.cluster_uid().await {
            Err(error) if error.is_forbidden() => Ok(None),
            other => other.map(Some),
        };
        Ok(self.uid.get_or_try_init(read).await?.as_deref())
    }

    /// Grouped by the Secret that holds their user data.
    pub fn vms(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachine>> {
        self.vms.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::<VirtualMachine>::labelled(label::MACHINE_NAME)
                .trim(|vm| vm.metadata.annotations = None)
                .group_by(|vm| Some(Key::new(vm.ns(), vm.user_data_secret()?)));
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    pub fn vmis(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachineInstance>> {
        self.vmis.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::<VirtualMachineInstance>::labelled(label::MACHINE_NAME)
                .trim(|vmi| vmi.metadata.annotations = None);
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    /// Control-plane Services and mirrors.
    pub fn services(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<Service>> {
        self.services.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::<Service>::labelled(label::CLUSTER_NAME)
                .trim(|service| service.metadata.annotations = None);
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    /// Names and provider IDs only, grouped by provider ID.
    pub fn nodes(&self, pass: &Pass) -> Arc<Cache<Node>> {
        self.nodes.get_or_start(pass, (), || {
            let trim = |node: &mut Node| {
                let provider_id =
                    node.spec.take().and_then(|spec| spec.provider_id).filter(|id| !id.is_empty());
                node.spec = Some(NodeSpec { provider_id, ..NodeSpec::default() });
                (node.status, node.metadata.labels, node.metadata.annotations) = (None, None, None);
            };
            let by_provider_id = |node: &Node| Some(Key::new("", node.spec.as_ref()?.provider_id.as_ref()?));
            Cache::cluster_scoped(&self.client, Watch::all().trim(trim).group_by(by_provider_id))
        })
    }
}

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
    stale: Arc<AtomicBool>,
    _subscription: Pass,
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
        if let Some(loaded) = slot.as_ref().filter(|loaded| !loaded.stale.load(Ordering::Relaxed)) {
            return Ok(loaded.remote.clone());
        }
        let stale = Arc::new(AtomicBool::new(false));
        let flag = stale.clone();
        let subscription = Pass::new(move || flag.store(true, Ordering::Relaxed));
        let secret = secrets.read(&subscription, key).await?;
        let previous = slot.take().and_then(|loaded| loaded.remote.ok());
        let remote = connect(key, secret.as_ref(), field, previous);
        *slot = Some(Loaded { remote: remote.clone(), stale, _subscription: subscription });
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
        secrets::value(secret, field).ok_or_else(|| format!("Secret {key} has no key {field}"))?;
    let unusable = |cause: String| format!("The kubeconfig in Secret {key} cannot be used: {cause}");
    let connection = match previous.filter(|previous| *previous.kubeconfig == *kubeconfig) {
        Some(unchanged) => unchanged.connection,
        None => {
            let config =
                kubeconfig::untrusted(kubeconfig).map_err(|refusal| unusable(refusal.to_string()))?;
            Connection::new(Client::new(config).map_err(|error| unusable(error.to_string()))?)
        }
    };
    let stated = String::from_utf8_lossy(secrets::value(secret, "namespace").unwrap_or_default());
    let candidates = [stated.trim(), connection.client.default_namespace()];
    let grant = Grant {
        secret: key.clone(),
        namespace: candidates.into_iter().find(|name| !name.is_empty()).unwrap_or("default").to_owned(),
        allowed: secret.annotation(annotation::ALLOWED_NAMESPACES).unwrap_or_default().to_owned(),
        is_labelled_to_move: secret.label(label::MOVE).is_some(),
    };
    Ok(Remote { connection, grant, kubeconfig: kubeconfig.into() })
}
