//! Members of a control plane leaving a host, or being restarted for their health.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::kubevirt::steer::{self, Migration};
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::command::run;
use crate::support::drill::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    members_are_replaced_one_at_a_time_and_never_restarted,
    members_that_keep_their_address_restart_in_turn_and_keep_the_quorum,
    a_member_migrates_only_if_its_address_stays,
    a_remediation_spares_the_address_and_the_quorum,
    of_two_remediations_at_once_one_waits,
    status_foretells_a_drain,
    no_worker_is_drained_straight_after_a_member_has_gone,
];
in_both_layouts![the_only_member_stays_unless_the_operator_says_so];

async fn keep_addresses(drill: &Drill<'_>) -> Result<()> {
    drill
        .api
        .patch(
            KV_CLUSTER,
            "c",
            json!({ "spec": { "networkKeepsAddresses": true } }),
        )
        .await
        .map(drop)
}

fn migratable_with_passt() -> Value {
    let interfaces = json!([{ "name": "default", "passtBinding": {} }]);
    let networks = json!([{ "name": "default", "pod": {} }]);
    let passt = vm_specs::instance(
        json!({ "networks": networks, "domain": { "devices": { "interfaces": interfaces } } }),
    );
    merged(with_disk(RWX), with_vm(passt))
}

async fn the_only_member_stays_unless_the_operator_says_so(layout: Layout) -> Result<()> {
    const OVERRIDE: &str = "capk.cluster.x-k8s.io/allow-data-loss";
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    for disk in [RWO, None] {
        let [vmi] = drill.members(with_disk(disk)).await?;
        drill.evict(&vmi).await?;
        drill
            .until_told(&vmi, "EvacuationBlocked", "kubectl patch")
            .await?;
        drill.until_told(&vmi, "EvacuationBlocked", OVERRIDE).await?;
        drill.assert_running(&vmi).await?;
        assert!(!drill.is_cordoned(&vmi).await? && !drill.is_marked(&vmi).await?);
        drill
            .api
            .annotate(KV_MACHINE, name(&vmi), OVERRIDE, Some("true"))
            .await?;
        drill
            .until_serving(&[&until_restarted(drill.infra, &vmi).await?])
            .await?;
        drill.remove(&vmi).await?;
    }
    Ok(())
}

async fn members_are_replaced_one_at_a_time_and_never_restarted() -> Result<()> {
    for disk in [None, RWO] {
        let layout = Layout::together().await?;
        let drill = Drill::start(&layout).await?;
        drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
        drill.desire("controlPlane", 3).await?;
        let [first, second, _] = drill.members(with_disk(disk)).await?;
        drill.evict(&first).await?;
        drill.until_marked(&first).await?;
        drill.evict(&second).await?;
        drill
            .until_told(&second, "EvacuationQueued", name(&first))
            .await?;
        drill
            .until_told(&first, "WaitingForReplacement", "kubectl delete machine")
            .await?;
        drill.assert_running(&first).await?;

        drill.remove(&first).await?;
        drill.until(&second, "EvacuationBlocked").await?;
        let next = drill.booting_member(with_disk(disk)).await?;
        drill.assert_running(&second).await?;
        assert!(!drill.is_marked(&second).await?);
        drill.join(&next).await?;
        drill.until_marked(&second).await?;

        // Another member fails before the health check has acted.
        drill.set_answering(&next, false).await?;
        drill
            .api
            .until(MACHINE, name(&second), |machine| {
                remediation_request(machine).is_null()
            })
            .await?;
        drill.assert_running(&second).await?;
    }
    Ok(())
}

