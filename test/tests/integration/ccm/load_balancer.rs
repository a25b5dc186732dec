use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::sandbox;
use capkv_lab::stand_in::addresses::MANUAL;
use serde_json::json;

use crate::support::admission::plane_that_drops;
use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![
    a_mirror_follows_its_service_to_the_end,
    a_restart_collects_only_this_tenants_orphans,
    a_role_without_slices_falls_back_to_the_selector,
    other_services_are_left_or_told_why,
    every_setting_follows_and_a_deleted_mirror_returns,
    the_tenant_hears_of_refusals_and_warnings,
    an_edit_is_not_held_back_after_a_patch_that_seemed_to_fail,
    the_operators_policy_holds_on_old_and_new_mirrors,
    two_tenants_share_a_namespace_and_a_health_check_port,
    the_go_ccms_slices_and_settings_are_taken_as_they_are,
    changed_files_are_loaded_without_a_restart,
    no_mirror_is_made_for_a_service_that_cannot_keep_the_finalizer,
];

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
            .patch_status(
                SERVICE,
                &mirror,
                json!({ "loadBalancer": { "ingress": [{ "ip": address }] } }),
            )
            .await?;
        api.until(SERVICE, "web", |service| ingress(service) == address)
            .await?;
    }

    let dns = json!({ "name": "dns", "port": 53, "protocol": "UDP" });
    let spec =
        json!({ "ports": [service["spec"]["ports"][0], dns], "loadBalancerSourceRanges": ["192.0.2.0/24"] });
    let edited = api
        .patch(
            SERVICE,
            "web",
            json!({ "metadata": { "annotations": { "note": null } }, "spec": spec }),
        )
        .await?;
    until_backends(
        &tenant,
        &mirror,
        &[&worker],
        &edited["spec"]["ports"][1]["nodePort"],
    )
    .await?;
    let second = infra.get(SERVICE, &mirror).await?;
    assert_eq!(
        (uid(&second), &second["spec"]["ports"][0]),
        (uid(&first), &first["spec"]["ports"][0])
    );
    assert_eq!(
        second["spec"]["loadBalancerSourceRanges"],
        json!(["192.0.2.0/24"])
    );
    assert!(second["metadata"]["annotations"]["note"].is_null());

    api.patch(
        SERVICE,
        "web",
        json!({ "spec": { "type": "NodePort", "loadBalancerSourceRanges": null } }),
    )
    .await?;
    api.until(SERVICE, "web", |service| {
        service["metadata"]["finalizers"].is_null() && ingress(service).is_empty()
    })
    .await?;
    assert_eq!(infra.find(SERVICE, &mirror).await?, None);

    api.patch(SERVICE, "web", json!({ "spec": { "type": "LoadBalancer" } }))
        .await?;
    hold(infra, SERVICE, &mirror, true).await?;
    api.delete(SERVICE, "web").await?;
    infra.until(SERVICE, &mirror, is_deleting).await?;
    api.get(SERVICE, "web").await?;
    hold(infra, SERVICE, &mirror, false).await?;
    api.until_gone(SERVICE, "web").await?;
    infra.until_none(&[SERVICE, SLICE], "").await
}

async fn a_restart_collects_only_this_tenants_orphans() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let mut ccm = tenant.ccm("", "")?;
    let ((_, kept), (_, orphan)) = (
        expose(&tenant, "kept", json!({})).await?,
        expose(&tenant, "lost", json!({})).await?,
    );
    for name in ["kept", "lost"] {
        api.until(SERVICE, name, |service| !ingress(service).is_empty())
            .await?;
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
    api.patch(SERVICE, "lost", json!({ "metadata": { "finalizers": null } }))
        .await?;
    api.delete(SERVICE, "lost").await?;
    let _ccm = tenant.ccm("", "--concurrent-service-syncs=1")?;
    infra.until_gone(SERVICE, &orphan).await?;
    infra.get(SERVICE, "a-namesake").await?;
    assert_eq!(infra.get(SERVICE, &kept).await?, before);
    Ok(())
}

