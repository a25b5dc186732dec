//! Which VMs a mirror's EndpointSlices list.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::process::Signal;
use capkv_lab::stand_in::kubevirt::steer::{self, Command, Migration};
use capkv_lab::{launcher, vm_specs};
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::*;

capkv_lab::tests![
    backends_outlast_the_tenants_api_server,
    local_traffic_goes_only_to_vms_with_a_ready_pod,
    backends_are_the_ready_nodes,
    the_control_plane_serves_until_a_worker_can,
    a_chosen_network_gives_the_backends_or_a_third_party_does,
    backends_follow_their_vms_while_nobody_holds_the_lease,
    a_vm_that_is_away_as_an_outage_begins_returns_during_it,
    a_ccm_that_cannot_see_the_leader_gives_way_to_it,
    a_vm_that_is_not_ready_leaves_if_another_can_serve,
    a_backend_that_is_going_keeps_its_connections,
    the_last_slice_stays_and_a_deleted_one_has_its_mirror_touched,
    a_backend_is_its_launcher_pod_and_moves_at_the_handover,
    a_node_with_a_foreign_provider_id_or_an_unlabelled_vm_serves,
];

async fn backends_outlast_the_tenants_api_server() -> Result<()> {
    let mut tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "--leader-elect=false")?;
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(&tenant, &mirror, &[&a, &b], node_port(&service)).await?;
    tenant.plane.api_server.signal(capkv_lab::process::Signal::KILL)?;
    tenant.plane.api_server.ended_soon().await?;
    tenant.infra.delete(VMI, "b").await?;
    until_backends(
        &tenant,
        &mirror,
        &[&a, &tenant.address_of("b", &b).await?],
        node_port(&service),
    )
    .await
}

async fn local_traffic_goes_only_to_vms_with_a_ready_pod() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "")?;
    let (a, b, c) = (
        tenant.worker("a").await?,
        tenant.worker("b").await?,
        tenant.worker("c").await?,
    );
    tenant
        .vm("neighbours", json!({ "labels": { CLUSTER_NAME: "other" } }))
        .await?;
    let (service, mirror) = expose(
        &tenant,
        "web",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    for (pods, backends) in [
        (
            vec![("10.0.0.1", Some("a"), true), ("10.0.0.2", Some("b"), false)],
            vec![a.as_str()],
        ),
        (vec![("10.0.0.1", Some("a"), false)], vec![]),
        // As a Cilium Gateway has it.
        (vec![("192.192.192.192", None, true)], vec![&a, &b, &c]),
    ] {
        tenant.place_pods("web", &pods).await?;
        until_backends(&tenant, &mirror, &backends, node_port(&service)).await?;
    }
    tenant.api.patch(SLICE, "web", json!({ "endpoints": [] })).await?;
    until_backends(&tenant, &mirror, &[], node_port(&service)).await?;
    let gateway = json!({ "metadata": { "labels": { "io.cilium.gateway/owning-gateway": "g" } } });
    let (service, mirror) = expose(
        &tenant,
        "gateway",
        merged(gateway, json!({ "spec": { "externalTrafficPolicy": "Local" } })),
    )
    .await?;
    until_backends(&tenant, &mirror, &[&a, &b, &c], node_port(&service)).await
}

async fn backends_are_the_ready_nodes() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "")?;
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    tenant.vm("booting", json!({})).await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    let port = &service["spec"]["ports"][0]["nodePort"];
    until_backends(&tenant, &mirror, &[&a, &b], port).await?;
    tenant
        .plane
        .api
        .patch_status(NODE, "a", readiness("Unknown"))
        .await?;
    until_backends(&tenant, &mirror, &[&b], port).await?;
    tenant.infra.delete(VMI, "b").await?;
    until_backends(&tenant, &mirror, &[&tenant.address_of("b", &b).await?], port).await
}

