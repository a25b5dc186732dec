//! The `production` flavor on three hosts, placed by the real scheduler, through the loss and the drain of one.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, LONG_PATIENCE, until_machines};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::network;
use capkv_lab::production::{self, lacks_programs};
use capkv_lab::reader::Reader;
use capkv_lab::stand_in::full_guest::kubernetes_version;
use capkv_lab::stand_in::kubevirt::steer;
use capkv_lab::stand_in::storage::Storage;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::{eventually, within};
use serde_json::{Value, json};

use crate::lifecycle::{make_highly_available, without_losing_a_request};
use crate::own_home;

capkv_lab::tests![it_survives_the_loss_and_the_drain_of_a_host needs lacks_programs()];

const HOST_ID: &str = "capk.cluster.x-k8s.io/host-id";
const MEMBERS: &str = "cluster.x-k8s.io/role=control-plane";
const WORKERS: &str = "cluster.x-k8s.io/role=worker";
/// Three members, and four workers so that one host has two.
const MACHINES: usize = 7;

/// The VMIs with these labels, by their host.
async fn by_host(api: &Api, labels: &str) -> Result<BTreeMap<String, Vec<Value>>> {
    let mut hosts = BTreeMap::<_, Vec<_>>::new();
    for vmi in api.list(VMI, labels).await? {
        hosts
            .entry(text(&vmi["status"]["nodeName"]).into())
            .or_default()
            .push(vmi);
    }
    Ok(hosts)
}

async fn host_with_two(api: &Api, labels: &str) -> Result<String> {
    let mut hosts = by_host(api, labels).await?.into_iter();
    Ok(hosts
        .find(|(_, vmis)| vmis.len() == 2)
        .context("no host has two")?
        .0)
}

async fn it_survives_the_loss_and_the_drain_of_a_host() -> Result<()> {
    let mut management = own_home("three-hosts").await?;
    management.schedule_on_three_hosts().await?;
    let (plane, api) = (&management.plane, management.plane.namespace("hosts").await?);
    let (_storage, mut reader) = (Storage::start(plane).await?, Reader::new(plane).await?);
    full::init(plane).await?;
    let tenant = step("Make a cluster whose members are on different hosts ", async {
        let image = format!("localhost/lab/node:{}", kubernetes_version().await?);
        let environment = [
            ("NODE_VM_IMAGE_TEMPLATE", image.as_str()),
            ("WORKER_REPLICAS", "4"),
        ];
        production::apply(
            plane,
            &api,
            "c",
            &environment,
            json!({ "cloudConfig": { "instancesV2": { "hostID": true } } }),
        )
        .await?;
        until_machines(&api, "c", MACHINES, &[]).await?;
        ensure!(
            by_host(&api, MEMBERS).await?.len() == 3,
            "two members share a host"
        );
        Ok((
            clusterctl::tenant(plane, &api, "c").await?,
            reader.run("capkv status c -n hosts").await?,
        ))
    })
    .await?;
    let url = format!("http://{}/", demo::expose(&tenant, &api).await?);
    make_highly_available(&tenant).await?;
    spread_over_hosts(&api, &tenant).await?;

    let lost = host_with_two(&api, WORKERS).await?;
    let gone = by_host(&api, MEMBERS)
        .await?
        .remove(&lost)
        .context("it has no member")?;
    step("Lose the host with a member and two workers ", async {
        for vmi in &by_host(&api, "").await?[&lost] {
            network::disconnect(text(&vmi["status"]["interfaces"][0]["ipAddress"]).parse()?).await?;
        }
        steer::lose_host(&api, &lost, true).await?;
        // kubectl makes new connections. One that the test has open may lead to the lost member, and hang.
        eventually(|| {
            tenant.kubectl("annotate --overwrite --request-timeout=10s service web written=meanwhile")
        })
        .await?;
        let answers = async || {
            for _ in 0..20 {
                network::get(&url).await?;
            }
            Ok(())
        };
        Ok((within(LONG_PATIENCE, answers).await?, String::new()))
    })
    .await?;
    step(
        "Mark it as off, and wait for its machines to come back elsewhere ",
        async {
            reader
                .run(&format!(
                    "kubectl taint node {lost} node.kubernetes.io/out-of-service:NoExecute"
                ))
                .await?;
            until_machines(&api, "c", MACHINES, &gone).await?;
            ensure!(
                eventually(|| tenant.kubectl("get service web -o yaml"))
                    .await?
                    .contains("written: meanwhile")
            );
            let status = reader.run("capkv status c -n hosts").await?;
            ensure!(status.contains("2 of the 3 control-plane VMs"), "{status}");
            Ok(((), status))
        },
    )
    .await?;
    steer::lose_host(&api, &lost, false).await?;
    reader
        .run(&format!(
            "kubectl taint node {lost} node.kubernetes.io/out-of-service-"
        ))
        .await?;
    tenant
        .kubectl("rollout status deployment web --timeout=8m")
        .await?;

    let drained = host_with_two(&api, MEMBERS).await?;
    reader
        .export("HOST", &drained)
        .replace("--timeout=1h", "--timeout=15m");
    without_losing_a_request(&url, async {
        reader.follow("drain-a-host", "Drain it").await?;
        until_machines(&api, "c", MACHINES, &[]).await
    })
    .await?;
    ensure!(!by_host(&api, "").await?.contains_key(&drained));
    println!("{}", reader.follow("drain-a-host", "Bring it back").await?);
    ensure!(
        eventually(|| tenant.kubectl("get service web -o yaml"))
            .await?
            .contains("written: meanwhile")
    );
    demo::delete_cluster(plane, &api, "c").await
}

/// Spread by Node, nine Pods would put at least four on the host with two workers.
async fn spread_over_hosts(api: &Api, tenant: &Tenant) -> Result<()> {
    let constraint = json!({
        "topologyKey": HOST_ID, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor",
        "labelSelector": { "matchLabels": { "app": "web" } }, "matchLabelKeys": ["pod-template-hash"],
    });
    let spec =
        json!({ "replicas": 9, "template": { "spec": { "topologySpreadConstraints": [constraint] } } });
    step("Spread nine Pods by the host's id ", async {
        let default = tenant.api.within("default");
        default.patch(DEPLOYMENT, "web", json!({ "spec": spec })).await?;
        tenant
            .kubectl("rollout status deployment web --timeout=5m")
            .await?;
        let pods = default.until_all_ready(POD, 9).await?;
        for (host, workers) in by_host(api, WORKERS).await? {
            let is_here = |pod: &&Value| {
                workers
                    .iter()
                    .any(|worker| pod["spec"]["nodeName"] == name(worker))
            };
            let count = pods.iter().filter(is_here).count();
            ensure!(count == 3, "{host} has {count} Pods");
        }
        Ok(((), tenant.kubectl(&format!("get nodes -L {HOST_ID}")).await?))
    })
    .await
}
