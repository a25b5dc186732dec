//! capkv alone, at ten times the size and more.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::report::Column;
use super::stage::{Moments, Request, Stage, many, readiness, until_started};
use super::{machines, services};
use crate::api::{condition, text};
use crate::kinds::*;
use crate::management::PROVIDER_NAMESPACE;
use crate::relay::Relay;
use crate::stand_in::cluster_api::is_provisioned;
use crate::vm_specs;

const MACHINES: usize = 2000;
const SERVICES: usize = 1000;
const NODES: usize = 100;
const UNRELATED: usize = 10_000;
/// How many single changes are timed during a bulk job.
const PROBES: usize = 5;

pub async fn measure(column: &mut Column<'_>) -> Result<()> {
    many_machines(column).await?;
    many_services(column).await?;
    unrelated_objects(column).await
}

fn writes(requests: &[Request]) -> f64 {
    requests.iter().filter(|request| request.is_write()).count() as f64
}

/// Also names them, since there should be none.
fn needless_writes(requests: &[Request]) -> f64 {
    requests
        .iter()
        .filter(|request| request.is_write())
        .take(10)
        .for_each(|request| println!("{} {}", request.verb, request.path));
    writes(requests)
}

async fn many_machines(column: &mut Column<'_>) -> Result<()> {
    let stage = Stage::start().await?;
    let (api, provider) = (&stage.api, machines::capkv(&stage).await?);
    let (provisioned, _watch) = Moments::watch(api, KV_MACHINE, is_provisioned);
    let is_down =
        |machine: &Value| is_provisioned(machine) && condition(machine, "Ready")["status"] == "False";
    let (down, _other_watch) = Moments::watch(api, KV_MACHINE, is_down);
    let (made, _third_watch) = Moments::watch(api, VM, |_| true);
    stage.cluster("c", json!({})).await?;
    machines::add_owner(api, "last").await?;
    many(PROBES, async |index| {
        machines::add_owner(api, &format!("probe-{index}")).await
    })
    .await?;
    many(PROBES, async |index| {
        machines::add_machine(api, &format!("probe-{index}")).await
    })
    .await?;
    many(MACHINES, async |index| {
        machines::add_owner(api, &format!("bulk-{index}")).await
    })
    .await?;
    stage.take_requests_until_quiet().await?;

    let start = Instant::now();
    let probes = async {
        let mut slowest = Duration::ZERO;
        for index in 0..PROBES {
            stage
                .booted
                .of(&format!("bulk-{}", index * MACHINES / PROBES))
                .await?;
            let name = format!("probe-{index}");
            api.patch(VMI, &name, json!({ "status": readiness(false) }))
                .await?;
            let changed = Instant::now();
            slowest = slowest.max(down.of(&name).await? - changed);
        }
        Ok(slowest)
    };
    let bulk_and_one_more = async {
        many(MACHINES, async |index| {
            machines::add_machine(api, &format!("bulk-{index}")).await
        })
        .await?;
        machines::add_machine(api, "last").await?;
        let added = Instant::now();
        anyhow::Ok(made.of("last").await? - added)
    };
    let (slowest, wait) = tokio::try_join!(probes, bulk_and_one_more)?;
    let end = provisioned.of_all("bulk", MACHINES).await?;
    column.add(
        &format!("{MACHINES} machines at once"),
        (end - start).as_secs_f64(),
        "s",
    );
    column.add(
        "… the slowest change to another machine meanwhile",
        slowest.as_secs_f64() * 1000.0,
        "ms",
    );
    column.add(
        "… one more machine, added behind them, until it has a VM",
        wait.as_secs_f64() * 1000.0,
        "ms",
    );
    column.add(
        "… API requests per machine",
        machines::per_machine(&stage.take_requests_until_quiet().await?, MACHINES),
        "",
    );
    let (memory, time) = provider.usage()?;
    column.add("… provider peak memory", memory, "MiB");
    column.add("… provider CPU", time, "s");

    drop(provider);
    let relay = Relay::to(&stage.management).await?;
    let provider = machines::capkv_with(&relay.kubeconfig_of(PROVIDER_NAMESPACE, "capk-manager").await?)?;
    until_started(&provider).await?;
    column.add(
        "… writes after a restart of the provider",
        needless_writes(&stage.take_requests_until_quiet().await?),
        "",
    );
    column.add("… its peak memory then", provider.usage()?.0, "MiB");

    relay.reset();
    // A change that the provider answers shows that it is watching again.
    api.patch(VMI, "last", json!({ "status": readiness(false) }))
        .await?;
    down.of("last").await?;
    let mut reads = stage.take_requests_until_quiet().await?;
    reads.retain(|request| !request.is_write());
    column.add(
        "… lists and reads after its connection is reset",
        reads.len() as f64,
        "",
    );
    Ok(())
}

