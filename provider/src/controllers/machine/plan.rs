//! What a pass over a machine has decided. No I/O.

use capkv_runtime::controller::actions::{Actions, Outcome};
use jiff::Timestamp;

use super::action::Action;
use super::status::Findings;
use crate::status::Blocked;

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub actions: Actions<Action<'a>>,
    /// As they are if no action fails.
    pub findings: Findings<'a>,
    pub is_paused: bool,
    pub wake_at: Option<Timestamp>,
    pub outcome: Outcome,
}

impl Plan<'_> {
    /// Makes an obstacle the verdict on the VM.
    pub fn block(&mut self, blocked: &Blocked) {
        self.findings.vm = blocked.verdict().cloned();
        self.outcome = self.outcome.max(blocked.outcome());
    }
}
