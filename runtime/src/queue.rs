//! Runs a reconciler over the keys that need it: a few at a time, never one key twice at once.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::FuturesUnordered;
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::time::Instant;
use tracing::Instrument;

use crate::client::{Key, Result};
use crate::pass::Pass;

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
pub struct Trigger(UnboundedSender<ScheduleRequest<Key>>);

impl Trigger {
    pub fn add(&self, key: Key) {
        self.add_after(key, Duration::ZERO);
    }

    fn add_after(&self, key: Key, delay: Duration) {
        // This fails only once the queue has stopped.
        let _ = self.0.unbounded_send(ScheduleRequest { message: key, run_at: Instant::now() + delay });
    }
}

pub struct Queue {
    kind: &'static str,
    trigger: Trigger,
    requests: UnboundedReceiver<ScheduleRequest<Key>>,
}

impl Queue {
    pub fn new(kind: &'static str) -> Self {
        let (sender, requests) = unbounded();
        Self { kind, trigger: Trigger(sender), requests }
    }

    pub fn trigger(&self) -> Trigger {
        self.trigger.clone()
    }

    /// Never returns. Passes run inside this future, so dropping it stops every write at once.
    pub async fn run<F>(self, workers: usize, reconcile: impl Fn(Key, Pass) -> F)
    where
        F: Future<Output = Result<Next>>,
    {
        let Self { kind, trigger, requests } = self;
        let mut due = pin!(scheduler(requests));
        let mut running = FuturesUnordered::new();
        let mut busy = Vec::<Key>::new();
        let mut last_passes = HashMap::<Key, Pass>::new();
        let mut delays = HashMap::<Key, Delays>::new();
        loop {
            let mut startable = due.as_mut().hold_unless(|key| busy.len() < workers && !busy.contains(key));
            tokio::select! {
                Some(key) = startable.next() => {
                    let (waker, woken) = (trigger.clone(), key.clone());
                    let pass = Pass::new(move || waker.add(woken.clone()));
                    let span = tracing::error_span!("reconcile", kind, object = key.to_string());
                    let work = reconcile(key.clone(), pass.clone());
                    busy.push(key.clone());
                    running.push(async move { (key, pass, settle(work.await)) }.instrument(span));
                }
                Some((key, pass, next)) = running.next() => {
                    busy.retain(|other| *other != key);
                    match next {
                        Next::OnChange | Next::Forget => _ = delays.remove(&key),
                        Next::Now | Next::Retry => {
                            trigger.add_after(key.clone(), delays.entry(key.clone()).or_default().next(next));
                        }
                    }
                    match next {
                        Next::Forget => last_passes.remove(&key),
                        _ => last_passes.insert(key, pass),
                    };
                }
            }
        }
    }
}

fn settle(outcome: Result<Next>) -> Next {
    outcome.unwrap_or_else(|error| {
        if error.is_conflict() || error.is_not_found() {
            tracing::debug!(error = error.to_string(), "an object changed meanwhile; retrying");
        } else {
            tracing::warn!(error = error.to_string(), "failed; retrying");
        }
        Next::Retry
    })
}

/// The pace of a key that has not come to rest.
struct Delays {
    steps: u32,
    backoff: ExponentialBackoff,
}

impl Default for Delays {
    fn default() -> Self {
        let growth = ExponentialBuilder::new().with_min_delay(MIN_RETRY).with_max_delay(MAX_RETRY);
        Self { steps: 0, backoff: growth.with_jitter().without_max_times().build() }
    }
}

impl Delays {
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
    async fn retries_slow_down_and_a_stuck_key_delays_no_other() {
        let (queue, attempts) = (Queue::new("test"), Mutex::new(0));
        ["stuck", "failing"].into_iter().for_each(|name| queue.trigger().add(Key::new("", name)));
        let reconcile = async |key: Key, _| {
            if key.name == "stuck" {
                std::future::pending::<()>().await;
            }
            *attempts.lock() += 1;
            Ok(Next::Retry)
        };
        timeout(LONG, queue.run(2, reconcile)).await.unwrap_err();
        assert!((10..=15).contains(&*attempts.lock()), "{}", attempts.lock());
    }
}
