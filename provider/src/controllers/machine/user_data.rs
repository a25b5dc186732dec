//! The Secret that carries a machine's bootstrap data into its VM.
//!
//! Machines that share bootstrap data share this Secret. It lives as long as any VM refers to it, and is
//! rewritten only when its source changes, so what the Go provider wrote stays.

use capkv_api::capi::Machine;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_runtime::client::secret;
use capkv_runtime::client::{self, Client, Error, Key};
use capkv_runtime::controller::pass::{Pass, Staleness};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::RwLock;

use super::{Actor, ssh};
use crate::status::verdict::{Halt, Verdict};
use capkv_runtime::digest;

pub const SECRET_TYPE: &str = "cluster.x-k8s.io/secret";
pub const DATA_KEY: &str = "userdata";
const MAX_SECRET_BYTES: usize = 1024 * 1024;

/// Spares an idle machine from reading either Secret.
pub type LastSync = Mutex<Option<Synced>>;

pub struct Synced {
    source: Staleness,
    /// The UID of the VMI at that time.
    instance: Option<String>,
}

impl Actor<'_> {
    /// For a VM that is about to be made.
    pub(super) async fn write_user_data(
        &self,
        owner: &Machine,
        bootstrap_secret: &str,
        target: &Key,
    ) -> Result<(), Halt> {
        let (source, staleness) = (Key::new(self.machine.ns(), bootstrap_secret), Staleness::default());
        let data = self.read_source(&source, &staleness).await?;
        if !self.create_secret(owner, target, &data).await? {
            let existing = self.read_target(target).await?;
            let existing = existing.ok_or_else(|| failed(target, &Error::other("it is being deleted")))?;
            if !is_ours(&existing, self.machine) && !self.was_left_by_go(&existing, owner, &data).await {
                let message = format!(
                    "Secret {target} exists and is not this cluster's. Remove it, or rename the bootstrap data"
                );
                return Err(Halt::Unwatched(Verdict::problem("UserDataNameConflict", message)));
            }
            if existing.label(label::DESTINATION) != self.machine.annotation(annotation::DESTINATION) {
                let message =
                    format!("Secret {target} goes to another destination. Use other bootstrap data");
                return Err(Halt::Unwatched(Verdict::problem("UserDataNameConflict", message)));
            }
            let is_unused = self
                .access()
                .is_ok_and(|it| !it.vms.is_polled(self.pass) && it.vms.group(self.pass, target).is_empty());
            self.update_secret(&existing, &data, is_unused).await?;
        }
        *self.remembered.last_sync.lock() = Some(Synced { source: staleness, instance: None });
        Ok(())
    }

    /// Keeps the Secret right for the VM's next start. It looks when the source changes, and when a VM that
    /// has run before is slow to start, as it would be if the Secret had been deleted.
    pub(super) async fn refresh_user_data(&self) -> Result<(), Halt> {
        let (Some(vm), Some(owner)) =
            (self.seen.our_vm().filter(|vm| !vm.is_deleting()), self.seen.owner.as_deref())
        else {
            return Ok(());
        };
        let bootstrap_secret = owner.spec.bootstrap.data_secret_name.as_deref().unwrap_or_default();
        let (source, target) = (
            Key::new(owner.ns(), bootstrap_secret),
            Key::new(vm.ns(), &names::user_data_secret(bootstrap_secret)),
        );
        if vm.user_data_secret() != Some(&target.name) {
            return Ok(());
        }
        self.context.secrets.follow(self.pass, &source);
        let restarting = self
            .seen
            .our_vmi()
            .filter(|vmi| self.machine.is_provisioned() && !vmi.is_running() && !vmi.is_deleting());
        let instance = restarting.map(|vmi| vmi.unique_id().to_owned());
        let is_current =
            |last: &Synced| !last.source.is_stale() && (instance.is_none() || instance == last.instance);
        if self.remembered.last_sync.lock().as_ref().is_some_and(is_current) {
            return Ok(());
        }

        let staleness = Staleness::default();
        match self.read_source(&source, &staleness).await {
            Ok(data) => match self.read_target(&target).await? {
                Some(existing) if is_ours(&existing, self.machine) => {
                    self.update_secret(&existing, &data, false).await?
                }
                Some(_) => {}
                None => _ = self.create_secret(owner, &target, &data).await?,
            },
            // A VM that has its data loses nothing when the source goes.
            Err(Halt::Watched(_)) => {}
            Err(halt) => return Err(halt),
        }
        *self.remembered.last_sync.lock() = Some(Synced { source: staleness, instance });
        Ok(())
    }

    /// For a machine that the Go provider left with no VM, and so with no record of ours.
    pub(super) async fn adopt_leftover(&self, namespace: &str) -> client::Result<Option<Key>> {
        let Some(owner) = self.seen.owner.as_deref() else { return Ok(None) };
        let name = owner.spec.bootstrap.data_secret_name.as_deref().unwrap_or_default();
        let key = Key::new(namespace, &names::user_data_secret(name));
        if !names::is_object_name(&key.name) {
            return Ok(None);
        }
        let Some(secret) = self.infra()?.get::<Secret>(&key).await? else { return Ok(None) };
        let source =
            self.read_source(&Key::new(owner.ns(), name), &Staleness::default()).await.unwrap_or_default();
        if self.was_left_by_go(&secret, owner, &source).await {
            self.infra()?
                .patch(&secret, json!({ "metadata": { "labels": { label::CLUSTER_NAMESPACE: owner.ns() } } }))
                .await?;
        }
        Ok(Some(key))
    }

    pub(super) async fn delete_user_data(&self, key: &Key) -> client::Result<()> {
        let lock = self.context.memory.user_data_locks.get_or_start(self.pass, key.clone(), RwLock::default);
        let _exclusive = lock.write().await;
        let vms = &self.access()?.vms;
        let candidates: Vec<Key> = match vms.is_polled(self.pass) {
            false => vms.group(self.pass, key).iter().map(|vm| Key::of(vm.as_ref())).collect(),
            true => {
                let machines = self.context.kubevirt_machines.all(&Pass::unwatched());
                let may_share = |it: &KubevirtMachine| {
                    it.ns() == self.machine.ns()
                        && it.annotation(annotation::USER_DATA_SECRET).is_none_or(|name| name == key.name)
                };
                machines
                    .iter()
                    .filter(|it| may_share(it))
                    .map(|it| Key::new(&key.namespace, it.name()))
                    .collect()
            }
        };
        // Read live, or two machines deleted together could each leave the Secret to the other.
        for candidate in candidates {
            if vms
                .get_live(self.pass, &candidate)
                .await?
                .is_some_and(|vm| vm.user_data_secret() == Some(&key.name))
            {
                return Ok(());
            }
        }
        match vms.client().get::<Secret>(key).await?.filter(|secret| is_ours(secret, self.machine)) {
            Some(secret) => vms.client().delete(&secret, DeleteParams::default()).await,
            None => Ok(()),
        }
    }

    async fn read_source(&self, key: &Key, staleness: &Staleness) -> Result<Vec<u8>, Halt> {
        self.context.secrets.follow(self.pass, key);
        let read = self.context.secrets.read(staleness.pass(), key).await;
        let secret =
            read.map_err(|error| Halt::Unwatched(invalid(format!("Cannot read Secret {key}: {error}"))))?;
        let missing =
            || Verdict::waiting("WaitingForBootstrapData", format!("Waiting for Secret {key} to exist"));
        let data = secret.ok_or_else(|| Halt::Watched(missing()))?.data.unwrap_or_default().remove("value");
        let data = data.map(|data| data.0).filter(|data| !data.is_empty());
        data.ok_or_else(|| Halt::Watched(invalid(format!("Secret {key} has no data under the key value"))))
    }

    async fn read_target(&self, key: &Key) -> Result<Option<Secret>, Halt> {
        async { self.infra()?.get(key).await }.await.map_err(|error| failed(key, &error))
    }

    async fn render(&self, source: &[u8]) -> Result<ByteString, Halt> {
        let data = ssh::with_account(self.context, self.pass, self.seen, source).await?;
        if data.len() > MAX_SECRET_BYTES {
            let message = "With the ssh check's account the user data exceeds 1 MiB. Shorten it, or set checkStrategy to none";
            return Err(Halt::Watched(invalid(message.into())));
        }
        Ok(ByteString(data))
    }

    /// Returns false if the name is taken.
    async fn create_secret(&self, owner: &Machine, key: &Key, source: &[u8]) -> Result<bool, Halt> {
        let mut labels =
            json!({ label::CLUSTER_NAME: owner.spec.cluster_name, label::CLUSTER_NAMESPACE: owner.ns() });
        if let Some(destination) = self.machine.annotation(annotation::DESTINATION) {
            labels[label::DESTINATION] = json!(destination);
        }
        let secret = json!({
            "metadata": { "name": key.name, "labels": labels, "annotations": { annotation::SOURCE_DIGEST: digest_of(source) } },
            "type": SECRET_TYPE,
            "data": { DATA_KEY: self.render(source).await? },
        });
        match async { self.attempt(self.infra()?.create::<Secret>(&key.namespace, &secret)).await }.await {
            Ok(_) => Ok(true),
            Err(error) if error.is_conflict() => Ok(false),
            Err(error) => Err(failed(key, &error)),
        }
    }

    /// A Secret with no digest is the Go provider's, and if a VM uses it, counts as made from the source as it is now.
    async fn update_secret(&self, existing: &Secret, source: &[u8], is_unused: bool) -> Result<(), Halt> {
        let (recorded, digest) = (existing.annotation(annotation::SOURCE_DIGEST), digest_of(source));
        if recorded == Some(&digest) {
            return Ok(());
        }
        let mut patch = json!({ "metadata": {
            "labels": { label::CLUSTER_NAMESPACE: self.machine.ns() },
            "annotations": { annotation::SOURCE_DIGEST: digest },
        } });
        if recorded.is_some() || is_unused {
            patch["data"] = json!({ DATA_KEY: self.render(source).await? });
        }
        async { self.infra()?.patch(existing, patch).await }
            .await
            .map_err(|error| failed(&Key::of(existing), &error))?;
        if recorded.is_some() {
            self.context.events.normal(
                self.machine,
                "UserDataUpdated",
                "The VM's next start has the new bootstrap data",
            );
        }
        Ok(())
    }

    /// The Go provider writes the Secret first, so it leaves one for a VM that it could not make.
    /// Only its contents can show whose it is.
    async fn was_left_by_go(&self, secret: &Secret, owner: &Machine, source: &[u8]) -> bool {
        let data = secret::value(secret, DATA_KEY).unwrap_or_default();
        is_unstamped(secret)
            && secret.label(label::CLUSTER_NAME).is_none_or(|name| name == owner.spec.cluster_name)
            && !data.is_empty()
            && (data == source || ssh::has_our_key(self.context, self.pass, self.seen, data).await)
    }
}

