//! The disk that a guest boots from, and the hostname that it gets.

use std::collections::BTreeSet;

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::vm_specs;
use serde_json::json;

use crate::support::command::run;
use crate::support::fixtures::*;

capkv_lab::tests![
    a_root_volume_with_no_disk_comes_first,
    each_guest_has_a_hostname_and_a_node_of_its_own
];

async fn a_root_volume_with_no_disk_comes_first() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    let volumes = json!([
        { "name": "scratch", "emptyDisk": { "capacity": "1Gi" } },
        { "name": "root", "containerDisk": { "image": vm_specs::NODE_IMAGE } },
    ]);
    machine(
        &api,
        "m",
        with_vm(vm_specs::instance(json!({ "volumes": volumes }))),
    )
    .await?;
    let vmi = api.until(VMI, "m", is_ready).await?;
    let disks = items(&vmi["spec"]["domain"]["devices"]["disks"])
        .iter()
        .map(|disk| text(&disk["name"]));
    assert_eq!(Vec::from_iter(disks), ["root", "cloudinitvolume", "scratch"]);
    Ok(())
}

async fn each_guest_has_a_hostname_and_a_node_of_its_own() -> Result<()> {
    let api = namespace().await?;
    ready_cluster(&api, json!({})).await?;
    let (tenant, fixed) = (join_tenant(&api).await?, unique("fixed"));
    let machines = [
        ("prod.eu", None),
        ("prod.eu", None),
        ("m", Some(&fixed)),
        ("m", Some(&fixed)),
    ];
    let mut hostnames = BTreeSet::new();
    for (prefix, stated) in machines {
        let name = unique(prefix);
        machine(
            &api,
            &name,
            with_vm(vm_specs::instance(json!({ "hostname": stated }))),
        )
        .await?;
        let vmi = api.until(VMI, &name, is_ready).await?;
        let hostname = text(&vmi["spec"]["hostname"]).to_owned();
        assert!(
            !hostname.is_empty() && hostnames.insert(hostname.clone()),
            "{name} is {hostname:?}"
        );

        tenant.api.create(NODE, &hostname, json!({})).await?;
        tenant
            .api
            .until(NODE, &hostname, |node| {
                node["spec"]["providerID"] == format!("kubevirt://{name}")
            })
            .await?;
        api.until(KV_MACHINE, &name, |machine| {
            machine["status"]["addresses"][0]["address"] == hostname
        })
        .await?;
    }
    assert!(
        hostnames.contains(&fixed),
        "the first to ask for a hostname keeps it: {hostnames:?}"
    );
    let tree = run(management().await?, &api, "status c").await?;
    hostnames
        .iter()
        .for_each(|hostname| tree.assert(0, &format!("Node {hostname} ")));
    Ok(())
}
