//! Static addresses, and the addresses that a Machine shows.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::kubevirt::steer;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

in_both_layouts![
    static_addresses_are_claimed_kept_and_released,
    rules_type_the_addresses_and_silence_changes_nothing,
];

pub fn with_networks() -> Value {
    let networks =
        json!([{ "name": "pod", "pod": {} }, { "name": "lan", "multus": { "networkName": "lan" } }]);
    let interfaces = json!([{ "name": "pod", "masquerade": {} }, { "name": "lan", "bridge": {} }]);
    with_vm(
        json!({ "template": { "spec": { "networks": networks, "domain": { "devices": { "interfaces": interfaces } } } } }),
    )
}

async fn static_addresses_are_claimed_kept_and_released(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let pool = json!({ "apiGroup": "ipam.cluster.x-k8s.io", "kind": "InClusterIPPool", "name": "pool" });
    let requests = json!([
        { "network": "lan", "poolRef": pool, "defaultRoute": true, "nameservers": ["192.0.2.53"] },
        { "network": "lan", "poolRef": pool },
    ]);
    let spec = json!({ "spec": { "staticAddresses": requests, "cloudInit": { "type": "NoCloud" } } });
    let filter = "cluster.x-k8s.io/watch-filter";
    let spec = merged(spec, json!({ "metadata": { "labels": { filter: "blue" } } }));
    machine(api, "m", merged(with_networks(), spec)).await?;
    api.until_reason(KV_MACHINE, "m", "WaitingForIPAddress").await?;
    // An IPAM provider that runs with this filter sees no other claims.
    assert_eq!(
        api.get(IP_CLAIM, "m-1").await?["metadata"]["labels"][filter],
        "blue"
    );
    assert_eq!(
        api.get(IP_CLAIM, "m-1").await?["spec"],
        json!({ "clusterName": "c", "poolRef": pool })
    );
    let exhausted = json!({
        "type": "Ready", "status": "False", "reason": "PoolExhausted", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    api.patch_status(IP_CLAIM, "m-0", json!({ "conditions": [exhausted] }))
        .await?;
    assert_explains(
        &api.until_reason(KV_MACHINE, "m", "IPAddressUnavailable").await?,
        "PoolExhausted",
    );
    for (claim, address, prefix, gateway) in [
        ("m-0", "192.0.2.7", 24, "192.0.2.1"),
        ("m-1", "2001:db8::7", 64, "2001:db8::1"),
    ] {
        assert_eq!(infra.find(VM, "m").await?, None);
        let spec = json!({ "address": address, "prefix": prefix, "gateway": gateway, "claimRef": { "name": claim }, "poolRef": pool });
        api.create(IP_ADDRESS, claim, json!({ "spec": spec })).await?;
        api.patch_status(
            IP_CLAIM,
            claim,
            json!({ "addressRef": { "name": claim }, "conditions": null }),
        )
        .await?;
    }
    api.until_reason(KV_MACHINE, "m", "Ready").await?;

    let old = infra.get(VMI, "m").await?;
    infra.delete(VMI, "m").await?;
    let vmi = until_restarted(infra, &old).await?;
    let mac = |index: usize| json!({ "macaddress": vmi["spec"]["domain"]["devices"]["interfaces"][index]["macAddress"] });
    let data: Value = serde_json::from_slice(&decode(
        &infra.get(SECRET, "m-networkdata").await?["data"]["networkdata"],
    )?)?;
    let lan = json!({
        "match": mac(1),
        "dhcp4": false,
        "addresses": ["192.0.2.7/24", "2001:db8::7/64"],
        "routes": [{ "to": "0.0.0.0/0", "via": "192.0.2.1" }],
        "nameservers": { "addresses": ["192.0.2.53"] },
    });
    assert_eq!(
        data["ethernets"],
        json!({ "nic0": { "match": mac(0), "dhcp4": true }, "nic1": lan })
    );
    assert_ne!(mac(0), mac(1));

    hold(infra, VMI, "m", true).await?;
    api.delete(KV_MACHINE, "m").await?;
    api.until_reason(KV_MACHINE, "m", "Deleting").await?;
    assert_eq!(api.identities(&[IP_CLAIM]).await?.len(), 2);
    // As the deletion of their namespace would.
    api.delete(IP_CLAIM, "m-0").await?;
    poke(api, "m").await?;
    api.get(IP_CLAIM, "m-0").await?;
    hold(infra, VMI, "m", false).await?;
    api.until_none(&[KV_MACHINE, IP_CLAIM], "").await
}

async fn rules_type_the_addresses_and_silence_changes_nothing(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    let rules = json!([{ "type": "InternalIP", "network": "pod" }, { "type": "ExternalIP", "cidr": "203.0.113.0/24" }]);
    machine(
        api,
        "m",
        merged(with_networks(), json!({ "spec": { "addressRules": rules } })),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let report = |interfaces: Value| steer::report(infra, "m", json!({ "interfaces": interfaces }));
    report(json!([
        { "name": "lan", "ipAddresses": ["172.16.0.2", "fe80::2", "203.0.113.2"] },
        { "name": "pod", "ipAddress": "10.0.0.2" },
        { "interfaceName": "cni0", "ipAddress": "203.0.113.9" },
    ]))
    .await?;
    let expected = [
        ("Hostname", "m"),
        ("InternalIP", "10.0.0.2"),
        ("ExternalIP", "203.0.113.2"),
        ("InternalDNS", "m"),
    ];
    let expected = json!(expected.map(|(kind, address)| json!({ "type": kind, "address": address })));
    api.until(KV_MACHINE, "m", |machine| {
        machine["status"]["addresses"] == expected
    })
    .await?;

    // The second change shows when the first has been seen.
    report(json!([])).await?;
    let conditions = json!([{ "type": "Ready", "status": "True" }, { "type": "LiveMigratable", "status": "False", "reason": "Seen" }]);
    steer::report(infra, "m", json!({ "conditions": conditions })).await?;
    api.until_condition(KV_MACHINE, "m", "VMLiveMigratable", "Seen")
        .await?;
    let quiet = api.get(KV_MACHINE, "m").await?;
    assert!(is_ready(&quiet) && quiet["status"]["addresses"] == expected);
    Ok(())
}
