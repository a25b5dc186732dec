use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::kubevirt::steer;
use capkv_lab::vm_specs;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::tenant::{Tenant, readiness};

capkv_lab::tests![
    a_node_is_initialised_from_its_vm,
    another_clusters_vm_initialises_nothing,
    a_node_finds_its_vm_by_any_sure_sign,
    a_vm_with_no_cluster_label_is_found_by_name,
    the_operators_rules_choose_a_nodes_addresses,
    zones_follow_a_migration_or_come_from_the_selector,
    a_node_outlives_its_vms_stop_but_not_its_deletion,
    no_node_is_deleted_on_doubtful_evidence,
    a_node_shows_the_addresses_that_its_machine_does,
];

fn uninitialised() -> Value {
    let taints = json!([
        { "key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule" },
        { "key": "theirs", "effect": "NoSchedule" },
    ]);
    json!({ "spec": { "taints": taints }, "status": { "addresses": [{ "type": "Hostname", "address": "w" }] } })
}

async fn a_node_is_initialised_from_its_vm() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, _ccm) = (
        &tenant.plane.api,
        tenant.ccm("namespaceFile: /run/lab/absent", "")?,
    );
    nodes.create(NODE, "w", uninitialised()).await?;
    let first = tenant
        .vm(
            "w",
            json!({ "annotations": { "kubevirt.io/cluster-instancetype-name": "u1.large" } }),
        )
        .await?;
    let node = nodes
        .until(NODE, "w", |node| node["spec"]["providerID"] == "kubevirt://w")
        .await?;
    let addresses =
        |ip: &str| json!([{ "type": "InternalIP", "address": ip }, { "type": "Hostname", "address": "w" }]);
    assert_eq!(
        node["spec"]["taints"],
        json!([{ "key": "theirs", "effect": "NoSchedule" }])
    );
    assert_eq!(node["status"]["addresses"], addresses(&first));
    assert_eq!(
        node["metadata"]["labels"]["node.kubernetes.io/instance-type"],
        "u1.large"
    );
    assert!(
        tenant
            .api
            .until_event("w", "ZoneUnknown")
            .await?
            .contains("zoneAndRegionEnabled")
    );

    tenant.infra.delete(VMI, "w").await?;
    let second = tenant.address_of("w", &first).await?;
    nodes
        .until(NODE, "w", |node| {
            node["status"]["addresses"] == addresses(&second)
        })
        .await
        .map(drop)
}

async fn another_clusters_vm_initialises_nothing() -> Result<()> {
    let tenant = Tenant::start().await?;
    tenant
        .vm(
            "w",
            json!({ "labels": { "cluster.x-k8s.io/cluster-name": "neighbour" } }),
        )
        .await?;
    let (node, _ccm) = (
        tenant.plane.api.create(NODE, "w", uninitialised()).await?,
        tenant.ccm("", "")?,
    );
    tenant.api.until_event("w", "InstanceNotFound").await?;
    assert_eq!(tenant.plane.api.get(NODE, "w").await?, node);
    Ok(())
}

async fn a_vm_with_no_cluster_label_is_found_by_name() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, _ccm) = (&tenant.plane.api, tenant.ccm("", "")?);
    nodes.create(NODE, "w", uninitialised()).await?;
    let first = tenant
        .vm("w", json!({ "labels": { CLUSTER_NAME: null } }))
        .await?;
    nodes
        .until(NODE, "w", |node| node["spec"]["providerID"] == "kubevirt://w")
        .await?;
    tenant.infra.delete(VMI, "w").await?;
    let second = tenant.address_of("w", &first).await?;
    nodes
        .until(NODE, "w", |node| {
            node["status"]["addresses"][0]["address"] == second
        })
        .await
        .map(drop)
}