async fn a_role_without_slices_falls_back_to_the_selector() -> Result<()> {
    let tenant = Tenant::start().await?;
    tenant.use_go_role().await?;
    let worker = tenant.worker("w").await?;
    let ccm = tenant.ccm("", "")?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(
        &tenant,
        &mirror,
        &[&worker],
        &service["spec"]["ports"][0]["nodePort"],
    )
    .await?;
    let selector = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
    assert_eq!(
        tenant.infra.get(SERVICE, &mirror).await?["spec"]["selector"],
        selector
    );
    until_logged(&ccm, "mirrors select every worker VM").await
}

async fn other_services_are_left_or_told_why() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "--concurrent-service-syncs=1")?;
    let (classed, _) = expose(
        &tenant,
        "classed",
        json!({ "spec": { "loadBalancerClass": "example.test/other" } }),
    )
    .await?;
    expose(
        &tenant,
        "portless",
        json!({ "spec": { "allocateLoadBalancerNodePorts": false } }),
    )
    .await?;
    assert!(
        tenant
            .api
            .until_event("portless", "SyncLoadBalancerFailed")
            .await?
            .contains("NodePort")
    );
    assert_eq!(tenant.api.get(SERVICE, "classed").await?, classed);
    assert!(tenant.infra.list(SERVICE, "").await?.is_empty());
    Ok(())
}

async fn every_setting_follows_and_a_deleted_mirror_returns() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let _ccm = tenant.ccm("", "--concurrent-service-syncs=1")?;
    expose(
        &tenant,
        "pending",
        json!({ "metadata": { "annotations": { MANUAL: "" } } }),
    )
    .await?;
    assert!(
        api.until_event("pending", "EnsuringLoadBalancer")
            .await?
            .contains("waiting for its address")
    );
    let (_, mirror) = expose(&tenant, "web", json!({})).await?;
    api.until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    let first = infra.patch(SERVICE, &mirror, json!({ "metadata": { "annotations": { "theirs": "x" } }, "spec": { "loadBalancerIP": "192.0.2.9" } })).await?;

    let settings = json!({
        "sessionAffinity": "ClientIP",
        "sessionAffinityConfig": { "clientIP": { "timeoutSeconds": 5 } },
        "externalTrafficPolicy": "Local",
    });
    let ports = json!([
        { "name": "http", "port": 80, "protocol": "TCP", "appProtocol": "kubernetes.io/h2c" },
        { "name": "quic", "port": 80, "protocol": "UDP" },
        { "name": "sig", "port": 90, "protocol": "SCTP" },
    ]);
    api.patch(
        SERVICE,
        "web",
        json!({ "spec": merged(settings.clone(), json!({ "ports": ports })) }),
    )
    .await?;
    let second = infra
        .until(SERVICE, &mirror, |service| {
            merged(service["spec"].clone(), settings.clone()) == service["spec"]
        })
        .await?;
    for (got, wanted) in items(&second["spec"]["ports"]).iter().zip(items(&ports)) {
        assert_eq!(merged(got.clone(), wanted.clone()), *got);
    }
    assert_eq!(items(&second["spec"]["ports"]).len(), 3);
    assert_eq!(
        (uid(&second), ingress(&second), node_port(&second)),
        (uid(&first), ingress(&first), node_port(&first))
    );
    assert!(
        second["metadata"]["annotations"]["theirs"] == "x" && second["spec"]["loadBalancerIP"] == "192.0.2.9"
    );

    api.patch(
        SERVICE,
        "web",
        json!({ "spec": { "sessionAffinity": "None", "externalTrafficPolicy": "Cluster" } }),
    )
    .await?;
    infra
        .until(SERVICE, &mirror, |service| {
            service["spec"]["sessionAffinityConfig"].is_null()
                && service["spec"]["healthCheckNodePort"].is_null()
        })
        .await?;
    let by_name = json!({ "loadBalancer": { "ingress": [{ "hostname": "lb.example.test" }] } });
    infra.patch_status(SERVICE, &mirror, by_name.clone()).await?;
    api.until(SERVICE, "web", |service| service["status"] == by_name)
        .await?;
    infra.delete(SERVICE, &mirror).await?;
    let third = infra
        .until(SERVICE, &mirror, |service| {
            uid(service) != uid(&first) && !ingress(service).is_empty()
        })
        .await?;
    api.until(SERVICE, "web", |service| ingress(service) == ingress(&third))
        .await
        .map(drop)
}

