//! One module for each command.

pub mod credentials;
pub mod doctor;
pub mod kubeconfig;
pub mod status;
