//! Takes, lists and deletes snapshots, each a VolumeSnapshot of a volume's claim.

use capkv_api::meta::Meta;
use capkv_runtime::client::NewObject;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, ObjectMeta};
use serde_json::json;
use tonic::{Code, Status};

use super::errors::failed;
use super::infra::Infra;
use super::kinds::{self, VolumeSnapshot};
use super::state::Call;
use super::wait::{Attempt, until};
use crate::protocol::{Empty, Id, NewSnapshot, OneSnapshot, Snapshot, SnapshotPage, SnapshotQuery, Time};
use crate::volume::{self, key};

pub async fn create(call: Call, request: NewSnapshot) -> Result<OneSnapshot, Status> {
    let (infra, source) = call.settings.locate(&request.volume)?;
    let name = infra
        .tenant
        .snapshot_name(volume::required("name", &request.name)?);
    match infra.find_snapshot(&name).await? {
        Some(earlier) if earlier.spec.source.persistent_volume_claim_name == source => {}
        Some(_) => {
            return Err(Status::already_exists(
                "A snapshot of this name exists, of another volume",
            ));
        }
        None => start(&call, infra, &name, source, &request).await?,
    }
    until(call.deadline, |attempt| require_taken(infra, &name, attempt)).await
}

async fn start(
    call: &Call,
    infra: &Infra,
    name: &str,
    source: &str,
    request: &NewSnapshot,
) -> Result<(), Status> {
    let (volume, claim) = (infra.volume(source).await?, infra.bound_claim(source).await?);
    let class = volume::value(&request.parameters, key::INFRA_SNAPSHOT_CLASS).unwrap_or_default();
    let given = claim
        .spec
        .as_ref()
        .and_then(|spec| spec.storage_class_name.as_deref());
    let asked = volume.spec.storage.storage_class_name.as_str();
    call.settings
        .config
        .permit_snapshot_class(class, [asked, given.unwrap_or(asked)])?;
    let facts = [
        (kinds::SIZE, claim.annotation(kinds::SIZE)),
        (kinds::ZONE, volume.annotation(kinds::ZONE)),
    ];
    let metadata = ObjectMeta {
        name: Some(name.into()),
        labels: Some(infra.tenant.labels.clone()),
        annotations: Some(
            facts
                .into_iter()
                .filter_map(|(key, value)| Some((key.into(), value?.into())))
                .collect(),
        ),
        ..ObjectMeta::default()
    };
    let mut spec = json!({ "source": { "persistentVolumeClaimName": source } });
    if !class.is_empty() {
        spec["volumeSnapshotClassName"] = json!(class);
    }
    let snapshot = NewObject::of::<VolumeSnapshot>(metadata, spec);
    infra
        .client
        .create::<VolumeSnapshot>(&infra.namespace, &snapshot)
        .await
        .map_err(failed)?;
    tracing::info!(
        snapshot = infra.handle(name),
        volume = request.volume,
        "taking a snapshot"
    );
    Ok(())
}

/// It may become ready later, which the snapshotter finds by calling again.
async fn require_taken(infra: &Infra, name: &str, attempt: Attempt) -> Result<OneSnapshot, Status> {
    let snapshot = infra.snapshots.follow(&attempt, name).await?;
    let Some(snapshot) = snapshot.filter(|snapshot| !snapshot.is_deleting()) else {
        return Err(Status::aborted(
            "The snapshot is being deleted in the infra cluster",
        ));
    };
    let status = snapshot.status.clone().unwrap_or_default();
    if status.ready_to_use || status.creation_time.is_some() {
        return Ok(describe(infra, &snapshot));
    }
    let Some(error) = status.error else {
        return Err(Status::unavailable(
            "Waiting for the infra cluster to take the snapshot",
        ));
    };
    let words = format!("In the infra cluster: {}", error.message);
    if !has_had_its_time(&snapshot, Timestamp::now()) {
        return Err(Status::unavailable(words));
    }
    // After this code the snapshotter forgets the snapshot, so it must go first. It was never taken.
    if attempt.is_live() {
        infra
            .client
            .delete_unchanged(snapshot.as_ref(), DeleteParams::background())
            .await
            .map_err(failed)?;
    }
    Err(Status::internal(words))
}

/// The infra cluster tries again after an error. But the tenant cannot delete a snapshot that it still waits for.
fn has_had_its_time(snapshot: &VolumeSnapshot, now: Timestamp) -> bool {
    let made = snapshot.metadata.creation_timestamp.as_ref();
    made.is_some_and(|made| now.duration_since(made.0) > SignedDuration::from_mins(10))
}