async fn the_operators_rules_choose_a_nodes_addresses() -> Result<()> {
    let tenant = Tenant::start().await?;
    tenant.vm("w", json!({})).await?;
    let mut interfaces = items(&tenant.infra.get(VMI, "w").await?["status"]["interfaces"]).to_vec();
    interfaces.push(json!({ "name": "lan", "ipAddress": "192.0.2.100", "ipAddresses": ["192.0.2.100", "192.0.2.7", "203.0.113.7"] }));
    steer::report(&tenant.infra, "w", json!({ "interfaces": interfaces })).await?;
    let config = "instancesV2:\n  ignoredAddresses: [192.0.2.100/32]\n  addressRules:\n  \
                  - {type: ExternalIP, cidr: 203.0.113.0/24}\n  - {type: InternalIP, network: lan}\n";
    let (nodes, _ccm) = (&tenant.plane.api, tenant.ccm(config, "")?);
    nodes.create(NODE, "w", uninitialised()).await?;
    let node = nodes
        .until(NODE, "w", |node| node["spec"]["providerID"].is_string())
        .await?;
    let expected = [
        ("InternalIP", "192.0.2.7"),
        ("ExternalIP", "203.0.113.7"),
        ("Hostname", "w"),
    ];
    assert_eq!(
        node["status"]["addresses"],
        json!(expected.map(|(kind, address)| json!({ "type": kind, "address": address })))
    );
    Ok(())
}

const ZONE: &str = "topology.kubernetes.io/zone";

fn is_shut_down(node: &Value) -> bool {
    items(&node["spec"]["taints"])
        .iter()
        .any(|taint| taint["key"] == "node.cloudprovider.kubernetes.io/shutdown")
}

async fn a_node_finds_its_vm_by_any_sure_sign() -> Result<()> {
    let tenant = Tenant::start().await?;
    let uuid = "5d307ca9-b3ef-428c-8861-06e72d69f223";
    let only_lan = json!({
        "networks": [{ "name": "lan", "multus": { "networkName": "lan" } }],
        "domain": { "devices": { "interfaces": [{ "name": "lan", "bridge": {} }] } },
    });
    for (vm, spec) in [
        ("w1", only_lan),
        ("labelled", json!({})),
        ("by.uuid", json!({ "domain": { "firmware": { "uuid": uuid } } })),
        ("twin-a", json!({ "hostname": "twin" })),
        ("twin-b", json!({ "hostname": "twin" })),
    ] {
        let template =
            json!({ "template": { "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": spec } });
        tenant
            .infra
            .create(VM, vm, json!({ "spec": merged(vm_spec(), template) }))
            .await?;
        tenant.infra.until(VMI, vm, is_ready).await?;
    }
    let lan = json!({ "name": "lan", "ipAddress": "192.0.2.7", "infoSource": "domain, multus-status" });
    steer::report(&tenant.infra, "w1", json!({ "interfaces": [lan] })).await?;
    // A CCM that ran already might see the Node before it sees that address.
    let (nodes, _ccm) = (&tenant.plane.api, tenant.ccm("", "")?);
    for (node, patch, vm) in [
        ("w1.example.test", json!({}), "w1"),
        (
            "a",
            json!({ "metadata": { "labels": { "node.kubernetes.io/instance-id": "labelled" } } }),
            "labelled",
        ),
        (
            "b",
            json!({ "status": { "nodeInfo": { "systemUUID": uuid.to_uppercase() } } }),
            "by.uuid",
        ),
    ] {
        nodes.create(NODE, node, merged(uninitialised(), patch)).await?;
        let done = nodes
            .until(NODE, node, |node| {
                node["spec"]["providerID"] == format!("kubevirt://{vm}")
            })
            .await?;
        assert_eq!(
            done["status"]["addresses"][0]["address"],
            tenant.address_of(vm, "").await?
        );
    }
    let provided =
        json!({ "metadata": { "annotations": { "alpha.kubernetes.io/provided-node-ip": "192.0.2.9" } } });
    for (node, patch, reason, words) in [
        ("twin", json!({}), "InstanceNotFound", "Several VMs"),
        (
            "w1",
            json!({ "spec": { "providerID": "other://w1", "taints": null } }),
            "InstanceNotFound",
            "provider ID",
        ),
        ("twin-a", provided, "NodeIPNotFound", "192.0.2.9"),
    ] {
        let before = nodes.create(NODE, node, merged(uninitialised(), patch)).await?;
        assert!(tenant.api.until_event(node, reason).await?.contains(words));
        assert_eq!(nodes.get(NODE, node).await?, before);
    }
    Ok(())
}

