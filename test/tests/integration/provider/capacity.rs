//! Scaling from zero, of the tenant's nodes and of the infra cluster's hosts.

use anyhow::Result;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::cluster_api::part_of;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_cluster_instancetype_gives_cpus_memory_and_gpus,
    a_vm_waits_visibly_for_a_new_host
];
in_both_layouts![capacity_follows_an_instancetype_and_outlasts_it];

pub fn machine_template(vm: Value) -> Value {
    json!({ "spec": { "template": merged(json!({ "spec": kubevirt_machine_spec() }), with_vm(vm)) } })
}

/// A patch for a VM's spec. KubeVirt refuses memory beside an instancetype.
fn sized_by(instancetype: Value) -> Value {
    json!({ "instancetype": instancetype, "template": { "spec": { "domain": { "memory": null } } } })
}

fn large() -> Value {
    let gpus = json!([{ "name": "a", "deviceName": "nvidia.com/GA102GL_A10" }]);
    json!({ "spec": { "cpu": { "guest": 8 }, "memory": { "guest": "32Gi" }, "gpus": gpus } })
}

async fn a_cluster_instancetype_gives_cpus_memory_and_gpus() -> Result<()> {
    let (api, size) = (namespace().await?, unique("large"));
    api.within("")
        .create(CLUSTER_INSTANCETYPE, &size, large())
        .await?;
    let vm = json!({ "template": { "spec": { "architecture": "arm64" } } });
    let vm = merged(sized_by(json!({ "name": size })), vm);
    api.create(KV_MACHINE_TEMPLATE, "t", machine_template(vm)).await?;
    let template = api
        .until(KV_MACHINE_TEMPLATE, "t", |template| {
            template["status"]["observedGeneration"] == 1
        })
        .await?;
    assert_eq!(
        template["status"]["capacity"],
        json!({ "cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "1" })
    );
    assert_eq!(
        template["status"]["nodeInfo"],
        json!({ "architecture": "arm64", "operatingSystem": "linux" })
    );
    Ok(())
}

async fn capacity_follows_an_instancetype_and_outlasts_it(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let owner = json!({ "metadata": part_of(&layout.cluster(json!({})).await?) });
    let vm = sized_by(json!({ "kind": "virtualmachineinstancetypes", "name": "large" }));
    api.create(KV_MACHINE_TEMPLATE, "t", merged(machine_template(vm), owner))
        .await?;
    let known = async |reason| {
        api.until_condition(KV_MACHINE_TEMPLATE, "t", "CapacityKnown", reason)
            .await
    };
    known("InstancetypeUnknown").await?;
    infra.create(INSTANCETYPE, "large", large()).await?;
    known("CapacityKnown").await?;
    infra
        .patch(INSTANCETYPE, "large", json!({ "spec": { "gpus": null } }))
        .await?;
    let without_gpu =
        |template: &Value| template["status"]["capacity"] == json!({ "cpu": "8", "memory": "32Gi" });
    api.until(KV_MACHINE_TEMPLATE, "t", without_gpu).await?;
    infra.delete(INSTANCETYPE, "large").await?;
    assert!(
        known("InstancetypeUnknown")
            .await?
            .contains("large does not exist")
    );
    assert!(without_gpu(&api.get(KV_MACHINE_TEMPLATE, "t").await?));
    Ok(())
}

async fn a_vm_waits_visibly_for_a_new_host() -> Result<()> {
    let (api, selector) = (namespace().await?, json!({ "pool": unique("metal") }));
    ready_cluster(&api, json!({})).await?;
    machine(
        &api,
        "m",
        with_vm(json!({ "template": { "spec": { "nodeSelector": selector } } })),
    )
    .await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "Unschedulable").await?,
        "No host can run the VM",
    );
    let vm = api.get(VM, "m").await?;
    let host = add_host(management().await?, selector, Value::Null).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert_eq!(api.get(VMI, "m").await?["status"]["nodeName"], host);
    assert_eq!(uid(&api.get(VM, "m").await?), uid(&vm));
    assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    Ok(())
}
