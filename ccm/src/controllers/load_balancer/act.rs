//! Performs one action for a tenant Service.

use std::time::Instant;

use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::slice::EndpointSlice;
use capkv_runtime::client::{Error, Key, Patch, Result, selector};
use capkv_runtime::controller::actions::Outcome;
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::api::core::v1::{Endpoints, Service, ServiceStatus};
use k8s_openapi::jiff::Timestamp;
use kube::api::DeleteParams;
use serde::Serialize;
use serde_json::Value;

use super::action::Action;
use super::backends::slices;
use super::lifecycle::{finalizer_for, ingress};
use super::limits::{self, Usage};
use super::mirror::{self, Update};
use super::state::State;
use crate::reason::Reason;

#[derive(Serialize)]
struct NoSelector {
    /// A null, which removes it.
    selector: (),
}

pub async fn act(state: &State<'_>, pass: &Pass, service: &Service, action: &Action<'_>) -> Result<Outcome> {
    let context = state.context;
    let slices = || {
        state
            .slices
            .as_ref()
            .ok_or_else(|| Error::other("EndpointSlices are not ours to write"))
    };
    match action {
        Action::AddFinalizer => {
            let finalizer = finalizer_for(service);
            let patch = Patch::new().add_finalizer(service, finalizer);
            if !set_finalizers(state, pass, service, &patch)
                .await?
                .has_finalizer(finalizer)
            {
                return Err(Error::other(format!(
                    "the tenant's API server dropped the finalizer {finalizer}"
                )));
            }
            return Ok(Outcome::Changed);
        }
        Action::CreateMirror(mirror) => return create_mirror(state, pass, service, mirror).await,
        Action::UpdateMirror(mirror, update) => {
            return update_mirror(state, pass, service, mirror, update).await;
        }
        Action::TouchMirror(mirror) => {
            let patch =
                Patch::new().annotation(annotation::SLICE_DELETED, Timestamp::now().to_string().as_str());
            state.mirrors.merge(pass, mirror, &patch).await?;
            state
                .slice_deletions
                .lock()
                .entry(Key::of(service))
                .or_default()
                .touched();
            return Ok(Outcome::Changed);
        }
        Action::PublishAddress(status) => set_status(state, pass, service, status).await?,
        Action::CreateSlice(slice) => {
            let too_many =
                |excess| Error::other(format!("{excess} in the infra cluster, so no more are made"));
            slices()?.require_whole(pass).map_err(too_many)?;
            slices()?.create(pass, context.namespace, slice).await?;
            tracing::info!(
                slice = slice.name(),
                backends = slice.endpoints.len(),
                "created an EndpointSlice"
            );
        }
        Action::UpdateSlice(old, new) => {
            slices()?.merge(pass, old, new).await?;
            tracing::info!(
                slice = new.name(),
                backends = new.endpoints.len(),
                "updated an EndpointSlice"
            );
        }
        Action::DeleteSlice(slice) => {
            context.infra.delete(*slice, DeleteParams::background()).await?;
            tracing::info!(slice = slice.name(), "deleted an EndpointSlice");
        }
        Action::HandOverSlice(slice) => {
            slices()?
                .merge(
                    pass,
                    slice,
                    &Patch::new().label(label::SLICE_MANAGER, slices::SELECTOR_MANAGER),
                )
                .await?;
            tracing::info!(slice = slice.name(), "handed an EndpointSlice over to Kubernetes");
        }
        Action::StopMirroringEndpoints(mirror) => {
            state
                .mirrors
                .merge(pass, mirror, &Patch::new().label(label::SKIP_MIRROR, "true"))
                .await?;
            return Ok(Outcome::Changed);
        }
        Action::DropSelector(mirror) => {
            state
                .mirrors
                .merge(pass, mirror, &Patch::new().spec(NoSelector { selector: () }))
                .await?;
            tracing::info!("the mirror now has our EndpointSlices in place of its selector");
        }
        Action::DeleteEndpoints(mirror) => {
            if let Some(endpoints) = context.infra.get::<Endpoints>(&Key::of(*mirror)).await? {
                context.infra.delete(&endpoints, DeleteParams::default()).await?;
            }
        }
        Action::DeleteMirror(mirror) => {
            context.infra.delete(*mirror, DeleteParams::background()).await?;
            context.tell(
                service,
                Reason::DeletingLoadBalancer,
                &format!("Deleting infra Service {}", mirror.name()),
            );
        }
        Action::ClearAddress(status) => {
            set_status(state, pass, service, status).await?;
            return Ok(Outcome::Changed);
        }
        Action::RemoveFinalizer => {
            let patch = Patch::new().remove_finalizer(service, finalizer_for(service));
            set_finalizers(state, pass, service, &patch).await?;
            context.tell(service, Reason::DeletedLoadBalancer, "The load balancer is gone");
        }
    }
    Ok(Outcome::Settled)
}

