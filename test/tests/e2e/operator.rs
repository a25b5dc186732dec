//! The real Cluster API Operator, and the Cluster API that it must install before any other provider.

use anyhow::Result;
use capkv_lab::api::encode;
use capkv_lab::clusterctl;
use capkv_lab::kinds::{CONFIG_MAP, Kind};
use capkv_lab::plane::Plane;
use capkv_lab::process::{command, run};
use capkv_lab::sandbox;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

pub const fn kind(name: &'static str) -> Kind {
    Kind {
        api_version: "operator.cluster.x-k8s.io/v1alpha2",
        name,
    }
}

pub async fn install(plane: &Plane) -> Result<()> {
    run(plane
        .kubectl("create -f")
        .arg(sandbox::tool("operator").join("operator-components.yaml")))
    .await?;
    let metadata = std::fs::read_to_string(clusterctl::program("metadata.yaml"))?;
    let series = serde_saphyr::from_str::<Value>(&metadata)?["releaseSeries"][0].take();
    let version = format!("v{}.{}.0", series["major"], series["minor"]);
    for (provider, name, namespace, part) in [
        ("CoreProvider", "cluster-api", "capi-system", "core"),
        (
            "BootstrapProvider",
            "kubeadm",
            "capi-kubeadm-bootstrap-system",
            "bootstrap",
        ),
        (
            "ControlPlaneProvider",
            "kubeadm",
            "capi-kubeadm-control-plane-system",
            "control-plane",
        ),
    ] {
        // The components are too large for a ConfigMap as they are.
        let file = sandbox::write(
            part,
            std::fs::read(clusterctl::program(&format!("{part}-components.yaml")))?,
        )?;
        run(&mut command("gzip", &file)).await?;
        let (api, labels) = (plane.namespace(namespace).await?, json!({ "components": part }));
        let components = json!({
            "metadata": { "labels": labels, "annotations": { "provider.cluster.x-k8s.io/compressed": "true" } },
            "data": { "metadata": metadata },
            "binaryData": { "components": encode(std::fs::read(file + ".gz")?) },
        });
        api.create(CONFIG_MAP, &version, components).await?;
        api.create_secret("variables", "CLUSTER_TOPOLOGY", "true").await?;
        let spec = json!({ "version": version, "configSecret": { "name": "variables" }, "fetchConfig": { "selector": { "matchLabels": labels } } });
        eventually(|| api.ensure(kind(provider), name, json!({ "spec": spec }))).await?;
    }
    let ready = "wait -A --all coreproviders,bootstrapproviders,controlplaneproviders --for=condition=Ready --timeout=8m";
    run(&mut plane.kubectl(ready)).await.map(drop)
}
