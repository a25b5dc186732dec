//! The machines of one cluster leave a host one at a time, unless they are workers that migrate. No I/O.
//!
//! The one whose turn it is has a label, from before its Node is drained until it is back or gone.

use capkv_api::departure::Way;
use jiff::{SignedDuration, Timestamp};

/// For how long a VM or a Node that is not ready counts as starting, and not as broken.
pub const START_TIME: SignedDuration = SignedDuration::from_mins(10);

/// The rest of the cluster, as a machine that is waiting for its turn sees it.
#[derive(Clone, Debug, Default)]
pub struct Peers {
    pub has_turn: Option<String>,
    /// Those that are not being deleted. A member of the control plane does not wait for them.
    pub workers: Vec<Worker>,
    /// How many fewer workers there are than the cluster asks for.
    pub missing: usize,
    /// Until when the tenant's clients may be cut off by a member that has gone. Only a worker waits for that.
    pub reconnecting_until: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub struct Worker {
    pub name: String,
    pub is_to_be_replaced: bool,
    pub lacks_node: bool,
    /// When its VM last came up or went down, if its Node is not Ready and that of the waiting machine is.
    pub unready_since: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
pub struct Wait {
    pub cause: String,
    /// When it ends, if nothing changes.
    pub until: Option<Timestamp>,
}

impl Peers {
    /// What must happen before a machine may begin to leave in this way.
    pub fn wait(&self, way: Way, now: Timestamp) -> Option<Wait> {
        let wait = |cause: String| Some(Wait { cause, until: None });
        if let Some(name) = &self.has_turn {
            return wait(format!("it is the turn of {name}"));
        }
        if let Some(until) = self.reconnecting_until.filter(|until| now < *until) {
            return Some(Wait {
                cause: "a member of the control plane has just gone, and its clients are reconnecting".into(),
                until: Some(until),
            });
        }
        if way == Way::Replace {
            if let Some(worker) = self.workers.iter().find(|worker| worker.is_to_be_replaced) {
                return wait(format!("{} is yet to be replaced", worker.name));
            }
            if self.missing > 0 {
                return wait("the cluster has fewer workers than it should".into());
            }
            if let Some(worker) = self.workers.iter().find(|worker| worker.lacks_node) {
                return wait(format!("{} has no Node yet", worker.name));
            }
        }
        self.workers.iter().find_map(|worker| {
            let until = worker
                .unready_since?
                .checked_add(START_TIME)
                .ok()
                .filter(|until| now < *until)?;
            Some(Wait {
                cause: format!("the Node of {} is not Ready yet", worker.name),
                until: Some(until),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_waits_until_the_last_one_is_made_good() {
        let now: Timestamp = "2026-01-01T01:00:00Z".parse().unwrap();
        let with = |worker| Peers {
            workers: vec![Worker::default(), worker],
            ..Peers::default()
        };
        let unready = |minutes| Worker {
            unready_since: Some(now - SignedDuration::from_mins(minutes)),
            ..Worker::default()
        };
        let reconnecting = |seconds| Peers {
            reconnecting_until: Some(now + SignedDuration::from_secs(seconds)),
            ..Peers::default()
        };
        for (peers, to_be_replaced, to_restart) in [
            (with(Worker::default()), false, false),
            (
                Peers {
                    has_turn: Some("other".into()),
                    ..Peers::default()
                },
                true,
                true,
            ),
            (
                Peers {
                    missing: 1,
                    ..Peers::default()
                },
                true,
                false,
            ),
            (
                with(Worker {
                    is_to_be_replaced: true,
                    ..Worker::default()
                }),
                true,
                false,
            ),
            (
                with(Worker {
                    lacks_node: true,
                    ..Worker::default()
                }),
                true,
                false,
            ),
            (reconnecting(1), true, true),
            (reconnecting(0), false, false),
            (with(unready(9)), true, true),
            (with(unready(10)), false, false),
        ] {
            let waits = [Way::Replace, Way::Restart].map(|way| peers.wait(way, now).is_some());
            assert_eq!(waits, [to_be_replaced, to_restart], "{peers:?}");
        }
    }
}
