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
use super::policy::{Policy, Routing};
use super::state::{MIRRORS, State};
use crate::context::Context;

const RETRY_DELAY: Duration = Duration::from_secs(2);

pub struct Queues {
    pub services: Queue,
    pub mirrors: Queue,
}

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
    let (tenant_uid, rights) = loop {
        match tokio::try_join!(context.tenant.cluster_uid(), rights(context)) {
            Ok(answers) => break answers,
            Err(error) => tracing::warn!(error = error.to_string(), "cannot start mirroring yet"),
        }
        tokio::time::sleep(RETRY_DELAY).await;
    };
    MIRRORS.declare(&[("state", "pending")]);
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
    .within_budget(context.cache_budget.map(|bytes| 2 * bytes))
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
        may_drop_selectors: rights.endpoints,
        tenant_slices: Default::default(),
        candidates: Default::default(),
        remote_vms: Default::default(),
        proven_domains: Default::default(),
        creations: Default::default(),
        pending_creates: Default::default(),
        started: Timestamp::now(),
        gauges: Default::default(),
        last_patches: Default::default(),
        orphan_check: queues.mirrors.trigger(),
    };
    state.services.synced().await;
    // A former leader may have been in the middle of making a mirror.
    for service in state.services.all(&Pass::unwatched()) {
        if service.has_finalizer(finalizer_for(&service)) && ingress(&service).is_empty() {
            state.pending_creates.assume_pending(service.as_ref());
        }
    }
    state.mirrors.synced().await;
    if let Some(slices) = &state.slices {
        slices.synced().await;
    }
    (state, queues)
}

async fn rights(Context { infra, namespace, .. }: &Context<'_>) -> Result<Rights> {
    let (slices, endpoints, events) = tokio::try_join!(
        infra.may(
            &["list", "watch", "create", "patch", "delete"],
            "endpointslices.discovery.k8s.io",
            namespace
        ),
        infra.may(&["get", "delete"], "endpoints", namespace),
        infra.may(&["list", "watch"], "events", namespace),
    )?;
    Ok(Rights {
        slices,
        endpoints,
        events,
    })
}

fn choose_routing(context: &Context<'_>, rights: &Rights) -> Routing {
    let config = &context.config.load_balancer;
    if config.selectorless && !(config.enable_eps_controller && rights.slices) {
        Routing::ThirdParty
    } else if config.use_selector {
        Routing::Selector
    } else if rights.slices {
        Routing::OurSlices
    } else {
        tracing::warn!(
            "the infra role lacks rights on EndpointSlices, so mirrors select every worker VM, ready or not"
        );
        Routing::Selector
    }
}
