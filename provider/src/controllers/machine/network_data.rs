//! The Secret that carries network configuration into a VM, from a user's Secret or from IPAM claims.

use std::sync::Arc;

use capkv_api::capi::Machine;
use capkv_api::condition::{self, READY, Truth};
use capkv_api::ipam::{IPAddress, IPAddressClaim};
use capkv_api::machine::{KubevirtMachine, StaticAddress};
use capkv_api::meta::Meta;
use capkv_api::names::{self, finalizer, label};
use capkv_runtime::client::secret;
use capkv_runtime::client::{self, Client, Error, Key, finalizers};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::pending_creates::PendingCreates;
use ipnet::IpNet;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::decide::owns;
use crate::context::Context;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::network_config::{self, Lease};
use crate::vm::spec::Built;

const DATA_KEY: &str = "networkdata";

pub async fn gather(
    context: &Context<'_>,
    pass: &Pass,
    machine: &KubevirtMachine,
    owner: &Machine,
    vm: &Built,
) -> Result<Vec<u8>, Halt> {
    if let Some(name) = machine.spec.network_data_source() {
        return read_source(context, pass, &Key::new(machine.ns(), name)).await;
    }
    let claims = claims(context, pass, machine);
    match claims.health(pass) {
        Health::Synced => {}
        Health::Loading => return Err(Halt::Loading),
        Health::Failing(error) => {
            return Err(claim_failed(&format!("Cannot watch IPAddressClaims: {error}")));
        }
    }
    // Every claim is made before any is waited for.
    let mut leases = Vec::new();
    for (index, request) in machine.spec.static_addresses().iter().enumerate() {
        let key = claim_key(machine, index);
        leases.push(lease(&claims, &context.pending_creates, pass, &key, machine, owner, request).await);
    }
    let leases: Vec<_> = leases.into_iter().collect::<Result<_, _>>()?;
    Ok(network_config::render(vm.cloud_init, &vm.interfaces, &leases).into_bytes())
}

fn claims(context: &Context<'_>, pass: &Pass, machine: &KubevirtMachine) -> Arc<Cache<IPAddressClaim>> {
    let start =
        || Cache::namespaced(context.client, Some(machine.ns()), Watch::labelled(label::MACHINE_NAME));
    context.address_claims.get_or_start(pass, machine.ns().into(), start)
}

fn claim_key(machine: &KubevirtMachine, index: usize) -> Key {
    Key::new(machine.ns(), &format!("{}-{index}", machine.name()))
}

async fn read_source(context: &Context<'_>, pass: &Pass, key: &Key) -> Result<Vec<u8>, Halt> {
    let invalid = |message: String| Verdict::problem("InvalidNetworkData", message);
    let read = context.secrets.read(pass, key).await;
    let secret =
        read.map_err(|error| Halt::Unwatched(invalid(format!("Cannot read Secret {key}: {error}"))))?;
    let missing = || Verdict::waiting("WaitingForNetworkData", format!("Waiting for Secret {key} to exist"));
    let secret = secret.ok_or_else(|| Halt::Watched(missing()))?;
    // KubeVirt takes either spelling.
    let data = secret::value(&secret, DATA_KEY)
        .or(secret::value(&secret, "networkData"))
        .filter(|it| !it.is_empty());
    data.map(Vec::from)
        .ok_or_else(|| Halt::Watched(invalid(format!("Secret {key} has no data under the key {DATA_KEY}"))))
}

/// The machine owns its claims, so they move with it, and are collected once it and its VM have gone.
async fn lease<'a>(
    claims: &Cache<IPAddressClaim>,
    pending_creates: &PendingCreates,
    pass: &Pass,
    key: &Key,
    machine: &KubevirtMachine,
    owner: &Machine,
    request: &'a StaticAddress,
) -> Result<Lease<'a>, Halt> {
    let waiting = || {
        Halt::Watched(Verdict::waiting(
            "WaitingForIPAddress",
            format!("Waiting for IPAddressClaim {key} to be given an address"),
        ))
    };
    let Some(claim) = claims.get(pass, key) else {
        let labels =
            json!({ label::CLUSTER_NAME: owner.spec.cluster_name, label::MACHINE_NAME: machine.name() });
        let claim = json!({
            "apiVersion": IPAddressClaim::api_version(&()),
            "kind": IPAddressClaim::kind(&()),
            "metadata": { "name": key.name, "labels": labels, "ownerReferences": owned_by(machine), "finalizers": [finalizer::MACHINE] },
            "spec": { "clusterName": owner.spec.cluster_name, "poolRef": request.pool_ref },
        });
        let created = pending_creates.track(machine, claims.create(pass, &key.namespace, &claim)).await;
        return Err(created.map_or_else(
            |error| claim_failed(&format!("Cannot create IPAddressClaim {key}: {error}")),
            |_| waiting(),
        ));
    };
    if claim.is_deleting() && is_held_for(&claim, machine) {
        // No VM has its address yet, so it may go and be made again.
        let patch =
            json!({ "metadata": { "finalizers": finalizers(claim.as_ref(), finalizer::MACHINE, false) } });
        let released = claims.patch(pass, &claim, patch).await;
        return Err(released
            .map_or_else(|error| claim_failed(&format!("Cannot release {key}: {error}")), |_| waiting()));
    }
    if !(is_owned_by(&claim, machine) || is_held_for(&claim, machine)) || claim.is_deleting() {
        return Err(claim_failed(&format!("IPAddressClaim {key} is another machine's, or is being deleted")));
    }
    let status = claim.status.clone().unwrap_or_default();
    if status.address_ref.name.is_empty() {
        let refusal = condition::find(&status.conditions, READY).filter(|it| it.status == Truth::False);
        return Err(refusal.map_or_else(waiting, |refusal| {
            let [reason, detail] =
                [&refusal.reason, &refusal.message].map(|it| it.as_deref().unwrap_or_default());
            let message = format!(
                "Pool {} has no address for IPAddressClaim {key}: {reason} {detail}",
                request.pool_ref.name
            );
            Halt::Watched(Verdict::problem("IPAddressUnavailable", message))
        }));
    }
    let given = Key::new(&key.namespace, &status.address_ref.name);
    let unusable = |fault: &str| claim_failed(&format!("IPAddress {given} {fault}"));
    let read = claims.client().get::<IPAddress>(&given).await;
    let spec = read
        .map_err(|error| unusable(&format!("cannot be read: {error}")))?
        .ok_or_else(|| unusable("does not exist"))?
        .spec;
    let address = spec.address.parse().ok().and_then(|ip| IpNet::new(ip, spec.prefix).ok());
    let gateway = Some(&spec.gateway).filter(|it| !it.is_empty()).map(|it| it.parse()).transpose();
    Ok(Lease {
        request,
        address: address.ok_or_else(|| unusable("has no valid address and prefix"))?,
        gateway: gateway.map_err(|_| unusable("has an invalid gateway"))?,
    })
}

