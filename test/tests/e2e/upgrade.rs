//! Coming from the Go provider.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, clusterctl};
use capkv_lab::demo::{self, full};
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::plane::upstream;
use capkv_lab::process::run;
use capkv_lab::stand_in::go_provider::GoProvider;
use capkv_lab::{sandbox, suite};
use serde_json::{Value, json};

capkv_lab::tests![clusterctl_replaces_the_go_provider, a_go_template_works_unedited needs suite::upstream()];

const MANAGER: &str = "capk-controller-manager";

/// A release that is laid out as the Go provider's, with a program that never starts.
fn publish_go_release() -> Result<()> {
    let mut objects: Vec<Value> = match upstream() {
        Some(folder) => {
            let files = std::fs::read_dir(folder.join("go-provider/crds"))?;
            files
                .map(|file| Ok(serde_saphyr::from_str(&std::fs::read_to_string(file?.path())?)?))
                .collect::<Result<_>>()?
        }
        None => serde_saphyr::from_multiple(&std::fs::read_to_string(
            sandbox::repository().join("config/crd/crds.yaml"),
        )?)?,
    };
    for crd in &mut objects {
        crd["metadata"]["labels"] = json!({ "cluster.x-k8s.io/v1beta1": "v1alpha1" });
    }
    // A selector cannot be edited, and ours is another.
    let labels = json!({ "control-plane": "controller-manager", "cluster.x-k8s.io/provider": "kubevirt" });
    let containers = json!([{ "name": "manager", "image": "localhost/lab/absent:1" }]);
    objects.extend([
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": PROVIDER_NAMESPACE } }),
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": { "name": MANAGER, "namespace": PROVIDER_NAMESPACE },
            "spec": {
                "selector": { "matchLabels": labels },
                "template": { "metadata": { "labels": labels }, "spec": { "containers": containers } },
            },
        }),
    ]);
    let folder = "releases/infrastructure-kubevirt/v0.11.2";
    let documents: Vec<_> = objects.iter().map(|object| format!("---\n{object}\n")).collect();
    sandbox::write(
        &format!("{folder}/infrastructure-components.yaml"),
        documents.concat(),
    )?;
    let series = json!([{ "major": 0, "minor": 11, "contract": "v1beta2" }]);
    let metadata = json!({ "apiVersion": PROVIDER.api_version, "kind": "Metadata", "releaseSeries": series });
    sandbox::write(&format!("{folder}/metadata.yaml"), metadata.to_string()).map(drop)
}

async fn clusterctl_replaces_the_go_provider() -> Result<()> {
    let management = clusterctl::infra_cluster("upgrading", None).await?;
    let plane = &management.plane;
    publish_go_release()?;
    assert!(
        clusterctl::init(plane, "kubevirt:v0.11.2")
            .await?
            .contains("v0.11.2")
    );
    clusterctl::until_serving(plane, MANAGER).await?;

    let api = plane.namespace("old").await?;
    let go = GoProvider {
        api: &api,
        infra: &api,
        secret: Value::Null,
    };
    go.leave_cluster().await?;
    go.leave_machine("m").await?;
    let provisioned =
        |object: &Value| object["status"]["initialization"]["infrastructureProvisioned"] == true;
    api.until(MACHINE, "m", provisioned).await?;
    api.until_exists(SECRET, "m-userdata").await?;
    let kinds = [KV_CLUSTER, KV_MACHINE, VM, VMI, SERVICE, SECRET];
    let (before, user_data) = (
        api.identities(&kinds).await?,
        api.get(SECRET, "m-userdata").await?,
    );

    let version = concat!("v", env!("CARGO_PKG_VERSION"));
    assert!(
        run(&mut clusterctl(plane, "upgrade plan").await?)
            .await?
            .contains(version)
    );
    run(&mut clusterctl(
        plane,
        &format!("upgrade apply --infrastructure kubevirt:{version}"),
    )
    .await?)
    .await?;
    clusterctl::until_serving(plane, "").await?;
    assert_eq!(
        api.within(PROVIDER_NAMESPACE)
            .get(PROVIDER, "infrastructure-kubevirt")
            .await?["version"],
        version
    );

    for (kind, name, owner) in [(KV_CLUSTER, "c", CLUSTER), (KV_MACHINE, "m", MACHINE)] {
        api.until_reason(kind, name, "Ready").await?;
        api.until(owner, name, |object| {
            condition(object, "InfrastructureReady")["status"] == "True"
        })
        .await?;
    }
    assert_eq!(api.identities(&kinds).await?, before);
    assert_eq!(api.get(SECRET, "m-userdata").await?["data"], user_data["data"]);

    // And back, by the steps of docs/migrating.md.
    run(&mut clusterctl(plane, "delete --infrastructure kubevirt").await?).await?;
    let crds = [KV_CLUSTER, KV_CLUSTER_TEMPLATE, KV_MACHINE, KV_MACHINE_TEMPLATE]
        .map(|kind| format!("{}.{}", kind.plural(), kind.group_and_version().0));
    run(plane
        .kubectl("label crd")
        .args(&crds)
        .arg("cluster.x-k8s.io/v1beta2-"))
    .await?;
    assert!(
        clusterctl::init(plane, "kubevirt:v0.11.2")
            .await?
            .contains("v0.11.2")
    );
    let labels = plane.api.get(CRD, &crds[2]).await?["metadata"]["labels"].take();
    assert!(labels["cluster.x-k8s.io/v1beta2"].is_null() && labels["cluster.x-k8s.io/v1beta1"] == "v1alpha1");
    assert_eq!(api.identities(&kinds).await?, before);
    Ok(())
}

/// It asks for the ssh check, so here real cloud-init makes the account.
async fn a_go_template_works_unedited() -> Result<()> {
    let plane = crate::home().await?;
    let api = plane.namespace("go-template").await?;
    let file = upstream()
        .context("no upstream")?
        .join("go-provider/templates/cluster-template-lb-kccm.yaml");
    let variables = [("CRI_PATH", "unix:///run/containerd/containerd.sock")];
    let tenant = full::create(
        plane,
        &api,
        "c",
        &format!("--from {}", file.display()),
        1,
        &variables,
    )
    .await?;
    for machine in api.list(KV_MACHINE, "").await? {
        assert_eq!(
            condition(&machine, "BootstrapExecSucceeded")["reason"],
            "BootstrapExecSucceeded"
        );
    }
    demo::expose(&tenant, &api).await?;
    demo::delete_cluster(plane, &api, "c").await
}
