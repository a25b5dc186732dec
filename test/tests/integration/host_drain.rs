//! VMs leaving a host.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::SPARE_HOST;
use capkv_lab::plane::Plane;
use capkv_lab::stand_in::kubevirt::steer::{self, Command, Migration};
use capkv_lab::wait::eventually;
use capkv_lab::{launcher, vm_specs};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::layout::Layout;

capkv_lab::tests![
    a_deadline_survives_a_restart_and_a_budget_holds_no_worker,
    the_founding_member_is_replaced_and_never_restarted,
    only_a_vm_that_comes_back_is_restarted
];
in_both_layouts![
    a_vm_that_can_migrate_does_so_once,
    a_failed_or_idle_migration_gives_way_to_a_drain,
    a_drain_honours_budgets_and_lifts_its_cordon,
    an_unready_vm_leaves_by_the_deadline_and_anothers_cordon_stays,
    a_vm_leaves_by_the_deadline_though_its_tenant_is_down,
    a_container_disk_is_replaced_or_at_last_restarted,
    the_only_etcd_is_not_wiped_unless_the_operator_says_so,
    a_control_plane_keeps_its_quorum,
    the_go_providers_drain_is_finished,
];

const EVACUATED: &str = "HostEvacuated";
const RWO: Option<&str> = Some("ReadWriteOnce");
const RWX: Option<&str> = Some("ReadWriteMany");

/// A cluster whose machines have Nodes.
struct Drill<'a> {
    api: &'a Api,
    infra: &'a Api,
    infra_plane: &'a Plane,
    nodes: Api,
    pods: Api,
}

impl<'a> Drill<'a> {
    async fn start(layout: &'a Layout) -> Result<Self> {
        layout.ready_cluster(json!({})).await?;
        Self::of(layout).await
    }

    async fn of(layout: &'a Layout) -> Result<Self> {
        let tenant = join_tenant(&layout.api).await?;
        let pods = tenant.namespace(&unique("pods")).await?;
        pods.create(SERVICE_ACCOUNT, "default", json!({})).await?;
        let Layout { api, infra, infra_plane, .. } = layout;
        Ok(Self { api, infra, infra_plane, nodes: tenant.api.clone(), pods })
    }

    /// Its network lets it migrate; its disk may not. Returns its VMI.
    async fn machine(&self, disk: Value) -> Result<Value> {
        self.bridged_machine(merged(with_vm(vm_specs::masquerade()), disk)).await
    }

    /// With the default binding it cannot migrate, whatever its disk.
    async fn bridged_machine(&self, patch: Value) -> Result<Value> {
        let name = unique("m");
        machine(self.api, &name, patch).await?;
        self.register(&name).await
    }

    async fn register(&self, name: &str) -> Result<Value> {
        self.nodes
            .create(
                NODE,
                name,
                json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } }),
            )
            .await?;
        self.api.until_condition(KV_MACHINE, name, "NodeProviderIDSet", "ProviderIDSet").await?;
        self.infra.until(VMI, name, is_ready).await
    }

    async fn control_plane_machine(&self) -> Result<Value> {
        let vmi = self.bridged_machine(with_disk(None)).await?;
        let role = json!({ "metadata": { "labels": { "cluster.x-k8s.io/control-plane": "" } } });
        self.api.patch(MACHINE, name(&vmi), role).await?;
        Ok(vmi)
    }

    async fn limit(&self, limits: Value) -> Result<()> {
        let edited = self.api.patch(KV_CLUSTER, "c", json!({ "spec": { "evacuation": limits } })).await?;
        self.api
            .until(KV_CLUSTER, "c", |it| {
                it["status"]["observedGeneration"] == edited["metadata"]["generation"]
            })
            .await
            .map(drop)
    }

    async fn evict(&self, vmi: &Value) -> Result<()> {
        launcher::drain(self.infra_plane, vmi).await
    }

    async fn pod(&self, pod: &str, node: &str, metadata: Value) -> Result<()> {
        let spec = json!({ "nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [{ "name": "a", "image": "a" }] });
        self.pods.create(POD, pod, json!({ "metadata": metadata, "spec": spec })).await?;
        let status = json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] });
        self.pods.patch_status(POD, pod, status).await.map(drop)
    }

    async fn guarded_pod(&self, node: &str) -> Result<()> {
        self.pod("guarded", node, json!({ "labels": { "app": "db" } })).await?;
        let spec = json!({ "minAvailable": 1, "selector": { "matchLabels": { "app": "db" } } });
        self.pods.create(BUDGET, "db", json!({ "spec": spec })).await?;
        self.allow_disruptions(0).await
    }

    async fn allow_disruptions(&self, count: u32) -> Result<()> {
        let status = json!({
            "observedGeneration": 1, "disruptionsAllowed": count, "currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 2,
        });
        self.pods.patch_status(BUDGET, "db", status).await.map(drop)
    }

    async fn until(&self, vmi: &Value, reason: &str) -> Result<String> {
        self.api.until_condition(KV_MACHINE, name(vmi), EVACUATED, reason).await
    }

    async fn until_migration(&self) -> Result<Value> {
        eventually(|| async { self.infra.list(MIGRATION, "").await?.pop().context("no migration") }).await
    }

    /// Waits until no trace of the evacuation is left on the machine.
    async fn until_settled(&self, vmi: &Value) -> Result<()> {
        let marks = ["evacuation", "migration-deadline", "vmi-deletion-grace-time", "node-cordoned"];
        let is_clean = |it: &Value| {
            marks.iter().all(|key| mark(it, key).is_null()) && condition(it, EVACUATED).is_null()
        };
        self.api.until(KV_MACHINE, name(vmi), |it| is_clean(it) && is_ready(it)).await.map(drop)
    }

    async fn is_cordoned(&self, vmi: &Value) -> Result<bool> {
        Ok(self.nodes.get(NODE, name(vmi)).await?["spec"]["unschedulable"] == true)
    }

    /// Gives the provider a pass in which to end the instance, and checks that it did not.
    async fn assert_running(&self, vmi: &Value) -> Result<()> {
        poke(self.api, name(vmi)).await?;
        let now = self.infra.get(VMI, name(vmi)).await?;
        assert!(uid(&now) == uid(vmi) && !is_deleting(&now));
        Ok(())
    }
}

