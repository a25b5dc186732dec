//! What the checks found, and how it is drawn. No I/O.

use std::collections::BTreeSet;
use std::fmt::Display;

use capkv_runtime::client::{Key, Kind};
use serde::Serialize;

use crate::output::{self, harmless, styled};
use crate::read::reader::Seen;

pub const USE_OWN_RIGHTS: &str =
    "Run this with the right to read that; for a separate infra cluster, give --infra-kubeconfig";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Outcome {
    Failed,
    Warning,
    NotChecked,
    Passed,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subject: String,
    pub message: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remedy: String,
}

/// One check's. It cannot add a pass, so it passes only by finding nothing and missing nothing.
pub struct Findings {
    check: &'static str,
    found: BTreeSet<Finding>,
}

impl Findings {
    pub fn of(check: &'static str) -> Self {
        Self {
            check,
            found: BTreeSet::new(),
        }
    }

    pub fn fail(&mut self, subject: impl Display, message: impl Display, remedy: impl Display) {
        self.add(Outcome::Failed, [&subject, &message, &remedy]);
    }

    pub fn warn(&mut self, subject: impl Display, message: impl Display, remedy: impl Display) {
        self.add(Outcome::Warning, [&subject, &message, &remedy]);
    }

    pub fn not_checked(&mut self, subject: impl Display, message: impl Display, remedy: impl Display) {
        self.add(Outcome::NotChecked, [&subject, &message, &remedy]);
    }

    /// The fact if it was seen. If not, the check is incomplete, and says so.
    pub fn need<'a, T>(&mut self, seen: &'a Seen<T>, what: &str, subject: impl Display) -> Option<&'a T> {
        let report = |error: &&capkv_runtime::client::Error| {
            if error.is_forbidden() {
                self.not_checked(
                    subject,
                    format!("These credentials may not read {what}"),
                    USE_OWN_RIGHTS,
                )
            } else {
                self.not_checked(
                    subject,
                    format!("Cannot read {what}: {error}"),
                    "Mend that, or give a longer --request-timeout",
                )
            }
        };
        seen.as_ref().inspect_err(report).ok()
    }

    pub fn or_passed(mut self, message: &str) -> BTreeSet<Finding> {
        if self.found.is_empty() {
            self.add(Outcome::Passed, [&"", &message, &""]);
        }
        self.found
    }

    fn add(&mut self, outcome: Outcome, texts: [&dyn Display; 3]) {
        let [subject, message, remedy] = texts.map(ToString::to_string);
        self.found.insert(Finding {
            check: self.check,
            outcome,
            subject,
            message,
            remedy,
        });
    }
}

/// Such as `Service team/web`.
pub fn named<K: Kind>(object: &K) -> String {
    format!("{} {}", K::kind(&()), Key::of(object))
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn count(&self, outcome: Outcome) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.outcome == outcome)
            .count()
    }

    pub fn draw(&self) -> String {
        let mut text = String::new();
        for Finding {
            check,
            outcome,
            subject,
            message,
            remedy,
        } in &self.findings
        {
            let (style, word) = match outcome {
                Outcome::Failed => (output::BAD, "FAILED"),
                Outcome::Warning => (output::DOUBTFUL, "warning"),
                Outcome::NotChecked => (output::UNKNOWN, "not checked"),
                Outcome::Passed => (output::GOOD, "passed"),
            };
            let about = if subject.is_empty() {
                String::new()
            } else {
                styled(output::STRONG, subject) + ": "
            };
            let (lead, indent) = (
                format!("{} {check:14} ", styled(style, &format!("{word:12}"))),
                " ".repeat(28),
            );
            text += &output::paragraph(&lead, &indent, &(about + &harmless(message)));
            if !remedy.is_empty() {
                text += &output::paragraph(&indent, &indent, &format!("Remedy: {}", harmless(remedy)));
            }
        }
        let [failed, warnings, not_checked, passed] = [
            Outcome::Failed,
            Outcome::Warning,
            Outcome::NotChecked,
            Outcome::Passed,
        ]
        .map(|outcome| self.count(outcome));
        text + &format!(
            "\nFailed: {failed}, warnings: {warnings}, not checked: {not_checked}, passed: {passed}\n"
        )
    }
}
