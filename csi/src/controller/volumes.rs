//! Makes and deletes volumes.

use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_runtime::client::NewObject;
use futures::future::join_all;
use kube::api::{DeleteParams, ObjectMeta};
use serde_json::{Value, json};
use tonic::Status;

use super::errors::{failed, not_found};
use super::infra::Infra;
use super::kinds::{self, DataVolume};
use super::placement::Place;
use super::settings::Settings;
use super::state::Call;
use super::unanswered::Request;
use super::wait::{Attempt, until};
use crate::protocol::{
    ConfirmedUses, Empty, Id, NewVolume, OneVolume, ProposedUses, Validation, Volume, source,
};
use crate::volume::{self, Access, Attributes, key};

/// So that an infra cluster that is down holds up no volume in another for long.
const TIME_TO_SEARCH: Duration = Duration::from_secs(2);
/// The phases in which a DataVolume can be attached.
const PROVISIONED: [&str; 3] = ["Succeeded", "WaitForFirstConsumer", "PendingPopulation"];
/// Older versions of CDI would otherwise delete a DataVolume once they have filled it.
const KEEP: (&str, &str) = ("cdi.kubevirt.io/storage.deleteAfterCompletion", "false");

/// What a DataVolume is filled from.
#[derive(Debug, Default, PartialEq)]
struct Origin<'a> {
    snapshot: &'a str,
    volume: &'a str,
}

/// What is asked of a DataVolume, besides its size and place.
#[derive(PartialEq)]
struct Shape<'a> {
    origin: Origin<'a>,
    class: &'a str,
    is_multi_node: bool,
}

impl<'a> Shape<'a> {
    fn of(volume: &'a DataVolume) -> Self {
        Self {
            origin: Origin {
                snapshot: &volume.spec.source.snapshot.name,
                volume: &volume.spec.storage.data_source_ref.name,
            },
            class: &volume.spec.storage.storage_class_name,
            is_multi_node: volume.is_multi_node(),
        }
    }
}

/// A source, as it is in the infra cluster.
struct Source {
    place: Place,
    size: i64,
    /// With its overhead. CDI refuses a copy that is smaller.
    infra_size: i64,
}

pub async fn create(call: Call, request: NewVolume) -> Result<OneVolume, Status> {
    let (settings, parameters) = (call.settings.as_ref(), &request.parameters);
    volume::required("name", &request.name)?;
    Access::of(request.uses.first())?;
    let mut is_multi_node = false;
    for usage in &request.uses {
        is_multi_node |= Access::of(Some(usage))?.is_multi_node;
    }
    let mut context = Attributes::from([(key::BUS.into(), volume::bus(parameters)?.into())]);
    if volume::is_set(parameters, key::UNZEROED)? {
        context.insert(key::UNZEROED.into(), "true".into());
    }
    let shape = Shape {
        origin: origin(settings, &request)?,
        class: volume::value(parameters, key::INFRA_STORAGE_CLASS).unwrap_or_default(),
        is_multi_node,
    };

    let (infra, made) = match find_earlier(settings, &request.name).await {
        Some(earlier) => earlier,
        None => make(settings, &request, &shape).await?,
    };
    let (name, range) = (made.name(), request.size.unwrap_or_default());
    let fits = made.size() >= range.required && (range.limit == 0 || made.size() <= range.limit);
    if !fits || Shape::of(&made) != shape {
        return Err(refuse_or_discard(infra, &made).await?);
    }
    until(call.deadline, |attempt| {
        require_provisioned(infra, &made, attempt)
    })
    .await?;
    tracing::info!(volume = infra.handle(name), "created");
    context.insert(key::SERIAL.into(), made.unique_id().into());
    let place = Place {
        domain: infra.domain.clone(),
        zone: made.annotation(kinds::ZONE).map(Into::into),
    };
    Ok(OneVolume {
        volume: Some(Volume {
            bytes: made.size(),
            id: infra.handle(name),
            context,
            source: request.source.clone(),
            places: settings
                .has_topology
                .then(|| place.topology())
                .into_iter()
                .collect(),
        }),
    })
}

