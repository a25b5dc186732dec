//! Runs a reconciler over the keys that need it: a few at a time, never one key twice at once.

mod lanes;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::FuturesUnordered;
use tokio::time::Instant;
use tracing::Instrument;

use super::pass::Pass;
use crate::client::{Error, Key, Result};
use crate::telemetry::metrics::{Counters, Durations, GaugeGuard, Gauges};
use lanes::{Class, Lanes};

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
    pub async fn run<F>(mut self, workers: usize, reconcile: impl Fn(Key, Pass) -> F)
    where
        F: Future<Output = Result<Next>>,
    {
        let mut running = FuturesUnordered::new();
        loop {
            while let Ok(key) = self.requests.try_recv() {
                self.request(key);
            }
            while running.len() < workers
                && let Some(key) = self.due.pop()
            {
                // A key that was asked for twice stands in two lanes.
                let Some(Entry {
                    phase: phase @ Phase::Due { .. },
                    ..
                }) = self.entries.get_mut(&key)
                else {
                    continue;
                };
                *phase = Phase::Running { is_due: false };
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
                Some(key) = self.requests.next() => self.request(key),
                Some((outcome, key, pass, start, span)) = running.next() => {
                    DURATIONS.observe(&[("kind", self.kind)], start.elapsed());
                    span.in_scope(|| self.finish(key, pass, outcome));
                }
            }
        }
    }

    fn request(&mut self, key: Arc<Key>) {
        let entry = self.entries.entry(key.clone()).or_default();
        match &mut entry.phase {
            Phase::Due {
                class: class @ Class::Idle,
                ..
            } => {
                *class = Class::IdleAskedTwice;
                self.due.push(key, Class::IdleAskedTwice);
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
                self.due.push(key, class);
            }
        }
    }

    fn finish(&mut self, key: Arc<Key>, pass: Pass, outcome: Result<Next>) {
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
            return self.due.resume(key);
        }
        if next == Next::Forget {
            self.entries.remove(&key);
        }
        if is_due {
            self.request(key);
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
mod tests {
    use parking_lot::Mutex;
    use tokio::time::{sleep, timeout};

    use super::*;

    // The clock is paused in these tests: time passes only once everything else is idle.
    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_key_added_during_its_pass_runs_once_more_afterwards() {
        let (queue, log) = (Queue::new("test"), Mutex::new(Vec::new()));
        let trigger = queue.trigger();
        trigger.add(Key::new("", "a"));
        let reconcile = async |key: Key, _| {
            if log.lock().is_empty() {
                trigger.add(key.clone());
                trigger.add(key);
            }
            log.lock().push("start");
            sleep(Duration::from_secs(1)).await;
            log.lock().push("end");
            Ok(Next::OnChange)
        };
        timeout(LONG, queue.run(4, reconcile)).await.unwrap_err();
        assert_eq!(*log.lock(), ["start", "end", "start", "end"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_that_never_takes_effect_does_not_spin() {
        let (queue, attempts) = (Queue::new("test"), Mutex::new(0));
        queue.trigger().add(Key::new("", "a"));
        let reconcile = async |_, _| {
            *attempts.lock() += 1;
            assert!(*attempts.lock() < 40);
            Ok(Next::Now)
        };
        timeout(LONG, queue.run(1, reconcile)).await.unwrap_err();
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_with_a_change_of_its_own_leaves_a_bulk_job_and_runs_once() {
        let (queue, log) = (Queue::new("test"), Mutex::new(Vec::new()));
        let trigger = queue.trigger();
        let add_all = || (0..100).for_each(|index| trigger.add(Key::new("", &index.to_string())));
        let reconcile = async |key: Key, _| {
            log.lock().push(key.name);
            Ok(Next::OnChange)
        };
        let changes = async {
            add_all();
            sleep(2 * IDLE_AFTER).await;
            log.lock().clear();
            add_all();
            trigger.add(Key::new("", "50"));
        };
        tokio::join!(timeout(LONG, queue.run(1, reconcile)), changes)
            .0
            .unwrap_err();
        let log = log.lock();
        assert_eq!((log[1].as_str(), log.len()), ("50", 100));
    }

    #[test]
    fn no_retry_waits_longer_than_the_limit() {
        let mut delays = Delays::default();
        assert!((0..100).all(|_| delays.next(Next::Retry) <= MAX_RETRY));
    }

    #[tokio::test(start_paused = true)]
    async fn retries_slow_down_and_a_stuck_key_delays_no_other() {
        let (queue, attempts) = (Queue::new("test"), Mutex::new(0));
        ["stuck", "failing"]
            .into_iter()
            .for_each(|name| queue.trigger().add(Key::new("", name)));
        let reconcile = async |key: Key, _| {
            if key.name == "stuck" {
                std::future::pending::<()>().await;
            }
            *attempts.lock() += 1;
            Ok(Next::Retry)
        };
        timeout(LONG, queue.run(2, reconcile)).await.unwrap_err();
        assert!((12..=16).contains(&*attempts.lock()), "{}", attempts.lock());
    }
}
