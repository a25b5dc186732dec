//! Runs the controllers of one tenant.

use std::sync::Arc;

use capkv_runtime::client::{Client, Key};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::queue::Queue;
use capkv_runtime::process::Process;
use capkv_runtime::process::leader::Election;

use crate::config::cloud_config::CloudConfig;
use crate::context::Context;
use crate::controllers::load_balancer::LoadBalancers;
use crate::controllers::node::Nodes;
use crate::flags::{Controller, Flags};
use crate::infra::vms::Place;

#[derive(Clone)]
pub struct Tenant {
    /// The Cluster's name, as its VMs are labelled.
    pub name: String,
    pub client: Client,
    /// Where the mirrors are, and the VMs of no other failure domain.
    pub home: Place,
    pub domains: Vec<Place>,
    /// Some VMs are in a failure domain whose credentials cannot be used.
    pub has_unusable_domain: bool,
    /// It has, or may come to have, VMs in other infra clusters.
    pub spans_clusters: bool,
    /// The bytes that each cache of the tenant's objects may hold.
    pub cache_budget: Option<usize>,
}

impl Tenant {
    pub fn election(&self, flags: &Flags) -> anyhow::Result<Arc<Election>> {
        let lease = Key::new(&flags.leader_elect_resource_namespace, &flags.leader_elect_resource_name);
        Election::new(&self.client, lease, flags.lease).map(Arc::new)
    }

    /// Never returns.
    pub async fn control(
        &self,
        flags: &Flags,
        config: &CloudConfig,
        process: &Process,
    ) -> anyhow::Result<()> {
        let (events, delivery) = Events::new(&self.client, "capkv-ccm");
        let node_queue = Queue::new("Node");
        let context = Context::start(self, config, events, node_queue.trigger()).await;
        let runs = |controller| config.instances_v2.enabled && flags.runs(controller);
        let nodes = Nodes::new(&context, runs(Controller::Node), runs(Controller::Lifecycle));
        let balance = async {
            let serves = config.load_balancer.enabled && flags.runs(Controller::Service);
            let balancers = if serves { Some(LoadBalancers::start(&context).await) } else { None };
            process.set_ready();
            tracing::info!(
                version = env!("CARGO_PKG_VERSION"),
                cluster = self.name,
                namespace = self.home.namespace,
                "started"
            );
            if let Some((balancers, queues)) = balancers {
                balancers.run(queues, flags.concurrent_service_syncs.get()).await;
            }
        };
        let follow_nodes =
            node_queue.run(flags.concurrent_node_syncs.get(), |key, pass| nodes.reconcile(key, pass));
        tokio::join!(follow_nodes, balance, delivery);
        Ok(())
    }
}
