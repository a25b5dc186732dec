//! The provider's work.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use tokio_util::sync::DropGuard;

use super::report::Column;
use super::stage::{Moments, Request, Stage, many, unlimited};
use super::{Contender, Tuning, bare};
use crate::api::{Api, CLUSTER_NAME, owned_by};
use crate::kinds::*;
use crate::management::PROVIDER_NAMESPACE;
use crate::network::next_port;
use crate::pki;
use crate::process::{Daemon, command};
use crate::sandbox::{self, STATE};
use crate::stand_in::cluster_api::{is_provisioned, machine_spec};
use crate::vm_specs;

const COUNT: usize = 200;
/// The Go provider looks at everything once in this time.
const IDLE_TIME: Duration = Duration::from_secs(60);

pub async fn compare(contender: &Contender, column: &mut Column<'_>) -> Result<()> {
    let stage = Stage::start().await?;
    let (provisioned, _watch) = Moments::watch(&stage.api, KV_MACHINE, is_provisioned);
    let (program, _bare) = start(&stage, contender).await?;
    let mut times = Vec::new();
    for index in 0..contender.samples() {
        let name = format!("single-{index}");
        add_owner(&stage.api, &name).await?;
        add_machine(&stage.api, &name).await?;
        times.push(provisioned.of(&name).await? - stage.booted.of(&name).await?);
    }
    column.add_median("VMI ready to machine provisioned", times);

    many(COUNT, async |index| {
        add_owner(&stage.api, &format!("bulk-{index}")).await
    })
    .await?;
    stage.take_requests()?;
    let start = Instant::now();
    many(COUNT, async |index| {
        add_machine(&stage.api, &format!("bulk-{index}")).await
    })
    .await?;
    let end = provisioned.of_all("bulk", COUNT).await?;
    column.add(
        &format!("{COUNT} machines at once"),
        (end - start).as_secs_f64(),
        "s",
    );
    let Some(program) = program else { return Ok(()) };
    let requests = match contender {
        Contender::Capkv => stage.take_requests_until_quiet().await?,
        _ => stage.take_requests()?,
    };
    column.add(
        "API requests per machine, Events and the Node patch aside",
        per_machine(&requests, COUNT),
        "",
    );
    let (memory, time) = program.usage()?;
    column.add("Provider peak memory", memory, "MiB");
    column.add("Provider CPU", time, "s");

    column.add("Idle requests per minute", idle_requests(&stage).await?, "");
    Ok(())
}

/// Ten times the machines should take ten times the time and the processor, and no more.
pub async fn thousands(contender: &Contender, column: &mut Column<'_>) -> Result<()> {
    for count in [1000, 10_000] {
        let stage = Stage::start().await?;
        let (provisioned, _watch) = Moments::watch(&stage.api, KV_MACHINE, is_provisioned);
        let (program, _bare) = start(&stage, contender).await?;
        many(count, async |index| {
            add_owner(&stage.api, &format!("bulk-{index}")).await
        })
        .await?;
        let start = Instant::now();
        many(count, async |index| {
            add_machine(&stage.api, &format!("bulk-{index}")).await
        })
        .await?;
        let time = provisioned.of_all("bulk", count).await? - start;
        let for_each = |seconds: f64| seconds * 1000.0 / count as f64;
        column.add(
            &format!("Time for each of {count} machines"),
            for_each(time.as_secs_f64()),
            "ms",
        );
        let Some(program) = program else { continue };
        let idle = idle_requests(&stage).await?;
        let (memory, time) = program.usage()?;
        column.add(&format!("Provider CPU for each of {count}"), for_each(time), "ms");
        column.add(&format!("Provider peak memory at {count}"), memory, "MiB");
        column.add(&format!("Idle requests per minute at {count}"), idle, "");
    }
    Ok(())
}

/// With the cluster `c`. The bare client is no process, and runs while its guard is held.
async fn start(stage: &Stage, contender: &Contender) -> Result<(Option<Daemon>, Option<DropGuard>)> {
    let (program, bare) = match contender {
        Contender::Capkv => (Some(capkv(stage).await?), None),
        Contender::Bare => (None, Some(bare::provider(stage).await?)),
        Contender::Go { program, tuning } => (Some(go(stage, program, *tuning).await?), None),
    };
    stage.cluster("c", json!({})).await?;
    if program.is_some() {
        stage
            .api
            .until(KV_CLUSTER, "c", |cluster| cluster["status"]["ready"] == true)
            .await?;
    }
    Ok((program, bare))
}

