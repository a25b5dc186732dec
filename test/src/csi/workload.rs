//! A tenant's Pods that keep data in volumes, and the steps that show it to be whole.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::sidecar;
use crate::api::{Api, is_ready, merged};
use crate::clusterctl::LONG_PATIENCE;
use crate::kinds::{POD, SNAPSHOT, SNAPSHOT_CLASS, STORAGE_CLASS, VMI};
use crate::plane::kubectl;
use crate::process::{Daemon, command, run};
use crate::stand_in::pods::WEB_IMAGE;
use crate::stand_in::volumes::VOLUME_CLAIM;
use crate::tenant::Tenant;
use crate::wait::within;

/// Writes 8 MiB once, and serves only if they are whole.
const SCRIPT: &str = "cd /data; [ -e sum ] || { head -c 8M /dev/urandom >file; sha256sum file >sum; sync; }; \
                      sha256sum -c --quiet sum && exec serve 8080";

/// A Pod has the name of its claim.
pub struct Workload<'a> {
    pub api: Api,
    tenant: &'a Tenant,
}

impl<'a> Workload<'a> {
    pub fn new(tenant: &'a Tenant) -> Self {
        Self {
            api: tenant.api.within("default"),
            tenant,
        }
    }

    /// Installs what a tenant needs for snapshots. They work until the result is dropped.
    pub async fn install_snapshots(&self) -> Result<Daemon> {
        let kubeconfig = &self.tenant.kubeconfig;
        run(kubectl(kubeconfig, "apply -f").args(sidecar("crds"))).await?;
        let program = sidecar("snapshot-controller").context("CSI_SIDECAR_BIN is not set")?;
        Daemon::start(
            "snapshot-controller",
            &mut command(program, &format!("--kubeconfig={kubeconfig}")),
        )
    }

    /// A class of the tenant's own.
    pub async fn class(&self, name: &str, parameters: Value) -> Result<()> {
        let class = json!({
            "provisioner": "csi.kubevirt.io", "parameters": parameters,
            "allowVolumeExpansion": true, "volumeBindingMode": "WaitForFirstConsumer",
        });
        self.tenant.api.create(STORAGE_CLASS, name, class).await.map(drop)
    }

    /// With no class, it gets the default one.
    pub async fn claim(&self, name: &str, class: Option<&str>, mebibytes: u64) -> Result<()> {
        let spec = json!({ "accessModes": ["ReadWriteOnce"], "storageClassName": class });
        self.api
            .create(
                VOLUME_CLAIM,
                name,
                json!({ "spec": merged(spec, requests(mebibytes)) }),
            )
            .await
            .map(drop)
    }

    /// Runs the claim's Pod anew on this Node, and returns the checksum that it found.
    pub async fn read_on(&self, claim: &str, node: &str) -> Result<String> {
        self.tenant
            .kubectl(&format!("delete pod {claim} --ignore-not-found"))
            .await?;
        self.start(claim, claim, node).await
    }

