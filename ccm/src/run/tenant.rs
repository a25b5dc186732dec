//! Runs the controllers of one tenant.

use std::sync::Arc;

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

pub fn election(tenant: &Tenant, flags: &Flags) -> anyhow::Result<Arc<Election>> {
    let lease = Key::new(
        &flags.leader_elect_resource_namespace,
        &flags.leader_elect_resource_name,
    );
    Election::new(&tenant.client, lease, flags.lease).map(Arc::new)
}

/// Never returns.
pub async fn control(
    tenant: &Tenant,
    flags: &Flags,
    config: &CloudConfig,
    process: &Process,
) -> anyhow::Result<()> {
    let (events, delivery) = Events::new(&tenant.client, "capkv-ccm");
    let node_queue = Queue::new("Node");
    let context = Context::start(tenant, config, events, node_queue.trigger()).await;
    let runs = |controller| config.instances_v2.enabled && flags.runs(controller);
    let node_state = node::State::new(runs(Controller::Node), runs(Controller::Lifecycle));
    let nodes = node_queue.run(flags.concurrent_node_syncs.get(), |key, pass| {
        node::reconcile(&context, &node_state, key, pass)
    });
    let load_balancers = async {
        let is_wanted = config.load_balancer.enabled && flags.runs(Controller::Service);
        let started = if is_wanted {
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
