//! Gathers what it takes to make a machine's VM.

use std::collections::BTreeSet;

use capkv_api::capi;
use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;
use jiff::Timestamp;
use tokio::sync::{Mutex, RwLock};

use crate::connections::connection::{vms_of_cluster, vms_of_namesakes};
use crate::controllers::machine::bootstrap::user_data::UserData;
use crate::controllers::machine::creation::Facts;
use crate::controllers::machine::lifecycle::NewMachine;
use crate::controllers::machine::scope::Scope;
use crate::controllers::machine::{images, network};
use crate::status::{Blocked, Verdict};
use crate::vm::{hostname, image_cache, network_policy, version};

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
        missing_policy: missing_policy(scope, new)?,
        images: cached_images(scope, new)?,
        version_mismatch: version_mismatch(scope, new),
        is_user_data_unused,
    })
}

/// Only a cluster's own place has a cache, since only there does the cluster let go of what it no longer needs.
fn cached_images(
    scope: &Scope<'_>,
    new: &NewMachine,
) -> Result<Option<std::result::Result<images::Facts, Blocked>>> {
    let parent = scope
        .seen
        .parent
        .as_deref()
        .filter(|parent| new.placement.is_recorded_by(*parent));
    let settings = parent.and_then(|parent| parent.spec.image_cache.as_ref());
    let imports = |settings: &&ImageCache| {
        image_cache::images(&scope.machine().spec.vm_spec(), settings)
            .next()
            .is_some()
    };
    let Some(settings) = settings.filter(imports).cloned() else {
        return Ok(None);
    };
    let cache = scope
        .infra()?
        .connection
        .cached_images(scope.pass, &new.placement.namespace);
    Ok(Some(match cache.health_as_whole(scope.pass) {
        Health::Loading => Err(Blocked::Loading),
        Health::Failing(error) => Err(Blocked::UntilChange(images::failed(&error))),
        Health::Synced => {
            let (cached, now) = (cache.all(scope.pass), Timestamp::now());
            // No event tells that an import has taken too long.
            let times = cached.iter().filter_map(|entry| images::time_left(entry, now));
            if let Some(left) = times.min() {
                scope.pass.wake_after(left.unsigned_abs());
            }
            Ok(images::Facts {
                settings,
                cached,
                now,
            })
        }
    }))
}

fn version_mismatch(scope: &Scope<'_>, new: &NewMachine) -> Option<Verdict> {
    let Scope { context, pass, .. } = *scope;
    scope
        .seen
        .parent
        .as_ref()
        .filter(|parent| parent.spec.stop_on_version_mismatch == Some(true))?;
    let cluster = Key::new(new.owner.ns(), &new.owner.spec.cluster_name);
    // Only one that stands in the way is followed, or each machine would wake all that are being made.
    let machines = context.machines_of(&Pass::unwatched(), &cluster);
    machines
        .iter()
        .filter(|other| version::is_mismatched(other))
        .find_map(|other| {
            let other = context.kubevirt_machines.get(pass, &Key::of(other.as_ref()))?;
            let owner = context.machines.get(
                pass,
                &Key::new(other.ns(), capi::owner(other.as_ref(), "Machine")?),
            )?;
            version::repeats((scope.machine(), new.owner), (&other, &owner))
        })
}

/// A VM that started before its policy would be open meanwhile.
fn missing_policy(scope: &Scope<'_>, new: &NewMachine) -> Result<Option<Key>> {
    let Scope { context, pass, .. } = *scope;
    let is_isolated = scope
        .seen
        .parent
        .as_ref()
        .is_some_and(|parent| parent.spec.isolation.is_some());
    if !is_isolated || scope.machine().annotation(annotation::DESTINATION).is_some() {
        return Ok(None);
    }
    let (placement, cluster) = (
        new.placement,
        Key::new(new.owner.ns(), &new.owner.spec.cluster_name),
    );
    let watches_all_namespaces = placement.secret.is_none() && context.flags.namespace().is_none();
    let watched = (!watches_all_namespaces).then_some(placement.namespace.as_str());
    let key = network_policy::key(&cluster, &placement.namespace);
    let found = scope
        .infra()?
        .connection
        .network_policies(pass, watched)
        .get(pass, &key);
    Ok(found
        .is_none_or(|policy| !network_policy::is_of(&policy, &cluster))
        .then_some(key))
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
    let (own, place) = (
        Key::new(new.owner.ns(), &new.owner.spec.cluster_name),
        &new.placement.namespace,
    );
    let namesakes = vms_of_namesakes(&own.name, place);
    // A look at each VM would make the growth of a large cluster quadratic.
    let count = vms.group_size(&namesakes);
    if count > 0 && count == vms.group_size(&vms_of_cluster(&own, place)) {
        return [own.namespace].into();
    }
    vms.group(&pass, &namesakes)
        .iter()
        .map(|vm| machine_namespace(vm))
        .collect()
}

fn machine_namespace(vm: &VirtualMachine) -> String {
    vm.label(label::MACHINE_NAMESPACE).unwrap_or_default().into()
}
