//! Nothing is destroyed that should stay, and nothing stays that should go.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::process::Signal;
use serde_json::json;

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    every_kind_of_pause_holds_back_deletion,
    a_foreign_vm_is_named_and_left,
    only_a_new_machine_that_vanishes_takes_its_vm_along,
    a_new_leader_waits_for_what_the_old_one_may_have_sent,
    another_namespace_is_refused,
];
in_both_layouts![
    a_creation_that_arrives_late_is_undone,
    deletion_holds_until_the_vm_is_gone,
    deletion_needs_neither_owner_nor_cluster,
    shared_user_data_goes_with_its_last_vm,
    a_pause_holds_back_creation,
    a_foreign_secret_is_named_and_left,
    a_lost_vm_is_not_made_again,
];

async fn deletion_holds_until_the_vm_is_gone(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    hold(infra, VMI, "m", true).await?;
    api.delete(KV_MACHINE, "m").await?;
    api.until_reason(KV_MACHINE, "m", "Deleting").await?;
    infra.until(VMI, "m", is_deleting).await?;
    poke(api, "m").await?;
    infra.get(SECRET, "m-userdata").await?;
    hold(infra, VMI, "m", false).await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(
        (
            infra.find(VM, "m").await?,
            infra.find(SECRET, "m-userdata").await?
        ),
        (None, None)
    );
    Ok(())
}

async fn deletion_needs_neither_owner_nor_cluster(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    api.delete(SECRET, "m").await?;
    api.delete(CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    api.delete(MACHINE, "m").await?;
    api.until_gone(KV_MACHINE, "m").await?;
    for kind in [VM, VMI, SECRET, SERVICE] {
        assert!(
            infra.list(kind, CLUSTER_NAME).await?.is_empty(),
            "a {} is left",
            kind.name
        );
    }
    Ok(())
}

async fn shared_user_data_goes_with_its_last_vm(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    api.create_secret("shared", "value", USER_DATA).await?;
    for name in ["a", "b", "c"] {
        machine_with(api, name, json!({ "dataSecretName": "shared" }), json!({})).await?;
        api.until_reason(KV_MACHINE, name, "Ready").await?;
    }
    api.delete(KV_MACHINE, "a").await?;
    api.until_gone(KV_MACHINE, "a").await?;
    infra.get(SECRET, "shared-userdata").await?;
    tokio::try_join!(api.delete(KV_MACHINE, "b"), api.delete(KV_MACHINE, "c"))?;
    tokio::try_join!(api.until_gone(KV_MACHINE, "b"), api.until_gone(KV_MACHINE, "c"))?;
    assert_eq!(infra.find(SECRET, "shared-userdata").await?, None);
    Ok(())
}

async fn a_pause_holds_back_creation(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let annotated = |value| json!({ "metadata": { "annotations": { "cluster.x-k8s.io/paused": value } } });
    machine(api, "m", annotated(Some(""))).await?;
    api.until(KV_MACHINE, "m", is_seen_paused).await?;
    assert_eq!(infra.find(VM, "m").await?, None);
    api.patch(KV_MACHINE, "m", annotated(None)).await?;
    assert_eq!(
        condition(&api.until_reason(KV_MACHINE, "m", "Ready").await?, "Paused")["status"],
        "False"
    );
    Ok(())
}

async fn every_kind_of_pause_holds_back_deletion() -> Result<()> {
    let annotated = |key: &str| json!({ "metadata": { "annotations": { key: "" } } });
    for (kind, name, pause) in [
        (CLUSTER, "c", json!({ "spec": { "paused": true } })),
        (KV_MACHINE, "m", annotated("cluster.x-k8s.io/paused")),
        (
            KV_MACHINE,
            "m",
            annotated("clusterctl.cluster.x-k8s.io/delete-for-move"),
        ),
    ] {
        let api = namespace().await?;
        ready_cluster(&api, json!({})).await?;
        ready_machine(&api, "m").await?;
        api.patch(kind, name, pause).await?;
        api.delete(KV_MACHINE, "m").await?;
        api.until(KV_MACHINE, "m", is_seen_paused).await?;
        assert!(!is_deleting(&api.get(VM, "m").await?));
    }
    Ok(())
}

async fn a_foreign_vm_is_named_and_left() -> Result<()> {
    let namesake = json!({
        "capk.cluster.x-k8s.io/kubevirt-machine-name": "m",
        "capk.cluster.x-k8s.io/kubevirt-machine-namespace": "elsewhere",
    });
    for labels in [json!({}), namesake] {
        let api = namespace().await?;
        ready_cluster(&api, json!({})).await?;
        let foreign = api
            .create(
                VM,
                "m",
                json!({ "metadata": { "labels": labels }, "spec": vm_spec() }),
            )
            .await?;
        machine(&api, "m", json!({})).await?;
        assert_explains(
            &api.until_reason(KV_MACHINE, "m", "VMNameConflict").await?,
            &format!("{}/m", api.namespace),
        );
        api.delete(KV_MACHINE, "m").await?;
        api.until_gone(KV_MACHINE, "m").await?;
        let vm = api.get(VM, "m").await?;
        assert!(uid(&vm) == uid(&foreign) && !is_deleting(&vm) && vm["spec"] == foreign["spec"]);
        assert_eq!(api.find(SECRET, "m-userdata").await?, None);
    }
    Ok(())
}

async fn a_foreign_secret_is_named_and_left(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let foreign = infra.create_secret("m-userdata", "userdata", "theirs").await?;
    machine(api, "m", json!({})).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "UserDataNameConflict").await?,
        "m-userdata",
    );
    assert_eq!(infra.find(VM, "m").await?, None);
    api.delete(KV_MACHINE, "m").await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.get(SECRET, "m-userdata").await?, foreign);
    Ok(())
}

