//! How soon a failed node leaves the backends of a thousand Services.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use super::report::Table;
use super::stage::{Moments, Stage, many, readiness};
use super::{Contender, services};
use crate::api::{items, name};
use crate::kinds::*;

const SERVICES: usize = 1000;
const NODES: usize = 100;

pub async fn compare(table: &mut Table) -> Result<()> {
    let work = format!("One of {NODES} nodes fails, until it has left the slices of {SERVICES} Services");
    let stage = Stage::start().await?;
    let (api, (served, _watch)) = (&stage.api, services::prepare(&stage, NODES).await?);
    let ccm = services::capkv(&stage).await?;
    services::time_many(&stage, &served, "bulk", SERVICES).await?;
    let (left, _first_watch) =
        Moments::watch(api, SLICE, |slice| items(&slice["endpoints"]).len() == NODES - 1);
    stage.take_requests_until_quiet().await?;
    let (slices, start) = (api.list(SLICE, "").await?, Instant::now());
    stage
        .tenant
        .api
        .patch_status(NODE, "worker-0", readiness(false))
        .await?;
    let seconds = until_all(&left, &slices, start).await?;
    table.column(Contender::Capkv.title()).add(&work, seconds, "s");
    drop((ccm, _first_watch));

    // The same writes, for another node.
    let (left, _second_watch) =
        Moments::watch(api, SLICE, |slice| items(&slice["endpoints"]).len() == NODES - 2);
    stage.take_requests_until_quiet().await?;
    let slices = api.list(SLICE, "").await?;
    let without_first = |slice: &Value| {
        let version = &slice["metadata"]["resourceVersion"];
        json!({ "metadata": { "resourceVersion": version }, "endpoints": items(&slice["endpoints"])[1..] })
    };
    let (patches, start) = (Vec::from_iter(slices.iter().map(without_first)), Instant::now());
    many(slices.len(), async |index| {
        api.patch(SLICE, name(&slices[index]), patches[index].clone())
            .await
    })
    .await?;
    let seconds = until_all(&left, &slices, start).await?;
    table.column(Contender::Bare.title()).add(&work, seconds, "s");
    Ok(())
}

async fn until_all(moments: &Moments, slices: &[Value], start: Instant) -> Result<f64> {
    let mut last = start;
    for slice in slices {
        last = last.max(moments.of(name(slice)).await?);
    }
    Ok((last - start).as_secs_f64())
}
