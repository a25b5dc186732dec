//! The invariants that show in requests: who may write, with which preconditions, and how soon after a 429.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use http::Method;
use parking_lot::Mutex;
use serde_json::Value;

use super::invariants::Breaches;
use super::replicas::{Life, Program};
use super::wire::Wire;

pub const RETRY_AFTER_SECONDS: u64 = 1;
pub const WRITES: &[Purpose] = &[Purpose::Create, Purpose::Change];

#[derive(Clone)]
pub struct Call {
    pub wire: Arc<Wire>,
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub body: Bytes,
    pub sent_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Read,
    Create,
    /// A patch or a deletion.
    Change,
    Event,
    Lease,
}

impl Call {
    pub fn purpose(&self) -> Purpose {
        match self.method {
            _ if self.path().contains("/leases") => Purpose::Lease,
            Method::GET => Purpose::Read,
            _ if self.path().ends_with("/selfsubjectaccessreviews") => Purpose::Read,
            _ if self.path().ends_with("/events") => Purpose::Event,
            Method::POST => Purpose::Create,
            _ => Purpose::Change,
        }
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    fn has_precondition(&self) -> bool {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        match self.method {
            Method::DELETE => body["preconditions"]["uid"].is_string(),
            _ => body["metadata"]["resourceVersion"].is_string(),
        }
    }

    /// Any CCM keeps backends with their VMs while it cannot read the lease. It then changes nothing else.
    fn only_follows_vms(&self) -> bool {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let keys = |value: &Value| {
            Vec::from_iter(
                value
                    .as_object()
                    .into_iter()
                    .flat_map(|fields| fields.keys().cloned()),
            )
        };
        self.method == Method::PATCH
            && self.path().contains("/endpointslices/")
            && keys(&body) == ["endpoints", "metadata"]
            && keys(&body["metadata"]) == ["annotations", "resourceVersion"]
    }

    fn repeats(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.wire, &other.wire)
            && (&self.method, &self.target, &self.body) == (&other.method, &other.target, &other.body)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let author = self
            .wire
            .author
            .map_or("a stranger".into(), |life| life.to_string());
        write!(
            f,
            "{} {} in {:?} by {author}",
            self.method,
            self.path(),
            self.wire.side
        )
    }
}

pub struct RequestChecks {
    breaches: Breaches,
    /// Who last took each program's lease, and when.
    leaders: Mutex<HashMap<Program, (Life, Instant)>>,
    /// The writes that got a 429, and when.
    throttled: Mutex<Vec<(Call, Instant)>>,
    writes: AtomicUsize,
    patient_retries: AtomicUsize,
}

impl RequestChecks {
    pub fn new(breaches: Breaches) -> Arc<Self> {
        let (leaders, throttled, writes, patient_retries) = Default::default();
        Arc::new(Self {
            breaches,
            leaders,
            throttled,
            writes,
            patient_retries,
        })
    }

    pub fn leader(&self, program: Program) -> Option<Life> {
        self.leaders.lock().get(&program).map(|(life, _)| *life)
    }

    pub fn summary(&self) -> String {
        let [writes, retries] =
            [&self.writes, &self.patient_retries].map(|counter| counter.load(Ordering::Relaxed));
        format!("{writes} writes checked; {retries} were repeated after a 429, none too soon")
    }

    pub fn arrived(&self, call: &Call) {
        let purpose = call.purpose();
        if matches!(purpose, Purpose::Read | Purpose::Lease) {
            return;
        }
        self.writes.fetch_add(1, Ordering::Relaxed);
        let may_write = |author: Life| {
            let leader = self.leaders.lock().get(&author.program).copied();
            author.program == Program::Csi
                || leader.is_some_and(|(leader, since)| leader == author || call.sent_at < since)
        };
        if !call.wire.author.is_some_and(may_write) && !call.only_follows_vms() {
            self.breaches.report(format!("a write without the lease: {call}"));
        }
        // KubeVirt's subresources take none.
        let is_hotplug = call.path().ends_with("/addvolume") || call.path().ends_with("/removevolume");
        if purpose == Purpose::Change && !is_hotplug && !call.has_precondition() {
            self.breaches
                .report(format!("a write without a precondition: {call}"));
        }
        for (_, at) in self
            .throttled
            .lock()
            .extract_if(.., |(refused, _)| call.repeats(refused))
        {
            match at.elapsed() {
                wait if wait < Duration::from_secs(RETRY_AFTER_SECONDS) => self
                    .breaches
                    .report(format!("repeated {wait:?} after a 429: {call}")),
                _ => _ = self.patient_retries.fetch_add(1, Ordering::Relaxed),
            }
        }
    }

    /// Two passes may well make the same read, so only a write can be known for a repetition.
    pub fn refused(&self, call: &Call, code: u16) {
        if code == 429 && WRITES.contains(&call.purpose()) {
            self.throttled.lock().push((call.clone(), Instant::now()));
        }
    }

    pub fn succeeded(&self, call: &Call) {
        if let Some(author) = call.wire.author
            && call.purpose() == Purpose::Lease
            && call.method != Method::GET
            && self.leader(author.program) != Some(author)
        {
            crate::sandbox::log(format!("{author} leads"));
            self.leaders
                .lock()
                .insert(author.program, (author, Instant::now()));
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::Pid;

    use super::super::stage::Side;
    use super::*;

    #[test]
    fn a_deposed_leader_may_finish_a_write_and_start_none() {
        let breaches = Breaches::default();
        let checks = RequestChecks::new(breaches.clone());
        let [old, new] = [1, 2].map(|pid| Life {
            program: Program::Ccm,
            pid: Pid::from_raw(pid).unwrap(),
        });
        let takeover = Instant::now();
        checks.leaders.lock().insert(Program::Ccm, (new, takeover));
        let (before, after) = (
            takeover - Duration::from_millis(1),
            takeover + Duration::from_millis(1),
        );
        for (author, sent_at, is_allowed) in [(new, after, true), (old, before, true), (old, after, false)] {
            let (wire, target) = (Wire::new(Side::Infra, Some(author)), "/api/v1/services".into());
            checks.arrived(&Call {
                wire,
                method: Method::POST,
                target,
                body: Bytes::new(),
                sent_at,
            });
            assert_eq!(breaches.check().is_ok(), is_allowed);
        }
    }
}
