//! The ssh bootstrap check: an account in the user data, and a login that looks for the sentinel file.

pub mod account;
pub mod check;
pub mod keys;
mod probe;
pub mod verdicts;