async fn members_that_keep_their_address_restart_in_turn_and_keep_the_quorum() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    keep_addresses(&drill).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    let members: [Value; 3] = drill.members(with_disk(RWO)).await?;
    let [first, second, third] = &members;

    drill.set_answering(first, false).await?;
    drill.until_serving(&[second, third]).await?;
    tokio::try_join!(drill.evict(second), drill.evict(third))?;
    for member in [second, third] {
        drill
            .until_told(member, "EvacuationBlocked", "another is down")
            .await?;
        drill.assert_running(member).await?;
    }

    // The one that is down may go. The stand-in gives it a new address, at which it does not answer yet.
    drill.evict(first).await?;
    let mut back = until_restarted(drill.infra, first).await?;
    let mut waiting = vec![second, third];
    while !waiting.is_empty() {
        drill.until_settled(&back).await?;
        for member in &waiting {
            drill
                .until_told(member, "EvacuationBlocked", "another is down")
                .await?;
            drill.assert_running(member).await?;
        }
        drill.set_answering(&back, true).await?;
        let restarts = waiting
            .iter()
            .map(|member| Box::pin(until_restarted(drill.infra, member)));
        back = futures::future::select_ok(restarts).await?.0;
        waiting.retain(|member| name(member) != name(&back));
    }
    Ok(())
}

async fn a_member_migrates_only_if_its_address_stays() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let [first, second, _] = drill.members(migratable_with_passt()).await?;
    drill
        .api
        .until_condition(KV_MACHINE, name(&first), "VMLiveMigratable", "VMLiveMigratable")
        .await?;
    steer::migrations(drill.infra, name(&first), Migration::Hold).await?;
    drill.evict(&first).await?;
    drill.until_marked(&first).await?;
    assert!(drill.infra.list(MIGRATION, "").await?.is_empty());

    keep_addresses(&drill).await?;
    assert_eq!(drill.until_migration().await?["spec"]["vmiName"], name(&first));
    drill
        .api
        .until(MACHINE, name(&first), |machine| {
            remediation_request(machine).is_null()
        })
        .await?;
    drill.evict(&second).await?;
    drill
        .until_told(&second, "EvacuationQueued", name(&first))
        .await?;
    assert_eq!(drill.infra.list(MIGRATION, "").await?.len(), 1);
    Ok(())
}

async fn remediate(drill: &Drill<'_>, vmi: &Value) -> Result<Value> {
    let owner = owned_by(&drill.api.get(MACHINE, name(vmi)).await?);
    let remediation = json!({ "metadata": { "ownerReferences": owner }, "spec": { "timeoutSeconds": 3600 } });
    drill.api.create(KV_REMEDIATION, name(vmi), remediation).await
}

/// Remediations take no turns, so each may find the quorum whole.
async fn of_two_remediations_at_once_one_waits() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    keep_addresses(&drill).await?;
    let [first, second, _] = drill.members(with_disk(RWO)).await?;
    let set_paused = |paused: bool| {
        drill
            .api
            .patch(CLUSTER, "c", json!({ "spec": { "paused": paused } }))
    };
    // The end of a pause starts both passes together.
    set_paused(true).await?;
    drill.api.until(KV_CLUSTER, "c", is_seen_paused).await?;
    tokio::try_join!(remediate(&drill, &first), remediate(&drill, &second))?;
    set_paused(false).await?;
    let restarts = [&first, &second].map(|member| Box::pin(until_restarted(drill.infra, member)));
    let back = futures::future::select_ok(restarts).await?.0;
    let other = if name(&back) == name(&first) {
        &second
    } else {
        &first
    };
    drill
        .api
        .until_reason(KV_REMEDIATION, name(other), "WaitingForQuorum")
        .await?;
    drill.assert_running(other).await
}

async fn a_remediation_spares_the_address_and_the_quorum() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let [first, second, third] = drill.members(with_disk(RWO)).await?;
    remediate(&drill, &first).await?;
    assert_explains(
        &drill
            .api
            .until_reason(KV_REMEDIATION, name(&first), "HandedBack")
            .await?,
        "address",
    );
    drill.assert_running(&first).await?;

    keep_addresses(&drill).await?;
    drill.set_answering(&third, false).await?;
    drill.until_serving(&[&first, &second]).await?;
    remediate(&drill, &second).await?;
    drill
        .api
        .until_reason(KV_REMEDIATION, name(&second), "WaitingForQuorum")
        .await?;
    drill.assert_running(&second).await?;
    drill.set_answering(&third, true).await?;
    until_restarted(drill.infra, &second).await.map(drop)
}

