//! A line as the provider's conditions tell it. No I/O.

use capkv_api::condition::{self, PAUSED, READY, Truth};

use super::line::Line;
use crate::read::kinds::Status;

/// The provider's other conditions that are worth a sentence while they are false.
pub const ASIDES: [&str; 8] = [
    "ControlPlaneSpread",
    "Resized",
    "AddonsInstalled",
    "VersionMatches",
    "ServiceUpToDate",
    "DomainsServed",
    "HostEvacuated",
    "UserDataUpToDate",
];

/// What a provider, ours or the Go one, says of its object.
pub fn as_reported(line: Line, status: Option<&Status>) -> Line {
    let status = status.cloned().unwrap_or_default();
    let line = match condition::find(&status.conditions, READY) {
        Some(ready) => line.judged_by(ready),
        None if status.ready => line,
        None if condition::find(&status.conditions, PAUSED)
            .is_some_and(|paused| paused.status == Truth::True) =>
        {
            line.not_ready(PAUSED, "")
        }
        None => line
            .not_ready("NotReported", "No provider has said why")
            .next("If that lasts, run `capkv doctor`, which checks that the provider runs"),
    };
    let asides = status
        .conditions
        .iter()
        .filter(|condition| match condition.status {
            Truth::True => condition.kind == PAUSED,
            Truth::False | Truth::Unknown => ASIDES.contains(&condition.kind.as_str()),
        });
    let messages = asides
        .filter_map(|condition| condition.message.as_ref())
        .chain([&status.failure_message]);
    messages.fold(line, Line::saying)
}
