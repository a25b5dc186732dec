//! The infra clusters of one tenant, their VMs, and which VM a Node is.

pub mod instance;
pub mod launcher;
pub mod target;
pub mod tenant;
pub mod vms;
