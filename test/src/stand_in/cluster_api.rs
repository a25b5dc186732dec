//! In place of Cluster API's controllers: makes a Cluster's Machines and Secrets in their order, and
//! deletes them in theirs. It does not scale down, roll or remediate.

use std::ops::Deref;

use anyhow::Result;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Source, Task, control, itself};
use crate::api::{Api, CLUSTER_NAME, encode, is_deleting, items, name, owned_by, text};
use crate::kinds::*;
use crate::plane::{ADMIN_TOKEN, Plane};

const FINALIZER: &str = "cluster.cluster.x-k8s.io";

/// Every Cluster that `api` sees is given `tenant` as its API server.
pub fn start(api: &Api, tenant: impl Deref<Target = Plane> + Clone + Send + Sync + 'static) -> Task {
    let labelled = |object: &DynamicObject| object.metadata.labels.as_ref()?.get(CLUSTER_NAME).cloned();
    let named = |object: &DynamicObject| object.data["spec"]["clusterName"].as_str().map(Into::into);
    let sources: [Source; 5] = [
        (CLUSTER, itself),
        (KV_CLUSTER, labelled),
        (KV_MACHINE, labelled),
        (MACHINE_DEPLOYMENT, named),
        (HEALTH_CHECK, named),
    ];
    control("cluster-api", api, &sources, move |api, name| {
        let tenant = tenant.clone();
        async move {
            match api.find(CLUSTER, &name).await? {
                Some(cluster) if is_deleting(&cluster) => delete(&api, &cluster).await,
                Some(cluster) => provision(&api, &cluster, &tenant).await,
                None => Ok(()),
            }
        }
    })
}

async fn provision(api: &Api, cluster: &Value, tenant: &Plane) -> Result<()> {
    api.set_finalizer(CLUSTER, cluster, FINALIZER, true).await?;
    let infra = adopt(api, cluster, KV_CLUSTER, &cluster["spec"]["infrastructureRef"]).await?;
    if !is_provisioned(&infra) {
        return Ok(());
    }
    let endpoint = &infra["spec"]["controlPlaneEndpoint"];
    api.patch(
        CLUSTER,
        name(cluster),
        json!({ "spec": { "controlPlaneEndpoint": endpoint } }),
    )
    .await?;
    api.patch_status(
        CLUSTER,
        name(cluster),
        json!({ "initialization": { "infrastructureProvisioned": true } }),
    )
    .await?;
    let address = format!("{}:{}", text(&endpoint["host"]), endpoint["port"]);
    let kubeconfig = tenant.kubeconfig_text(ADMIN_TOKEN, "default", Some(&address));
    let secret = json!({ "metadata": part_of(cluster), "data": { "value": encode(kubeconfig) } });
    api.ensure(SECRET, &format!("{}-kubeconfig", name(cluster)), secret)
        .await?;

    let control_plane = adopt(api, cluster, CONTROL_PLANE, &cluster["spec"]["controlPlaneRef"]).await?;
    let template = &control_plane["spec"]["machineTemplate"]["spec"]["infrastructureRef"];
    if !fill_pool(api, cluster, &control_plane, template, &control_plane).await? {
        return Ok(());
    }
    api.patch_status(
        CLUSTER,
        name(cluster),
        json!({ "initialization": { "controlPlaneInitialized": true } }),
    )
    .await?;
    let belongs = |object: &Value| object["spec"]["clusterName"] == name(cluster);
    for pool in api
        .list(MACHINE_DEPLOYMENT, "")
        .await?
        .into_iter()
        .filter(belongs)
    {
        adopt(api, cluster, MACHINE_DEPLOYMENT, &pool["metadata"]).await?;
        let spec = &pool["spec"]["template"]["spec"];
        let bootstrap = adopt(api, cluster, KUBEADM_TEMPLATE, &spec["bootstrap"]["configRef"]).await?;
        fill_pool(api, cluster, &pool, &spec["infrastructureRef"], &bootstrap).await?;
    }
    for check in api.list(HEALTH_CHECK, "").await?.into_iter().filter(belongs) {
        adopt(api, cluster, HEALTH_CHECK, &check["metadata"]).await?;
    }
    Ok(())
}

