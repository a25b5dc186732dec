//! The `kamaji` flavor under the real Cluster API. The test makes Kamaji's writes, and the guests do not boot.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::demo;
use capkv_lab::kinds::*;
use capkv_lab::network::GATEWAY;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::wait::eventually;
use capkv_lab::{clusterctl, pki};
use serde_json::json;

capkv_lab::tests![a_hosted_control_plane_gets_workers_and_load_balancers_and_leaves_nothing];

const KAMAJI: Kind = Kind {
    api_version: "controlplane.cluster.x-k8s.io/v1alpha2",
    name: "KamajiControlPlane",
};

async fn a_hosted_control_plane_gets_workers_and_load_balancers_and_leaves_nothing() -> Result<()> {
    let management = clusterctl::infra_cluster("hosting", None).await?;
    let plane = &management.plane;
    let crd = merged(
        KAMAJI.minimal_crd(),
        json!({ "metadata": { "labels": { "cluster.x-k8s.io/v1beta2": "v1alpha2" } } }),
    );
    plane.api.create(CRD, name(&crd), crd.clone()).await?;
    clusterctl::init(plane, "kubevirt").await?;
    clusterctl::until_serving(plane, "").await?;
    let api = plane.namespace("hosted").await?;
    plane
        .apply(&clusterctl::generate(plane, &api, "c --flavor kamaji --worker-machine-count 1", &[]).await?)
        .await?;

    let tenant = Plane::start("hosted-tenant").await?;
    play_kamaji(&api, &tenant).await?;
    let worker = name(&api.until_all_ready(KV_MACHINE, 1).await?[0]).to_owned();
    let taint = json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
    let status = json!({ "conditions": [{ "type": "Ready", "status": "True" }] });
    tenant
        .api
        .create(
            NODE,
            &worker,
            json!({ "spec": { "taints": [taint] }, "status": status }),
        )
        .await?;
    tenant
        .api
        .until(NODE, &worker, |node| {
            items(&node["spec"]["taints"])
                .iter()
                .all(|other| other["key"] != taint["key"])
        })
        .await?;
    api.until(MACHINE, &worker, |machine| {
        machine["status"]["phase"] == "Running"
    })
    .await?;

    let services = tenant.api.within("default");
    services
        .create(
            SERVICE,
            "web",
            json!({ "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] } }),
        )
        .await?;
    services
        .until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    assert_eq!(api.list(SERVICE, "").await?.len(), 1, "only the mirror");
    // The tenant outlasts its Cluster here, so its CCM would make the mirror again if it were left to run.
    demo::delete_cluster(plane, &api, "c").await
}

/// What Kamaji's Cluster API provider writes once its API server runs.
async fn play_kamaji(api: &Api, tenant: &Plane) -> Result<()> {
    let control_plane = api
        .until(KAMAJI, "c-control-plane", |object| {
            object["metadata"]["ownerReferences"].is_array()
        })
        .await?;
    let authority = pki::own_authority_p521("kubernetes")?;
    let secrets = [
        (
            "c-ca",
            json!({ "tls.crt": encode(authority.certificate), "tls.key": encode(authority.key) }),
        ),
        (
            "c-kubeconfig",
            json!({ "value": encode(tenant.kubeconfig_text(ADMIN_TOKEN, "default", None)) }),
        ),
    ];
    for (name, data) in secrets {
        let metadata =
            json!({ "labels": { CLUSTER_NAME: "c" }, "ownerReferences": controlled_by(&control_plane) });
        api.create(
            SECRET,
            name,
            json!({ "metadata": metadata, "type": "cluster.x-k8s.io/secret", "data": data }),
        )
        .await?;
    }
    let endpoint = json!({ "spec": { "controlPlaneEndpoint": { "host": GATEWAY, "port": tenant.port } } });
    api.patch(KAMAJI, "c-control-plane", endpoint.clone()).await?;
    api.patch(KV_CLUSTER, "c", endpoint).await?;
    api.patch_status(KV_CLUSTER, "c", json!({ "ready": true }))
        .await?;
    let status = json!({
        "ready": true, "externalManagedControlPlane": true, "initialization": { "controlPlaneInitialized": true },
        "version": control_plane["spec"]["version"], "replicas": 1, "readyReplicas": 1, "availableReplicas": 1, "upToDateReplicas": 1,
    });
    eventually(|| api.patch_status(KAMAJI, "c-control-plane", status.clone()))
        .await
        .map(drop)
}
