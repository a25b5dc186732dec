//! The ssh bootstrap check: an account in the user data, and a login that looks for the sentinel file.

mod account;
mod keys;
mod probe;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::addresses::node_addresses;
use capkv_api::capi::is_paused;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::CheckStrategy;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::secret;
use capkv_runtime::client::{Client, Key};
use capkv_runtime::controller::pass::{Pass, Shared};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::decide::Observed;
use super::user_data::{self, DATA_KEY};
use crate::context::{Context, unreachable};
use crate::status::verdict::{Halt, Verdict};
use keys::KeyPair;

pub const PASSED: &str = "BootstrapExecSucceeded";
pub const SKIPPED: &str = "BootstrapCheckSkipped";
const PAUSE_BETWEEN_ATTEMPTS: Duration = Duration::from_secs(3);

/// By the VMI's UID and address. A check ends when no pass asks for it.
pub type Checks = Shared<(String, IpAddr), OnceCell<Check>>;

pub struct Check {
    latest: Arc<Mutex<Verdict>>,
    _task: Option<AbortOnDropHandle<()>>,
}

pub fn passed() -> Verdict {
    Verdict::good(PASSED, "")
}

pub fn skipped() -> Verdict {
    Verdict::good(SKIPPED, "The user data has no account to log in with")
}

pub fn not_yet() -> Verdict {
    Verdict::waiting("Bootstrapping", "Waiting to log in to the VM")
}

/// The bootstrap data, with the check's account if the machine asks for it and the data can take one.
pub async fn with_account(
    context: &Context<'_>,
    pass: &Pass,
    seen: &Observed,
    source: &[u8],
) -> Result<Vec<u8>, Halt> {
    let Some(cluster) = key_holder(seen).filter(|_| account::is_cloud_config(source)) else {
        return Ok(source.to_vec());
    };
    let keys = keys::read_or_make(context, pass, cluster).await?;
    account::add(source, &keys.authorized, &token(seen, &keys)).map(String::into_bytes).map_err(|cause| {
        Halt::Watched(user_data::invalid(format!(
            "Cannot add the ssh check's account to the cloud-config: {cause}. Mend it, or set checkStrategy to none"
        )))
    })
}

pub async fn has_our_key(context: &Context<'_>, pass: &Pass, seen: &Observed, data: &[u8]) -> bool {
    let Some(cluster) = seen.parent.as_deref() else { return false };
    matches!(keys::read(context, pass, cluster).await, Ok(Some(keys)) if keys.is_in(&String::from_utf8_lossy(data)))
}

/// What the check has found so far. It starts one in the background if the machine is waiting for it.
pub async fn check(context: &Context<'_>, pass: &Pass, seen: &Observed, infra: &Client) -> Option<Verdict> {
    let machine = seen.machine.as_ref();
    let is_over =
        machine.is_provisioned() || machine.is_deleting() || is_paused(machine, seen.cluster.as_deref());
    if is_over || machine.spec.check_strategy() != CheckStrategy::Ssh {
        return None;
    }
    let vmi = seen.our_vmi().filter(|vmi| vmi.is_ready())?;
    let (_, address) = *node_addresses(vmi, None).first()?;
    let slot = context.memory.checks.get_or_start(pass, (vmi.unique_id().into(), address), OnceCell::new);
    match slot.get_or_try_init(|| start(context, pass, seen, infra, address)).await {
        Ok(check) => Some(check.latest.lock().clone()),
        Err(halt) => {
            pass.wake_after(PAUSE_BETWEEN_ATTEMPTS);
            halt.verdict().cloned()
        }
    }
}

async fn start(
    context: &Context<'_>,
    pass: &Pass,
    seen: &Observed,
    infra: &Client,
    address: IpAddr,
) -> Result<Check, Halt> {
    let name = seen.our_vm().and_then(|vm| Some(Key::new(vm.ns(), vm.user_data_secret()?)));
    let secret =
        infra.get::<Secret>(&name.ok_or(Halt::Loading)?).await.map_err(unreachable)?.ok_or(Halt::Loading)?;
    let data = String::from_utf8_lossy(secret::value(&secret, DATA_KEY).unwrap_or_default());
    if seen.parent.is_none()
        && seen.cluster.as_ref().is_none_or(|it| it.spec.infrastructure_ref.kind == "KubevirtCluster")
    {
        return Err(Halt::Loading);
    }
    let keys = match key_holder(seen).filter(|_| data.contains(account::NAME)) {
        Some(cluster) => keys::read(context, pass, cluster).await?.filter(|keys| keys.is_in(&data)),
        None => None,
    };
    let Some(keys) = keys else { return Ok(Check { latest: Arc::new(Mutex::new(skipped())), _task: None }) };

    // The Go provider's account has no token.
    let token = Some(token(seen, &keys)).filter(|token| data.contains(token));
    let latest = Arc::new(Mutex::new(not_yet()));
    let (findings, trigger, machine) =
        (latest.clone(), context.triggers.machines.clone(), Key::of(seen.machine.as_ref()));
    let task = tokio::spawn(async move {
        loop {
            let verdict = probe::attempt(address, &keys, token.as_deref()).await;
            if std::mem::replace(&mut *findings.lock(), verdict.clone()) != verdict {
                trigger.add(machine.clone());
            }
            if verdict.is_good() {
                break;
            }
            tokio::time::sleep(PAUSE_BETWEEN_ATTEMPTS).await;
        }
    });
    Ok(Check { latest, _task: Some(AbortOnDropHandle::new(task)) })
}

/// A cluster that something else manages has no keys of ours.
fn key_holder(seen: &Observed) -> Option<&KubevirtCluster> {
    let cluster = seen.parent.as_deref().filter(|it| it.annotation(annotation::MANAGED_BY).is_none());
    cluster.filter(|_| seen.machine.spec.check_strategy() == CheckStrategy::Ssh && !seen.is_delivered())
}

/// A guest's host key cannot be known beforehand, so the guest proves itself by repeating this.
fn token(seen: &Observed, keys: &KeyPair) -> String {
    let bootstrap_secret =
        seen.owner.as_ref().and_then(|owner| owner.spec.bootstrap.data_secret_name.as_deref());
    keys.derive(bootstrap_secret.unwrap_or_default())
}