fn mirror(uid: &str) -> String {
    format!("a{:.31}", uid.replace('-', ""))
}

async fn many_services(column: &mut Column<'_>) -> Result<()> {
    let stage = Stage::start().await?;
    let (served, _watch) = services::prepare(&stage, NODES).await?;
    let ccm = services::capkv(&stage).await?;
    services::time_one(&stage, &served, "first").await?;
    let time = services::time_many(&stage, &served, "bulk", SERVICES - 1).await?;
    column.add(
        &format!("{SERVICES} Services at once, over {NODES} nodes"),
        time.as_secs_f64(),
        "s",
    );
    stage.take_requests_until_quiet().await?;
    let (memory, time) = ccm.usage()?;
    column.add("… CCM peak memory", memory, "MiB");
    column.add("… CCM CPU", time, "s");

    services::add_worker(&stage, NODES).await?;
    stage.take_requests_until_quiet().await?;
    column.add(
        "… slices once there is one more node",
        stage.api.list(SLICE, "").await?.len() as f64,
        "",
    );
    stage
        .tenant
        .api
        .patch_status(NODE, "worker-0", readiness(false))
        .await?;
    column.add(
        "… writes when one node then fails",
        writes(&stage.take_requests_until_quiet().await?),
        "",
    );

    let is_edited = |service: &Value| service["spec"]["ports"][0]["port"] == 81;
    let (edited, _other_watch) = Moments::watch(&stage.api, SERVICE, is_edited);
    let tenant = stage.tenant.api.within("default");
    stage.take_requests_until_quiet().await?;
    stage
        .tenant
        .api
        .patch_status(NODE, "worker-0", readiness(true))
        .await?;
    let (mut slowest_new, mut slowest_edit) = (Duration::ZERO, Duration::ZERO);
    for index in 0..PROBES {
        slowest_new = slowest_new.max(services::time_one(&stage, &served, &format!("probe-{index}")).await?);
        let old = format!("bulk-{}", SERVICES / 2 + index);
        let service = tenant
            .patch(SERVICE, &old, json!({ "spec": { "ports": [{ "port": 81 }] } }))
            .await?;
        let changed = Instant::now();
        slowest_edit =
            slowest_edit.max(edited.of(&mirror(text(&service["metadata"]["uid"]))).await? - changed);
    }
    column.add(
        "… the slowest new Service while that node returns",
        slowest_new.as_secs_f64() * 1000.0,
        "ms",
    );
    column.add(
        "… the slowest edit of a Service meanwhile",
        slowest_edit.as_secs_f64() * 1000.0,
        "ms",
    );
    stage.take_requests_until_quiet().await?;

    drop(ccm);
    let ccm = services::capkv(&stage).await?;
    until_started(&ccm).await?;
    column.add(
        "… writes after a restart of the CCM",
        needless_writes(&stage.take_requests_until_quiet().await?),
        "",
    );
    Ok(())
}

async fn unrelated_objects(column: &mut Column<'_>) -> Result<()> {
    let stage = Stage::start().await?;
    let provider = machines::capkv(&stage).await?;
    stage.cluster("c", json!({})).await?;
    machines::add_owner(&stage.api, "m").await?;
    machines::add_machine(&stage.api, "m").await?;
    stage.api.until(KV_MACHINE, "m", is_provisioned).await?;
    let before = provider.usage()?.0;

    let other = stage.management.namespace("other").await?;
    other.create(SERVICE_ACCOUNT, "default", json!({})).await?;
    let pod = json!({ "spec": { "containers": [{ "name": "a", "image": "a" }] } });
    let vm = json!({ "spec": vm_specs::with([json!({ "runStrategy": "Halted" })]) });
    for (kind, object) in [
        (
            SECRET,
            json!({ "stringData": { "value": machines::user_data() } }),
        ),
        (POD, pod),
        (VM, vm),
    ] {
        many(UNRELATED, async |index| {
            other.create(kind, &format!("o-{index}"), object.clone()).await
        })
        .await?;
    }
    let restarted = machines::capkv(&stage).await?;
    until_started(&restarted).await?;
    stage.take_requests_until_quiet().await?;
    let added = provider.usage()?.0.max(restarted.usage()?.0) - before;
    column.add(
        &format!("Provider memory added by {UNRELATED} each of unrelated Secrets, Pods and VMs"),
        added,
        "MiB",
    );
    Ok(())
}
