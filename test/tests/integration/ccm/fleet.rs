//! One CCM for many tenants, as it is deployed.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::network::{GATEWAY, next_port};
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::sandbox::LOGS;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{load_balancer, mirror_of, readiness};

capkv_lab::tests![
    a_tenants_own_ccm_keeps_its_lease,
    the_providers_rules_for_namespaces_hold,
    a_silent_or_flooding_tenant_delays_no_other
];
in_both_layouts![a_tenant_comes_pauses_rotates_and_goes];

const LEASE_NAME: &str = "cloud-controller-manager";

pub async fn opt_in(api: &Api, value: Option<&str>) -> Result<()> {
    api.within(PROVIDER_NAMESPACE)
        .patch(DEPLOYMENT, "capk-fleet", json!({ "spec": { "replicas": 1 } }))
        .await?;
    api.patch(
        CLUSTER,
        "c",
        json!({ "metadata": { "labels": { "capk.cluster.x-k8s.io/cloud-controller": value } } }),
    )
    .await
    .map(drop)
}

async fn set_kubeconfig(api: &Api, text: &str) -> Result<()> {
    api.ensure(SECRET, "c-kubeconfig", json!({})).await?;
    api.patch(SECRET, "c-kubeconfig", json!({ "stringData": { "value": text } }))
        .await
        .map(drop)
}

/// A cluster with a tenant of its own, which has not opted in yet.
async fn tenant_of(layout: &Layout) -> Result<Plane> {
    let tenant = Plane::start(&unique("tenant")).await?;
    layout.ready_cluster(json!({})).await?;
    set_kubeconfig(&layout.api, &tenant.kubeconfig_text(ADMIN_TOKEN, "default", None))
        .await
        .map(|()| tenant)
}

pub async fn until_served(tenant: &Plane, service: &str) -> Result<Value> {
    let api = tenant.api.within("default");
    api.ensure(SERVICE, service, load_balancer(json!({}))).await?;
    api.until(SERVICE, service, |service| !ingress(service).is_empty())
        .await
}

async fn until_lease_is_free(tenant: &Plane) -> Result<()> {
    tenant
        .api
        .within("kube-system")
        .until(LEASE, LEASE_NAME, |lease| lease["spec"]["holderIdentity"] == "")
        .await
        .map(drop)
}

async fn until_fleet_logs(words: &[&str]) -> Result<()> {
    eventually(|| async {
        let files = std::fs::read_dir(LOGS)?
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().contains("capk-fleet"));
        let log: String = files
            .filter_map(|file| std::fs::read_to_string(file.path()).ok())
            .collect();
        ensure!(
            log.lines()
                .any(|line| words.iter().all(|word| line.contains(word))),
            "the fleet has not logged {words:?}"
        );
        Ok(())
    })
    .await
}

async fn a_tenant_comes_pauses_rotates_and_goes(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let tenant = tenant_of(&layout).await?;
    ready_machine(api, "m").await?;
    tenant
        .api
        .create(NODE, "m", json!({ "status": readiness("True") }))
        .await?;
    opt_in(api, Some("fleet")).await?;
    let mirror = mirror_of(&until_served(&tenant, "web").await?);
    infra.until_exists(SLICE, &format!("{mirror}-ipv4-0")).await?;
    tenant
        .api
        .until(NODE, "m", |node| {
            node["status"]["addresses"][0]["type"] == "InternalIP"
        })
        .await?;

    api.patch(CLUSTER, "c", json!({ "spec": { "paused": true } }))
        .await?;
    until_lease_is_free(&tenant).await?;
    let waiting = tenant
        .api
        .within("default")
        .create(SERVICE, "later", load_balancer(json!({})))
        .await?;
    set_kubeconfig(api, &tenant.kubeconfig_text("expired", "default", None)).await?;
    api.patch(CLUSTER, "c", json!({ "spec": { "paused": false } }))
        .await?;
    until_fleet_logs(&[&format!("{}/c", api.namespace), "Unauthorized"]).await?;
    assert_eq!(infra.find(SERVICE, &mirror_of(&waiting)).await?, None);
    set_kubeconfig(api, &tenant.kubeconfig_text(ADMIN_TOKEN, "default", None)).await?;
    until_served(&tenant, "later").await?;
    if !layout.secret.is_null() {
        let good = api.get(SECRET, "infra").await?["data"].take();
        let revoked = layout
            .infra_plane
            .kubeconfig_text("expired", &infra.namespace, None);
        api.patch(
            SECRET,
            "infra",
            json!({ "stringData": { "kubeconfig": revoked } }),
        )
        .await?;
        until_fleet_logs(&[&infra.namespace, "cannot watch"]).await?;
        api.patch(SECRET, "infra", json!({ "data": good })).await?;
        until_served(&tenant, "rotated").await?;
    }

    opt_in(api, None).await?;
    until_lease_is_free(&tenant).await?;
    opt_in(api, Some("fleet")).await?;
    until_served(&tenant, "last").await?;

    // The tenant is still there, with its Services, and still no mirror comes back.
    reach(api, "controlPlaneInitialized").await?;
    api.until(KV_CLUSTER, "c", |cluster| mark(cluster, "tenant-uid").is_string())
        .await?;
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    until_lease_is_free(&tenant).await?;
    assert!(infra.list(SERVICE, "").await?.is_empty());
    Ok(())
}

