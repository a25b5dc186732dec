//! A Pod's data follows it, with real kubelets and the real sidecars.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::until_machines;
use capkv_lab::csi::{Workload, lacks_sidecars};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::wait::eventually;
use serde_json::json;

use crate::home;

capkv_lab::tests![data_follows_its_pod needs lacks_sidecars()];

async fn data_follows_its_pod() -> Result<()> {
    let plane = home().await?;
    let (_storage, api) = (Storage::start(plane).await?, plane.namespace("storage").await?);
    let tenant = full::create(plane, &api, "c", "--flavor persistent-storage-csi", 2, &[]).await?;
    let policy = json!({ "spec": { "csiVolumes": { "deletionPolicy": "Delete" } } });
    api.patch(KV_CLUSTER, "c", policy).await?;
    let pods = Workload::new(&tenant);
    let _snapshots = pods.install_snapshots().await?;
    // Here ext4 could not grow, since root lacks a capability for that.
    pods.class("xfs", json!({ "csi.storage.k8s.io/fstype": "xfs" }))
        .await?;
    let workers = async || api.list(MACHINE, "!cluster.x-k8s.io/control-plane").await;
    let machines = workers().await?;
    let [first, second] = [name(&machines[0]), name(&machines[1])];

    pods.claim("data", Some("xfs"), 320).await?;
    let written = step("Write to a new claim ", async {
        pods.claim("usual", None, 64).await?;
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
        is_same(pods.restart_vm("data", &api, second).await?)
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
        is_same(pods.expand("data", 320, 420).await?)
    })
    .await?;

    step("Restore a snapshot, and clone the claim ", async {
        let [restored, clone] = pods.restore_and_clone("data", [first, &third]).await?;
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
        pods.claim("huge", Some("xfs"), 6144).await?;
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
