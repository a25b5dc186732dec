//! A mistake in a new template, version or image shows before it has spread.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::cluster_api::part_of;
use capkv_lab::vm_specs;
use serde_json::json;

use super::capacity::machine_template;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![an_image_without_the_version_is_told_of_and_can_stop_a_roll];
in_both_layouts![a_template_is_tried_before_any_machine_is_made];

async fn a_template_is_tried_before_any_machine_is_made(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let told = async |name, reason| {
        api.until_condition(KV_MACHINE_TEMPLATE, name, "VMAccepted", reason)
            .await
    };
    api.create(KV_MACHINE_TEMPLATE, "right", machine_template(json!({})))
        .await?;
    told(
        "right",
        if layout.secret.is_null() {
            "VMAccepted"
        } else {
            "VMNotTried"
        },
    )
    .await?;
    layout.ready_cluster(json!({})).await?;
    let owner = json!({ "metadata": part_of(&api.get(CLUSTER, "c").await?) });
    api.patch(KV_MACHINE_TEMPLATE, "right", owner.clone()).await?;
    assert!(told("right", "VMAccepted").await?.contains(&infra.namespace));

    let typo = json!({ "runStratgy": "Always" });
    let no_network = vm_specs::instance(
        json!({ "domain": { "devices": { "interfaces": [{ "name": "lan", "bridge": {} }] } } }),
    );
    for (name, vm, words) in [
        ("typo", &typo, "runStratgy"),
        ("no-network", &no_network, "lan"),
        ("empty", &json!({ "template": null }), "is missing"),
    ] {
        api.create(
            KV_MACHINE_TEMPLATE,
            name,
            merged(machine_template(vm.clone()), owner.clone()),
        )
        .await?;
        let message = told(name, "InvalidVMTemplate").await?;
        ensure!(message.contains(words), "{message}");
    }
    api.until_event("typo", "InvalidVMTemplate").await?;
    let class = json!({ "apiVersion": CLUSTER.api_version, "kind": "ClusterClass", "name": "class", "uid": uid(&api.get(CLUSTER, "c").await?) });
    api.patch(
        KV_MACHINE_TEMPLATE,
        "empty",
        json!({ "metadata": { "ownerReferences": [class] } }),
    )
    .await?;
    api.until(KV_MACHINE_TEMPLATE, "empty", |template| {
        condition(template, "VMAccepted").is_null()
    })
    .await?;
    ensure!(infra.list(VM, "").await?.is_empty(), "a dry run made a VM");

    machine(api, "m", with_vm(typo)).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "VMCreateFailed").await?,
        "then delete this Machine",
    );
    Ok(())
}

async fn an_image_without_the_version_is_told_of_and_can_stop_a_roll() -> Result<()> {
    let api = namespace().await?;
    let tenant = join_tenant(&api).await?;
    ready_cluster(&api, json!({})).await?;
    let add = async |version: &str, image: &str| {
        let name = unique("node");
        machine_with(
            &api,
            &name,
            json!({ "dataSecretName": name }),
            with_vm(vm_specs::container_disk(image)),
        )
        .await?;
        api.patch(MACHINE, &name, json!({ "spec": { "version": version } }))
            .await?;
        api.create_secret(&name, "value", USER_DATA).await?;
        anyhow::Ok(name)
    };
    let (old, new) = (vm_specs::NODE_IMAGE, "localhost/lab/next:1");
    let first = add("v1.35.0", old).await?;
    tenant
        .api
        .create(
            NODE,
            &first,
            json!({ "status": { "nodeInfo": { "kubeletVersion": "v1.34.3" } } }),
        )
        .await?;
    let message = api
        .until_condition(KV_MACHINE, &first, "VersionMatches", "VersionMismatch")
        .await?;
    assert!(
        message.contains("v1.35.0") && message.contains("v1.34.3"),
        "{message}"
    );
    api.until_event(&first, "VersionMismatch").await?;
    api.until_reason(KV_MACHINE, &add("v1.35.0", old).await?, "Ready")
        .await?;

    api.patch(
        KV_CLUSTER,
        "c",
        json!({ "spec": { "stopOnVersionMismatch": true } }),
    )
    .await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        cluster["status"]["observedGeneration"] == cluster["metadata"]["generation"]
    })
    .await?;
    let held = add("v1.35.0", old).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, &held, "VersionMismatch").await?,
        &first,
    );
    for (version, image) in [("v1.35.0", new), ("v1.34.3", old)] {
        api.until_reason(KV_MACHINE, &add(version, image).await?, "Ready")
            .await?;
    }
    assert_eq!(api.find(VM, &held).await?, None);

    tenant
        .api
        .patch_status(
            NODE,
            &first,
            json!({ "nodeInfo": { "kubeletVersion": "v1.35.0" } }),
        )
        .await?;
    api.until_reason(KV_MACHINE, &held, "Ready").await.map(drop)
}
