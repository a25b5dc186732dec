//! The order in which due keys get a worker, so that no bulk job starves a single change.

use std::collections::VecDeque;
use std::sync::Arc;

use super::workers::Owner;
use crate::client::Key;

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    New,
    Active,
    Idle,
    /// It was idle, and has been asked for twice. What wakes many keys wakes each once.
    IdleAskedTwice,
}

/// Lanes take turns. Each owner has one for each namespace and class of key.
#[derive(Default)]
pub struct Lanes {
    /// Keys in the middle of a series of steps, which are finished first.
    resumed: VecDeque<(Arc<Key>, Owner)>,
    lanes: VecDeque<Lane>,
}

/// Serves its oldest and its newest key in turn, so that one which follows a bulk job need not wait for it.
struct Lane {
    owner: Owner,
    class: Class,
    keys: VecDeque<Arc<Key>>,
    serves_newest: bool,
}

impl Lanes {
    pub fn push(&mut self, key: Arc<Key>, owner: Owner, class: Class) {
        let is_its = |lane: &&mut Lane| {
            lane.class == class
                && lane.owner == owner
                && lane
                    .keys
                    .front()
                    .is_some_and(|other| other.namespace == key.namespace)
        };
        match self.lanes.iter_mut().rev().find(is_its) {
            Some(lane) => lane.keys.push_back(key),
            None => self.lanes.push_back(Lane {
                owner,
                class,
                keys: [key].into(),
                serves_newest: false,
            }),
        }
    }

    pub fn resume(&mut self, key: Arc<Key>, owner: Owner) {
        self.resumed.push_back((key, owner));
    }

    /// The next key of an owner that `may_start` a pass. The others keep their places.
    pub fn pop(&mut self, may_start: impl Fn(&Key) -> bool) -> Option<(Arc<Key>, Owner)> {
        let resumed = self.resumed.iter().position(|(_, owner)| may_start(owner));
        resumed.and_then(|index| self.resumed.remove(index)).or_else(|| {
            let index = self.lanes.iter().position(|lane| may_start(&lane.owner))?;
            let mut lane = self.lanes.remove(index)?;
            let owner = lane.owner.clone();
            let key = if lane.serves_newest {
                lane.keys.pop_back()
            } else {
                lane.keys.pop_front()
            };
            lane.serves_newest = !lane.serves_newest;
            self.lanes.extend((!lane.keys.is_empty()).then_some(lane));
            Some((key?, owner))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bulk_job_delays_no_other_namespace_or_sort_nor_what_follows_it() {
        let mut lanes = Lanes::default();
        let mut push = |namespace, name: &str, class| {
            lanes.push(Key::new(namespace, name).into(), Key::new("", "").into(), class)
        };
        (0..100).for_each(|index| push("bulk", &index.to_string(), Class::New));
        push("other", "new", Class::New);
        push("bulk", "old", Class::Idle);
        push("bulk", "last", Class::New);
        let order: Vec<_> = std::iter::from_fn(|| lanes.pop(|_| true))
            .map(|(key, _)| key.name.clone())
            .collect();
        assert_eq!(
            (&order[..5], order.len()),
            (&["0", "new", "old", "last", "1"].map(String::from)[..], 103)
        );
    }
}
