//! A cluster on which to drain hosts and crash VMs.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::wait::eventually;
use capkv_lab::{launcher, vm_specs};
use serde_json::{Value, json};

use crate::provider::failure_domains::machine_in;
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{readiness, until_endpoints};

pub const EVACUATED: &str = "HostEvacuated";
pub const RWO: Option<&str> = Some("ReadWriteOnce");
pub const RWX: Option<&str> = Some("ReadWriteMany");

/// A cluster whose machines have Nodes.
pub struct Drill<'a> {
    pub api: &'a Api,
    pub infra: &'a Api,
    pub infra_plane: &'a Plane,
    pub nodes: Api,
    pub pods: Api,
}

impl<'a> Drill<'a> {
    pub async fn start(layout: &'a Layout) -> Result<Self> {
        layout.ready_cluster(json!({})).await?;
        Self::of(layout).await
    }

    pub async fn of(layout: &'a Layout) -> Result<Self> {
        let tenant = join_tenant(&layout.api).await?;
        let pods = tenant.namespace(&unique("pods")).await?;
        pods.create(SERVICE_ACCOUNT, "default", json!({})).await?;
        let Layout {
            api,
            infra,
            infra_plane,
            ..
        } = layout;
        Ok(Self {
            api,
            infra,
            infra_plane,
            nodes: tenant.api.clone(),
            pods,
        })
    }

    /// Its network lets it migrate; its disk may not. Returns its VMI.
    pub async fn machine(&self, disk: Value) -> Result<Value> {
        self.bridged_machine(merged(with_vm(vm_specs::masquerade()), disk))
            .await
    }

    /// With the default binding it cannot migrate, whatever its disk.
    pub async fn bridged_machine(&self, patch: Value) -> Result<Value> {
        let name = unique("m");
        machine(self.api, &name, patch).await?;
        self.register(&name).await
    }

    pub async fn register(&self, name: &str) -> Result<Value> {
        self.nodes
            .create(NODE, name, json!({ "status": readiness("True") }))
            .await?;
        self.api
            .until_condition(KV_MACHINE, name, "NodeProviderIDSet", "ProviderIDSet")
            .await?;
        self.infra.until(VMI, name, is_ready).await
    }

    /// A control-plane machine whose guest is still booting.
    pub async fn booting_member(&self, patch: Value) -> Result<Value> {
        let name = unique("m");
        machine_in(self.api, &name, "", true, patch).await?;
        self.api.until_reason(KV_MACHINE, &name, "Ready").await?;
        self.infra.until(VMI, &name, is_ready).await
    }

    /// Does what Cluster API and a member's guest do as it joins.
    pub async fn join(&self, vmi: &Value) -> Result<()> {
        self.register(name(vmi)).await?;
        self.api
            .patch_status(MACHINE, name(vmi), json!({ "nodeRef": { "name": name(vmi) } }))
            .await?;
        reach(self.api, "controlPlaneInitialized").await?;
        self.set_answering(vmi, true).await
    }

    /// Members that have joined, and are behind the API Service. Returns their VMIs.
    pub async fn members<const N: usize>(&self, patch: Value) -> Result<[Value; N]> {
        let mut members = Vec::new();
        for _ in 0..N {
            members.push(self.booting_member(patch.clone()).await?);
            self.join(&members[members.len() - 1]).await?;
        }
        self.until_serving(&Vec::from_iter(&members)).await?;
        members.try_into().ok().context("the count is wrong")
    }

    /// An API server lists its address in the tenant while it works.
    pub async fn set_answering(&self, vmi: &Value, answers: bool) -> Result<()> {
        let default = self.nodes.within("default");
        default.delete(SLICE, name(vmi)).await?;
        if answers {
            let slice = json!({
                "metadata": { "labels": { "kubernetes.io/service-name": "kubernetes" } },
                "addressType": "IPv4",
                "endpoints": [{ "addresses": [address(vmi)] }],
            });
            default.create(SLICE, name(vmi), slice).await?;
        }
        Ok(())
    }

    /// Waits until the API Service leads to these instances only.
    pub async fn until_serving(&self, members: &[&Value]) -> Result<()> {
        let addresses: Vec<_> = members.iter().map(|vmi| address(vmi)).collect();
        until_endpoints(self.infra, "c-lb", &addresses, &json!(6443)).await
    }

    pub async fn is_marked(&self, vmi: &Value) -> Result<bool> {
        Ok(remediation_request(&self.api.get(MACHINE, name(vmi)).await?).is_string())
    }

    pub async fn until_marked(&self, vmi: &Value) -> Result<()> {
        self.api
            .until(MACHINE, name(vmi), |machine| {
                remediation_request(machine).is_string()
            })
            .await
            .map(drop)
    }

