//! Scaling, rolling and remediation.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{LONG_PATIENCE, until_machines};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::launcher;
use capkv_lab::network;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::{eventually, within};
use serde_json::{Value, json};

use crate::home;

capkv_lab::tests![
    scaling_and_rolling_lose_no_request,
    a_sick_vm_is_restarted_and_a_dead_one_is_replaced,
    a_topology_rolls_when_its_memory_changes,
    the_fleets_ccm_serves_a_cluster_that_has_none,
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
        change(
            "Scale to 3 workers ",
            MACHINE_DEPLOYMENT,
            "c-md-0",
            json!({ "replicas": 3 }),
            4,
            &[],
        )
        .await?;
        change(
            "Scale to 2 workers ",
            MACHINE_DEPLOYMENT,
            "c-md-0",
            json!({ "replicas": 2 }),
            3,
            &[],
        )
        .await?;
        let pool = api.get(MACHINE_DEPLOYMENT, "c-md-0").await?;
        let current = text(&pool["spec"]["template"]["spec"]["infrastructureRef"]["name"]);
        let template = api.get(KV_MACHINE_TEMPLATE, current).await?;
        api.create(KV_MACHINE_TEMPLATE, "next", json!({ "spec": template["spec"] }))
            .await?;
        let next = json!({ "template": { "spec": { "infrastructureRef": { "name": "next" } } } });
        let old = api.list(MACHINE, WORKERS).await?;
        change("Roll the workers ", MACHINE_DEPLOYMENT, "c-md-0", next, 3, &old).await?;
        step("Drain the host of a worker with a container disk ", async {
            let leaving = api.list(MACHINE, WORKERS).await?;
            launcher::drain(plane, &api.get(VMI, name(&leaving[0])).await?).await?;
            Ok((until_machines(&api, "c", 3, &leaving[..1]).await?, String::new()))
        })
        .await
    };
    without_losing_a_request(&url, changes).await?;
    demo::delete_cluster(plane, &api, "c").await
}