async fn zones_follow_a_migration_or_come_from_the_selector() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, infra, _ccm) = (&tenant.plane.api, &tenant.infra, tenant.ccm("", "")?);
    let (plane, selector) = (management().await?, json!({ ZONE: "selected" }));
    for _ in 0..2 {
        add_host(plane, selector.clone(), Value::Null).await?;
    }
    let placed = vm_specs::instance(json!({ "nodeSelector": selector }));
    tenant.vm_with("w", [vm_specs::masquerade(), placed]).await?;
    // The second change shows when the first has been seen.
    nodes
        .create(
            NODE,
            "probe",
            merged(
                uninitialised(),
                json!({ "spec": { "providerID": "kubevirt://later" } }),
            ),
        )
        .await?;
    tenant.vm("later", json!({})).await?;
    tenant.api.until_event("probe", "Synced").await?;
    nodes.create(NODE, "w", uninitialised()).await?;
    let until_zone =
        |zone: &'static str| nodes.until(NODE, "w", move |node| node["metadata"]["labels"][ZONE] == zone);
    until_zone("selected").await?;

    let role = unique("nodes");
    let account = format!("--serviceaccount={}:ccm", infra.namespace);
    for arguments in [
        format!("clusterrole {role} --verb=get --resource=nodes"),
        format!("clusterrolebinding {role} --clusterrole={role} {account}"),
    ] {
        capkv_lab::process::run(&mut plane.kubectl(&format!("create {arguments}"))).await?;
    }
    for zone in ["lab-b", "lab-c"] {
        // A target host must match the selector, so it changes its zone only once it has been chosen.
        let target = hold_migration(infra, "w").await?["spec"]["nodeName"].take();
        plane
            .api
            .patch(
                NODE,
                text(&target),
                json!({ "metadata": { "labels": { ZONE: zone } } }),
            )
            .await?;
        finish_migration(infra, "w").await?;
        assert_eq!(
            until_zone(zone).await?["metadata"]["labels"]["failure-domain.beta.kubernetes.io/zone"],
            zone
        );
    }
    Ok(())
}

async fn a_node_outlives_its_vms_stop_but_not_its_deletion() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (nodes, infra) = (&tenant.plane.api, &tenant.infra);
    tenant.use_go_role().await?;
    let _ccm = tenant.ccm("", "--concurrent-node-syncs=1")?;
    for (node, id) in [("metal", None), ("foreign", Some("other://x"))] {
        nodes
            .create(NODE, node, json!({ "spec": { "providerID": id } }))
            .await?;
    }
    tenant.vm("w", json!({})).await?;
    infra
        .patch(
            VM,
            "w",
            json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } } }),
        )
        .await?;
    let node = nodes
        .create(
            NODE,
            "w",
            json!({ "spec": { "providerID": "kubevirt://w" }, "status": readiness("True") }),
        )
        .await?;
    for _ in 0..2 {
        nodes.patch_status(NODE, "w", readiness("True")).await?;
        infra
            .patch(VM, "w", json!({ "spec": { "runStrategy": "Always" } }))
            .await?;
        tenant.address_of("w", "").await?;
        nodes.until(NODE, "w", |node| !is_shut_down(node)).await?;
        infra
            .patch(VM, "w", json!({ "spec": { "runStrategy": "Halted" } }))
            .await?;
        nodes.patch_status(NODE, "w", readiness("Unknown")).await?;
        assert_eq!(uid(&nodes.until(NODE, "w", is_shut_down).await?), uid(&node));
    }
    infra.delete(VM, "w").await?;
    nodes.until_gone(NODE, "w").await?;
    assert_eq!(nodes.list(NODE, "").await?.len(), 2);
    Ok(())
}

