//! Reads what a cluster may have left, and what its tenant says of its mirrors.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::workload::Deployment;
use capkv_runtime::client::{Client, Key, Kind, Result, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use k8s_openapi::api::core::v1::Service;

use super::decide::{self, Extent, Leftovers, Part, Progress};
use super::mirrors::{self, TenantFacts};
use super::volumes::{self, Users};
use crate::connections::tenant::node_of;
use crate::controllers::cluster::action::ExtraResource;
use crate::controllers::cluster::lifecycle::is_managed;
use crate::controllers::cluster::scope::Scope;
use crate::status::Blocked;

/// Reads the parts that the decision asks for, and no others. The end of what it waits for wakes the pass.
pub async fn leftovers(scope: &Scope<'_>, extent: &Extent<'_>) -> Result<Leftovers> {
    let object = scope.object();
    let namespace = extent.infra_namespace.unwrap_or_default();
    let mut leftovers = Leftovers::default();
    loop {
        let Progress::Unread(part) = decide::decide(object, extent, &leftovers).progress else {
            return Ok(leftovers);
        };
        match part {
            Part::Deployments => {
                leftovers.deployments = Some(if_permitted(object, deployments(scope, extent.cluster).await)?)
            }
            Part::ExtraResources => {
                leftovers.extra_resources = Some(if_permitted(
                    object,
                    extra_resources(scope, extent.cluster).await,
                )?)
            }
            Part::Machines => leftovers.machines = Some(machines_of(scope, extent.cluster)),
            Part::Mirrors => {
                leftovers.mirrors = match list_mirrors(scope, &Key::new(namespace, extent.cluster)).await {
                    Err(error) if !error.is_forbidden() => return Err(error),
                    listed => Some(listed),
                };
            }
            Part::Volumes => leftovers.volumes = Some(of_driver(scope, extent).await),
            Part::Snapshots => leftovers.snapshots = Some(of_driver(scope, extent).await),
            Part::VolumeUsers => {
                let infra = scope.services()?.client();
                let (vms, instances) =
                    tokio::try_join!(infra.list(namespace, ""), infra.list(namespace, ""))?;
                leftovers.volume_users = Some(Users { vms, instances });
            }
        }
    }
}

async fn of_driver<K: Kind>(scope: &Scope<'_>, extent: &Extent<'_>) -> Result<Vec<K>> {
    let (infra, namespace) = (
        scope.services()?.client(),
        extent.infra_namespace.unwrap_or_default(),
    );
    infra
        .list_if_served(namespace, &volumes::selector(scope.object(), extent.cluster)?)
        .await
}

/// The Go provider looks for no extra resources of a managed cluster, so a platform's role need not allow that.
fn if_permitted<T>(object: &KubevirtCluster, listed: Result<Vec<T>>) -> Result<Vec<T>> {
    match listed {
        Err(error) if error.is_forbidden() && is_managed(object) => Ok(Vec::new()),
        listed => listed,
    }
}

pub async fn has_extra_deployment(client: &Client, cluster: &Key) -> Result<bool> {
    match client
        .list::<Deployment>(&cluster.namespace, &extra_labels(&cluster.name))
        .await
    {
        Err(error) if error.is_forbidden() => {
            client.warn_of_missing(
                "list deployments.apps",
                "the CCM of a managed cluster is not deleted with it",
            );
            Ok(false)
        }
        listed => Ok(!listed?.is_empty()),
    }
}

fn extra_labels(cluster: &str) -> String {
    selector([
        (label::CLUSTER_NAME, Some(cluster)),
        (label::TEMPLATE_KIND, Some("extra-resource")),
    ])
}

async fn deployments(scope: &Scope<'_>, cluster: &str) -> Result<Vec<Deployment>> {
    let client = scope.context.client;
    let namespace = scope.object().ns();
    let start = || Cache::namespaced(client, Some(namespace), Watch::labelled(extra_labels(cluster)));
    // Before the list, or one that went in between would wake nobody.
    scope
        .state
        .extra_deployments
        .get_or_start(scope.pass, Key::new(namespace, cluster), start)
        .subscribe(scope.pass);
    client.list(namespace, &extra_labels(cluster)).await
}

async fn extra_resources(scope: &Scope<'_>, cluster: &str) -> Result<Vec<ExtraResource>> {
    async fn living<K: Kind>(
        client: &Client,
        cluster: &Key,
        wrap: fn(K) -> ExtraResource,
    ) -> Result<Vec<ExtraResource>> {
        let listed = client
            .list_if_served::<K>(&cluster.namespace, &extra_labels(&cluster.name))
            .await?;
        Ok(listed
            .into_iter()
            .filter(|object| !object.is_deleting())
            .map(wrap)
            .collect())
    }
    let client = scope.context.client;
    let cluster = Key::new(scope.object().ns(), cluster);
    let mut all = living(client, &cluster, ExtraResource::RoleBinding).await?;
    all.extend(living(client, &cluster, ExtraResource::Role).await?);
    all.extend(living(client, &cluster, ExtraResource::ServiceAccount).await?);
    all.extend(living(client, &cluster, ExtraResource::ConfigMap).await?);
    match living(client, &cluster, ExtraResource::ResourceSet).await {
        Err(error) if error.is_forbidden() => client.warn_of_missing(
            "list clusterresourcesets.addons.cluster.x-k8s.io",
            "a cluster's ClusterResourceSets are not deleted with it",
        ),
        sets => all.extend(sets?),
    }
    Ok(all)
}

fn machines_of(scope: &Scope<'_>, cluster: &str) -> Vec<Arc<KubevirtMachine>> {
    scope
        .context
        .machines_of(scope.pass, &Key::new(scope.object().ns(), cluster))
}

/// `place` is the infra namespace and the cluster's name.
async fn list_mirrors(scope: &Scope<'_>, place: &Key) -> Result<Vec<Service>> {
    let services = scope.services()?;
    let labels = selector([
        (label::CLUSTER_NAME, Some(place.name.as_str())),
        (label::TENANT_SERVICE_NAME, None),
    ]);
    let mut mirrors = Vec::new();
    for mirror in services
        .client()
        .list::<Service>(&place.namespace, &labels)
        .await?
    {
        // One that is waited for is followed and then read again, or its end could wake nobody.
        if mirror.is_deleting() && mirrors::is_ours(&mirror, scope.object()) {
            let is_live = true;
            if services
                .read(scope.pass, &Key::of(&mirror), is_live)
                .await?
                .is_none()
            {
                continue;
            }
        }
        mirrors.push(mirror);
    }
    Ok(mirrors)
}

/// Asks the tenant, if its UID is not known yet or some mirror with the cluster's name is not known to be its own.
pub async fn tenant(scope: &Scope<'_>) -> Result<std::result::Result<Option<TenantFacts>, Blocked>> {
    let Scope {
        context, pass, seen, ..
    } = scope;
    // As it is since its status was written.
    let object = context.kubevirt_clusters.get(pass, &Key::of(scope.object()));
    let (Some(object), Some(cluster), Ok(infra)) = (object, &seen.cluster, &seen.infra) else {
        return Ok(Ok(None));
    };
    let known = mirrors::tenant_uids(&object);
    let mut unknown = scope
        .services()?
        .group(pass, &Key::new(&infra.placement.namespace, cluster.name()));
    unknown.retain(|mirror| !mirrors::is_ours(mirror, &object));
    if unknown.is_empty() && !(known.is_empty() && cluster.initialization().control_plane_initialized) {
        return Ok(Ok(None));
    }
    let tenant = match context.tenant(pass, cluster).await {
        Ok(tenant) => tenant,
        Err(blocked) => return Ok(Err(blocked)),
    };
    let client = &tenant.connection.client;
    let Some(uid) = client
        .cluster_uid_or_warn("the tenant's mirrors are not deleted with it")
        .await?
    else {
        return Ok(Ok(None));
    };
    let mut has_our_node = false;
    let mut unstamped = Vec::new();
    if known.first() == Some(&uid.as_str()) {
        unstamped = services_of(client, unknown).await?;
    } else if !known.is_empty() {
        let has_node =
            |machine: &Arc<KubevirtMachine>| node_of(pass, &tenant.nodes, machine.name()).is_some();
        has_our_node = machines_of(scope, cluster.name()).iter().any(has_node);
    }
    Ok(Ok(Some(TenantFacts {
        object,
        uid,
        has_our_node,
        unstamped,
    })))
}

async fn services_of(tenant: &Client, mirrors: Vec<Arc<Service>>) -> Result<Vec<(Arc<Service>, Service)>> {
    let mut found = Vec::new();
    for mirror in mirrors {
        if let Some(key) = mirrors::service_of_unstamped(&mirror)
            && let Some(service) = tenant.get(&key).await?
        {
            found.push((mirror, service));
        }
    }
    Ok(found)
}
