use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use axum::extract::ConnectInfo;
use capkv_lab::{bench, demo, sandbox};
use clap::Parser;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

/// As any server that must lose no request, it serves on while kube-proxies learn that it is going.
const LINGER: Duration = Duration::from_secs(5);

#[derive(Parser)]
enum Command {
    /// Inject faults while machines and Services come and go, and check that no harm is done
    Faults(capkv_lab::faults::Options),
    /// Make a cluster, expose a Service in it, call that, and delete the cluster
    Demo {
        /// A cluster template to use in place of the lb-kccm flavor
        #[arg(long)]
        manifest: Option<PathBuf>,
        /// Leave the cluster and the lab running
        #[arg(long)]
        keep: bool,
        /// The full lab has real Cluster API and real nodes, and the KubeVirt lab real VMs too. Both need root
        #[arg(long, default_value = "light", value_parser = ["light", "full", "kubevirt"])]
        lab: String,
    },
    /// Measure the programs that were built beside this one
    Bench(bench::Options),
    /// The web server that the demo runs as a tenant Pod
    #[command(hide = true)]
    Serve { ports: Vec<u16> },
    /// Lets a light control-plane VM answer for the tenant's API server
    #[command(hide = true)]
    Forward { port: u16, to: SocketAddr },
}

fn main() -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match Command::parse() {
        Command::Faults(options) => sandbox::run(false, capkv_lab::faults::run(options)),
        Command::Demo { manifest, keep, lab } => match lab.as_str() {
            "full" => sandbox::run(keep, demo::full::run(manifest, keep)),
            "kubevirt" => sandbox::run(keep, demo::kubevirt::run(manifest, keep)),
            _ => sandbox::run(keep, demo::light::run(manifest, keep)),
        },
        Command::Bench(options) => sandbox::run(false, bench::run(options)),
        Command::Serve { ports } => runtime()?.block_on(serve(ports)),
        Command::Forward { port, to } => runtime()?.block_on(forward(port, to)),
    }
}

async fn serve(ports: Vec<u16>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let pod = std::env::var("HOSTNAME")?;
    let greet = async move |ConnectInfo(client): ConnectInfo<SocketAddr>| {
        format!("Hello from Pod {pod} to {}\n", client.ip())
    };
    let routes = axum::Router::new()
        .fallback(greet)
        .into_make_service_with_connect_info::<SocketAddr>();
    for port in ports {
        tokio::spawn(
            axum::serve(
                TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?,
                routes.clone(),
            )
            .into_future(),
        );
    }
    terminate.recv().await;
    tokio::time::sleep(LINGER).await;
    Ok(())
}

async fn forward(port: u16, to: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await?;
    loop {
        let (mut client, _) = listener.accept().await?;
        tokio::spawn(async move {
            let mut server = TcpStream::connect(to).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
