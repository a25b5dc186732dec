//! The clusters whose clients may still be talking to a control-plane member that has gone.
//!
//! Such a connection falls silent and is not closed, and Kubernetes' clients take up to 45 seconds to give it up.
//! Until then a kube-proxy or the CCM would go on sending traffic to a Pod that has been evicted.

use std::collections::HashMap;
use std::time::Duration;

use capkv_runtime::client::Key;
use jiff::Timestamp;
use parking_lot::Mutex;

/// By the Cluster's key: when its clients will have found the other members.
#[derive(Default)]
pub struct Reconnections(Mutex<HashMap<Key, Timestamp>>);

impl Reconnections {
    pub fn begin(&self, cluster: Key, duration: Duration) {
        let now = Timestamp::now();
        let mut ends = self.0.lock();
        ends.retain(|_, end| *end > now);
        ends.insert(cluster, now.checked_add(duration).unwrap_or(now));
    }

    pub fn end(&self, cluster: &Key) -> Option<Timestamp> {
        self.0.lock().get(cluster).copied()
    }
}
