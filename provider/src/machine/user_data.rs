//! The Secret that carries a machine's bootstrap data, byte for byte, into its VM.
//!
//! Machines that share bootstrap data share this Secret. It lives as long as any VM refers to it.

use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, label};
use capkv_runtime::cache::Cache;
use capkv_runtime::client::{self, Client, Error, Key};
use capkv_runtime::pass::Pass;
use capkv_runtime::secrets::{self, Secrets};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::DeleteParams;
use serde_json::json;

use crate::verdict::{Halt, Verdict};

const SECRET_TYPE: &str = "cluster.x-k8s.io/secret";
const DATA_KEY: &str = "userdata";

pub async fn read_source(secrets: &Secrets, pass: &Pass, key: &Key) -> Result<ByteString, Halt> {
    let invalid = |message: String| Verdict::problem("InvalidBootstrapData", message);
    let read = secrets.read(pass, key).await;
    let secret =
        read.map_err(|error| Halt::Unwatched(invalid(format!("Cannot read Secret {key}: {error}"))))?;
    let missing =
        || Verdict::waiting("WaitingForBootstrapData", format!("Waiting for Secret {key} to exist"));
    let data = secret.ok_or_else(|| Halt::Watched(missing()))?.data.unwrap_or_default().remove("value");
    data.filter(|data| !data.0.is_empty())
        .ok_or_else(|| Halt::Watched(invalid(format!("Secret {key} has no data under the key value"))))
}

pub async fn write(
    infra: &Client,
    key: &Key,
    machine: &KubevirtMachine,
    cluster: &str,
    data: ByteString,
) -> Result<(), Halt> {
    let failed = |error: Error| {
        Halt::Unwatched(Verdict::problem("UserDataFailed", format!("Cannot write Secret {key}: {error}")))
    };
    let labels = json!({ label::CLUSTER_NAME: cluster, label::CLUSTER_NAMESPACE: machine.ns() });
    let secret = json!({
        "metadata": { "name": key.name, "labels": labels },
        "type": SECRET_TYPE,
        "data": { DATA_KEY: data },
    });
    let existing = match infra.create::<Secret>(&key.namespace, &secret).await {
        Err(error) if error.is_conflict() => {
            infra.get::<Secret>(key).await.map_err(failed)?.ok_or(failed(error))?
        }
        other => return other.map(drop).map_err(failed),
    };
    if !is_ours(&existing, machine) {
        let message =
            format!("Secret {key} exists and is not this cluster's. Remove it, or rename the bootstrap data");
        return Err(Halt::Unwatched(Verdict::problem("UserDataNameConflict", message)));
    }
    if secrets::value(&existing, DATA_KEY) != Some(&data.0) {
        infra.patch(&existing, json!({ "data": { DATA_KEY: data } })).await.map_err(failed)?;
    }
    Ok(())
}

/// Marks as ours the Secret that the Go provider made for a VM of ours. Its data stays as it is.
pub async fn adopt(infra: &Client, vm: &VirtualMachine, machine: &KubevirtMachine) -> client::Result<()> {
    let Some(name) = vm.user_data_secret().filter(|name| name.ends_with(&names::user_data_secret(""))) else {
        return Ok(());
    };
    if let Some(secret) = infra.get::<Secret>(&Key::new(vm.ns(), name)).await?
        && secret.type_.as_deref() == Some(SECRET_TYPE)
        && secret.label(label::CLUSTER_NAMESPACE).is_none()
    {
        infra
            .patch(&secret, json!({ "metadata": { "labels": { label::CLUSTER_NAMESPACE: machine.ns() } } }))
            .await?;
    }
    Ok(())
}

pub async fn delete_if_unused(
    vms: &Cache<VirtualMachine>,
    pass: &Pass,
    key: &Key,
    machine: &KubevirtMachine,
) -> client::Result<()> {
    // Read live, or two machines deleted together could each leave the Secret to the other.
    for user in vms.group(pass, key) {
        if vms.get_live(pass, &Key::of(user.as_ref())).await?.is_some() {
            return Ok(());
        }
    }
    match vms.client().get::<Secret>(key).await?.filter(|secret| is_ours(secret, machine)) {
        Some(secret) => vms.client().delete(&secret, DeleteParams::default()).await,
        None => Ok(()),
    }
}

/// The name comes from a bootstrap Secret's, so within one management namespace it has one source.
fn is_ours(secret: &Secret, machine: &KubevirtMachine) -> bool {
    secret.label(label::CLUSTER_NAMESPACE) == Some(machine.ns())
}
