//! Runs a reconciler over the keys that need it: a few at a time, never one key twice at once.

mod lanes;
mod workers;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::pass::Pass;
use crate::client::{Error, Key, Result};
use crate::telemetry::metrics::{Counters, Durations, GaugeGuard, Gauges};
use lanes::{Class, Lanes};
use workers::Workers;

static RECONCILES: LazyLock<Counters> =
    LazyLock::new(|| Counters::new("reconciles", "Passes over objects, by kind and result"));
static DURATIONS: LazyLock<Durations> =
    LazyLock::new(|| Durations::short("reconcile_duration_seconds", "How long a pass takes"));
static DEPTH: LazyLock<Gauges> =
    LazyLock::new(|| Gauges::new("queue_depth", "Objects that wait for a worker"));

/// A key that has been quiet for this long is not part of whatever fills the queue with new ones.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// More steps in a row than this mean that something, such as a webhook, is undoing one of them.
const MAX_STEPS: u32 = 16;
const MIN_RETRY: Duration = Duration::from_millis(20);
const MAX_RETRY: Duration = Duration::from_secs(15);

/// When a key needs its next pass, besides whenever something that it read changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    OnChange,
    /// At once, because a step was taken and another may follow.
    Now,
    /// After a growing delay, because the obstacle cannot be watched.
    Retry,
    /// The object is gone.
    Forget,
}

/// Adds keys to a queue.
#[derive(Clone)]
pub struct Trigger(UnboundedSender<Arc<Key>>);

impl Trigger {
    pub fn add(&self, key: impl Into<Arc<Key>>) {
        // This fails only once the queue has stopped.
        let _ = self.0.unbounded_send(key.into());
    }
}

pub struct Queue {
    kind: &'static str,
    trigger: Trigger,
    requests: UnboundedReceiver<Arc<Key>>,
    entries: HashMap<Arc<Key>, Entry>,
    due: Lanes,
}

#[derive(Default)]
struct Entry {
    phase: Phase,
    /// With the time at which it ended.
    last_pass: Option<(Pass, Instant)>,
    delays: Option<Box<Delays>>,
}

#[derive(Default)]
enum Phase {
    #[default]
    NotDue,
    Due {
        class: Class,
        _depth: GaugeGuard,
    },
    Running {
        is_due: bool,
    },
}

impl Queue {
    pub fn new(kind: &'static str) -> Self {
        let (sender, requests) = unbounded();
        DEPTH.declare(&[("kind", kind)]);
        RECONCILES.add(&[("kind", kind), ("result", "error")], 0);
        Self {
            kind,
            trigger: Trigger(sender),
            requests,
            entries: HashMap::new(),
            due: Lanes::default(),
        }
    }

    pub fn trigger(&self) -> Trigger {
        self.trigger.clone()
    }

    /// Never returns. Passes run inside this future, so dropping it stops every write at once.
    pub async fn run<F>(self, workers: usize, reconcile: impl Fn(Key, Pass) -> F)
    where
        F: Future<Output = Result<Next>>,
    {
        self.run_for_owners(workers, |_| Key::new("", ""), reconcile)
            .await
    }

    /// As [`Self::run`], for keys of owners who must not hold each other up. An owner is a namespace and a name within
    /// it, such as a cluster's. Each gets at most `workers` at once, and one even if the others' passes all hang.
    pub async fn run_for_owners<F>(
        mut self,
        workers: usize,
        owner_of: impl Fn(&Key) -> Key,
        reconcile: impl Fn(Key, Pass) -> F,
    ) where
        F: Future<Output = Result<Next>>,
    {
        let (mut running, mut workers) = (FuturesUnordered::new(), Workers::new(workers));
        loop {
            while let Ok(key) = self.requests.try_recv() {
                self.request(key, &owner_of);
            }
            // Asked first, or a pass could turn slow unnoticed in between.
            let mut next_change = workers.next_change();
            while let Some((key, owner)) = workers.vacancy().and_then(|may_start| self.due.pop(may_start)) {
                // A key that was asked for twice stands in two lanes.
                let Some(Entry {
                    phase: phase @ Phase::Due { .. },
                    ..
                }) = self.entries.get_mut(&key)
                else {
                    continue;
                };
                *phase = Phase::Running { is_due: false };
                workers.start(key.clone(), owner);
                next_change = next_change.or(workers.next_change());
                let (trigger, woken) = (self.trigger(), key.clone());
                let pass = Pass::new(move || trigger.add(woken.clone()));
                let span = tracing::error_span!("reconcile", kind = self.kind, object = key.to_string());
                // Boxed, or the queue would hold room for a whole pass even while it has none to run.
                let (start, work) = (
                    Instant::now(),
                    Box::pin(reconcile(Key::clone(&key), pass.clone())),
                );
                running.push(async move { (work.instrument(span.clone()).await, key, pass, start, span) });
            }
            tokio::select! {
                Some(key) = self.requests.next() => self.request(key, &owner_of),
                () = sleep_until(next_change.unwrap_or_else(Instant::now)), if next_change.is_some() => {}
                Some((outcome, key, pass, start, span)) = running.next() => {
                    DURATIONS.observe(&[("kind", self.kind)], start.elapsed());
                    workers.finish(&key);
                    span.in_scope(|| self.finish(key, pass, outcome, &owner_of));
                }
            }
        }
    }

