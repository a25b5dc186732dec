//! What the provider runs for a cluster that has `spec.addons`.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::readiness;

in_both_layouts![add_ons_run_follow_the_spec_and_go_with_the_cluster];

const ADDON: &str = "capk.cluster.x-k8s.io/addon";
const KINDS: [Kind; 5] = [
    DEPLOYMENT,
    CONFIG_MAP,
    SERVICE_ACCOUNT,
    ROLE_BINDING,
    RESOURCE_SET,
];

async fn add_ons_run_follow_the_spec_and_go_with_the_cluster(layout: Layout) -> Result<()> {
    let Layout { api, .. } = &layout;
    let told = async |reason| {
        api.until_condition(KV_CLUSTER, "c", "AddonsInstalled", reason)
            .await
    };
    let set = async |addons: Value| {
        api.patch(KV_CLUSTER, "c", json!({ "spec": { "addons": addons } }))
            .await
    };
    let class = unique("class");
    let storage = json!({ "storageClasses": [{ "name": class }] });
    layout
        .ready_cluster(
            json!({ "spec": { "addons": { "cloudController": {}, "storage": storage, "network": {} } } }),
        )
        .await?;
    assert!(told("InvalidAddons").await?.contains("IPv4 range"));
    let pods = json!({ "clusterNetwork": { "pods": { "cidrBlocks": ["10.7.0.0/16"] } } });
    api.patch(
        CLUSTER,
        "c",
        json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": pods }),
    )
    .await?;
    told("WaitingForControlPlaneAvailable").await?;

    // A flavor's own object of the same name is not taken over.
    let tenant = capkv_lab::plane::Plane::start(&unique("tenant")).await?;
    api.create_secret("c-kubeconfig", "value", std::fs::read(&tenant.kubeconfig)?)
        .await?;
    api.create(SERVICE_ACCOUNT, "c-autoscaler", json!({})).await?;
    set(json!({ "autoscaler": { "version": "v1.34.3" } })).await?;
    assert!(told("AddonsFailed").await?.contains("c-autoscaler"));
    set(json!({ "autoscaler": null })).await?;
    api.until_gone(ROLE_BINDING, "c-autoscaler").await?;
    api.get(SERVICE_ACCOUNT, "c-autoscaler").await?;
    reach(api, "controlPlaneInitialized").await?;
    told("AddonsInstalled").await?;

    // Both programs reach the tenant and the VMs, with the rights that they were given.
    ready_machine(api, "m").await?;
    let taint = json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
    tenant
        .api
        .create(
            NODE,
            "m",
            json!({ "spec": { "taints": [taint] }, "status": readiness("True") }),
        )
        .await?;
    let is_served = |node: &Value| {
        node["spec"]["taints"].is_null()
            && node["metadata"]["labels"]["capk.cluster.x-k8s.io/storage-domain"].is_string()
    };
    tenant.api.until(NODE, "m", is_served).await?;
    tenant.api.until_exists(STORAGE_CLASS, &class).await?;
    let objects: Value =
        serde_json::from_str(text(&api.get(CONFIG_MAP, "c-addons").await?["data"]["objects"]))?;
    tenant
        .apply(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string())
        .await?;
    ensure!(objects.to_string().contains("10.7.0.0/16"), "{objects}");

    let before = api.get(DEPLOYMENT, "c-ccm").await?;
    api.delete(DEPLOYMENT, "c-ccm").await?;
    api.until(DEPLOYMENT, "c-ccm", |again| uid(again) != uid(&before))
        .await?;
    set(
        json!({ "cloudController": { "loadBalancer": { "maxPorts": 7 } }, "storage": null, "network": null }),
    )
    .await?;
    api.until(CONFIG_MAP, "c-ccm", |config| {
        text(&config["data"]["cloud-config"]).contains(r#""maxPorts":7"#)
    })
    .await?;
    api.until_gone(DEPLOYMENT, "c-csi").await?;
    api.until_gone(RESOURCE_SET, "c-addons").await?;

    for (kind, name) in [(KV_MACHINE, "m"), (KV_CLUSTER, "c")] {
        api.delete(kind, name).await?;
        api.until_gone(kind, name).await?;
    }
    api.until_none(&KINDS, ADDON).await
}
