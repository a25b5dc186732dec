//! Objects in the order of their keys. Unlike a map, it holds no second copy of each key.

use std::sync::Arc;

use capkv_api::meta::Meta;
use smallvec::SmallVec;

use crate::client::Key;

/// Most groups have one member.
pub struct Sorted<K>(SmallVec<[Arc<K>; 1]>);

impl<K> Default for Sorted<K> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<K: Meta> Sorted<K> {
    pub fn all(&self) -> &[Arc<K>] {
        &self.0
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<K>> {
        self.0.get(self.position(key).ok()?)
    }

    /// Replaces or removes the object that has this key.
    pub fn set(&mut self, key: &Key, object: Option<Arc<K>>) {
        match (self.position(key), object) {
            (Ok(index), Some(object)) => self.0[index] = object,
            (Ok(index), None) => _ = self.0.remove(index),
            (Err(index), Some(object)) => self.0.insert(index, object),
            (Err(_), None) => {}
        }
    }

    fn position(&self, key: &Key) -> Result<usize, usize> {
        self.0
            .binary_search_by(|object| (object.ns(), object.name()).cmp(&(&key.namespace, &key.name)))
    }
}