async fn no_node_is_deleted_on_doubtful_evidence() -> Result<()> {
    let tenant = Tenant::start().await?;
    let nodes = &tenant.plane.api;
    let lost = json!({ "spec": { "providerID": "kubevirt://w" }, "status": readiness("Unknown") });
    let once_seen =
        json!({ "metadata": { "annotations": { "capk.cluster.x-k8s.io/vm-addresses": "192.0.2.1" } } });
    nodes.create(NODE, "a", merged(lost.clone(), once_seen)).await?;
    nodes.create(NODE, "elsewhere", lost).await?;
    nodes.create(NODE, "z", uninitialised()).await?;
    // One worker takes them in order, in a namespace that has none of the cluster's VMs.
    let mut ccm = tenant.ccm("", "--concurrent-node-syncs=1")?;
    tenant.api.until_event("z", "InstanceNotFound").await?;
    nodes.get(NODE, "a").await?;
    ccm.terminate().await?;

    tenant.infra.create(VM, "sibling", json!({ "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": merged(vm_spec(), json!({ "runStrategy": "Halted" })) })).await?;
    let mut rules = tenant.infra.get(ROLE, "ccm").await?["rules"].take();
    let shipped = rules.clone();
    rules[0]["verbs"] = json!(["list", "watch"]);
    tenant.infra.patch(ROLE, "ccm", json!({ "rules": rules })).await?;
    let _ccm = tenant.ccm("", "")?;
    tenant.api.until_event("a", "DeletingNodeFailed").await?;
    nodes.get(NODE, "a").await?;
    tenant
        .infra
        .patch(ROLE, "ccm", json!({ "rules": shipped }))
        .await?;
    nodes.until_gone(NODE, "a").await?;
    nodes
        .patch(
            NODE,
            "elsewhere",
            json!({ "metadata": { "labels": { "poke": "" } } }),
        )
        .await?;
    tenant.vm("z", json!({})).await?;
    tenant.api.until_event("z", "Synced").await?;
    nodes.get(NODE, "elsewhere").await.map(drop)
}

async fn a_node_shows_the_addresses_that_its_machine_does() -> Result<()> {
    let tenant = Tenant::start().await?;
    let (api, _ccm) = (&tenant.infra, tenant.ccm("", "")?);
    ready_cluster(api, json!({})).await?;
    api.create_secret("c-kubeconfig", "value", std::fs::read(&tenant.plane.kubeconfig)?)
        .await?;
    let rules = json!([{ "type": "ExternalIP", "cidr": "203.0.113.0/24" }, { "type": "InternalIP", "network": "default" }]);
    machine(api, "m", json!({ "spec": { "addressRules": rules } })).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    tenant.plane.api.create(NODE, "m", uninitialised()).await?;
    let interfaces = [
        ("storage", "172.16.0.2"),
        ("public", "203.0.113.2"),
        ("default", "10.0.0.2"),
    ];
    let interfaces = interfaces.map(|(name, ip)| json!({ "name": name, "ipAddress": ip }));
    steer::report(api, "m", json!({ "interfaces": interfaces })).await?;
    let shows_them = |node: &Value| {
        let ips = items(&node["status"]["addresses"])
            .iter()
            .filter(|entry| text(&entry["type"]).ends_with("IP"));
        ips.map(|entry| (text(&entry["type"]), text(&entry["address"])))
            .eq([("InternalIP", "10.0.0.2"), ("ExternalIP", "203.0.113.2")])
    };
    tokio::try_join!(
        api.until(KV_MACHINE, "m", shows_them),
        tenant.plane.api.until(NODE, "m", shows_them)
    )
    .map(drop)
}
