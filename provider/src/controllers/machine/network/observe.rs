//! Gathers the facts for a machine's network data.

use std::sync::Arc;

use capkv_api::ipam::IPAddressClaim;
use capkv_api::meta::Meta;
use capkv_api::names::{self, label};
use capkv_runtime::client::{Key, secret};
use capkv_runtime::controller::cache::{Cache, Health, Watch};

use super::decide::{Claim, DATA_KEY, Facts, address_of, claim_failed, write_failed};
use crate::controllers::machine::scope::Scope;
use crate::status::{Blocked, Reason, Verdict};

/// For a VM that is to be made in this namespace.
pub async fn observe(scope: &Scope<'_>, namespace: &str) -> Result<Facts, Blocked> {
    let machine = scope.machine();
    let mut facts = Facts::default();
    match machine.spec.network_data_source() {
        Some(name) => facts.stated = Some(read_stated(scope, &Key::new(machine.ns(), name)).await?),
        None => facts.claims = read_claims(scope).await?,
    }
    if facts.claims.iter().all(|claim| claim.address.is_some()) {
        let key = Key::new(namespace, &names::network_data_secret(machine.name()));
        let read = async { scope.infra_client()?.get(&key).await };
        facts.stored = read
            .await
            .map_err(|error| Blocked::UntilRetry(write_failed(&key, error)))?;
    }
    Ok(facts)
}

/// Those that exist.
pub fn claims_of_machine(scope: &Scope<'_>) -> Vec<Arc<IPAddressClaim>> {
    claim_keys(scope)
        .filter_map(|key| claims(scope).get(scope.pass, &key))
        .collect()
}

pub fn claims(scope: &Scope<'_>) -> Arc<Cache<IPAddressClaim>> {
    let namespace = scope.machine().ns();
    let start = || {
        Cache::namespaced(
            scope.context.client,
            Some(namespace),
            Watch::labelled(label::MACHINE_NAME),
        )
    };
    scope
        .state
        .address_claims
        .get_or_start(scope.pass, namespace.into(), start)
}

fn claim_keys(scope: &Scope<'_>) -> impl Iterator<Item = Key> {
    let machine = scope.machine();
    (0..machine.spec.static_addresses().len())
        .map(|index| Key::new(machine.ns(), &format!("{}-{index}", machine.name())))
}

async fn read_claims(scope: &Scope<'_>) -> Result<Vec<Claim>, Blocked> {
    let cache = claims(scope);
    match cache.health(scope.pass) {
        Health::Synced => {}
        Health::Loading => return Err(Blocked::Loading),
        Health::Failing(error) => return Err(claim_failed(format!("Cannot watch IPAddressClaims: {error}"))),
    }
    let mut claims = Vec::new();
    for key in claim_keys(scope) {
        let found = cache.get(scope.pass, &key);
        let address = match found
            .as_deref()
            .and_then(|claim| address_of(claim, scope.machine()))
        {
            Some(address) => Some(cache.client().get(&address).await),
            None => None,
        };
        claims.push(Claim { key, found, address });
    }
    Ok(claims)
}

async fn read_stated(scope: &Scope<'_>, key: &Key) -> Result<Vec<u8>, Blocked> {
    let invalid = |message: String| Verdict::problem(Reason::InvalidNetworkData, message);
    let read = scope.context.secrets.read(scope.pass, key).await;
    let source =
        read.map_err(|error| Blocked::UntilRetry(invalid(format!("Cannot read Secret {key}: {error}"))))?;
    let Some(source) = source else {
        let message = format!("Waiting for Secret {key} to exist");
        return Err(Blocked::UntilChange(Verdict::waiting(
            Reason::WaitingForNetworkData,
            message,
        )));
    };
    // KubeVirt takes either spelling.
    match secret::value(&source, DATA_KEY).or(secret::value(&source, "networkData")) {
        Some(data) if !data.is_empty() => Ok(data.to_vec()),
        _ => Err(Blocked::UntilChange(invalid(format!(
            "Secret {key} has no data under the key {DATA_KEY}"
        )))),
    }
}
