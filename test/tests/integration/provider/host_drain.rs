//! VMs leaving a host.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::launcher;
use capkv_lab::management::SPARE_HOST;
use capkv_lab::stand_in::kubevirt::steer::{self, Command, Migration};
use serde_json::{Value, json};

use crate::support::drill::*;
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::readiness;

capkv_lab::tests![
    a_deadline_survives_a_restart_and_a_budget_holds_no_worker,
    workers_are_replaced_one_after_the_other,
    workers_are_restarted_one_after_the_other,
    a_node_with_another_provider_id_is_left_alone,
    pods_leave_by_cluster_apis_rules,
    a_pod_that_comes_back_waits_for_the_next_round,
    only_a_vm_that_comes_back_is_restarted
];
in_both_layouts![
    a_vm_that_can_migrate_does_so_once,
    a_failed_or_idle_migration_gives_way_to_a_drain,
    a_drain_honours_budgets_and_lifts_its_cordon,
    an_unready_vm_leaves_by_the_deadline_and_anothers_cordon_stays,
    a_vm_leaves_by_the_deadline_though_its_tenant_is_down,
    a_container_disk_is_replaced_or_at_last_restarted,
    the_go_providers_drain_is_finished,
];

async fn a_vm_that_can_migrate_does_so_once(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWX)).await?;
    steer::migrations(drill.infra, name(&vmi), Migration::Hold).await?;
    drill.evict(&vmi).await?;
    let migration = drill.until_migration().await?;
    assert_eq!(migration["spec"]["vmiName"], name(&vmi));
    drill.until(&vmi, "Migrating").await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(
        finish_migration(drill.infra, name(&vmi)).await?["status"]["nodeName"],
        SPARE_HOST
    );
    drill.until_settled(&vmi).await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(drill.infra.list(MIGRATION, "").await?.len(), 1);
    assert!(
        drill
            .api
            .list(EVENT, "")
            .await?
            .iter()
            .all(|event| event["reason"] != "Cordoned")
    );
    Ok(())
}

async fn a_failed_or_idle_migration_gives_way_to_a_drain(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWX)).await?;
    steer::migrations(drill.infra, name(&vmi), Migration::Hold).await?;
    drill.evict(&vmi).await?;
    drill.until_migration().await?;
    steer::migrations(drill.infra, name(&vmi), Migration::Fail).await?;
    let vmi = until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;

    drill.limit(json!({ "migrationTimeoutSeconds": 10 })).await?;
    drill.guarded_pod(name(&vmi)).await?;
    steer::migrations(drill.infra, name(&vmi), Migration::Hold).await?;
    drill.evict(&vmi).await?;
    drill.api.until_event(name(&vmi), "MigrationTimedOut").await?;
    drill.until(&vmi, "Draining").await?;
    drill.infra.until_none(&[MIGRATION], "").await?;
    drill.assert_running(&vmi).await
}

