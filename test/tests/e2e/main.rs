//! The product as users meet it: real clusterctl, Cluster API and kubeadm nodes. Needs root.

mod basics;
mod hosted;
mod isolation;
mod lifecycle;
mod moving;
mod neighbours;
mod production;
mod production_variables;
mod safety;
mod storage;
mod storage_basics;
mod upgrade;

use anyhow::Result;
use capkv_lab::demo::full;
use capkv_lab::management::Management;
use capkv_lab::plane::Plane;
use capkv_lab::suite;
use tokio::sync::OnceCell;

fn main() {
    suite::run(
        Some(1),
        [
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

/// The one cluster that boots nodes. It is also a management cluster.
async fn home() -> Result<&'static Plane> {
    static SHARED: OnceCell<Management> = OnceCell::const_new();
    Ok(&SHARED.get_or_try_init(full::install).await?.plane)
}