/// Returns whether any of the pool's machines is provisioned.
async fn fill_pool(
    api: &Api,
    cluster: &Value,
    pool: &Value,
    template: &Value,
    bootstrap: &Value,
) -> Result<bool> {
    let template = adopt(api, cluster, KV_MACHINE_TEMPLATE, template).await?;
    let is_control_plane = pool["kind"] == CONTROL_PLANE.name;
    let external = bootstrap["spec"]
        .to_string()
        .contains(r#"{"name":"cloud-provider","value":"external"}"#);
    let user_data = json!({ "controlPlane": is_control_plane, "externalCloudProvider": external });
    let infra_cluster = api
        .get(KV_CLUSTER, text(&cluster["spec"]["infrastructureRef"]["name"]))
        .await?;
    let domains: Vec<_> = items(&infra_cluster["status"]["failureDomains"])
        .iter()
        .filter(|domain| domain["controlPlane"] == true)
        .collect();
    let in_pool = json!({ "labels": { CLUSTER_NAME: name(cluster) }, "ownerReferences": owned_by(pool) });
    let mut any_provisioned = false;
    for index in 0..pool["spec"]["replicas"].as_u64().unwrap_or(1) {
        let machine_name = format!("{}-{index}", name(pool));
        let secret = json!({ "metadata": in_pool, "data": { "value": encode(user_data.to_string()) } });
        api.ensure(SECRET, &machine_name, secret).await?;
        let mut metadata = in_pool.clone();
        let mut spec = machine_spec(
            name(cluster),
            &machine_name,
            json!({ "dataSecretName": machine_name }),
        );
        if is_control_plane {
            metadata["labels"]["cluster.x-k8s.io/control-plane"] = json!("");
            spec["failureDomain"] = json!(
                domains
                    .iter()
                    .cycle()
                    .nth(index as usize)
                    .map(|domain| &domain["name"])
            );
        } else {
            metadata["labels"]["cluster.x-k8s.io/deployment-name"] = json!(name(pool));
            spec["failureDomain"] = pool["spec"]["template"]["spec"]["failureDomain"].clone();
        }
        // The real schema drops a null, and the minimal one would keep it.
        spec.as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let machine = api
            .ensure(
                MACHINE,
                &machine_name,
                json!({ "metadata": metadata, "spec": spec }),
            )
            .await?;
        metadata["ownerReferences"] = owned_by(&machine);
        let infra = json!({ "metadata": metadata, "spec": template["spec"]["template"]["spec"] });
        any_provisioned |= is_provisioned(&api.ensure(KV_MACHINE, &machine_name, infra).await?);
    }
    Ok(any_provisioned)
}

pub fn machine_spec(cluster: &str, infra_machine: &str, bootstrap: Value) -> Value {
    json!({ "clusterName": cluster, "bootstrap": bootstrap, "infrastructureRef": reference(KV_MACHINE, infra_machine) })
}

pub fn reference(kind: Kind, name: &str) -> Value {
    json!({ "apiGroup": kind.group_and_version().0, "kind": kind.name, "name": name })
}

async fn delete(api: &Api, cluster: &Value) -> Result<()> {
    for kind in [KV_MACHINE, KV_CLUSTER] {
        let remaining = api
            .list(kind, &format!("{CLUSTER_NAME}={}", name(cluster)))
            .await?;
        for object in &remaining {
            api.delete(kind, name(object)).await?;
        }
        if !remaining.is_empty() {
            return Ok(());
        }
    }
    api.set_finalizer(CLUSTER, cluster, FINALIZER, false).await
}

async fn adopt(api: &Api, cluster: &Value, kind: Kind, reference: &Value) -> Result<Value> {
    api.patch(
        kind,
        text(&reference["name"]),
        json!({ "metadata": part_of(cluster) }),
    )
    .await
}

pub fn part_of(cluster: &Value) -> Value {
    json!({ "labels": { CLUSTER_NAME: name(cluster) }, "ownerReferences": owned_by(cluster) })
}

pub fn is_provisioned(object: &Value) -> bool {
    object["status"]["initialization"]["provisioned"] == true
}
