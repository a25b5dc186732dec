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

/// For a cache of many owners' objects, which must never turn an ordinary one away. Only large ones draw on the pool.
pub struct LargeObjects {
    pool: &'static Pool,
    shares: HashMap<Key, Share>,
}

impl LargeObjects {
    pub fn new(pool: &'static Pool) -> Self {
        Self {
            pool,
            shares: HashMap::new(),
        }
    }

    pub fn admit(&mut self, key: &Key, weight: usize) -> bool {
        let held = self.shares.remove(key);
        if weight <= LARGE_OBJECT_BYTES {
            return true;
        }
        let fits = |share: &Share| share.fits_with_reserve(weight);
        let new = || Some(self.pool.share()).filter(|share| share.fits(weight));
        let Some(mut share) = held.filter(fits).or_else(new) else {
            return false;
        };
        share.resize(weight);
        self.shares.insert(key.clone(), share);
        true
    }

    pub fn forget(&mut self, key: &Key) {
        self.shares.remove(key);
    }

    pub fn retain(&mut self, is_held: impl Fn(&Key) -> bool) {
        self.shares.retain(|key, _| is_held(key));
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
        let (mut large, [a, b]) = (
            LargeObjects::new(&POOL),
            ["a", "b"].map(|name| Key::new("", name)),
        );
        assert!(hog.allows(16 * MIB, false) && !hog.allows(17 * MIB, false));
        hog.note(16 * MIB);
        assert!(large.admit(&a, 4 * MIB));

        assert!(other.allows(MIB, false) && !other.allows(2 * MIB, false) && other.allows(2 * MIB, true));
        assert!(!large.admit(&b, MIB) && large.admit(&b, LARGE_OBJECT_BYTES) && large.admit(&a, 5 * MIB));

        large.forget(&a);
        assert!(other.allows(4 * MIB, false) && large.admit(&b, MIB));
    }
}
