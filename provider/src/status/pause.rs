//! The condition that says whether an object is being left alone.

use capkv_api::condition::{Condition, PAUSED, Truth};

pub fn condition(paused: bool) -> Condition {
    if paused {
        Condition::new(
            PAUSED,
            Truth::True,
            "Paused",
            "Nothing is changed or deleted while paused",
        )
    } else {
        Condition::new(PAUSED, Truth::False, "NotPaused", "")
    }
}
