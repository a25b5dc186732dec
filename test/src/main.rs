use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use capkv_lab::{demo, sandbox};
use clap::Parser;
use tokio::net::{TcpListener, TcpStream};

#[derive(Parser)]
enum Command {
    /// Make a cluster, expose a Service in it, call that, and delete the cluster
    Demo {
        /// A cluster template to use in place of the lb-kccm flavor
        #[arg(long)]
        manifest: Option<PathBuf>,
        /// Leave the cluster and the lab running
        #[arg(long)]
        keep: bool,
    },
    /// The web server that the demo runs as a tenant Pod
    #[command(hide = true)]
    Serve,
    /// Lets a light control-plane VM answer for the tenant's API server
    #[command(hide = true)]
    Forward { port: u16, to: SocketAddr },
}

fn main() -> Result<()> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match Command::parse() {
        Command::Demo { manifest, keep } => sandbox::run(keep, demo::run(manifest, keep)),
        Command::Serve => runtime()?.block_on(serve()),
        Command::Forward { port, to } => runtime()?.block_on(forward(port, to)),
    }
}

async fn serve() -> Result<()> {
    let greeting = format!("Hello from Pod {}\n", std::env::var("HOSTNAME")?);
    let routes = axum::Router::new().fallback(async move || greeting);
    Ok(axum::serve(TcpListener::bind((Ipv4Addr::UNSPECIFIED, 8080)).await?, routes).await?)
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
