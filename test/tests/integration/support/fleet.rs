//! One tenant for a fleet CCM that the test runs itself.

use anyhow::Result;
use capkv_lab::api::Api;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::sandbox;
use serde_json::json;

use super::fixtures::*;

pub struct Fleet {
    /// The management namespace of the cluster `c`, which has one machine and has opted in.
    pub api: Api,
    pub tenant: Plane,
    /// For `capkv-ccm`, under the shipped role.
    pub arguments: String,
}

impl Fleet {
    /// The management cluster and its stand-ins run until the second value is dropped. No provider runs.
    pub async fn prepare() -> Result<(Self, impl Sized)> {
        let (management, tenant) = (unique("fleet-management"), unique("fleet-tenant"));
        let ((plane, stand_ins), tenant) =
            tokio::try_join!(start_unattended(&management), Plane::start(&tenant))?;
        plane
            .apply_kustomization("config/fleet", PROVIDER_NAMESPACE)
            .await?;
        let (mut provider, api) = (provider(&plane, "").await?, plane.namespace("team").await?);
        ready_cluster(&api, json!({})).await?;
        ready_machine(&api, "m").await?;
        provider.terminate().await?;
        let admin = tenant.kubeconfig_text(ADMIN_TOKEN, "default", None);
        api.create_secret("c-kubeconfig", "value", admin).await?;
        let labels = json!({ "capk.cluster.x-k8s.io/cloud-controller": "fleet" });
        api.patch(CLUSTER, "c", json!({ "metadata": { "labels": labels } }))
            .await?;
        let kubeconfig = sandbox::write(
            &unique("fleet"),
            plane.kubeconfig_of(PROVIDER_NAMESPACE, "capk-fleet").await?,
        )?;
        let arguments = format!("--fleet --secure-port=0 --kubeconfig={kubeconfig}");
        Ok((
            Self {
                api,
                tenant,
                arguments,
            },
            (plane, stand_ins),
        ))
    }
}
