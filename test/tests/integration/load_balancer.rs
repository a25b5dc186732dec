use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::ccm::{Tenant, readiness};
use crate::fixtures::*;

capkv_lab::tests![
    a_mirror_follows_its_service_to_the_end,
    backends_are_the_ready_nodes,
    a_restart_collects_only_this_tenants_orphans,
    a_role_without_slices_falls_back_to_the_selector,
    other_services_are_left_or_told_why,
];

/// Makes a LoadBalancer Service, and returns it with the name that its mirror should have.
async fn expose(tenant: &Tenant, name: &str, patch: Value) -> Result<(Value, String)> {
    let service = json!({ "spec": { "type": "LoadBalancer", "ports": [{ "name": "http", "port": 80 }] } });
    let service = tenant.api.create(SERVICE, name, merged(service, patch)).await?;
    let mirror = format!("a{:.31}", uid(&service).replace('-', ""));
    Ok((service, mirror))
}

async fn until_backends(tenant: &Tenant, mirror: &str, addresses: &[&str], port: &Value) -> Result<()> {
    eventually(|| async {
        let slices = tenant.infra.list(SLICE, &format!("kubernetes.io/service-name={mirror}")).await?;
        let aimed = slices.iter().filter(|slice| items(&slice["ports"]).iter().any(|it| it["port"] == *port));
        let mut found: Vec<_> =
            aimed.flat_map(|it| items(&it["endpoints"])).map(|it| text(&it["addresses"][0])).collect();
        let mut wanted = addresses.to_vec();
        found.sort_unstable();
        wanted.sort_unstable();
        ensure!(found == wanted, "the backends are {found:?}, not {wanted:?}");
        Ok(())
    })
    .await
}

async fn a_mirror_follows_its_service_to_the_end() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let _ccm = tenant.ccm("infraLabels: {pool: blue}", "")?;
    let worker = tenant.worker("w").await?;
    let patch = json!({ "metadata": { "annotations": { MANUAL: "", "note": "x" } }, "spec": { "externalIPs": ["192.0.2.99"] } });
    let (service, mirror) = expose(&tenant, "web", patch).await?;
    let node_port = &service["spec"]["ports"][0]["nodePort"];
    let first = infra.until_exists(SERVICE, &mirror).await?;
    assert_eq!(&first["spec"]["ports"][0]["targetPort"], node_port);
    assert_eq!(first["metadata"]["labels"]["pool"], "blue");
    assert!(first["spec"]["selector"].is_null() && first["spec"]["externalIPs"].is_null());
    until_backends(&tenant, &mirror, &[&worker], node_port).await?;

    for address in ["192.0.2.1", "192.0.2.2"] {
        infra
            .patch_status(SERVICE, &mirror, json!({ "loadBalancer": { "ingress": [{ "ip": address }] } }))
            .await?;
        api.until(SERVICE, "web", |it| ingress(it) == address).await?;
    }

    let dns = json!({ "name": "dns", "port": 53, "protocol": "UDP" });
    let spec =
        json!({ "ports": [service["spec"]["ports"][0], dns], "loadBalancerSourceRanges": ["192.0.2.0/24"] });
    let edited = api
        .patch(SERVICE, "web", json!({ "metadata": { "annotations": { "note": null } }, "spec": spec }))
        .await?;
    until_backends(&tenant, &mirror, &[&worker], &edited["spec"]["ports"][1]["nodePort"]).await?;
    let second = infra.get(SERVICE, &mirror).await?;
    assert_eq!((uid(&second), &second["spec"]["ports"][0]), (uid(&first), &first["spec"]["ports"][0]));
    assert_eq!(second["spec"]["loadBalancerSourceRanges"], json!(["192.0.2.0/24"]));
    assert!(second["metadata"]["annotations"]["note"].is_null());

    api.patch(SERVICE, "web", json!({ "spec": { "type": "NodePort", "loadBalancerSourceRanges": null } }))
        .await?;
    api.until(SERVICE, "web", |it| it["metadata"]["finalizers"].is_null() && ingress(it).is_empty()).await?;
    assert_eq!(infra.find(SERVICE, &mirror).await?, None);

    api.patch(SERVICE, "web", json!({ "spec": { "type": "LoadBalancer" } })).await?;
    hold(infra, SERVICE, &mirror, true).await?;
    api.delete(SERVICE, "web").await?;
    infra.until(SERVICE, &mirror, is_deleting).await?;
    api.get(SERVICE, "web").await?;
    hold(infra, SERVICE, &mirror, false).await?;
    api.until_gone(SERVICE, "web").await?;
    infra.until_none(&[SERVICE, SLICE], "").await
}

