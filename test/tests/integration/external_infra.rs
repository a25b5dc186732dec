//! VMs in another cluster than the one that holds their machines.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![
    vms_come_and_go_in_the_infra_cluster,
    unsafe_credentials_are_refused_until_mended,
    another_namespaces_secret_needs_an_invitation,
    repointed_credentials_lose_no_vm,
];

const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";

/// A namespace, and a kubeconfig with the rights of `config/infra` there.
async fn infra_namespace(plane: &Plane) -> Result<(Api, String)> {
    let api = plane.namespace(&unique("vms")).await?;
    plane.apply_kustomization("config/infra", &api.namespace).await?;
    let kubeconfig = plane.kubeconfig_of(&api.namespace, "capkv-infra").await?;
    Ok((api, kubeconfig))
}

fn using(namespace: &str) -> Value {
    json!({ "spec": { "infraClusterSecretRef": { "namespace": namespace, "name": "infra" } } })
}

async fn set_kubeconfig(api: &Api, kubeconfig: &str) -> Result<()> {
    api.patch(SECRET, "infra", json!({ "stringData": { "kubeconfig": kubeconfig } })).await.map(drop)
}

async fn vms_come_and_go_in_the_infra_cluster() -> Result<()> {
    let (api, (infra, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    api.create_secret("infra", "kubeconfig", kubeconfig).await?;
    ready_cluster(&api, using("")).await?;
    ready_machine(&api, "m").await?;
    for (kind, name) in [(VM, "m"), (SECRET, "m-userdata"), (SERVICE, "c-lb")] {
        infra.get(kind, name).await?;
        assert_eq!(api.find(kind, name).await?, None);
    }
    api.until(SECRET, "infra", |it| it["metadata"]["labels"][MOVE] == "").await?;
    // The machine remembers the credentials that it inherited.
    for (kind, name) in [(KV_CLUSTER, "c"), (KV_MACHINE, "m")] {
        api.delete(kind, name).await?;
        api.until_gone(kind, name).await?;
    }
    infra.until_none(&[VM, VMI, SECRET, SERVICE], CLUSTER_NAME).await
}

async fn unsafe_credentials_are_refused_until_mended() -> Result<()> {
    let (api, (_, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    let file = json!({ "users": [{ "name": "lab", "user": { "tokenFile": "/run/lab/absent" } }] });
    api.create_secret("infra", "kubeconfig", merged(kubeconfig.parse()?, file).to_string()).await?;
    cluster(&api, using("")).await?;
    assert_explains(&api.until_reason(KV_CLUSTER, "c", "InvalidInfraCredentials").await?, "`tokenFile`");
    set_kubeconfig(&api, &kubeconfig).await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}

async fn another_namespaces_secret_needs_an_invitation() -> Result<()> {
    const INVITED: &str = "capk.cluster.x-k8s.io/allowed-namespaces";
    let (api, holder) = (namespace().await?, namespace().await?);
    let (infra, kubeconfig) = infra_namespace(unattended().await?).await?;
    holder.create_secret("infra", "kubeconfig", kubeconfig).await?;
    cluster(&api, using(&holder.namespace)).await?;
    assert_explains(&api.until_reason(KV_CLUSTER, "c", "NamespaceNotAllowed").await?, INVITED);
    assert_eq!(infra.find(SERVICE, "c-lb").await?, None);
    holder
        .patch(SECRET, "infra", json!({ "metadata": { "annotations": { INVITED: api.namespace } } }))
        .await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;

    // A move of the Secret's own namespace must not take it from the others.
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    ready_cluster(&holder, using("")).await?;
    assert!(holder.get(SECRET, "infra").await?["metadata"]["labels"][MOVE].is_null());
    Ok(())
}

async fn repointed_credentials_lose_no_vm() -> Result<()> {
    let (api, (infra, kubeconfig)) = (namespace().await?, infra_namespace(unattended().await?).await?);
    api.create_secret("infra", "kubeconfig", &kubeconfig).await?;
    ready_cluster(&api, using("")).await?;
    ready_machine(&api, "m").await?;

    let wrong = management().await?;
    wrong.namespace(&infra.namespace).await?;
    wrong.apply_kustomization("config/infra", &infra.namespace).await?;
    set_kubeconfig(&api, &wrong.kubeconfig_of(&infra.namespace, "capkv-infra").await?).await?;
    api.until_reason(KV_MACHINE, "m", "InfraClusterChanged").await?;
    api.delete(KV_MACHINE, "m").await?;
    assert_eq!(condition(&poke(&api, "m").await?, "Ready")["reason"], "InfraClusterChanged");

    set_kubeconfig(&api, &kubeconfig).await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.find(VM, "m").await?, None);
    Ok(())
}
