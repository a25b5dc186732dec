//! One object in the tree, and how the tree is drawn. No I/O.

use capkv_api::condition::{Condition, Truth};
use serde::Serialize;

use crate::output::{self, harmless, styled};
use crate::read::reader::Obstacle;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub enum State {
    #[default]
    Ready,
    NotReady,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Line {
    pub kind: &'static str,
    pub name: String,
    pub state: State,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// Facts such as addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    /// Causes, and whatever else deserves a sentence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub next: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Line>,
}

impl Line {
    pub fn new(kind: &'static str, name: impl ToString) -> Self {
        Self {
            kind,
            name: name.to_string(),
            ..Self::default()
        }
    }

    pub fn not_ready(self, reason: &str, message: impl ToString) -> Self {
        Self {
            state: State::NotReady,
            reason: reason.into(),
            ..self
        }
        .saying(message)
    }

    pub fn unknown(self, reason: &str, message: impl ToString) -> Self {
        Self {
            state: State::Unknown,
            ..self.not_ready(reason, message)
        }
    }

    pub fn behind(self, obstacle: &Obstacle) -> Self {
        let reason = match obstacle {
            Obstacle::Missing(_) | Obstacle::Unusable(_) => "InvalidCredentials",
            Obstacle::InvalidNamespace(_) => "InvalidNamespace",
            Obstacle::Unreadable(_) => "Unreadable",
            Obstacle::Unreachable(_) => "Unreachable",
        };
        self.unknown(reason, obstacle.cause()).next(obstacle.remedy())
    }

    pub fn unreadable(self, error: impl ToString) -> Self {
        self.unknown("Unreadable", error.to_string())
            .next("Run `capkv doctor`, which checks the credentials")
    }

    /// Takes its state from a condition, whose message says what to do.
    pub fn judged_by(self, condition: &Condition) -> Self {
        let reason = condition.reason.as_deref().unwrap_or_default();
        let message = condition.message.as_deref().unwrap_or_default();
        match condition.status {
            Truth::True => self,
            Truth::False => self.not_ready(reason, message),
            Truth::Unknown => self.unknown(reason, message),
        }
    }

    pub fn saying(mut self, message: impl ToString) -> Self {
        self.messages
            .extend(Some(message.to_string()).filter(|text| !text.is_empty()));
        self
    }

    pub fn next(self, step: impl ToString) -> Self {
        Self {
            next: step.to_string(),
            ..self
        }
    }

    pub fn showing(mut self, details: impl IntoIterator<Item = impl ToString>) -> Self {
        self.details.extend(
            details
                .into_iter()
                .map(|detail| detail.to_string())
                .filter(|detail| !detail.is_empty()),
        );
        self
    }

    pub fn above(mut self, children: impl IntoIterator<Item = Self>) -> Self {
        self.children.extend(children);
        self
    }

    pub fn draw(&self) -> String {
        let mut text = String::new();
        self.draw_into(&mut text, "", "");
        text
    }

    fn draw_into(&self, text: &mut String, branch: &str, indent: &str) {
        let (style, word) = match self.state {
            State::Ready => (output::GOOD, "Ready"),
            State::NotReady => (output::DOUBTFUL, "Not ready"),
            State::Unknown => (output::UNKNOWN, "Unknown"),
        };
        let state = if self.reason.is_empty() {
            word.into()
        } else {
            format!("{word}: {}", self.reason)
        };
        let name = format!("{} {}", self.kind, styled(output::STRONG, &self.name));
        let columns = [name, styled(style, &state), harmless(&self.details.join(", "))];
        *text += &format!("{branch}{}\n", columns.join("  ").trim_end());

        let margin = if self.children.is_empty() { ' ' } else { '│' };
        let next = (!self.next.is_empty()).then(|| format!("Next: {}", self.next));
        for sentence in self.messages.iter().chain(&next) {
            let indent = format!("{indent}{margin}   ");
            *text += &output::paragraph(&indent, &indent, &harmless(sentence));
        }
        for (index, child) in self.children.iter().enumerate() {
            let (fork, trunk) = if index + 1 == self.children.len() {
                ("└─", "  ")
            } else {
                ("├─", "│ ")
            };
            child.draw_into(text, &format!("{indent}{fork} "), &format!("{indent}{trunk} "));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn causes_are_drawn_under_their_object() {
        let stuck = Line::new("B", "b")
            .not_ready("Stuck", "One\nline")
            .next("Push")
            .above([Line::new("C", "c")]);
        let tree = Line::new("A", "a").above([stuck, Line::new("D", "d").showing(["x", "", "y"])]);
        let expected = [
            "A a  Ready",
            "├─ B b  Not ready: Stuck",
            "│  │   One line",
            "│  │   Next: Push",
            "│  └─ C c  Ready",
            "└─ D d  Ready  x, y",
        ];
        assert_eq!(
            anstream::adapter::strip_str(&tree.draw()).to_string(),
            expected.join("\n") + "\n"
        );
    }
}
