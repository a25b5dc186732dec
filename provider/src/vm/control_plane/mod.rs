//! A tenant's control plane as a whole: which members there are, and which of them work.
//!
//! The API Service, evacuations and remediations all judge by this. It needs no route to the VMs, and
//! nothing from the bootstrap provider.

mod members;
mod observe;
mod restart;
#[cfg(test)]
pub mod tests;

pub use members::{ControlPlane, Member, Visibility, VmState};
pub use observe::observe;
pub use restart::restart_vm;