async fn the_control_plane_serves_until_a_worker_can() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, _ccm) = (&tenant.plane.api, tenant.ccm("", "")?);
    let first = tenant.vm("cp", json!({})).await?;
    let labels = json!({ "node-role.kubernetes.io/control-plane": "", "node.kubernetes.io/exclude-from-external-load-balancers": "" });
    nodes
        .create(
            NODE,
            "cp",
            json!({ "metadata": { "labels": labels }, "status": readiness("True") }),
        )
        .await?;
    let worker = tenant.vm("w", json!({})).await?;
    nodes
        .create(NODE, "w", json!({ "status": readiness("False") }))
        .await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(&tenant, &mirror, &[&first], node_port(&service)).await?;
    nodes.patch_status(NODE, "w", readiness("True")).await?;
    until_backends(&tenant, &mirror, &[&worker], node_port(&service)).await?;

    // Neither a quiet guest agent nor an edit that cannot be mirrored costs it its backends.
    steer::report(&tenant.infra, "w", json!({ "interfaces": [] })).await?;
    let ports = json!([service["spec"]["ports"][0], { "name": "new", "port": 81 }]);
    tenant
        .api
        .patch(
            SERVICE,
            "web",
            json!({ "spec": { "allocateLoadBalancerNodePorts": false, "ports": ports } }),
        )
        .await?;
    tenant.api.until_event("web", "SyncLoadBalancerFailed").await?;
    let second = tenant.worker("second").await?;
    until_backends(&tenant, &mirror, &[&worker, &second], node_port(&service)).await?;
    let doomed = json!({ "spec": { "taints": [{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }] } });
    nodes.patch(NODE, "w", doomed).await?;
    until_backends(&tenant, &mirror, &[&second], node_port(&service)).await
}

async fn a_chosen_network_gives_the_backends_or_a_third_party_does() -> Result<()> {
    let tenant = Tenant::start().await?;
    let mut ccm = tenant.ccm("loadBalancer: {network: lan, backendCIDRs: [192.0.2.0/24]}", "")?;
    for (vm, address) in [("a", "192.0.2.7"), ("b", "203.0.113.7")] {
        tenant.worker(vm).await?;
        let mut interfaces = items(&tenant.infra.get(VMI, vm).await?["status"]["interfaces"]).to_vec();
        interfaces.push(json!({ "name": "lan", "ipAddresses": ["2001:db8::7", address], "infoSource": "domain, guest-agent" }));
        steer::report(&tenant.infra, vm, json!({ "interfaces": interfaces })).await?;
    }
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(&tenant, &mirror, &["192.0.2.7"], node_port(&service)).await?;
    ccm.terminate().await?;

    let _ccm = tenant.ccm("loadBalancer: {selectorless: true}", "")?;
    let (service, mirror) = expose(&tenant, "theirs", json!({})).await?;
    tenant
        .api
        .until(SERVICE, "theirs", |service| !ingress(service).is_empty())
        .await?;
    assert!(tenant.infra.get(SERVICE, &mirror).await?["spec"]["selector"].is_null());
    until_backends(&tenant, &mirror, &[], node_port(&service)).await
}

