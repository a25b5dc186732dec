//! More than fits, given to programs that may take no more than their Deployments allow.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::Daemon;
use capkv_lab::wait::eventually;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Map, Value, json};

use crate::support::capped::*;
use crate::support::fixtures::*;
use crate::support::fleet::Fleet;
use crate::support::tenant::{Tenant, add_large_slices, expose, load_balancer, until_event, until_slice};

capkv_lab::tests![
    large_objects_of_one_namespace_leave_room_for_the_rest,
    a_tenant_and_its_infra_cluster_fill_their_caches_in_the_provider,
    a_tenant_fills_its_caches_in_its_own_ccm,
    a_tenant_fills_its_caches_in_a_fleet,
];

/// Little text that takes much memory: about 160 bytes for each.
fn short_labels(count: usize) -> Value {
    Map::from_iter((0..count).map(|index| (format!("{index:x}"), json!("")))).into()
}

/// Makes objects whose names sort last. Their labels come once the API server has stopped tracking their fields, which
/// would make each ten times as slow to write and to read.
async fn fill(api: &Api, kind: Kind, count: usize, mut object: Value) -> Result<()> {
    let labels = json!({ "metadata": { "labels": object["metadata"]["labels"].take() } });
    let create = async |index| {
        let name = format!("z-{index}");
        api.create(kind, &name, object.clone()).await?;
        if labels["metadata"]["labels"].is_object() {
            api.patch(kind, &name, json!({ "metadata": { "managedFields": [{}] } }))
                .await?;
            api.patch(kind, &name, labels.clone()).await?;
        }
        Ok(())
    };
    stream::iter(0..count)
        .map(create)
        .buffer_unordered(4)
        .try_collect()
        .await
}

/// Waits for the warning that a cache of this kind is full.
async fn until_full(program: &Daemon, kind: &str, mebibytes: u32) -> Result<()> {
    until_logged(program, &format!("{kind}s exceed the limit of {mebibytes} MiB")).await
}

/// The cap is a quarter of the shipped one, so that the lab need not store four times as much to pass it.
async fn large_objects_of_one_namespace_leave_room_for_the_rest() -> Result<()> {
    let (plane, _stand_ins) = start_unattended("large").await?;
    let (hog, healthy) = (plane.namespace("hog").await?, plane.namespace("healthy").await?);
    let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/tenant-service-name": "web" });
    let metadata = json!({ "labels": labels, "annotations": { "a": "x".repeat(250_000) } });
    fill(
        &hog,
        SERVICE,
        240,
        json!({ "metadata": metadata, "spec": { "ports": [{ "port": 80 }] } }),
    )
    .await?;
    let vm = json!({ "virtualMachineTemplate": { "spec": { "a": "x".repeat(1_400_000) } } });
    fill(
        &hog,
        KV_MACHINE_TEMPLATE,
        40,
        json!({ "spec": { "template": { "spec": vm } } }),
    )
    .await?;
    fill(
        &hog,
        CLUSTER,
        6,
        json!({ "metadata": { "labels": short_labels(40_000) }, "spec": { "paused": true } }),
    )
    .await?;

    let mut provider = capped_provider(&plane, shipped_limit("provider")? / 4, "").await?;
    until_logged(&provider, "skipping a large object").await?;
    until_logged(&provider, "started").await?;
    ready_cluster(&healthy, json!({})).await?;
    ready_machine(&healthy, "m").await?;
    assert!(provider.terminate().await?.success());
    Ok(())
}