/// Calls the URL without pause while the changes are made.
pub async fn without_losing_a_request<T>(url: &str, changes: impl Future<Output = Result<T>>) -> Result<()> {
    let answered = Cell::new(0);
    let requests = async {
        loop {
            if let Err(error) = network::get(url).await {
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
    Ok(())
}

/// What any workload needs to live through a roll: a second Pod, a readiness probe, a budget and a late stop.
pub async fn make_highly_available(tenant: &Tenant) -> Result<()> {
    let default = tenant.api.within("default");
    let mut containers =
        default.get(DEPLOYMENT, "web").await?["spec"]["template"]["spec"]["containers"].take();
    containers[0]["readinessProbe"] =
        json!({ "httpGet": { "port": 8080 }, "periodSeconds": 1, "timeoutSeconds": 5 });
    // When the member with the leading controller manager goes, no endpoint is updated until its lease of 15 s ends.
    containers[0]["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 20 } } });
    let spec = json!({ "replicas": 2, "template": { "spec": { "containers": containers } } });
    default.patch(DEPLOYMENT, "web", json!({ "spec": spec })).await?;
    tenant
        .kubectl("create poddisruptionbudget web --selector=app=web --min-available=1")
        .await?;
    tenant
        .kubectl("rollout status deployment web --timeout=2m")
        .await?;
    default.until_all_ready(POD, 2).await.map(drop)
}

async fn a_sick_vm_is_restarted_and_a_dead_one_is_replaced() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("remediation").await?;
    let variables = [("NODE_LOST_TIMEOUT_SECONDS", "10")];
    let tenant = full::create(
        plane,
        &api,
        "c",
        "--flavor persistent-storage-kccm",
        1,
        &variables,
    )
    .await?;
    let worker = api.list(MACHINE, WORKERS).await?.pop().context("no worker")?;
    let vm = name(&worker);

    let spec = json!({ "template": { "spec": { "retryLimit": 1, "timeoutSeconds": 90 } } });
    api.create(KV_REMEDIATION_TEMPLATE, "restart", json!({ "spec": spec }))
        .await?;
    let template = json!({ "apiVersion": KV_REMEDIATION.api_version, "kind": KV_REMEDIATION_TEMPLATE.name, "name": "restart" });
    api.patch(
        HEALTH_CHECK,
        "c",
        json!({ "spec": { "remediation": { "templateRef": template } } }),
    )
    .await?;

    step("Cut a worker off, and wait for its VM to be restarted ", async {
        let address_of = |vmi: &Value| text(&vmi["status"]["interfaces"][0]["ipAddress"]).to_owned();
        let (node, vmi) = (tenant.api.get(NODE, vm).await?, api.get(VMI, vm).await?);
        network::disconnect(address_of(&vmi).parse()?).await?;
        let is_next = |other: &Value| other["metadata"]["uid"] != vmi["metadata"]["uid"] && is_ready(other);
        let address = address_of(&within(LONG_PATIENCE, || api.until(VMI, vm, is_next)).await?);
        let is_back = |node: &Value| is_ready(node) && node["status"]["addresses"][0]["address"] == address;
        assert_eq!(
            tenant.api.until(NODE, vm, is_back).await?["metadata"]["uid"],
            node["metadata"]["uid"]
        );
        api.until_gone(KV_REMEDIATION, vm).await?;
        until_machines(&api, "c", 2, &[]).await?;
        assert_eq!(
            api.get(MACHINE, vm).await?["metadata"]["uid"],
            worker["metadata"]["uid"]
        );
        Ok(((), String::new()))
    })
    .await?;
    let url = format!("http://{}/", demo::expose(&tenant, &api).await?);

    step("Switch it off, and wait for the MachineHealthCheck ", async {
        api.patch(VM, vm, json!({ "spec": { "runStrategy": "Halted" } }))
            .await?;
        until_machines(&api, "c", 2, std::slice::from_ref(&worker)).await?;
        api.until_event(vm, "MachineMarkedUnhealthy").await?;
        assert_eq!(api.find(VM, vm).await?, None);
        Ok(((), eventually(|| network::get(&url)).await?))
    })
    .await?;
    demo::delete_cluster(plane, &api, "c").await
}

async fn a_topology_rolls_when_its_memory_changes() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("topology").await?;
    full::create(
        plane,
        &api,
        "c",
        "--flavor topology",
        1,
        &[("SERVICE_TYPE", "LoadBalancer")],
    )
    .await?;
    assert!(!ingress(&api.get(SERVICE, "c-lb").await?).is_empty());
    assert_eq!(api.list(HEALTH_CHECK, "").await?.len(), 2);

    step("Change the memory variable ", async {
        let old = api.list(MACHINE, "").await?;
        let mut variables = api.get(CLUSTER, "c").await?["spec"]["topology"]["variables"].take();
        let memory = variables
            .as_array_mut()
            .into_iter()
            .flatten()
            .find(|variable| variable["name"] == "memory");
        memory.context("no memory variable")?["value"] = json!("6Gi");
        api.patch(
            CLUSTER,
            "c",
            json!({ "spec": { "topology": { "variables": variables } } }),
        )
        .await?;
        Ok((until_machines(&api, "c", 2, &old).await?, String::new()))
    })
    .await?;
    let vms = api.list(VM, "").await?;
    let memory: Vec<_> = vms
        .iter()
        .map(|vm| &vm["spec"]["template"]["spec"]["domain"]["memory"]["guest"])
        .collect();
    assert_eq!(memory, ["6Gi", "6Gi"]);
    demo::delete_cluster(plane, &api, "c").await
}

async fn the_fleets_ccm_serves_a_cluster_that_has_none() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("fleet").await?;
    let tenant = full::create(plane, &api, "c", "--flavor lb-fleet", 1, &[]).await?;
    demo::expose(&tenant, &api).await?;
    assert!(api.list(DEPLOYMENT, "").await?.is_empty());
    demo::delete_cluster(plane, &api, "c").await
}