async fn idle_requests(stage: &Stage) -> Result<f64> {
    // What is still to do for the last machines is not idleness.
    tokio::time::sleep(IDLE_TIME / 4).await;
    stage.take_requests()?;
    tokio::time::sleep(IDLE_TIME).await;
    Ok(stage.take_requests()?.len() as f64)
}

pub fn per_machine(requests: &[Request], machines: usize) -> f64 {
    let is_aside = |request: &Request| {
        request.resource == "events" || (request.resource == "nodes" && request.is_write())
    };
    requests.iter().filter(|request| !is_aside(request)).count() as f64 / machines as f64
}

pub async fn capkv(stage: &Stage) -> Result<Daemon> {
    capkv_with(&stage.account(PROVIDER_NAMESPACE, "capk-manager").await?)
}

pub fn capkv_with(kubeconfig: &str) -> Result<Daemon> {
    let arguments = format!(
        "--kubeconfig={kubeconfig} --health-addr=0 --diagnostics-address=:{} --webhook-port=0 --image=a --csi-image=b",
        next_port()
    );
    Daemon::start(
        &format!("provider-{}", next_port()),
        &mut command(sandbox::built("capkv-provider"), &arguments),
    )
}

async fn go(stage: &Stage, program: &std::path::Path, tuning: Tuning) -> Result<Daemon> {
    let identity = pki::issue(["webhook"])?;
    sandbox::write("go/tls.crt", identity.certificate)?;
    sandbox::write("go/tls.key", identity.key)?;
    let arguments = format!(
        "--kubeconfig={} --health-addr=0 --diagnostics-address=:{} --webhook-port={} --webhook-cert-dir={STATE}/go {} {}",
        unlimited(&stage.management, PROVIDER_NAMESPACE).await?,
        next_port(),
        next_port(),
        if tuning == Tuning::None {
            ""
        } else {
            "--concurrency=50 --kube-api-qps=5000 --kube-api-burst=5000"
        },
        if tuning == Tuning::Resyncing {
            "--sync-period=1s"
        } else {
            ""
        },
    );
    Daemon::start("go-provider", &mut command(program, &arguments))
}

/// About the size of a kubeadm worker's.
pub fn user_data() -> String {
    format!(
        "#cloud-config\nruncmd:\n{}",
        "- echo some of the work that joins a node to its cluster\n".repeat(30)
    )
}

/// Makes a Machine of the cluster `c`, and its bootstrap data.
pub async fn add_owner(api: &Api, name: &str) -> Result<()> {
    add_owner_in(api, "c", name).await
}

/// Makes a Machine of any cluster, with its KubevirtMachine.
pub async fn add_whole(api: &Api, cluster: &str, name: &str) -> Result<()> {
    add_owner_in(api, cluster, name).await?;
    add_machine(api, name).await
}

async fn add_owner_in(api: &Api, cluster: &str, name: &str) -> Result<()> {
    api.create_secret(name, "value", user_data()).await?;
    let spec = machine_spec(cluster, name, json!({ "dataSecretName": name }));
    api.create(
        MACHINE,
        name,
        json!({ "metadata": { "labels": { CLUSTER_NAME: cluster } }, "spec": spec }),
    )
    .await
    .map(drop)
}

pub async fn add_machine(api: &Api, name: &str) -> Result<()> {
    let spec = json!({
        "virtualMachineBootstrapCheck": { "checkStrategy": "none" },
        "virtualMachineTemplate": { "spec": vm_specs::with([vm_specs::node()]) },
    });
    let owner = api.get(MACHINE, name).await?;
    let metadata = json!({ "labels": owner["metadata"]["labels"], "ownerReferences": owned_by(&owner) });
    api.create(KV_MACHINE, name, json!({ "metadata": metadata, "spec": spec }))
        .await
        .map(drop)
}
