//! A management cluster: a control plane, two hosts, and the stand-ins for what a real one has installed.

use std::sync::Arc;

use anyhow::Result;
use serde_json::json;

use crate::kinds::{
    CERT_MANAGER, CLUSTER_API, DEPLOYMENT, KUBEVIRT, Kind, NODE, PROMETHEUS, RESOURCE_SET, SNAPSHOT,
};
use crate::network::{self, GATEWAY};
use crate::plane::Plane;
use crate::process::Daemon;
use crate::stand_in::kubevirt::Hypervisor;
use crate::stand_in::{Task, addresses, certificates, kubevirt, pods};

pub const HOST: &str = "host";
/// Takes the VMs that leave [`HOST`].
pub const SPARE_HOST: &str = "spare-host";
const THIRD_HOST: &str = "third-host";
pub const PROVIDER_NAMESPACE: &str = "capk-system";

pub struct Management {
    pub plane: Plane,
    stand_ins: Vec<Task>,
    proxy: Option<Daemon>,
    scheduler: Option<Daemon>,
}

impl Management {
    /// With Cluster API's and KubeVirt's kinds, and the provider running as `config/default` deploys it.
    pub async fn start(hypervisor: Option<Arc<dyn Hypervisor>>) -> Result<Self> {
        let plane = Self::plane(
            "management",
            &[
                &CLUSTER_API,
                &KUBEVIRT,
                &CERT_MANAGER,
                &PROMETHEUS,
                &[RESOURCE_SET, SNAPSHOT],
            ],
        )
        .await?;
        plane
            .apply_kustomization("config/default", PROVIDER_NAMESPACE)
            .await?;
        let mut management = Self::run_pods(plane)?;
        management.run_vms(hypervisor);
        management
            .until_available(PROVIDER_NAMESPACE, "capk-controller-manager")
            .await?;
        Ok(management)
    }

    pub async fn plane(name: &str, kinds: &[&[Kind]]) -> Result<Plane> {
        let plane = Plane::start(name).await?;
        plane.install(&kinds.concat()).await?;
        let status = json!({
            "addresses": [{ "type": "InternalIP", "address": GATEWAY }],
            "conditions": [{ "type": "Ready", "status": "True" }],
        });
        let labels =
            json!({ "topology.kubernetes.io/zone": "lab-a", "topology.kubernetes.io/region": "lab" });
        for host in [HOST, SPARE_HOST] {
            plane
                .api
                .create(
                    NODE,
                    host,
                    json!({ "metadata": { "labels": labels }, "status": status }),
                )
                .await?;
        }
        Ok(plane)
    }

    /// Starts the controller manager, and runs the plane's Pods.
    pub fn run_pods(mut plane: Plane) -> Result<Self> {
        plane.start_controllers()?;
        Ok(Self {
            stand_ins: vec![pods::start(&plane), certificates::start(&plane.api)],
            plane,
            proxy: None,
            scheduler: None,
        })
    }

    /// Runs VMs, and leaves load balancers to another program.
    pub fn run_only_vms(&mut self, hypervisor: Option<Arc<dyn Hypervisor>>) {
        self.stand_ins.push(kubevirt::start(&self.plane.api, hypervisor));
    }

    /// Makes this an infra cluster: it runs VMs and gives out load-balancer addresses.
    pub fn run_vms(&mut self, hypervisor: Option<Arc<dyn Hypervisor>>) {
        self.run_only_vms(hypervisor);
        self.stand_ins.push(addresses::start(&self.plane.api));
    }

    /// Makes this cluster's Services answer throughout the lab. Only one cluster's can.
    pub async fn route(&mut self) -> Result<()> {
        network::refuse_unproxied().await?;
        self.proxy = Some(network::kube_proxy(None, HOST, &self.plane.kubeconfig)?);
        Ok(())
    }

    /// Adds a third host, and has the real scheduler place VMs by their affinities.
    pub async fn schedule_on_three_hosts(&mut self) -> Result<()> {
        let api = &self.plane.api;
        let status = api.get(NODE, HOST).await?["status"].take();
        api.create(NODE, THIRD_HOST, json!({ "status": status })).await?;
        let room = json!({ "cpu": "64", "memory": "512Gi", "pods": "110" });
        for host in [HOST, SPARE_HOST, THIRD_HOST] {
            let labels = json!({ "kubernetes.io/hostname": host, kubevirt::REAL_SCHEDULER_LABEL: "true" });
            api.patch(NODE, host, json!({ "metadata": { "labels": labels } }))
                .await?;
            api.patch_status(NODE, host, json!({ "capacity": room, "allocatable": room }))
                .await?;
        }
        self.scheduler = Some(self.plane.start_scheduler()?);
        Ok(())
    }

    pub async fn until_available(&self, namespace: &str, deployment: &str) -> Result<()> {
        let api = self.plane.api.within(namespace);
        api.until(DEPLOYMENT, deployment, |deployment| {
            deployment["status"]["availableReplicas"] == 1
        })
        .await
        .map(drop)
    }
}
