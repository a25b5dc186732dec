use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::stand_in::cluster_api::{is_provisioned, part_of};
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    a_load_balancer_is_waited_for,
    a_given_endpoint_is_kept,
    nothing_is_made_before_a_cluster_owns_it,
];
in_both_layouts![
    a_cluster_ip_becomes_the_endpoint,
    a_foreign_service_is_named_and_left,
    a_refused_service_is_explained,
    deletion_waits_for_the_service,
    deletion_removes_the_ccm_and_only_its_mirrors,
    a_paused_cluster_keeps_its_service,
];

pub fn service_template(metadata: Value, kind: &str) -> Value {
    json!({ "spec": { "controlPlaneServiceTemplate": { "metadata": metadata, "spec": { "type": kind } } } })
}

async fn a_cluster_ip_becomes_the_endpoint(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout
        .cluster(service_template(
            json!({ "labels": { "team": "a" }, "annotations": { "note": "x: y" } }),
            "",
        ))
        .await?;
    let ready = api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    let Value::Object(service) = infra.get(SERVICE, "c-lb").await? else {
        unreachable!()
    };
    let (metadata, spec) = (&service["metadata"], &service["spec"]);
    assert_eq!(
        ready["spec"]["controlPlaneEndpoint"],
        json!({ "host": spec["clusterIP"], "port": 6443 })
    );
    assert!(is_provisioned(&ready) && ready["status"]["ready"] == true);
    assert_eq!(
        ready["metadata"]["finalizers"],
        json!(["kubevirtcluster.infrastructure.cluster.x-k8s.io"])
    );
    assert_eq!(
        (&metadata["labels"]["team"], &metadata["annotations"]["note"]),
        (&json!("a"), &json!("x: y"))
    );
    assert_eq!(spec["type"], "ClusterIP");
    assert_eq!(spec["selector"]["cluster.x-k8s.io/role"], "control-plane");
    api.until_event("c", "ServiceCreated").await.map(drop)
}

async fn a_load_balancer_is_waited_for() -> Result<()> {
    for (field, address) in [("ip", "192.0.2.7"), ("hostname", "api.example.test")] {
        let api = namespace().await?;
        cluster(
            &api,
            service_template(json!({ "annotations": { MANUAL: "" } }), "LoadBalancer"),
        )
        .await?;
        assert!(!is_provisioned(
            &api.until_reason(KV_CLUSTER, "c", "WaitingForLoadBalancer")
                .await?
        ));
        api.patch_status(
            SERVICE,
            "c-lb",
            json!({ "loadBalancer": { "ingress": [{ field: address }] } }),
        )
        .await?;
        let ready = api.until_reason(KV_CLUSTER, "c", "Ready").await?;
        assert_eq!(ready["spec"]["controlPlaneEndpoint"]["host"], address);
    }
    Ok(())
}

async fn a_given_endpoint_is_kept() -> Result<()> {
    let (api, endpoint) = (
        namespace().await?,
        json!({ "host": "api.example.test", "port": 443 }),
    );
    cluster(&api, json!({ "spec": { "controlPlaneEndpoint": endpoint } })).await?;
    assert_eq!(
        api.until_reason(KV_CLUSTER, "c", "Ready").await?["spec"]["controlPlaneEndpoint"],
        endpoint
    );
    Ok(())
}

async fn nothing_is_made_before_a_cluster_owns_it() -> Result<()> {
    let api = namespace().await?;
    let owner = cluster(&api, json!({ "metadata": { "ownerReferences": null } })).await?;
    api.until_reason(KV_CLUSTER, "c", "WaitingForCluster").await?;
    assert_eq!(api.find(SERVICE, "c-lb").await?, None);
    api.patch(KV_CLUSTER, "c", json!({ "metadata": part_of(&owner) }))
        .await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}

async fn a_foreign_service_is_named_and_left(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let foreign = infra
        .create(SERVICE, "c-lb", json!({ "spec": { "ports": [{ "port": 80 }] } }))
        .await?;
    layout.cluster(json!({})).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "ServiceNameConflict").await?,
        "/c-lb",
    );
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(infra.get(SERVICE, "c-lb").await?, foreign);
    Ok(())
}

async fn a_refused_service_is_explained(layout: Layout) -> Result<()> {
    let api = &layout.api;
    layout.cluster(service_template(json!({}), "Balancer")).await?;
    assert_explains(
        &api.until_reason(KV_CLUSTER, "c", "LoadBalancerProvisioningFailed")
            .await?,
        "spec.type",
    );
    api.patch(KV_CLUSTER, "c", service_template(json!({}), "ClusterIP"))
        .await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await.map(drop)
}

async fn deletion_waits_for_the_service(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    hold(infra, SERVICE, "c-lb", true).await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_reason(KV_CLUSTER, "c", "Deleting").await?;
    assert!(is_deleting(&infra.get(SERVICE, "c-lb").await?));
    hold(infra, SERVICE, "c-lb", false).await?;
    api.until_gone(KV_CLUSTER, "c").await
}

async fn deletion_removes_the_ccm_and_only_its_mirrors(layout: Layout) -> Result<()> {
    const TENANT: &str = "capk.cluster.x-k8s.io/tenant-uid";
    let Layout { api, infra, .. } = &layout;
    layout
        .ready_cluster(json!({ "metadata": { "annotations": { TENANT: "ours" } } }))
        .await?;
    for cluster in ["c", "other"] {
        let labels =
            json!({ CLUSTER_NAME: cluster, "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
        for kind in [CONFIG_MAP, SERVICE_ACCOUNT, ROLE] {
            api.create(kind, cluster, json!({ "metadata": { "labels": labels } }))
                .await?;
        }
    }
    for (name, stamp) in [
        ("ours", Some("ours")),
        ("namesake", Some("theirs")),
        ("unstamped", None),
    ] {
        let labels =
            json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/tenant-service-name": "web", TENANT: stamp });
        let labels = merged(json!({}), labels);
        infra
            .create(
                SERVICE,
                name,
                json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 80 }] } }),
            )
            .await?;
    }
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    api.until_none(&[CONFIG_MAP, SERVICE_ACCOUNT, ROLE], &format!("{CLUSTER_NAME}=c"))
        .await?;
    api.get(ROLE, "other").await?;
    assert_eq!(
        infra
            .list(SERVICE, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        ["namesake", "unstamped"]
    );
    assert!(api.until_event("c", "MirrorsLeft").await?.contains("unstamped"));
    Ok(())
}

async fn a_paused_cluster_keeps_its_service(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    api.patch(CLUSTER, "c", json!({ "spec": { "paused": true } }))
        .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until(KV_CLUSTER, "c", is_seen_paused).await?;
    assert!(!is_deleting(&infra.get(SERVICE, "c-lb").await?));
    api.patch(CLUSTER, "c", json!({ "spec": { "paused": false } }))
        .await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(infra.find(SERVICE, "c-lb").await?, None);
    Ok(())
}
