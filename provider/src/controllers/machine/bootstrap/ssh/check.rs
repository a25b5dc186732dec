//! Logs in to a guest, in the background, until its bootstrap has succeeded.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::addresses::node_addresses;
use capkv_api::capi::is_paused;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::CheckStrategy;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Client, Key, secret};
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::keys::{self, KeyPair};
use super::{account, probe, verdicts};
use crate::connections::target::infra_unreachable;
use crate::controllers::machine::bootstrap::user_data::DATA_KEY;
use crate::controllers::machine::scope::Scope;
use crate::controllers::machine::state::SshCheck;
use crate::status::{Blocked, Verdict};
use crate::vm::facts::MachineFacts;

const PAUSE_BETWEEN_ATTEMPTS: Duration = Duration::from_secs(3);

/// What the check has found so far. It starts one if the machine is waiting for it.
pub async fn follow(scope: &Scope<'_>, infra: &Client) -> Option<Verdict> {
    let Scope {
        state, pass, seen, ..
    } = scope;
    let machine = seen.machine.as_ref();
    let is_over =
        machine.is_provisioned() || machine.is_deleting() || is_paused(machine, seen.cluster.as_deref());
    if is_over || machine.spec.check_strategy() != CheckStrategy::Ssh {
        return None;
    }
    let vmi = seen.our_vmi().filter(|vmi| vmi.is_ready())?;
    let (_, address) = *node_addresses(vmi, None).first()?;
    let slot = state
        .ssh_checks
        .get_or_start(pass, (vmi.unique_id().into(), address), OnceCell::new);
    match slot.get_or_try_init(|| start(scope, infra, address)).await {
        Ok(check) => Some(check.latest.lock().clone()),
        Err(blocked) => {
            pass.wake_after(PAUSE_BETWEEN_ATTEMPTS);
            blocked.verdict().cloned()
        }
    }
}

async fn start(scope: &Scope<'_>, infra: &Client, address: IpAddr) -> Result<SshCheck, Blocked> {
    let Scope {
        context, pass, seen, ..
    } = scope;
    let name = seen
        .our_vm()
        .and_then(|vm| Some(Key::new(vm.ns(), vm.user_data_secret()?)));
    let secret = infra
        .get::<Secret>(&name.ok_or(Blocked::Loading)?)
        .await
        .map_err(infra_unreachable)?
        .ok_or(Blocked::Loading)?;
    let data = String::from_utf8_lossy(secret::value(&secret, DATA_KEY).unwrap_or_default());
    if seen.parent.is_none()
        && seen
            .cluster
            .as_ref()
            .is_none_or(|cluster| cluster.spec.infrastructure_ref.kind == "KubevirtCluster")
    {
        return Err(Blocked::Loading);
    }
    let keys = match key_holder(seen).filter(|_| data.contains(account::NAME)) {
        Some(cluster) => keys::read(context, pass, cluster)
            .await?
            .filter(|keys| keys.is_in(&data)),
        None => None,
    };
    let Some(keys) = keys else {
        return Ok(SshCheck {
            latest: Arc::new(Mutex::new(verdicts::no_account())),
            _task: None,
        });
    };

    // The Go provider's account has no token.
    let token = Some(token(seen, &keys)).filter(|token| data.contains(token));
    let latest = Arc::new(Mutex::new(verdicts::not_yet()));
    let (findings, trigger, machine) = (
        latest.clone(),
        context.triggers.machines.clone(),
        Key::of(seen.machine.as_ref()),
    );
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
    Ok(SshCheck {
        latest,
        _task: Some(AbortOnDropHandle::new(task)),
    })
}

/// A cluster that something else manages has no keys of ours.
pub fn key_holder(seen: &MachineFacts) -> Option<&KubevirtCluster> {
    let cluster = seen
        .parent
        .as_deref()
        .filter(|parent| parent.annotation(annotation::MANAGED_BY).is_none());
    cluster.filter(|_| seen.machine.spec.check_strategy() == CheckStrategy::Ssh && !seen.is_delivered())
}

/// A guest's host key cannot be known beforehand, so the guest proves itself by repeating this.
pub fn token(seen: &MachineFacts, keys: &KeyPair) -> String {
    let bootstrap_secret = seen
        .owner
        .as_ref()
        .and_then(|owner| owner.spec.bootstrap.data_secret_name.as_deref());
    keys.derive(bootstrap_secret.unwrap_or_default())
}
