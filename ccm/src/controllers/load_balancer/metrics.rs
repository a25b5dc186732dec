//! Metrics about one tenant's Services.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use capkv_runtime::client::Key;
use capkv_runtime::controller::cluster_gauges::ClusterGauges;
use capkv_runtime::telemetry::metrics::{GaugeGuard, Gauges};

static MIRRORS: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new(
        "mirrors",
        "Tenant Services that are to have a mirror, by whether they have an address",
    )
});
static PENDING: LazyLock<ClusterGauges> = LazyLock::new(|| {
    ClusterGauges::new(
        "cluster_pending_services",
        "The Services that have no address, of each cluster of a fleet that has any",
    )
});

pub struct ServiceGauges {
    /// Given in a fleet, where the scraped Pod does not tell which cluster is meant.
    cluster: Option<Key>,
    counted: HashMap<Key, GaugeGuard>,
    pending: HashSet<Key>,
}

impl ServiceGauges {
    pub fn new(cluster: Option<Key>) -> Self {
        MIRRORS.declare(&[("state", "pending")]);
        Self {
            cluster,
            counted: HashMap::new(),
            pending: HashSet::new(),
        }
    }

    pub fn set(&mut self, service: &Key, has_address: bool) {
        self.remove(service);
        let state = if has_address { "ready" } else { "pending" };
        self.counted
            .insert(service.clone(), MIRRORS.count(&[("state", state)]));
        self.pending.extend((!has_address).then(|| service.clone()));
        self.publish();
    }

    pub fn remove(&mut self, service: &Key) {
        self.counted.remove(service);
        self.pending.remove(service);
        self.publish();
    }

    fn publish(&self) {
        match &self.cluster {
            None => {}
            Some(cluster) if self.pending.is_empty() => PENDING.remove(cluster, &[]),
            Some(cluster) => PENDING.set(cluster, &[], self.pending.len() as i64),
        }
    }
}

impl Drop for ServiceGauges {
    fn drop(&mut self) {
        self.pending.clear();
        self.publish();
    }
}
