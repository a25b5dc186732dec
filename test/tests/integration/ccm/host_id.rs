//! The label that tells which Nodes share a host.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::{HOST, SPARE_HOST};
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::{Tenant, readiness};

capkv_lab::tests![nodes_share_an_id_only_on_one_host_and_in_one_tenant];

const ON: &str = "instancesV2: {hostID: true}";
const WITH_KEY: &str = "instancesV2: {hostID: true, hostIDKey: shared}";

fn id_of(node: &Value) -> &str {
    text(&node["metadata"]["labels"]["capk.cluster.x-k8s.io/host-id"])
}

/// Waits for the Node's ID to be none of these.
async fn new_id(tenant: &Tenant, node: &str, old: &[&str]) -> Result<String> {
    let is_new = |node: &Value| !id_of(node).is_empty() && !old.contains(&id_of(node));
    let node = tenant.plane.api.until(NODE, node, is_new).await?;
    for host in [HOST, SPARE_HOST] {
        assert!(
            !id_of(&node).contains(host) && !node.to_string().contains(&format!("{host:?}")),
            "{node}"
        );
    }
    Ok(id_of(&node).into())
}

async fn migrate(tenant: &Tenant, vm: &str) -> Result<()> {
    tenant
        .infra
        .create(MIGRATION, vm, json!({ "spec": { "vmiName": vm } }))
        .await?;
    let has_moved = |vmi: &Value| vmi["status"]["nodeName"] == SPARE_HOST;
    tenant.infra.until(VMI, vm, has_moved).await.map(drop)
}

async fn nodes_share_an_id_only_on_one_host_and_in_one_tenant() -> Result<()> {
    let tenant = Tenant::start().await?;
    let start = |tenant: &Tenant, config| tenant.ccm(config, "--leader-elect=false");
    let taint = json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule" });
    // One Node is new, and the other was there before the label was asked for.
    for (name, spec) in [
        ("a", json!({ "taints": [taint] })),
        ("b", json!({ "providerID": "kubevirt://b" })),
    ] {
        tenant.vm_with(name, [vm_specs::masquerade()]).await?;
        let node = json!({ "spec": spec, "status": readiness("True") });
        tenant.plane.api.create(NODE, name, node).await?;
    }
    let mut ccm = start(&tenant, ON)?;
    let first = new_id(&tenant, "a", &[]).await?;
    assert_eq!(new_id(&tenant, "b", &[]).await?, first);

    migrate(&tenant, "b").await?;
    let second = new_id(&tenant, "b", &[&first]).await?;
    assert_eq!(new_id(&tenant, "a", &[]).await?, first);
    migrate(&tenant, "a").await?;
    assert_eq!(new_id(&tenant, "a", &[&first]).await?, second);

    ccm.terminate().await?;
    let mut ccm = start(&tenant, WITH_KEY)?;
    let keyed = new_id(&tenant, "a", &[&second]).await?;
    ccm.terminate().await?;

    // Another team's cluster has the same name, key, Node and host. The same API server stands for its tenant.
    let other = Tenant::of(tenant.plane, management().await?).await?;
    other.vm_with("a", [vm_specs::masquerade()]).await?;
    migrate(&other, "a").await?;
    let mut ccm = start(&other, WITH_KEY)?;
    new_id(&other, "a", &[&keyed]).await?;

    ccm.terminate().await?;
    let _ccm = start(&other, "")?;
    other
        .plane
        .api
        .until(NODE, "a", |node| id_of(node).is_empty())
        .await
        .map(drop)
}
