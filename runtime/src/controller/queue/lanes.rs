//! The order in which due keys get a worker, so that no bulk job starves a single change.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::client::Key;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    New,
    Active,
    Idle,
    /// It was idle, and has been asked for twice. What wakes many keys wakes each once.
    IdleAskedTwice,
}

/// Lanes take turns. Each namespace has one for each class of key.
#[derive(Default)]
pub struct Lanes {
    /// Keys in the middle of a series of steps, which are finished first.
    resumed: VecDeque<Arc<Key>>,
    lanes: VecDeque<Lane>,
}

/// Serves its oldest and its newest key in turn, so that one which follows a bulk job need not wait for it.
struct Lane {
    class: Class,
    keys: VecDeque<Arc<Key>>,
    serves_newest: bool,
}

impl Lanes {
    pub fn push(&mut self, key: Arc<Key>, class: Class) {
        let is_its = |lane: &&mut Lane| {
            lane.class == class
                && lane
                    .keys
                    .front()
                    .is_some_and(|other| other.namespace == key.namespace)
        };
        match self.lanes.iter_mut().rev().find(is_its) {
            Some(lane) => lane.keys.push_back(key),
            None => self.lanes.push_back(Lane {
                class,
                keys: [key].into(),
                serves_newest: false,
            }),
        }
    }

    pub fn resume(&mut self, key: Arc<Key>) {
        self.resumed.push_back(key);
    }

    pub fn pop(&mut self) -> Option<Arc<Key>> {
        self.resumed.pop_front().or_else(|| {
            let mut lane = self.lanes.pop_front()?;
            let key = if lane.serves_newest {
                lane.keys.pop_back()
            } else {
                lane.keys.pop_front()
            };
            lane.serves_newest = !lane.serves_newest;
            self.lanes.extend((!lane.keys.is_empty()).then_some(lane));
            key
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bulk_job_delays_no_other_namespace_or_sort_nor_what_follows_it() {
        let mut lanes = Lanes::default();
        (0..100).for_each(|index| lanes.push(Key::new("bulk", &index.to_string()).into(), Class::New));
        lanes.push(Key::new("other", "new").into(), Class::New);
        lanes.push(Key::new("bulk", "old").into(), Class::Idle);
        lanes.push(Key::new("bulk", "last").into(), Class::New);
        let order: Vec<_> = std::iter::from_fn(|| lanes.pop())
            .map(|key| key.name.clone())
            .collect();
        assert_eq!(
            (&order[..5], order.len()),
            (&["0", "new", "old", "last", "1"].map(String::from)[..], 103)
        );
    }
}