async fn a_drain_honours_budgets_and_lifts_its_cordon(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    let (vmi, other) = (
        drill.machine(with_disk(RWO)).await?,
        drill.machine(with_disk(RWO)).await?,
    );
    let daemon = json!([{ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1" }]);
    drill
        .pod("daemon", name(&vmi), json!({ "ownerReferences": daemon }))
        .await?;
    drill
        .pod(
            "static",
            name(&vmi),
            json!({ "annotations": { "kubernetes.io/config.mirror": "1" } }),
        )
        .await?;
    drill.pod("elsewhere", name(&other), json!({})).await?;
    drill.pod("plain", name(&vmi), json!({})).await?;
    drill.guarded_pod(name(&vmi)).await?;

    drill.evict(&vmi).await?;
    drill.pods.until_gone(POD, "plain").await?;
    drill
        .api
        .until(KV_MACHINE, name(&vmi), |machine| {
            text(&condition(machine, EVACUATED)["message"]).contains("disruption budget")
        })
        .await?;
    drill.assert_running(&vmi).await?;
    assert!(drill.is_cordoned(&vmi).await? && drill.infra.list(MIGRATION, "").await?.is_empty());
    drill.allow_disruptions(1).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    assert!(!drill.is_cordoned(&vmi).await?);
    assert_eq!(
        drill
            .pods
            .list(POD, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        ["daemon", "elsewhere", "static"]
    );
    assert!(remediation_request(&drill.api.get(MACHINE, name(&vmi)).await?).is_null());
    Ok(())
}

async fn an_unready_vm_leaves_by_the_deadline_and_anothers_cordon_stays(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 3 })).await?;
    let vmi = drill.machine(with_disk(RWO)).await?;
    drill.guarded_pod(name(&vmi)).await?;
    drill
        .nodes
        .patch(NODE, name(&vmi), json!({ "spec": { "unschedulable": true } }))
        .await?;
    steer::fail_probe(drill.infra, name(&vmi), true).await?;
    drill.infra.until(VMI, name(&vmi), |vmi| !is_ready(vmi)).await?;
    drill.evict(&vmi).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    assert!(drill.is_cordoned(&vmi).await?);
    drill.pods.get(POD, "guarded").await.map(drop)
}

async fn a_vm_leaves_by_the_deadline_though_its_tenant_is_down(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout
        .ready_cluster(json!({ "spec": { "evacuation": { "drainTimeoutSeconds": 2 } } }))
        .await?;
    machine(api, "m", with_disk(RWO)).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let vmi = infra.get(VMI, "m").await?;
    launcher::drain(layout.infra_plane, &vmi).await?;
    until_restarted(infra, &vmi).await.map(drop)
}

async fn a_container_disk_is_replaced_or_at_last_restarted(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    let vmi = drill.bridged_machine(with_disk(None)).await?;
    let until_asked = |asked: bool| {
        drill.api.until(MACHINE, name(&vmi), move |machine| {
            remediation_request(machine).is_string() == asked
        })
    };
    drill.evict(&vmi).await?;
    drill.until(&vmi, "WaitingForReplacement").await?;
    until_asked(true).await?;
    drill
        .nodes
        .until(NODE, name(&vmi), |node| node["spec"]["unschedulable"] == true)
        .await?;
    drill.assert_running(&vmi).await?;

    steer::virtctl(drill.infra, name(&vmi), Command::CancelEvacuation).await?;
    until_asked(false).await?;
    drill.until_settled(&vmi).await?;
    assert!(!drill.is_cordoned(&vmi).await?);

    drill.limit(json!({ "drainTimeoutSeconds": 2 })).await?;
    drill.evict(&vmi).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    until_asked(true).await.map(drop)
}

async fn the_go_providers_drain_is_finished(layout: Layout) -> Result<()> {
    let (go, vm) = (layout.go_provider(), unique("m"));
    go.leave_cluster().await?;
    let drill = Drill::of(&layout).await?;
    let pause = async |paused: bool| {
        drill
            .api
            .patch(CLUSTER, "c", json!({ "spec": { "paused": paused } }))
            .await
    };
    pause(true).await?;
    go.leave_machine(&vm).await?;
    drill
        .nodes
        .create(NODE, &vm, json!({ "spec": { "unschedulable": true } }))
        .await?;
    drill.guarded_pod(&vm).await?;
    let vmi = drill.infra.get(VMI, &vm).await?;
    drill.evict(&vmi).await?;
    let deadline = "2999-01-01T00:00:00Z";
    drill
        .api
        .annotate(
            KV_MACHINE,
            &vm,
            "capk.cluster.x-k8s.io/vmi-deletion-grace-time",
            Some(deadline),
        )
        .await?;
    drill
        .api
        .annotate(
            KV_MACHINE,
            &vm,
            "capk.cluster.x-k8s.io/node-cordoned",
            Some("true"),
        )
        .await?;
    pause(false).await?;

    assert!(drill.until(&vmi, "Draining").await?.contains(deadline));
    drill.allow_disruptions(1).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    assert!(!drill.is_cordoned(&vmi).await?);
    Ok(())
}

async fn a_deadline_survives_a_restart_and_a_budget_holds_no_worker() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let arguments = format!("--namespace={} --concurrency=1", api.namespace);
    let mut first = provider(plane, &arguments).await?;
    let layout = Layout {
        infra: api.clone(),
        api,
        infra_plane: plane,
        secret: Value::Null,
    };
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWO)).await?;
    drill.guarded_pod(name(&vmi)).await?;
    drill.evict(&vmi).await?;
    // A worker that sat out the refusal would have to tell of a slow tenant instead.
    drill.until_told(&vmi, "Draining", "disruption budget").await?;
    let before = drill.api.get(KV_MACHINE, name(&vmi)).await?;
    first.terminate().await?;

    let _second = provider(plane, &arguments).await?;
    ready_machine(drill.api, "other").await?;
    poke(drill.api, name(&vmi)).await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(
        drill.api.get(KV_MACHINE, name(&vmi)).await?["metadata"]["annotations"],
        before["metadata"]["annotations"]
    );
    Ok(())
}

