//! VMs spread over zones and infra clusters.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::Management;
use capkv_lab::plane::{ADMIN_TOKEN, Plane};
use capkv_lab::process::Signal;
use capkv_lab::stand_in::cluster_api::{self, machine_spec, part_of};
use capkv_lab::stand_in::kubevirt;
use serde_json::{Value, json};

use crate::ccm::fleet::{opt_in, until_served};
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::{mirror_of, node_port, readiness, until_endpoints};

capkv_lab::tests![
    the_example_spreads_its_control_plane,
    a_machine_keeps_its_place_and_an_unknown_domain_makes_no_vm,
    three_infra_clusters_are_served_while_one_is_down,
    only_the_operators_networks_become_backends,
];

const ZONE: &str = "topology.kubernetes.io/zone";

pub async fn machine_in(
    api: &Api,
    name: &str,
    domain: &str,
    is_control_plane: bool,
    patch: Value,
) -> Result<()> {
    api.create_secret(name, "value", USER_DATA).await?;
    let spec = merged(
        machine_spec("c", name, json!({ "dataSecretName": name })),
        json!({ "failureDomain": (!domain.is_empty()).then_some(domain) }),
    );
    let labels = is_control_plane.then(|| json!({ "cluster.x-k8s.io/control-plane": "" }));
    let owner = api
        .create(
            MACHINE,
            name,
            json!({ "metadata": { "labels": labels }, "spec": spec }),
        )
        .await?;
    let metadata = merged(part_of(&owner), json!({ "labels": { CLUSTER_NAME: "c" } }));
    api.create(
        KV_MACHINE,
        name,
        merged(
            json!({ "metadata": metadata, "spec": kubevirt_machine_spec() }),
            patch,
        ),
    )
    .await
    .map(drop)
}

fn domains(list: Value) -> Value {
    json!({ "spec": { "failureDomains": list } })
}

fn elsewhere(name: &str) -> Value {
    json!({ "name": name, "infraClusterSecretRef": { "name": format!("infra-{name}") } })
}

async fn address_of(infra: &Api, vm: &str) -> Result<String> {
    Ok(text(&infra.until(VMI, vm, is_ready).await?["status"]["interfaces"][0]["ipAddress"]).into())
}

async fn the_example_spreads_its_control_plane() -> Result<()> {
    let Layout { api, .. } = Layout::together().await?;
    let (plane, cluster) = (management().await?, &api.namespace);
    let annex = lend_infra(unattended().await?, &api, "annex-kubeconfig").await?;
    let zone = async |zone| add_host(plane, json!({ ZONE: zone }), Value::Null).await;
    let (a, b) = (zone("zone-a").await?, zone("zone-b").await?);
    let _cluster_api = cluster_api::start(&api, shared_tenant().await?);
    apply_example(
        plane,
        &api,
        "examples/failure-domains",
        &[("CONTROL_PLANE_MACHINE_COUNT", "3")],
    )
    .await?;
    let machines = api.until_all_ready(KV_MACHINE, 4).await?;
    assert_eq!(
        Vec::from_iter(
            machines
                .iter()
                .map(|machine| text(&machine["status"]["failureDomain"]))
        ),
        ["a", "b", "annex", "b"]
    );
    for (machine, (infra, host)) in
        machines
            .iter()
            .zip([(&api, &*a), (&api, &b), (&annex, "host"), (&api, &b)])
    {
        let vmi = infra.get(VMI, name(machine)).await?;
        assert_eq!(vmi["status"]["nodeName"], host);
        assert!(
            vmi["spec"]["affinity"]["podAntiAffinity"].is_object(),
            "the template's own placement is lost"
        );
    }
    api.delete(CLUSTER, cluster).await?;
    annex.until_none(&[VM, SECRET], CLUSTER_NAME).await?;
    api.until_gone(CLUSTER, cluster).await
}

