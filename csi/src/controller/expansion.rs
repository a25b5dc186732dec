//! Grows volumes. A DataVolume's spec cannot change, so this edits its claim.

use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::json;
use tonic::Status;

use super::errors::{failed, not_found};
use super::infra::Infra;
use super::kinds::{self, CDIConfig};
use super::state::Call;
use super::wait::until;
use crate::protocol::{Expanded, Expansion};
use crate::volume;

/// CDI's own default.
const USUAL_OVERHEAD: f64 = 0.06;

pub async fn expand(call: Call, request: Expansion) -> Result<Expanded, Status> {
    let (infra, name) = call.settings.locate(&request.volume)?;
    let range = request
        .size
        .filter(|range| range.required != 0 || range.limit != 0);
    let size = volume::size_within(Some(range.ok_or_else(|| volume::missing("size"))?), 0)?;
    infra.volume(name).await?;
    let size = until(call.deadline, |_| request_growth(infra, name, size)).await?;
    let is_in_use = infra
        .users()
        .await?
        .holders(name)
        .any(|machine| machine.guest_holds(name));
    until(call.deadline, |attempt| async move {
        let claim = infra.claims.follow(&attempt, name).await?;
        require_grown(
            claim.as_deref().ok_or_else(|| not_found("claim", name))?,
            is_in_use,
        )
    })
    .await?;
    tracing::info!(volume = request.volume, bytes = size, "expanded");
    // Also for a block volume, since only the guest can tell that its disk has grown.
    Ok(Expanded {
        bytes: size,
        needs_node: true,
    })
}

/// Returns the size that the volume will have, which is never less than it had.
async fn request_growth(infra: &Infra, name: &str, size: i64) -> Result<i64, Status> {
    let claim = infra.bound_claim(name).await?;
    if let Some(given) = kinds::stated_size(&claim).filter(|given| *given >= size) {
        return Ok(given);
    }
    let wanted = with_overhead(size, overhead(infra, &claim).await?).max(requested(&claim));
    let patch = json!({
        "metadata": { "annotations": { kinds::SIZE: size.to_string() } },
        "spec": { "resources": { "requests": { "storage": wanted.to_string() } } },
    });
    infra.client.patch(&claim, patch).await.map_err(failed)?;
    Ok(size)
}

/// The share of a claim that its own filesystem takes, where the disk is a file.
async fn overhead(infra: &Infra, claim: &PersistentVolumeClaim) -> Result<f64, Status> {
    let spec = claim.spec.clone().unwrap_or_default();
    if spec.volume_mode.as_deref() == Some("Block") {
        return Ok(0.0);
    }
    let config = match infra.client.get::<CDIConfig>(&Key::new("", "config")).await {
        Err(error) if error.is_forbidden() => {
            infra.client.warn_of_missing(
                "get cdiconfigs.cdi.kubevirt.io",
                "a claim's overhead is taken as 6%",
            );
            None
        }
        answer => answer.map_err(failed)?,
    };
    let stated = config
        .and_then(|config| config.status)
        .unwrap_or_default()
        .filesystem_overhead;
    let text = spec
        .storage_class_name
        .and_then(|class| stated.storage_class.get(&class))
        .unwrap_or(&stated.global);
    Ok(text
        .parse()
        .ok()
        .filter(|share| (0.0..0.9).contains(share))
        .unwrap_or(USUAL_OVERHEAD))
}

/// The overhead counts twice: the filesystem takes it, and KubeVirt holds it back again from the room that is left.
/// It then rounds down to a MiB.
fn with_overhead(size: i64, share: f64) -> i64 {
    const MIB: f64 = 1024.0 * 1024.0;
    ((size as f64 / (1.0 - share).powi(2) / MIB).ceil() * MIB) as i64
}

fn requested(claim: &PersistentVolumeClaim) -> i64 {
    kinds::storage(
        claim
            .spec
            .as_ref()
            .and_then(|spec| spec.resources.as_ref()?.requests.as_ref()),
    )
}

/// A claim that no VM uses finishes growing when one does.
fn require_grown(claim: &PersistentVolumeClaim, is_in_use: bool) -> Result<(), Status> {
    let status = claim.status.clone().unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let waits_for_use = conditions
        .iter()
        .any(|condition| condition.type_ == "FileSystemResizePending");
    if kinds::storage(status.capacity.as_ref()) >= requested(claim) || (waits_for_use && !is_in_use) {
        return Ok(());
    }
    let causes = conditions
        .iter()
        .filter_map(|condition| condition.message.as_deref());
    let words: Vec<_> = ["Waiting for the claim in the infra cluster to grow"]
        .into_iter()
        .chain(causes)
        .collect();
    Err(Status::unavailable(words.join(": ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_the_whole_size() {
        for mebibytes in [1, 65, 1024, 1025, 1 << 30] {
            assert_eq!(with_overhead(mebibytes << 20, 0.0), mebibytes << 20);
            for share in [0.055, 0.06, 0.2] {
                let room = with_overhead(mebibytes << 20, share) as f64 * (1.0 - share);
                assert!(
                    (room * (1.0 - share)) as i64 >> 20 >= mebibytes,
                    "{mebibytes} {share}"
                );
            }
        }
    }

    #[test]
    fn a_claim_in_use_must_have_grown_whole() {
        for (capacity, condition, is_in_use, is_grown) in [
            ("2Gi", "", true, true),
            ("1Gi", "Resizing", false, false),
            ("1Gi", "FileSystemResizePending", true, false),
            ("1Gi", "FileSystemResizePending", false, true),
        ] {
            let claim = json!({
                "spec": { "resources": { "requests": { "storage": "2147483648" } } },
                "status": { "capacity": { "storage": capacity }, "conditions": [{ "type": condition, "message": "why" }] },
            });
            let outcome = require_grown(&serde_json::from_value(claim).unwrap(), is_in_use);
            assert_eq!(
                outcome.map_err(|status| status.message().ends_with("why")),
                is_grown.then_some(()).ok_or(true)
            );
        }
    }
}
