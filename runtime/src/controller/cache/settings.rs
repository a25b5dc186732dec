//! The settings of a cache.

use crate::client::Key;
use crate::controller::queue::Trigger;

/// What to watch and what to keep of it.
pub struct Watch<K> {
    pub(super) labels: String,
    pub(super) fields: String,
    pub(super) trim: fn(&mut K),
    pub(super) keep: fn(&K) -> bool,
    pub(super) indexes: Vec<fn(&K) -> Option<Key>>,
    pub(super) trigger: Option<Trigger>,
    pub(super) budget: Option<usize>,
}

impl<K> Watch<K> {
    pub fn all() -> Self {
        Self::labelled("")
    }

    pub fn labelled(selector: impl Into<String>) -> Self {
        Self {
            labels: selector.into(),
            fields: String::new(),
            trim: |_| {},
            keep: |_| true,
            indexes: Vec::new(),
            trigger: None,
            budget: None,
        }
    }

    pub fn with_fields(self, selector: String) -> Self {
        Self {
            fields: selector,
            ..self
        }
    }

    /// Drops fields that nobody reads. A change to those wakes no one.
    pub fn trim(self, trim: fn(&mut K)) -> Self {
        Self { trim, ..self }
    }

    /// Treats other objects as absent.
    pub fn keep(self, keep: fn(&K) -> bool) -> Self {
        Self { keep, ..self }
    }

    /// Indexes objects for `Cache::group`. Several indexes of one cache must not give the same key.
    pub fn group_by(mut self, group: fn(&K) -> Option<Key>) -> Self {
        self.indexes.push(group);
        self
    }

    /// Holds at most about this many bytes, if any limit is given. What would exceed them is not taken in,
    /// until a later list finds room for it. See `Cache::require_whole`.
    pub fn within_budget(self, bytes: Option<usize>) -> Self {
        Self {
            budget: bytes.or(self.budget),
            ..self
        }
    }

    /// Queues each object that appears, changes or goes.
    pub fn trigger(self, trigger: Trigger) -> Self {
        Self {
            trigger: Some(trigger),
            ..self
        }
    }
}
