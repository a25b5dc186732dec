//! What the provider serves to others.

pub mod autoscaler;
pub mod webhook;
