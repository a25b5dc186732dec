//! What the tests share: objects, clusters in both layouts, and readers of output.

#[macro_use]
pub mod layout;

pub mod admission;
pub mod capped;
pub mod command;
pub mod deployed;
pub mod drill;
pub mod fixtures;
pub mod fleet;
pub mod metrics;
pub mod tenant;
