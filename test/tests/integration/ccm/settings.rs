//! What a mirror takes from its Service and from the operator, and what the Service takes back.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::stand_in::addresses::MANUAL;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![
    source_ranges_in_an_annotation_are_enforced,
    a_mirror_has_the_families_that_both_clusters_have,
    the_operator_sets_the_traffic_policy_the_ip_mode_and_the_copying_of_conditions,
    mirrors_that_share_an_address_keep_equal_selectors,
    a_corrected_cluster_name_repairs_the_mirrors,
];

async fn source_ranges_in_an_annotation_are_enforced() -> Result<()> {
    const RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("loadBalancer: {allowedAnnotations: []}", "")?;
    let annotations = json!({ RANGES: "192.0.2.0/24, 198.51.100.0/24" });
    let (_, mirror) = expose(
        &tenant,
        "web",
        json!({ "metadata": { "annotations": annotations } }),
    )
    .await?;
    let ranges = |mirror: &Value| mirror["spec"]["loadBalancerSourceRanges"].clone();
    assert_eq!(
        ranges(&tenant.infra.until_exists(SERVICE, &mirror).await?),
        json!(["192.0.2.0/24", "198.51.100.0/24"])
    );
    tenant.api.annotate(SERVICE, "web", RANGES, None).await?;
    tenant
        .infra
        .until(SERVICE, &mirror, |mirror| ranges(mirror).is_null())
        .await
        .map(drop)
}

async fn a_mirror_has_the_families_that_both_clusters_have() -> Result<()> {
    let families = async |tenant: &Tenant, name: &str, spec: Value| {
        let (_, mirror) = expose(tenant, name, json!({ "spec": spec })).await?;
        anyhow::Ok((
            tenant.infra.until_exists(SERVICE, &mirror).await?["spec"]["ipFamilies"].take(),
            mirror,
        ))
    };
    let both = || json!({ "ipFamilyPolicy": "RequireDualStack", "ipFamilies": ["IPv6", "IPv4"] });
    let on_ipv4 = Tenant::of(
        Plane::start_dual_stack(&unique("tenant")).await?,
        management().await?,
    )
    .await?;
    let mut ccm = on_ipv4.ccm("", "")?;
    let (given, mirror) = families(&on_ipv4, "web", both()).await?;
    assert_eq!(given, json!(["IPv4"]));
    expose(&on_ipv4, "six", json!({ "spec": { "ipFamilies": ["IPv6"] } })).await?;
    assert!(
        on_ipv4
            .api
            .until_event("six", "SyncLoadBalancerFailed")
            .await?
            .contains("IPv6")
    );
    ccm.terminate().await?;

    let infra = Plane::start_dual_stack(&unique("infra")).await?;
    infra.install(&KUBEVIRT).await?;
    let dual = Tenant::of(on_ipv4.plane, &infra).await?;
    let status = json!({ "phase": "Running", "interfaces": [{ "name": "default", "ipAddresses": ["192.0.2.7", "2001:db8::7"] }] });
    let vmi = json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": vm_spec()["template"]["spec"], "status": status });
    dual.infra.create(VMI, "w", vmi).await?;
    // In the oldest form of the cloud-config, which holds the kubeconfig itself.
    let inline = Tenant {
        infra_kubeconfig: format!("|\n  {}", std::fs::read_to_string(&dual.infra_kubeconfig)?),
        ..dual
    };
    let _ccm = inline.ccm("", "")?;
    for (family, address) in [("ipv4", "192.0.2.7"), ("ipv6", "2001:db8::7")] {
        let slice = inline
            .infra
            .until_exists(SLICE, &format!("{mirror}-{family}-0"))
            .await?;
        assert_eq!(slice["endpoints"][0]["addresses"], json!([address]));
    }
    assert_eq!(
        inline.infra.get(SERVICE, &mirror).await?["spec"]["ipFamilies"],
        json!(["IPv6", "IPv4"])
    );

    let ipv4 = Tenant::start_in(&infra).await?;
    let _ccm = ipv4.ccm("", "")?;
    assert_eq!(
        families(&ipv4, "web", json!({ "ipFamilyPolicy": "PreferDualStack" }))
            .await?
            .0,
        json!(["IPv4"])
    );
    Ok(())
}