async fn status_foretells_a_drain() -> Result<()> {
    let (plane, layout) = (management().await?, Layout::together().await?);
    let drill = Drill::start(&layout).await?;
    let foretold = async |vmi: &Value| {
        let report = run(plane, drill.api, "status --host host -o json")
            .await?
            .json()?;
        let forecast = items(&report["vms"])
            .iter()
            .find(|entry| text(&entry["vm"]).ends_with(&format!("/{}", name(vmi))));
        let forecast = forecast.cloned().unwrap_or_default();
        anyhow::Ok(format!(
            "{} {}: {}",
            report["drainable"],
            text(&forecast["outcome"]),
            text(&forecast["message"])
        ))
    };
    let expect = async |vmi: &Value, start: &str, words: &str| {
        let told = foretold(vmi).await?;
        anyhow::ensure!(
            told.starts_with(start) && told.contains(words),
            "{told} is not {start} ... {words}"
        );
        Ok(())
    };
    expect(&drill.machine(with_disk(RWX)).await?, "true Migrated", "").await?;
    expect(&drill.machine(with_disk(RWO)).await?, "true Restarted", "drained").await?;
    expect(
        &drill.bridged_machine(json!({})).await?,
        "true SwitchedOff",
        "evictionStrategy None",
    )
    .await?;
    let worker = drill.bridged_machine(with_disk(None)).await?;
    expect(&worker, "true Restarted", "wiped").await?;
    drill.check_health(&worker).await?;
    expect(&worker, "true Replaced", "").await?;
    drill.desire("workers", 5).await?;
    expect(&worker, "false Blocks", "fewer workers").await?;
    machine(drill.api, "new", json!({})).await?;
    expect(&worker, "false Blocks", "new has no Node").await?;
    drill
        .api
        .annotate(MACHINE, "new", "cluster.x-k8s.io/remediate-machine", Some(""))
        .await?;
    expect(&worker, "false Blocks", "new is yet to be replaced").await?;
    drill.desire("workers", 4).await?;
    drill.api.delete(MACHINE, "new").await?;

    let [first] = drill.members(with_disk(None)).await?;
    expect(&first, "false Blocks", "only etcd member").await?;
    run(plane, drill.api, "status --host host")
        .await?
        .assert(0, "A drain would wait");
    let others = [
        drill.booting_member(with_disk(None)).await?,
        drill.booting_member(with_disk(None)).await?,
    ];
    expect(&first, "false Blocks", "Another etcd member").await?;
    for other in &others {
        drill.join(other).await?;
        drill.check_health(other).await?;
    }
    expect(&first, "false Blocks", "no MachineHealthCheck").await?;
    drill.check_health(&first).await?;
    expect(&first, "true Replaced", "").await?;
    let talos =
        json!({ "apiGroup": "controlplane.cluster.x-k8s.io", "kind": "TalosControlPlane", "name": "c" });
    drill
        .api
        .patch(CLUSTER, "c", json!({ "spec": { "controlPlaneRef": talos } }))
        .await?;
    expect(&first, "false Blocks", "Talos").await?;
    run(plane, drill.api, "status --host elsewhere")
        .await?
        .assert(0, "No machine's VM");
    Ok(())
}

async fn no_worker_is_drained_straight_after_a_member_has_gone() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let [member, _, _] = drill.members(with_disk(None)).await?;
    let worker = drill.bridged_machine(with_disk(RWO)).await?;
    drill.evict(&member).await?;
    drill.until_marked(&member).await?;
    drill.evict(&worker).await?;
    drill
        .until_told(&worker, "EvacuationQueued", name(&member))
        .await?;

    drill.remove(&member).await?;
    drill
        .until_told(&worker, "EvacuationQueued", "reconnecting")
        .await?;
    assert!(!drill.is_cordoned(&worker).await?);
    Ok(())
}
