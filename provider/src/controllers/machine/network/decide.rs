//! The writes that give a new VM its network data. No I/O.

use std::sync::Arc;

use capkv_api::condition::{self, READY, Truth};
use capkv_api::ipam::{IPAddress, IPAddressClaim};
use capkv_api::machine::{KubevirtMachine, StaticAddress};
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{self, annotation, finalizer, label};
use capkv_runtime::client::{Error, Key, NewObject, secret};
use ipnet::IpNet;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::core::ObjectMeta;

use crate::controllers::machine::action::{Action, ClaimSpec};
use crate::controllers::machine::lifecycle::NewMachine;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::facts::owns;
use crate::vm::network_config::{self, AssignedAddress};
use crate::vm::spec::Built;

pub const DATA_KEY: &str = "networkdata";

#[derive(Debug, Default)]
pub struct Facts {
    /// From the user's own Secret. Without it, the data is made from the claims.
    pub stated: Option<Vec<u8>>,
    /// One for each static address.
    pub claims: Vec<Claim>,
    /// What has the name of the VM's Secret. It is read once every claim has its address.
    pub stored: Option<Secret>,
}

#[derive(Debug)]
pub struct Claim {
    pub key: Key,
    pub found: Option<Arc<IPAddressClaim>>,
    /// Read once the claim names one.
    pub address: Option<Result<Option<IPAddress>, Error>>,
}

/// Adds what can be done now to `actions`. The error says what the VM has to wait for.
pub fn decide<'a>(
    machine: &KubevirtMachine,
    new: &NewMachine,
    vm: &Built,
    facts: &'a Facts,
    actions: &mut Vec<Action<'a>>,
) -> Result<(), Blocked> {
    let data = match &facts.stated {
        Some(data) => data.clone(),
        None => {
            // Every claim is made before any is waited for.
            let mut addresses = Vec::new();
            for (request, claim) in machine.spec.static_addresses().iter().zip(&facts.claims) {
                addresses.push(assign(
                    machine,
                    &new.owner.spec.cluster_name,
                    request,
                    claim,
                    actions,
                ));
            }
            let addresses = addresses.into_iter().collect::<Result<Vec<_>, _>>()?;
            network_config::render(vm.cloud_init, &vm.interfaces, &addresses).into_bytes()
        }
    };
    match &facts.stored {
        None => actions.push(Action::CreateNetworkData(new_secret(machine, data))),
        Some(other) if !owns(machine, other) => {
            return Err(Blocked::UntilRetry(write_failed(
                &Key::of(other),
                "it exists and is not this machine's",
            )));
        }
        Some(ours) if secret::value(ours, DATA_KEY) == Some(&data) => {}
        Some(ours) => actions.push(Action::UpdateNetworkData(ours, new_secret(machine, data))),
    }
    Ok(())
}

fn assign<'a, 'r>(
    machine: &KubevirtMachine,
    cluster: &str,
    request: &'r StaticAddress,
    Claim { key, found, address }: &'a Claim,
    actions: &mut Vec<Action<'a>>,
) -> Result<AssignedAddress<'r>, Blocked> {
    let waiting = || {
        let message = format!("Waiting for IPAddressClaim {key} to be given an address");
        Blocked::UntilChange(Verdict::waiting(Reason::WaitingForIPAddress, message))
    };
    let Some(claim) = found.as_deref() else {
        actions.push(Action::CreateClaim(new_claim(
            machine, cluster, &key.name, request,
        )));
        return Err(waiting());
    };
    if claim.is_deleting() && is_held_for(claim, machine) {
        // No VM has its address yet, so it may go and be made again.
        actions.push(Action::ReleaseClaim(claim));
        return Err(waiting());
    }
    if !is_usable(claim, machine) {
        return Err(claim_failed(format!(
            "IPAddressClaim {key} is another machine's, or is being deleted"
        )));
    }
    let Some((address_key, address)) = address_of(claim, machine).zip(address.as_ref()) else {
        return Err(refusal(claim, request).unwrap_or_else(waiting));
    };
    let unusable = |fault: &str| claim_failed(format!("IPAddress {address_key} {fault}"));
    let spec = match address {
        Ok(Some(address)) => &address.spec,
        Ok(None) => return Err(unusable("does not exist")),
        Err(error) => return Err(unusable(&format!("cannot be read: {error}"))),
    };
    let network = spec
        .address
        .parse()
        .ok()
        .and_then(|ip| IpNet::new(ip, spec.prefix).ok());
    let address = network.ok_or_else(|| unusable("has no valid address and prefix"))?;
    let gateway = match spec.gateway.as_str() {
        "" => None,
        text => Some(text.parse().map_err(|_| unusable("has an invalid gateway"))?),
    };
    Ok(AssignedAddress {
        request,
        address,
        gateway,
    })
}

