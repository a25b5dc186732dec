//! A VM's user data, and the check that it has run.

pub mod act;
pub mod source;
pub mod ssh;
pub mod user_data;
