//! The mirrors that a cluster's CCM leaves when the cluster is deleted.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_dns_label, label};
use capkv_runtime::cache::Cache;
use capkv_runtime::client::{Client, Key, Result};
use capkv_runtime::pass::Pass;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde_json::json;

use crate::context::Context;
use crate::verdict::Verdict;

/// The Go CCM's mirrors give only a cluster's name. While the tenant can still be asked, this stamps one
/// with the tenant's UID if it is named after a Service there.
pub async fn stamp(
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

/// Deletes the mirrors stamped with this cluster's tenant UID. Cluster names repeat, so a mirror with
/// the name alone is left, with a warning. Returns what is being waited for, if anything;
/// its end wakes the pass.
pub async fn delete(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    services: &Cache<Service>,
    cluster: &Key,
) -> Result<Option<Verdict>> {
    let tenant = object.annotation(annotation::TENANT_UID);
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
        match (mirror.label(label::TENANT_UID), tenant) {
            (Some(stamp), Some(tenant)) if stamp == tenant => {
                services.read(pass, &key, false).await?;
                if !mirror.is_deleting() {
                    services.client().delete(&mirror, DeleteParams::background()).await?;
                }
                if services.get_live(pass, &key).await?.is_none() {
                    continue;
                }
                waiting = Some(Verdict::waiting("Deleting", format!("Waiting for the mirror {key} to go")));
            }
            (Some(_), Some(_)) => {}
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
