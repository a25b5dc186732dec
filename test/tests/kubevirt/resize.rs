//! A real guest grows through Cluster API's hooks while a Pod runs on it.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use capkv_api::quantity::Amount;
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE};
use capkv_lab::kinds::*;
use capkv_lab::reader::Reader;
use capkv_lab::sandbox;
use capkv_lab::stand_in::cluster_api::reference;
use capkv_lab::wait::within;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![a_worker_grows_while_its_pod_runs];

const HOST_ID: &str = "capk.cluster.x-k8s.io/host-id";
/// Under emulation, the usual guest's kernel takes no further CPU.
const NODE_IMAGE: &str = "localhost/lab/older-kernel:1";
const MIB: u64 = 1 << 20;

/// The production class's files for resizing. They come before its template's first action.
fn production_files() -> Result<Vec<Value>> {
    let patches =
        std::fs::read_to_string(sandbox::repository().join("templates/src/production/patches.yaml"))?;
    let template = patches
        .split_once("&files\n          template: |\n")
        .context("the class has no files")?
        .1;
    let mut files: Vec<Value> = serde_saphyr::from_str(template.split("{{").next().unwrap_or_default())?;
    files.retain(|file| text(&file["path"]).contains("resize"));
    Ok(files)
}

/// Makes a template of this size, and has the pool use it.
async fn set_size(cluster: &Cluster<'_>, sockets: u32, mebibytes: u64) -> Result<()> {
    let mut spec = cluster
        .worker_of("lb", &[("NODE_VM_IMAGE_TEMPLATE", NODE_IMAGE)])
        .await?;
    let own = json!({
        "networks": [{ "name": "default", "pod": {} }],
        "domain": {
            "cpu": { "sockets": sockets }, "memory": { "guest": format!("{mebibytes}Mi") },
            "devices": { "interfaces": [{ "name": "default", "masquerade": {} }] },
        },
    });
    *instance(&mut spec) = merged(instance(&mut spec).take(), own);
    let template = format!("{sockets}-{mebibytes}");
    cluster
        .api
        .create(
            KV_MACHINE_TEMPLATE,
            &template,
            json!({ "spec": { "template": { "spec": spec } } }),
        )
        .await?;
    // The guest boots from the Secret. Without the reference, Cluster API would end no update in place.
    cluster
        .api
        .ensure(
            KUBEADM_TEMPLATE,
            "pool",
            json!({ "spec": { "template": { "spec": { "format": "cloud-config" } } } }),
        )
        .await?;
    let bootstrap = json!({ "dataSecretName": "pool", "configRef": reference(KUBEADM_TEMPLATE, "pool") });
    let machine = json!({ "clusterName": NAME, "bootstrap": bootstrap, "infrastructureRef": reference(KV_MACHINE_TEMPLATE, &template) });
    let strategy =
        json!({ "type": "RollingUpdate", "rollingUpdate": { "maxSurge": 0, "maxUnavailable": 1 } });
    let pool = json!({ "spec": { "clusterName": NAME, "replicas": 1, "selector": {}, "rollout": { "strategy": strategy }, "template": { "spec": machine } } });
    cluster
        .api
        .ensure(MACHINE_DEPLOYMENT, "pool", pool.clone())
        .await?;
    cluster
        .api
        .patch(
            MACHINE_DEPLOYMENT,
            "pool",
            json!({ "spec": { "template": pool["spec"]["template"] } }),
        )
        .await
        .map(drop)
}

/// Waits until the pool's one Machine is up to date and its Node is ready with this size. Returns the Node.
async fn until_size(cluster: &Cluster<'_>, cpus: u64, mebibytes: u64) -> Result<Value> {
    within(LONG_PATIENCE, async || {
        let [machine] = &cluster.api.list(MACHINE, "").await?[..] else {
            anyhow::bail!("there is not one Machine")
        };
        let node = cluster.tenant.api.get(NODE, name(machine)).await?;
        let capacity = &node["status"]["capacity"];
        let fits = (mebibytes * 4 / 5..=mebibytes).contains(&(Amount::of(&capacity["memory"]).0 / MIB));
        ensure!(
            is_ready(&node) && Amount::of(&capacity["cpu"]).0 == cpus && fits,
            "the Node has {capacity}"
        );
        let current = condition(machine, "UpToDate");
        ensure!(
            current["status"] == "True" && machine["status"]["nodeRef"].is_object(),
            "{current}"
        );
        Ok(node)
    })
    .await
}

