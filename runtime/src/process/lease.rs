//! The rules for taking and keeping a Lease. No I/O.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::time::Instant;

/// Empty if the lease is free.
pub fn holder(lease: &Lease) -> &str {
    lease
        .spec
        .as_ref()
        .and_then(|spec| spec.holder_identity.as_deref())
        .unwrap_or_default()
}

/// The spec with which `identity` takes or renews the lease.
pub fn claim(current: Option<&Lease>, identity: &str, duration: Duration, now: Timestamp) -> LeaseSpec {
    let mut spec = current.and_then(|lease| lease.spec.clone()).unwrap_or_default();
    if spec.holder_identity.as_deref() != Some(identity) {
        spec.holder_identity = Some(identity.to_owned());
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
    }
    spec.renew_time = Some(MicroTime(now));
    spec.lease_duration_seconds = Some(duration.as_secs_f64().ceil() as i32);
    spec
}

/// The version of the lease that a standby saw last, and since when it has seen it.
#[derive(Default)]
pub struct Standby(Option<(Option<String>, Instant)>);

impl Standby {
    /// Whether the lease has been unchanged for longer than it states, or else than `default`.
    pub fn finds_expired(&mut self, lease: &Lease, default: Duration, now: Instant) -> bool {
        let version = &lease.metadata.resource_version;
        self.0.take_if(|(seen, _)| seen != version);
        let (_, since) = self.0.get_or_insert_with(|| (version.clone(), now));
        let stated = lease
            .spec
            .as_ref()
            .and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        now - *since > stated.map_or(default, Duration::from_secs)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lease(version: &str, seconds: Option<i32>) -> Lease {
        let spec = json!({
            "holderIdentity": "a", "leaseDurationSeconds": seconds, "leaseTransitions": 4,
            "acquireTime": "2000-01-01T00:00:00.000000Z", "renewTime": "2000-01-01T00:00:00.000000Z",
        });
        serde_json::from_value(json!({ "metadata": { "resourceVersion": version }, "spec": spec })).unwrap()
    }

    #[test]
    fn a_lease_expires_by_the_standbys_own_clock() {
        let (mut standby, start) = (Standby::default(), Instant::now());
        for (second, version, stated, expired) in [
            (0, "1", Some(15), false),
            (15, "1", Some(15), false),
            (16, "1", Some(15), true),
            (17, "2", Some(60), false),
            (50, "2", Some(60), false),
            (51, "3", None, false),
            (62, "3", None, true),
            (63, "4", Some(-1), false),
        ] {
            let now = start + Duration::from_secs(second);
            let found = standby.finds_expired(&lease(version, stated), Duration::from_secs(10), now);
            assert_eq!(found, expired, "at {second}");
        }
    }

    #[test]
    fn only_a_new_holder_counts_as_a_transition() {
        let (held, now) = (lease("1", Some(15)), Timestamp::MAX);
        for (current, identity, transitions, is_acquired) in [
            (Some(&held), "a", 4, false),
            (Some(&held), "b", 5, true),
            (None, "b", 0, true),
        ] {
            let spec = claim(current, identity, Duration::from_millis(2500), now);
            assert_eq!(
                (spec.holder_identity.as_deref(), spec.lease_transitions),
                (Some(identity), Some(transitions))
            );
            assert_eq!(
                (spec.renew_time, spec.lease_duration_seconds),
                (Some(MicroTime(now)), Some(3))
            );
            assert_eq!(spec.acquire_time == Some(MicroTime(now)), is_acquired);
        }
    }
}