async fn make<'a>(
    settings: &'a Settings,
    request: &NewVolume,
    shape: &Shape<'_>,
) -> Result<(&'a Infra, DataVolume), Status> {
    settings.config.permit_storage_class(shape.class)?;
    let source = read_source(settings, request).await?;
    let size = volume::size_within(request.size, source.as_ref().map_or(0, |source| source.size))?;
    let places = request.places.as_ref().filter(|_| settings.has_topology);
    let is_for_any_zone = volume::is_set(&request.parameters, key::ANY_ZONE)?;
    let place = Place::choose(
        places,
        source.as_ref().map(|source| &source.place),
        is_for_any_zone,
    )?;
    let infra = settings.infra(&place.domain)?;
    let name = infra.tenant.volume_name(&request.name);

    let infra_size = source.map_or(size, |source| source.infra_size.max(size));
    let spec = spec(shape, &infra.namespace, infra_size);
    let zone = place.zone.map(|zone| (kinds::ZONE.into(), zone));
    let annotations = [
        (KEEP.0.into(), KEEP.1.into()),
        (kinds::SIZE.into(), size.to_string()),
    ];
    let metadata = ObjectMeta {
        name: Some(name.clone()),
        labels: Some(infra.tenant.labels.clone()),
        annotations: Some(annotations.into_iter().chain(zone).collect()),
        ..ObjectMeta::default()
    };
    let made = match infra
        .client
        .create(&infra.namespace, &NewObject::of::<DataVolume>(metadata, spec))
        .await
    {
        Ok(made) => made,
        Err(error) if error.may_yet_succeed() => return Err(failed(error)),
        // A full quota refuses even a name that exists.
        Err(error) => match infra.find_volume(&name).await? {
            Some(earlier) => earlier,
            None if error.is_invalid() => return Err(Status::invalid_argument(failed(error).message())),
            None => return Err(failed(error)),
        },
    };
    Ok((infra, made))
}

/// The answer for a volume that is not as asked. One that was never provisioned is deleted, so that a claim gets on
/// once its broken class has been corrected.
async fn refuse_or_discard(infra: &Infra, volume: &DataVolume) -> Result<Status, Status> {
    let claim = infra.claims.get(volume.name()).await?;
    let has_storage = claim.is_some_and(|claim| claim.spec.is_some_and(|spec| spec.volume_name.is_some()));
    if has_storage || PROVISIONED.contains(&volume.phase()) {
        return Ok(Status::already_exists(
            "A volume of this name exists, with another size, class, source or sharing",
        ));
    }
    let deletion = infra.client.delete_unchanged(volume, DeleteParams::background());
    deletion.await.map_err(failed)?;
    Ok(Status::unavailable(
        "The volume will be made anew, as it is now asked for",
    ))
}

fn origin<'a>(settings: &Settings, request: &'a NewVolume) -> Result<Origin<'a>, Status> {
    Ok(match request.source.as_ref().map(|source| &source.kind) {
        None => Origin::default(),
        Some(Some(source::Kind::Snapshot(Id { id }))) => Origin {
            snapshot: settings.locate(id)?.1,
            volume: "",
        },
        Some(Some(source::Kind::Volume(Id { id }))) => Origin {
            snapshot: "",
            volume: settings.locate(id)?.1,
        },
        Some(None) => return Err(volume::missing("kind of source")),
    })
}

async fn read_source(settings: &Settings, request: &NewVolume) -> Result<Option<Source>, Status> {
    let Some(kind) = request.source.as_ref().and_then(|source| source.kind.as_ref()) else {
        return Ok(None);
    };
    let (source::Kind::Snapshot(Id { id }) | source::Kind::Volume(Id { id })) = kind;
    let (infra, name) = settings.locate(id)?;
    let (zone, size, infra_size) = if matches!(kind, source::Kind::Snapshot(_)) {
        let snapshot = infra
            .find_snapshot(name)
            .await?
            .filter(|snapshot| !snapshot.is_deleting());
        let snapshot = snapshot.ok_or_else(|| not_found("snapshot", name))?;
        let ready = snapshot.status.as_ref().filter(|status| status.ready_to_use);
        let status = ready.ok_or_else(|| Status::unavailable("The snapshot is not ready yet"))?;
        let zone = snapshot.annotation(kinds::ZONE).map(Into::into);
        (
            zone,
            kinds::stated_size(&snapshot),
            kinds::bytes(&status.restore_size),
        )
    } else {
        let (volume, claim) = (infra.volume(name).await?, infra.bound_claim(name).await?);
        let capacity = claim.status.as_ref().and_then(|status| status.capacity.as_ref());
        (
            volume.annotation(kinds::ZONE).map(Into::into),
            kinds::stated_size(&claim),
            kinds::storage(capacity),
        )
    };
    Ok(Some(Source {
        place: Place {
            domain: infra.domain.clone(),
            zone,
        },
        size: size.unwrap_or_default(),
        infra_size,
    }))
}

