//! What the command says of a tenant's volumes.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::csi::{EXT4, SMALL, Stage, Wanted};
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::stand_in::storage::{IMMEDIATE_CLASS, WAITING_CLASS};
use capkv_lab::stand_in::volumes::VOLUME;
use serde_json::json;

use crate::support::command::*;
use crate::support::fixtures::*;

capkv_lab::tests![volumes_are_shown_and_classes_checked];

/// One API server is the management cluster, the infra cluster and the tenant.
async fn volumes_are_shown_and_classes_checked() -> Result<()> {
    let stage = Stage::start().await?;
    let (plane, site) = (&stage.plane, stage.site().await?);
    plane.install(&CLUSTER_API).await?;
    plane.namespace(PROVIDER_NAMESPACE).await?;
    for part in ["config/crd", "config/provider"] {
        plane.apply_kustomization(part, PROVIDER_NAMESPACE).await?;
    }
    let (_provider, api, driver) = (
        provider(plane, "").await?,
        &site.api,
        site.controller("", &[]).await?,
    );
    ready_cluster(api, json!({})).await?;
    machine(api, "m", with_disk(None)).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        plane.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    let volume = driver.csi.create("pvc-1", SMALL).await?;
    driver.csi.attach(&volume, "m", EXT4).await?;
    driver
        .csi
        .create(
            "pvc-2",
            Wanted {
                parameters: &[("infraStorageClassName", WAITING_CLASS)],
                ..SMALL
            },
        )
        .await?;
    let spec = json!({
        "accessModes": ["ReadWriteOnce"], "capacity": { "storage": "64Mi" }, "claimRef": { "namespace": "shop", "name": "data" },
        "csi": { "driver": "csi.kubevirt.io", "volumeHandle": "pvc-1" },
    });
    plane.api.create(VOLUME, "pvc-1", json!({ "spec": spec })).await?;

    let status = run(plane, api, "status c").await?;
    status.assert(
        0,
        "/pvc-1  Ready  64Mi, for shop/data, on VM m, outlives the cluster",
    );
    let policy = json!({ "spec": { "csiVolumes": { "deletionPolicy": "Delete" } } });
    api.patch(KV_CLUSTER, "c", policy).await?;
    run(plane, api, "status c")
        .await?
        .assert(0, "on VM m, deleted with the cluster");
    status.assert(0, "/pvc-2  Not ready: PendingPopulation");
    run(plane, api, "status --host host").await?.assert(
        0,
        "cannot migrate while it has pvc-1, whose infra claim is not ReadWriteMany",
    );

    let doctor = async || run(plane, api, "doctor -o json").await?.json();
    assert_finds(&doctor().await?, "storage", "Passed", &[]);
    plane
        .api
        .create(STORAGE_CLASS, "fixed", json!({ "provisioner": "lab.test/files" }))
        .await?;
    for (name, infra) in [
        ("good", IMMEDIATE_CLASS),
        ("typo", "imediate"),
        ("usual", ""),
        ("small", "fixed"),
    ] {
        let parameters = json!({ "infraStorageClassName": infra });
        let class = json!({ "provisioner": "csi.kubevirt.io", "parameters": parameters, "allowVolumeExpansion": true });
        plane.api.create(STORAGE_CLASS, name, class).await?;
    }
    api.patch(
        KV_CLUSTER,
        "c",
        json!({ "spec": { "csiVolumes": { "matchLabels": { "a": "b" } } } }),
    )
    .await?;
    let report = doctor().await?;
    assert_finds(
        &report,
        "storage",
        "Failed",
        &["StorageClass typo", "no StorageClass imediate"],
    );
    assert_finds(
        &report,
        "storage",
        "Failed",
        &["StorageClass usual", "no default"],
    );
    assert_finds(
        &report,
        "storage",
        "Warning",
        &["StorageClass small", "cannot grow"],
    );
    assert_finds(
        &report,
        "storage",
        "Warning",
        &["does not select its volume pvc-1"],
    );
    assert_eq!(
        items(&report["findings"])
            .iter()
            .filter(|finding| finding["check"] == "storage")
            .count(),
        4
    );
    Ok(())
}