async fn only_a_vm_that_comes_back_is_restarted() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let running = async |strategy: &str| {
        drill
            .machine(merged(
                with_disk(RWO),
                with_vm(json!({ "runStrategy": strategy })),
            ))
            .await
    };
    let vmi = running("RerunOnFailure").await?;
    drill.evict(&vmi).await?;
    assert!(
        drill
            .until(&vmi, "EvacuationBlocked")
            .await?
            .contains("virtctl restart")
    );
    drill.assert_running(&vmi).await?;
    steer::virtctl(drill.infra, name(&vmi), Command::Restart).await?;
    drill
        .until_settled(&until_restarted(drill.infra, &vmi).await?)
        .await?;

    // An instance ends before it goes, and that is not the VM's death.
    let vmi = running("Once").await?;
    hold(drill.infra, VMI, name(&vmi), true).await?;
    drill.evict(&vmi).await?;
    drill
        .infra
        .until(VMI, name(&vmi), |vmi| {
            is_deleting(vmi) && vmi["status"]["phase"] == "Succeeded"
        })
        .await?;
    drill
        .api
        .until(KV_MACHINE, name(&vmi), |machine| {
            mark(machine, "evacuation").is_null()
        })
        .await?;
    poke(drill.api, name(&vmi)).await?;
    assert!(remediation_request(&drill.api.get(MACHINE, name(&vmi)).await?).is_null());
    hold(drill.infra, VMI, name(&vmi), false).await?;
    drill.until_settled(&vmi).await
}

async fn workers_are_replaced_one_after_the_other() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    drill.desire("workers", 2).await?;
    let workers = [
        drill.bridged_machine(with_disk(None)).await?,
        drill.bridged_machine(with_disk(None)).await?,
    ];
    for worker in &workers {
        drill.check_health(worker).await?;
    }
    tokio::try_join!(drill.evict(&workers[0]), drill.evict(&workers[1]))?;
    let mut reasons = Vec::new();
    for worker in &workers {
        let is_decided = |machine: &Value| {
            ["EvacuationBlocked", "EvacuationQueued"]
                .contains(&text(&condition(machine, EVACUATED)["reason"]))
        };
        reasons.push(drill.api.until(KV_MACHINE, name(worker), is_decided).await?);
    }
    let went_first = usize::from(condition(&reasons[0], EVACUATED)["reason"] == "EvacuationQueued");
    let (first, second) = (&workers[went_first], &workers[1 - went_first]);

    // Its deadline has passed, but the health check has not acted yet.
    drill
        .until_told(
            first,
            "EvacuationBlocked",
            &format!("kubectl delete machine -n {}", drill.api.namespace),
        )
        .await?;
    drill.until_marked(first).await?;
    drill.assert_running(first).await?;
    drill.until_told(second, "EvacuationQueued", name(first)).await?;

    drill.remove(first).await?;
    drill
        .until_told(second, "EvacuationQueued", "fewer workers")
        .await?;
    let next = unique("m");
    ready_machine(drill.api, &next).await?;
    drill
        .until_told(second, "EvacuationQueued", &format!("{next} has no Node"))
        .await?;
    drill
        .nodes
        .create(NODE, &next, json!({ "status": readiness("False") }))
        .await?;
    drill
        .until_told(second, "EvacuationQueued", "is not Ready yet")
        .await?;
    drill.assert_running(second).await?;
    assert!(!drill.is_marked(second).await? && !drill.is_cordoned(second).await?);
    drill.nodes.patch_status(NODE, &next, readiness("True")).await?;
    drill.until_marked(second).await
}

async fn workers_are_restarted_one_after_the_other() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let (first, second) = (
        drill.machine(with_disk(RWO)).await?,
        drill.machine(with_disk(RWO)).await?,
    );
    let report = async |time: &str| {
        let ready = json!({ "type": "Ready", "status": "True", "lastHeartbeatTime": time });
        drill
            .nodes
            .patch_status(NODE, name(&first), json!({ "conditions": [ready] }))
            .await
    };
    report("2026-01-01T00:00:00Z").await?;
    drill.evict(&first).await?;
    until_restarted(drill.infra, &first).await?;

    // The first one's Node is Ready only by its word from before the restart.
    drill.evict(&second).await?;
    drill
        .until_told(&second, "EvacuationQueued", name(&first))
        .await?;
    drill.assert_running(&second).await?;
    assert!(drill.is_cordoned(&first).await? && !drill.is_cordoned(&second).await?);
    report("2999-01-01T00:00:00Z").await?;
    drill
        .until_settled(&until_restarted(drill.infra, &second).await?)
        .await?;
    drill.until_settled(&first).await
}