/// The IPAddress that a claim of the machine's has been given.
pub fn address_of(claim: &IPAddressClaim, machine: &KubevirtMachine) -> Option<Key> {
    let name = &claim.status.as_ref()?.address_ref.name;
    (is_usable(claim, machine) && !name.is_empty()).then(|| Key::new(claim.ns(), name))
}

fn refusal(claim: &IPAddressClaim, request: &StaticAddress) -> Option<Blocked> {
    let ready = condition::find(&claim.status.as_ref()?.conditions, READY)
        .filter(|ready| ready.status == Truth::False)?;
    let message = format!(
        "Pool {} has no address for IPAddressClaim {}: {} {}",
        request.pool_ref.name,
        Key::of(claim),
        ready.reason.as_deref().unwrap_or_default(),
        ready.message.as_deref().unwrap_or_default(),
    );
    Some(Blocked::UntilChange(Verdict::problem(
        Reason::IPAddressUnavailable,
        message,
    )))
}

/// The machine owns its claims, so they move with it. Their finalizer keeps them while its VM may use their addresses.
fn new_claim(
    machine: &KubevirtMachine,
    cluster: &str,
    name: &str,
    request: &StaticAddress,
) -> Box<NewObject<ClaimSpec>> {
    let labels = [
        (label::CLUSTER_NAME, cluster),
        (label::MACHINE_NAME, machine.name()),
    ];
    // An IPAM provider that runs with the same filter would not see the claim without it.
    let filter = machine
        .label(label::WATCH_FILTER)
        .map(|value| (label::WATCH_FILTER, value));
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some(string_map(labels.into_iter().chain(filter))),
        owner_references: Some(owners(machine)),
        finalizers: Some(vec![finalizer::MACHINE.into()]),
        ..ObjectMeta::default()
    };
    let spec = ClaimSpec {
        cluster_name: cluster.into(),
        pool_ref: request.pool_ref.clone(),
    };
    Box::new(NewObject::of::<IPAddressClaim>(metadata, spec))
}

fn new_secret(machine: &KubevirtMachine, data: Vec<u8>) -> Box<Secret> {
    let mut labels = string_map([
        (label::MACHINE_NAME, machine.name()),
        (label::MACHINE_NAMESPACE, machine.ns()),
    ]);
    if let Some(destination) = machine.annotation(annotation::DESTINATION) {
        labels.insert(label::DESTINATION.into(), destination.into());
    }
    let name = names::network_data_secret(machine.name());
    let metadata = ObjectMeta {
        name: Some(name),
        labels: Some(labels),
        ..ObjectMeta::default()
    };
    Box::new(Secret {
        metadata,
        data: Some([(DATA_KEY.into(), ByteString(data))].into()),
        ..Secret::default()
    })
}

pub fn owners(machine: &KubevirtMachine) -> Vec<OwnerReference> {
    let owner = machine.controller_owner_ref(&());
    Vec::from_iter(owner.map(|owner| OwnerReference {
        block_owner_deletion: Some(true),
        ..owner
    }))
}

/// An earlier machine of this name has taken our finalizer off its claims.
pub fn is_held_for(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    claim.label(label::MACHINE_NAME) == Some(machine.name()) && claim.has_finalizer(finalizer::MACHINE)
}

/// After a restore a claim has no owner, or one with the machine's former UID.
pub fn needs_owner(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    is_held_for(claim, machine) && !is_owned_by(claim, machine)
}

fn is_usable(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    (is_owned_by(claim, machine) || is_held_for(claim, machine)) && !claim.is_deleting()
}

fn is_owned_by(claim: &IPAddressClaim, machine: &KubevirtMachine) -> bool {
    claim
        .metadata
        .owner_references
        .iter()
        .flatten()
        .any(|owner| owner.uid == machine.unique_id())
}

pub fn claim_failed(message: String) -> Blocked {
    Blocked::UntilRetry(Verdict::problem(Reason::IPAddressClaimFailed, message))
}

pub fn write_failed(secret: &Key, cause: impl std::fmt::Display) -> Verdict {
    Verdict::problem(
        Reason::NetworkDataFailed,
        format!("Cannot write Secret {secret}: {cause}"),
    )
}
