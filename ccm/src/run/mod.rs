//! Starts the controllers, for one tenant or for a fleet.

pub mod fleet;
pub mod single;
pub mod tenant;