async fn a_tenants_own_ccm_keeps_its_lease() -> Result<()> {
    let layout = Layout::together().await?;
    let (tenant, holder) = (tenant_of(&layout).await?, unique("own-ccm"));
    let leases = tenant.api.within("kube-system");
    leases
        .create(
            LEASE,
            LEASE_NAME,
            json!({ "spec": { "holderIdentity": holder, "leaseDurationSeconds": 3600 } }),
        )
        .await?;
    let service = tenant
        .api
        .within("default")
        .create(SERVICE, "web", load_balancer(json!({})))
        .await?;
    opt_in(&layout.api, Some("fleet")).await?;
    until_fleet_logs(&[&format!("held by {holder}")]).await?;
    assert_eq!(layout.infra.find(SERVICE, &mirror_of(&service)).await?, None);
    leases
        .patch(LEASE, LEASE_NAME, json!({ "spec": { "holderIdentity": "" } }))
        .await?;
    until_served(&tenant, "web").await.map(drop)
}

async fn the_providers_rules_for_namespaces_hold() -> Result<()> {
    let (layout, other) = (Layout::together().await?, namespace().await?);
    let (api, tenant) = (&layout.api, tenant_of(&layout).await?);
    let until_refused = async |words: &str| {
        eventually(|| async {
            let events = api.list(EVENT, "").await?;
            ensure!(
                events
                    .iter()
                    .any(|event| event["reason"] == "CloudControllerRefused"
                        && text(&event["message"]).contains(words)),
                "no refusal"
            );
            Ok(())
        })
        .await
    };
    let good = tenant.kubeconfig_text(ADMIN_TOKEN, "default", None);
    let file = json!({ "users": [{ "name": "lab", "user": { "tokenFile": "/run/lab/absent" } }] });
    set_kubeconfig(api, &merged(good.parse()?, file).to_string()).await?;
    opt_in(api, Some("fleet")).await?;
    until_refused("`tokenFile`").await?;

    api.annotate(
        KV_CLUSTER,
        "c",
        "capk.cluster.x-k8s.io/infra-namespace",
        Some(&other.namespace),
    )
    .await?;
    set_kubeconfig(api, &good).await?;
    until_refused("--allow-cross-namespace").await?;

    // As after a move that left the VMs behind.
    let elsewhere = json!({ "capk.cluster.x-k8s.io/infra-namespace": api.namespace, "capk.cluster.x-k8s.io/infra-cluster": "other" });
    api.annotate(KV_CLUSTER, "c", "cluster.x-k8s.io/managed-by", Some(""))
        .await?;
    api.patch(
        KV_CLUSTER,
        "c",
        json!({ "metadata": { "annotations": elsewhere } }),
    )
    .await?;
    until_fleet_logs(&[&format!("{}/c", api.namespace), "another infra cluster"]).await
}

async fn a_silent_or_flooding_tenant_delays_no_other() -> Result<()> {
    let (silent, flooding, quiet) = (
        Layout::together().await?,
        Layout::together().await?,
        Layout::together().await?,
    );
    let (loud, tenant) = (tenant_of(&flooding).await?, tenant_of(&quiet).await?);
    let listener = std::net::TcpListener::bind((GATEWAY, next_port()))?;
    silent.ready_cluster(json!({})).await?;
    set_kubeconfig(
        &silent.api,
        &tenant.kubeconfig_text("x", "default", Some(&listener.local_addr()?.to_string())),
    )
    .await?;
    for layout in [&silent, &flooding, &quiet] {
        opt_in(&layout.api, Some("fleet")).await?;
    }
    until_served(&loud, "web").await?;

    // Together they are more than a cache, or one answer, may hold.
    let (heavy, count) = (
        json!({ "metadata": { "annotations": { "cluster.x-k8s.io/ballast": "x".repeat(250_000) } } }),
        80,
    );
    let flood = loud.namespace("flood").await?;
    for index in 0..count {
        flood
            .create(SERVICE, &format!("s{index}"), load_balancer(heavy.clone()))
            .await?;
    }
    until_fleet_logs(&["ignoring the excess"]).await?;
    until_served(&tenant, "web").await?;
    assert!((2..count).contains(&flooding.infra.list(SERVICE, "").await?.len()));

    // A new list needs smaller pages, and what was served can still be deleted.
    opt_in(&flooding.api, None).await?;
    until_lease_is_free(&loud).await?;
    loud.api.within("default").delete(SERVICE, "web").await?;
    opt_in(&flooding.api, Some("fleet")).await?;
    loud.api.within("default").until_gone(SERVICE, "web").await?;
    opt_in(&flooding.api, None).await
}
