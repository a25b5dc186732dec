//! The ways to steer the stand-in for KubeVirt that no contract test can use.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::{HOST, SPARE_HOST};
use capkv_lab::stand_in::kubevirt::steer::{self, Command, Migration, StartFailure};
use capkv_lab::{launcher, vm_specs};
use serde_json::{Value, json};

use crate::support::fixtures::*;

capkv_lab::tests![
    a_vm_on_a_lost_host_stays_until_the_host_is_back_or_gone,
    a_start_fails_with_its_cause_until_it_is_let_through,
    a_migration_fails_or_is_held_at_its_handover,
];

async fn new_namespace() -> Result<Api> {
    unattended().await?.namespace(&unique("test")).await
}

async fn make(api: &Api, name: &str, patch: Value) -> Result<Value> {
    api.create(VM, name, json!({ "spec": vm_specs::with([patch]) }))
        .await
}

async fn a_vm_on_a_lost_host_stays_until_the_host_is_back_or_gone() -> Result<()> {
    let (api, selector) = (new_namespace().await?, json!({ "pool": unique("pool") }));
    let host = add_host(unattended().await?, selector.clone(), Value::Null).await?;
    make(&api, "a", vm_specs::instance(json!({ "nodeSelector": selector }))).await?;
    api.until(VMI, "a", is_ready).await?;
    for is_lost in [true, false, true] {
        steer::lose_host(&api, &host, is_lost).await?;
        api.until(VM, "a", |vm| is_ready(vm) != is_lost).await?;
    }
    api.delete(VM, "a").await?;
    let vmi = api.until_reason(VMI, "a", "PodTerminating").await?;
    assert!(vmi["status"]["phase"] == "Running" && is_deleting(&launcher::pod(&api, &vmi).await?));
    api.within("").delete(NODE, &host).await?;
    api.until_none(&[VM, VMI, POD], "").await
}

async fn a_start_fails_with_its_cause_until_it_is_let_through() -> Result<()> {
    let api = new_namespace().await?;
    for (vm, failure, state, is_in_condition) in [
        ("stuck", StartFailure::Stuck, "Starting", true),
        ("quiet", StartFailure::StuckWithOnlyAnEvent, "Starting", false),
        ("looping", StartFailure::CrashLoop, "CrashLoopBackOff", false),
    ] {
        make(&api, vm, failure.because("no such device")).await?;
        assert_eq!(api.until_event(vm, "SyncFailed").await?, "no such device");
        api.until(VM, vm, |vm| {
            vm["status"]["printableStatus"] == state
                && !condition(vm, "LiveMigratable").is_null()
                && (condition(vm, "Synchronized")["message"] == "no such device") == is_in_condition
        })
        .await?;
        steer::let_start(&api, vm).await?;
        let started = api.until(VM, vm, is_ready).await?;
        assert!(condition(&started, "Synchronized").is_null() && started["status"]["startFailure"].is_null());
    }
    let old = api.get(VMI, "stuck").await?;
    steer::virtctl(&api, "stuck", Command::Restart).await?;
    until_restarted(&api, &old).await.map(drop)
}

async fn a_migration_fails_or_is_held_at_its_handover() -> Result<()> {
    let api = new_namespace().await?;
    make(&api, "a", vm_specs::masquerade()).await?;
    let before = api.until(VMI, "a", is_ready).await?;
    let target = hold_migration(&api, "a").await?;
    steer::migrations(&api, "a", Migration::Fail).await?;
    api.until(POD, name(&target), |pod| pod["status"]["phase"] == "Failed")
        .await?;
    let stayed = api.get(VMI, "a").await?;
    assert!(is_ready(&stayed) && stayed["status"]["migrationState"]["failed"] == true);
    assert_eq!(stayed["status"]["nodeName"], HOST);

    hold_migration(&api, "a").await?;
    for (hold, reason) in [
        (Migration::HoldAsSourceEnds, "PodTerminating"),
        (Migration::HoldAtHandover, "ReadinessGatesNotReady"),
    ] {
        steer::migrations(&api, "a", hold).await?;
        api.until_reason(VM, "a", reason).await?;
    }
    let held = api.get(VMI, "a").await?;
    assert_eq!(held["status"]["nodeName"], SPARE_HOST);
    assert_eq!(held["status"]["interfaces"], before["status"]["interfaces"]);
    finish_migration(&api, "a").await.map(drop)
}
