//! Keeps one server's flood of objects from taking the processor, which all clusters share.

use std::pin::Pin;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, Sleep, sleep_until};

/// In the size limit's weights, where an ordinary Node is about 100 KiB.
const WEIGHT_PER_SECOND: f64 = 32.0 * 1024.0 * 1024.0;
/// This much can be saved up, so that an ordinary cluster's first lists never wait.
const BURST: Duration = Duration::from_secs(8);

/// Holds the time by which all that has been read is paid for.
pub struct Throttle(Mutex<Instant>);

impl Default for Throttle {
    fn default() -> Self {
        Self(Mutex::new(Instant::now()))
    }
}

impl Throttle {
    /// Returns the pause that is due before any more is read.
    pub fn spend(&self, weight: usize) -> Option<Pin<Box<Sleep>>> {
        let (mut paid_by, now) = (self.0.lock(), Instant::now());
        *paid_by = now.max(*paid_by) + Duration::from_secs_f64(weight as f64 / WEIGHT_PER_SECOND);
        (*paid_by > now + BURST).then(|| Box::pin(sleep_until(*paid_by - BURST)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_a_flood_keeps_to_the_rate() {
        for (seconds_worth, waited) in [(8, 0), (20, 12)] {
            let (throttle, start) = (Throttle::default(), Instant::now());
            for _ in 0..seconds_worth {
                if let Some(pause) = throttle.spend(WEIGHT_PER_SECOND as usize) {
                    pause.await;
                }
            }
            assert_eq!(start.elapsed().as_secs(), waited);
        }
    }
}