async fn a_node_with_another_provider_id_is_left_alone() -> Result<()> {
    let layout = Layout::together().await?;
    let (drill, vm) = (Drill::start(&layout).await?, unique("m"));
    drill.limit(json!({ "drainTimeoutSeconds": 1 })).await?;
    let node = drill
        .nodes
        .create(NODE, &vm, json!({ "spec": { "providerID": "other://1" } }))
        .await?;
    drill.pod("bystander", &vm, json!({})).await?;
    machine(drill.api, &vm, with_disk(RWO)).await?;
    drill
        .api
        .until_condition(KV_MACHINE, &vm, "NodeProviderIDSet", "ForeignProviderID")
        .await?;
    let vmi = drill.infra.get(VMI, &vm).await?;
    drill.evict(&vmi).await?;
    drill
        .until_settled(&until_restarted(drill.infra, &vmi).await?)
        .await?;
    assert_eq!(drill.nodes.get(NODE, &vm).await?["metadata"], node["metadata"]);
    drill.pods.get(POD, "bystander").await.map(drop)
}

async fn pods_leave_by_cluster_apis_rules() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWO)).await?;
    drill
        .api
        .patch(
            MACHINE,
            name(&vmi),
            json!({ "metadata": { "labels": { "pool": "a" } } }),
        )
        .await?;
    let namespace = json!({ "matchLabels": { "kubernetes.io/metadata.name": drill.pods.namespace } });
    for (app, pool, drain) in [
        ("agent", "a", json!({ "behavior": "Skip" })),
        ("storage", "a", json!({ "behavior": "Drain", "order": 1 })),
        ("plain", "b", json!({ "behavior": "Skip" })),
    ] {
        let pods = json!([{ "selector": { "matchLabels": { "app": app } }, "namespaceSelector": namespace }]);
        let machines = json!([{ "selector": { "matchLabels": { "pool": pool } } }]);
        drill
            .api
            .create(
                DRAIN_RULE,
                app,
                json!({ "spec": { "drain": drain, "machines": machines, "pods": pods } }),
            )
            .await?;
        drill
            .pod(app, name(&vmi), json!({ "labels": { "app": app } }))
            .await?;
    }
    for value in ["skip", "wait-completed"] {
        drill
            .pod(
                value,
                name(&vmi),
                json!({ "labels": { "cluster.x-k8s.io/drain": value } }),
            )
            .await?;
    }
    let left = async || {
        anyhow::Ok(
            drill
                .pods
                .list(POD, "")
                .await?
                .iter()
                .map(name)
                .collect::<Vec<_>>()
                .join(" "),
        )
    };

    drill.evict(&vmi).await?;
    drill.pods.until_gone(POD, "plain").await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(left().await?, "agent skip storage wait-completed");
    drill
        .pods
        .patch_status(POD, "wait-completed", json!({ "phase": "Succeeded" }))
        .await?;
    until_restarted(drill.infra, &vmi).await?;
    assert_eq!(left().await?, "agent skip wait-completed");
    Ok(())
}

async fn a_pod_that_comes_back_waits_for_the_next_round() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWO)).await?;
    drill
        .pod(
            "job",
            name(&vmi),
            json!({ "labels": { "cluster.x-k8s.io/drain": "wait-completed" } }),
        )
        .await?;
    drill.pod("stubborn", name(&vmi), json!({})).await?;
    let start = std::time::Instant::now();
    drill.evict(&vmi).await?;
    drill.pods.until_gone(POD, "stubborn").await?;
    let spec = json!({ "nodeName": name(&vmi), "terminationGracePeriodSeconds": 0, "containers": [{ "name": "a", "image": "a" }] });
    drill
        .pods
        .create(POD, "stubborn", json!({ "spec": spec }))
        .await?;
    drill.pods.until_gone(POD, "stubborn").await?;
    // A slow machine only makes this longer.
    assert!(
        start.elapsed().as_secs() >= 20,
        "it was evicted again after {:?}",
        start.elapsed()
    );
    Ok(())
}
