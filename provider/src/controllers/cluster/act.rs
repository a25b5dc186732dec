//! Performs one action for a KubevirtCluster.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{Initialization, Meta};
use capkv_api::names::{annotation, label};
use capkv_runtime::client::{Changes, Client, Error, Key, Kind, Patch};
use capkv_runtime::controller::actions::Outcome;
use k8s_openapi::api::core::v1::Service;
use kube::api::DeleteParams;
use serde::Serialize;

use super::action::{Action, ExtraResource};
use super::cleanup::decide::failed as cleanup_failed;
use super::cleanup::volumes;
use super::scope::Scope;
use super::service::backends;
use super::{addons, images, isolation};
use crate::status::{Failure, Reason, Verdict};

type Result<T> = std::result::Result<T, Failure>;

/// The part of a Service's spec that narrows it.
#[derive(Serialize)]
struct SelectorChanges {
    selector: Changes,
}

#[derive(Serialize)]
struct OnlyInitialization {
    initialization: Initialization,
}

pub async fn act(scope: &Scope<'_>, action: &Action<'_>) -> Result<Outcome> {
    let Scope { context, pass, .. } = *scope;
    let object = scope.object();
    let slices = |namespace: &str| {
        scope
            .infra()
            .map(|infra| infra.connection.slices(pass, namespace))
    };
    let backends_failed = |error| Failure::unless_conflict(error, backends::failed);
    match action {
        Action::AddFinalizer(patch) | Action::RecordPlacement(patch) => {
            return patch_cluster(scope, object, patch).await;
        }
        Action::MarkProvisioned => {
            let status = OnlyInitialization {
                initialization: Initialization {
                    provisioned: Some(true),
                },
            };
            let marked = context
                .kubevirt_clusters
                .merge_status(pass, object, &status)
                .await?;
            // A platform's own CRD may lack the field, and then Cluster API does not read it either.
            if marked.status != object.status {
                tracing::info!("marked the cluster as provisioned, since its manager calls it ready");
                return Ok(Outcome::Changed);
            }
        }
        Action::CreateService(service) => return create_service(scope, service).await,
        Action::UpdateService(service, patch) => {
            let failed = |error: &Error| problem(Reason::ServiceUpdateFailed, "update the Service", error);
            let updated = scope.services()?.merge(pass, service, patch).await;
            updated.map_err(|error| Failure::unless_conflict(error, failed))?;
            return Ok(Outcome::Changed);
        }
        Action::PublishEndpoint(patch) => return patch_cluster(scope, object, patch).await,
        Action::SetSelector(service, only) => {
            let selector = Changes::from([(label::MACHINE_NAME.into(), only.map(Into::into))]);
            let patch = Patch::new().spec(SelectorChanges { selector });
            scope
                .services()?
                .merge(pass, service, &patch)
                .await
                .map_err(backends_failed)?;
            tracing::info!(only, "set the API Service's selector");
            return Ok(Outcome::Changed);
        }
        Action::MarkSlices(may_exist) => {
            let patch = Patch::new().annotation(annotation::REMOTE_BACKENDS, may_exist.then_some(""));
            let marked = context.kubevirt_clusters.merge(pass, object, &patch).await;
            marked.map_err(backends_failed)?;
            return Ok(Outcome::Changed);
        }
        Action::CreateSlice(service, slice) => {
            slices(service.ns())?
                .create(pass, service.ns(), slice)
                .await
                .map_err(backends_failed)?;
        }
        Action::UpdateSlice(old, new) => {
            _ = slices(old.ns())?
                .merge(pass, old, new)
                .await
                .map_err(backends_failed)?
        }
        Action::DeleteSlice(slice) => delete(scope.services()?.client(), *slice)
            .await
            .map_err(backends_failed)?,
        Action::Isolate(action) => return isolation::act::act(scope, action).await,
        Action::Addon(kind, action) => {
            let written = addons::observe::watches(scope)
                .perform(pass, object.ns(), *kind, action)
                .await;
            written.map_err(|error| Failure::unless_conflict(error, addons::decide::failed))?;
        }
        Action::Image(action) => return images::act(scope, action).await,
        Action::RecordTenantUid(latest, patch) => return patch_cluster(scope, latest, patch).await,
        Action::StampMirror(mirror, uid) => {
            scope
                .services()?
                .merge(pass, mirror, &Patch::new().label(label::TENANT_UID, *uid))
                .await?;
            return Ok(Outcome::Changed);
        }
        Action::DeleteService(service) => {
            let deleted = delete(scope.services()?.client(), *service).await;
            deleted.map_err(|error| problem(Reason::DeletionFailed, "delete the Service", &error))?;
            context.tell(
                object,
                Reason::ServiceDeleted,
                &format!("Deleted Service {}", Key::of(*service)),
            );
        }
        Action::DeleteDeployment(deployment) => {
            delete_extra(context.client, *deployment, DeleteParams::foreground()).await?
        }
        Action::DeleteExtraResource(extra) => {
            let at_once = DeleteParams::background();
            match extra {
                ExtraResource::RoleBinding(binding) => delete_extra(context.client, binding, at_once).await?,
                ExtraResource::Role(role) => delete_extra(context.client, role, at_once).await?,
                ExtraResource::ServiceAccount(account) => {
                    delete_extra(context.client, account, at_once).await?
                }
                ExtraResource::ConfigMap(config) => delete_extra(context.client, config, at_once).await?,
                ExtraResource::ResourceSet(set) => delete_extra(context.client, set, at_once).await?,
            }
        }
        Action::DeleteMirror(mirror) => {
            delete(scope.services()?.client(), *mirror)
                .await
                .map_err(|error| cleanup_failed(&error))?;
            return Ok(Outcome::Changed);
        }
        Action::DeleteSnapshots(snapshots) => delete_volumes(scope, snapshots).await?,
        Action::DeleteVolumes(volumes) => delete_volumes(scope, volumes).await?,
        Action::RemoveFinalizer(finalizer) => {
            patch_cluster(scope, object, &Patch::new().remove_finalizer(object, finalizer)).await?;
        }
    }
    Ok(Outcome::Settled)
}