async fn backends_follow_their_vms_while_nobody_holds_the_lease() -> Result<()> {
    let mut tenant = Tenant::start().await?;
    let timing =
        "--leader-elect-lease-duration=6s --leader-elect-renew-deadline=4s --leader-elect-retry-period=1s";
    let ccm = tenant.ccm("", timing)?;
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    let idle = tenant.worker("without-pod").await?;
    let (service, mirror) = expose(
        &tenant,
        "web",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    let port = node_port(&service);
    tenant
        .place_pods(
            "web",
            &[("10.0.0.1", Some("a"), true), ("10.0.0.2", Some("b"), true)],
        )
        .await?;
    until_backends(&tenant, &mirror, &[&a, &b], port).await?;

    tenant.plane.api_server.signal(Signal::KILL)?;
    until_logged(&ccm, "lost the lease").await?;
    tenant.infra.delete(VMI, "b").await?;
    let b = tenant.address_of("b", &b).await?;
    until_backends(&tenant, &mirror, &[&a, &b], port).await?;

    // So does one that starts during the outage, and has never seen the tenant.
    drop(ccm);
    steer::virtctl(&tenant.infra, "a", Command::Pause).await?;
    let _ccm = tenant.ccm("", timing)?;
    until_backends(&tenant, &mirror, &[&b], port).await?;
    steer::virtctl(&tenant.infra, "a", Command::Unpause).await?;
    until_backends(&tenant, &mirror, &[&a, &b], port).await?;

    tenant.plane.restart().await?;
    tenant
        .place_pods("web", &[("10.0.0.3", Some("without-pod"), true)])
        .await?;
    until_backends(&tenant, &mirror, &[&idle], port).await
}

async fn a_vm_that_is_away_as_an_outage_begins_returns_during_it() -> Result<()> {
    let tenant = Tenant::start().await?;
    let timing =
        "--leader-elect-lease-duration=6s --leader-elect-renew-deadline=4s --leader-elect-retry-period=1s";
    let (infra, ccm) = (&tenant.infra, tenant.ccm("", timing)?);
    let (steady, paused) = (tenant.worker("steady").await?, tenant.worker("paused").await?);
    let stopped = tenant.worker("stopped").await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    let until =
        async |backends: &[&str]| until_backends(&tenant, &mirror, backends, node_port(&service)).await;
    until(&[&steady, &paused, &stopped]).await?;
    steer::virtctl(infra, "paused", Command::Pause).await?;
    steer::virtctl(infra, "stopped", Command::Stop).await?;
    infra.until_gone(VMI, "stopped").await?;
    until(&[&steady]).await?;

    tenant.plane.api_server.signal(Signal::KILL)?;
    until_logged(&ccm, "lost the lease").await?;
    steer::virtctl(infra, "paused", Command::Unpause).await?;
    steer::virtctl(infra, "stopped", Command::Start).await?;
    until(&[&steady, &paused, &tenant.address_of("stopped", &stopped).await?]).await
}

/// The second has a lease that it may not read, and a setting under which no VM has an address.
async fn a_ccm_that_cannot_see_the_leader_gives_way_to_it() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _leader = tenant.ccm("", "")?;
    let worker = tenant.worker("w").await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(&tenant, &mirror, &[&worker], node_port(&service)).await?;

    let second = tenant.ccm(
        "loadBalancer: {network: none}",
        "--leader-elect-resource-namespace=missing",
    )?;
    until_logged(&second, "something else writes this EndpointSlice too").await?;
    until_backends(&tenant, &mirror, &[&worker], node_port(&service)).await?;
    assert_eq!(second.log().matches("updated an EndpointSlice").count(), 1);
    Ok(())
}

async fn a_vm_that_is_not_ready_leaves_if_another_can_serve() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (infra, _ccm) = (&tenant.infra, tenant.ccm("", "")?);
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    let until =
        async |backends: &[&str]| until_backends(&tenant, &mirror, backends, node_port(&service)).await;
    until(&[&a, &b]).await?;
    steer::virtctl(infra, "a", Command::Pause).await?;
    until(&[&b]).await?;
    steer::fail_probe(infra, "b", true).await?;
    until(&[&a, &b]).await?;
    steer::virtctl(infra, "a", Command::Unpause).await?;
    until(&[&a]).await
}

fn is_terminating(slice: &Value, address: &str) -> bool {
    let going = json!({ "ready": false, "serving": true, "terminating": true });
    items(&slice["endpoints"])
        .iter()
        .any(|endpoint| endpoint["addresses"][0] == address && endpoint["conditions"] == going)
}

async fn a_backend_that_is_going_keeps_its_connections() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "")?;
    let (a, b) = (tenant.worker("a").await?, tenant.worker("b").await?);
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    tenant
        .plane
        .api
        .patch(NODE, "a", json!({ "spec": { "unschedulable": true } }))
        .await?;
    until_slice(&tenant, &mirror, |slice| is_terminating(slice, &a)).await?;
    until_backends(&tenant, &mirror, &[&b], node_port(&service)).await?;

    let (_, mirror) = expose(
        &tenant,
        "local",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    tenant
        .place_pods("local", &[("10.0.0.1", Some("b"), true)])
        .await?;
    let conditions = json!({ "ready": false, "serving": true, "terminating": true });
    let last_pod = json!({ "addresses": ["10.0.0.1"], "nodeName": "b", "conditions": conditions });
    tenant
        .api
        .patch(SLICE, "local", json!({ "endpoints": [last_pod] }))
        .await?;
    until_slice(&tenant, &mirror, |slice| {
        is_terminating(slice, &b) && items(&slice["endpoints"]).len() == 1
    })
    .await
    .map(drop)
}

