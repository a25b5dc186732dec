//! Infra and tenant clusters, their watches, and where an object has its infrastructure.

pub mod connection;
pub mod placement;
pub mod remotes;
pub mod target;
pub mod tenant;
