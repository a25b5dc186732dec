//! How the state of an object is told.

mod blocked;
pub mod pause;
mod reason;
mod verdict;

pub use blocked::{Blocked, Failure, conclude, has_outdated_facts};
pub use reason::Reason;
pub use verdict::{Severity, Verdict};