    fn request(&mut self, key: Arc<Key>, owner_of: &dyn Fn(&Key) -> Key) {
        let entry = self.entries.entry(key.clone()).or_default();
        match &mut entry.phase {
            Phase::Due {
                class: class @ Class::Idle,
                ..
            } => {
                *class = Class::IdleAskedTwice;
                self.due
                    .push(key.clone(), owner_of(&key).into(), Class::IdleAskedTwice);
            }
            Phase::Due { .. } => {}
            Phase::Running { is_due } => *is_due = true,
            Phase::NotDue => {
                let class = match &entry.last_pass {
                    None => Class::New,
                    Some((_, end)) if end.elapsed() > IDLE_AFTER => Class::Idle,
                    Some(_) => Class::Active,
                };
                entry.phase = Phase::Due {
                    class,
                    _depth: DEPTH.count(&[("kind", self.kind)]),
                };
                self.due.push(key.clone(), owner_of(&key).into(), class);
            }
        }
    }

    fn finish(&mut self, key: Arc<Key>, pass: Pass, outcome: Result<Next>, owner_of: &dyn Fn(&Key) -> Key) {
        let entry = self.entries.entry(key.clone()).or_default();
        let is_due = matches!(std::mem::take(&mut entry.phase), Phase::Running { is_due: true });
        let result = match &outcome {
            Ok(_) => "ok",
            Err(error) => entry.delays.get_or_insert_default().log_failure(error),
        };
        RECONCILES.add(&[("kind", self.kind), ("result", result)], 1);
        let next = outcome.unwrap_or(Next::Retry);
        let delay =
            matches!(next, Next::Now | Next::Retry).then(|| entry.delays.get_or_insert_default().next(next));
        match delay {
            None => entry.delays = None,
            Some(Duration::ZERO) => {}
            Some(delay) => pass.wake_after(delay),
        }
        entry.last_pass = Some((pass, Instant::now()));
        if delay == Some(Duration::ZERO) {
            entry.phase = Phase::Due {
                class: Class::Active,
                _depth: DEPTH.count(&[("kind", self.kind)]),
            };
            return self.due.resume(key.clone(), owner_of(&key).into());
        }
        if next == Next::Forget {
            self.entries.remove(&key);
        }
        if is_due {
            self.request(key, owner_of);
        }
    }
}

/// The pace of a key that has not come to rest.
struct Delays {
    steps: u32,
    backoff: ExponentialBackoff,
    last_error: Option<Error>,
}

impl Default for Delays {
    fn default() -> Self {
        // Jitter comes on top of the limit, and may double a delay.
        let growth = ExponentialBuilder::new()
            .with_min_delay(MIN_RETRY)
            .with_max_delay(MAX_RETRY / 2);
        Self {
            steps: 0,
            last_error: None,
            backoff: growth.with_jitter().without_max_times().build(),
        }
    }
}

impl Delays {
    /// Logs an error unless it has been told already, and returns its `result` for the metric.
    fn log_failure(&mut self, error: &Error) -> &'static str {
        if error.is_conflict() || error.is_not_found() {
            tracing::debug!(error = error.to_string(), "an object changed meanwhile; retrying");
            return "conflict";
        }
        let is_repeated = self.last_error.replace(error.clone()).as_ref() == Some(error);
        if !is_repeated && !error.is_reported() {
            tracing::warn!(error = error.to_string(), "failed; retrying");
        }
        "error"
    }

    fn next(&mut self, next: Next) -> Duration {
        if next == Next::Now && self.steps < MAX_STEPS {
            self.steps += 1;
            return Duration::ZERO;
        }
        self.backoff.next().unwrap_or(MAX_RETRY)
    }
}

#[cfg(test)]
mod tests;
