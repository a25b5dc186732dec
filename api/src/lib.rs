//! The objects capkv reads and writes, and the rules that the provider and the CCM share. No I/O.

#[macro_use]
mod resource;

pub mod addons;
pub mod addresses;
pub mod capi;
pub mod cluster;
pub mod condition;
pub mod control_plane;
mod crd;
pub mod departure;
pub mod drain_rule;
pub mod instancetype;
pub mod ipam;
pub mod isolation;
pub mod kubestellar;
pub mod kubevirt;
pub mod machine;
pub mod meta;
pub mod mirror;
pub mod names;
pub mod node;
pub mod program;
pub mod quantity;
pub mod remediation;
pub mod slice;
pub mod workload;

pub use crd::crds;