/// What an earlier call made. This one may prefer another Node, or be refused under new settings, and so leak it.
async fn find_earlier<'a>(settings: &'a Settings, name: &str) -> Option<(&'a Infra, DataVolume)> {
    let search = settings.infras.iter().map(|infra| async move {
        let name = infra.tenant.volume_name(name);
        let found = tokio::time::timeout(TIME_TO_SEARCH, infra.find_volume(&name)).await;
        Some((infra, found.ok()?.ok()??))
    });
    join_all(search).await.into_iter().flatten().next()
}

/// The volume mode, and the access mode of a single Node's volume, are left to CDI's profile of the class.
fn spec(shape: &Shape, namespace: &str, size: i64) -> Value {
    let (origin, class) = (&shape.origin, shape.class);
    let mut spec = json!({ "storage": { "resources": { "requests": { "storage": size.to_string() } } } });
    if !class.is_empty() {
        spec["storage"]["storageClassName"] = json!(class);
    }
    if shape.is_multi_node {
        spec["storage"]["accessModes"] = json!(["ReadWriteMany"]);
    }
    if !origin.snapshot.is_empty() {
        spec["source"] = json!({ "snapshot": { "namespace": namespace, "name": origin.snapshot } });
    } else if !origin.volume.is_empty() {
        // CDI clones no claim that is in use, so this is left to the infra cluster's own driver.
        spec["storage"]["dataSourceRef"] = json!({ "kind": "PersistentVolumeClaim", "name": origin.volume });
    } else {
        spec["source"] = json!({ "blank": {} });
    }
    spec
}

async fn require_provisioned(infra: &Infra, made: &DataVolume, attempt: Attempt) -> Result<(), Status> {
    let volume = infra.volumes.follow(&attempt, made.name()).await?;
    let Some(volume) =
        volume.filter(|volume| volume.unique_id() == made.unique_id() && !volume.is_deleting())
    else {
        return Err(Status::aborted(
            "The volume was deleted in the infra cluster while it was being made",
        ));
    };
    if PROVISIONED.contains(&volume.phase()) {
        return Ok(());
    }
    let words = format!("In the infra cluster: {}", volume.progress());
    let refusal = match volume.condition("Bound").map(|bound| bound.reason.as_str()) {
        Some("ErrExceededQuota") => Status::resource_exhausted(words),
        Some("ErrClaimNotValid") => Status::invalid_argument(words),
        _ => return Err(Status::unavailable(words)),
    };
    // After such a code the provisioner forgets the volume, so it must go first. With no claim it has no data.
    if !attempt.is_live() {
        return Err(refusal);
    }
    if infra.claims.get(made.name()).await?.is_some() {
        return Err(Status::unavailable(refusal.message()));
    }
    infra
        .client
        .delete_unchanged(volume.as_ref(), DeleteParams::background())
        .await
        .map_err(failed)?;
    Err(refusal)
}

pub async fn delete(call: Call, Id { id }: Id) -> Result<Empty, Status> {
    let (infra, name) = call.settings.locate(&id)?;
    let handle = infra.handle(name);
    let _lock = call.state.volumes.lock(&handle, call.deadline).await?;
    call.state
        .unanswered
        .require_none_but(&handle, &Request::Delete)?;
    let Some(volume) = infra.find_volume(name).await? else {
        return Ok(Empty {});
    };
    let is_source = |copy: &DataVolume| copy.spec.storage.data_source_ref.name == name;
    let (users, ()) = tokio::try_join!(infra.users(), infra.require_unneeded(is_source))?;
    if users.holders(name).next().is_some() {
        return Err(Status::failed_precondition(
            "The volume is still attached to a VM",
        ));
    }
    infra
        .client
        .delete(&volume, DeleteParams::background())
        .await
        .map_err(failed)?;
    tracing::info!(volume = id, "deleted");
    Ok(Empty {})
}

pub async fn validate(call: Call, request: ProposedUses) -> Result<Validation, Status> {
    let (infra, name) = call.settings.locate(&request.volume)?;
    request
        .uses
        .first()
        .ok_or_else(|| volume::missing("volume capability"))?;
    let volume = infra.volume(name).await?;
    let objection = request
        .uses
        .iter()
        .find_map(|usage| match Access::of(Some(usage)) {
            Ok(access) if access.is_multi_node && !volume.is_multi_node() => {
                Some("The volume was made for one Node".into())
            }
            Ok(_) => None,
            Err(status) => Some(status.message().to_owned()),
        });
    Ok(Validation {
        confirmed: objection.is_none().then_some(ConfirmedUses {
            context: request.context,
            uses: request.uses,
        }),
        objection: objection.unwrap_or_default(),
    })
}
