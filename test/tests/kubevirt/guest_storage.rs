//! Volumes in Linux guests with real kubelets: hot-plug, CDI, the sidecars and both parts of the driver are all real.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::clusterctl::LONG_PATIENCE;
use capkv_lab::csi::{Workload, lacks_sidecars};
use capkv_lab::demo::step;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::REGISTRY;
use capkv_lab::network::SERVICE_RANGE;
use capkv_lab::plane::Plane;
use capkv_lab::process::{feed, run};
use capkv_lab::sandbox;
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::within;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![
    data_follows_its_pod needs lacks_sidecars(),
    a_mounted_volume_is_taken_over_from_the_go_driver needs lacks_sidecars().or(lacks_go_driver()),
];

const FLAVOR: &str = "persistent-storage-csi";
/// In the Go driver's manifests for the tenant.
const GO_NAMESPACE: &str = "kubevirt-csi-driver";

fn go_folder() -> Option<PathBuf> {
    std::env::var_os("GO_CSI_BIN").map(|_| sandbox::folder("GO_CSI_BIN", ""))
}

fn lacks_go_driver() -> Option<&'static str> {
    go_folder().is_none().then_some("needs GO_CSI_BIN")
}

/// Runs a test on a cluster whose control plane, of plain processes, schedules Pods and attaches volumes.
async fn with_workload(test: impl AsyncFnOnce(&Cluster, &Tenant, &Workload) -> Result<()>) -> Result<()> {
    crate::lab().await?;
    let arguments = "--kubelet-preferred-address-types=InternalIP";
    let mut plane = Plane::start_with(&unique("tenant"), SERVICE_RANGE, arguments).await?;
    plane.start_these_controllers("*")?;
    let _scheduler = plane.start_scheduler()?;
    let tenant = Tenant::new(&plane.name, &std::fs::read(&plane.kubeconfig)?)?;
    let pods = Workload::new(&tenant);
    let _snapshots = pods.install_snapshots().await?;
    with_tenant(&plane, async |cluster| {
        let policy = json!({ "spec": { "csiVolumes": { "deletionPolicy": "Delete" } } });
        cluster.api.patch(KV_CLUSTER, NAME, policy).await?;
        test(cluster, &tenant, &pods).await
    })
    .await
}

/// Adds a Machine with a persistent disk, and returns once its Node is ready.
/// All are on one host, since a volume of the lab cannot leave its own.
async fn add_worker(cluster: &Cluster<'_>, name: &str) -> Result<()> {
    let image = format!("{REGISTRY}/lab/node:1");
    let variables = [
        ("NODE_VM_IMAGE_TEMPLATE", image.as_str()),
        ("NODE_MEMORY", "1Gi"),
        ("ROOT_VOLUME_SIZE", "5Gi"),
    ];
    let mut spec = cluster.worker_of(FLAVOR, &variables).await?;
    instance(&mut spec)["nodeSelector"] = json!({ "kubernetes.io/hostname": SPARE_HOST });
    cluster
        .add_machine(name, &spec, &cluster.kubelet_user_data(&["prepare-node"])?)
        .await?;
    let is_known =
        |node: &Value| is_ready(node) && node["metadata"]["annotations"]["cluster.x-k8s.io/machine"] == name;
    within(LONG_PATIENCE, || cluster.tenant.api.until(NODE, name, is_known))
        .await
        .map(drop)
}

/// Applies the objects that the flavor has for the driver.
async fn install_driver(cluster: &Cluster<'_>) -> Result<()> {
    let objects = cluster.objects_of(FLAVOR, &[]).await?;
    let of_driver = objects
        .iter()
        .filter(|object| name(object).starts_with(&format!("{NAME}-csi")));
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(of_driver) });
    cluster.plane.apply(&list.to_string()).await?;
    let labels = json!({ "metadata": { "labels": { CLUSTER_NAME: NAME } } });
    cluster.api.patch(CLUSTER, NAME, labels).await.map(drop)
}

async fn data_follows_its_pod() -> Result<()> {
    with_workload(async |cluster, tenant, pods| {
        step("Boot two workers ", async {
            install_driver(cluster).await?;
            // Cluster API drains no Node of a cluster that has no control-plane Machine.
            cluster
                .add_member("member", &cluster.worker_of("lb", &IDLE).await?)
                .await?;
            tokio::try_join!(add_worker(cluster, "first"), add_worker(cluster, "second"))?;
            Ok(((), String::new()))
        })
        .await?;
        let (written, on_xfs) = step("Write to ext4 on SCSI, and to xfs on virtio ", async {
            pods.class(
                "xfs",
                json!({ "csi.storage.k8s.io/fstype": "xfs", "bus": "virtio" }),
            )
            .await?;
            pods.claim("data", None, 640).await?;
            pods.claim("xfs", Some("xfs"), 320).await?;
            let sums = tokio::try_join!(pods.read_on("data", "first"), pods.read_on("xfs", "first"))?;
            Ok((sums, tenant.kubectl("get pvc").await?))
        })
        .await?;
        let is_same = |found: String| {
            ensure!(found == written, "{found} is not {written}");
            Ok(((), String::new()))
        };
        step("Move the Pod to another Node ", async {
            is_same(pods.read_on("data", "second").await?)
        })
        .await?;
        step("Restart its VM ", async {
            is_same(pods.restart_vm("data", &cluster.api, "second").await?)
        })
        .await?;
        step("Replace its Machine ", async {
            // As for a Machine of a MachineDeployment, Cluster API drains the Node and waits for its volumes.
            cluster.api.delete(MACHINE, "second").await?;
            add_worker(cluster, "third").await?;
            cluster.api.until_gone(VM, "second").await?;
            is_same(pods.read_on("data", "third").await?)
        })
        .await?;
        step("Expand both claims ", async {
            let (data, xfs) = tokio::try_join!(pods.expand("data", 640, 1024), pods.expand("xfs", 320, 420))?;
            ensure!(xfs == on_xfs, "{xfs} is not {on_xfs}");
            is_same(data)
        })
        .await?;
        step("Restore a snapshot, and clone the claim ", async {
            let [restored, clone] = pods.restore_and_clone("data", ["first", "third"]).await?;
            is_same(restored).and(is_same(clone))
        })
        .await
    })
    .await
}