async fn the_operator_sets_the_traffic_policy_the_ip_mode_and_the_copying_of_conditions() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let local = json!({ "metadata": { "annotations": { MANUAL: "" } }, "spec": { "externalTrafficPolicy": "Local" } });
    let (service, mirror) = expose(&tenant, "web", local).await?;
    tenant
        .go_mirror(&service, json!({ "spec": { "externalTrafficPolicy": "Local" } }))
        .await?;
    let stated = |kind: &str, message: &str| json!({ "type": kind, "status": "False", "reason": "NoPool", "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z" });
    api.patch_status(
        SERVICE,
        "web",
        json!({ "conditions": [stated("Own", "the tenant's")] }),
    )
    .await?;
    infra
        .patch_status(
            SERVICE,
            &mirror,
            json!({ "conditions": [stated("cilium.io/IPAMRequestSatisfied", "no pool")] }),
        )
        .await?;

    let _ccm = tenant.ccm(
        "loadBalancer: {externalTrafficPolicy: Cluster, ipMode: Proxy, copyConditions: true}",
        "",
    )?;
    let published = api
        .until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    assert_eq!(
        published["status"]["loadBalancer"]["ingress"][0]["ipMode"],
        "Proxy"
    );
    let copied = stated("cilium.io/IPAMRequestSatisfied", "In the infra cluster: no pool");
    assert_eq!(
        published["status"]["conditions"],
        json!([stated("Own", "the tenant's"), copied])
    );
    assert_eq!(
        infra.get(SERVICE, &mirror).await?["spec"]["externalTrafficPolicy"],
        "Cluster"
    );
    infra
        .patch_status(SERVICE, &mirror, json!({ "conditions": null }))
        .await?;
    api.until(SERVICE, "web", |service| {
        service["status"]["conditions"] == json!([stated("Own", "the tenant's")])
    })
    .await
    .map(drop)
}

async fn mirrors_that_share_an_address_keep_equal_selectors() -> Result<()> {
    let tenant = Tenant::start().await?;
    tenant.worker("w").await?;
    let sharing = |key: &str| json!({ "metadata": { "annotations": { "metallb.io/allow-shared-ip": key } }, "spec": { "externalTrafficPolicy": "Local" } });
    let (service, old) = expose(&tenant, "old", sharing("a")).await?;
    let selector = tenant.go_mirror(&service, sharing("a")).await?["spec"]["selector"].take();
    let _ccm = tenant.ccm("", "")?;
    let (_, new) = expose(&tenant, "new", sharing("a")).await?;
    let cilium = json!({ "metadata": { "annotations": { "lbipam.cilium.io/sharing-key": "c" } }, "spec": { "externalTrafficPolicy": "Local" } });
    let (_, cilium) = expose(&tenant, "cilium", cilium).await?;
    assert_eq!(
        tenant.infra.until(SERVICE, &cilium, |_| true).await?["spec"]["selector"],
        selector
    );
    let (service, alone) = expose(&tenant, "alone", sharing("b")).await?;
    until_slice(&tenant, &alone, |slice| {
        slice["ports"][0]["port"] == *node_port(&service)
    })
    .await?;
    for (mirror, expected) in [(&new, &selector), (&old, &selector), (&alone, &Value::Null)] {
        tenant
            .infra
            .until(SERVICE, mirror, |mirror| {
                mirror["spec"]["selector"] == *expected && mark(mirror, "copied").is_string()
            })
            .await?;
    }
    Ok(())
}

async fn a_corrected_cluster_name_repairs_the_mirrors() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let worker = tenant.worker("w").await?;
    let named = |cluster: &str| json!({ "metadata": { "labels": { CLUSTER_NAME: cluster } }, "spec": { "selector": { CLUSTER_NAME: cluster } } });
    let mut made = Vec::new();
    for (service, cluster) in [
        ("web", "kubernetes"),
        ("gone", "kubernetes"),
        ("copy", "original"),
    ] {
        let (service, _) = expose(&tenant, service, json!({})).await?;
        let mirror = tenant.go_mirror(&service, named(cluster)).await?;
        api.patch_status(SERVICE, name(&service), mirror["status"].clone())
            .await?;
        made.push((service, mirror));
    }
    api.delete(SERVICE, "gone").await?;

    let _ccm = tenant.ccm("", "")?;
    let (service, before) = &made[0];
    until_backends(&tenant, name(before), &[&worker], node_port(service)).await?;
    let after = infra
        .until(SERVICE, name(before), |mirror| {
            mirror["spec"]["selector"].is_null()
        })
        .await?;
    assert_eq!((uid(&after), ingress(&after)), (uid(before), ingress(before)));
    assert_eq!(after["metadata"]["labels"][CLUSTER_NAME], "c");
    infra.until_gone(SERVICE, name(&made[1].1)).await?;
    // A tenant that was restored under another name has the same UIDs as its original.
    assert!(
        api.until_event("copy", "SyncLoadBalancerFailed")
            .await?
            .contains("not this cluster's")
    );
    assert_eq!(
        infra.get(SERVICE, name(&made[2].1)).await?["metadata"]["labels"][CLUSTER_NAME],
        "original"
    );
    Ok(())
}