    /// Does what Cluster API does to a Machine that it replaces.
    pub async fn remove(&self, vmi: &Value) -> Result<()> {
        self.set_answering(vmi, false).await?;
        self.api.delete(KV_MACHINE, name(vmi)).await?;
        self.api.until_gone(KV_MACHINE, name(vmi)).await?;
        self.api.delete(MACHINE, name(vmi)).await
    }

    /// `pool` is `controlPlane` or `workers`.
    pub async fn desire(&self, pool: &str, replicas: u32) -> Result<()> {
        self.api
            .patch_status(CLUSTER, "c", json!({ pool: { "desiredReplicas": replicas } }))
            .await
            .map(drop)
    }

    /// Shows on the Machine that a MachineHealthCheck looks after it.
    pub async fn check_health(&self, vmi: &Value) -> Result<()> {
        let checked = json!({
            "type": "HealthCheckSucceeded", "status": "True", "reason": "Checked", "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        self.api
            .patch_status(MACHINE, name(vmi), json!({ "conditions": [checked] }))
            .await
            .map(drop)
    }

    /// Waits until the evacuation gives this reason, with these words in its message.
    pub async fn until_told(&self, vmi: &Value, reason: &str, words: &str) -> Result<()> {
        let tells = |machine: &Value| {
            let evacuated = condition(machine, EVACUATED);
            evacuated["reason"] == reason && text(&evacuated["message"]).contains(words)
        };
        self.api
            .until(KV_MACHINE, name(vmi), tells)
            .await
            .map(drop)
            .with_context(|| format!("{reason}: {words}"))
    }

    pub async fn limit(&self, limits: Value) -> Result<()> {
        let edited = self
            .api
            .patch(KV_CLUSTER, "c", json!({ "spec": { "evacuation": limits } }))
            .await?;
        self.api
            .until(KV_CLUSTER, "c", |cluster| {
                cluster["status"]["observedGeneration"] == edited["metadata"]["generation"]
            })
            .await
            .map(drop)
    }

    pub async fn evict(&self, vmi: &Value) -> Result<()> {
        launcher::drain(self.infra_plane, vmi).await
    }

    pub async fn pod(&self, pod: &str, node: &str, metadata: Value) -> Result<()> {
        let spec = json!({ "nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [{ "name": "a", "image": "a" }] });
        self.pods
            .create(POD, pod, json!({ "metadata": metadata, "spec": spec }))
            .await?;
        let status = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
        self.pods.patch_status(POD, pod, status).await.map(drop)
    }

    pub async fn guarded_pod(&self, node: &str) -> Result<()> {
        self.pod("guarded", node, json!({ "labels": { "app": "db" } }))
            .await?;
        let spec = json!({ "minAvailable": 1, "selector": { "matchLabels": { "app": "db" } } });
        self.pods.create(BUDGET, "db", json!({ "spec": spec })).await?;
        self.allow_disruptions(0).await
    }

    pub async fn allow_disruptions(&self, count: u32) -> Result<()> {
        let status = json!({
            "observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 2,
        });
        self.pods.patch_status(BUDGET, "db", status).await.map(drop)
    }

    pub async fn until(&self, vmi: &Value, reason: &str) -> Result<String> {
        self.api
            .until_condition(KV_MACHINE, name(vmi), EVACUATED, reason)
            .await
    }

    pub async fn until_migration(&self) -> Result<Value> {
        eventually(|| async {
            self.infra
                .list(MIGRATION, "")
                .await?
                .pop()
                .context("no migration")
        })
        .await
    }

    /// Waits until no trace of the evacuation is left on the machine.
    pub async fn until_settled(&self, vmi: &Value) -> Result<()> {
        let marks = [
            "evacuation",
            "migration-deadline",
            "vmi-deletion-grace-time",
            "node-cordoned",
        ];
        let is_clean = |machine: &Value| {
            marks.iter().all(|key| mark(machine, key).is_null())
                && condition(machine, EVACUATED).is_null()
                && machine["metadata"]["labels"]["capk.cluster.x-k8s.io/evacuating"].is_null()
        };
        self.api
            .until(KV_MACHINE, name(vmi), |machine| {
                is_clean(machine) && is_ready(machine)
            })
            .await
            .map(drop)
    }

    pub async fn is_cordoned(&self, vmi: &Value) -> Result<bool> {
        Ok(self.nodes.get(NODE, name(vmi)).await?["spec"]["unschedulable"] == true)
    }

    /// Gives the provider a pass in which to end the instance, and checks that it did not.
    pub async fn assert_running(&self, vmi: &Value) -> Result<()> {
        poke(self.api, name(vmi)).await?;
        let now = self.infra.get(VMI, name(vmi)).await?;
        assert!(uid(&now) == uid(vmi) && !is_deleting(&now));
        Ok(())
    }
}

pub fn address(vmi: &Value) -> &str {
    text(&vmi["status"]["interfaces"][0]["ipAddress"])
}
