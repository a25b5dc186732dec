//! The demo in the full lab: the commands of docs/tasks, with real Cluster API and real nodes.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::{expose, finish, step};
use crate::api::Api;
use crate::clusterctl::{self, clusterctl};
use crate::management::Management;
use crate::plane::Plane;
use crate::process::run as output;
use crate::stand_in::full_guest::FullGuests;
use crate::tenant::Tenant;
use crate::wait::eventually;

pub async fn run(manifest: Option<PathBuf>, keep: bool) -> Result<()> {
    println!(
        "Real: Kubernetes, clusterctl, Cluster API, cloud-init, kubeadm, containerd, MetalLB and capkv."
    );
    println!("Stand-ins: KubeVirt, the management cluster's kubelet and cert-manager.\n");
    let start = Instant::now();
    let management = install().await?;
    let (plane, api) = (&management.plane, management.plane.namespace("demo").await?);
    let tenant = create(plane, &api, "demo", &template(manifest), 2, &[]).await?;
    let address = expose(&tenant, &api).await?;
    finish(plane, &api, &tenant, &address, start, keep).await
}

/// The arguments by which clusterctl chooses the demo's template.
pub(super) fn template(manifest: Option<PathBuf>) -> String {
    manifest.map_or("--flavor lb-kccm".into(), |file| {
        format!("--from {}", file.display())
    })
}

/// A management cluster that is its own infra cluster.
pub async fn install() -> Result<Management> {
    let management = start("management").await?;
    init(&management.plane).await?;
    Ok(management)
}

/// A cluster that boots nodes and routes its Services, with neither Cluster API nor capkv.
pub async fn start(name: &str) -> Result<Management> {
    step("Start a management cluster ", async {
        let mut management = clusterctl::infra_cluster(name, Some(FullGuests::shared().await?)).await?;
        management.route().await?;
        Ok((management, String::new()))
    })
    .await
}

pub async fn init(plane: &Plane) -> Result<()> {
    step("clusterctl init --infrastructure kubevirt ", async {
        let installed = clusterctl::init(plane, "kubevirt").await?;
        Ok((clusterctl::until_serving(plane, "").await?, installed))
    })
    .await
}

/// Makes a cluster with one control-plane node, and waits until it is healthy.
pub async fn create(
    plane: &Plane,
    api: &Api,
    cluster: &str,
    template: &str,
    workers: usize,
    variables: &[(&str, &str)],
) -> Result<Tenant> {
    step(
        &format!("clusterctl generate cluster {cluster} {template} | kubectl apply "),
        async {
            let arguments = format!("{cluster} {template} --worker-machine-count {workers}");
            plane
                .apply(&clusterctl::generate(plane, api, &arguments, variables).await?)
                .await?;
            Ok(((), String::new()))
        },
    )
    .await?;
    step("Wait for every Machine to run and have a Node ", async {
        Ok((
            clusterctl::until_machines(api, cluster, workers + 1, &[]).await?,
            String::new(),
        ))
    })
    .await?;
    step(&format!("clusterctl describe cluster {cluster} "), async {
        let arguments = format!(
            "describe cluster {cluster} --namespace {} --color=false",
            api.namespace
        );
        let healthy = eventually(|| async {
            let tree = output(&mut clusterctl(plane, &arguments).await?).await?;
            ensure!(
                tree.contains("True") && !tree.contains("False") && !tree.contains("Unknown"),
                "{tree}"
            );
            Ok(tree)
        });
        Ok(((), healthy.await?))
    })
    .await?;
    step(&format!("clusterctl get kubeconfig {cluster} "), async {
        let tenant = clusterctl::tenant(plane, api, cluster).await?;
        let nodes = tenant.until_nodes(workers as u64 + 1).await?;
        Ok((tenant, nodes))
    })
    .await
}
