//! Runs the controllers of one tenant.

use std::sync::Arc;
use std::time::Duration;

use capkv_runtime::client::Key;
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::queue::Queue;
use capkv_runtime::process::Process;
use capkv_runtime::process::leader::Election;

use crate::config::cloud_config::CloudConfig;
use crate::context::Context;
use crate::controllers::{load_balancer, node};
use crate::flags::{Controller, Flags};
use crate::infra::tenant::Tenant;

/// A start that takes longer is taken for an outage of the tenant.
const SLOW_START: Duration = Duration::from_secs(5);

pub fn election(tenant: &Tenant, flags: &Flags) -> anyhow::Result<Arc<Election>> {
    let lease = Key::new(
        &flags.leader_elect_resource_namespace,
        &flags.leader_elect_resource_name,
    );
    Election::new(&tenant.client, lease, flags.lease).map(Arc::new)
}

/// Never returns. It leads whenever it can, and keeps backends with their VMs whenever nobody can.
pub async fn serve(
    tenant: &Tenant,
    election: Option<Arc<Election>>,
    flags: &Flags,
    config: &CloudConfig,
    process: &Process,
) -> anyhow::Result<()> {
    let lead = async {
        // An exit would leave the backends alone until the Pod's restart.
        while let Err(error) = process
            .lead(election.clone(), control(tenant, flags, config, process))
            .await
        {
            tracing::warn!(error = format!("{error:#}"), "standing by");
        }
    };
    let bridge_outages = async {
        if let Some(election) = &election {
            election
                .while_out_of_reach(async || follow_vms(tenant, flags, config).await)
                .await;
        }
    };
    tokio::join!(lead, bridge_outages);
    Ok(())
}

async fn follow_vms(tenant: &Tenant, flags: &Flags, config: &CloudConfig) {
    if serves_services(flags, config) {
        Box::pin(load_balancer::outage::follow_vms(tenant, &config.load_balancer)).await;
    }
}

fn serves_services(flags: &Flags, config: &CloudConfig) -> bool {
    config.load_balancer.enabled && flags.runs(Controller::Service)
}

/// Never returns.
async fn control(
    tenant: &Tenant,
    flags: &Flags,
    config: &CloudConfig,
    process: &Process,
) -> anyhow::Result<()> {
    let (events, delivery) = Events::new(&tenant.client, "capkv-ccm");
    let node_queue = Queue::new("Node");
    let until_it_answers = async {
        tokio::time::sleep(SLOW_START).await;
        follow_vms(tenant, flags, config).await;
        std::future::pending().await
    };
    let context = tokio::select! {
        context = Context::start(tenant, config, events, node_queue.trigger()) => context,
        never = until_it_answers => never,
    };
    let runs = |controller| config.instances_v2.enabled && flags.runs(controller);
    let node_state = node::State::new(runs(Controller::Node), runs(Controller::Lifecycle));
    let nodes = node_queue.run(flags.concurrent_node_syncs.get(), |key, pass| {
        node::reconcile(&context, &node_state, key, pass)
    });
    let load_balancers = async {
        let started = if serves_services(flags, config) {
            Some(load_balancer::start(&context).await)
        } else {
            None
        };
        process.set_ready();
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(
            version,
            cluster = tenant.name,
            namespace = tenant.home.namespace,
            "started"
        );
        if let Some((state, queues)) = started {
            load_balancer::run(&state, queues, flags.concurrent_service_syncs.get()).await;
        }
    };
    tokio::join!(nodes, load_balancers, delivery);
    Ok(())
}