async fn a_worker_grows_while_its_pod_runs() -> Result<()> {
    let plane = &crate::lab().await?.plane;
    clusterctl::resolve_hooks(plane).await?;
    Reader::new(plane)
        .await?
        .follow("resize", "Turn on live resize")
        .await?;
    with_cluster(async |cluster| {
        let (api, tenant) = (&cluster.api, &cluster.tenant.api);
        let mut user_data: Value = serde_json::from_str(&cluster.kubelet_user_data(&["prepare-node"])?)?;
        user_data["write_files"] = json!([items(&user_data["write_files"]), &production_files()?].concat());
        api.create_secret("pool", "value", format!("#cloud-config\n{user_data}")).await?;
        api.create(CONFIG_MAP, "ccm", json!({})).await?;
        plane.apply_kustomization("config/ccm", &api.namespace).await?;
        let settings = "instancesV2: {zoneAndRegionEnabled: false, hostID: true}";
        api.patch(CONFIG_MAP, "ccm", json!({ "data": { "cloud-config": settings } })).await?;
        capkv_lab::process::run(&mut plane.kubectl(&format!("rollout restart -n {} deployment/ccm", api.namespace))).await?;
        set_size(cluster, 1, 1024).await?;
        let worker = name(&until_size(cluster, 1, 1024).await?).to_owned();
        let host_id = |node: &Value| node["metadata"]["labels"][HOST_ID].clone();
        let before = tenant.until(NODE, &worker, |node| host_id(node).is_string()).await?;

        let pods = tenant.within("default");
        pods.ensure(SERVICE_ACCOUNT, "default", json!({})).await?;
        let container = json!({ "name": "a", "image": capkv_lab::stand_in::pods::WEB_IMAGE });
        let spec = json!({ "containers": [container], "nodeName": worker, "hostNetwork": true, "automountServiceAccountToken": false });
        pods.create(POD, "stays", json!({ "spec": spec })).await?;
        let running = |pod: Value| ["containerID", "restartCount", "state"].map(|field| pod["status"]["containerStatuses"][0][field].clone());
        let container = running(pods.until(POD, "stays", is_ready).await?);
        let (made, host) = (api.identities(&[MACHINE, VM, VMI]).await?, api.get(VMI, &worker).await?["status"]["nodeName"].take());

        let start = Instant::now();
        set_size(cluster, 2, 2048).await?;
        let after = until_size(cluster, 2, 2048).await?;
        let (live, capacity) = (start.elapsed(), [&before, &after].map(|node| &node["status"]["capacity"]["memory"]));
        ensure!(api.identities(&[MACHINE, VM, VMI]).await? == made, "the machine was replaced");
        ensure!(after["status"]["nodeInfo"]["bootID"] == before["status"]["nodeInfo"]["bootID"]);
        ensure!(running(pods.until(POD, "stays", is_ready).await?) == container, "the Pod was restarted");
        ensure!(api.get(VMI, &worker).await?["status"]["nodeName"] != host);
        tenant.until(NODE, &worker, |node| host_id(node).is_string() && host_id(node) != host_id(&before)).await?;
        pods.delete(POD, "stays").await?;
        pods.until_gone(POD, "stays").await?;

        let start = Instant::now();
        set_size(cluster, 2, 1536).await?;
        ensure!(name(&until_size(cluster, 2, 1536).await?) != worker);
        println!("Growing from {} to {} took {live:.0?}, and a replacement {:.0?}", capacity[0], capacity[1], start.elapsed());
        Ok(())
    })
    .await
}