fn describe(infra: &Infra, snapshot: &VolumeSnapshot) -> OneSnapshot {
    let status = snapshot.status.clone().unwrap_or_default();
    let taken = status
        .creation_time
        .as_ref()
        .or(snapshot.metadata.creation_timestamp.as_ref());
    OneSnapshot {
        snapshot: Some(Snapshot {
            // With the overhead, a claim of the volume's own size would be too small to restore it.
            bytes: kinds::stated_size(snapshot).unwrap_or_else(|| kinds::bytes(&status.restore_size)),
            id: infra.handle(snapshot.name()),
            volume: infra.handle(&snapshot.spec.source.persistent_volume_claim_name),
            taken: taken.map(|time| Time {
                seconds: time.0.as_second(),
            }),
            is_ready: status.ready_to_use,
        }),
    }
}

pub async fn delete(call: Call, Id { id }: Id) -> Result<Empty, Status> {
    let (infra, name) = call.settings.locate(&id)?;
    if let Some(snapshot) = infra.find_snapshot(name).await? {
        infra
            .require_unneeded(|copy| copy.spec.source.snapshot.name == name)
            .await?;
        infra
            .client
            .delete(&snapshot, DeleteParams::background())
            .await
            .map_err(failed)?;
        tracing::info!(snapshot = id, "deleted");
    }
    Ok(Empty {})
}

pub async fn list(call: Call, query: SnapshotQuery) -> Result<SnapshotPage, Status> {
    let mut entries = Vec::new();
    if query.id.is_empty() {
        for infra in &call.settings.infras {
            let listed = infra
                .client
                .list_if_served(&infra.namespace, &infra.tenant.selector())
                .await;
            entries.extend(
                listed
                    .map_err(failed)?
                    .iter()
                    .map(|snapshot| describe(infra, snapshot)),
            );
        }
    } else {
        let (infra, name) = call.settings.locate(&query.id)?;
        entries.extend(
            infra
                .find_snapshot(name)
                .await?
                .map(|snapshot| describe(infra, &snapshot)),
        );
    }
    if !query.volume.is_empty() {
        entries.retain(|entry| {
            entry
                .snapshot
                .as_ref()
                .is_some_and(|snapshot| snapshot.volume == query.volume)
        });
    }
    page(entries, &query)
}

/// A token is a position, counted from 1.
fn page(entries: Vec<OneSnapshot>, query: &SnapshotQuery) -> Result<SnapshotPage, Status> {
    let skipped = match query.token.as_str() {
        "" => Some(0),
        token => token
            .parse::<usize>()
            .ok()
            .and_then(|position| position.checked_sub(1)),
    };
    let skipped = skipped.filter(|skipped| *skipped <= entries.len());
    let skipped =
        skipped.ok_or_else(|| Status::new(Code::Aborted, "The token names no place in the list"))?;
    let size = usize::try_from(query.page_size)
        .ok()
        .filter(|size| *size > 0)
        .unwrap_or(entries.len());
    let end = skipped + size;
    Ok(SnapshotPage {
        next_token: if end < entries.len() {
            (end + 1).to_string()
        } else {
            String::new()
        },
        entries: entries.into_iter().skip(skipped).take(size).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_snapshot_is_given_up_after_ten_minutes() {
        let snapshot = json!({ "metadata": { "creationTimestamp": "2026-01-01T00:00:00Z" }, "spec": {} });
        let snapshot = serde_json::from_value(snapshot).unwrap();
        for (now, expected) in [("00:09:00", false), ("00:11:00", true)] {
            let now = format!("2026-01-01T{now}Z").parse().unwrap();
            assert_eq!(has_had_its_time(&snapshot, now), expected);
        }
    }

    #[test]
    fn pages_hold_every_entry_once() {
        let ask = |count, page_size, token: &str| {
            let query = SnapshotQuery {
                page_size,
                token: token.into(),
                ..SnapshotQuery::default()
            };
            page(vec![OneSnapshot::default(); count], &query)
        };
        for (count, page_size) in (0..8).flat_map(|count| (-1..5).map(move |size| (count, size))) {
            let mut page = ask(count, page_size, "").unwrap();
            let mut total = page.entries.len();
            while !page.next_token.is_empty() {
                page = ask(count, page_size, &page.next_token).unwrap();
                total += page.entries.len();
            }
            assert_eq!(total, count, "{page_size}");
        }
        for token in ["0", "5", "-1", "a", "99999999999999999999"] {
            assert_eq!(ask(3, 1, token).unwrap_err().code(), Code::Aborted);
        }
    }
}
