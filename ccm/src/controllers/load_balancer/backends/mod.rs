//! Which VMs take a mirror's traffic, and the EndpointSlices that say so.

pub mod candidates;
pub mod deletions;
pub mod endpoint;
pub mod refresh;
pub mod routing;
pub mod sharing;
pub mod slices;
