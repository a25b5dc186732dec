//! The `production` flavor with one control-plane guest and one worker, and the node image of `make node-image`.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE, until_machines};
use capkv_lab::csi::Workload;
use capkv_lab::demo::{self, step};
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::{REGISTRY, digest_of};
use capkv_lab::production::{self, lacks_programs};
use capkv_lab::stand_in::full_guest::kubernetes_version;
use capkv_lab::stand_in::volumes::VOLUME_CLAIM;
use capkv_lab::wait::within;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![
    a_template_tells_what_kubevirt_refuses,
    the_recipes_image_runs_a_pod_and_restarts,
    one_command_makes_a_finished_cluster needs lacks_programs(),
];

async fn a_template_tells_what_kubevirt_refuses() -> Result<()> {
    with_cluster(async |cluster| {
        let usual = cluster.worker_of("lb", &IDLE).await?;
        for (template, domain, reason, words) in [
            ("right", json!({}), "VMAccepted", "Tried in"),
            (
                "typo",
                json!({ "cpu": { "corse": 2 } }),
                "InvalidVMTemplate",
                "corse",
            ),
            (
                "no-network",
                json!({ "devices": { "interfaces": [{ "name": "lan", "bridge": {} }] } }),
                "InvalidVMTemplate",
                "lan",
            ),
        ] {
            let mut spec = usual.clone();
            *instance(&mut spec) = merged(instance(&mut spec).take(), json!({ "domain": domain }));
            cluster
                .api
                .create(
                    KV_MACHINE_TEMPLATE,
                    template,
                    json!({ "spec": { "template": { "spec": spec } } }),
                )
                .await?;
            let message = cluster
                .api
                .until_condition(KV_MACHINE_TEMPLATE, template, "VMAccepted", reason)
                .await?;
            ensure!(message.contains(words), "{message}");
        }
        ensure!(cluster.api.list(VM, "").await?.is_empty(), "a dry run made a VM");
        Ok(())
    })
    .await
}

/// It has no container images, so kubeadm cannot run here. Its kubelet joins without.
async fn the_recipes_image_runs_a_pod_and_restarts() -> Result<()> {
    with_cluster(async |cluster| {
        let image = format!("{REGISTRY}/lab/recipe:1");
        let variables = [("NODE_VM_IMAGE_TEMPLATE", image.as_str()), ("NODE_MEMORY", "1Gi"), ("ROOT_VOLUME_SIZE", "8Gi")];
        let spec = cluster.worker_of("persistent-storage", &variables).await?;
        cluster.add_machine("recipe", &spec, &cluster.kubelet_user_data(&[])?).await?;
        let tenant = &cluster.tenant.api;
        let node = within(LONG_PATIENCE, || tenant.until_exists(NODE, "recipe")).await?["status"].take();
        ensure!(node["nodeInfo"]["kubeletVersion"] == kubernetes_version().await?, "{node}");

        let (pods, container) = (tenant.within("default"), json!({ "name": "a", "image": "localhost/lab/pause:1" }));
        pods.ensure(SERVICE_ACCOUNT, "default", json!({})).await?;
        let spec = json!({ "containers": [container], "nodeName": "recipe", "hostNetwork": true, "automountServiceAccountToken": false });
        pods.create(POD, "recipe", json!({ "spec": spec })).await?;
        pods.until(POD, "recipe", is_ready).await?;
        let has_grown = |node: &Value| {
            let room = text(&node["status"]["capacity"]["ephemeral-storage"]).trim_end_matches("Ki");
            room.parse().is_ok_and(|kibibytes: u64| kibibytes > 7 << 20)
        };
        tenant.until(NODE, "recipe", has_grown).await?;

        // The next instance has another MAC address than the one that cloud-init has seen.
        cluster.api.delete(VMI, "recipe").await?;
        let has_rebooted = |now: &Value| now["status"]["nodeInfo"]["bootID"] != node["nodeInfo"]["bootID"];
        within(LONG_PATIENCE, || tenant.until(NODE, "recipe", has_rebooted)).await.map(drop)
    })
    .await
}

async fn one_command_makes_a_finished_cluster() -> Result<()> {
    let plane = &crate::lab().await?.plane;
    let (api, version) = (plane.namespace("production").await?, kubernetes_version().await?);
    let image = format!(
        "{REGISTRY}/lab/node:{version}@{}",
        digest_of("lab/node", &version).await?
    );
    let tenant = step("clusterctl generate cluster c --flavor production | kubectl apply ", async {
        let environment = [("NODE_VM_IMAGE_TEMPLATE", image.as_str()), ("KUBERNETES_VERSION", &version), ("CONTROL_PLANE_REPLICAS", "1"), ("WORKER_REPLICAS", "1"), ("ROOT_VOLUME_SIZE", "6Gi")];
        let variables = json!({ "imageCache": { "size": "5Gi" }, "registryMirror": format!("http://{REGISTRY}"), "volumeDeletionPolicy": "Delete" });
        production::apply(plane, &api, "c", &environment, variables).await?;
        until_machines(&api, "c", 2, &[]).await?;
        let tenant = clusterctl::tenant(plane, &api, "c").await?;
        let nodes = tenant.until_nodes(2).await?;
        Ok((tenant, nodes + &production::until_one_import(&api).await?))
    })
    .await?;
    let machine = async |labels| api.list(MACHINE, labels).await?.pop().context("no Machine");
    let (member, worker) = (
        machine("cluster.x-k8s.io/control-plane").await?,
        machine("!cluster.x-k8s.io/control-plane").await?,
    );
    step("Call a Pod on the other Node, by address and by name ", async {
        Ok((
            (),
            production::check_network(&tenant, [name(&worker), name(&member)]).await?,
        ))
    })
    .await?;
    demo::expose(&tenant, &api).await?;
    step("Write to a claim ", async {
        let pods = Workload::new(&tenant);
        pods.claim("data", None, 64).await?;
        pods.read_on("data", name(&worker)).await?;
        Ok(((), tenant.kubectl("get pvc").await?))
    })
    .await?;
    demo::delete_cluster(plane, &api, "c").await?;
    api.until_none(&[DATA_VOLUME, VOLUME_CLAIM, RESOURCE_SET], "")
        .await
}
