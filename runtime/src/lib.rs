//! What capkv's programs need from their process: clients, caches, a work queue, leader election,
//! probes, telemetry and shutdown.

pub mod client;
pub mod controller;
pub mod digest;
#[cfg(test)]
mod hostile_server_tests;
pub mod infra;
mod memory;
pub mod process;
pub mod telemetry;
mod weight;
pub mod yaml;

pub use client::crypto::install_crypto;

// The paths of earlier releases.
#[doc(hidden)]
pub use client::kubeconfig;
#[doc(hidden)]
pub use controller::{cache, events, pass, pending_creates as doubts, queue};
#[doc(hidden)]
pub use process::{diagnostics, flags, leader, server};
#[doc(hidden)]
pub use telemetry::{logging, metrics};
#[doc(hidden)]
pub mod secrets {
    pub use crate::client::secret::value;
    pub use crate::controller::secrets::Secrets;
}
