//! Edits an object's conditions, keeping their order and the times of those that stay as they are.

use serde_json::{Value, json};

use super::objects::now;
use crate::api::{items, text};

pub struct Conditions(Vec<Value>);

impl Conditions {
    pub fn of(object: &Value) -> Self {
        Self(items(&object["status"]["conditions"]).to_vec())
    }

    /// An empty reason or message is left out.
    pub fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        let status = if holds { "True" } else { "False" };
        let is_same = |stored: &Value| {
            ["type", "status", "reason", "message"].map(|key| text(&stored[key]))
                == [kind, status, reason, message]
        };
        if self.0.iter().any(is_same) {
            return;
        }
        let time = (kind != "LiveMigratable").then(now);
        let mut condition = json!({ "type": kind, "status": status, "lastTransitionTime": time });
        for (key, value) in [("reason", reason), ("message", message)] {
            if !value.is_empty() {
                condition[key] = json!(value);
            }
        }
        self.put(condition);
    }

    pub fn put(&mut self, condition: Value) {
        match self
            .0
            .iter_mut()
            .find(|stored| stored["type"] == condition["type"])
        {
            Some(old) => *old = condition,
            None => self.0.push(condition),
        }
    }

    pub fn remove(&mut self, kind: &str) {
        self.retain(|other| other != kind);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|condition| is_kept(text(&condition["type"])));
    }

    pub fn list(self) -> Vec<Value> {
        self.0
    }
}
