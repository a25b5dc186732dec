//! A client writes to a three-member tenant and calls a Service without pause, through crashes, drains and a roll.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{LONG_PATIENCE, until_machines};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::management::{HOST, SPARE_HOST};
use capkv_lab::plane::Plane;
use capkv_lab::process::run;
use capkv_lab::stand_in::kubevirt::steer::{self, Ending};
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::{eventually, within};
use capkv_lab::{launcher, network};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::home;
use crate::lifecycle::make_highly_available;

capkv_lab::tests![no_write_is_lost_to_a_crash_a_drain_or_a_roll];

const MEMBERS: &str = "cluster.x-k8s.io/control-plane";
const WRITTEN: &str = "lab.test/written";
/// Three members and two workers.
const MACHINES: usize = 5;
const INTERVAL: Duration = Duration::from_millis(200);
const DEADLINE: Duration = Duration::from_secs(10);
/// Far more than the first seconds of a crash, and less than its Machine's replacement takes.
const CRASH_ALLOWANCE: Duration = Duration::from_secs(20);

/// What the client has seen.
#[derive(Default)]
struct Tally {
    acknowledged: RefCell<BTreeSet<String>>,
    answers: Cell<usize>,
    /// When each request that is still unanswered was sent.
    pending: RefCell<BTreeSet<Instant>>,
    /// When each was sent, and how it failed.
    failures: RefCell<Vec<(Instant, String)>>,
    slowest_success: Cell<Duration>,
}

impl Tally {
    /// Never returns. It sends without waiting for earlier answers, so that a request that hangs hides no others.
    async fn keep_asking(&self, tenant: &Tenant, url: &str) {
        let ticks = stream::iter(0_u64..).then(async |number| {
            tokio::time::sleep(INTERVAL).await;
            number
        });
        let ask = async |number: u64| {
            let name = format!("write-{number}");
            let (is_written, is_answered) = tokio::join!(
                self.note(write(tenant, &name)),
                self.note(async { network::get(url).await.map(drop) })
            );
            self.acknowledged.borrow_mut().extend(is_written.then_some(name));
            self.answers.update(|count| count + usize::from(is_answered));
        };
        ticks.for_each_concurrent(None, ask).await;
    }

    async fn note(&self, request: impl Future<Output = Result<()>>) -> bool {
        let sent = Instant::now();
        self.pending.borrow_mut().insert(sent);
        let outcome = request.await;
        self.pending.borrow_mut().remove(&sent);
        match &outcome {
            Ok(()) => self.slowest_success.update(|slowest| slowest.max(sent.elapsed())),
            Err(error) => {
                let (now, waited) = (jiff::Timestamp::now(), sent.elapsed());
                let how = format!("at {now:.3}, having waited {waited:.1?}: {error:#}");
                self.failures.borrow_mut().push((sent, how));
            }
        }
        outcome.is_ok()
    }

    /// Runs an operation, during which only the requests that are sent within `allowance` of its start may fail.
    async fn during(
        &self,
        title: &str,
        allowance: Duration,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        step(title, async {
            let start = Instant::now();
            work.await?;
            let end = Instant::now();
            eventually(async || {
                ensure!(
                    self.pending.borrow().iter().all(|sent| *sent > end),
                    "a request has no answer yet"
                );
                Ok(())
            })
            .await?;
            let failures = self.failures.take();
            let failed: Vec<_> = failures
                .iter()
                .map(|(sent, error)| (sent.duration_since(start), error))
                .collect();
            ensure!(
                failed.iter().all(|(after, _)| *after < allowance),
                "requests failed: {failed:#?}"
            );
            let summary = match failed.iter().map(|(after, _)| after).max() {
                Some(last) => format!("{} failed, the last of them sent after {last:.1?}", failed.len()),
                None => "No request failed".into(),
            };
            Ok((
                (),
                format!(
                    "{summary}; the slowest success took {:.1?}",
                    self.slowest_success.take()
                ),
            ))
        })
        .await
    }
}

