//! What a controller is made of.
//!
//! A controller is a [`queue::Queue`] and an async function. Each run of the function is a
//! [`pass::Pass`], and whatever it reads from a [`cache::Cache`] queues it again on changing. So no
//! controller maps events to objects, and none can forget to watch what it waits for.

pub mod actions;
pub mod cache;
pub mod cluster_gauges;
pub mod events;
pub mod pass;
pub mod pending_creates;
pub mod queue;
pub mod secrets;
mod watch;
