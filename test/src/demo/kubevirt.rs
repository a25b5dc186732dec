//! The demo in the KubeVirt lab: the commands of docs/tasks, with real VMs.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use super::{expose, finish, full};
use crate::kubevirt::Lab;

pub async fn run(manifest: Option<PathBuf>, keep: bool) -> Result<()> {
    println!(
        "Real: Kubernetes, KubeVirt, CDI, libvirt, QEMU, the guests, clusterctl, Cluster API, MetalLB and capkv."
    );
    println!("Stand-ins: cert-manager, the registry, and the tenant's CoreDNS.\n");
    let start = Instant::now();
    let lab = Lab::start().await?;
    let (plane, api) = (&lab.plane, lab.plane.namespace("demo").await?);
    let tenant = full::create(plane, &api, "demo", &full::template(manifest), 1, &[]).await?;
    let address = expose(&tenant, &api).await?;
    finish(plane, &api, &tenant, &address, start, keep).await
}
