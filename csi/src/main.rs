//! The CSI driver for tenant clusters on KubeVirt. A volume is a DataVolume in the infra cluster, which is plugged
//! into the VM of the Node that needs it.

mod config;
mod controller;
mod flags;
mod grpc;
mod identity;
mod locks;
mod node;
mod protocol;
mod volume;

use std::process::ExitCode;

use capkv_runtime::process::diagnostics::{self, Access};
use capkv_runtime::process::{self, Process, server};
use futures::future::OptionFuture;

use crate::controller::ControllerService;
use crate::flags::Flags;
use crate::grpc::Services;
use crate::identity::IdentityService;
use crate::node::NodeService;
use crate::protocol::controller_server::ControllerServer;
use crate::protocol::identity_server::IdentityServer;
use crate::protocol::node_server::NodeServer;

fn main() -> ExitCode {
    process::run_with(
        flags::arguments(),
        &flags::IGNORED,
        |flags: &Flags| &flags.log,
        start,
    )
}

async fn start(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    let controller = flags
        .run_controller_service
        .then(|| ControllerService::start(flags))
        .transpose()?;
    let node = flags
        .run_node_service
        .then(|| NodeService::new(flags))
        .transpose()?;

    let mut services = Services::default().with(IdentityServer::new(IdentityService::new(flags)));
    let (controller, upkeep) = controller.unzip();
    if let Some(controller) = controller {
        services = services.with(ControllerServer::new(controller));
    }
    if let Some(node) = node.clone() {
        services = services.with(NodeServer::new(node));
    }
    services.serve(&flags.endpoint).await?;
    if let Some(address) = flags.health_addr.0 {
        server::serve(
            address,
            process.probes().merge(diagnostics::routes(Access::Open)),
            None,
        )?;
    }
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");

    let become_ready = async {
        if let Some(node) = &node {
            node.wait_for_info().await;
        }
        process.set_ready();
        std::future::pending().await
    };
    tokio::select! {
        outcome = become_ready => outcome,
        Some(outcome) = OptionFuture::from(upkeep) => outcome,
    }
}
