//! Reads, live, what a machine leaves once its VM has gone.

use capkv_api::ipam::IPAddressClaim;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::pass::{Pass, Staleness};
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::RwLock;

use crate::connections::placement::Placement;
use crate::controllers::machine::bootstrap::{source, user_data};
use crate::controllers::machine::deletion::Leftovers;
use crate::controllers::machine::scope::Scope;

/// With no placement, only the management cluster is read.
pub async fn observe(scope: &mut Scope<'_>, placement: Option<&Placement>) -> Result<Leftovers> {
    let mut leftovers = Leftovers {
        claims: claims(scope).await?,
        ..Leftovers::default()
    };
    let Some(placement) = placement else {
        return Ok(leftovers);
    };
    let in_place = |name: &str| Key::new(&placement.namespace, name);
    if let Some(name) = scope.machine().annotation(annotation::NETWORK_DATA_SECRET)
        && names::is_object_name(name)
    {
        leftovers.network_data = scope.infra_client()?.get(&in_place(name)).await?;
    }

    let recorded = user_data::recorded_name(scope.machine()).map(in_place);
    // The Go provider recorded nothing, and may have written the Secret for a VM that it could not make.
    let unrecorded = match (&recorded, &placement.refusal) {
        (None, None) => user_data::of_owner(&scope.seen, &placement.namespace),
        _ => None,
    };
    let Some(key) = recorded.or(unrecorded.as_ref().map(|user_data| user_data.target.clone())) else {
        return Ok(leftovers);
    };
    let lock = scope
        .state
        .user_data_locks
        .get_or_start(scope.pass, key.clone(), RwLock::default);
    scope.locks.deleting_user_data = Some(lock.write_owned().await);
    leftovers.is_user_data_in_use = is_in_use(scope, &key).await?;
    if !leftovers.is_user_data_in_use || unrecorded.is_some() {
        leftovers.user_data = scope.infra_client()?.get::<Secret>(&key).await?;
    }
    if let Some((secret, user_data)) = leftovers.user_data.as_ref().zip(unrecorded) {
        let data = source::read(scope, &user_data.source, &Staleness::default())
            .await
            .unwrap_or_default();
        leftovers.was_user_data_left_by_go = source::was_left_by_go(scope, secret, &data).await;
    }
    Ok(leftovers)
}

async fn claims(scope: &Scope<'_>) -> Result<Vec<IPAddressClaim>> {
    let machine = scope.machine();
    // A name that is no label value never got as far as a claim.
    if machine.annotation(annotation::NETWORK_DATA_SECRET).is_none() || !names::is_label_value(machine.name())
    {
        return Ok(Vec::new());
    }
    let labels = selector([(label::MACHINE_NAME, Some(machine.name()))]);
    match scope.context.client.list_if_served(machine.ns(), &labels).await {
        // Without the right to see them, none was made.
        Err(error) if error.is_forbidden() => Ok(Vec::new()),
        listed => listed,
    }
}

/// Reads the VMs live, or two machines that are deleted together could each leave the Secret to the other.
async fn is_in_use(scope: &Scope<'_>, secret: &Key) -> Result<bool> {
    let vms = &scope.infra()?.vms;
    let candidates: Vec<Key> = if vms.is_polled(scope.pass) {
        let may_share = |other: &KubevirtMachine| {
            other.ns() == scope.machine().ns()
                && other
                    .annotation(annotation::USER_DATA_SECRET)
                    .is_none_or(|name| name == secret.name)
        };
        let machines = scope.context.kubevirt_machines.all(&Pass::unwatched());
        machines
            .iter()
            .filter(|other| may_share(other))
            .map(|other| Key::new(&secret.namespace, other.name()))
            .collect()
    } else {
        vms.group(scope.pass, secret)
            .iter()
            .map(|vm| Key::of(vm.as_ref()))
            .collect()
    };
    for candidate in candidates {
        let vm = vms.get_live(scope.pass, &candidate).await?;
        if vm.is_some_and(|vm| vm.user_data_secret() == Some(&secret.name)) {
            return Ok(true);
        }
    }
    Ok(false)
}
