//! The CCM's work.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;

use super::report::Column;
use super::stage::{Moments, Stage, WORK, many, readiness, running, unlimited};
use super::{Contender, Tuning, bare};
use crate::api::{CLUSTER_NAME, ingress, items, name};
use crate::kinds::*;
use crate::network::next_port;
use crate::process::{Daemon, command};
use crate::sandbox;
use crate::stand_in::Task;
use crate::vm_specs;

const COUNT: usize = 40;

pub async fn compare(contender: &Contender, column: &mut Column<'_>) -> Result<()> {
    let stage = Stage::start().await?;
    let (served, _watch) = prepare(&stage, 3).await?;
    let (program, _bare) = match contender {
        Contender::Capkv => (Some(capkv(&stage).await?), None),
        Contender::Bare => (None, Some(bare::ccm(&stage).await?)),
        Contender::Go { program, tuning } => {
            let (config, arguments) = if *tuning != Tuning::None {
                (
                    "loadBalancer: {creationPollInterval: 1}",
                    "--concurrent-service-syncs=50 --kube-api-qps=5000 --kube-api-burst=5000",
                )
            } else {
                ("", "")
            };
            let infra = unlimited(&stage.management, WORK).await?;
            (
                Some(start(&stage, program, &infra, config, arguments).await?),
                None,
            )
        }
    };
    time_one(&stage, &served, "first").await?;
    let mut times = Vec::new();
    for index in 0..contender.samples() {
        times.push(time_one(&stage, &served, &format!("single-{index}")).await?);
    }
    column.add_median("Service created to address published", times);
    let mut times = vec![time_many(&stage, &served, "bulk", COUNT).await?];
    let usage = program.as_ref().map(Daemon::usage).transpose()?;
    // Less than a second is too short to time once.
    for round in 1..contender.samples() / 2 {
        stage.take_requests_until_quiet().await?;
        times.push(time_many(&stage, &served, &format!("round{round}"), COUNT).await?);
    }
    column.add_median(&format!("{COUNT} Services at once"), times);
    if matches!(contender, Contender::Capkv) {
        column.add_median(
            "VM not ready to gone from the backends",
            time_departures(&stage).await?,
        );
    }
    if let Some((memory, time)) = usage {
        column.add("CCM peak memory", memory, "MiB");
        column.add("CCM CPU", time, "s");
    }
    Ok(())
}

/// With one Service left, as every mirror's slice is written in turn. From the start of KubeVirt's write.
async fn time_departures(stage: &Stage) -> Result<Vec<Duration>> {
    let services = stage.tenant.api.within("default");
    for service in services.list(SERVICE, "").await? {
        if !["first", "kubernetes"].contains(&name(&service)) {
            services.delete(SERVICE, name(&service)).await?;
        }
    }
    let set_ready = |is_ready| {
        stage
            .api
            .patch(VMI, "worker-0", json!({ "status": readiness(is_ready) }))
    };
    // No garbage collector runs, so the deleted mirrors' slices are still there.
    let mirrors = stage
        .api
        .list(SERVICE, "cluster.x-k8s.io/tenant-service-name=first")
        .await?;
    let of_mirror = format!(
        "kubernetes.io/service-name={}",
        name(mirrors.first().context("no mirror")?)
    );
    let slice = stage
        .api
        .list(SLICE, &of_mirror)
        .await?
        .pop()
        .context("no slice")?;
    let mut times = Vec::new();
    for _ in 0..Contender::Capkv.samples() {
        let (left, _watch) = Moments::watch(&stage.api, SLICE, |slice| items(&slice["endpoints"]).len() == 2);
        stage.take_requests_until_quiet().await?;
        let start = Instant::now();
        set_ready(false).await?;
        times.push(left.of(name(&slice)).await?.saturating_duration_since(start));
        set_ready(true).await?;
        stage
            .api
            .until(SLICE, name(&slice), |slice| items(&slice["endpoints"]).len() == 3)
            .await?;
    }
    Ok(times)
}

/// Makes running workers, and watches for Services to get their addresses.
pub async fn prepare(stage: &Stage, workers: usize) -> Result<(Moments, Task)> {
    many(workers, async |index| add_worker(stage, index).await).await?;
    Ok(Moments::watch(
        &stage.tenant.api.within("default"),
        SERVICE,
        |service| !ingress(service).is_empty(),
    ))
}

pub async fn add_worker(stage: &Stage, index: usize) -> Result<()> {
    let name = format!("worker-{index}");
    let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
    let spec = vm_specs::plain()["template"]["spec"].take();
    let vmi = json!({ "metadata": { "labels": labels }, "spec": spec, "status": running() });
    stage.api.create(VMI, &name, vmi).await?;
    let node = json!({ "spec": { "providerID": format!("kubevirt://{name}") }, "status": readiness(true) });
    stage.tenant.api.create(NODE, &name, node).await.map(drop)
}

pub async fn capkv(stage: &Stage) -> Result<Daemon> {
    start(
        stage,
        &sandbox::built("capkv-ccm"),
        &stage.account(WORK, "ccm").await?,
        "",
        "",
    )
    .await
}

async fn start(stage: &Stage, program: &Path, infra: &str, config: &str, arguments: &str) -> Result<Daemon> {
    let name = format!("ccm-{}", next_port());
    let arguments = format!(
        "--cloud-provider=kubevirt --cluster-name=c --cloud-config={} --kubeconfig={} --secure-port={} \
         --leader-elect=false --authentication-skip-lookup {arguments}",
        sandbox::write(&name, format!("kubeconfig: {infra}\nnamespace: {WORK}\n{config}"))?,
        unlimited(&stage.tenant, "default").await?,
        next_port(),
    );
    Daemon::start(&name, &mut command(program, &arguments))
}

/// From the API server's answer to the creation.
pub async fn time_one(stage: &Stage, served: &Moments, name: &str) -> Result<Duration> {
    expose(stage, name).await?;
    let start = Instant::now();
    Ok(served.of(name).await? - start)
}

pub async fn time_many(stage: &Stage, served: &Moments, prefix: &str, count: usize) -> Result<Duration> {
    let start = Instant::now();
    many(count, async |index| {
        expose(stage, &format!("{prefix}-{index}")).await
    })
    .await?;
    Ok(served.of_all(prefix, count).await? - start)
}

async fn expose(stage: &Stage, name: &str) -> Result<()> {
    let service = json!({ "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] } });
    stage
        .tenant
        .api
        .within("default")
        .create(SERVICE, name, service)
        .await
        .map(drop)
}
