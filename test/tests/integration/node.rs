use anyhow::Result;
use capkv_lab::kinds::*;
use serde_json::{Value, json};

use crate::ccm::Tenant;

capkv_lab::tests![a_node_is_initialised_from_its_vm, another_clusters_vm_initialises_nothing];

fn uninitialised() -> Value {
    let taints = json!([
        { "key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule" },
        { "key": "theirs", "effect": "NoSchedule" },
    ]);
    json!({ "spec": { "taints": taints }, "status": { "addresses": [{ "type": "Hostname", "address": "w" }] } })
}

async fn a_node_is_initialised_from_its_vm() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, _ccm) = (&tenant.plane.api, tenant.ccm("namespaceFile: /run/lab/absent", "")?);
    nodes.create(NODE, "w", uninitialised()).await?;
    let first = tenant
        .vm("w", json!({ "annotations": { "kubevirt.io/cluster-instancetype-name": "u1.large" } }))
        .await?;
    let node = nodes.until(NODE, "w", |it| it["spec"]["providerID"] == "kubevirt://w").await?;
    let addresses =
        |ip: &str| json!([{ "type": "InternalIP", "address": ip }, { "type": "Hostname", "address": "w" }]);
    assert_eq!(node["spec"]["taints"], json!([{ "key": "theirs", "effect": "NoSchedule" }]));
    assert_eq!(node["status"]["addresses"], addresses(&first));
    assert_eq!(node["metadata"]["labels"]["node.kubernetes.io/instance-type"], "u1.large");
    assert!(tenant.api.until_event("w", "ZoneUnknown").await?.contains("zoneAndRegionEnabled"));

    tenant.infra.delete(VMI, "w").await?;
    let second = tenant.address_of("w", &first).await?;
    nodes.until(NODE, "w", |it| it["status"]["addresses"] == addresses(&second)).await.map(drop)
}

async fn another_clusters_vm_initialises_nothing() -> Result<()> {
    let tenant = Tenant::start().await?;
    tenant.vm("w", json!({ "labels": { "cluster.x-k8s.io/cluster-name": "neighbour" } })).await?;
    let (node, _ccm) = (tenant.plane.api.create(NODE, "w", uninitialised()).await?, tenant.ccm("", "")?);
    tenant.api.until_event("w", "InstanceNotFound").await?;
    assert_eq!(tenant.plane.api.get(NODE, "w").await?, node);
    Ok(())
}
