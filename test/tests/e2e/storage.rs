//! A Pod's data follows it, with real kubelets and the real sidecars.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{LONG_PATIENCE, until_machines};
use capkv_lab::csi::{lacks_sidecars, sidecar};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::process::{Daemon, command, run};
use capkv_lab::stand_in::pods::WEB_IMAGE;
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::stand_in::volumes::VOLUME_CLAIM;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::{eventually, within};
use serde_json::{Value, json};

use crate::home;

capkv_lab::tests![data_follows_its_pod needs lacks_sidecars()];

/// Writes 8 MiB once, and serves only if they are whole.
const SCRIPT: &str = "cd /data; [ -e sum ] || { head -c 8M /dev/urandom >file; sha256sum file >sum; sync; }; \
                      sha256sum -c --quiet sum && exec serve 8080";

struct Workload<'a> {
    tenant: &'a Tenant,
    api: Api,
}

impl Workload<'_> {
    async fn claim(&self, name: &str, size: &str, more: Value) -> Result<Value> {
        let spec = json!({ "accessModes": ["ReadWriteOnce"], "storageClassName": "xfs", "resources": { "requests": { "storage": size } } });
        self.api
            .create(VOLUME_CLAIM, name, json!({ "spec": merged(spec, more) }))
            .await
    }

    /// Runs a Pod of the claim's name on this Node, and returns the checksum that it found.
    async fn read_on(&self, claim: &str, node: &str) -> Result<String> {
        self.tenant
            .kubectl(&format!("delete pod {claim} --ignore-not-found"))
            .await?;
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
        self.api.create(POD, claim, json!({ "spec": spec })).await?;
        self.checksum(claim).await
    }

    async fn checksum(&self, pod: &str) -> Result<String> {
        within(LONG_PATIENCE, async || {
            let events = self.tenant.kubectl("events --types=Warning").await?;
            ensure!(
                is_ready(&self.api.get(POD, pod).await?),
                "{pod} is not ready: {events}"
            );
            self.tenant
                .kubectl(&format!("exec {pod} -- sha256sum /data/file"))
                .await
        })
        .await
    }

    async fn mebibytes(&self, pod: &str) -> Result<u64> {
        let table = self
            .tenant
            .kubectl(&format!("exec {pod} -- df -m --output=size /data"))
            .await?;
        Ok(table.split_whitespace().last().context("no size")?.parse()?)
    }
}

