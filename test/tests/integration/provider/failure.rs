//! VMs that are dead, sick or slow.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::kubevirt::steer::{self, Ending};
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

in_both_layouts![
    a_terminal_label_asks_for_remediation_while_it_is_there,
    a_vm_that_ran_once_and_ended_is_dead,
    an_import_shows_its_progress_and_is_waited_for,
    a_sick_vm_is_restarted_twice_and_then_handed_back,
    a_container_disk_is_handed_back_unrestarted,
];

async fn remediate(api: &Api, spec: Value) -> Result<()> {
    let owner = owned_by(&api.get(MACHINE, "m").await?);
    api.create(
        KV_REMEDIATION,
        "m",
        json!({ "metadata": { "ownerReferences": owner }, "spec": spec }),
    )
    .await
    .map(drop)
}

async fn a_terminal_label_asks_for_remediation_while_it_is_there(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    let label = |value: Option<&str>| json!({ "metadata": { "labels": { "capk.cluster.x-k8s.io/vm-is-terminal": value } } });
    for kind in [VM, VMI] {
        infra.patch(kind, "m", label(Some("bad-disk"))).await?;
        assert_explains(
            &api.until_reason(KV_MACHINE, "m", "VMTerminal").await?,
            "bad-disk",
        );
        api.until(MACHINE, "m", |machine| remediation_request(machine).is_string())
            .await?;
        infra.patch(kind, "m", label(None)).await?;
        api.until_reason(KV_MACHINE, "m", "Ready").await?;
        api.until(MACHINE, "m", |machine| remediation_request(machine).is_null())
            .await?;
    }
    api.annotate(MACHINE, "m", "cluster.x-k8s.io/remediate-machine", Some(""))
        .await?;
    poke(api, "m").await?;
    assert_eq!(remediation_request(&api.get(MACHINE, "m").await?), "");
    Ok(())
}

async fn a_vm_that_ran_once_and_ended_is_dead(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", with_vm(json!({ "runStrategy": "Once" }))).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    steer::end_guest(infra, "m", Ending::Crash).await?;
    api.until_reason(KV_MACHINE, "m", "VMTerminal").await?;
    api.until(MACHINE, "m", |machine| remediation_request(machine).is_string())
        .await
        .map(drop)
}

async fn an_import_shows_its_progress_and_is_waited_for(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let volume = json!({ "metadata": { "labels": { "kubevirt.io/created-by": "1" } }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
    infra.create(DATA_VOLUME, "m-root", volume).await?;
    machine(api, "m", with_disk(Some("ReadWriteOnce"))).await?;
    let stuck = |reason| json!([{ "type": "Running", "status": "False", "reason": reason, "message": "no such image" }]);
    for (status, reason, detail) in [
        (json!({ "phase": "Pending" }), "DVPending", "m-root"),
        (
            json!({ "phase": "ImportScheduled", "conditions": stuck("ImagePullFailed") }),
            "DVImagePullFailed",
            "no such image",
        ),
        (
            json!({ "phase": "ImportInProgress", "conditions": stuck("Error") }),
            "DVFailed",
            "no such image",
        ),
        (
            json!({ "progress": "41.5%", "conditions": null }),
            "DVNotReady",
            "ImportInProgress, 41.5%",
        ),
        (json!({ "phase": "Succeeded" }), "Ready", ""),
    ] {
        infra.patch_status(DATA_VOLUME, "m-root", status).await?;
        assert_explains(&api.until_reason(KV_MACHINE, "m", reason).await?, detail);
        assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    }
    Ok(())
}

async fn a_sick_vm_is_restarted_twice_and_then_handed_back(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", with_disk(Some("ReadWriteOnce"))).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let (vm, mut vmi) = (infra.identities(&[VM]).await?, infra.get(VMI, "m").await?);
    remediate(api, json!({ "retryLimit": 2, "timeoutSeconds": 3600 })).await?;
    for count in [1, 2] {
        vmi = until_restarted(infra, &vmi).await?;
        api.until(KV_REMEDIATION, "m", |remediation| {
            remediation["status"]["retryCount"] == count
        })
        .await?;
        assert!(condition(&api.get(MACHINE, "m").await?, "OwnerRemediated").is_null());
        api.patch_status(
            KV_REMEDIATION,
            "m",
            json!({ "lastRemediated": "2026-01-01T00:00:00Z" }),
        )
        .await?;
    }
    api.until_condition(MACHINE, "m", "OwnerRemediated", "WaitingForRemediation")
        .await?;
    api.until_reason(KV_REMEDIATION, "m", "HandedBack").await?;
    assert_eq!(
        (infra.identities(&[VM]).await?, uid(&infra.get(VMI, "m").await?)),
        (vm, uid(&vmi))
    );
    Ok(())
}

async fn a_container_disk_is_handed_back_unrestarted(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", with_disk(None)).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let before = infra.identities(&[VMI]).await?;
    remediate(api, json!({})).await?;
    assert_explains(
        &api.until_reason(KV_REMEDIATION, "m", "HandedBack").await?,
        "wipe",
    );
    assert_eq!(infra.identities(&[VMI]).await?, before);
    Ok(())
}
