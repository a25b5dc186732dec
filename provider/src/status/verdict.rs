//! A state in words. One verdict feeds a condition, an Event and a log line.

use capkv_api::condition::{self, Condition, Truth};
use capkv_runtime::client::Kind;
use capkv_runtime::controller::events::Events;

use super::reason::Reason;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Good,
    /// Expected to pass by itself.
    Waiting,
    /// Probably needs someone to act.
    Problem,
    /// We cannot see.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub severity: Severity,
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn good(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Good,
            reason,
            message: message.into(),
        }
    }

    pub fn waiting(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Waiting,
            reason,
            message: message.into(),
        }
    }

    pub fn problem(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Problem,
            reason,
            message: message.into(),
        }
    }

    pub fn unknown(reason: Reason, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Unknown,
            reason,
            message: message.into(),
        }
    }

    pub fn postponed() -> Self {
        Self::waiting(
            Reason::Deleting,
            "Waiting a few seconds for any creation that is still on its way",
        )
    }

    pub fn is_good(&self) -> bool {
        self.severity == Severity::Good
    }

    /// The first of `parts` that is not good, for the Ready condition.
    pub fn summary<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        parts
            .into_iter()
            .find(|part| !part.is_good())
            .cloned()
            .unwrap_or_else(|| Self::good(Reason::Ready, ""))
    }

    pub fn condition(&self, kind: &str) -> Condition {
        let status = match self.severity {
            Severity::Good => Truth::True,
            Severity::Waiting | Severity::Problem => Truth::False,
            Severity::Unknown => Truth::Unknown,
        };
        Condition::new(kind, status, self.reason.as_str(), &self.message)
    }

    /// Tells this verdict, unless the condition of this kind gave the same reason `before`.
    pub fn announce(&self, kind: &str, events: &Events, object: &impl Kind, before: &[Condition]) {
        let previous = condition::find(before, kind).and_then(|old| old.reason.as_deref());
        if previous != Some(self.reason.as_str()) {
            self.tell(events, object);
        }
    }

    /// Makes an Event of this verdict.
    pub fn tell(&self, events: &Events, object: &impl Kind) {
        let reason = self.reason.as_str();
        match self.severity {
            Severity::Good if self.message.is_empty() => events.normal(object, reason, "Ready"),
            Severity::Good | Severity::Waiting => events.normal(object, reason, &self.message),
            Severity::Problem | Severity::Unknown => events.warning(object, reason, &self.message),
        }
    }
}
