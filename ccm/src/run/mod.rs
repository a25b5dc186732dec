//! Starts the controllers, for one tenant or for a fleet.

pub mod fleet;
pub mod probes;
pub mod single;
pub mod tenant;
