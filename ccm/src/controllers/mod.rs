//! The controllers of one tenant.

pub mod load_balancer;
pub mod node;
