//! Writes a mirror's EndpointSlices, and changes over from or to a selector with no gap in its backends.

use std::sync::Arc;

use capkv_api::meta::{Meta, keep_labels};
use capkv_api::names::label;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::{Endpoints, Service};
use kube::api::DeleteParams;
use serde_json::json;

use super::backends::candidates;
use super::backends::slices::{self, Write};
use super::policy::Routing;
use super::{LoadBalancers, mirror};

/// Enough for about 100,000 endpoints.
const PLACEMENTS_BUDGET: usize = 32 * 1024 * 1024;

impl LoadBalancers<'_> {
    pub(super) async fn route(&self, pass: &Pass, service: &Service, mirror: &Service) -> Result<()> {
        if self.policy.spans_clusters && self.policy.routing == Routing::Selector {
            let message = "The CCM gives mirrors a selector, which reaches no VM in another infra cluster";
            self.tell_once(service, "DomainsNotServed", message);
        }
        let Some(cache) = &self.slices else { return Ok(()) };
        let (ours, from_selector): (Vec<_>, Vec<_>) =
            cache.group(pass, &Key::of(mirror)).into_iter().partition(|it| slices::is_ours(it));
        let has_selector = mirror::has_selector(mirror);
        if self.policy.routing == Routing::Selector || (has_selector && !self.may_drop_selectors) {
            let is_served = from_selector.iter().any(|slice| !slice.endpoints.is_empty());
            return if is_served { delete_all(cache, &ours).await } else { Ok(()) };
        }
        if !self.write_slices(pass, cache, service, mirror, &ours).await? {
            return Ok(());
        }

        // kube-proxy counts an endpoint once, however many slices list it. So ours go in first, then the
        // selector goes, and last what Kubernetes made from it, which it would leave there for ever.
        if has_selector {
            self.mirrors.patch(pass, mirror, json!({ "spec": { "selector": null } })).await?;
            tracing::info!("the mirror now has our EndpointSlices in place of its selector");
        }
        if self.may_drop_selectors && (has_selector || !from_selector.is_empty()) {
            if let Some(endpoints) = self.context.infra.get::<Endpoints>(&Key::of(mirror)).await? {
                self.context.infra.delete(&endpoints, DeleteParams::default()).await?;
            }
            delete_all(cache, &from_selector).await?;
        }
        Ok(())
    }

    /// Returns whether the mirror now has backends of ours.
    async fn write_slices(
        &self,
        pass: &Pass,
        cache: &Cache<EndpointSlice>,
        service: &Service,
        mirror: &Service,
        existing: &[Arc<EndpointSlice>],
    ) -> Result<bool> {
        let mut pods = None;
        if service.spec.as_ref().and_then(|spec| spec.external_traffic_policy.as_deref()) == Some("Local") {
            let placements = self.placements.get_or_start(pass, (), || {
                let watch = Watch::all()
                    .trim(keep_placement)
                    .group_by(by_service)
                    .within_budget(self.context.cache_budget.or(Some(PLACEMENTS_BUDGET)));
                Cache::namespaced(self.context.tenant, None, watch)
            });
            // What cannot be seen has not gone.
            if placements.health(pass) != Health::Synced {
                return Ok(false);
            }
            placements.require_whole(pass).map_err(|excess| {
                Error::other(format!("{excess}, so backends under the Local policy stay as they are"))
            })?;
            let slices = placements.group(pass, &Key::of(service));
            // Something else than Pods answers for a Service with neither a selector nor a slice, as for a Gateway.
            pods = (!slices.is_empty() || mirror::has_selector(service)).then_some(slices);
        }
        let roster = self.roster.get(pass);
        let backends = roster.select(pods.as_deref().and_then(candidates::hosting_nodes).as_ref());
        let remote = self.remote.get(pass);
        let writes = slices::plan(mirror, existing, &backends, &remote, &self.context.config.load_balancer);
        for write in &writes {
            match write {
                Write::Create(slice) => {
                    cache.require_whole(pass).map_err(|excess| {
                        Error::other(format!("{excess} in the infra cluster, so no more are made"))
                    })?;
                    cache.create(pass, mirror.ns(), slice).await?;
                }
                Write::Update(old, new) => _ = cache.patch(pass, old, json!(new)).await?,
                Write::Delete(old) => cache.client().delete(*old, DeleteParams::background()).await?,
            }
        }
        if !writes.is_empty() {
            tracing::info!(backends = backends.len(), "updated the mirror's EndpointSlices");
        }
        let count = |wanted: fn(&Write) -> bool| writes.iter().filter(|write| wanted(write)).count();
        let has_backends = existing.len() + count(|it| matches!(it, Write::Create(_)))
            > count(|it| matches!(it, Write::Delete(_)));
        if !has_backends && !backends.is_empty() {
            let message = "No VM has an address that may take this Service's traffic. The operator should check its \
                           IP family, and the CCM's loadBalancer.network and backendCIDRs";
            self.tell_once(service, "UnAvailableLoadBalancer", message);
        } else if !has_backends {
            let message =
                "No Node is ready, eligible and, under the Local policy, running a ready Pod of this Service";
            self.tell_once(service, "UnAvailableLoadBalancer", message);
        } else if let Some(told) = self.told.lock().get_mut(&Key::of(service)) {
            told.remove("UnAvailableLoadBalancer");
        }
        Ok(has_backends)
    }
}

async fn delete_all(cache: &Cache<EndpointSlice>, slices: &[Arc<EndpointSlice>]) -> Result<()> {
    for slice in slices {
        cache.client().delete(slice.as_ref(), DeleteParams::background()).await?;
    }
    Ok(())
}

pub fn by_service(slice: &EndpointSlice) -> Option<Key> {
    Some(Key::new(slice.ns(), slice.label(label::SLICE_SERVICE)?))
}

/// Of a tenant's slices, only where its Pods run matters.
fn keep_placement(slice: &mut EndpointSlice) {
    keep_labels(slice, &[label::SLICE_SERVICE]);
    let metadata = &mut slice.metadata;
    (slice.ports, metadata.annotations, metadata.generation, metadata.owner_references) = Default::default();
    slice.endpoints.iter_mut().for_each(Endpoint::keep_placement);
}
