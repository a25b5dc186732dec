//! What is read of the management, infra and tenant clusters.

pub mod inventory;
pub mod kinds;
pub mod overview;
pub mod programs;
pub mod reader;
pub mod rights;
pub mod session;
pub mod storage;
pub mod survey;
