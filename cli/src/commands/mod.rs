//! One module for each command.

mod ccm;
pub mod credentials;
pub mod doctor;
pub mod kubeconfig;
pub mod status;
pub mod version;
