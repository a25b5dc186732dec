//! The writes that a pass has decided on, and what came of them.

use super::queue::Next;
use crate::client::{Error, Result};

/// What came of an action or of a whole pass. Of several, the greatest counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Nothing more is due until something that the pass read changes.
    #[default]
    Settled,
    /// The pass waits for something that cannot be watched. That is no error.
    Waiting,
    /// Something failed, and a condition or an Event has said what.
    Failed,
    /// A write has outdated the facts, so another pass is due at once.
    Changed,
}

impl Outcome {
    /// What the queue is to do. It retries an error, and counts it in the metrics.
    pub fn next(self) -> Result<Next> {
        match self {
            Self::Settled => Ok(Next::OnChange),
            Self::Waiting => Ok(Next::Retry),
            Self::Failed => Err(Error::reported()),
            Self::Changed => Ok(Next::Now),
        }
    }
}

/// Actions, in sequences. A failure stops the rest of its own sequence, and holds up no other. After a
/// sequence that has [changed](Outcome::Changed) the facts, the later ones wait for the next pass.
#[derive(Debug, PartialEq)]
pub struct Actions<A>(Vec<Vec<A>>);

/// What came of [`Actions::perform`].
pub struct Performed<'a, A, E> {
    /// That of the actions which succeeded.
    pub outcome: Outcome,
    pub failures: Vec<(&'a A, E)>,
}

impl<A> Default for Actions<A> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<A> Actions<A> {
    pub fn in_order(actions: impl IntoIterator<Item = A>) -> Self {
        let mut all = Self::default();
        all.add_in_order(actions);
        all
    }

    /// Adds actions of which each needs those before it to succeed.
    pub fn add_in_order(&mut self, actions: impl IntoIterator<Item = A>) {
        self.0.push(actions.into_iter().collect());
    }

    /// Adds actions that need no other.
    pub fn add_each(&mut self, actions: impl IntoIterator<Item = A>) {
        self.0.extend(actions.into_iter().map(|action| vec![action]));
    }

    pub fn iter(&self) -> impl Iterator<Item = &A> {
        self.0.iter().flatten()
    }

    pub async fn perform<E>(
        &self,
        act: impl AsyncFn(&A) -> std::result::Result<Outcome, E>,
    ) -> Performed<'_, A, E> {
        let mut performed = Performed {
            outcome: Outcome::Settled,
            failures: Vec::new(),
        };
        for sequence in &self.0 {
            let mut outcome = Outcome::Settled;
            for action in sequence {
                match act(action).await {
                    Ok(latest) => outcome = outcome.max(latest),
                    Err(failure) => {
                        performed.failures.push((action, failure));
                        // The failure must be reported, and be retried at a slower pace than a change.
                        outcome = Outcome::Settled;
                        break;
                    }
                }
            }
            performed.outcome = performed.outcome.max(outcome);
            if outcome == Outcome::Changed {
                break;
            }
        }
        performed
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test]
    async fn a_failure_stops_its_own_sequence_and_a_change_the_later_ones() {
        // Each letter is an action: f fails, c changes the facts, and any other succeeds.
        for (sequences, expected, outcome, failures) in [
            ("ab d", "abd", Outcome::Settled, 0),
            ("afb d", "afd", Outcome::Settled, 1),
            ("acb d", "acb", Outcome::Changed, 0),
            ("cfb d", "cfd", Outcome::Settled, 1),
            ("f c d", "fc", Outcome::Changed, 1),
        ] {
            let mut actions = Actions::default();
            sequences
                .split(' ')
                .for_each(|sequence| actions.add_in_order(sequence.chars()));
            let log = RefCell::new(String::new());
            let act = async |action: &char| {
                log.borrow_mut().push(*action);
                match action {
                    'f' => Err(()),
                    'c' => Ok(Outcome::Changed),
                    _ => Ok(Outcome::Settled),
                }
            };
            let performed = actions.perform(act).await;
            assert_eq!(
                (log.take().as_str(), performed.outcome),
                (expected, outcome),
                "{sequences}"
            );
            assert_eq!(performed.failures.len(), failures, "{sequences}");
        }
    }
}
