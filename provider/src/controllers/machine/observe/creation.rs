//! Gathers what it takes to make a machine's VM.

use std::collections::BTreeSet;

use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use tokio::sync::{Mutex, RwLock};

use crate::controllers::machine::bootstrap::user_data::UserData;
use crate::controllers::machine::creation::Facts;
use crate::controllers::machine::lifecycle::NewMachine;
use crate::controllers::machine::network;
use crate::controllers::machine::scope::Scope;
use crate::vm::hostname;

pub async fn observe(scope: &mut Scope<'_>, new: &NewMachine<'_>) -> Result<Facts> {
    let Scope {
        context, state, pass, ..
    } = *scope;
    let machine = scope.seen.machine.clone();
    // Whatever is made from here on would be left behind if the machine vanished.
    state.recent.note_creation(machine.clone());
    let vms = scope.infra()?.vms.clone();
    let cluster = &new.owner.spec.cluster_name;

    let mut neighbours = neighbours(&context.kubevirt_machines, &vms, new);
    // Once the cluster has a VM here its machines need not wait for each other.
    if !neighbours.contains(machine.ns()) {
        let name = Key::new(&new.placement.namespace, cluster);
        scope.locks.cluster_name = Some(
            state
                .name_locks
                .get_or_start(pass, name, Mutex::default)
                .lock_owned()
                .await,
        );
        neighbours = self::neighbours(&context.kubevirt_machines, &vms, new);
        // A namesake's credentials have a cache of their own, so this one may not yet show its first VM.
        if neighbours.is_empty() && !vms.is_polled(pass) {
            let labels = selector([
                (label::CLUSTER_NAME, Some(cluster.as_str())),
                (label::MACHINE_NAME, None),
            ]);
            let listed = vms.client().list(&new.placement.namespace, &labels).await?;
            neighbours = listed.iter().map(machine_namespace).collect();
        }
    }
    // Of two machines that state one hostname, at least the later one finds the other in the cache.
    let has_hostname_rival = hostname::stated(&machine).is_some_and(|stated| {
        context
            .kubevirt_machines
            .any(|other| hostname::is_rival(other, &machine, cluster, &stated))
    });
    let mut network = None;
    if machine.spec.has_network_data() {
        network = Some(network::observe::observe(scope, &new.placement.namespace).await);
    }

    let user_data = UserData::new(machine.ns(), new.bootstrap_secret, &new.placement.namespace).target;
    let lock = state
        .user_data_locks
        .get_or_start(pass, user_data.clone(), RwLock::default);
    scope.locks.using_user_data = Some(lock.read_owned().await);
    let is_user_data_unused = !vms.is_polled(pass) && vms.group(&Pass::unwatched(), &user_data).is_empty();
    Ok(Facts {
        has_hostname_rival,
        neighbours,
        network,
        is_user_data_unused,
    })
}

/// The management namespaces whose cluster of this name has a VM in this place.
fn neighbours(
    machines: &Cache<KubevirtMachine>,
    vms: &Cache<VirtualMachine>,
    new: &NewMachine,
) -> BTreeSet<String> {
    let pass = Pass::unwatched();
    let cluster = Some(new.owner.spec.cluster_name.as_str());
    if vms.is_polled(&pass) {
        let mut machines = machines.all(&pass);
        machines.retain(|machine| {
            machine.label(label::CLUSTER_NAME) == cluster
                && machine.is_provisioned()
                && new.placement.is_recorded_by(machine.as_ref())
        });
        return machines.iter().map(|machine| machine.ns().to_owned()).collect();
    }
    let mut vms = vms.all(&pass);
    vms.retain(|vm| vm.ns() == new.placement.namespace && vm.label(label::CLUSTER_NAME) == cluster);
    vms.iter().map(|vm| machine_namespace(vm)).collect()
}

fn machine_namespace(vm: &VirtualMachine) -> String {
    vm.label(label::MACHINE_NAMESPACE).unwrap_or_default().into()
}