async fn patch_cluster(
    scope: &Scope<'_>,
    object: &KubevirtCluster,
    patch: &impl Serialize,
) -> Result<Outcome> {
    scope
        .context
        .kubevirt_clusters
        .merge(scope.pass, object, patch)
        .await?;
    Ok(Outcome::Changed)
}

async fn create_service(scope: &Scope<'_>, service: &Service) -> Result<Outcome> {
    let namespace = scope
        .seen
        .infra
        .as_ref()
        .map_err(Clone::clone)?
        .placement
        .namespace
        .as_str();
    let creation = scope.services()?.create(scope.pass, namespace, service);
    let created = scope.state.pending_creates.track(scope.object(), creation).await;
    let created = created.map_err(|error| {
        problem(
            Reason::LoadBalancerProvisioningFailed,
            "create the Service",
            &error,
        )
    })?;
    scope.context.tell(
        scope.object(),
        Reason::ServiceCreated,
        &format!("Created Service {}", Key::of(&created)),
    );
    Ok(Outcome::Changed)
}

async fn delete_extra<K: Kind>(client: &Client, extra: &K, how: DeleteParams) -> Result<()> {
    client
        .delete(extra, how)
        .await
        .map_err(|error| cleanup_failed(&error))?;
    tracing::info!(
        kind = &*K::kind(&()),
        name = extra.name(),
        "deleted an extra resource"
    );
    Ok(())
}

async fn delete_volumes<K: Kind>(scope: &Scope<'_>, volumes: &[&K]) -> Result<()> {
    for volume in volumes {
        delete(scope.services()?.client(), *volume)
            .await
            .map_err(|error| cleanup_failed(&error))?;
    }
    let message = format!("Deleted these {}s: {}", K::kind(&()), volumes::names(volumes));
    scope
        .context
        .tell(scope.object(), Reason::VolumesDeleted, &message);
    Ok(())
}

async fn delete(client: &Client, object: &impl Kind) -> capkv_runtime::client::Result<()> {
    client.delete(object, DeleteParams::background()).await
}

fn problem(reason: Reason, purpose: &str, error: &Error) -> Verdict {
    Verdict::problem(reason, format!("Cannot {purpose}: {error}"))
}
