//! Finds out who we are and what our role allows, and fills the caches that mirroring needs.

use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Queue;
use k8s_openapi::api::core::v1::{Event, Service};
use k8s_openapi::jiff::Timestamp;

use super::backends::slices;
use super::lifecycle::{finalizer_for, ingress, is_load_balancer};
use super::metrics::ServiceGauges;
use super::policy::{Policy, Routing};
use super::state::State;
use crate::context::Context;
use crate::infra::launcher::Launchers;

const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Queues {
    pub services: Queue,
    pub mirrors: Queue,
}

#[derive(Default)]
struct Rights {
    slices: bool,
    endpoints: bool,
    events: bool,
}

/// Returns once the caches are full.
pub async fn start<'a>(context: &'a Context<'a>) -> (State<'a>, Queues) {
    let Context {
        cluster,
        config,
        infra,
        namespace,
        ..
    } = *context;
    let (tenant_uid, (rights, launchers)) = loop {
        let fallback = "a mirror whose Service went without its finalizer is left";
        match tokio::try_join!(context.tenant.cluster_uid_or_warn(fallback), explore(context)) {
            Ok(answers) => break answers,
            Err(error) => tracing::warn!(error = error.to_string(), "cannot start mirroring yet"),
        }
        tokio::time::sleep(RETRY_DELAY).await;
    };
    let gauges = ServiceGauges::new(
        context
            .cluster_namespace
            .map(|namespace| Key::new(namespace, cluster)),
    );
    let routing = choose_routing(context, &rights);
    let queues = Queues {
        services: Queue::new("Service"),
        mirrors: Queue::new("mirror"),
    };
    let services = Watch::<Service>::all()
        .keep(|service| is_load_balancer(service) || service.has_finalizer(finalizer_for(service)))
        .within_budget(context.tenant_budget)
        .trigger(queues.services.trigger());
    let mirrors = Watch::labelled(selector([
        (label::CLUSTER_NAME, Some(cluster)),
        (label::TENANT_SERVICE_NAME, None),
    ]))
    .within_budget(context.tenant_budget.map(|bytes| 2 * bytes))
    .trigger(queues.mirrors.trigger());
    let slices = Watch::labelled(slices::selector(cluster))
        .group_by(slices::by_service)
        .within_budget(context.cache_budget.map(|bytes| 4 * bytes));
    let warnings = Watch::<Event>::all()
        .with_fields("type=Warning,involvedObject.kind=Service".into())
        .group_by(|event| Some(Key::new("", event.involved_object.uid.as_ref()?)))
        .within_budget(context.cache_budget);
    let state = State {
        context,
        policy: Policy {
            cluster,
            tenant_uid,
            config,
            routing,
            spans_clusters: context.spans_clusters,
        },
        services: Cache::namespaced(context.tenant, None, services),
        mirrors: Cache::namespaced(infra, Some(namespace), mirrors),
        slices: (rights.slices && routing != Routing::ThirdParty)
            .then(|| Cache::namespaced(infra, Some(namespace), slices)),
        warnings: rights
            .events
            .then(|| Cache::namespaced(infra, Some(namespace), warnings)),
        launchers,
        may_drop_selectors: rights.endpoints,
        tenant_slices: Default::default(),
        candidates: Default::default(),
        remote_vms: Default::default(),
        proven_domains: Default::default(),
        reservations: Default::default(),
        pending_creates: Default::default(),
        started: Timestamp::now(),
        gauges: gauges.into(),
        last_patches: Default::default(),
        slice_deletions: Default::default(),
        orphan_check: queues.mirrors.trigger(),
    };
    state.services.synced().await;
    // A former leader may have been in the middle of making a mirror.
    for service in state.services.all(&Pass::unwatched()) {
        if service.has_finalizer(finalizer_for(&service)) && ingress(&service).is_empty() {
            state.pending_creates.assume_pending(service.as_ref());
        }
    }
    state.mirrors.synced_or_polled().await;
    state.launchers.synced().await;
    if let Some(slices) = &state.slices {
        slices.synced().await;
    }
    (state, queues)
}

/// Asks only for the rights that this cloud-config has a use for.
async fn explore(context: &Context<'_>) -> Result<(Rights, Launchers)> {
    let Context { infra, namespace, .. } = *context;
    let config = &context.config.load_balancer;
    let mut rights = Rights::default();
    let mut launchers = Launchers::default();
    let fallback = "tenants do not hear their load balancers' warnings";
    rights.events = infra
        .may_or_warn(&["list", "watch"], "events", namespace, fallback)
        .await?;
    if config.leaves_slices_to_others() {
        return Ok((rights, launchers));
    }
    let (verbs, slices) = (
        ["list", "watch", "create", "patch", "delete"],
        "endpointslices.discovery.k8s.io",
    );
    if config.use_selector {
        rights.slices = infra.may(&verbs, slices, namespace).await?;
        return Ok((rights, launchers));
    }
    let fallback = "mirrors select every worker VM, whether or not its Node is ready";
    rights.slices = infra.may_or_warn(&verbs, slices, namespace, fallback).await?;
    if rights.slices {
        let fallback = "mirrors that have a selector keep it";
        rights.endpoints = infra
            .may_or_warn(&["get", "delete"], "endpoints", namespace, fallback)
            .await?;
        launchers = Launchers::watch(context.home().target, context.cluster, context.cache_budget).await?;
    }
    Ok((rights, launchers))
}

fn choose_routing(context: &Context<'_>, rights: &Rights) -> Routing {
    let config = &context.config.load_balancer;
    if config.selectorless && !(config.enable_eps_controller && rights.slices) {
        Routing::ThirdParty
    } else if rights.slices && !config.use_selector {
        Routing::OurSlices
    } else {
        Routing::Selector
    }
}
