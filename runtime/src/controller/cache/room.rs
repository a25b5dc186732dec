//! Whether a cache has the memory for an object.

use std::collections::HashMap;

use crate::client::Key;
use crate::memory::{ASSURED_BYTES, Pool, Share};

/// Several times what any ordinary object weighs.
const LARGE_OBJECT_BYTES: usize = 64 * 1024;

/// For a cache of one owner's objects, which as a whole draws on the pool.
pub struct Budget {
    bytes: usize,
    share: Share,
}

impl Budget {
    pub fn new(bytes: usize, pool: &'static Pool) -> Self {
        Self {
            bytes,
            share: pool.share(),
        }
    }

    /// Whether the cache may weigh `total`. What it holds may grow a little further, or a deletion could go unseen.
    pub fn allows(&self, total: usize, is_held: bool) -> bool {
        if is_held {
            total.saturating_sub(self.bytes / 4) <= self.bytes
                && (total <= ASSURED_BYTES || self.share.fits_with_reserve(total))
        } else {
            total <= self.bytes && (total <= ASSURED_BYTES || self.share.fits(total))
        }
    }

    pub fn note(&mut self, total: usize) {
        self.share.resize(total);
    }
}

/// For a cache of many owners' objects, which must never turn an ordinary one away. Only large ones draw on the pool,
/// and those of one namespace on no more than a quarter of it.
pub struct LargeObjects {
    pool: &'static Pool,
    weights: HashMap<Key, usize>,
    /// By namespace.
    shares: HashMap<String, Share>,
}

impl LargeObjects {
    pub fn new(pool: &'static Pool) -> Self {
        Self {
            pool,
            weights: HashMap::new(),
            shares: HashMap::new(),
        }
    }

    pub fn admit(&mut self, key: &Key, weight: usize) -> bool {
        let is_held = self.weights.contains_key(key);
        self.forget(key);
        if weight <= LARGE_OBJECT_BYTES {
            return true;
        }
        let mut share = self
            .shares
            .remove(&key.namespace)
            .unwrap_or_else(|| self.pool.share());
        let total = share.bytes() + weight;
        let pool_has_room = if is_held {
            share.fits_with_reserve(total)
        } else {
            share.fits(total)
        };
        let is_admitted = total <= ASSURED_BYTES || (pool_has_room && total <= self.pool.size() / 4);
        if is_admitted {
            share.resize(total);
            self.weights.insert(key.clone(), weight);
        }
        self.keep(&key.namespace, share);
        is_admitted
    }

    pub fn forget(&mut self, key: &Key) {
        if let Some(weight) = self.weights.remove(key)
            && let Some(mut share) = self.shares.remove(&key.namespace)
        {
            share.resize(share.bytes() - weight);
            self.keep(&key.namespace, share);
        }
    }

    fn keep(&mut self, namespace: &str, share: Share) {
        if share.bytes() > 0 {
            self.shares.insert(namespace.into(), share);
        }
    }

    pub fn retain(&mut self, is_held: impl Fn(&Key) -> bool) {
        let gone: Vec<_> = self.weights.keys().filter(|key| !is_held(key)).cloned().collect();
        gone.iter().for_each(|key| self.forget(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1024 * 1024;

    #[test]
    fn a_full_pool_stops_only_large_caches_and_large_objects() {
        static POOL: Pool = Pool::new(20 * MIB);
        let (mut hog, other) = (Budget::new(16 * MIB, &POOL), Budget::new(16 * MIB, &POOL));
        let mut large = LargeObjects::new(&POOL);
        let [a, also_a, b] =
            [("a", "1"), ("a", "2"), ("b", "1")].map(|(namespace, name)| Key::new(namespace, name));
        assert!(large.admit(&a, 4 * MIB) && !large.admit(&also_a, 2 * MIB));
        assert!(hog.allows(16 * MIB, false) && !hog.allows(17 * MIB, false));
        hog.note(16 * MIB);

        assert!(other.allows(MIB, false) && !other.allows(2 * MIB, false) && other.allows(2 * MIB, true));
        assert!(!large.admit(&b, 2 * MIB) && large.admit(&b, MIB) && large.admit(&a, 5 * MIB));
        assert!(large.admit(&also_a, LARGE_OBJECT_BYTES));

        large.retain(|_| false);
        assert!(other.allows(4 * MIB, false) && large.shares.is_empty());
    }
}
