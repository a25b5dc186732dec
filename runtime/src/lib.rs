//! What both controllers need from their process: clients, caches, a work queue, leader election,
//! probes, telemetry and shutdown.
//!
//! A controller is a [`queue::Queue`] and an async function. Each run of the function is a
//! [`pass::Pass`], and whatever it reads from a [`cache::Cache`] queues it again on changing. So no
//! controller maps events to objects, and none can forget to watch what it waits for.

mod backpressure;
pub mod cache;
pub mod client;
pub mod diagnostics;
pub mod digest;
pub mod doubts;
pub mod events;
pub mod flags;
pub mod infra;
pub mod kubeconfig;
pub mod leader;
pub mod logging;
mod metered;
pub mod metrics;
mod observed;
pub mod pass;
pub mod process;
pub mod queue;
pub mod secrets;
pub mod server;
mod traces;
mod transport;
mod watch;
pub mod yaml;

/// Chooses the TLS implementation. Call it before making a client.
pub fn install_crypto() {
    // This fails only if one is installed already.
    let _ = crypto().install_default();
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is far smaller than aws-lc")]
fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
