//! What the operator lets a tenant ask for.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::process::{Daemon, command};
use capkv_lab::sandbox;
use capkv_lab::wait::eventually;
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::support::capped::ccm_at_its_limit;
use crate::support::fixtures::*;
use crate::support::fleet::Fleet;
use crate::support::tenant::{Tenant, expose, load_balancer, mirror_of, until_event};

capkv_lab::tests![
    ports_are_limited_and_none_is_taken_away,
    ports_count_whichever_tenant_uid_their_mirror_has,
    mirrors_can_do_without_node_ports_and_chosen_addresses,
    a_fleets_policy_outlasts_its_file,
];

fn with_ports(count: usize) -> Value {
    let port = |number| json!({ "name": format!("p{number}"), "port": number });
    json!({ "spec": { "ports": Vec::from_iter((1..=count).map(port)) } })
}

async fn until_ports(tenant: &Tenant, total: usize) -> Result<()> {
    eventually(async || {
        let mirrors = tenant.infra.list(SERVICE, "").await?;
        let found: usize = mirrors
            .iter()
            .map(|mirror| items(&mirror["spec"]["ports"]).len())
            .sum();
        assert!(found <= 10, "the mirrors have {found} ports");
        ensure!(found == total, "the mirrors have {found} ports");
        Ok(())
    })
    .await
}

async fn ports_are_limited_and_none_is_taken_away() -> Result<()> {
    let tenant = Tenant::start().await?;
    expose(&tenant, "huge", with_ports(2001)).await?;
    let mut ccm = ccm_at_its_limit(&tenant, "")?;
    until_event(&tenant.api, "huge", "limit of 2000").await?;
    ccm.terminate().await?;
    tenant.api.delete(SERVICE, "huge").await?;

    let names: Vec<_> = (0..6).map(|index| format!("web-{index}")).collect();
    try_join_all(names.iter().map(|name| expose(&tenant, name, with_ports(3)))).await?;
    let mut ccm = ccm_at_its_limit(&tenant, "loadBalancer: {maxPorts: 10}")?;
    until_ports(&tenant, 9).await?;
    let mirrors = tenant.infra.list(SERVICE, "").await?;
    let served: Vec<_> = mirrors
        .iter()
        .map(|mirror| text(&mirror["metadata"]["labels"]["cluster.x-k8s.io/tenant-service-name"]))
        .collect();
    for name in names.iter().filter(|name| !served.contains(&name.as_str())) {
        until_event(&tenant.api, name, "3 more ports").await?;
    }
    tenant.api.patch(SERVICE, served[0], with_ports(5)).await?;
    until_event(&tenant.api, served[0], "2 more ports").await?;
    let narrowed = json!({ "spec": { "loadBalancerSourceRanges": ["192.0.2.0/24"] } });
    tenant.api.patch(SERVICE, served[0], narrowed).await?;
    let is_narrowed = |mirror: &Value| mirror["spec"]["loadBalancerSourceRanges"].is_array();
    tenant
        .infra
        .until(SERVICE, name(&mirrors[0]), is_narrowed)
        .await?;
    tenant.api.patch(SERVICE, served[0], with_ports(4)).await?;
    until_ports(&tenant, 10).await?;

    ccm.terminate().await?;
    let _ccm = tenant.ccm("loadBalancer: {maxPorts: 1}", "")?;
    tenant.api.patch(SERVICE, served[1], with_ports(2)).await?;
    until_ports(&tenant, 9).await
}

/// A tenant can give itself a new UID, which must not reset its count.
async fn ports_count_whichever_tenant_uid_their_mirror_has() -> Result<()> {
    let tenant = Tenant::start().await?;
    let labels = json!({
        CLUSTER_NAME: "c",
        "cluster.x-k8s.io/tenant-service-name": "old",
        "capk.cluster.x-k8s.io/tenant-uid": "earlier",
    });
    let mirror = merged(with_ports(9), json!({ "metadata": { "labels": labels } }));
    tenant.infra.create(SERVICE, "old", mirror).await?;
    expose(&tenant, "web", with_ports(2)).await?;
    let _ccm = tenant.ccm("loadBalancer: {maxPorts: 10}", "")?;
    until_event(&tenant.api, "web", "2 more ports").await?;
    tenant.api.patch(SERVICE, "web", with_ports(1)).await?;
    until_ports(&tenant, 10).await
}

