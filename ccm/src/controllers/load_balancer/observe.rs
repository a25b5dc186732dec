//! Gathers the facts about one tenant Service. It changes no object.

use std::sync::Arc;

use capkv_api::meta::{Meta, keep_labels};
use capkv_api::names::label;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::Service;

use super::backends::routing::{self, Pods};
use super::backends::slices;
use super::decide::Facts;
use super::lifecycle::wants_mirror;
use super::mirror;
use super::state::State;

/// Enough for about 100,000 endpoints.
const TENANT_SLICES_BUDGET: usize = 32 * 1024 * 1024;

/// `None` if a live read shows that the Service has gone.
pub async fn observe(state: &State<'_>, pass: &Pass, service: Arc<Service>) -> Result<Option<Facts>> {
    let policy = &state.policy;
    let key = Key::of(service.as_ref());
    let [for_new, other] = policy
        .names(&service)
        .map(|name| Key::new(state.context.namespace, &name));
    let mirror_key = if state.mirrors.get(pass, &other).is_some() {
        other
    } else {
        for_new
    };
    let mirror = state.mirrors.get(pass, &mirror_key);
    let mut facts = Facts {
        is_at_limit: mirror.is_none() && wants_mirror(&service, policy) && state.is_at_limit(),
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
            state.services.get_live(pass, &key),
            state.mirrors.get_live(pass, &mirror_key)
        )?;
        let Some(service) = service.filter(|live| live.metadata.uid == facts.service.metadata.uid) else {
            return Ok(None);
        };
        facts.service = service;
        facts.mirror = mirror;
    }
    let Some(mirror) = facts.stage(policy).served_mirror() else {
        return Ok(Some(facts));
    };
    let routing = observe_routing(state, pass, &facts.service, mirror);
    let warnings = state
        .warnings
        .as_ref()
        .map(|events| events.group(pass, &Key::new("", mirror.unique_id())));
    Ok(Some(Facts {
        routing,
        infra_warnings: warnings.unwrap_or_default(),
        ..facts
    }))
}

fn observe_routing(
    state: &State<'_>,
    pass: &Pass,
    service: &Service,
    mirror: &Service,
) -> Option<routing::Facts> {
    let mut facts = routing::Facts {
        slices: state.slices.as_ref()?.group(pass, &Key::of(mirror)),
        may_drop_selectors: state.may_drop_selectors,
        ..routing::Facts::default()
    };
    if !routing::keeps_selector(mirror, state.may_drop_selectors, &state.policy) {
        facts.pods = find_pods(state, pass, service);
        facts.candidates = state.candidates.get(pass);
        facts.remote_vms = state.remote_vms.get(pass);
    }
    Some(facts)
}

fn find_pods(state: &State<'_>, pass: &Pass, service: &Service) -> Pods {
    if service
        .spec
        .as_ref()
        .and_then(|spec| spec.external_traffic_policy.as_deref())
        != Some("Local")
    {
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
