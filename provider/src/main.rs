//! The Cluster API infrastructure provider for KubeVirt.
//!
//! Each controller observes, decides, acts and reports; see `docs/architecture.md`.

mod connections;
mod context;
mod controllers;
mod flags;
mod health;
mod images;
mod servers;
mod status;
mod vm;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use capkv_api::capi::Cluster;
use capkv_api::machine::KubevirtMachine;
use capkv_runtime::client::kubeconfig;
use capkv_runtime::client::{Client, Key};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::queue::Queue;
use capkv_runtime::process::diagnostics::{self, Access};
use capkv_runtime::process::leader::Election;
use capkv_runtime::process::server::{self, Tls};
use capkv_runtime::process::{self, Process};
use futures::FutureExt;

use crate::context::{Context, Triggers};
use crate::controllers::{cluster, infra_secret, machine, remediation, template};
use crate::flags::{Command, Flags};
use crate::images::Images;
use crate::servers::{autoscaler, resize_hooks, webhook};

const COMPONENT: &str = "capkv-provider";
const RECONNECT_DELAY: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    process::run(&flags::IGNORED, Flags::log, run)
}

async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    if let Some(Command::Autoscaler(flags)) = &flags.command {
        return autoscaler::run(flags, process).await;
    }
    flags.lease.validate()?;
    let client = kubeconfig::connect(flags.kubeconfig.as_deref(), None)?;
    if let Some(address) = flags.health_addr.0 {
        server::serve(address, process.probes(), None)?;
    }
    serve_diagnostics(flags)?;
    // A standby answers the hooks too, so their Events do not wait for the lease.
    let (events, delivery) = Events::new(&client, COMPONENT);
    webhook::serve(flags, resize_hooks::routes(client.clone(), events))?;
    check_apis(&client).await?;
    let images = Images::find(&client, flags).await?;
    let mut lease = flags.leader_election_id.clone();
    if lease.namespace.is_empty() {
        lease.namespace = client.default_namespace().into();
    }
    let election = flags
        .leader_elect
        .then(|| Election::new(&client, lease, flags.lease))
        .transpose()?;
    tokio::select! {
        outcome = process.lead(election.map(Into::into), control(flags, process, &client, images)) => outcome,
        never = delivery.then(|()| std::future::pending()) => never,
    }
}

fn serve_diagnostics(flags: &Flags) -> anyhow::Result<()> {
    let Some(address) = flags.diagnostics_address.0 else {
        return Ok(());
    };
    let (access, tls) = if flags.insecure_diagnostics {
        (Access::Open, None)
    } else {
        (
            Access::Reviewed(flags.kubeconfig.clone()),
            Some(Tls::self_signed(flags.tls_min_version)?),
        )
    };
    server::serve(address, diagnostics::routes(access), tls)
}

/// Waits for the API server, and fails if it lacks a kind without which nothing can work.
async fn check_apis(client: &Client) -> anyhow::Result<()> {
    let (has_core, has_ours) = loop {
        match tokio::try_join!(client.serves::<Cluster>(), client.serves::<KubevirtMachine>()) {
            Ok(served) => break served,
            Err(error) => tracing::warn!(error = error.to_string(), "waiting for the management cluster"),
        }
        tokio::time::sleep(RECONNECT_DELAY).await;
    };
    ensure!(
        has_core,
        "cluster.x-k8s.io/v1beta2 is not served; install Cluster API 1.11 or later"
    );
    ensure!(
        has_ours,
        "KubevirtMachines are not served; install the provider's CRDs"
    );
    Ok(())
}

async fn control(flags: &Flags, process: &Process, client: &Client, images: Images) -> anyhow::Result<()> {
    let (clusters, machines) = (Queue::new("KubevirtCluster"), Queue::new("KubevirtMachine"));
    let (remediations, secrets) = (Queue::new("KubevirtRemediation"), Queue::new("Secret"));
    let templates = Queue::new("KubevirtMachineTemplate");
    let triggers = Triggers {
        clusters: clusters.trigger(),
        machines: machines.trigger(),
        remediations: remediations.trigger(),
        templates: templates.trigger(),
        infra_secrets: secrets.trigger(),
    };
    let (events, delivery) = Events::new(client, COMPONENT);
    let context = Context::start(client, flags, images, events, triggers).await;
    let cluster_state = cluster::State::start(&context);
    let machine_state = machine::State::start(&context);
    process.set_ready();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
    let (namespace_of, cluster_of) = (
        |key: &Key| Key::new(&key.namespace, ""),
        |key: &Key| context.cluster_of_machine(key),
    );
    tokio::join!(
        clusters.run_for_owners(
            flags.workers(flags.kubevirtcluster_concurrency),
            Key::clone,
            |key, pass| { cluster::reconcile(&context, &cluster_state, key, pass) }
        ),
        machines.run_for_owners(
            flags.workers(flags.kubevirtmachine_concurrency),
            cluster_of,
            |key, pass| { machine::reconcile(&context, &machine_state, key, pass) }
        ),
        // A remediation has its machine's name.
        remediations.run_for_owners(
            flags.workers(flags.kubevirtremediation_concurrency),
            cluster_of,
            |key, pass| { remediation::reconcile(&context, key, pass) }
        ),
        templates.run_for_owners(
            flags.workers(flags.kubevirtmachinetemplate_concurrency),
            namespace_of,
            |key, pass| { template::reconcile(&context, key, pass) }
        ),
        secrets.run_for_owners(flags.workers(None), namespace_of, |key, pass| {
            infra_secret::reconcile(&context, key, pass)
        }),
        health::publish(&context),
        delivery,
    );
    Ok(())
}