/// Marks as ours the Secret that the Go provider made for a VM of ours. Its data stays as it is.
pub async fn adopt(infra: &Client, vm: &VirtualMachine, machine: &KubevirtMachine) -> client::Result<()> {
    let Some(name) = vm.user_data_secret().filter(|name| name.ends_with(&names::user_data_secret(""))) else {
        return Ok(());
    };
    if let Some(secret) = infra.get::<Secret>(&Key::new(vm.ns(), name)).await?.filter(is_unstamped) {
        infra
            .patch(&secret, json!({ "metadata": { "labels": { label::CLUSTER_NAMESPACE: machine.ns() } } }))
            .await?;
    }
    Ok(())
}

/// The name comes from a bootstrap Secret's, so within one management namespace it has one source.
fn is_ours(secret: &Secret, machine: &KubevirtMachine) -> bool {
    secret.label(label::CLUSTER_NAMESPACE) == Some(machine.ns())
}

fn is_unstamped(secret: &Secret) -> bool {
    secret.type_.as_deref() == Some(SECRET_TYPE) && secret.label(label::CLUSTER_NAMESPACE).is_none()
}

fn digest_of(source: &[u8]) -> String {
    digest::hex(&[source], 32)
}

pub fn invalid(message: String) -> Verdict {
    Verdict::problem("InvalidBootstrapData", message)
}

fn failed(key: &Key, error: &Error) -> Halt {
    Halt::Unwatched(Verdict::problem("UserDataFailed", format!("Cannot write Secret {key}: {error}")))
}