async fn a_machine_keeps_its_place_and_an_unknown_domain_makes_no_vm() -> Result<()> {
    let api = namespace().await?;
    let far = lend_infra(unattended().await?, &api, "infra-far").await?;
    let both = merged(
        elsewhere("far"),
        json!({ "nodeSelector": { ZONE: "lab-a" }, "controlPlane": false }),
    );
    ready_cluster(&api, domains(json!([both]))).await?;
    assert_eq!(
        api.get(KV_CLUSTER, "c").await?["status"]["failureDomains"],
        json!([{ "name": "far", "controlPlane": false }])
    );
    let selecting = |selector| with_vm(json!({ "template": { "spec": { "nodeSelector": selector } } }));
    machine_in(
        &api,
        "m",
        "far",
        false,
        selecting(json!({ "topology.kubernetes.io/region": "lab" })),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let vm = far.get(VM, "m").await?;
    assert_eq!(
        vm["spec"]["template"]["spec"]["nodeSelector"],
        json!({ ZONE: "lab-a", "topology.kubernetes.io/region": "lab" })
    );

    api.create(
        SECRET,
        "other",
        json!({ "data": api.get(SECRET, "infra-far").await?["data"] }),
    )
    .await?;
    for (name, domain, patch, reason, words) in [
        (
            "lost",
            "nowhere",
            json!({}),
            "UnknownFailureDomain",
            "\"nowhere\"",
        ),
        (
            "torn",
            "far",
            selecting(json!({ ZONE: "lab-b" })),
            "InvalidVMTemplate",
            "lab-b",
        ),
        (
            "bound",
            "far",
            json!({ "spec": { "infraClusterSecretRef": { "name": "other" } } }),
            "FailureDomainConflict",
            "credentials",
        ),
    ] {
        machine_in(&api, name, domain, false, patch).await?;
        assert_explains(&api.until_reason(KV_MACHINE, name, reason).await?, words);
        assert_eq!(
            (api.find(VM, name).await?, far.find(VM, name).await?),
            (None, None)
        );
    }
    api.delete(KV_MACHINE, "bound").await?;

    // The old domain now means this cluster, and the unknown one exists.
    api.patch(
        KV_CLUSTER,
        "c",
        domains(json!([{ "name": "far" }, { "name": "nowhere" }])),
    )
    .await?;
    api.until_reason(KV_MACHINE, "lost", "Ready").await?;
    assert!(is_ready(&poke(&api, "m").await?));
    api.patch(KV_CLUSTER, "c", domains(Value::Null)).await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        cluster["status"]["failureDomains"].is_null()
    })
    .await?;
    assert_eq!(uid(&far.get(VM, "m").await?), uid(&vm));
    api.delete(KV_MACHINE, "m").await?;
    api.until_gone(KV_MACHINE, "m").await?;
    far.until_none(&[VM, SECRET], CLUSTER_NAME).await
}