async fn create_mirror(state: &State<'_>, pass: &Pass, service: &Service, mirror: &Value) -> Result<Outcome> {
    let _reserved = state.reserve(pass, Usage::growth(service, None, &state.policy))?;
    let create = async |mirror: &Value| state.mirrors.create(pass, state.context.namespace, mirror).await;
    let creation = async {
        match (create(mirror).await, mirror::in_any_family(mirror)) {
            (Err(error), Some(other)) if error.is_invalid() => create(&other).await,
            (created, _) => created,
        }
    };
    let created = state.pending_creates.track(service, creation).await?;
    state.orphan_check.add(Key::of(&created));
    let message = format!(
        "Created infra Service {}; waiting for its address",
        created.name()
    );
    state
        .context
        .tell(service, Reason::EnsuringLoadBalancer, &message);
    Ok(Outcome::Changed)
}

async fn update_mirror(
    state: &State<'_>,
    pass: &Pass,
    service: &Service,
    mirror: &Service,
    update: &Update,
) -> Result<Outcome> {
    let _reserved = state.reserve(pass, limits::growth_by(&update.patch, mirror, &state.policy))?;
    if mirror.label(label::CLUSTER_NAME) != Some(state.policy.cluster) {
        rename_slices(state, pass, mirror).await?;
    }
    // A patch that seems to fail may have been applied, and then the last one is no longer the last.
    state.last_patches.lock().remove(&Key::of(service));
    state.mirrors.merge(pass, mirror, &update.patch).await?;
    state
        .last_patches
        .lock()
        .insert(Key::of(service), (update.digest(), Instant::now()));
    state.context.tell(
        service,
        Reason::UpdatedLoadBalancer,
        &format!("Updated infra Service {}", mirror.name()),
    );
    if !update.held_back.is_empty() {
        let message = format!(
            "The load balancer was taken over as it is. These differ from it, and apply once they are next edited: {}",
            update.held_back.join(", ")
        );
        state
            .context
            .warn(pass, service, Reason::SettingsHeldBack, &message);
    }
    Ok(Outcome::Changed)
}

/// Our slices are watched by the cluster's name, so those of a misnamed mirror would not be found.
async fn rename_slices(state: &State<'_>, pass: &Pass, mirror: &Service) -> Result<()> {
    let Some(cache) = &state.slices else {
        return Ok(());
    };
    let labels = selector([(label::SLICE_SERVICE, Some(mirror.name()))]);
    for slice in cache.client().list::<EndpointSlice>(mirror.ns(), &labels).await? {
        if slices::is_ours(&slice) {
            cache
                .merge(
                    pass,
                    &slice,
                    &Patch::new().label(label::CLUSTER_NAME, state.policy.cluster),
                )
                .await?;
        }
    }
    Ok(())
}

async fn set_finalizers(state: &State<'_>, pass: &Pass, service: &Service, patch: &Patch) -> Result<Service> {
    match state.services.merge(pass, service, patch).await {
        Err(refusal) if refusal.is_forbidden() => {
            let patched = state.services.merge_through_status(pass, service, patch).await?;
            state
                .context
                .tenant
                .warn_of_missing("patch services", "finalizers are set through services/status");
            Ok(patched)
        }
        patched => patched,
    }
}

async fn set_status(state: &State<'_>, pass: &Pass, service: &Service, status: &ServiceStatus) -> Result<()> {
    let addresses = ingress(&state.services.merge_status(pass, service, status).await?);
    if let Some(address) = addresses
        .first()
        .and_then(|first| first.ip.as_ref().or(first.hostname.as_ref()))
        && addresses != ingress(service)
    {
        state.context.tell(
            service,
            Reason::EnsuredLoadBalancer,
            &format!("The address is {address}"),
        );
    }
    Ok(())
}
