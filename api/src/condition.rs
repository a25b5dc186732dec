//! Status conditions. They are read leniently, because the Go provider's releases stored them
//! without a reason or message, and always written in the standard shape.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
pub const PAUSED: &str = "Paused";

/// Refusals quote the API server, which may quote a whole object.
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Truth {
    True,
    False,
    Unknown,
}

/// One aspect of an object's state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect described, such as Ready.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds: True, False or Unknown.
    pub status: Truth,
    /// A fixed word for the cause.
    pub reason: Option<String>,
    /// The cause and what to do about it.
    pub message: Option<String>,
    /// When the status last changed.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_transition_time: Option<Time>,
    /// The metadata.generation that this condition describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Condition {
    pub fn new(kind: &str, status: Truth, reason: &str, message: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            status,
            reason: Some(reason.to_owned()),
            message: Some(message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned()),
            last_transition_time: None,
            observed_generation: None,
        }
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind)
}

/// Like [`merge`], where the `transient` types stay only if they are among the fresh.
pub fn merge_transient(
    stored: &[Condition],
    fresh: Vec<Condition>,
    transient: &[&str],
    generation: Option<i64>,
    now: Timestamp,
) -> Vec<Condition> {
    let stays = |condition: &&Condition| {
        !transient.contains(&condition.kind.as_str()) || find(&fresh, &condition.kind).is_some()
    };
    merge(
        &stored.iter().filter(stays).cloned().collect::<Vec<_>>(),
        fresh,
        generation,
        now,
    )
}

/// Lays `fresh` over `stored`. A transition time moves only when a status does, and conditions of
/// other types stay.
pub fn merge(
    stored: &[Condition],
    fresh: impl IntoIterator<Item = Condition>,
    generation: Option<i64>,
    now: Timestamp,
) -> Vec<Condition> {
    let mut merged = stored.to_vec();
    for mut condition in fresh {
        condition.observed_generation = generation;
        match merged.iter_mut().find(|old| old.kind == condition.kind) {
            Some(old) => {
                if old.status == condition.status {
                    condition.last_transition_time = old.last_transition_time.take();
                }
                *old = condition;
            }
            None => merged.push(condition),
        }
    }
    for condition in &mut merged {
        condition.last_transition_time.get_or_insert(Time(now));
        if condition.reason.as_deref().is_none_or(str::is_empty) {
            condition.reason = Some("NoReasonReported".into());
        }
        // Some CRDs require a message, and others refuse an empty one.
        if condition.message.as_deref().is_none_or(str::is_empty) {
            condition.message.clone_from(&condition.reason);
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let ready = |status, reason| [Condition::new(READY, status, reason, "")];
        let first = merge(&[], ready(Truth::False, "A"), Some(1), at(10));
        let second = merge(&first, ready(Truth::False, "B"), Some(1), at(20));
        let third = merge(&second, ready(Truth::True, "C"), Some(1), at(30));
        assert_eq!(second[0].last_transition_time, Some(Time(at(10))));
        assert_eq!(third[0].last_transition_time, Some(Time(at(30))));
        assert_eq!(merge(&third, ready(Truth::True, "C"), Some(1), at(40)), third);
    }

    #[test]
    fn old_conditions_are_kept_and_given_the_standard_shape() {
        let old = serde_json::from_str(r#"{"type":"Other","status":"True","severity":"Info"}"#).unwrap();
        let merged = merge(&[old], [], None, at(5));
        assert_eq!(merged[0].reason.as_deref(), Some("NoReasonReported"));
        assert_eq!(merged[0].message.as_deref(), Some("NoReasonReported"));
        assert_eq!(merged[0].last_transition_time, Some(Time(at(5))));
    }

    #[test]
    fn long_messages_are_cut_between_characters() {
        let condition = Condition::new(READY, Truth::False, "A", &"€".repeat(1000));
        assert_eq!(condition.message.unwrap(), "€".repeat(341));
    }
}
