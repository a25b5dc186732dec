//! `capkv status -A` over a large fleet. The command reads only stored objects, so no controller runs.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::report::Column;
use super::stage::many;
use crate::api::{Api, CLUSTER_NAME, merged};
use crate::kinds::*;
use crate::plane::Plane;
use crate::process::{command, run};
use crate::stand_in::cluster_api::{part_of, reference};
use crate::{network, sandbox, vm_specs};

const CLUSTERS: usize = 1000;
const TEAMS: usize = 100;
const MACHINES: usize = 5;
const VOLUMES: usize = 2;
const RUNS: usize = 5;
const VERSION: &str = "v1.34.3";

pub async fn measure(column: &mut Column<'_>) -> Result<()> {
    let plane = Plane::start("status").await?;
    plane.install(&[&CLUSTER_API[..], &KUBEVIRT].concat()).await?;
    plane.apply_kustomization("config/crd", "default").await?;
    let team = |index: usize| format!("team-{}", index % TEAMS);
    many(TEAMS, async |index| plane.namespace(&team(index)).await).await?;
    many(CLUSTERS, async |index| {
        add_cluster(&plane.api.within(&team(index)), &format!("c{index}")).await
    })
    .await?;

    let expected = format!("{VERSION} {MACHINES}/{MACHINES} 1/1 {VOLUMES}/{VOLUMES} running");
    let arguments = format!("status -A --kubeconfig={}", plane.kubeconfig);
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let start = Instant::now();
        let table = run(&mut command(sandbox::built("capkv"), &arguments)).await?;
        times.push(start.elapsed());
        let rows: Vec<_> = table.lines().skip(1).collect();
        let is_wrong = |row: &&&str| !row.split_whitespace().skip(2).eq(expected.split(' '));
        let wrong = rows.iter().find(is_wrong);
        ensure!(
            rows.len() == CLUSTERS && wrong.is_none(),
            "it lists {} clusters, among them {wrong:?}",
            rows.len()
        );
    }
    let slowest = times.iter().max().copied().unwrap_or_default();
    column.add_median(
        &format!("`capkv status -A` for {CLUSTERS} clusters of {MACHINES} machines"),
        times,
    );
    column.add(
        &format!("… the slowest of {RUNS} runs"),
        slowest.as_secs_f64() * 1000.0,
        "ms",
    );
    Ok(())
}

/// A healthy cluster with machines, a CCM, a load balancer and volumes.
async fn add_cluster(api: &Api, name: &str) -> Result<()> {
    let add = async |kind, name: &str, object, status| {
        api.create(kind, name, object).await?;
        api.patch_status(kind, name, status).await
    };
    let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, name), "controlPlaneRef": reference(CONTROL_PLANE, name) });
    let mut status = all_true(&["Available", "ControlPlaneMachinesReady", "WorkerMachinesReady"]);
    status["initialization"] = json!({ "controlPlaneInitialized": true });
    let cluster = add(CLUSTER, name, json!({ "spec": spec }), status).await?;
    let part = |spec: Value| json!({ "metadata": part_of(&cluster), "spec": spec });
    let ready = |kinds: &[&str]| merged(all_true(kinds), json!({ "ready": true }));
    add(
        KV_CLUSTER,
        name,
        part(json!({})),
        ready(&["Ready", "LoadBalancerAvailable"]),
    )
    .await?;
    let template = json!({ "spec": { "infrastructureRef": reference(KV_MACHINE_TEMPLATE, name) } });
    api.create(
        CONTROL_PLANE,
        name,
        part(json!({ "version": VERSION, "machineTemplate": template })),
    )
    .await?;
    for index in 0..MACHINES {
        let spec = json!({ "virtualMachineTemplate": { "spec": vm_specs::with([vm_specs::node()]) } });
        let status = ready(&[
            "Ready",
            "VMProvisioned",
            "BootstrapExecSucceeded",
            "VMLiveMigratable",
            "NodeProviderIDSet",
        ]);
        add(KV_MACHINE, &format!("{name}-{index}"), part(spec), status).await?;
    }
    for index in 0..VOLUMES {
        let volume = json!({ "metadata": { "labels": { CLUSTER_NAME: name } }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
        add(
            DATA_VOLUME,
            &format!("pvc-{name}-{index}"),
            volume,
            json!({ "phase": "Succeeded" }),
        )
        .await?;
    }

    let labels = json!({ CLUSTER_NAME: name, "cluster.x-k8s.io/tenant-service-name": "web" });
    let spec =
        json!({ "type": "LoadBalancer", "allocateLoadBalancerNodePorts": false, "ports": [{ "port": 80 }] });
    let address = json!({ "loadBalancer": { "ingress": [{ "ip": network::next_load_balancer_address() }] } });
    add(
        SERVICE,
        name,
        json!({ "metadata": { "labels": labels }, "spec": spec }),
        address,
    )
    .await?;

    let labels = json!({ CLUSTER_NAME: name, "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
    let container = json!({ "name": "ccm", "image": "localhost/capkv:dev", "command": ["/bin/capkv-ccm"] });
    let pod = json!({ "metadata": { "labels": labels }, "spec": { "containers": [container] } });
    let ccm = json!({ "metadata": { "labels": labels }, "spec": { "selector": { "matchLabels": labels }, "template": pod } });
    let available = json!({ "replicas": 1, "readyReplicas": 1, "availableReplicas": 1 });
    add(DEPLOYMENT, name, ccm, available).await.map(drop)
}

fn all_true(kinds: &[&str]) -> Value {
    let now = jiff::Timestamp::now();
    let condition = |kind| json!({ "type": kind, "status": "True", "reason": kind, "message": kind, "lastTransitionTime": now });
    json!({ "conditions": Vec::from_iter(kinds.iter().map(condition)) })
}
