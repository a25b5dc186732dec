//! What the CSI driver's controller adds to the infra cluster's own time, and what it needs.

use std::path::Path;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{Stream, StreamExt};
use serde_json::{Value, json};

use super::Contender;
use super::report::{Column, Table};
use super::stage::{PATIENCE, changes};
use crate::api::{Api, items, name};
use crate::csi::{Driver, EXT4, SMALL, Site, Stage};
use crate::kinds::{DATA_VOLUME, VMI};
use crate::process::command;
use crate::sandbox;
use crate::wait::within;

const SINGLE_CALLS: [&str; 3] = ["Create a volume", "Attach it", "Detach it"];
const SAMPLES: usize = 15;
const BURST: usize = 20;
const VM: &str = "node";
/// How long the sidecars wait for a call, in both drivers' manifests.
const DEADLINE: Duration = Duration::from_secs(180);

pub async fn compare(go: Option<&Path>, table: &mut Table) -> Result<()> {
    let (stage, capkv) = (Stage::start().await?, sandbox::built("capkv-csi"));
    let site = async |has_go_role: bool| {
        let site = stage.site().await?;
        site.vm(VM, "c").await?;
        if has_go_role {
            site.use_go_role().await?;
        }
        anyhow::Ok(site)
    };
    let column = &mut table.column(Contender::Capkv.title());
    driver(&capkv, &stage, &site(false).await?, column).await?;
    bare(
        &site(false).await?.api,
        &mut table.column(Contender::Bare.title()),
    )
    .await?;
    let column = &mut table.column("capkv under the Go role");
    driver(&capkv, &stage, &site(true).await?, column).await?;
    if let Some(program) = go {
        driver(
            program,
            &stage,
            &site(true).await?,
            &mut table.column("Go as shipped"),
        )
        .await?;
    }
    Ok(())
}

async fn driver(program: &Path, stage: &Stage, site: &Site, column: &mut Column<'_>) -> Result<()> {
    let (infra, tenant) = (site.controller_arguments(), &stage.plane.kubeconfig);
    let arguments = format!("--run-node-service=false --tenant-cluster-kubeconfig={tenant} {infra}");
    let Driver { csi, process, .. } = Driver::start(&mut command(program, &arguments)).await?;
    let (csi, node) = (
        &csi.with_deadline(DEADLINE),
        &format!("{}/{VM}", site.api.namespace),
    );
    let create = async |name: String| {
        let (volume, time) = timed(csi.create(&name, SMALL)).await?;
        // The Go driver answers before this.
        site.api.until(DATA_VOLUME, &name, is_provisioned).await?;
        anyhow::Ok((volume, time))
    };
    let mut times = Vec::new();
    for index in 0..SAMPLES {
        let (volume, creation) = create(format!("pvc-single-{index}")).await?;
        let (_, attachment) = timed(csi.attach(&volume, node, EXT4)).await?;
        let (_, detachment) = timed(csi.detach(&volume, node)).await?;
        times.push([creation, attachment, detachment]);
    }
    add_single_calls(column, &times);

    let volumes = try_join_all((0..BURST).map(|index| create(format!("pvc-burst-{index}")))).await?;
    // A call that fails is made again, as the attacher would, though with less of a pause.
    let attachments = volumes
        .iter()
        .map(|(volume, _)| within(PATIENCE, async || Ok(csi.attach(volume, node, EXT4).await?)));
    let (_, time) = timed(try_join_all(attachments)).await?;
    column.add_median(&format!("{BURST} attachments to one VM at once"), vec![time]);
    column.add("Controller peak memory", process.usage()?.0, "MiB");
    Ok(())
}

/// One write for each call, and a watch for its result.
async fn bare(api: &Api, column: &mut Column<'_>) -> Result<()> {
    let (mut volumes, mut instances) = (pin!(changes(api, DATA_VOLUME)), pin!(changes(api, VMI)));
    let mut times = Vec::new();
    for index in 0..SAMPLES {
        let volume = &format!("pvc-{index}");
        let spec = json!({ "source": { "blank": {} }, "storage": { "resources": { "requests": { "storage": "64Mi" } } } });
        let (_, creation) = timed(async {
            api.create(DATA_VOLUME, volume, json!({ "spec": spec })).await?;
            until_seen(&mut volumes, |seen| name(seen) == volume && is_provisioned(seen)).await
        })
        .await?;
        let addition = json!({
            "name": volume, "disk": { "serial": volume, "disk": { "bus": "scsi" } },
            "volumeSource": { "dataVolume": { "name": volume } },
        });
        let (_, attachment) = timed(async {
            ask_kubevirt(api, "addvolume", addition).await?;
            until_seen(&mut instances, |seen| {
                plugged(seen).iter().any(|status| status["phase"] == "Ready")
            })
            .await
        })
        .await?;
        let (_, detachment) = timed(async {
            ask_kubevirt(api, "removevolume", json!({ "name": volume })).await?;
            until_seen(&mut instances, |seen| plugged(seen).is_empty()).await
        })
        .await?;
        times.push([creation, attachment, detachment]);
    }
    add_single_calls(column, &times);
    Ok(())
}

fn add_single_calls(column: &mut Column, times: &[[Duration; 3]]) {
    for (index, work) in SINGLE_CALLS.into_iter().enumerate() {
        column.add_median(work, times.iter().map(|sample| sample[index]).collect());
    }
}

async fn timed<T, E>(work: impl Future<Output = Result<T, E>>) -> Result<(T, Duration), E> {
    let start = Instant::now();
    Ok((work.await?, start.elapsed()))
}

async fn ask_kubevirt(api: &Api, action: &str, body: Value) -> Result<()> {
    let path = format!(
        "/apis/subresources.kubevirt.io/v1/namespaces/{}/virtualmachines/{VM}/{action}",
        api.namespace
    );
    let request = http::Request::put(path).header(http::header::CONTENT_TYPE, "application/json");
    api.client
        .request_text(request.body(body.to_string().into_bytes())?)
        .await?;
    Ok(())
}

async fn until_seen(
    changes: &mut (impl Stream<Item = Value> + Unpin),
    holds: impl Fn(&Value) -> bool,
) -> Result<()> {
    let seen = changes.any(|object| std::future::ready(holds(&object)));
    tokio::time::timeout(DEADLINE, seen)
        .await?
        .then_some(())
        .context("the watch has ended")
}

fn is_provisioned(volume: &Value) -> bool {
    volume["status"]["phase"] == "Succeeded"
}

fn plugged(instance: &Value) -> &[Value] {
    items(&instance["status"]["volumeStatus"])
}
