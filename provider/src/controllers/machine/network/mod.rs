//! The Secret that carries network configuration into a VM, from a user's Secret or from IPAM claims.

pub mod act;
pub mod decide;
pub mod observe;