async fn an_edit_is_not_held_back_after_a_patch_that_seemed_to_fail() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let _ccm = tenant.ccm("", "")?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    api.until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    let set_port = async |port: u16| {
        let ports = json!([{ "name": "http", "port": port, "nodePort": node_port(&service) }]);
        api.patch(SERVICE, "web", json!({ "spec": { "ports": ports } }))
            .await
    };
    let until_port = |port: u16| {
        infra.until(SERVICE, &mirror, move |service| {
            service["spec"]["ports"][0]["port"] == port
        })
    };
    let original = until_port(80).await?;
    let start = std::time::Instant::now();
    set_port(81).await?;
    until_port(81).await?;

    // To the CCM, a refused patch that someone else applies is the same as one whose reply is lost.
    let shipped = infra.get(ROLE, "ccm").await?["rules"].take();
    let read_only = json!([{ "apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"] }]);
    infra.patch(ROLE, "ccm", json!({ "rules": read_only })).await?;
    set_port(80).await?;
    api.until_event("web", "SyncLoadBalancerFailed").await?;
    infra
        .patch(
            SERVICE,
            &mirror,
            json!({ "spec": { "ports": original["spec"]["ports"] } }),
        )
        .await?;
    set_port(81).await?;
    infra.patch(ROLE, "ccm", json!({ "rules": shipped })).await?;
    until_port(81).await?;
    assert!(
        start.elapsed().as_secs() < 30,
        "the edit was taken for a repeated patch"
    );
    Ok(())
}

async fn the_tenant_hears_of_refusals_and_warnings() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let _ccm = tenant.ccm("", "")?;
    let none = json!({ "services.loadbalancers": "0" });
    infra
        .create(QUOTA, "none", json!({ "spec": { "hard": none } }))
        .await?;
    infra
        .patch_status(QUOTA, "none", json!({ "hard": none, "used": none }))
        .await?;
    let (_, mirror) = expose(&tenant, "web", json!({})).await?;
    assert!(
        api.until_event("web", "SyncLoadBalancerFailed")
            .await?
            .contains("quota")
    );
    infra.delete(QUOTA, "none").await?;
    let made = infra
        .until(SERVICE, &mirror, |service| !ingress(service).is_empty())
        .await?;
    api.until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await?;
    api.until_event("web", "UnAvailableLoadBalancer").await?;

    let about = json!({ "kind": "Service", "namespace": infra.namespace, "name": mirror, "uid": uid(&made) });
    let warning = json!({ "involvedObject": about, "type": "Warning", "reason": "AllocationFailed", "message": "no available IPs" });
    let before_the_start = json!({ "message": "long past", "lastTimestamp": "2020-01-01T00:00:00Z" });
    infra
        .create(EVENT, "past", merged(warning.clone(), before_the_start))
        .await?;
    infra.create(EVENT, "warning", warning).await?;
    assert_eq!(
        api.until_event("web", "InfraWarning").await?,
        "AllocationFailed: no available IPs"
    );
    Ok(())
}