/// Applies the Go driver's own manifests, with only the names that its manual leaves to the operator.
async fn install_go_driver(cluster: &Cluster<'_>) -> Result<()> {
    let (folder, namespace) = (
        go_folder().context("GO_CSI_BIN is not set")?,
        &cluster.api.namespace,
    );
    let read = |file: &str| {
        std::fs::read_to_string(folder.join("deploy").join(file)).with_context(|| file.to_owned())
    };
    cluster.tenant.namespace(GO_NAMESPACE).await?;
    feed(
        &mut cluster.tenant.kubectl("apply -f -"),
        &read("tenant/base/deploy.yaml")?,
    )
    .await?;
    let settings =
        json!({ "infraClusterNamespace": namespace, "infraClusterLabels": format!("{CLUSTER_NAME}={NAME}") });
    cluster
        .api
        .create(CONFIG_MAP, "driver-config", json!({ "data": settings }))
        .await?;
    for file in [
        "infra-cluster-service-account.yaml",
        "controller-infra/base/deploy.yaml",
    ] {
        let manifest = read(file)?
            .replace("kvcluster-kubeconfig", &format!("{NAME}-kubeconfig"))
            .replace("namespace: kvcluster", &format!("namespace: {namespace}"))
            .replace(
                &format!("namespace: {GO_NAMESPACE}"),
                &format!("namespace: {namespace}"),
            );
        feed(
            &mut cluster
                .plane
                .kubectl(&format!("apply --namespace={namespace} -f -")),
            &manifest,
        )
        .await?;
    }
    Ok(())
}

/// Changes nothing else, and returns once only the new Pods are left.
async fn swap_image(plane: &Plane, namespace: &str, owner: &str) -> Result<()> {
    const IMAGE: &str = "localhost/capkv:dev-csi";
    run(&mut plane.kubectl(&format!(
        "--namespace={namespace} set image {owner} csi-driver={IMAGE}"
    )))
    .await?;
    within(LONG_PATIENCE, async || {
        let pods = plane
            .api
            .within(namespace)
            .list(POD, "app=kubevirt-csi-driver")
            .await?;
        let is_new = |pod: &Value| is_ready(pod) && pod["spec"]["containers"][0]["image"] == IMAGE;
        ensure!(
            matches!(&pods[..], [only] if is_new(only)),
            "{owner} has not rolled"
        );
        Ok(())
    })
    .await
}

async fn a_mounted_volume_is_taken_over_from_the_go_driver() -> Result<()> {
    with_workload(async |cluster, tenant, pods| {
        let written = step("Write to a claim under the Go driver ", async {
            add_worker(cluster, "node").await?;
            install_go_driver(cluster).await?;
            pods.class("go", json!({ "bus": "scsi" })).await?;
            pods.claim("data", Some("go"), 640).await?;
            Ok((
                pods.read_on("data", "node").await?,
                tenant.kubectl("get pvc").await?,
            ))
        })
        .await?;
        let is_same = |found: String| {
            ensure!(found == written, "{found} is not {written}");
            Ok(((), String::new()))
        };
        let attachments = async || tenant.api.identities(&[VOLUME_ATTACHMENT]).await;
        let before = (pods.container_id("data").await?, attachments().await?);
        step("Give both parts capkv's image ", async {
            tokio::try_join!(
                swap_image(
                    cluster.plane,
                    &cluster.api.namespace,
                    "deployment/kubevirt-csi-controller"
                ),
                swap_image(cluster.tenant, GO_NAMESPACE, "daemonset/kubevirt-csi-node"),
            )?;
            pods.shell("data", "echo later >/data/note; sync").await?;
            is_same(pods.checksum("data").await?)
        })
        .await?;
        step("Mount it in a second Pod, and expand it ", async {
            is_same(pods.start("beside", "data", "node").await?)
                .and(is_same(pods.expand("data", 640, 1024).await?))
        })
        .await?;
        let after = (pods.container_id("data").await?, attachments().await?);
        ensure!(after == before, "it was disturbed: {before:?} became {after:?}");

        step("Detach it, and attach it again ", async {
            tenant.kubectl("delete pods data beside").await?;
            tenant.api.until_none(&[VOLUME_ATTACHMENT], "").await?;
            let found = pods.read_on("data", "node").await?;
            ensure!(pods.shell("data", "cat /data/note").await? == "later\n");
            is_same(found)
        })
        .await?;
        tenant.kubectl("delete pod,pvc data").await?;
        cluster
            .api
            .until_none(&[DATA_VOLUME], "!kubevirt.io/created-by")
            .await
    })
    .await
}