async fn mirrors_can_do_without_node_ports_and_chosen_addresses() -> Result<()> {
    let tenant = Tenant::start().await?;
    let asking = |address: &str| json!({ "spec": { "loadBalancerIP": address } });
    let (service, old) = expose(&tenant, "old", asking("192.0.2.1")).await?;
    let before = tenant.go_mirror(&service, asking("192.0.2.1")).await?;
    let _ccm = tenant.ccm(
        "loadBalancer: {allocateNodePorts: false, allowLoadBalancerIP: false}",
        "",
    )?;
    let has_none = |mirror: &Value| mirror["spec"]["allocateLoadBalancerNodePorts"] == false;
    let after = tenant.infra.until(SERVICE, &old, has_none).await?;
    assert_eq!(after["spec"]["ports"], before["spec"]["ports"]);
    tenant.api.patch(SERVICE, "old", asking("192.0.2.2")).await?;
    until_event(&tenant.api, "old", "remove spec.loadBalancerIP").await?;
    assert_eq!(
        tenant.infra.get(SERVICE, &old).await?["spec"]["loadBalancerIP"],
        "192.0.2.1"
    );

    let (_, new) = expose(&tenant, "new", asking("192.0.2.3")).await?;
    until_event(&tenant.api, "new", "remove spec.loadBalancerIP").await?;
    assert_eq!(tenant.infra.find(SERVICE, &new).await?, None);
    tenant
        .api
        .patch(SERVICE, "new", json!({ "spec": { "loadBalancerIP": null } }))
        .await?;
    let mirror = tenant
        .infra
        .until(SERVICE, &new, |mirror| !ingress(mirror).is_empty())
        .await?;
    assert!(mirror["spec"]["ports"][0]["nodePort"].is_null());
    Ok(())
}

async fn a_fleets_policy_outlasts_its_file() -> Result<()> {
    let (
        Fleet {
            api,
            tenant,
            arguments,
        },
        _management,
    ) = Fleet::prepare().await?;
    let write_policy = |text: &str| sandbox::write("policy/cloud-config", text);
    let file = format!("{}/policy/cloud-config", sandbox::STATE);
    let arguments = format!("{arguments} --cloud-config={file}");
    let start = || {
        Daemon::start(
            &unique("fleet"),
            &mut command(sandbox::built("capkv-ccm"), &arguments),
        )
    };
    let is_copied = async |name: &str| {
        let asking = load_balancer(json!({ "metadata": { "annotations": { "pool": "a" } } }));
        let service = tenant.api.within("default").create(SERVICE, name, asking).await?;
        let mirror = api.until_exists(SERVICE, &mirror_of(&service)).await?;
        anyhow::Ok(mirror["metadata"]["annotations"]["pool"] == "a")
    };
    let mut fleet = start()?;
    until_logged(&fleet, "using the defaults").await?;
    write_policy("policy: strict")?;
    until_logged(&fleet, "serving no tenant").await?;
    write_policy("loadBalancer:\n  allowedAnnotations:\n  # - pool\n")?;
    assert!(!is_copied("first").await?);
    api.within(PROVIDER_NAMESPACE)
        .until_exists(CONFIG_MAP, "capk-fleet-has-policy")
        .await?;
    write_policy("loadBalancer: {permitted: [a]}")?;
    until_logged(&fleet, "loadBalancer.permitted is no key").await?;
    std::fs::remove_file(&file)?;
    until_logged(&fleet, "cannot read it").await?;
    assert!(!is_copied("second").await?);

    fleet.terminate().await?;
    let fleet = start()?;
    until_logged(&fleet, "the cloud-config has gone").await?;
    write_policy("")?;
    assert!(is_copied("third").await?);
    Ok(())
}
