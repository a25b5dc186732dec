//! Grows a running VM, once Cluster API has rewritten its KubevirtMachine for an update in place.

pub mod act;
pub mod decide;
pub mod observe;
