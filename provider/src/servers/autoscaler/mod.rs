//! Serves Cluster Autoscaler's externalgrpc protocol for one tenant, so that an autoscaler inside it needs
//! no credentials for the management cluster.

mod group;
mod node_template;
mod pools;
mod service;

mod protocol {
    tonic::include_proto!("clusterautoscaler.cloudprovider.v1.externalgrpc");
}

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use axum::Router;
use capkv_api::names::{is_dns_label, is_label_value, is_object_name};
use capkv_runtime::client::Key;
use capkv_runtime::client::kubeconfig;
use capkv_runtime::process::Process;
use capkv_runtime::process::flags::{Listen, duration, listen};
use capkv_runtime::process::server::{self, Tls};
use capkv_runtime::telemetry::logging::LogFlags;

use pools::Pools;
use protocol::cloud_provider_server::CloudProviderServer;

/// A request to delete several hundred Nodes, each with its labels and annotations, is smaller.
const MAX_REQUEST_BYTES: usize = 1024 * 1024;

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Credentials for the management cluster [default: $KUBECONFIG, the Pod's, ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The Cluster's namespace [default: the credentials']
    #[arg(long, value_parser = namespace)]
    namespace: Option<String>,
    /// The one Cluster that callers may scale
    #[arg(long, value_parser = cluster_name, value_name = "NAME")]
    cluster_name: String,
    /// Where to serve gRPC
    #[arg(long, default_value = ":8086", value_parser = address, value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Where the server's tls.crt and tls.key are, and ca.crt, which signs its callers' certificates
    #[arg(long, value_name = "FOLDER")]
    cert_dir: PathBuf,
    /// How long a VM may find no host, or no quota, before it is reported as out of resources
    #[arg(long, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    placement_timeout: Duration,
    /// Where to serve /healthz and /readyz; 0 turns them off
    #[arg(long, default_value = "0", value_parser = listen, value_name = "ADDRESS")]
    health_addr: Listen,
    #[command(flatten)]
    pub log: LogFlags,
}

pub async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    let tls = Tls::mutual(&flags.cert_dir)?;
    let client = kubeconfig::connect(flags.kubeconfig.as_deref(), None)?;
    if let Some(address) = flags.health_addr.0 {
        server::serve(address, process.probes(), None)?;
    }
    let cluster =
        Key::new(flags.namespace.as_deref().unwrap_or(client.default_namespace()), &flags.cluster_name);
    let pools = Pools::watch(&client, cluster.clone(), flags.placement_timeout).await;
    let service = CloudProviderServer::new(pools).max_decoding_message_size(MAX_REQUEST_BYTES);
    server::serve(flags.listen, server::few_at_a_time(Router::new().fallback_service(service)), Some(tls))?;
    process.set_ready();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), cluster = cluster.to_string(), "started");
    std::future::pending().await
}

fn address(text: &str) -> Result<SocketAddr, String> {
    listen(text)?.0.ok_or_else(|| "expected host:port or :port".into())
}

fn namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text).then(|| text.to_owned()).ok_or("not a valid namespace name")
}

fn cluster_name(text: &str) -> Result<String, &'static str> {
    (is_object_name(text) && is_label_value(text)).then(|| text.to_owned()).ok_or("not a valid cluster name")
}
