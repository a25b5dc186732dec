//! The mirrors that a cluster's CCM leaves when the cluster is deleted.

use std::sync::Arc;

use capkv_api::capi::Cluster;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_dns_label, is_label_value, label};
use capkv_runtime::client::{Client, Key, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::json;

use super::machines_of;
use crate::context::Context;
use crate::status::verdict::{Halt, Verdict};

/// A tenant says what its UID is, and may keep changing it.
const MAX_FORMER_UIDS: usize = 32;

/// Every UID that the cluster's tenant has had, the latest first.
fn tenant_uids(object: &KubevirtCluster) -> Vec<&str> {
    let former = object.annotation(annotation::FORMER_TENANT_UIDS).unwrap_or_default().split(',');
    object
        .annotation(annotation::TENANT_UID)
        .into_iter()
        .chain(former)
        .filter(|uid| !uid.is_empty())
        .collect()
}

/// Finds out which mirrors are this cluster's while its tenant can still be asked, and notes that on the
/// KubevirtCluster `key`. `place` is the infra namespace and the cluster's name.
pub async fn recognise(
    context: &Context<'_>,
    pass: &Pass,
    key: &Key,
    cluster: &Cluster,
    services: &Cache<Service>,
    place: &Key,
) -> Result<Next> {
    let Some(object) = context.kubevirt_clusters.get(pass, key) else { return Ok(Next::OnChange) };
    let known = tenant_uids(&object);
    let mut unknown = services.group(pass, place);
    unknown.retain(|mirror| mirror.label(label::TENANT_UID).is_none_or(|stamp| !known.contains(&stamp)));
    let is_first_chance = known.is_empty() && cluster.initialization().control_plane_initialized;
    if unknown.is_empty() && !is_first_chance {
        return Ok(Next::OnChange);
    }
    let (tenant, nodes) = match context.tenant(pass, cluster).await {
        Ok(found) => found,
        Err(Halt::Unwatched(_)) => return Ok(Next::Retry),
        Err(Halt::Loading | Halt::Watched(_)) => return Ok(Next::OnChange),
    };
    let uid = match tenant.client.cluster_uid().await {
        Err(error) if error.is_forbidden() => return Ok(Next::OnChange),
        uid => uid?,
    };
    if known.first() != Some(&uid.as_str()) {
        // A kubeconfig that leads to another cluster must not make that one's mirrors ours.
        let has_node = |machine: &Arc<KubevirtMachine>| {
            !nodes.group(pass, &Key::new("", &names::provider_id(machine.name()))).is_empty()
        };
        let is_ours =
            known.is_empty() || machines_of(context, pass, &object, cluster.name()).iter().any(has_node);
        if !is_ours || !is_label_value(&uid) {
            return Ok(Next::OnChange);
        }
        let former: Vec<_> =
            known.into_iter().filter(|former| *former != uid).take(MAX_FORMER_UIDS).collect();
        let former = (!former.is_empty()).then(|| former.join(","));
        let annotations = json!({ annotation::TENANT_UID: uid, annotation::FORMER_TENANT_UIDS: former });
        let patch = json!({ "metadata": { "annotations": annotations } });
        return context.kubevirt_clusters.patch(pass, &object, patch).await.map(|_| Next::Now);
    }
    for mirror in unknown.iter().filter(|mirror| mirror.label(label::TENANT_UID).is_none()) {
        stamp(services, pass, mirror, &tenant.client, &uid).await?;
    }
    Ok(Next::OnChange)
}

/// The Go CCM's mirrors give only a cluster's name. While the tenant can still be asked, this stamps one
/// with the tenant's UID if it is named after a Service there.
async fn stamp(
    services: &Cache<Service>,
    pass: &Pass,
    mirror: &Service,
    tenant: &Client,
    uid: &str,
) -> Result<()> {
    let named = |key| mirror.label(key).filter(|name| is_dns_label(name));
    if let (Some(namespace), Some(name)) =
        (named(label::TENANT_SERVICE_NAMESPACE), named(label::TENANT_SERVICE_NAME))
        && let Some(service) = tenant.get::<Service>(&Key::new(namespace, name)).await?
        && names::mirror(service.unique_id()) == mirror.name()
    {
        services.patch(pass, mirror, json!({ "metadata": { "labels": { label::TENANT_UID: uid } } })).await?;
    }
    Ok(())
}

/// Deletes the mirrors stamped with a UID of this cluster's tenant. Cluster names repeat, so a mirror with
/// the name alone is left, with a warning. Returns what is being waited for, if anything;
/// its end wakes the pass.
pub async fn delete(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    services: &Cache<Service>,
    cluster: &Key,
) -> Result<Option<Verdict>> {
    let uids = tenant_uids(object);
    let selector = format!("{}={},{}", label::CLUSTER_NAME, cluster.name, label::TENANT_SERVICE_NAME);
    let (mut waiting, mut doubtful) = (None, Vec::new());
    let mirrors = match services.client().list::<Service>(&cluster.namespace, &selector).await {
        Err(error) if error.is_forbidden() => {
            context.events.warning(object, "MirrorsLeft", &format!("Cannot look for mirrors: {error}"));
            return Ok(None);
        }
        listed => listed?,
    };
    for mirror in mirrors {
        let key = Key::of(&mirror);
        match mirror.label(label::TENANT_UID) {
            Some(stamp) if uids.contains(&stamp) => {
                services.read(pass, &key, false).await?;
                if !mirror.is_deleting() {
                    services.client().delete(&mirror, DeleteParams::background()).await?;
                }
                if services.get_live(pass, &key).await?.is_none() {
                    continue;
                }
                waiting = Some(Verdict::waiting("Deleting", format!("Waiting for the mirror {key} to go")));
            }
            _ => doubtful.push(key.to_string()),
        }
    }
    if waiting.is_none() && !doubtful.is_empty() {
        let message =
            format!("These mirrors may be another cluster's, and are left: {}", doubtful.join(", "));
        context.events.warning(object, "MirrorsLeft", &message);
    }
    Ok(waiting)
}
