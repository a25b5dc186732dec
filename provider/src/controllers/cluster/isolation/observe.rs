//! Gathers the facts about a cluster's NetworkPolicies. It changes no object.

use std::collections::BTreeSet;

use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::CheckStrategy;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::{Key, selector};
use capkv_runtime::controller::cache::Health;

use super::decide::{Facts, Seen, Site};
use super::place::{self, Place};
use crate::connections::connection::vms_of_cluster;
use crate::connections::target::infra_unreachable;
use crate::controllers::cluster::lifecycle::{Stage, cluster_name, finalizer_of};
use crate::controllers::cluster::scope::Scope;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::network_policy;

/// `None` if the cluster has no policies and wants none, or nothing may be done for it in this stage.
pub async fn observe(scope: &Scope<'_>, stage: &Stage<'_>) -> Option<Facts> {
    let Scope { context, pass, .. } = *scope;
    let object = scope.object();
    let (recorded, is_isolated) = (place::recorded(object), object.spec.isolation.is_some());
    let is_due = matches!(
        stage,
        Stage::Serving(..) | Stage::Steady(_) | Stage::Releasing(Some(_))
    );
    if !is_due || !object.has_finalizer(finalizer_of(object)) || (recorded.is_empty() && !is_isolated) {
        return None;
    }
    let (cluster, home) = (Key::new(object.ns(), cluster_name(object)?), Place::of(object)?);
    let mirrors = scope
        .services()
        .ok()?
        .group(pass, &Key::new(&home.namespace, &cluster.name));

    let machines = context.machines_of(pass, &cluster);
    let (delivered, placed): (Vec<_>, Vec<_>) = machines
        .iter()
        .partition(|machine| machine.annotation(annotation::DESTINATION).is_some());
    let mut wanted: BTreeSet<_> = placed
        .iter()
        .filter_map(|machine| Place::of(machine.as_ref()))
        .collect();
    wanted.extend((!object.is_deleting()).then_some(home));
    wanted.retain(|place| is_isolated && (!object.is_deleting() || recorded.contains(place)));
    let mut sites = Vec::new();
    for place in wanted.union(&recorded) {
        let mut site = Site {
            seen: look_at(scope, &cluster, place, wanted.contains(place)).await,
            place: place.clone(),
            is_wanted: wanted.contains(place),
        };
        if is_isolated && !site.is_wanted && site.seen.is_ok() {
            match has_vms(scope, &cluster, place).await {
                Ok(has_vms) => site.is_wanted = has_vms,
                Err(blocked) => site.seen = Err(blocked),
            }
        }
        sites.push(site);
    }
    let has_ssh_check = machines
        .iter()
        .any(|machine| machine.spec.check_strategy() == CheckStrategy::Ssh);
    Some(Facts {
        cluster,
        sites,
        mirrors,
        ssh_from_namespace: has_ssh_check.then(|| context.client.default_namespace().into()),
        has_delivered_vms: !delivered.is_empty(),
        backend_cidrs: context.flags.backend_cidrs.clone(),
    })
}

async fn look_at(scope: &Scope<'_>, cluster: &Key, place: &Place, is_wanted: bool) -> Result<Seen, Blocked> {
    let Scope { context, pass, .. } = *scope;
    let target = context.infra(pass, scope.object(), place.location()).await?;
    let policies = target.connection.network_policies(pass, target.scope());
    let failed = |error| {
        let message = format!("Cannot read the NetworkPolicies in {place}: {error}");
        Verdict::problem(Reason::NetworkPolicyFailed, message)
    };
    match policies.health_as_whole(pass) {
        Health::Synced => {}
        Health::Loading => return Err(Blocked::Loading),
        Health::Failing(error) => return Err(Blocked::UntilChange(failed(error))),
    }
    // A place is forgotten once it has no policy, which a cache cannot prove.
    let (key, is_live) = (network_policy::key(cluster, &place.namespace), !is_wanted);
    let policy = policies.read(pass, &key, is_live).await;
    let vmis = target.connection.vmis(pass, target.scope());
    let instances = match vmis.health_as_whole(pass) {
        Health::Synced => Some(vmis.group(pass, &vms_of_cluster(cluster, &place.namespace))),
        Health::Loading => return Err(Blocked::Loading),
        Health::Failing(_) => None,
    };
    Ok(Seen {
        placement: target.placement().await?,
        policy: policy.map_err(|error| Blocked::UntilRetry(failed(error)))?,
        instances,
    })
}

/// Asks the infra cluster, since the machines of its VMs may not be restored yet.
async fn has_vms(scope: &Scope<'_>, cluster: &Key, place: &Place) -> Result<bool, Blocked> {
    let target = scope
        .context
        .infra(scope.pass, scope.object(), place.location())
        .await?;
    let vms = target.connection.vms(scope.pass, target.scope());
    vms.group(scope.pass, &vms_of_cluster(cluster, &place.namespace));
    let labels = selector([
        (label::CLUSTER_NAME, Some(cluster.name.as_str())),
        (label::MACHINE_NAMESPACE, Some(&cluster.namespace)),
    ]);
    match vms
        .client()
        .list_if_served::<VirtualMachine>(&place.namespace, &labels)
        .await
    {
        Err(error) if error.is_forbidden() => Ok(false),
        listed => Ok(!listed.map_err(infra_unreachable)?.is_empty()),
    }
}