async fn three_infra_clusters_are_served_while_one_is_down() -> Result<()> {
    let layout = Layout::apart().await?;
    let Layout { api, infra: home, .. } = &layout;
    let (third_name, tenant_name) = (unique("third"), unique("tenant"));
    let (mut third, tenant) = tokio::try_join!(
        Management::plane(&third_name, &[&KUBEVIRT]),
        Plane::start(&tenant_name)
    )?;
    let _kubevirt = kubevirt::start(&third.api, None);
    let sites = [
        home.clone(),
        lend_infra(unattended().await?, api, "infra-b").await?,
        lend_infra(&third, api, "infra-c").await?,
    ];
    sites[2].create(SERVICE_ACCOUNT, "default", json!({})).await?;
    layout
        .ready_cluster(domains(json!([{ "name": "a" }, elsewhere("b"), elsewhere("c")])))
        .await?;
    api.patch(
        KV_CLUSTER,
        "c",
        json!({ "spec": { "networkKeepsAddresses": true } }),
    )
    .await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    opt_in(api, Some("fleet")).await?;
    let mut addresses = Vec::new();
    for (name, site) in ["a", "b", "c"].into_iter().zip(&sites) {
        machine_in(api, name, name, true, json!({})).await?;
        addresses.push(address_of(site, name).await?);
        tenant
            .api
            .create(NODE, name, json!({ "status": readiness("True") }))
            .await?;
        tenant
            .api
            .until(NODE, name, |node| {
                node["spec"]["providerID"].is_string() && mark(node, "vm-addresses").is_string()
            })
            .await?;
    }
    let [a, b, c] = [0, 1, 2].map(|index| addresses[index].as_str());
    let web = until_served(&tenant, "web").await?;
    let until_both_reach = async |expected: &[&str]| {
        until_endpoints(home, "c-lb", expected, &json!(6443)).await?;
        until_endpoints(home, &mirror_of(&web), expected, node_port(&web)).await
    };
    until_both_reach(&[a, b, c]).await?;

    // Valid credentials for the wrong cluster prove no more than a cluster that does not answer.
    let right = api.get(SECRET, "infra-c").await?["data"].take();
    let wrong = unattended()
        .await?
        .kubeconfig_text(ADMIN_TOKEN, &sites[2].namespace, None);
    api.patch(
        SECRET,
        "infra-c",
        json!({ "stringData": { "kubeconfig": wrong } }),
    )
    .await?;
    api.until_reason(KV_MACHINE, "c", "InfraClusterChanged").await?;
    sites[1].delete(VMI, "b").await?;
    sites[1]
        .until(VMI, "b", |vmi| {
            is_ready(vmi) && vmi["status"]["interfaces"][0]["ipAddress"] != b
        })
        .await?;
    until_both_reach(&[a, &address_of(&sites[1], "b").await?, c]).await?;
    api.patch(SECRET, "infra-c", json!({ "data": right })).await?;
    api.until_reason(KV_MACHINE, "c", "Ready").await?;

    third.api_server.signal(Signal::KILL)?;
    api.until_reason(KV_MACHINE, "c", "InfraClusterUnreachable")
        .await?;
    // A CCM that starts now has never seen the third cluster.
    api.patch(
        SECRET,
        "c-kubeconfig",
        json!({ "stringData": { "value": tenant.kubeconfig_text(ADMIN_TOKEN, "other", None) } }),
    )
    .await?;
    let old = sites[1].get(VMI, "b").await?;
    sites[1].delete(VMI, "b").await?;
    until_restarted(&sites[1], &old).await?;
    let b = &address_of(&sites[1], "b").await?;
    until_both_reach(&[a, b, c]).await?;

    // Neither a Node there nor one whose VM really is gone may be deleted meanwhile.
    sites[1].delete(VM, "b").await?;
    for node in ["b", "c"] {
        tenant.api.patch_status(NODE, node, readiness("Unknown")).await?;
        assert!(
            tenant
                .api
                .until_event(node, "DeletingNodeFailed")
                .await?
                .contains("failure domain c")
        );
    }
    until_both_reach(&[a]).await?;
    third.restart().await?;
    tenant.api.until_gone(NODE, "b").await?;
    tenant.api.patch_status(NODE, "c", readiness("True")).await?;
    until_both_reach(&[a, c]).await?;

    api.patch(KV_CLUSTER, "c", domains(Value::Null)).await?;
    for name in ["b", "c"] {
        api.delete(KV_MACHINE, name).await?;
    }
    api.until(KV_CLUSTER, "c", |cluster| {
        mark(cluster, "remote-backends").is_null()
    })
    .await?;
    until_endpoints(home, "c-lb", &[a], &json!(6443)).await?;
    opt_in(api, None).await
}

async fn only_the_operators_networks_become_backends() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let far = lend_infra(management().await?, &api, "infra-far").await?;
    let strict = provider(plane, &format!("--namespace={}", api.namespace)).await?;
    ready_cluster(&api, domains(json!([elsewhere("far")]))).await?;
    machine_in(&api, "m", "far", true, json!({})).await?;
    assert!(
        api.until_condition(KV_CLUSTER, "c", "DomainsServed", "BackendNotAllowed")
            .await?
            .contains("--backend-cidrs")
    );
    until_endpoints(&api, "c-lb", &[], &json!(6443)).await?;
    drop(strict);
    let _told = provider(
        plane,
        &format!("--namespace={} --backend-cidrs=198.18.0.0/16", api.namespace),
    )
    .await?;
    until_endpoints(&api, "c-lb", &[&address_of(&far, "m").await?], &json!(6443)).await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        condition(cluster, "DomainsServed").is_null()
    })
    .await
    .map(drop)
}