async fn data_follows_its_pod() -> Result<()> {
    let plane = home().await?;
    let (_storage, api) = (Storage::start(plane).await?, plane.namespace("storage").await?);
    let tenant = full::create(plane, &api, "c", "--flavor persistent-storage-csi", 2, &[]).await?;
    let policy = json!({ "spec": { "csiVolumes": { "deletionPolicy": "Delete" } } });
    api.patch(KV_CLUSTER, "c", policy).await?;
    run(capkv_lab::plane::kubectl(&tenant.kubeconfig, "apply -f").args(sidecar("crds"))).await?;
    let controller = sidecar("snapshot-controller").context("no folder")?;
    let _snapshots = Daemon::start(
        "snapshot-controller",
        &mut command(controller, &format!("--kubeconfig={}", tenant.kubeconfig)),
    )?;
    // A tenant may make classes of its own. Here ext4 could not grow, since root lacks a capability for that.
    let xfs = json!({
        "provisioner": "csi.kubevirt.io", "parameters": { "csi.storage.k8s.io/fstype": "xfs" },
        "allowVolumeExpansion": true, "volumeBindingMode": "WaitForFirstConsumer",
    });
    tenant.api.create(STORAGE_CLASS, "xfs", xfs).await?;
    let workers = async || api.list(MACHINE, "!cluster.x-k8s.io/control-plane").await;
    let (machines, pods) = (
        workers().await?,
        Workload {
            tenant: &tenant,
            api: tenant.api.within("default"),
        },
    );
    let [first, second] = [name(&machines[0]), name(&machines[1])];

    pods.claim("data", "320Mi", json!({})).await?;
    let written = step("Write to a new claim ", async {
        pods.claim("usual", "64Mi", json!({ "storageClassName": null }))
            .await?;
        let (written, _) = tokio::try_join!(pods.read_on("data", first), pods.read_on("usual", first))?;
        Ok((written, tenant.kubectl("get pvc").await?))
    })
    .await?;
    let is_same = |found: String| {
        ensure!(found == written, "{found} is not {written}");
        Ok(((), String::new()))
    };
    step("Move the Pod to another Node ", async {
        is_same(pods.read_on("data", second).await?)
    })
    .await?;

    step("Restart its VM ", async {
        let container = |pod: &Value| pod["status"]["containerStatuses"][0]["containerID"].clone();
        let before = container(&pods.api.get(POD, "data").await?);
        api.delete(VMI, second).await?;
        within(LONG_PATIENCE, || {
            pods.api
                .until(POD, "data", |pod| container(pod) != before && is_ready(pod))
        })
        .await?;
        is_same(pods.checksum("data").await?)
    })
    .await?;

    let third = step("Replace its Machine ", async {
        api.delete(MACHINE, second).await?;
        until_machines(&api, "c", 3, &machines[1..]).await?;
        let new = workers()
            .await?
            .into_iter()
            .find(|machine| name(machine) != first)
            .context("no new Machine")?;
        is_same(pods.read_on("data", name(&new)).await?)?;
        Ok((name(&new).to_owned(), String::new()))
    })
    .await?;

    step("Expand the claim ", async {
        let (before, size) = (pods.mebibytes("data").await?, json!({ "storage": "420Mi" }));
        pods.api
            .patch(
                VOLUME_CLAIM,
                "data",
                json!({ "spec": { "resources": { "requests": size } } }),
            )
            .await?;
        within(LONG_PATIENCE, || {
            pods.api
                .until(VOLUME_CLAIM, "data", |claim| claim["status"]["capacity"] == size)
        })
        .await?;
        ensure!(pods.mebibytes("data").await? >= before + 100);
        is_same(pods.checksum("data").await?)
    })
    .await?;

    step("Restore a snapshot, and clone the claim ", async {
        tenant.api.until_exists(SNAPSHOT_CLASS, "kubevirt").await?;
        pods.api
            .create(
                SNAPSHOT,
                "s",
                json!({ "spec": { "source": { "persistentVolumeClaimName": "data" } } }),
            )
            .await?;
        within(LONG_PATIENCE, || {
            pods.api
                .until(SNAPSHOT, "s", |snapshot| snapshot["status"]["readyToUse"] == true)
        })
        .await?;
        let snapshot =
            json!({ "apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "s" });
        pods.claim("restored", "420Mi", json!({ "dataSource": snapshot }))
            .await?;
        pods.claim(
            "clone",
            "420Mi",
            json!({ "dataSource": { "kind": "PersistentVolumeClaim", "name": "data" } }),
        )
        .await?;
        let (restored, clone) =
            tokio::try_join!(pods.read_on("restored", first), pods.read_on("clone", &third))?;
        is_same(restored).and(is_same(clone))
    })
    .await?;

    step("Ask for more than the infra quota, and delete a claim ", async {
        let volumes = format!("{CLUSTER_NAME}=c,!kubevirt.io/created-by");
        api.create(
            QUOTA,
            "storage",
            json!({ "spec": { "hard": { "requests.storage": "5Gi" } } }),
        )
        .await?;
        api.until(QUOTA, "storage", |quota| quota["status"]["used"].is_object())
            .await?;
        pods.claim("huge", "6Gi", json!({})).await?;
        let told = tokio::select! {
            found = pods.read_on("huge", first) => anyhow::bail!("it got {found:?}"),
            told = pods.api.until_event("huge", "ProvisioningFailed") => told?,
        };
        ensure!(told.contains("exceeded quota"), "{told}");
        tenant.kubectl("delete pod,pvc huge clone").await?;
        eventually(async || {
            let left = api.list(DATA_VOLUME, &volumes).await?;
            ensure!(left.len() == 3, "{} volumes are left", left.len());
            Ok(((), told.clone()))
        })
        .await
    })
    .await?;

    demo::delete_cluster(plane, &api, "c").await?;
    api.until_none(&[DATA_VOLUME, SNAPSHOT, RESOURCE_SET], "").await
}
