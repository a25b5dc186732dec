//! Scaling, rolling and remediation.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::clusterctl::until_machines;
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::network;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::home;

capkv_lab::tests![
    scaling_and_rolling_lose_no_request,
    a_restarted_vm_keeps_its_node_and_a_killed_one_is_replaced,
    a_topology_rolls_when_its_memory_changes,
];

const WORKERS: &str = "cluster.x-k8s.io/deployment-name";
const REQUEST_INTERVAL: Duration = Duration::from_millis(50);

async fn scaling_and_rolling_lose_no_request() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("scaling").await?;
    let tenant = full::create(plane, &api, "c", "--flavor lb-kccm", 1, &[]).await?;
    let url = format!("http://{}/", demo::expose(&tenant, &api).await?);
    make_highly_available(&tenant).await?;

    let change = async |title: &str, kind, name: &str, spec: Value, count, gone: &[Value]| {
        step(title, async {
            api.patch(kind, name, json!({ "spec": spec })).await?;
            Ok((until_machines(&api, "c", count, gone).await?, String::new()))
        })
        .await
    };
    let changes = async {
        change("Scale to 3 workers ", MACHINE_DEPLOYMENT, "c-md-0", json!({ "replicas": 3 }), 4, &[]).await?;
        change("Scale to 2 workers ", MACHINE_DEPLOYMENT, "c-md-0", json!({ "replicas": 2 }), 3, &[]).await?;
        let template = api.get(KV_MACHINE_TEMPLATE, "c-md-0").await?;
        api.create(KV_MACHINE_TEMPLATE, "next", json!({ "spec": template["spec"] })).await?;
        let next = json!({ "template": { "spec": { "infrastructureRef": { "name": "next" } } } });
        let old = api.list(MACHINE, WORKERS).await?;
        change("Roll the workers ", MACHINE_DEPLOYMENT, "c-md-0", next, 3, &old).await
    };
    let answered = Cell::new(0);
    let requests = async {
        loop {
            if let Err(error) = network::get(&url).await {
                return error.context(format!("a request was lost after {} answers", answered.get()));
            }
            answered.set(answered.get() + 1);
            tokio::time::sleep(REQUEST_INTERVAL).await;
        }
    };
    tokio::select! {
        done = changes => done?,
        lost = requests => return Err(lost),
    };
    println!("    {} requests, none lost", answered.get());
    assert!(answered.get() > 0);

    change(
        "Scale the control plane to 3 ",
        CONTROL_PLANE,
        "c-control-plane",
        json!({ "replicas": 3 }),
        5,
        &[],
    )
    .await?;
    tenant.until_nodes(5).await?;
    assert_eq!(api.list(VM, "").await?.len(), 5);
    demo::delete_cluster(plane, &api, "c").await
}

/// What any workload needs to live through a drain: a second Pod, a readiness probe and a budget.
async fn make_highly_available(tenant: &Tenant) -> Result<()> {
    let default = tenant.api.within("default");
    let mut containers =
        default.get(DEPLOYMENT, "web").await?["spec"]["template"]["spec"]["containers"].take();
    containers[0]["readinessProbe"] =
        json!({ "httpGet": { "port": 8080 }, "periodSeconds": 1, "timeoutSeconds": 5 });
    let spec = json!({ "replicas": 2, "template": { "spec": { "containers": containers } } });
    default.patch(DEPLOYMENT, "web", json!({ "spec": spec })).await?;
    tenant.kubectl("create poddisruptionbudget web --selector=app=web --min-available=1").await?;
    tenant.kubectl("rollout status deployment web --timeout=2m").await?;
    default.until_all_ready(POD, 2).await.map(drop)
}

async fn a_restarted_vm_keeps_its_node_and_a_killed_one_is_replaced() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("remediation").await?;
    let variables = [("NODE_LOST_TIMEOUT_SECONDS", "10")];
    let tenant = full::create(plane, &api, "c", "--flavor persistent-storage-kccm", 1, &variables).await?;
    let worker = api.list(MACHINE, WORKERS).await?.pop().context("no worker")?;
    let vm = name(&worker);

    step("Restart a worker's VM ", async {
        let (node, vmi) = (tenant.api.get(NODE, vm).await?, api.get(VMI, vm).await?);
        api.delete(VMI, vm).await?;
        let is_next = |it: &Value| it["metadata"]["uid"] != vmi["metadata"]["uid"] && is_ready(it);
        let address = api.until(VMI, vm, is_next).await?["status"]["interfaces"][0]["ipAddress"].take();
        tenant
            .api
            .until(NODE, vm, |it| items(&it["status"]["addresses"]).iter().any(|it| it["address"] == address))
            .await?;
        // Only a kubelet that is back from the same disk can run a Pod under the old name.
        demo::expose(&tenant, &api).await?;
        assert_eq!(tenant.api.get(NODE, vm).await?["metadata"]["uid"], node["metadata"]["uid"]);
        until_machines(&api, "c", 2, &[]).await?;
        assert_eq!(api.get(MACHINE, vm).await?["metadata"]["uid"], worker["metadata"]["uid"]);
        Ok(((), String::new()))
    })
    .await?;

    step("Switch it off, and wait for the MachineHealthCheck ", async {
        api.patch(VM, vm, json!({ "spec": { "runStrategy": "Halted" } })).await?;
        until_machines(&api, "c", 2, std::slice::from_ref(&worker)).await?;
        api.until_event(vm, "MachineMarkedUnhealthy").await?;
        assert_eq!(api.find(VM, vm).await?, None);
        let address = ingress(&tenant.api.within("default").get(SERVICE, "web").await?).to_owned();
        Ok(((), eventually(async || network::get(&format!("http://{address}/")).await).await?))
    })
    .await?;
    demo::delete_cluster(plane, &api, "c").await
}

async fn a_topology_rolls_when_its_memory_changes() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("topology").await?;
    full::create(plane, &api, "c", "--flavor topology", 1, &[("SERVICE_TYPE", "LoadBalancer")]).await?;
    assert!(!ingress(&api.get(SERVICE, "c-lb").await?).is_empty());
    assert_eq!(api.list(HEALTH_CHECK, "").await?.len(), 2);

    step("Change the memory variable ", async {
        let old = api.list(MACHINE, "").await?;
        let mut variables = api.get(CLUSTER, "c").await?["spec"]["topology"]["variables"].take();
        let memory = variables.as_array_mut().into_iter().flatten().find(|it| it["name"] == "memory");
        memory.context("no memory variable")?["value"] = json!("6Gi");
        api.patch(CLUSTER, "c", json!({ "spec": { "topology": { "variables": variables } } })).await?;
        Ok((until_machines(&api, "c", 2, &old).await?, String::new()))
    })
    .await?;
    let vms = api.list(VM, "").await?;
    let memory: Vec<_> =
        vms.iter().map(|vm| &vm["spec"]["template"]["spec"]["domain"]["memory"]["guest"]).collect();
    assert_eq!(memory, ["6Gi", "6Gi"]);
    demo::delete_cluster(plane, &api, "c").await
}
