//! The order in which due keys get a worker, so that no bulk job starves a single change.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::client::Key;

/// Lanes take turns. Each namespace has one for new keys, one for busy keys and one for those that rested.
#[derive(Default)]
pub struct Lanes {
    /// Keys in the middle of a series of steps, which are finished first.
    resumed: VecDeque<Arc<Key>>,
    lanes: VecDeque<(Option<bool>, VecDeque<Arc<Key>>)>,
}

impl Lanes {
    /// `has_rested` is `None` for a new key.
    pub fn push(&mut self, key: Arc<Key>, has_rested: Option<bool>) {
        let is_its = |(kind, keys): &&mut (_, VecDeque<Arc<Key>>)| {
            *kind == has_rested && keys.front().is_some_and(|other| other.namespace == key.namespace)
        };
        match self.lanes.iter_mut().rev().find(is_its) {
            Some((_, keys)) => keys.push_back(key),
            None => self.lanes.push_back((has_rested, [key].into())),
        }
    }

    pub fn resume(&mut self, key: Arc<Key>) {
        self.resumed.push_back(key);
    }

    pub fn pop(&mut self) -> Option<Arc<Key>> {
        self.resumed.pop_front().or_else(|| {
            let (kind, mut keys) = self.lanes.pop_front()?;
            let key = keys.pop_front();
            self.lanes.extend((!keys.is_empty()).then_some((kind, keys)));
            key
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bulk_job_delays_neither_another_namespace_nor_a_key_that_rested() {
        let mut lanes = Lanes::default();
        (0..100).for_each(|index| lanes.push(Key::new("bulk", &index.to_string()).into(), None));
        lanes.push(Key::new("other", "new").into(), None);
        lanes.push(Key::new("bulk", "old").into(), Some(true));
        let order: Vec<_> = std::iter::from_fn(|| lanes.pop()).map(|key| key.name.clone()).collect();
        assert_eq!((&order[..4], order.len()), (&["0", "new", "old", "1"].map(String::from)[..], 102));
    }
}
