//! Which VMs take a mirror's traffic, and the EndpointSlices that say so.

pub mod candidates;
pub mod refresh;
pub mod routing;
pub mod slices;