/// Over a new connection and with no retry, so that it may meet any backend of the API address.
async fn write(tenant: &Tenant, name: &str) -> Result<()> {
    let mut config = kube::Config::try_from(kube::config::Kubeconfig::read_from(&tenant.kubeconfig)?)?;
    config.default_retry = false;
    let api = Api {
        client: config.try_into()?,
        namespace: "default".into(),
    };
    let creation = api.create(
        CONFIG_MAP,
        name,
        json!({ "metadata": { "labels": { WRITTEN: "" } } }),
    );
    tokio::time::timeout(DEADLINE, creation)
        .await
        .context("a write got no answer")?
        .map(drop)
}

/// Waits until the cluster is whole again, with none of these Machines.
async fn until_replaced(api: &Api, gone: &[Value]) -> Result<()> {
    for machine in gone {
        within(LONG_PATIENCE, || api.until_gone(MACHINE, name(machine))).await?;
    }
    until_machines(api, "c", MACHINES, gone).await.map(drop)
}

async fn drain(plane: &Plane, api: &Api, host: &str) -> Result<()> {
    run(&mut plane.kubectl(&format!("cordon {host}"))).await?;
    let mut leaving = api.list(VMI, "").await?;
    leaving.retain(|vmi| vmi["status"]["nodeName"] == host);
    ensure!(
        leaving.len() == MACHINES,
        "the stand-in should have put every VM on {host}"
    );
    for vmi in &leaving {
        launcher::drain(plane, vmi).await?;
    }
    until_replaced(api, &leaving).await?;
    run(&mut plane.kubectl(&format!("uncordon {host}")))
        .await
        .map(drop)
}

async fn no_write_is_lost_to_a_crash_a_drain_or_a_roll() -> Result<()> {
    let plane = home().await?;
    let api = plane.namespace("safety").await?;
    let tenant = full::create(plane, &api, "c", "--flavor lb-kccm", 2, &[]).await?;
    let url = format!("http://{}/", demo::expose(&tenant, &api).await?);
    make_highly_available(&tenant).await?;

    let tally = Tally::default();
    let operations = async {
        let edit = |spec: Value| api.patch(CONTROL_PLANE, "c-control-plane", json!({ "spec": spec }));
        tally
            .during("Scale the control plane from 1 to 3 ", Duration::ZERO, async {
                edit(json!({ "replicas": 3 })).await?;
                until_replaced(&api, &[]).await
            })
            .await?;

        let mut members = api.list(MACHINE, MEMBERS).await?;
        members.sort_by_key(|machine| text(&machine["metadata"]["creationTimestamp"]).to_owned());
        for (member, which) in members
            .iter()
            .zip(["the founder", "the second member", "the third member"])
        {
            tally
                .during(&format!("Crash {which} "), CRASH_ALLOWANCE, async {
                    steer::end_guest(&api, name(member), Ending::Crash).await?;
                    until_replaced(&api, std::slice::from_ref(member)).await
                })
                .await?;
        }
        for host in [HOST, SPARE_HOST] {
            tally
                .during(
                    &format!("Drain {host}, which has every VM "),
                    Duration::ZERO,
                    drain(plane, &api, host),
                )
                .await?;
        }
        tally
            .during("Roll the control plane ", Duration::ZERO, async {
                let old = api.list(MACHINE, MEMBERS).await?;
                edit(json!({ "rollout": { "after": format!("{:.0}", jiff::Timestamp::now()) } })).await?;
                until_replaced(&api, &old).await
            })
            .await
    };
    tokio::select! {
        done = operations => done?,
        () = tally.keep_asking(&tenant, &url) => unreachable!(),
    }

    let stored = tenant
        .kubectl(&format!(
            "get configmaps -l {WRITTEN} -o custom-columns=:.metadata.name"
        ))
        .await?;
    let (stored, acknowledged) = (
        stored.lines().map(String::from).collect(),
        tally.acknowledged.take(),
    );
    let lost: Vec<_> = acknowledged.difference(&stored).collect();
    ensure!(
        lost.is_empty() && !acknowledged.is_empty() && tally.answers.get() > 0,
        "lost: {lost:?}"
    );
    println!(
        "    {} writes acknowledged and none lost; {} calls answered",
        acknowledged.len(),
        tally.answers.get()
    );
    demo::delete_cluster(plane, &api, "c").await
}