async fn the_operators_policy_holds_on_old_and_new_mirrors() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let asked = json!({ "metadata": { "annotations": { "lb/pool": "gold", "lb/ips": "x", "lb/note": "x", "other": "x" } } });
    let mut ccm = tenant.ccm("", "")?;
    let (_, old) = expose(&tenant, "old", asked.clone()).await?;
    let before = infra
        .until(SERVICE, &old, |service| !ingress(service).is_empty())
        .await?;
    ccm.terminate().await?;

    let policy = "infraAnnotations: {lb/pool: tin}\nloadBalancer:\n  allowedAnnotations: [lb/*]\n  deniedAnnotations: [lb/ips]\n  \
                  classes: {example.test/fast: example.test/metal}\n  readableNames: true\n  maxMirrors: 2\n";
    let _ccm = tenant.ccm(policy, "")?;
    let classed = |class| merged(asked.clone(), json!({ "spec": { "loadBalancerClass": class } }));
    let (foreign, _) = expose(&tenant, "foreign", classed("example.test/other")).await?;
    expose(&tenant, "new", classed("example.test/fast")).await?;
    api.until(SERVICE, "new", |service| !ingress(service).is_empty())
        .await?;
    let kept = infra
        .until(SERVICE, &old, |service| {
            service["metadata"]["annotations"]["lb/pool"] == "tin"
        })
        .await?;
    let new = infra
        .list(SERVICE, "cluster.x-k8s.io/tenant-service-name=new")
        .await?
        .remove(0);
    assert!(
        name(&new).starts_with("c-default-new-") && new["spec"]["loadBalancerClass"] == "example.test/metal"
    );
    assert_eq!((uid(&kept), ingress(&kept)), (uid(&before), ingress(&before)));
    for mirror in [kept, new] {
        let annotations = merged(
            mirror["metadata"]["annotations"].clone(),
            json!({ "capk.cluster.x-k8s.io/copied": null }),
        );
        assert_eq!(annotations, json!({ "lb/pool": "tin", "lb/note": "x" }));
    }

    expose(&tenant, "third", json!({})).await?;
    assert!(
        api.until_event("third", "SyncLoadBalancerFailed")
            .await?
            .contains("limit of 2")
    );
    api.delete(SERVICE, "new").await?;
    api.until_gone(SERVICE, "new").await?;
    api.until(SERVICE, "third", |service| !ingress(service).is_empty())
        .await?;
    assert_eq!(
        (
            api.get(SERVICE, "foreign").await?,
            infra.list(SERVICE, "").await?.len()
        ),
        (foreign, 2)
    );
    Ok(())
}

async fn two_tenants_share_a_namespace_and_a_health_check_port() -> Result<()> {
    let (first, other) = (Tenant::start().await?, Tenant::start().await?);
    let second = Tenant {
        infra: first.infra.clone(),
        infra_kubeconfig: first.infra_kubeconfig.clone(),
        ..other
    };
    let _ccms = (first.ccm("", "")?, second.ccm("", "--cluster-name=d")?);
    let (a, b) = (
        first.worker("a").await?,
        second.vm("b", json!({ "labels": { CLUSTER_NAME: "d" } })).await?,
    );
    second
        .plane
        .api
        .create(NODE, "b", json!({ "status": readiness("True") }))
        .await?;
    let mut mirrors = Vec::new();
    for (tenant, node, address) in [(&first, "a", &a), (&second, "b", &b)] {
        let (service, mirror) = expose(
            tenant,
            "web",
            json!({ "spec": { "externalTrafficPolicy": "Local", "healthCheckNodePort": 30001 } }),
        )
        .await?;
        tenant
            .place_pods("web", &[("10.0.0.1", Some(node), true)])
            .await?;
        until_backends(tenant, &mirror, &[address], node_port(&service)).await?;
        mirrors.push((service, mirror));
    }
    second.api.delete(SERVICE, "web").await?;
    second.api.until_gone(SERVICE, "web").await?;
    assert_eq!(
        first
            .infra
            .list(SERVICE, "")
            .await?
            .iter()
            .map(name)
            .collect::<Vec<_>>(),
        [&mirrors[0].1]
    );
    until_backends(&first, &mirrors[0].1, &[&a], node_port(&mirrors[0].0)).await
}

