//! Has `clusterctl move` take along the Secrets that our objects refer to and no Cluster owns.

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{Client, Result};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

/// clusterctl reads only the label's presence. Its value tells ours from a user's.
pub const OUR_MOVE_LABEL: &str = "capkv";

pub async fn mark(client: &Client, secret: &Secret) -> Result<()> {
    let mut owners = secret.metadata.owner_references.iter().flatten();
    let moves_with_owner = owners.any(|owner| owner.api_version.contains("cluster.x-k8s.io/"));
    if !moves_with_owner && secret.label(label::MOVE).is_none() {
        client.patch(secret, json!({ "metadata": { "labels": { label::MOVE: OUR_MOVE_LABEL } } })).await?;
    }
    Ok(())
}
