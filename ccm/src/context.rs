//! What the controllers of one tenant share.

use std::collections::HashMap;
use std::time::Duration;

use capkv_api::node::Node;
use capkv_runtime::client::{Client, Key, Kind};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::queue::Trigger;
use futures::future::join_all;
use parking_lot::Mutex;

use crate::config::cloud_config::CloudConfig;
use crate::infra::vms::Site;
use crate::run::tenant::Tenant;

/// A failure domain that is down must not keep the rest from being served.
const DOMAIN_PATIENCE: Duration = Duration::from_secs(2);
const SOLE_TENANT_BUDGET: usize = 64 * 1024 * 1024;

pub struct Context<'a> {
    pub tenant: &'a Client,
    pub infra: &'a Client,
    pub config: &'a CloudConfig,
    pub cluster: &'a str,
    /// Where the mirrors live in the infra cluster.
    pub namespace: &'a str,
    /// The bytes that each cache of infra objects may hold, and each of the tenant's own.
    pub cache_budget: Option<usize>,
    pub tenant_budget: Option<usize>,
    pub events: Events,
    pub nodes: Cache<Node>,
    pub sites: Vec<Site<'a>>,
    pub has_unusable_domain: bool,
    pub spans_clusters: bool,
    last_warnings: Mutex<HashMap<Key, String>>,
}

impl<'a> Context<'a> {
    /// Returns once the caches are full.
    pub async fn start(
        tenant: &'a Tenant,
        config: &'a CloudConfig,
        events: Events,
        node_trigger: Trigger,
    ) -> Self {
        let Tenant { name: cluster, client, home, domains, has_unusable_domain, cache_budget, .. } = tenant;
        let tenant_budget = cache_budget.or(Some(SOLE_TENANT_BUDGET));
        let nodes =
            Watch::all().trim(Node::keep_readiness).within_budget(tenant_budget).trigger(node_trigger);
        let nodes = Cache::cluster_scoped(client, nodes);
        let watch = |place| Site::watch(place, cluster, *cache_budget);
        let (first, others): (_, Vec<_>) = (watch(home), domains.iter().map(watch).collect());
        nodes.synced().await;
        first.synced().await;
        let _ = tokio::time::timeout(DOMAIN_PATIENCE, join_all(others.iter().map(Site::synced))).await;
        let (cache_budget, last_warnings) = (*cache_budget, Mutex::default());
        Self {
            tenant: client,
            infra: &home.client,
            config,
            cluster,
            namespace: &home.namespace,
            cache_budget,
            tenant_budget,
            events,
            nodes,
            sites: std::iter::once(first).chain(others).collect(),
            spans_clusters: tenant.spans_clusters,
            has_unusable_domain: *has_unusable_domain,
            last_warnings,
        }
    }

    /// Warns about a tenant object, but not again for the same trouble on each retry.
    pub fn warn(&self, object: &impl Kind, reason: &str, message: &str) {
        if self.last_warnings.lock().insert(Key::of(object), message.to_owned()).as_deref() != Some(message) {
            self.events.warning(object, reason, message);
        }
    }

    pub fn clear_warning(&self, key: &Key) {
        self.last_warnings.lock().remove(key);
    }
}
