//! Shipped manifests that tests apply to a management cluster.

use anyhow::Result;
use capkv_lab::api::{Api, merged};
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::manifest;
use capkv_lab::plane::Plane;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::fixtures::management;

/// Applies `config/monitoring` to the shared management cluster, once.
pub async fn install_monitoring() -> Result<()> {
    static DONE: OnceCell<()> = OnceCell::const_new();
    let apply = async || {
        let plane = management().await?;
        plane
            .apply_kustomization("config/monitoring", PROVIDER_NAMESPACE)
            .await
    };
    DONE.get_or_try_init(apply).await.copied()
}

/// The objects that a `-kccm` flavor has for the cluster `c`, each named `c-ccm`.
pub async fn flavors_ccm_objects(api: &Api, replicas: u32) -> Result<String> {
    let text = manifest::example("templates/src/kccm/objects", &[("CLUSTER_NAME", "c")]).await?;
    let placed = |mut object: Value| {
        if object["kind"] == "Deployment" {
            object["spec"]["replicas"] = json!(replicas);
        }
        merged(object, json!({ "metadata": { "namespace": api.namespace } }))
    };
    let objects: Vec<_> = serde_saphyr::from_multiple(&text)?
        .into_iter()
        .map(placed)
        .collect();
    Ok(json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string())
}

pub async fn flavors_ccm(plane: &Plane, api: &Api, replicas: u32) -> Result<()> {
    plane
        .apply(&flavors_ccm_objects(api, replicas).await?)
        .await
        .map(drop)
}