async fn the_last_slice_stays_and_a_deleted_one_has_its_mirror_touched() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("", "")?;
    tenant.worker("w").await?;
    let (_, mirror) = expose(
        &tenant,
        "web",
        json!({ "spec": { "externalTrafficPolicy": "Local" } }),
    )
    .await?;
    let mut slices = Vec::new();
    for is_ready in [true, false, true] {
        tenant
            .place_pods("web", &[("10.0.0.1", Some("w"), is_ready)])
            .await?;
        slices.push(
            until_slice(&tenant, &mirror, |slice| {
                items(&slice["endpoints"]).is_empty() != is_ready
            })
            .await?,
        );
    }
    assert!(slices.iter().all(|slice| uid(slice) == uid(&slices[0])));
    assert!(mark(&tenant.infra.get(SERVICE, &mirror).await?, "slice-deleted").is_null());

    tenant.infra.delete(SLICE, name(&slices[0])).await?;
    tenant
        .infra
        .until(SERVICE, &mirror, |mirror| {
            mark(mirror, "slice-deleted").is_string()
        })
        .await?;
    until_slice(&tenant, &mirror, |slice| uid(slice) != uid(&slices[0]))
        .await
        .map(drop)
}

async fn a_backend_is_its_launcher_pod_and_moves_at_the_handover() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (infra, _ccm) = (&tenant.infra, tenant.ccm("", "")?);
    let old = tenant.vm_with("w", [vm_specs::masquerade()]).await?;
    let (_, mirror) = expose(&tenant, "web", json!({})).await?;
    let until_at = async |pod: &Value| {
        let endpoint = json!({
            "addresses": [pod["status"]["podIP"]],
            "conditions": { "ready": true, "serving": true, "terminating": false },
            "nodeName": pod["spec"]["nodeName"],
            "targetRef": { "kind": "Pod", "namespace": infra.namespace, "name": name(pod) },
        });
        until_slice(&tenant, &mirror, |slice| slice["endpoints"] == json!([endpoint]))
            .await
            .map(drop)
    };
    let source = launcher::pods(infra, &infra.get(VMI, "w").await?)
        .await?
        .remove(0);
    let target = hold_migration(infra, "w").await?;
    until_at(&source).await?;
    steer::migrations(infra, "w", Migration::HoldAtHandover).await?;
    until_at(&target).await?;
    assert_eq!(
        infra.get(VMI, "w").await?["status"]["interfaces"][0]["ipAddress"],
        old
    );
    Ok(())
}

async fn a_node_with_a_foreign_provider_id_or_an_unlabelled_vm_serves() -> Result<()> {
    let tenant = Tenant::start().await?;
    let _ccm = tenant.ccm("loadBalancer: {enableEPSController: true, network: ''}", "")?;
    let mut addresses = Vec::new();
    for (vm, id, cluster) in [
        ("k3s", "k3s://k3s", Some("c")),
        ("bare", "", None),
        ("theirs", "", Some("d")),
    ] {
        addresses.push(
            tenant
                .vm(vm, json!({ "labels": { CLUSTER_NAME: cluster } }))
                .await?,
        );
        tenant
            .plane
            .api
            .create(
                NODE,
                vm,
                json!({ "spec": { "providerID": id }, "status": readiness("True") }),
            )
            .await?;
    }
    tenant.vm("booting", json!({})).await?;
    let (service, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(
        &tenant,
        &mirror,
        &[&addresses[0], &addresses[1]],
        node_port(&service),
    )
    .await
}
