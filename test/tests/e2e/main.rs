//! The product as users meet it: real clusterctl, Cluster API and kubeadm nodes. Needs root.

mod basics;
mod hosted;
mod install;
mod isolation;
mod lifecycle;
mod moving;
mod neighbours;
mod operator;
mod production;
mod production_hosts;
mod production_variables;
mod resize;
mod safety;
mod storage;
mod storage_basics;
mod tasks;
mod upgrade;

use anyhow::{Result, ensure};
use capkv_lab::demo::full;
use capkv_lab::management::Management;
use capkv_lab::plane::Plane;
use capkv_lab::suite;
use tokio::sync::OnceCell;

fn main() {
    suite::run(
        Some(1),
        [
            // These have a management cluster each, so they come before any test that uses the shared one.
            install::tests(),
            production_hosts::tests(),
            resize::tests(),
            tasks::tests(),
            basics::tests(),
            hosted::tests(),
            isolation::tests(),
            lifecycle::tests(),
            moving::tests(),
            neighbours::tests(),
            production::tests(),
            safety::tests(),
            storage::tests(),
            storage_basics::tests(),
            upgrade::tests(),
        ],
    )
}

static SHARED: OnceCell<Management> = OnceCell::const_new();

/// A cluster that boots nodes, with nothing installed. Only one cluster's Services can answer at a time.
async fn own_home(name: &str) -> Result<Management> {
    ensure!(!SHARED.initialized(), "the shared management cluster is running");
    full::start(name).await
}

/// The management cluster that most tests share. It also boots their nodes.
async fn home() -> Result<&'static Plane> {
    Ok(&SHARED.get_or_try_init(full::install).await?.plane)
}