    /// As [`Self::read_on`], by a Pod of any name.
    pub async fn start(&self, pod: &str, claim: &str, node: &str) -> Result<String> {
        let container = json!({
            "name": "a", "image": WEB_IMAGE, "command": ["sh", "-c", SCRIPT],
            "readinessProbe": { "tcpSocket": { "port": 8080 }, "periodSeconds": 1 },
            "volumeMounts": [{ "name": "data", "mountPath": "/data" }],
        });
        let spec = json!({
            "containers": [container],
            "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": claim } }],
            "nodeSelector": { "kubernetes.io/hostname": node },
            "terminationGracePeriodSeconds": 1,
        });
        self.api.create(POD, pod, json!({ "spec": spec })).await?;
        self.checksum(pod).await
    }

    /// It is read past the guest's cache, and so comes from the disk.
    pub async fn checksum(&self, pod: &str) -> Result<String> {
        within(LONG_PATIENCE, async || {
            let events = self.tenant.kubectl("events --types=Warning").await?;
            ensure!(
                is_ready(&self.api.get(POD, pod).await?),
                "{pod} is not ready: {events}"
            );
            self.shell(
                pod,
                "set -o pipefail; dd if=/data/file iflag=direct bs=1M status=none | sha256sum",
            )
            .await
        })
        .await
    }

    pub async fn shell(&self, pod: &str, script: &str) -> Result<String> {
        run(kubectl(&self.tenant.kubeconfig, &format!("exec {pod} -- bash -c")).arg(script)).await
    }

    /// It changes when the container is started anew.
    pub async fn container_id(&self, pod: &str) -> Result<Value> {
        Ok(self.api.get(POD, pod).await?["status"]["containerStatuses"][0]["containerID"].take())
    }

    /// Returns the checksum that the Pod finds afterwards. `infra` is the VM's namespace.
    pub async fn restart_vm(&self, pod: &str, infra: &Api, vm: &str) -> Result<String> {
        let before = self.container_id(pod).await?;
        infra.delete(VMI, vm).await?;
        within(LONG_PATIENCE, async || {
            let now = self.container_id(pod).await?;
            ensure!(now.is_string() && now != before, "{pod} has not started anew");
            Ok(())
        })
        .await?;
        self.checksum(pod).await
    }

    /// Makes the claim larger while its Pod runs, and returns the checksum that the Pod finds afterwards.
    pub async fn expand(&self, claim: &str, from_mebibytes: u64, to_mebibytes: u64) -> Result<String> {
        let (before, container) = (self.mebibytes(claim).await?, self.container_id(claim).await?);
        let edited = self
            .api
            .patch(VOLUME_CLAIM, claim, json!({ "spec": requests(to_mebibytes) }))
            .await?;
        let has_grown = |now: &Value| now["status"]["capacity"] == edited["spec"]["resources"]["requests"];
        within(LONG_PATIENCE, || self.api.until(VOLUME_CLAIM, claim, has_grown)).await?;
        let (gain, asked) = (
            self.mebibytes(claim).await? - before,
            to_mebibytes - from_mebibytes,
        );
        // ext4 keeps some of each new part for its tables of inodes.
        let least = if self.shell(claim, "stat -f -c %T /data").await?.trim() == "xfs" {
            asked
        } else {
            asked * 9 / 10
        };
        ensure!(gain >= least, "the filesystem grew by {gain} of {asked} MiB");
        ensure!(
            self.container_id(claim).await? == container,
            "the Pod was restarted"
        );
        self.checksum(claim).await
    }

    /// Makes the claims `restored` and `clone` from this one, and returns the checksums that they have on these Nodes.
    pub async fn restore_and_clone(&self, claim: &str, nodes: [&str; 2]) -> Result<[String; 2]> {
        self.tenant.api.until_exists(SNAPSHOT_CLASS, "kubevirt").await?;
        let source = json!({ "spec": { "source": { "persistentVolumeClaimName": claim } } });
        self.api.create(SNAPSHOT, "s", source).await?;
        within(LONG_PATIENCE, || {
            self.api
                .until(SNAPSHOT, "s", |snapshot| snapshot["status"]["readyToUse"] == true)
        })
        .await?;
        let spec = self.api.get(VOLUME_CLAIM, claim).await?["spec"].take();
        for (copy, source) in [
            (
                "restored",
                json!({ "apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT.name, "name": "s" }),
            ),
            ("clone", json!({ "kind": VOLUME_CLAIM.name, "name": claim })),
        ] {
            let spec = merged(spec.clone(), json!({ "dataSource": source, "volumeName": null }));
            self.api
                .create(VOLUME_CLAIM, copy, json!({ "spec": spec }))
                .await?;
        }
        Ok(tokio::try_join!(
            self.read_on("restored", nodes[0]),
            self.read_on("clone", nodes[1])
        )?
        .into())
    }

    async fn mebibytes(&self, pod: &str) -> Result<u64> {
        let table = self.shell(pod, "df -m --output=size /data").await?;
        Ok(table.split_whitespace().last().context("no size")?.parse()?)
    }
}

fn requests(mebibytes: u64) -> Value {
    json!({ "resources": { "requests": { "storage": format!("{mebibytes}Mi") } } })
}
