//! Notices that a mirror has lost an EndpointSlice, whoever deleted it.
//!
//! kube-vip 1.0 to 1.2.3 then withdraws the address, and takes it up again only when the Service changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::meta::Meta;
use capkv_api::slice::EndpointSlice;

/// A change that comes before kube-vip has dealt with the deletion has no effect.
const TOUCH_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Deletions {
    uids: Vec<String>,
    touch_at: Option<Instant>,
}

impl Deletions {
    /// Takes in the mirror's present slices, and returns how long it is until the mirror must be touched.
    pub fn note(&mut self, slices: &[Arc<EndpointSlice>], now: Instant) -> Option<Duration> {
        let uids: Vec<String> = slices.iter().map(|slice| slice.unique_id().into()).collect();
        if self.uids.iter().any(|known| !uids.contains(known)) {
            self.touch_at = Some(now + TOUCH_DELAY);
        }
        self.uids = uids;
        self.touch_at.map(|at| at.saturating_duration_since(now))
    }

    pub fn touched(&mut self) {
        self.touch_at = None;
    }
}
