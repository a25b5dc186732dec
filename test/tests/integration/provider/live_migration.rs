//! A migration's queue, its quota and its handover.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::SPARE_HOST;
use capkv_lab::stand_in::kubevirt::steer::{self, Migration};
use capkv_lab::{launcher, vm_specs};
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    time_in_the_queue_is_reported_and_costs_no_migration,
    a_quota_that_refuses_a_migration_is_named,
    a_machine_stays_ready_through_the_handover,
    a_machine_stays_ready_while_the_old_pod_ends,
];

const EVACUATED: &str = "HostEvacuated";

/// Returns its VMI.
async fn migratable_machine(layout: &Layout, name: &str) -> Result<Value> {
    machine(
        &layout.api,
        name,
        merged(with_vm(vm_specs::masquerade()), with_disk(None)),
    )
    .await?;
    layout.api.until_reason(KV_MACHINE, name, "Ready").await?;
    layout.infra.get(VMI, name).await
}

async fn until_migrated(layout: &Layout, vmi: &Value) -> Result<()> {
    let moved = layout
        .infra
        .until(VMI, name(vmi), |vmi| vmi["status"]["nodeName"] == SPARE_HOST)
        .await?;
    assert_eq!(uid(&moved), uid(vmi));
    let is_settled = |machine: &Value| {
        let annotations = machine["metadata"]["annotations"].to_string();
        is_ready(machine) && condition(machine, EVACUATED).is_null() && !annotations.contains("deadline")
    };
    layout.api.until(KV_MACHINE, name(vmi), is_settled).await?;
    assert!(remediation_request(&layout.api.get(MACHINE, name(vmi)).await?).is_null());
    Ok(())
}

async fn time_in_the_queue_is_reported_and_costs_no_migration() -> Result<()> {
    let layout = Layout::together().await?;
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    layout
        .ready_cluster(json!({ "spec": { "evacuation": { "migrationTimeoutSeconds": 15 } } }))
        .await?;
    for ahead in ["a", "b"] {
        migratable_machine(&layout, ahead).await?;
        hold_migration(infra, ahead).await?;
    }
    let queued = [
        migratable_machine(&layout, "c").await?,
        migratable_machine(&layout, "d").await?,
    ];
    for vmi in &queued {
        launcher::drain(infra_plane, vmi).await?;
    }
    for vmi in &queued {
        let message = api
            .until_condition(KV_MACHINE, name(vmi), EVACUATED, "MigrationNotStarted")
            .await?;
        assert!(message.contains("queue for over 15 seconds"), "{message}");
    }

    for ahead in ["a", "b"] {
        finish_migration(infra, ahead).await?;
    }
    for vmi in &queued {
        until_migrated(&layout, vmi).await?;
    }
    assert_eq!(infra.list(MIGRATION, "").await?.len(), 4);
    assert!(
        api.list(EVENT, "")
            .await?
            .iter()
            .all(|event| event["reason"] != "MigrationTimedOut")
    );
    Ok(())
}

async fn a_quota_that_refuses_a_migration_is_named() -> Result<()> {
    let layout = Layout::together().await?;
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    layout.ready_cluster(json!({})).await?;
    let vmi = migratable_machine(&layout, "m").await?;
    infra
        .create(QUOTA, "pods", json!({ "spec": { "hard": { "pods": "1" } } }))
        .await?;
    infra
        .until(QUOTA, "pods", |quota| quota["status"]["used"]["pods"] == "1")
        .await?;
    launcher::drain(infra_plane, &vmi).await?;
    let message = api
        .until_condition(KV_MACHINE, "m", EVACUATED, "MigrationOverQuota")
        .await?;
    assert!(message.contains("ResourceQuota"), "{message}");
    infra.delete(QUOTA, "pods").await?;
    until_migrated(&layout, &vmi).await
}

async fn a_machine_stays_ready_through_the_handover() -> Result<()> {
    stays_ready(Migration::HoldAtHandover, "ReadinessGatesNotReady").await
}

async fn a_machine_stays_ready_while_the_old_pod_ends() -> Result<()> {
    stays_ready(Migration::HoldAsSourceEnds, "PodTerminating").await
}

async fn stays_ready(hold: Migration, reason: &str) -> Result<()> {
    let layout = Layout::together().await?;
    let Layout {
        api,
        infra,
        infra_plane,
        ..
    } = &layout;
    layout.ready_cluster(json!({})).await?;
    let vmi = migratable_machine(&layout, "m").await?;
    let since = |machine: &Value| condition(machine, "Ready")["lastTransitionTime"].clone();
    let before = api.get(KV_MACHINE, "m").await?;
    steer::migrations(infra, "m", hold).await?;
    launcher::drain(infra_plane, &vmi).await?;
    infra
        .until(VMI, "m", |vmi| condition(vmi, "Ready")["reason"] == reason)
        .await?;
    assert!(is_ready(&poke(api, "m").await?));
    finish_migration(infra, "m").await?;
    until_migrated(&layout, &vmi).await?;
    assert_eq!(since(&api.get(KV_MACHINE, "m").await?), since(&before));

    // A pause closes the same gate.
    steer::virtctl(infra, "m", steer::Command::Pause).await?;
    api.until_reason(KV_MACHINE, "m", "VMNotReady").await.map(drop)
}