async fn the_go_ccms_slices_and_settings_are_taken_as_they_are() -> Result<()> {
    let tenant = Tenant::start().await?;
    let Tenant { api, infra, .. } = &tenant;
    let worker = tenant.worker("w").await?;
    let (service, mirror) = expose(
        &tenant,
        "web",
        json!({ "spec": { "loadBalancerIP": "192.0.2.2" } }),
    )
    .await?;
    let before = tenant
        .go_mirror(
            &service,
            json!({ "spec": { "selector": null, "loadBalancerIP": "192.0.2.1" } }),
        )
        .await?;
    let labels = json!({ "kubernetes.io/service-name": mirror, "endpointslice.kubernetes.io/managed-by": "kubevirt-eps-controller" });
    let slice = json!({ "metadata": { "labels": merged(labels, before["metadata"]["labels"].clone()) }, "addressType": "IPv4", "endpoints": [{ "addresses": [worker] }] });
    infra.create(SLICE, "by-go", slice).await?;
    let slices = infra.identities(&[SLICE]).await?;

    let _ccm = tenant.ccm("loadBalancer: {enableEPSController: true}", "")?;
    assert!(
        api.until_event("web", "SettingsHeldBack")
            .await?
            .contains("loadBalancerIP")
    );
    until_backends(&tenant, &mirror, &[&worker], node_port(&service)).await?;
    assert_eq!(
        (
            infra.get(SERVICE, &mirror).await?["spec"].take(),
            infra.identities(&[SLICE]).await?
        ),
        (before["spec"].clone(), slices)
    );
    api.patch(
        SERVICE,
        "web",
        json!({ "spec": { "loadBalancerIP": "192.0.2.3" } }),
    )
    .await?;
    infra
        .until(SERVICE, &mirror, |service| {
            service["spec"]["loadBalancerIP"] == "192.0.2.3"
        })
        .await
        .map(drop)
}

async fn changed_files_are_loaded_without_a_restart() -> Result<()> {
    let tenant = Tenant::start().await?;
    let good = std::fs::read_to_string(&tenant.infra_kubeconfig)?;
    std::fs::write(
        &tenant.infra_kubeconfig,
        management()
            .await?
            .kubeconfig_text("expired", &tenant.infra.namespace, None),
    )?;
    let file = sandbox::write(
        &unique("tenant-kubeconfig"),
        tenant.plane.kubeconfig_text("expired", "default", None),
    )?;
    let ccm = tenant.ccm(
        "instanceV2: {}",
        &format!("--kubeconfig={file} --leader-elect-lease-duration=1h"),
    )?;
    until_logged(&ccm, "did you mean instancesV2?").await?;
    until_logged(&ccm, "waiting for the lease").await?;
    std::fs::write(&file, tenant.plane.kubeconfig_text(ADMIN_TOKEN, "default", None))?;
    until_logged(&ccm, "cannot watch").await?;
    std::fs::write(&tenant.infra_kubeconfig, "half written: [")?;
    until_logged(&ccm, "keeping the previous configuration").await?;
    std::fs::write(
        &tenant.infra_kubeconfig,
        management().await?.kubeconfig_text("line\n", "default", None),
    )?;
    until_logged(&ccm, "line break").await?;
    std::fs::write(&tenant.infra_kubeconfig, good)?;
    expose(&tenant, "web", json!({})).await?;
    tenant
        .api
        .until(SERVICE, "web", |service| !ingress(service).is_empty())
        .await
        .map(drop)
}

async fn no_mirror_is_made_for_a_service_that_cannot_keep_the_finalizer() -> Result<()> {
    let sample = json!({ "spec": { "clusterIP": "None" } });
    let plane = plane_that_drops(SERVICE, sample, "/metadata/finalizers", json!(["example.com/a"])).await?;
    let tenant = Tenant::of(plane, management().await?).await?;
    let _ccm = tenant.ccm("", "")?;
    let (_, mirror) = expose(&tenant, "web", json!({})).await?;
    let message = tenant.api.until_event("web", "SyncLoadBalancerFailed").await?;
    assert!(message.contains("dropped the finalizer"), "{message}");
    assert_eq!(tenant.infra.find(SERVICE, &mirror).await?, None);
    Ok(())
}
