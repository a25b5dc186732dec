//! Has `clusterctl move` take along the Secrets that our objects refer to and no Cluster owns. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::Patch;
use k8s_openapi::api::core::v1::Secret;

/// clusterctl reads only the label's presence. Its value tells ours from a user's.
pub const OUR_MOVE_LABEL: &str = "capkv";

/// The patch that a Secret needs in order to move, if it needs one.
pub fn mark(secret: &Secret) -> Option<Patch> {
    let mut owners = secret.metadata.owner_references.iter().flatten();
    let moves_with_owner = owners.any(|owner| owner.api_version.contains("cluster.x-k8s.io/"));
    if moves_with_owner || secret.label(label::MOVE).is_some() {
        return None;
    }
    Some(Patch::new().label(label::MOVE, OUR_MOVE_LABEL))
}
