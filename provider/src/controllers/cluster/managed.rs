//! A KubevirtCluster that something else manages, as every hosted control plane's is. Its spec and status are
//! not ours. It gets a finalizer once its tenant has a mirror, since nothing else would delete that.

use capkv_api::capi::{self, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, is_label_value, label};
use capkv_runtime::client::{Key, Result, finalizers};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use capkv_runtime::infra;
use serde_json::json;

use super::mirrors;
use crate::connections::placement::{is_abandoned, stale_owner, with_way_out};
use crate::context::{Context, require_synced};
use crate::status::verdict::Halt;

pub async fn reconcile(context: &Context<'_>, pass: &Pass, object: &KubevirtCluster) -> Result<Next> {
    let is_held = object.has_finalizer(finalizer::MIRRORS);
    let name =
        capi::owner(object, "Cluster").or(object.label(label::CLUSTER_NAME)).filter(|it| is_label_value(it));
    let Some(name) = name.filter(|_| is_held || !object.is_deleting()) else {
        return if is_held && object.is_deleting() {
            release(context, pass, object).await
        } else {
            Ok(Next::OnChange)
        };
    };
    let cluster = context.clusters.read(pass, &Key::new(object.ns(), name), object.is_deleting()).await?;
    if is_paused(object, cluster.as_deref()) {
        return Ok(Next::OnChange);
    }
    let found = async {
        if let Some(verdict) = stale_owner(object, "Cluster", cluster.as_deref()) {
            return Err(Halt::Watched(verdict));
        }
        let secret = infra::secret(object, [object.spec.infra_cluster_secret_ref.as_ref(), None]);
        let stated = object.spec.service_metadata().and_then(|metadata| metadata.namespace.as_deref());
        let site = context.site(pass, object, secret, stated).await?;
        let services = site.connection.services(pass, site.scope());
        require_synced(&services, pass)?;
        let placement = site.placement().await?;
        match placement.refusal.clone().or_else(|| placement.elsewhere(object)) {
            Some(obstacle) => Err(Halt::Watched(obstacle)),
            None => Ok((placement, services)),
        }
    };
    let (placement, services) = match found.await {
        Ok(found) => found,
        Err(Halt::Loading) => return Ok(Next::OnChange),
        Err(_) if object.is_deleting() && is_abandoned(object) => {
            return release(context, pass, object).await;
        }
        Err(halt) => {
            let next = if matches!(halt, Halt::Unwatched(_)) { Next::Retry } else { Next::OnChange };
            if let Some(verdict) = with_way_out(halt).verdict().filter(|_| object.is_deleting()) {
                context.events.warning(object, verdict.reason, &verdict.message);
            }
            return Ok(next);
        }
    };

    let place = Key::new(&placement.namespace, name);
    if object.is_deleting() {
        return match mirrors::delete(context, pass, object, &services, &place).await? {
            Some(_) => Ok(Next::OnChange),
            None => release(context, pass, object).await,
        };
    }
    let Some(cluster) = cluster.filter(|_| is_held || !services.group(pass, &place).is_empty()) else {
        return Ok(Next::OnChange);
    };
    if !placement.is_claimed_by(object, finalizer::MIRRORS)
        || object.annotation(annotation::CLAIMED_BY) != Some(object.unique_id())
    {
        context.kubevirt_clusters.patch(pass, object, placement.claim(object, finalizer::MIRRORS)).await?;
        return Ok(Next::Now);
    }
    mirrors::recognise(context, pass, &Key::of(object), &cluster, &services, &place).await
}

async fn release(context: &Context<'_>, pass: &Pass, object: &KubevirtCluster) -> Result<Next> {
    let patch = json!({ "metadata": { "finalizers": finalizers(object, finalizer::MIRRORS, false) } });
    context.kubevirt_clusters.patch(pass, object, patch).await.map(|_| Next::OnChange)
}
