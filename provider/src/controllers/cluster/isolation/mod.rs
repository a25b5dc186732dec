//! A cluster's NetworkPolicy, in each infra namespace that has its VMs.

pub mod act;
pub mod decide;
pub mod observe;
pub mod place;
mod rules;
