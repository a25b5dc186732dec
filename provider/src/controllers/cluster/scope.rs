//! What the cluster controller keeps between passes, and what observing and acting share during one.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::finalizer;
use capkv_api::workload::Deployment;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::{Pass, Shared};
use capkv_runtime::controller::pending_creates::PendingCreates;
use k8s_openapi::api::core::v1::Service;

use super::addons::watches::Watches;
use super::lifecycle::ClusterFacts;
use crate::connections::connection::Connection;
use crate::context::Context;

#[derive(Default)]
pub struct State {
    pub pending_creates: PendingCreates,
    /// Watches on the CCM Deployments of clusters that are being deleted.
    pub extra_deployments: Shared<Key, Cache<Deployment>>,
    pub addons: Shared<(), Watches>,
}

impl State {
    pub fn start(context: &Context<'_>) -> Self {
        let state = Self::default();
        // A former leader may have been in the middle of making a Service.
        for cluster in context.kubevirt_clusters.all(&Pass::unwatched()) {
            let is_ready = cluster.status.as_ref().is_some_and(|status| status.ready);
            if cluster.has_finalizer(finalizer::CLUSTER) && !is_ready {
                state.pending_creates.assume_pending(cluster.as_ref());
            }
        }
        state
    }
}

pub struct Scope<'a> {
    pub context: &'a Context<'a>,
    pub state: &'a State,
    pub pass: &'a Pass,
    pub seen: ClusterFacts,
    pub infra: Option<InfraClients>,
}

/// What it takes to write to a cluster's infra cluster.
pub struct InfraClients {
    pub connection: Arc<Connection>,
    pub services: Arc<Cache<Service>>,
}

impl Scope<'_> {
    pub fn object(&self) -> &KubevirtCluster {
        &self.seen.object
    }

    pub fn infra(&self) -> Result<&InfraClients> {
        self.infra
            .as_ref()
            .ok_or_else(|| Error::other("the infra cluster was not observed"))
    }

    pub fn services(&self) -> Result<&Cache<Service>> {
        Ok(&self.infra()?.services)
    }
}
