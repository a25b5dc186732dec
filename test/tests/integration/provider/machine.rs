use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::HOST;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::stand_in::cluster_api::{is_provisioned, reference};
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::admission::plane_that_drops;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    any_bytes_reach_the_vm_and_nothing_else,
    the_tenant_node_gets_its_provider_id,
    a_tenant_that_drops_the_provider_id_holds_up_nothing,
];
in_both_layouts![
    it_waits_in_order_and_then_makes_a_vm,
    disks_are_named_after_their_machine,
    a_typo_in_the_template_is_named,
    status_follows_the_vmi,
    an_unschedulable_vm_says_why,
];

async fn it_waits_in_order_and_then_makes_a_vm(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.cluster(json!({})).await?;
    machine_with(
        api,
        "m",
        json!({ "configRef": reference(KUBEADM_TEMPLATE, "m") }),
        json!({}),
    )
    .await?;
    let until = |reason| api.until_reason(KV_MACHINE, "m", reason);
    until("WaitingForClusterInfrastructure").await?;
    reach(api, "infrastructureProvisioned").await?;
    until("WaitingForControlPlaneAvailable").await?;
    reach(api, "controlPlaneInitialized").await?;
    until("WaitingForBootstrapData").await?;
    api.create_secret("boot", "other", "x").await?;
    api.patch(
        MACHINE,
        "m",
        json!({ "spec": { "bootstrap": { "dataSecretName": "boot" } } }),
    )
    .await?;
    assert_explains(&until("InvalidBootstrapData").await?, "key value");
    assert_eq!(infra.find(VM, "m").await?, None);
    api.patch(SECRET, "boot", json!({ "stringData": { "value": USER_DATA } }))
        .await?;

    let ready = until("Ready").await?;
    let (vm, vmi) = (infra.get(VM, "m").await?, infra.get(VMI, "m").await?);
    assert!(is_provisioned(&ready) && ready["status"]["ready"] == true);
    assert_eq!(ready["spec"]["providerID"], "kubevirt://m");
    assert_eq!(
        ready["metadata"]["finalizers"],
        json!(["kubevirtmachine.infrastructure.cluster.x-k8s.io"])
    );
    assert_eq!(internal_ip(&ready), &vmi["status"]["interfaces"][0]["ipAddress"]);
    let labels = json!({
        "name": "m", "kubevirt.io/vm": "m", "cluster.x-k8s.io/role": "worker", CLUSTER_NAME: "c",
        "capk.cluster.x-k8s.io/kubevirt-machine-name": "m",
        "capk.cluster.x-k8s.io/kubevirt-machine-namespace": api.namespace,
    });
    assert_eq!(vm["metadata"]["labels"], labels);
    assert_eq!(
        vmi["metadata"]["labels"],
        merged(labels, json!({ "kubevirt.io/nodeName": HOST }))
    );
    let volume = json!({ "name": "cloudinitvolume", "cloudInitConfigDrive": { "secretRef": { "name": "boot-userdata" } } });
    assert_eq!(vmi["spec"]["volumes"], json!([volume]));
    api.until_event("m", "VMCreated").await.map(drop)
}

fn internal_ip(machine: &Value) -> &Value {
    let found = items(&machine["status"]["addresses"])
        .iter()
        .find(|entry| entry["type"] == "InternalIP");
    found.map_or(&Value::Null, |entry| &entry["address"])
}

async fn any_bytes_reach_the_vm_and_nothing_else() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let provider = provider(plane, &format!("--namespace={} -v=10", api.namespace)).await?;
    ready_cluster(&api, json!({})).await?;
    let samples: [(_, &[u8]); 3] = [
        (
            "jinja",
            b"## template: jinja\r\n#cloud-config\nhush:   {{ ds.meta_data }}  # kept",
        ),
        ("ignition", br#"{"ignition":{"version":"3.3.0"},"hush":1}"#),
        ("binary", b"\x1f\x8b\x00\xff hush"),
    ];
    for (name, bytes) in samples {
        api.create_secret(name, "value", bytes).await?;
        machine_with(&api, name, json!({ "dataSecretName": name }), json!({})).await?;
        let machine = api.until_reason(KV_MACHINE, name, "Ready").await?;
        assert_eq!(
            decode(&api.get(SECRET, &format!("{name}-userdata")).await?["data"]["userdata"])?,
            bytes
        );
        api.until_event(name, "Ready").await?;
        let said = format!("{} {machine} {:?}", provider.log(), api.list(EVENT, "").await?);
        assert!(!said.contains("hush") && !said.contains(&encode(bytes)), "{said}");
    }
    Ok(())
}

