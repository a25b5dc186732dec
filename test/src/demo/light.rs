//! The demo in the light lab.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{finish, step};
use crate::api::{decode, items, name};
use crate::kinds::*;
use crate::management::Management;
use crate::plane::Plane;
use crate::process::run as output;
use crate::stand_in::{cluster_api, light_guest::LightGuests, pods};
use crate::tenant::Tenant;
use crate::{manifest, sandbox};

const VARIABLES: [(&str, &str); 9] = [
    ("CLUSTER_NAME", "demo"),
    ("NAMESPACE", "demo"),
    ("KUBERNETES_VERSION", "v1.34.3"),
    ("CONTROL_PLANE_MACHINE_COUNT", "1"),
    ("WORKER_MACHINE_COUNT", "2"),
    ("NODE_VM_IMAGE_TEMPLATE", "localhost/lab/node"),
    ("CRI_PATH", "unix:///run/containerd/containerd.sock"),
    ("ROOT_VOLUME_SIZE", "20Gi"),
    ("STORAGE_CLASS_NAME", "lab"),
];

pub async fn run(manifest: Option<PathBuf>, keep: bool) -> Result<()> {
    let path =
        manifest.unwrap_or_else(|| sandbox::repository().join("templates/cluster-template-lb-kccm.yaml"));
    let template =
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let fixed = |wanted: &str| {
        VARIABLES
            .iter()
            .find(|(name, _)| *name == wanted)
            .map(|(_, value)| value.to_string())
    };
    let objects = manifest::at_v1beta2(&manifest::render(&template, |name| {
        fixed(name).or(std::env::var(name).ok())
    })?)?;
    let of_kind = |kind: Kind| {
        items(&objects["items"])
            .iter()
            .filter(move |object| object["kind"] == kind.name)
    };
    let cluster = of_kind(CLUSTER).next().context("the manifest has no Cluster")?;
    let (namespace, cluster) = (
        cluster["metadata"]["namespace"].as_str().unwrap_or("default"),
        name(cluster),
    );
    let pools = of_kind(CONTROL_PLANE).chain(of_kind(MACHINE_DEPLOYMENT));
    let machines: u64 = pools
        .map(|pool| pool["spec"]["replicas"].as_u64().unwrap_or(1))
        .sum();

    println!("Real: etcd, API servers, controller managers, kube-proxies, kubectl and capkv.");
    println!("Stand-ins: KubeVirt, Cluster API, kubelets, cert-manager and the address allocator.\n");
    let start = Instant::now();
    let (management, _running) = step("Start two control planes and the provider ", async {
        let mut tenant = Plane::start("tenant").await?;
        tenant.start_controllers()?;
        let mut management = Management::start(Some(Arc::new(LightGuests::of(&tenant)))).await?;
        management.route().await?;
        let tenant = Arc::new(tenant);
        let stand_ins = [
            pods::start(&tenant),
            cluster_api::start(&management.plane.api, tenant),
        ];
        Ok(((management, stand_ins), String::new()))
    })
    .await?;
    let (plane, api) = (&management.plane, management.plane.api.within(namespace));

    let file = path.file_name().unwrap_or_default().display();
    step(&format!("Apply {file} "), async {
        plane.api.ensure(NAMESPACE, namespace, Value::Null).await?;
        plane.apply(&objects.to_string()).await?;
        Ok(((), String::new()))
    })
    .await?;
    step("Wait for the API endpoint and the VMs ", async {
        api.until_all_ready(KV_MACHINE, machines).await?;
        Ok((
            (),
            output(&mut plane.kubectl(&format!("get -n {namespace} kubevirtclusters,kubevirtmachines")))
                .await?,
        ))
    })
    .await?;
    let secret = api.get(SECRET, &format!("{cluster}-kubeconfig")).await?;
    let tenant = Tenant::new(cluster, &decode(&secret["data"]["value"])?)?;
    step("Wait for the tenant's Nodes ", async {
        Ok(((), tenant.until_nodes(machines).await?))
    })
    .await?;
    let address = super::expose(&tenant, &api).await?;
    finish(plane, &api, &tenant, &address, start, keep).await
}
