//! What the provider serves to others.

pub mod autoscaler;
pub mod resize_hooks;
pub mod webhook;
