//! capkv's own share of the time from applying a finished cluster to its last Ready Node.
//!
//! The steps come in Cluster API's order. Each is timed from the start of the write that lets capkv go on until
//! its result shows, so the figure holds those writes too.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::report::Column;
use super::stage::{Moments, Stage, once_each, readiness, unlimited};
use super::{machines, services};
use crate::api::{CLUSTER_NAME, condition, items, merged, name};
use crate::kinds::*;
use crate::stand_in::cluster_api::{is_provisioned, machine_spec, part_of, reference};
use crate::vm_specs;

const ROUNDS: usize = 5;
/// A control plane grows by one member at a time. The workers come together, and in truth do not wait for it.
const WAVES: [&[&str]; 4] = [
    &["member-0"],
    &["member-1"],
    &["member-2"],
    &["worker-0", "worker-1", "worker-2"],
];
const STEPS: [&str; 5] = [
    "The cluster, until it has its address",
    "The add-ons, until their Deployments are made",
    "The CCM's start, until it has initialised the first Node",
    "Machines, until their VMs are made, with the image cache",
    "Ready VMs, until their machines are provisioned and their Nodes initialised",
];

pub async fn measure(column: &mut Column<'_>) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(round().await?);
    }
    column.add_median(
        "capkv's share for three members and three workers",
        rounds.iter().map(|times| times.iter().sum()).collect(),
    );
    for (index, step) in STEPS.into_iter().enumerate() {
        column.add_median(
            &format!("… {step}"),
            rounds.iter().map(|times| times[index]).collect(),
        );
    }
    Ok(())
}

async fn round() -> Result<[Duration; 5]> {
    let stage = Stage::start().await?;
    let (api, nodes) = (&stage.api, &stage.tenant.api);
    let _provider = machines::capkv(&stage).await?;
    let importer = api.clone();
    let _importer = once_each(
        api,
        DATA_VOLUME,
        |_| true,
        1,
        move |image| {
            let api = importer.clone();
            async move {
                api.patch_status(DATA_VOLUME, name(&image), json!({ "phase": "Succeeded" }))
                    .await
                    .map(drop)
            }
        },
    );
    let (addressed, _clusters) = Moments::watch(api, KV_CLUSTER, is_provisioned);
    let (installed, _addons) = Moments::watch(api, KV_CLUSTER, |cluster| {
        condition(cluster, "AddonsInstalled")["status"] == "True"
    });
    let (made, _vms) = Moments::watch(api, VM, |_| true);
    let (provisioned, _machines) = Moments::watch(api, KV_MACHINE, is_provisioned);
    let (initialised, _nodes) = Moments::watch(nodes, NODE, |node| {
        items(&node["spec"]["taints"]).is_empty() && node["metadata"]["labels"]["joined"] == ""
    });
    api.create_secret(
        "c-kubeconfig",
        "value",
        std::fs::read(unlimited(&stage.tenant, "default").await?)?,
    )
    .await?;
    stage.take_requests_until_quiet().await?;

    let mut times = [Duration::ZERO; 5];
    let start = add_cluster(&stage).await?;
    times[0] = addressed.of("c").await? - start;
    api.patch_status(
        CLUSTER,
        "c",
        json!({ "initialization": { "infrastructureProvisioned": true } }),
    )
    .await?;
    let mut ccm = None;
    for wave in WAVES {
        let last = async |moments: &Moments| {
            anyhow::Ok(
                try_join_all(wave.iter().map(|name| moments.of(name)))
                    .await?
                    .into_iter()
                    .max()
                    .unwrap_or(start),
            )
        };
        let owners = try_join_all(wave.iter().map(|name| add_owner(&stage, name))).await?;
        let start = Instant::now();
        try_join_all(owners.iter().map(|owner| add_machine(&stage, owner))).await?;
        times[3] += last(&made).await? - start;
        times[4] += last(&provisioned).await? - last(&stage.booted).await?;

        let start = Instant::now();
        let taint =
            json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
        let joined = json!({ "metadata": { "labels": { "joined": "" } }, "spec": { "taints": [taint] }, "status": readiness(true) });
        try_join_all(wave.iter().map(|name| nodes.patch(NODE, name, joined.clone()))).await?;
        if ccm.is_some() {
            times[4] += last(&initialised).await? - start;
            continue;
        }
        api.patch_status(
            CLUSTER,
            "c",
            json!({ "initialization": { "controlPlaneInitialized": true } }),
        )
        .await?;
        times[1] = installed.of("c").await? - start;
        let start = Instant::now();
        ccm = Some(services::capkv(&stage).await?);
        times[2] = last(&initialised).await? - start;
    }
    Ok(times)
}

/// As the `production` class makes it. Returns when the write of the KubevirtCluster began.
async fn add_cluster(stage: &Stage) -> Result<Instant> {
    let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, "c"), "clusterNetwork": { "pods": { "cidrBlocks": ["10.243.0.0/16"] } } });
    let cluster = stage
        .api
        .create(
            CLUSTER,
            "c",
            json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": spec }),
        )
        .await?;
    let spec = json!({
        "controlPlaneServiceTemplate": { "spec": { "type": "LoadBalancer" } }, "isolation": {}, "imageCache": {},
        "stopOnVersionMismatch": true, "addons": { "cloudController": {}, "storage": {}, "network": {} },
    });
    let start = Instant::now();
    stage
        .api
        .create(
            KV_CLUSTER,
            "c",
            json!({ "metadata": part_of(&cluster), "spec": spec }),
        )
        .await?;
    Ok(start)
}

async fn add_owner(stage: &Stage, name: &str) -> Result<Value> {
    stage
        .api
        .create_secret(name, "value", machines::user_data())
        .await?;
    let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/control-plane": name.starts_with("member").then_some("") });
    let spec = machine_spec("c", name, json!({ "dataSecretName": name }));
    stage
        .api
        .create(
            MACHINE,
            name,
            merged(
                json!({ "spec": spec }),
                json!({ "metadata": { "labels": labels } }),
            ),
        )
        .await
}

async fn add_machine(stage: &Stage, owner: &Value) -> Result<Value> {
    let mut vm = vm_specs::with([vm_specs::data_volume("ReadWriteOnce")]);
    vm["dataVolumeTemplates"][0]["spec"]["source"] =
        json!({ "registry": { "url": "docker://localhost/lab/node" } });
    let spec = json!({ "virtualMachineBootstrapCheck": { "checkStrategy": "none" }, "virtualMachineTemplate": { "spec": vm } });
    let metadata = merged(part_of(owner), json!({ "labels": owner["metadata"]["labels"] }));
    stage
        .api
        .create(
            KV_MACHINE,
            name(owner),
            json!({ "metadata": metadata, "spec": spec }),
        )
        .await
}