async fn a_vm_that_can_migrate_does_so_once(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWX)).await?;
    steer::migrations(drill.infra, name(&vmi), Migration::Hold).await?;
    drill.evict(&vmi).await?;
    let migration = drill.until_migration().await?;
    assert_eq!(migration["spec"]["vmiName"], name(&vmi));
    drill.until(&vmi, "Migrating").await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(finish_migration(drill.infra, name(&vmi)).await?["status"]["nodeName"], SPARE_HOST);
    drill.until_settled(&vmi).await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(drill.infra.list(MIGRATION, "").await?.len(), 1);
    assert!(drill.api.list(EVENT, "").await?.iter().all(|it| it["reason"] != "Cordoned"));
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
    let (vmi, other) = (drill.machine(with_disk(RWO)).await?, drill.machine(with_disk(RWO)).await?);
    let daemon = json!([{ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1" }]);
    drill.pod("daemon", name(&vmi), json!({ "ownerReferences": daemon })).await?;
    drill.pod("static", name(&vmi), json!({ "annotations": { "kubernetes.io/config.mirror": "1" } })).await?;
    drill.pod("elsewhere", name(&other), json!({})).await?;
    drill.pod("plain", name(&vmi), json!({})).await?;
    drill.guarded_pod(name(&vmi)).await?;

    drill.evict(&vmi).await?;
    drill.pods.until_gone(POD, "plain").await?;
    drill
        .api
        .until(KV_MACHINE, name(&vmi), |it| {
            text(&condition(it, EVACUATED)["message"]).contains("disruption budget")
        })
        .await?;
    drill.assert_running(&vmi).await?;
    assert!(drill.is_cordoned(&vmi).await? && drill.infra.list(MIGRATION, "").await?.is_empty());
    drill.allow_disruptions(1).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    assert!(!drill.is_cordoned(&vmi).await?);
    assert_eq!(
        drill.pods.list(POD, "").await?.iter().map(name).collect::<Vec<_>>(),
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
    drill.nodes.patch(NODE, name(&vmi), json!({ "spec": { "unschedulable": true } })).await?;
    steer::fail_probe(drill.infra, name(&vmi), true).await?;
    drill.infra.until(VMI, name(&vmi), |it| !is_ready(it)).await?;
    drill.evict(&vmi).await?;
    until_restarted(drill.infra, &vmi).await?;
    drill.until_settled(&vmi).await?;
    assert!(drill.is_cordoned(&vmi).await?);
    drill.pods.get(POD, "guarded").await.map(drop)
}

async fn a_vm_leaves_by_the_deadline_though_its_tenant_is_down(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({ "spec": { "evacuation": { "drainTimeoutSeconds": 2 } } })).await?;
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
        drill.api.until(MACHINE, name(&vmi), move |it| remediation_request(it).is_string() == asked)
    };
    drill.evict(&vmi).await?;
    drill.until(&vmi, "WaitingForReplacement").await?;
    until_asked(true).await?;
    drill.nodes.until(NODE, name(&vmi), |it| it["spec"]["unschedulable"] == true).await?;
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

async fn the_only_etcd_is_not_wiped_unless_the_operator_says_so(layout: Layout) -> Result<()> {
    const OVERRIDE: &str = "capk.cluster.x-k8s.io/allow-data-loss";
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    let vmi = drill.control_plane_machine().await?;
    drill.evict(&vmi).await?;
    assert!(drill.until(&vmi, "EvacuationBlocked").await?.contains(OVERRIDE));
    drill.assert_running(&vmi).await?;
    assert!(
        !drill.is_cordoned(&vmi).await?
            && remediation_request(&drill.api.get(MACHINE, name(&vmi)).await?).is_null()
    );
    drill.api.annotate(KV_MACHINE, name(&vmi), OVERRIDE, Some("true")).await?;
    until_restarted(drill.infra, &vmi).await.map(drop)
}

async fn a_control_plane_keeps_its_quorum(layout: Layout) -> Result<()> {
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    let (first, second, _) = (
        drill.control_plane_machine().await?,
        drill.control_plane_machine().await?,
        drill.control_plane_machine().await?,
    );
    drill.evict(&first).await?;
    until_restarted(drill.infra, &first).await?;
    drill.until_settled(&first).await?;
    // The first looks ready again, but has lost its etcd member.
    drill.evict(&second).await?;
    drill.until(&second, "EvacuationBlocked").await?;
    drill.assert_running(&second).await
}

async fn the_go_providers_drain_is_finished(layout: Layout) -> Result<()> {
    let (go, vm) = (layout.go_provider(), unique("m"));
    go.leave_cluster().await?;
    let drill = Drill::of(&layout).await?;
    let pause =
        async |paused: bool| drill.api.patch(CLUSTER, "c", json!({ "spec": { "paused": paused } })).await;
    pause(true).await?;
    go.leave_machine(&vm).await?;
    drill.nodes.create(NODE, &vm, json!({ "spec": { "unschedulable": true } })).await?;
    drill.guarded_pod(&vm).await?;
    let vmi = drill.infra.get(VMI, &vm).await?;
    drill.evict(&vmi).await?;
    let deadline = "2999-01-01T00:00:00Z";
    drill
        .api
        .annotate(KV_MACHINE, &vm, "capk.cluster.x-k8s.io/vmi-deletion-grace-time", Some(deadline))
        .await?;
    drill.api.annotate(KV_MACHINE, &vm, "capk.cluster.x-k8s.io/node-cordoned", Some("true")).await?;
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
    let layout = Layout { infra: api.clone(), api, infra_plane: plane, secret: Value::Null };
    let drill = Drill::start(&layout).await?;
    let vmi = drill.machine(with_disk(RWO)).await?;
    drill.guarded_pod(name(&vmi)).await?;
    drill.evict(&vmi).await?;
    drill.until(&vmi, "Draining").await?;
    let before = drill.api.get(KV_MACHINE, name(&vmi)).await?;
    first.terminate().await?;

    let _second = provider(plane, &arguments).await?;
    ready_machine(drill.api, "other").await?;
    drill.assert_running(&vmi).await?;
    assert_eq!(
        drill.api.get(KV_MACHINE, name(&vmi)).await?["metadata"]["annotations"],
        before["metadata"]["annotations"]
    );
    Ok(())
}

async fn the_founding_member_is_replaced_and_never_restarted() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    drill.limit(json!({ "drainTimeoutSeconds": 0 })).await?;
    let (founder, ..) = (
        drill.control_plane_machine().await?,
        drill.control_plane_machine().await?,
        drill.control_plane_machine().await?,
    );
    drill.api.patch(SECRET, name(&founder), json!({ "stringData": { "value": "kubeadm init" } })).await?;
    drill.api.until_event(name(&founder), "UserDataUpdated").await?;
    drill.evict(&founder).await?;
    assert!(drill.until(&founder, "EvacuationBlocked").await?.contains("second, empty"));
    drill.api.until(MACHINE, name(&founder), |it| remediation_request(it).is_string()).await?;
    drill.assert_running(&founder).await
}

async fn only_a_vm_that_comes_back_is_restarted() -> Result<()> {
    let layout = Layout::together().await?;
    let drill = Drill::start(&layout).await?;
    let running = async |strategy: &str| {
        drill.machine(merged(with_disk(RWO), with_vm(json!({ "runStrategy": strategy })))).await
    };
    let vmi = running("RerunOnFailure").await?;
    drill.evict(&vmi).await?;
    assert!(drill.until(&vmi, "EvacuationBlocked").await?.contains("virtctl restart"));
    drill.assert_running(&vmi).await?;

    // An instance ends before it goes, and that is not the VM's death.
    let vmi = running("Once").await?;
    hold(drill.infra, VMI, name(&vmi), true).await?;
    drill.evict(&vmi).await?;
    drill.infra.until(VMI, name(&vmi), |it| is_deleting(it) && it["status"]["phase"] == "Succeeded").await?;
    drill.api.until(KV_MACHINE, name(&vmi), |it| mark(it, "evacuation").is_null()).await?;
    poke(drill.api, name(&vmi)).await?;
    assert!(remediation_request(&drill.api.get(MACHINE, name(&vmi)).await?).is_null());
    hold(drill.infra, VMI, name(&vmi), false).await?;
    drill.until_settled(&vmi).await
}
