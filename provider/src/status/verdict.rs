//! A state in words. One verdict feeds a condition, an Event and a log line.

use capkv_api::condition::{self, Condition, Truth};
use capkv_runtime::client::Kind;
use capkv_runtime::controller::events::Events;

/// Leaves room in a condition's message for a remedy.
const MAX_CAUSE_BYTES: usize = 700;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tone {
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
    pub tone: Tone,
    pub reason: &'static str,
    pub message: String,
}

impl Verdict {
    pub fn good(reason: &'static str, message: impl Into<String>) -> Self {
        Self { tone: Tone::Good, reason, message: message.into() }
    }

    pub fn waiting(reason: &'static str, message: impl Into<String>) -> Self {
        Self { tone: Tone::Waiting, reason, message: message.into() }
    }

    pub fn problem(reason: &'static str, message: impl Into<String>) -> Self {
        Self { tone: Tone::Problem, reason, message: message.into() }
    }

    pub fn unknown(reason: &'static str, message: impl Into<String>) -> Self {
        Self { tone: Tone::Unknown, reason, message: message.into() }
    }

    pub fn postponed() -> Self {
        Self::waiting("Deleting", "Waiting a few seconds for any creation that is still on its way")
    }

    pub fn is_good(&self) -> bool {
        self.tone == Tone::Good
    }

    /// The first of `parts` that is not good, for the Ready condition.
    pub fn summary<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        parts.into_iter().find(|part| !part.is_good()).cloned().unwrap_or_else(|| Self::good("Ready", ""))
    }

    pub fn condition(&self, kind: &str) -> Condition {
        let status = match self.tone {
            Tone::Good => Truth::True,
            Tone::Waiting | Tone::Problem => Truth::False,
            Tone::Unknown => Truth::Unknown,
        };
        Condition::new(kind, status, self.reason, &self.message)
    }

    /// Announces this verdict, unless the condition of this kind gave the same reason `before`.
    pub fn announce(&self, kind: &str, events: &Events, object: &impl Kind, before: &[Condition]) {
        if condition::find(before, kind).and_then(|old| old.reason.as_deref()) == Some(self.reason) {
            return;
        }
        match self.tone {
            Tone::Good if self.message.is_empty() => events.normal(object, self.reason, "Ready"),
            Tone::Good | Tone::Waiting => events.normal(object, self.reason, &self.message),
            Tone::Problem | Tone::Unknown => events.warning(object, self.reason, &self.message),
        }
    }
}

/// Why an observation or a step got no further.
#[derive(Clone, Debug, PartialEq)]
pub enum Halt {
    /// A watch is starting, and will wake the pass.
    Loading,
    /// The end of this obstacle will wake the pass.
    Watched(Verdict),
    /// Only trying again will show that this obstacle has ended.
    Unwatched(Verdict),
}

impl Halt {
    /// Appends a sentence to the message.
    pub fn adding(mut self, sentence: &str) -> Self {
        if let Self::Watched(verdict) | Self::Unwatched(verdict) = &mut self {
            let cause = &verdict.message[..verdict.message.floor_char_boundary(MAX_CAUSE_BYTES)];
            verdict.message = format!("{cause}. {sentence}");
        }
        self
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Loading => None,
            Self::Watched(verdict) | Self::Unwatched(verdict) => Some(verdict),
        }
    }
}
