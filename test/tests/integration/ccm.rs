//! A tenant API server, its VMs in the shared management cluster, and a CCM between them.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::process::{Daemon, command};
use capkv_lab::sandbox;
use serde_json::{Value, json};

use crate::fixtures::*;

pub struct Tenant {
    pub plane: Plane,
    /// The tenant's `default` namespace.
    pub api: Api,
    /// Its namespace in the infra cluster.
    pub infra: Api,
    infra_kubeconfig: String,
}

impl Tenant {
    pub async fn start() -> Result<Self> {
        let (management, infra) = (management().await?, namespace().await?);
        management
            .apply(
                &std::fs::read_to_string(sandbox::repository().join("config/ccm/rbac.yaml"))?
                    .replace("\nmetadata:\n", &format!("\nmetadata:\n  namespace: {}\n", infra.namespace)),
            )
            .await?;
        let infra_kubeconfig =
            sandbox::write(&unique("infra"), management.kubeconfig_of(&infra.namespace, "ccm").await?)?;
        let plane = Plane::start(&unique("tenant")).await?;
        Ok(Self { api: plane.api.within("default"), plane, infra, infra_kubeconfig })
    }

    /// Starts a CCM with the shipped role. `config` is added to its cloud-config.
    pub fn ccm(&self, config: &str, arguments: &str) -> Result<Daemon> {
        let name = unique("ccm");
        let config = sandbox::write(&name, format!("kubeconfig: {}\n{config}", self.infra_kubeconfig))?;
        let arguments = format!(
            "--cluster-name=c --cloud-config={config} --kubeconfig={} --secure-port=0 {arguments}",
            self.plane.kubeconfig
        );
        Daemon::start(&name, &mut command(sandbox::built("capkv-ccm"), &arguments))
    }

    /// Runs a worker VM, and returns its address.
    pub async fn vm(&self, name: &str, metadata: Value) -> Result<String> {
        let metadata =
            merged(json!({ "labels": { CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" } }), metadata);
        let spec = merged(vm_spec(), json!({ "template": { "metadata": metadata } }));
        self.infra.create(VM, name, json!({ "spec": spec })).await?;
        self.address_of(name, "").await
    }

    /// Waits for the VM to run on another address than `previous`.
    pub async fn address_of(&self, vm: &str, previous: &str) -> Result<String> {
        let address = |vmi: &Value| text(&vmi["status"]["interfaces"][0]["ipAddress"]).to_owned();
        Ok(address(&self.infra.until(VMI, vm, |it| is_ready(it) && address(it) != previous).await?))
    }

    /// Runs a worker VM with a ready Node, and returns its address.
    pub async fn worker(&self, name: &str) -> Result<String> {
        let address = self.vm(name, json!({})).await?;
        self.plane.api.create(NODE, name, json!({ "status": readiness("True") })).await?;
        Ok(address)
    }
}

pub fn readiness(status: &str) -> Value {
    json!({ "conditions": [{ "type": "Ready", "status": status }] })
}
