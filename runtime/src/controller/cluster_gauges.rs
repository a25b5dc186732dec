//! Metrics that name a cluster.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;

use crate::client::Key;
use crate::telemetry::metrics::{Label, registered};

/// Gauges that name a Cluster. A series can be removed, so that none outlives its cluster.
pub struct ClusterGauges(Family<Vec<(&'static str, String)>, Gauge>);

impl ClusterGauges {
    pub fn new(name: &str, help: &str) -> Self {
        Self(registered(name, help, Family::default()))
    }

    pub fn set(&self, cluster: &Key, labels: &[Label], value: i64) {
        self.0.get_or_create(&of_cluster(cluster, labels)).set(value);
    }

    pub fn remove(&self, cluster: &Key, labels: &[Label]) {
        self.0.remove(&of_cluster(cluster, labels));
    }

    pub fn clear(&self) {
        self.0.clear();
    }
}

/// The value of a label is not escaped, which a valid object name does not need.
fn of_cluster(cluster: &Key, labels: &[Label]) -> Vec<(&'static str, String)> {
    let names = [
        ("cluster_namespace", &*cluster.namespace),
        ("cluster_name", &*cluster.name),
    ];
    names
        .iter()
        .chain(labels)
        .map(|(key, value)| (*key, (*value).to_owned()))
        .collect()
}
