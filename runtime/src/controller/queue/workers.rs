//! Which passes may start, so that no cluster or namespace whose passes hang holds all the workers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::client::Key;

/// A pass that has taken this long is waiting for something, and no longer keeps other owners' from starting.
const SLOW: Duration = Duration::from_secs(1);

/// A namespace, and a name within it such as a cluster's.
pub type Owner = Arc<Key>;

pub struct Workers {
    /// For each owner and, but for slow passes and each owner's first, for all together.
    count: usize,
    /// Oldest first.
    running: Vec<Running>,
}

struct Running {
    key: Arc<Key>,
    owner: Owner,
    start: Instant,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self {
            count,
            running: Vec::new(),
        }
    }

    /// Returns the test for an owner, or `None` if none would pass it.
    pub fn vacancy(&self) -> Option<impl Fn(&Key) -> bool> {
        let recent = self.recent();
        let may_start = move |owner: &Key| {
            let own = self.running.iter().filter(|pass| *pass.owner == *owner).count();
            if recent.len() < self.count {
                return own < self.count;
            }
            let is_neighbours = |pass: &&Running| pass.owner.namespace == owner.namespace;
            own == 0 && recent.iter().filter(is_neighbours).count() < 2 * self.count
        };
        (recent.len() < 4 * self.count).then_some(may_start)
    }

    /// When the next pass turns slow.
    pub fn next_change(&self) -> Option<Instant> {
        self.recent().first().map(|pass| pass.start + SLOW)
    }

    fn recent(&self) -> &[Running] {
        let now = Instant::now();
        &self.running[self.running.partition_point(|pass| pass.start + SLOW <= now)..]
    }

    pub fn start(&mut self, key: Arc<Key>, owner: Owner) {
        self.running.push(Running {
            key,
            owner,
            start: Instant::now(),
        });
    }

    pub fn finish(&mut self, key: &Key) {
        self.running.retain(|pass| *pass.key != *key);
    }
}