async fn disks_are_named_after_their_machine(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let spec = vm_specs::data_volume("ReadWriteOnce");
    for name in ["a", "b"] {
        machine(api, name, with_vm(spec.clone())).await?;
        let spec = infra.until_exists(VM, name).await?["spec"].take();
        assert_eq!(
            spec["dataVolumeTemplates"][0]["metadata"]["name"],
            format!("{name}-root")
        );
        assert_eq!(
            spec["template"]["spec"]["volumes"][0]["dataVolume"]["name"],
            format!("{name}-root")
        );
    }
    Ok(())
}

async fn a_typo_in_the_template_is_named(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", with_vm(json!({ "runStrategie": "Always" }))).await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "VMCreateFailed").await?,
        "runStrategie",
    );
    assert!(
        api.until_event("m", "VMCreateFailed")
            .await?
            .contains("runStrategie")
    );
    api.delete(KV_MACHINE, "m").await?;
    api.until_gone(KV_MACHINE, "m").await?;
    assert_eq!(infra.find(SECRET, "m-userdata").await?, None);
    Ok(())
}

async fn status_follows_the_vmi(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let first = ready_machine(api, "m").await?;
    infra
        .patch(VM, "m", json!({ "spec": { "runStrategy": "Halted" } }))
        .await?;
    infra.until_gone(VMI, "m").await?;
    let stopped = api
        .until(KV_MACHINE, "m", |machine| {
            text(&condition(machine, "Ready")["message"]).contains("Stopped")
        })
        .await?;
    assert!(is_provisioned(&stopped) && stopped["status"]["ready"] == false);
    assert_eq!(internal_ip(&stopped), internal_ip(&first));
    assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    infra
        .patch(VM, "m", json!({ "spec": { "runStrategy": "Always" } }))
        .await?;
    let restarted = api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert_ne!(internal_ip(&restarted), internal_ip(&first));
    Ok(())
}

async fn an_unschedulable_vm_says_why(layout: Layout) -> Result<()> {
    let api = &layout.api;
    layout.ready_cluster(json!({})).await?;
    machine(
        api,
        "m",
        with_vm(json!({ "template": { "spec": { "nodeSelector": { "gpu": "yes" } } } })),
    )
    .await?;
    let machine = api.until_reason(KV_MACHINE, "m", "Unschedulable").await?;
    let cause = layout.infra.get(VMI, "m").await?;
    let cause = text(&condition(&cause, "PodScheduled")["message"]);
    assert!(cause.contains("nodes are available"), "{cause}");
    assert_explains(&machine, cause);
    Ok(())
}

async fn the_tenant_node_gets_its_provider_id() -> Result<()> {
    let (api, tenant) = (namespace().await?, Plane::start(&unique("tenant")).await?);
    ready_cluster(&api, json!({})).await?;
    ready_machine(&api, "m").await?;
    let until = |reason| {
        api.until(KV_MACHINE, "m", move |machine| {
            condition(machine, "NodeProviderIDSet")["reason"] == reason
        })
    };
    until("TenantUnreachable").await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    until("WaitingForNode").await?;
    // A Node that registers again needs its ID again.
    for _ in 0..2 {
        tenant.api.create(NODE, "m", json!({})).await?;
        tenant
            .api
            .until(NODE, "m", |node| node["spec"]["providerID"] == "kubevirt://m")
            .await?;
        assert_eq!(until("ProviderIDSet").await?["status"]["nodeupdated"], true);
        tenant.api.delete(NODE, "m").await?;
    }
    tenant
        .api
        .create(NODE, "m", json!({ "spec": { "providerID": "other://m" } }))
        .await?;
    until("ForeignProviderID").await.map(drop)
}

async fn a_tenant_that_drops_the_provider_id_holds_up_nothing() -> Result<()> {
    let tenant = plane_that_drops(NODE, json!({}), "/spec/providerID", json!("a://b")).await?;
    tenant.api.create(NODE, "m", json!({})).await?;

    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    ready_machine(&api, "m").await?;
    api.until(KV_MACHINE, "m", |machine| {
        condition(machine, "NodeProviderIDSet")["reason"] == "SettingProviderID"
    })
    .await?;
    api.patch(VM, "m", json!({ "spec": { "runStrategy": "Halted" } }))
        .await?;
    api.until(KV_MACHINE, "m", |machine| {
        condition(machine, "Ready")["status"] == "False"
    })
    .await
    .map(drop)
}