async fn backends_are_the_ready_nodes() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "")?;
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    tenant.vm("booting", json!({})).await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    let port = &service["spec"]["ports"][0]["nodePort"];
    until_backends(&tenant, &mirror, &[&a, &b], port).await?;
    tenant.plane.api.patch_status(NODE, "a", readiness("Unknown")).await?;
    until_backends(&tenant, &mirror, &[&b], port).await?;
    tenant.infra.delete(VMI, "b").await?;
    until_backends(&tenant, &mirror, &[&tenant.address_of("b", &b).await?], port).await
}

async fn a_restart_collects_only_this_tenants_orphans() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let mut ccm = tenant.ccm("", "")?;
    let ((_, kept), (_, orphan)) =
        (expose(&tenant, "kept", json!({})).await?, expose(&tenant, "lost", json!({})).await?);
    for name in ["kept", "lost"] {
        api.until(SERVICE, name, |it| !ingress(it).is_empty()).await?;
    }
    assert!(ccm.terminate().await?.success());

    let before = infra.get(SERVICE, &kept).await?;
    let mut labels = infra.get(SERVICE, &orphan).await?["metadata"]["labels"].take();
    labels["capk.cluster.x-k8s.io/tenant-uid"] = json!("another-cluster-of-this-name");
    // Its name sorts first, so the one worker has judged it by the time the orphan goes.
    infra
        .create(
            SERVICE,
            "a-namesake",
            json!({ "metadata": { "labels": labels }, "spec": { "ports": [{ "port": 80 }] } }),
        )
        .await?;
    api.patch(SERVICE, "lost", json!({ "metadata": { "finalizers": null } })).await?;
    api.delete(SERVICE, "lost").await?;
    let _ccm = tenant.ccm("", "--concurrent-service-syncs=1")?;
    infra.until_gone(SERVICE, &orphan).await?;
    infra.get(SERVICE, "a-namesake").await?;
    assert_eq!(infra.get(SERVICE, &kept).await?, before);
    Ok(())
}

async fn a_role_without_slices_falls_back_to_the_selector() -> Result<()> {
    let tenant = Tenant::start().await?;
    let mut rules = items(&tenant.infra.get(ROLE, "ccm").await?["rules"]).to_vec();
    rules.retain(|rule| rule["resources"][0] != "endpointslices");
    tenant.infra.patch(ROLE, "ccm", json!({ "rules": rules })).await?;
    let worker = tenant.worker("w").await?;
    let ccm = tenant.ccm("", "")?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(&tenant, &mirror, &[&worker], &service["spec"]["ports"][0]["nodePort"]).await?;
    let selector = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
    assert_eq!(tenant.infra.get(SERVICE, &mirror).await?["spec"]["selector"], selector);
    until_logged(&ccm, "lacks this right on EndpointSlices").await
}

async fn other_services_are_left_or_told_why() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "--concurrent-service-syncs=1")?;
    let (classed, _) =
        expose(&tenant, "classed", json!({ "spec": { "loadBalancerClass": "example.test/other" } })).await?;
    expose(&tenant, "portless", json!({ "spec": { "allocateLoadBalancerNodePorts": false } })).await?;
    assert!(tenant.api.until_event("portless", "SyncLoadBalancerFailed").await?.contains("NodePort"));
    assert_eq!(tenant.api.get(SERVICE, "classed").await?, classed);
    assert!(tenant.infra.list(SERVICE, "").await?.is_empty());
    Ok(())
}
