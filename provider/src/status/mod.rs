//! How the state of an object is told.

pub mod pause;
pub mod verdict;
