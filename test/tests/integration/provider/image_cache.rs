//! Node images that are imported once. The tests play CDI's importer.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::production::{CACHED_IMAGE, until_one_import};
use capkv_lab::stand_in::cluster_api::part_of;
use capkv_lab::vm_specs;
use capkv_lab::wait::eventually;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::capacity::machine_template;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

in_both_layouts![
    twenty_machines_cause_one_import_which_goes_with_its_last_user,
    references_to_one_digest_cause_one_import,
    a_new_size_or_a_corrected_reference_repeats_only_a_failed_import,
];

/// A patch for a VM's spec.
fn importing(image: &str, size: &str) -> Value {
    let mut vm = vm_specs::data_volume("ReadWriteOnce");
    let storage =
        json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": size } } });
    vm["dataVolumeTemplates"][0]["spec"] =
        json!({ "source": { "registry": { "url": format!("docker://{image}") } }, "storage": storage });
    vm
}

/// A machine that finds no host, so that its VM costs the lab little.
fn parked(image: &str, size: &str) -> Value {
    let nowhere = json!({ "template": { "spec": { "nodeSelector": { "host": "none" } } } });
    with_vm(merged(importing(image, size), nowhere))
}

/// The entry that a machine's disk is cloned from.
async fn until_cloned(infra: &Api, machine: &str) -> Result<String> {
    let vm = infra.until_exists(VM, machine).await?;
    Ok(text(&vm["spec"]["dataVolumeTemplates"][0]["spec"]["source"]["pvc"]["name"]).to_owned())
}

async fn fail(infra: &Api, entry: &str) -> Result<Value> {
    let failing = json!({ "type": "Running", "status": "False", "reason": "ImagePullFailed", "message": "no such tag" });
    let status = json!({ "phase": "ImportInProgress", "conditions": [failing] });
    infra.patch_status(DATA_VOLUME, entry, status).await
}

async fn fill(infra: &Api, entry: &str) -> Result<Value> {
    let status = json!({ "phase": "Succeeded", "conditions": null });
    infra.patch_status(DATA_VOLUME, entry, status).await
}

async fn until_cached(infra: &Api, image: &str) -> Result<String> {
    eventually(async || {
        let images = infra.list(DATA_VOLUME, CACHED_IMAGE).await?;
        let found = images
            .iter()
            .find(|found| text(&found["spec"]["source"]["registry"]["url"]).ends_with(image));
        Ok(name(found.context("it is not in the cache")?).to_owned())
    })
    .await
}

async fn twenty_machines_cause_one_import_which_goes_with_its_last_user(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout
        .ready_cluster(json!({ "spec": { "imageCache": { "size": "2Gi" } } }))
        .await?;
    let owner = json!({ "metadata": part_of(&api.get(CLUSTER, "c").await?) });
    api.create(
        KV_MACHINE_TEMPLATE,
        "t",
        merged(machine_template(importing("node:1", "4Gi")), owner),
    )
    .await?;
    let names = Vec::from_iter((0..20).map(|index| format!("m{index}")));
    let sized = |index: usize| parked("node:1", ["4Gi", "9Gi"][index % 2]);
    try_join_all(
        names
            .iter()
            .enumerate()
            .map(|(index, name)| machine(api, name, sized(index))),
    )
    .await?;

    let image = until_cached(infra, "node:1").await?;
    fail(infra, &image).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m7", "DVImagePullFailed").await?,
        "no such tag",
    );
    ensure!(
        infra.list(VM, "").await?.is_empty(),
        "a VM was made before its image"
    );
    let filled = fill(infra, &image).await?;
    for name in &names {
        api.until_reason(KV_MACHINE, name, "Unschedulable").await?;
    }
    until_one_import(infra).await?;

    // An image goes with its last machine, unless a template refers to it, as for a pool at zero.
    machine(api, "other", with_vm(importing("node:2", "4Gi"))).await?;
    let other = until_cached(infra, "node:2").await?;
    try_join_all(names.iter().map(|name| api.delete(KV_MACHINE, name))).await?;
    try_join_all(names.iter().map(|name| api.until_gone(KV_MACHINE, name))).await?;
    api.delete(KV_MACHINE, "other").await?;
    infra.until_gone(DATA_VOLUME, &other).await?;
    assert_eq!(uid(&infra.get(DATA_VOLUME, &image).await?), uid(&filled));

    // Another cluster's use keeps it, and so does anybody's clone.
    machine(api, "shared", with_vm(importing("node:3", "4Gi"))).await?;
    let (shared, neighbour) = (
        until_cached(infra, "node:3").await?,
        "image-user.capk.cluster.x-k8s.io/0",
    );
    infra
        .patch(
            DATA_VOLUME,
            &shared,
            json!({ "metadata": { "labels": { neighbour: "d" } } }),
        )
        .await?;
    let mut clone = importing("", "4Gi")["dataVolumeTemplates"][0]["spec"].take();
    clone["source"] = json!({ "pvc": { "namespace": infra.namespace, "name": image } });
    infra
        .create(DATA_VOLUME, "clone", json!({ "spec": clone }))
        .await?;
    api.delete(KV_MACHINE, "shared").await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        text(&condition(cluster, "Ready")["message"]).contains("the clones of")
    })
    .await?;
    assert!(!is_deleting(&infra.get(DATA_VOLUME, &image).await?));
    infra
        .patch_status(DATA_VOLUME, "clone", json!({ "phase": "Succeeded" }))
        .await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    let left = infra.list(DATA_VOLUME, CACHED_IMAGE).await?;
    assert_eq!(Vec::from_iter(left.iter().map(name)), [shared]);
    let labels = left[0]["metadata"]["labels"].as_object().context("no labels")?;
    assert_eq!(Vec::from_iter(labels.keys()), [CACHED_IMAGE, neighbour]);
    Ok(())
}

