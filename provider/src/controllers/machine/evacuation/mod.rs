//! Gets a VM with evictionStrategy External off a host that is being drained.

pub mod act;
pub mod decide;
pub mod facts;
pub mod observe;
pub mod pods;
mod turn;
