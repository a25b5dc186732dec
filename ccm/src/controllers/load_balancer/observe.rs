//! Gathers the facts about one tenant Service. It changes no object.

use std::sync::Arc;
use std::time::Instant;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::{Meta, keep_labels};
use capkv_api::names::label;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::{Key, Result, selector};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::{Endpoints, Service};

use super::backends::routing::{self, Pods};
use super::backends::{sharing, slices};
use super::decide::Facts;
use super::lifecycle::wants_mirror;
use super::limits::Usage;
use super::mirror;
use super::policy::Routing;
use super::state::State;
use crate::flags::DEFAULT_CLUSTER_NAME;

/// Enough for about 100,000 endpoints.
const TENANT_SLICES_BUDGET: usize = 32 * 1024 * 1024;

/// `None` if a live read shows that the Service has gone.
pub async fn observe(state: &State<'_>, pass: &Pass, service: Arc<Service>) -> Result<Option<Facts>> {
    let policy = &state.policy;
    let key = Key::of(service.as_ref());
    let [for_new, other] = policy
        .names(&service)
        .map(|name| Key::new(state.context.namespace, &name));
    let is_live = false;
    let (mirror, mirror_key) = match state.mirrors.read(pass, &other, is_live).await? {
        Some(mirror) => (Some(mirror), other),
        None => (state.mirrors.read(pass, &for_new, is_live).await?, for_new),
    };
    let is_growing = wants_mirror(&service, policy)
        && Usage::growth(&service, mirror.as_deref(), policy) != Usage::default();
    let mut facts = Facts {
        used: if is_growing {
            state.used()
        } else {
            Usage::default()
        },
        last_patch: state
            .last_patches
            .lock()
            .get(&key)
            .map(|(digest, time)| (digest.clone(), time.elapsed())),
        mirror_name: mirror_key.name.clone(),
        started: state.started,
        service,
        mirror,
        ..Facts::default()
    };
    if facts.stage(policy).needs_live_facts() {
        // Asked first, so that whatever lands until then is found by the reads below.
        facts.is_creation_pending = state
            .pending_creates
            .delays_deletion(pass, facts.service.as_ref());
        let (service, mirror) = tokio::try_join!(
            state.live_service(pass, &key),
            state.mirrors.get_live(pass, &mirror_key)
        )?;
        let Some(service) = service.filter(|live| live.metadata.uid == facts.service.metadata.uid) else {
            return Ok(None);
        };
        facts.service = service;
        facts.mirror = mirror;
    }
    if let Some(mirror) = &facts.mirror {
        facts.is_misnamed = is_misnamed(state, mirror).await?;
    }
    let Some(mirror) = facts.stage(policy).served_mirror() else {
        return Ok(Some(facts));
    };
    let wants_selector = wants_selector(state, pass, mirror);
    let routing = observe_routing(state, pass, &facts.service, mirror, wants_selector).await?;
    let touch_in = routing.as_ref().and_then(|routing| {
        state
            .slice_deletions
            .lock()
            .entry(key)
            .or_default()
            .note(&routing.slices, Instant::now())
    });
    let warnings = state
        .warnings
        .as_ref()
        .map(|events| events.group(pass, &Key::new("", mirror.unique_id())));
    Ok(Some(Facts {
        wants_selector,
        touch_in,
        routing,
        infra_warnings: warnings.unwrap_or_default(),
        ..facts
    }))
}

/// Whether a CCM of this tenant made it with no `--cluster-name`. Its name derives from our Service's UID, but a
/// restored copy of a tenant has its original's UIDs, so any other cluster's name is believed.
async fn is_misnamed(state: &State<'_>, mirror: &Service) -> Result<bool> {
    let policy = &state.policy;
    let Some(other) = mirror
        .label(label::CLUSTER_NAME)
        .filter(|name| *name == DEFAULT_CLUSTER_NAME && !policy.owns(mirror) && policy.could_own(mirror))
    else {
        return Ok(false);
    };
    let labels = selector([(label::CLUSTER_NAME, Some(other))]);
    Ok(state
        .context
        .infra
        .list::<VirtualMachineInstance>(mirror.ns(), &labels)
        .await?
        .is_empty())
}

fn wants_selector(state: &State<'_>, pass: &Pass, mirror: &Service) -> bool {
    match state.policy.routing {
        Routing::Selector => true,
        Routing::ThirdParty => false,
        Routing::OurSlices if mirror::has_selector(mirror) && !state.may_drop_selectors => true,
        Routing::OurSlices => sharing::needs_selector(mirror, &state.policy.config.load_balancer, || {
            state.mirrors.all(pass)
        }),
    }
}

async fn observe_routing(
    state: &State<'_>,
    pass: &Pass,
    service: &Service,
    mirror: &Service,
    wants_selector: bool,
) -> Result<Option<routing::Facts>> {
    let Some(slices) = &state.slices else {
        return Ok(None);
    };
    let mut facts = routing::Facts {
        may_drop_selectors: state.may_drop_selectors,
        ..routing::Facts::default()
    };
    if !wants_selector {
        if mirror::has_selector(mirror) && mirror.label(label::SKIP_MIRROR).is_some() {
            let endpoints = state.context.infra.get::<Endpoints>(&Key::of(mirror)).await?;
            facts.has_mirrored_endpoints =
                endpoints.is_some_and(|endpoints| endpoints.label(label::SKIP_MIRROR).is_none());
        }
        facts.pods = find_pods(state, pass, service);
        facts.candidates = state.candidates.get(pass);
        facts.remote_vms = state.remote_vms.get(pass);
    }
    facts.slices = slices.group(pass, &Key::of(mirror));
    Ok(Some(facts))
}

fn find_pods(state: &State<'_>, pass: &Pass, service: &Service) -> Pods {
    if !mirror::is_local(service) {
        return Pods::Anywhere;
    }
    let cache = state.tenant_slices.get_or_start(pass, (), || {
        let budget = state.context.cache_budget.or(Some(TENANT_SLICES_BUDGET));
        let watch = Watch::all()
            .trim(keep_placement)
            .group_by(slices::by_service)
            .within_budget(budget);
        Cache::namespaced(state.context.tenant, None, watch)
    });
    // As with a selector. The watch has warned of the missing right.
    if cache.is_polled(pass) {
        return Pods::Anywhere;
    }
    if cache.health(pass) != Health::Synced {
        return Pods::Unseen;
    }
    if let Err(excess) = cache.require_whole(pass) {
        return Pods::TooMany(excess);
    }
    let slices = cache.group(pass, &Key::of(service));
    // Something else than Pods answers for a Service with neither a selector nor a slice, as for a Gateway.
    if slices.is_empty() && !mirror::has_selector(service) {
        Pods::Anywhere
    } else {
        Pods::Listed(slices)
    }
}

/// Of a tenant's slices, only where its Pods run matters.
fn keep_placement(slice: &mut EndpointSlice) {
    keep_labels(slice, &[label::SLICE_SERVICE]);
    slice.ports = None;
    slice.metadata.annotations = None;
    slice.metadata.generation = None;
    slice.metadata.owner_references = None;
    slice.endpoints.iter_mut().for_each(Endpoint::keep_placement);
}