/// Lets the claims go, which their finalizer prevents while the VM may still use their addresses.
pub async fn release_claims(client: &Client, machine: &KubevirtMachine) -> client::Result<()> {
    let selector = format!("{}={}", label::MACHINE_NAME, machine.name());
    let claims = match client.list_if_served::<IPAddressClaim>(machine.ns(), &selector).await {
        // Without the right to see them, none was made.
        Err(error) if error.is_forbidden() => Vec::new(),
        listed => listed?,
    };
    for claim in claims.iter().filter(|claim| is_held_for(claim, machine)) {
        let remaining = finalizers(claim, finalizer::MACHINE, false);
        let metadata = json!({ "finalizers": remaining, "ownerReferences": owned_by(machine) });
        client.patch(claim, json!({ "metadata": metadata })).await?;
    }
    Ok(())
}

/// After a restore the claims have no owner, or one with the machine's former UID.
pub async fn own_claims(context: &Context<'_>, pass: &Pass, machine: &KubevirtMachine) -> client::Result<()> {
    for index in 0..machine.spec.static_addresses().len() {
        let claims = claims(context, pass, machine);
        if let Some(claim) = claims.get(pass, &claim_key(machine, index))
            && is_held_for(&claim, machine)
            && !is_owned_by(&claim, machine)
        {
            claims
                .patch(pass, &claim, json!({ "metadata": { "ownerReferences": owned_by(machine) } }))
                .await?;
        }
    }
    Ok(())
}

fn owned_by(machine: &KubevirtMachine) -> Value {
    let mut reference = json!(machine.controller_owner_ref(&()));
    reference["blockOwnerDeletion"] = json!(true);
    json!([reference])
}

/// An earlier machine of this name has taken our finalizer off its claims.
fn is_held_for(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    claim.label(label::MACHINE_NAME) == Some(machine.name()) && claim.has_finalizer(finalizer::MACHINE)
}

fn is_owned_by(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    claim.metadata.owner_references.iter().flatten().any(|it| it.uid == machine.unique_id())
}

fn claim_failed(message: &str) -> Halt {
    Halt::Unwatched(Verdict::problem("IPAddressClaimFailed", message))
}

pub async fn write(
    infra: &Client,
    pending_creates: &PendingCreates,
    namespace: &str,
    machine: &KubevirtMachine,
    data: Vec<u8>,
) -> Result<(), Halt> {
    let key = Key::new(namespace, &names::network_data_secret(machine.name()));
    let refused = |cause: String| {
        Halt::Unwatched(Verdict::problem("NetworkDataFailed", format!("Cannot write Secret {key}: {cause}")))
    };
    let failed = |error: Error| refused(error.to_string());
    let mut labels = json!({ label::MACHINE_NAME: machine.name(), label::MACHINE_NAMESPACE: machine.ns() });
    if let Some(destination) = machine.annotation(names::annotation::DESTINATION) {
        labels[label::DESTINATION] = json!(destination);
    }
    let secret = json!({ "metadata": { "name": key.name, "labels": labels }, "data": { DATA_KEY: ByteString(data.clone()) } });
    match infra.get::<Secret>(&key).await.map_err(failed)? {
        None => pending_creates
            .track(machine, infra.create::<Secret>(namespace, &secret))
            .await
            .map(drop)
            .map_err(failed),
        Some(other) if !owns(machine, &other) => Err(refused("it exists and is not this machine's".into())),
        Some(ours) if secret::value(&ours, DATA_KEY) == Some(&data) => Ok(()),
        Some(ours) => infra.patch(&ours, secret).await.map(drop).map_err(failed),
    }
}

pub async fn delete(infra: &Client, key: &Key, machine: &KubevirtMachine) -> client::Result<()> {
    match infra.get::<Secret>(key).await?.filter(|secret| owns(machine, secret)) {
        Some(secret) => infra.delete(&secret, DeleteParams::default()).await,
        None => Ok(()),
    }
}
