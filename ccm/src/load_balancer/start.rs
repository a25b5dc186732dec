//! Finds out who we are and what our role allows, and fills the caches that mirroring needs.

use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::{finalizer, label};
use capkv_runtime::cache::{Cache, Watch};
use capkv_runtime::client::{Key, Result};
use capkv_runtime::queue::Trigger;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use serde_json::json;

use super::mirror::{Policy, Routing};
use super::{LoadBalancers, SliceCaches, decide, slices};
use crate::context::Context;

const RETRY_DELAY: Duration = Duration::from_secs(2);

impl<'a> LoadBalancers<'a> {
    /// Returns once the caches are full.
    pub async fn start(context: &'a Context<'a>, service_trigger: Trigger, mirror_trigger: Trigger) -> Self {
        let (tenant_uid, routing) = loop {
            match tokio::try_join!(context.tenant.cluster_uid(), routing(context)) {
                Ok(answers) => break answers,
                Err(error) => tracing::warn!(error = error.to_string(), "cannot start mirroring yet"),
            }
            tokio::time::sleep(RETRY_DELAY).await;
        };
        let policy = Policy {
            cluster: context.cluster,
            tenant_uid,
            infra_labels: &context.config.infra_labels,
            routing,
        };

        let services = Watch::<Service>::all().keep(|service| {
            decide::is_load_balancer(service) || service.has_finalizer(finalizer::LOAD_BALANCER)
        });
        let services = Cache::namespaced(context.tenant, None, services.trigger(service_trigger));
        let mirrors = Watch::labelled(format!(
            "{}={},{}",
            label::CLUSTER_NAME,
            context.cluster,
            label::TENANT_SERVICE_NAME
        ));
        let mirrors =
            Cache::namespaced(context.infra, Some(context.namespace), mirrors.trigger(mirror_trigger));
        let slices = (routing == Routing::OurSlices).then(|| {
            let by_service =
                |slice: &EndpointSlice| Some(Key::new(slice.ns(), slice.label(slices::SERVICE_LABEL)?));
            let ours = Watch::labelled(slices::selector(context.cluster)).group_by(by_service);
            SliceCaches {
                tenant: Cache::namespaced(
                    context.tenant,
                    None,
                    Watch::all().trim(keep_placement).group_by(by_service),
                ),
                infra: Cache::namespaced(context.infra, Some(context.namespace), ours),
            }
        });
        services.synced().await;
        mirrors.synced().await;
        if let Some(slices) = &slices {
            slices.tenant.synced().await;
            slices.infra.synced().await;
        }
        Self { context, policy, services, mirrors, slices }
    }
}

async fn routing(context: &Context<'_>) -> Result<Routing> {
    let config = &context.config.load_balancer;
    if config.selectorless {
        return Ok(Routing::ThirdParty);
    }
    if config.use_selector {
        return Ok(Routing::Selector);
    }
    for verb in ["list", "watch", "create", "patch", "delete"] {
        let attributes = json!({ "namespace": context.namespace, "group": "discovery.k8s.io", "resource": "endpointslices", "verb": verb });
        let question = json!({ "spec": { "resourceAttributes": attributes } });
        let review: SelfSubjectAccessReview = context.infra.create("", &question).await?;
        if !review.status.is_some_and(|status| status.allowed) {
            tracing::warn!(
                verb,
                "the infra role lacks this right on EndpointSlices, so mirrors select every worker VM, ready or not"
            );
            return Ok(Routing::Selector);
        }
    }
    Ok(Routing::OurSlices)
}

/// Of a tenant's slices, only where its Pods run matters.
fn keep_placement(slice: &mut EndpointSlice) {
    (slice.ports, slice.metadata.annotations, slice.metadata.generation) = (None, None, None);
    for endpoint in &mut slice.endpoints {
        *endpoint = Endpoint {
            node_name: endpoint.node_name.take(),
            conditions: endpoint.conditions.take(),
            ..Endpoint::default()
        };
    }
}