async fn a_tenant_and_its_infra_cluster_fill_their_caches_in_the_provider() -> Result<()> {
    let ((plane, _stand_ins), other) = tokio::try_join!(start_unattended("filled"), Plane::start("filling"))?;
    let [first, second] = [plane.namespace("first").await?, plane.namespace("second").await?];
    let taints = Vec::from_iter(
        (0..20_000).map(|index| json!({ "key": format!("{index:x}"), "effect": "NoSchedule" })),
    );
    fill(
        &other.api,
        NODE,
        2,
        json!({ "metadata": { "labels": short_labels(100_000) }, "spec": { "taints": taints } }),
    )
    .await?;
    let labels = merged(short_labels(50_000), json!({ CLUSTER_NAME: "c" }));
    let service = json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 80 }] } });
    fill(&other.api.within("default"), SERVICE, 11, service).await?;
    let kubeconfig = other.kubeconfig_text(ADMIN_TOKEN, "default", None);
    let mut provider = capped_provider(&plane, shipped_limit("provider")?, "").await?;

    first.create_secret("infra", "kubeconfig", &kubeconfig).await?;
    cluster(
        &first,
        json!({ "spec": { "infraClusterSecretRef": { "name": "infra" } } }),
    )
    .await?;
    let refused = first
        .until_reason(KV_CLUSTER, "c", "InfraClusterUnreachable")
        .await?;
    assert_explains(&refused, "Services exceed the limit of 64 MiB");

    // The provider keeps no labels or taints of Nodes.
    other.api.create(NODE, "m", json!({})).await?;
    second.create_secret("c-kubeconfig", "value", kubeconfig).await?;
    ready_cluster(&second, json!({})).await?;
    ready_machine(&second, "m").await?;
    other
        .api
        .until(NODE, "m", |node| node["spec"]["providerID"] == "kubevirt://m")
        .await?;
    assert!(provider.terminate().await?.success());
    Ok(())
}

async fn a_tenant_fills_its_caches_in_its_own_ccm() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (address, (_, mirror)) = (
        tenant.worker("worker").await?,
        expose(&tenant, "web", json!({})).await?,
    );
    fill(
        &tenant.plane.api,
        NODE,
        11,
        json!({ "metadata": { "labels": short_labels(50_000) } }),
    )
    .await?;
    let of_another_class = json!({ "metadata": { "labels": short_labels(50_000) }, "spec": { "loadBalancerClass": "a.test/b" } });
    fill(&tenant.api, SERVICE, 11, load_balancer(of_another_class)).await?;
    let mut ccm = ccm_at_its_limit(&tenant, "")?;
    until_full(&ccm, "Node", 64).await?;
    until_full(&ccm, "Service", 64).await?;
    until_slice(&tenant, &mirror, |slice| {
        slice["endpoints"][0]["addresses"][0] == address
    })
    .await?;
    let peak = ccm.usage()?.0;
    assert!(peak < 2.0 * 128.0, "two budgets of 64 MiB took {peak} MiB");
    assert!(ccm.terminate().await?.success());
    Ok(())
}

async fn a_tenant_fills_its_caches_in_a_fleet() -> Result<()> {
    let (
        Fleet {
            api,
            tenant,
            arguments,
        },
        _management,
    ) = Fleet::prepare().await?;
    let mut fleet = Daemon::start(
        &unique("capped"),
        &mut capped_at(shipped_limit("fleet")?, "capkv-ccm", &arguments),
    )?;
    let services = tenant.api.within("default");
    services.create(SERVICE, "web", load_balancer(json!({}))).await?;
    let slice = eventually(async || api.list(SLICE, CLUSTER_NAME).await?.pop().context("no slice")).await?;

    let local = json!({ "spec": { "externalTrafficPolicy": "Local" } });
    services.create(SERVICE, "local", load_balancer(local)).await?;
    add_large_slices(&services, 50).await?;
    until_event(&services, "local", "EndpointSlices exceed the limit of 16 MiB").await?;

    let heavy = |labels: Value| json!({ "metadata": { "labels": merged(short_labels(50_000), labels) } });
    fill(&tenant.api, NODE, 4, heavy(json!({}))).await?;
    until_full(&fleet, "Node", 16).await?;
    let of_another_class = json!({ "spec": { "loadBalancerClass": "a.test/b" } });
    fill(
        &services,
        SERVICE,
        4,
        load_balancer(merged(heavy(json!({})), of_another_class)),
    )
    .await?;
    until_full(&fleet, "Service", 16).await?;
    let as_mirror = heavy(json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/tenant-service-name": "other" }));
    fill(
        &api,
        SERVICE,
        7,
        merged(as_mirror, json!({ "spec": { "ports": [{ "port": 80 }] } })),
    )
    .await?;
    until_full(&fleet, "Service", 32).await?;
    let as_slice = heavy(merged(
        slice["metadata"]["labels"].clone(),
        json!({ "kubernetes.io/service-name": "other" }),
    ));
    fill(
        &api,
        SLICE,
        12,
        merged(as_slice, json!({ "addressType": "IPv4" })),
    )
    .await?;
    until_full(&fleet, "EndpointSlice", 64).await?;
    assert!(fleet.terminate().await?.success());
    Ok(())
}
