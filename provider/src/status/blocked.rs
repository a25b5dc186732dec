//! Why a pass or an action got no further, and what follows from that for the next pass.

use capkv_runtime::client::{Error, Result};
use capkv_runtime::controller::actions::{Outcome, Performed};

use super::verdict::Verdict;

/// Leaves room in a condition's message for a remedy.
const MAX_CAUSE_BYTES: usize = 700;

#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    /// A watch is starting, and will wake the pass.
    Loading,
    /// The end of this obstacle will wake the pass.
    UntilChange(Verdict),
    /// Only trying again will show that this obstacle has ended.
    UntilRetry(Verdict),
}

impl Blocked {
    /// Appends a sentence to the message.
    pub fn adding(mut self, sentence: &str) -> Self {
        if let Self::UntilChange(verdict) | Self::UntilRetry(verdict) = &mut self {
            let cause = &verdict.message[..verdict.message.floor_char_boundary(MAX_CAUSE_BYTES)];
            verdict.message = format!("{cause}. {sentence}");
        }
        self
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Loading => None,
            Self::UntilChange(verdict) | Self::UntilRetry(verdict) => Some(verdict),
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self {
            Self::Loading | Self::UntilChange(_) => Outcome::Settled,
            Self::UntilRetry(_) => Outcome::Failed,
        }
    }
}

/// Why an action was not done.
#[derive(Debug)]
pub enum Failure {
    /// No condition tells of this, so the queue logs it.
    Request(Error),
    /// Its verdict takes the place of the action's condition.
    Blocked(Blocked),
    /// Likewise, but this is to be expected, as a disruption budget's refusal is, and so no error.
    Deferred(Verdict),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

impl From<Blocked> for Failure {
    fn from(blocked: Blocked) -> Self {
        Self::Blocked(blocked)
    }
}

/// A failure that is tried again.
impl From<Verdict> for Failure {
    fn from(verdict: Verdict) -> Self {
        Self::Blocked(Blocked::UntilRetry(verdict))
    }
}

impl Failure {
    /// A conflict is not worth a condition, since the next pass has newer facts.
    pub fn unless_conflict(error: Error, verdict: impl FnOnce(&Error) -> Verdict) -> Self {
        if error.is_conflict() {
            error.into()
        } else {
            verdict(&error).into()
        }
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        match self {
            Self::Request(_) => None,
            Self::Blocked(blocked) => blocked.verdict(),
            Self::Deferred(verdict) => Some(verdict),
        }
    }
}

/// Whether the facts of a pass no longer hold, so that the status has to wait for the next.
pub fn has_outdated_facts<A>(performed: &Performed<A, Failure>) -> bool {
    let is_conflict = |failure: &Failure| matches!(failure, Failure::Request(error) if error.is_conflict());
    performed.outcome == Outcome::Changed
        || performed.failures.iter().any(|(_, failure)| is_conflict(failure))
}

/// What came of a whole pass. `planned` is what would have, had every action succeeded.
pub fn conclude<A>(planned: Outcome, performed: &Performed<A, Failure>) -> Result<Outcome> {
    let mut outcome = planned.max(performed.outcome);
    for (_, failure) in &performed.failures {
        outcome = outcome.max(match failure {
            Failure::Request(error) if performed.outcome != Outcome::Changed => return Err(error.clone()),
            Failure::Request(_) => Outcome::Failed,
            Failure::Blocked(blocked) => blocked.outcome(),
            Failure::Deferred(_) => Outcome::Waiting,
        });
    }
    Ok(outcome)
}

#[cfg(test)]
mod tests {
    use capkv_runtime::controller::queue::Next;

    use super::*;
    use crate::status::Reason;

    #[test]
    fn a_failed_action_is_an_error_unless_it_was_to_be_expected() {
        let verdict = || Verdict::waiting(Reason::Draining, "");
        for (failure, outcome, expected) in [
            (Error::other("").into(), Outcome::Settled, None),
            (verdict().into(), Outcome::Settled, None),
            (Failure::Deferred(verdict()), Outcome::Settled, Some(Next::Retry)),
            (
                Blocked::UntilChange(verdict()).into(),
                Outcome::Settled,
                Some(Next::OnChange),
            ),
            (Error::other("").into(), Outcome::Changed, Some(Next::Now)),
        ] {
            let performed = Performed {
                outcome,
                failures: vec![(&(), failure)],
            };
            assert_eq!(
                conclude(Outcome::Settled, &performed)
                    .and_then(Outcome::next)
                    .ok(),
                expected
            );
        }
    }
}
