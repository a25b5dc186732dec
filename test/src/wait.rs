//! Waiting for conditions.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// Far more than anything should take, so that a busy machine does not fail a test.
pub const PATIENCE: Duration = Duration::from_secs(60);

static SLOWNESS: AtomicU32 = AtomicU32::new(1);

/// Multiplies the patience of every later wait, for a lab whose guests are emulated.
pub fn allow_for_slowness(factor: u32) {
    SLOWNESS.store(factor, Ordering::Relaxed);
}

/// Tries until `attempt` succeeds. A time-out reports its last error.
pub async fn eventually<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    within(PATIENCE, attempt).await
}

pub async fn within<T, F: Future<Output = Result<T>>>(
    patience: Duration,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let patience = patience * SLOWNESS.load(Ordering::Relaxed);
    let start = Instant::now();
    let mut last = anyhow!("no answer");
    while let Ok(outcome) = timeout_at(start + patience, attempt()).await {
        match outcome {
            Ok(value) => return Ok(value),
            Err(_) if start.elapsed() > patience => break,
            Err(error) => last = error,
        }
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
    }
    Err(last.context(format!("still waiting after {patience:?}")))
}

/// Waits for a state that is known without asking anyone.
pub async fn until(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    eventually(|| std::future::ready(holds().then_some(()).ok_or_else(|| anyhow!("expected {what}")))).await
}
