//! The cloud controller manager for one tenant cluster on KubeVirt.

mod config;
mod context;
mod flags;
mod instance;
mod load_balancer;
mod node;

use std::process::ExitCode;

use anyhow::Context as _;
use capkv_runtime::client::{Client, Key};
use capkv_runtime::events::Events;
use capkv_runtime::kubeconfig;
use capkv_runtime::leader::Election;
use capkv_runtime::process::{self, Process};
use capkv_runtime::queue::Queue;
use capkv_runtime::server::{self, Tls};

use crate::config::CloudConfig;
use crate::context::Context;
use crate::flags::{Controller, Flags};
use crate::load_balancer::LoadBalancers;

fn main() -> ExitCode {
    process::run(&flags::IGNORED, |flags: &Flags| &flags.log, run)
}

async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    flags.lease.validate()?;
    let in_config = || format!("cloud-config {}", flags.cloud_config.display());
    let config = CloudConfig::load(&flags.cloud_config).with_context(in_config)?;
    let infra = config.connect().with_context(in_config)?;
    let tenant = kubeconfig::connect(flags.kubeconfig.as_deref(), flags.master.as_ref())?;
    if flags.secure_port != 0 {
        let tls = match (&flags.tls_cert_file, &flags.tls_private_key_file) {
            (Some(certificate), Some(key)) => Tls::from_files(certificate, key, flags.tls_min_version)?,
            _ => Tls::self_signed(flags.tls_min_version)?,
        };
        server::serve((flags.bind_address, flags.secure_port).into(), process.probes(), Some(tls))?;
    }
    let lease = Key::new(&flags.leader_elect_resource_namespace, &flags.leader_elect_resource_name);
    let election = flags.leader_elect.then(|| Election::new(&tenant, lease, flags.lease)).transpose()?;
    process.lead(election, control(flags, process, &config, &tenant, &infra)).await
}

async fn control(
    flags: &Flags,
    process: &Process,
    config: &CloudConfig,
    tenant: &Client,
    infra: &Client,
) -> anyhow::Result<()> {
    let (nodes, services, mirrors) = (Queue::new("Node"), Queue::new("Service"), Queue::new("mirror"));
    let runs_nodes = config.instances_v2.enabled && flags.runs(Controller::Node);
    let runs_services = config.load_balancer.enabled && flags.runs(Controller::Service);
    let (events, delivery) = Events::new(tenant, "capkv-ccm");
    let node_trigger = runs_nodes.then(|| nodes.trigger());
    let context = Context::start(tenant, infra, config, &flags.cluster_name, events, node_trigger).await;
    let balancers = match runs_services {
        true => Some(LoadBalancers::start(&context, services.trigger(), mirrors.trigger()).await),
        false => None,
    };
    process.set_ready();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        cluster = context.cluster,
        namespace = context.namespace,
        "started"
    );

    let balance = async {
        let Some(balancers) = &balancers else { return };
        let workers = flags.concurrent_service_syncs.get();
        tokio::join!(
            services.run(workers, |key, pass| balancers.reconcile(key, pass)),
            mirrors.run(workers, |key, pass| balancers.collect_if_orphaned(key, pass)),
        );
    };
    let initialize =
        nodes.run(flags.concurrent_node_syncs.get(), |key, pass| node::reconcile(&context, key, pass));
    tokio::join!(initialize, balance, delivery);
    Ok(())
}
