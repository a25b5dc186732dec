//! `clusterctl move`, by the steps of docs/moving.md.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::clusterctl::{self, clusterctl, until_machines};
use capkv_lab::demo::{self, full, step};
use capkv_lab::kinds::*;
use capkv_lab::management::Management;
use capkv_lab::network;
use capkv_lab::plane::Plane;
use capkv_lab::process::{feed, run};
use capkv_lab::tenant::Tenant;
use capkv_lab::wait::eventually;
use serde_json::json;

use crate::home;

capkv_lab::tests![
    a_cluster_on_external_infra_moves_with_its_ccm,
    local_vms_survive_a_move
];

const INFRA_SECRET: &str = "external-infra-kubeconfig";
const EXTRA_RESOURCES: &str = "capk.cluster.x-k8s.io/template-kind=extra-resource";
const MADE: [Kind; 4] = [VM, VMI, SECRET, SERVICE];

/// Has no KubeVirt.
pub async fn management(name: &str) -> Result<Management> {
    let management = clusterctl::cluster(name, &[]).await?;
    clusterctl::init(&management.plane, "kubevirt").await?;
    clusterctl::until_serving(&management.plane, "").await?;
    Ok(management)
}

pub async fn infra_kubeconfig(infra: &Api) -> Result<String> {
    kubeconfig_for(home().await?, infra).await
}

/// With the rights of `config/infra`, in a namespace of this cluster.
pub async fn kubeconfig_for(plane: &Plane, infra: &Api) -> Result<String> {
    plane
        .apply_kustomization("config/infra", &infra.namespace)
        .await?;
    let secret = infra
        .until(SECRET, "capkv-infra-token", |secret| {
            secret["data"]["token"].is_string()
        })
        .await?;
    let token = String::from_utf8(decode(&secret["data"]["token"])?)?;
    Ok(plane.kubeconfig_text(&token, &infra.namespace, None))
}

pub async fn move_namespace(from: &Plane, to: &Plane, namespace: &str) -> Result<Api> {
    step("clusterctl move ", async {
        run(&mut clusterctl(
            from,
            &format!("move --namespace {namespace} --to-kubeconfig {}", to.kubeconfig),
        )
        .await?)
        .await?;
        from.api
            .within(namespace)
            .until_none(&[CLUSTER, KV_CLUSTER, KV_MACHINE], "")
            .await?;
        Ok((to.api.within(namespace), String::new()))
    })
    .await
}

async fn a_cluster_on_external_infra_moves_with_its_ccm() -> Result<()> {
    let infra = home().await?.namespace("guest-vms").await?;
    let (source, target) = (management("source").await?, management("target").await?);
    let (source, target) = (&source.plane, &target.plane);
    let api = source.namespace("moving").await?;
    api.create_secret(INFRA_SECRET, "kubeconfig", infra_kubeconfig(&infra).await?)
        .await?;
    let tenant = full::create(source, &api, "c", "--flavor ext-infra-kccm", 1, &[]).await?;
    let url = format!("http://{}/", demo::expose(&tenant, &infra).await?);
    let (made, credentials) = (
        infra.identities(&MADE).await?,
        api.get(SECRET, "c-kubeconfig").await?,
    );
    let endpoint = api.get(KV_CLUSTER, "c").await?["spec"]["controlPlaneEndpoint"].take();

    let moved = move_namespace(source, target, &api.namespace).await?;
    until_machines(&moved, "c", 2, &[]).await?;
    assert_eq!(
        moved.get(KV_CLUSTER, "c").await?["spec"]["controlPlaneEndpoint"],
        endpoint
    );
    assert_eq!(
        moved.get(SECRET, "c-kubeconfig").await?["data"],
        credentials["data"]
    );

    let manifest = clusterctl::generate(target, &moved, "c --flavor ext-infra-kccm", &[]).await?;
    feed(
        &mut target.kubectl(&format!("apply -l {EXTRA_RESOURCES} -f -")),
        &manifest,
    )
    .await?;
    run(&mut source.kubectl(&format!(
        "delete -n moving deployments,configmaps,serviceaccounts -l {EXTRA_RESOURCES}"
    )))
    .await?;
    api.until_none(&[POD], "").await?;
    assert_eq!(infra.identities(&MADE).await?, made);
    network::get(&url).await?;
    expose_again(&tenant).await?;

    run(&mut target.kubectl("delete -n moving cluster c --timeout=5m")).await?;
    infra.until_none(&MADE, CLUSTER_NAME).await?;
    moved.until_none(&[DEPLOYMENT, KV_MACHINE], "").await
}

/// Shows that some CCM serves the tenant.
pub async fn expose_again(tenant: &Tenant) -> Result<()> {
    tenant
        .kubectl("expose deployment web --name=again --type=LoadBalancer --port=80 --target-port=8080")
        .await?;
    let service = tenant
        .api
        .within("default")
        .until(SERVICE, "again", |service| !ingress(service).is_empty())
        .await?;
    let url = format!("http://{}/", ingress(&service));
    eventually(|| network::get(&url)).await.map(drop)
}

async fn local_vms_survive_a_move() -> Result<()> {
    let (source, target) = (
        home().await?,
        clusterctl::infra_cluster("other-infra", None).await?,
    );
    let target = &target.plane;
    clusterctl::init(target, "kubevirt").await?;
    clusterctl::until_serving(target, "").await?;
    let api = source.namespace("local-vms").await?;
    let tenant = full::create(source, &api, "c", "--flavor lb", 1, &[]).await?;
    let made = api.identities(&[VM, VMI, SERVICE]).await?;

    let moved = move_namespace(source, target, &api.namespace).await?;
    moved.until_reason(KV_CLUSTER, "c", "InfraClusterChanged").await?;
    for vm in api.list(VM, "").await? {
        moved
            .until_reason(KV_MACHINE, name(&vm), "InfraClusterChanged")
            .await?;
        api.get(SECRET, &format!("{}-userdata", name(&vm))).await?;
    }
    assert_eq!(moved.identities(&[VM, SERVICE]).await?, [""; 0]);
    tenant.until_nodes(2).await?;

    moved
        .create_secret(INFRA_SECRET, "kubeconfig", infra_kubeconfig(&api).await?)
        .await?;
    moved
        .patch(
            KV_CLUSTER,
            "c",
            json!({ "spec": { "infraClusterSecretRef": { "name": INFRA_SECRET } } }),
        )
        .await?;
    until_machines(&moved, "c", 2, &[]).await?;
    assert_eq!(api.identities(&[VM, VMI, SERVICE]).await?, made);

    run(&mut target.kubectl("delete -n local-vms cluster c --timeout=5m")).await?;
    api.until_none(&MADE, CLUSTER_NAME).await
}
