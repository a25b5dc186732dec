//! The life of a cluster's NetworkPolicies. `make e2e ONLY=isolation` shows what they close.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::process::run;
use serde_json::{Value, json};

use super::failure_domains::machine_in;
use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    each_infra_cluster_has_a_policy_while_it_has_vms,
    no_vm_starts_before_its_policy,
    a_hosted_cluster_has_a_policy_until_it_goes,
];
in_both_layouts![a_policy_follows_its_cluster];

const POLICY: &str = "c-isolation";

fn isolated(isolation: Value) -> Value {
    json!({ "spec": { "isolation": isolation } })
}

async fn until_isolation(api: &Api, reason: &str) -> Result<String> {
    let has_reason = |cluster: &Value| condition(cluster, "Isolated")["reason"] == reason;
    let cluster = api.until(KV_CLUSTER, "c", has_reason).await?;
    Ok(text(&condition(&cluster, "Isolated")["message"]).into())
}

async fn until_mentions(infra: &Api, words: &str) -> Result<Value> {
    infra
        .until(NETWORK_POLICY, POLICY, |policy| {
            policy["spec"].to_string().contains(words)
        })
        .await
}

async fn a_policy_follows_its_cluster(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    ready_machine(api, "m").await?;
    assert!(infra.list(NETWORK_POLICY, "").await?.is_empty());

    api.patch(KV_CLUSTER, "c", isolated(json!({}))).await?;
    until_isolation(api, "Isolated").await?;
    let policy = infra.get(NETWORK_POLICY, POLICY).await?;
    let launcher = infra.list(POD, CLUSTER_NAME).await?.remove(0);
    for (key, value) in policy["spec"]["podSelector"]["matchLabels"]
        .as_object()
        .into_iter()
        .flatten()
    {
        assert_eq!(launcher["metadata"]["labels"][key], *value);
    }

    let tampered = json!({ "spec": { "egress": [{}], "podSelector": { "matchLabels": { "a": "b" } } } });
    infra.patch(NETWORK_POLICY, POLICY, tampered).await?;
    infra
        .until(NETWORK_POLICY, POLICY, |now| now["spec"] == policy["spec"])
        .await?;
    infra.delete(NETWORK_POLICY, POLICY).await?;
    infra
        .until(NETWORK_POLICY, POLICY, |now| uid(now) != uid(&policy))
        .await?;

    let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/tenant-service-name": "web" });
    let mirror = json!({ "metadata": { "labels": labels }, "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] } });
    infra.create(SERVICE, "mirror", mirror).await?;
    let mirror = infra
        .until(SERVICE, "mirror", |mirror| !ingress(mirror).is_empty())
        .await?;
    let current = until_mentions(infra, &format!("{}/32", ingress(&mirror))).await?;

    api.patch(KV_CLUSTER, "c", isolated(json!({ "closedCIDRs": ["hosts"] })))
        .await?;
    assert!(
        until_isolation(api, "InvalidIsolation")
            .await?
            .contains("\"hosts\"")
    );
    assert_eq!(infra.get(NETWORK_POLICY, POLICY).await?["spec"], current["spec"]);
    let both = isolated(json!({ "egress": [{ "cidr": "192.0.2.0/24", "namespaceName": "a" }] }));
    for ambiguous in [both, isolated(json!({ "ingress": [{}] }))] {
        assert!(
            format!("{:#}", api.patch(KV_CLUSTER, "c", ambiguous).await.unwrap_err()).contains("give either")
        );
    }

    api.patch(KV_CLUSTER, "c", isolated(Value::Null)).await?;
    infra.until_gone(NETWORK_POLICY, POLICY).await?;
    let is_clean =
        |cluster: &Value| condition(cluster, "Isolated").is_null() && mark(cluster, "isolated-in").is_null();
    api.until(KV_CLUSTER, "c", is_clean).await.map(drop)
}

async fn each_infra_cluster_has_a_policy_while_it_has_vms() -> Result<()> {
    let api = namespace().await?;
    let far = lend_infra(unattended().await?, &api, "far").await?;
    let domains = json!([{ "name": "far", "infraClusterSecretRef": { "name": "far" } }]);
    ready_cluster(
        &api,
        json!({ "spec": { "isolation": {}, "failureDomains": domains } }),
    )
    .await?;
    machine_in(&api, "near", "", false, json!({})).await?;
    machine_in(&api, "far-1", "far", false, json!({})).await?;
    for (vm, own, other) in [("near", &api, &far), ("far-1", &far, &api)] {
        let vmi = own.until(VMI, vm, is_ready).await?;
        until_mentions(
            other,
            &format!("{}/32", text(&vmi["status"]["interfaces"][0]["ipAddress"])),
        )
        .await?;
    }
    // As in a restore that has not yet brought the machine back.
    let set_cluster = |name: Option<&str>| {
        api.patch(
            KV_MACHINE,
            "far-1",
            json!({ "metadata": { "labels": { CLUSTER_NAME: name } } }),
        )
    };
    set_cluster(None).await?;
    api.patch(
        KV_CLUSTER,
        "c",
        isolated(json!({ "closedCIDRs": ["192.0.2.0/24"] })),
    )
    .await?;
    until_mentions(&far, "192.0.2.0/24").await?;
    set_cluster(Some("c")).await?;
    api.delete(KV_MACHINE, "far-1").await?;
    far.until_gone(NETWORK_POLICY, POLICY).await?;

    let multus = json!({
        "networks": [{ "name": "default", "pod": {} }, { "name": "storage", "multus": { "networkName": "a" } }],
        "domain": { "devices": { "interfaces": [{ "name": "default", "bridge": {} }, { "name": "storage", "bridge": {} }] } },
    });
    machine_in(
        &api,
        "far-2",
        "far",
        false,
        with_vm(capkv_lab::vm_specs::instance(multus)),
    )
    .await?;
    assert!(
        until_isolation(&api, "PartlyIsolated")
            .await?
            .ends_with("storage")
    );

    // A policy outlasts the last VM that it covers.
    hold(&far, VM, "far-2", true).await?;
    for (kind, name) in [(KV_MACHINE, "near"), (KV_MACHINE, "far-2"), (KV_CLUSTER, "c")] {
        api.delete(kind, name).await?;
    }
    api.until_gone(NETWORK_POLICY, POLICY).await?;
    far.get(NETWORK_POLICY, POLICY).await?;
    hold(&far, VM, "far-2", false).await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(far.find(NETWORK_POLICY, POLICY).await?, None);
    Ok(())
}

async fn no_vm_starts_before_its_policy() -> Result<()> {
    let (api, plane) = (namespace().await?, unattended().await?);
    let infra = lend_infra(plane, &api, "infra").await?;
    let mut rules = items(&infra.get(ROLE, "capkv-infra").await?["rules"]).to_vec();
    rules.retain(|rule| rule["resources"][0] != "networkpolicies");
    infra
        .patch(ROLE, "capkv-infra", json!({ "rules": rules }))
        .await?;
    infra
        .create(NETWORK_POLICY, POLICY, json!({ "spec": { "podSelector": {} } }))
        .await?;
    ready_cluster(
        &api,
        json!({ "spec": { "isolation": {}, "infraClusterSecretRef": { "name": "infra" } } }),
    )
    .await?;
    machine(&api, "m", json!({})).await?;
    assert!(
        until_isolation(&api, "NetworkPolicyFailed")
            .await?
            .contains("forbidden")
    );
    api.until_reason(KV_MACHINE, "m", "WaitingForNetworkPolicy")
        .await?;

    plane
        .apply_kustomization("config/infra", &infra.namespace)
        .await?;
    let is_refused =
        |cluster: &Value| text(&condition(cluster, "Isolated")["message"]).contains("is not this cluster's");
    api.until(KV_CLUSTER, "c", is_refused).await?;
    assert!(infra.list(VM, "").await?.is_empty());
    run(&mut plane.kubectl(&format!("delete networkpolicy {POLICY} -n {}", infra.namespace))).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await.map(drop)
}

async fn a_hosted_cluster_has_a_policy_until_it_goes() -> Result<()> {
    let api = namespace().await?;
    let spec = json!({ "isolation": {}, "controlPlaneEndpoint": { "host": "10.1.2.3", "port": 443 } });
    let metadata = json!({ "annotations": { "cluster.x-k8s.io/managed-by": "kamaji" } });
    cluster(&api, json!({ "metadata": metadata, "spec": spec })).await?;
    let control_plane = json!({ "apiGroup": "controlplane.cluster.x-k8s.io", "kind": "KamajiControlPlane", "name": "hosted" });
    api.patch(
        CLUSTER,
        "c",
        json!({ "spec": { "controlPlaneRef": control_plane } }),
    )
    .await?;
    let policy = until_mentions(&api, r#""kamaji.clastix.io/name":"hosted""#).await?;
    assert!(policy["spec"]["egress"].to_string().contains("10.1.2.3/32"));
    assert!(api.get(KV_CLUSTER, "c").await?["status"].is_null());
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert_eq!(api.find(NETWORK_POLICY, POLICY).await?, None);
    Ok(())
}
