//! Serves Cluster Autoscaler's externalgrpc protocol for one tenant, so that an autoscaler inside it needs
//! no credentials for the management cluster.

mod group;
mod node_template;
mod pools;
mod protocol;
mod service;

use axum::Router;
use capkv_runtime::client::{Key, kubeconfig};
use capkv_runtime::process::Process;
use capkv_runtime::process::server::{self, Tls};

use crate::flags::AutoscalerFlags;
use pools::Pools;
use protocol::cloud_provider_server::CloudProviderServer;

/// A request to delete several hundred Nodes, each with its labels and annotations, is smaller.
const MAX_REQUEST_BYTES: usize = 1024 * 1024;

pub async fn run(flags: &AutoscalerFlags, process: &Process) -> anyhow::Result<()> {
    let tls = Tls::mutual(&flags.cert_dir)?;
    let client = kubeconfig::connect(flags.kubeconfig.as_deref(), None)?;
    if let Some(address) = flags.health_addr.0 {
        server::serve(address, process.probes(), None)?;
    }
    let cluster = Key::new(
        flags.namespace.as_deref().unwrap_or(client.default_namespace()),
        &flags.cluster_name,
    );
    let pools = Pools::watch(&client, cluster.clone(), flags.placement_timeout).await;
    let service = CloudProviderServer::new(pools).max_decoding_message_size(MAX_REQUEST_BYTES);
    server::serve(
        flags.listen,
        server::few_at_a_time(Router::new().fallback_service(service)),
        Some(tls),
    )?;
    process.set_ready();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        cluster = cluster.to_string(),
        "started"
    );
    std::future::pending().await
}
