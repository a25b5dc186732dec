//! In place of a booted VM: registers a Node as a kubelet would, and runs the real kube-proxy.
//! Its user data is the JSON that [`super::cluster_api`] writes.

use std::sync::Arc;

use anyhow::Result;
use futures::future::BoxFuture;
use serde_json::{Value, json};

use super::kubevirt::{Guest, Hypervisor};
use crate::api::{Api, items};
use crate::kinds::NODE;
use crate::network::{self, GATEWAY};
use crate::plane::Plane;
use crate::process::Daemon;
use crate::sandbox;

pub struct LightGuests {
    tenant: Api,
    kubeconfig: String,
    port: u16,
}

impl LightGuests {
    pub fn of(tenant: &Plane) -> Self {
        Self {
            tenant: tenant.api.clone(),
            kubeconfig: tenant.kubeconfig.clone(),
            port: tenant.port,
        }
    }

    async fn boot(
        self: Arc<Self>,
        Guest {
            hostname,
            user_data,
            host,
            ..
        }: Guest,
    ) -> Result<()> {
        let settings: Value = serde_json::from_slice(&user_data)?;
        let (mut labels, mut taints, mut _api_server) = (json!({}), Vec::new(), None);
        if settings["controlPlane"] == true {
            let role = "node-role.kubernetes.io/control-plane";
            labels = json!({ role: "", "node.kubernetes.io/exclude-from-external-load-balancers": "" });
            taints.push(json!({ "key": role, "effect": "NoSchedule" }));
            let mut forward = host.command(
                sandbox::built("capkv-lab"),
                &format!("forward 6443 {GATEWAY}:{}", self.port),
            );
            _api_server = Some(Daemon::start(&format!("forward-{hostname}"), &mut forward)?);
        }
        let mut addresses = vec![json!({ "type": "Hostname", "address": hostname })];
        if settings["externalCloudProvider"] == true {
            let key = "node.cloudprovider.kubernetes.io/uninitialized";
            taints.push(json!({ "key": key, "value": "true", "effect": "NoSchedule" }));
        } else {
            addresses.insert(0, json!({ "type": "InternalIP", "address": host.address }));
        }
        let node = json!({ "metadata": { "labels": labels }, "spec": { "taints": taints }, "status": { "addresses": addresses } });
        self.tenant.ensure(NODE, &hostname, node).await?;

        // kube-proxy opens NodePorts on the Node's address only, which an external provider must first set.
        let has_address = |node: &Value| {
            items(&node["status"]["addresses"])
                .iter()
                .any(|entry| entry["address"] == json!(host.address))
        };
        self.tenant.until(NODE, &hostname, has_address).await?;
        let mut proxy = network::kube_proxy(Some(&host), &hostname, &self.kubeconfig)?;
        network::until_proxying(&host).await?;
        self.tenant
            .patch_status(
                NODE,
                &hostname,
                json!({ "conditions": [{ "type": "Ready", "status": "True" }] }),
            )
            .await?;
        proxy.ended().await.map(drop)
    }
}

impl Hypervisor for LightGuests {
    fn run(self: Arc<Self>, guest: Guest) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.boot(guest))
    }
}