async fn references_to_one_digest_cause_one_import(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout
        .ready_cluster(json!({ "spec": { "imageCache": {} } }))
        .await?;
    let digest = format!("@sha256:{}", "a".repeat(64));
    let machines = [
        ("tagged", "node:1"),
        ("retagged", "node:2"),
        ("mirrored", "mirror.test:5000/node:1"),
    ];
    try_join_all(
        machines.map(|(name, image)| machine(api, name, parked(&format!("{image}{digest}"), "4Gi"))),
    )
    .await?;
    let entry = until_cached(infra, &format!("node{digest}")).await?;
    for (name, _) in machines {
        api.until_reason(KV_MACHINE, name, "DVPending").await?;
    }
    fill(infra, &entry).await?;
    machine(api, "larger", parked(&format!("other{digest}"), "9Gi")).await?;
    for name in ["tagged", "retagged", "mirrored", "larger"] {
        assert_eq!(until_cloned(infra, name).await?, entry);
    }
    until_one_import(infra).await.map(drop)
}

async fn a_new_size_or_a_corrected_reference_repeats_only_a_failed_import(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let room = |size: &str| json!({ "spec": { "imageCache": { "size": size } } });
    layout.ready_cluster(room("1Gi")).await?;
    machine(api, "first", parked("node:1", "4Gi")).await?;
    let too_small = until_cached(infra, "node:1").await?;
    fail(infra, &too_small).await?;
    api.patch(KV_CLUSTER, "c", room("2Gi")).await?;
    infra.until_gone(DATA_VOLUME, &too_small).await?;
    let tagged = until_cached(infra, "node:1").await?;
    fill(infra, &tagged).await?;
    assert_eq!(until_cloned(infra, "first").await?, tagged);

    // The tag may have moved since.
    api.patch(KV_CLUSTER, "c", room("3Gi")).await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        condition(cluster, "Ready")["observedGeneration"] == cluster["metadata"]["generation"]
    })
    .await?;
    machine(api, "second", parked("node:1", "4Gi")).await?;
    assert_eq!(until_cloned(infra, "second").await?, tagged);

    let [wrong, right] = ["typo", "node"].map(|name| format!("{name}@sha256:{}", "a".repeat(64)));
    machine(api, "wrong", parked(&wrong, "4Gi")).await?;
    let stuck = until_cached(infra, &wrong).await?;
    assert_eq!(
        fail(infra, &stuck).await?["spec"]["storage"]["resources"]["requests"]["storage"],
        "3Gi"
    );
    machine(api, "right", parked(&right, "4Gi")).await?;
    let corrected = until_cached(infra, &right).await?;
    fill(infra, &corrected).await?;
    for name in ["right", "wrong"] {
        assert_eq!(until_cloned(infra, name).await?, corrected);
    }
    infra.until_gone(DATA_VOLUME, &stuck).await
}