async fn a_lost_vm_is_not_made_again(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    infra.delete(VM, "m").await?;
    api.until_reason(KV_MACHINE, "m", "VMNotFound").await?;
    api.until(MACHINE, "m", |machine| remediation_request(machine).is_string())
        .await?;
    poke(api, "m").await?;
    assert_eq!(infra.find(VM, "m").await?, None);
    Ok(())
}

async fn another_namespace_is_refused() -> Result<()> {
    let (api, other) = (namespace().await?, namespace().await?);
    ready_cluster(&api, json!({})).await?;
    let elsewhere =
        json!({ "spec": { "virtualMachineTemplate": { "metadata": { "namespace": other.namespace } } } });
    machine(&api, "m", elsewhere).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "NamespaceNotAllowed").await?,
        "--allow-cross-namespace",
    );
    assert_eq!(
        (
            other.find(VM, "m").await?,
            other.find(SECRET, "m-userdata").await?
        ),
        (None, None)
    );
    Ok(())
}

async fn a_creation_that_arrives_late_is_undone(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let mut requests = Vec::new();
    for name in ["anothers", "late"] {
        ready_machine(api, name).await?;
        let vm = infra.get(VM, name).await?;
        let metadata =
            json!({ "labels": vm["metadata"]["labels"], "annotations": vm["metadata"]["annotations"] });
        requests.push(json!({ "metadata": metadata, "spec": merged(vm["spec"].clone(), json!({ "runStrategy": "Halted" })) }));
        api.delete(KV_MACHINE, name).await?;
        api.until_gone(KV_MACHINE, name).await?;
    }
    let for_a_namesake =
        json!({ "metadata": { "annotations": { "capk.cluster.x-k8s.io/made-for": "another" } } });
    infra
        .create(VM, "anothers", merged(requests[0].take(), for_a_namesake))
        .await?;
    infra.create(VM, "late", requests[1].take()).await?;
    infra.until_gone(VM, "late").await?;
    assert!(!is_deleting(&infra.get(VM, "anothers").await?));
    Ok(())
}

async fn a_new_leader_waits_for_what_the_old_one_may_have_sent() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let arguments = format!("--namespace={}", api.namespace);
    let old = provider(plane, &arguments).await?;
    ready_cluster(&api, json!({})).await?;
    machine_with(&api, "m", json!({ "dataSecretName": "m" }), json!({})).await?;
    api.until_reason(KV_MACHINE, "m", "WaitingForBootstrapData")
        .await?;
    drop(old);

    api.delete(KV_MACHINE, "m").await?;
    let _new = provider(plane, &arguments).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "Deleting").await?,
        "on its way",
    );
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/cluster-namespace": api.namespace });
    api.create(SECRET, "m-userdata", json!({ "metadata": { "labels": labels } }))
        .await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(api.find(SECRET, "m-userdata").await?, None);
    Ok(())
}

/// As when a deletion that had already begun overtakes the finalizer.
async fn only_a_new_machine_that_vanishes_takes_its_vm_along() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let provider = provider(plane, &format!("--namespace={}", api.namespace)).await?;
    ready_cluster(&api, json!({})).await?;
    ready_machine(&api, "grown").await?;
    machine(&api, "new", with_vm(json!({ "runStrategy": "Halted" }))).await?;
    api.until_exists(VM, "new").await?;

    provider.signal(Signal::STOP)?;
    for name in ["grown", "new"] {
        api.patch(KV_MACHINE, name, json!({ "metadata": { "finalizers": null } }))
            .await?;
        api.delete(KV_MACHINE, name).await?;
    }
    provider.signal(Signal::CONT)?;
    api.until_gone(VM, "new").await?;
    api.until_gone(SECRET, "new-userdata").await?;
    assert!(!is_deleting(&api.get(VM, "grown").await?));
    api.get(SECRET, "grown-userdata").await.map(drop)
}
