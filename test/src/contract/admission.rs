//! What KubeVirt accepts, refuses and adds. Nothing is stored.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Subject;
use super::case::{Case, assert_refused};
use crate::api::{items, merged, text};
use crate::kinds::{DATA_VOLUME, MIGRATION, VM, VMI};
use crate::vm_specs::{self, NODE_IMAGE, instance};

pub async fn our_fixtures_are_accepted(case: &Case<impl Subject>) -> Result<()> {
    let patches = [
        json!({}),
        vm_specs::masquerade(),
        vm_specs::container_disk(NODE_IMAGE),
        vm_specs::claim("root"),
        vm_specs::data_volume("ReadWriteOnce"),
        merged(vm_specs::data_volume("ReadWriteMany"), vm_specs::masquerade()),
        vm_specs::node(),
    ];
    for spec in patches.map(|patch| vm_specs::with([patch])) {
        let vm = case
            .api
            .dry_run(VM, "a", json!({ "spec": spec }))
            .await
            .with_context(|| spec.to_string())?;
        let template = &vm["spec"]["template"];
        assert_eq!(text(&template["spec"]["domain"]["firmware"]["uuid"]).len(), 36);
        // Some mistakes show only in a VMI.
        case.api
            .dry_run(VMI, "a", template.clone())
            .await
            .with_context(|| spec.to_string())?;
    }
    case.api
        .dry_run(
            DATA_VOLUME,
            "a",
            json!({ "spec": vm_specs::blank_volume("ReadWriteOnce") }),
        )
        .await
        .map(drop)
}

pub async fn mistakes_are_refused(case: &Case<impl Subject>) -> Result<()> {
    let devices = |devices: Value| instance(json!({ "domain": { "devices": devices } }));
    let masquerade_with =
        |networks: Value| merged(vm_specs::masquerade(), instance(json!({ "networks": networks })));
    let mut without_storage = vm_specs::data_volume("ReadWriteOnce");
    without_storage["dataVolumeTemplates"][0]["spec"] = json!({ "source": { "blank": {} } });
    for (patch, words) in [
        (json!({ "runStrategy": null }), "RunStrategy must be specified"),
        (json!({ "runStrategy": "Sometimes" }), "Invalid RunStrategy"),
        (json!({ "running": true }), "mutually exclusive"),
        (
            masquerade_with(Value::Null),
            "interfaces[0].name 'default' not found",
        ),
        (
            instance(json!({ "networks": [{ "name": "a", "pod": {} }] })),
            "networks[0].name 'a' not found",
        ),
        (
            masquerade_with(json!([{ "name": "default", "multus": { "networkName": "a" } }])),
            "only implemented with pod",
        ),
        (devices(json!({ "disks": [{ "name": "a" }] })), "'a' not found"),
        (instance(json!({ "hostname": "a.b" })), "DNS_LABEL"),
        (without_storage, "Missing Data volume PVC or Storage"),
        (
            merged(vm_specs::data_volume("ReadWriteOnce"), vm_specs::claim("other")),
            "must be referenced",
        ),
    ] {
        assert_refused(
            case.api
                .dry_run(VM, "a", json!({ "spec": vm_specs::with([patch]) }))
                .await,
            words,
        );
    }
    let without_memory = json!({ "spec": { "domain": { "devices": {} } } });
    assert_refused(
        case.api.dry_run(VMI, "a", without_memory).await,
        "no memory requested",
    );
    let of_nothing = json!({ "spec": { "vmiName": "absent" } });
    assert_refused(
        case.api.dry_run(MIGRATION, "a", of_nothing).await,
        "does not exist",
    );
    Ok(())
}

/// The guest boots from the first disk, so listing only the cloud-init disk leaves it nothing to boot.
pub async fn unlisted_disks_come_last(case: &Case<impl Subject>) -> Result<()> {
    let volumes = json!([
        { "name": "root", "containerDisk": { "image": NODE_IMAGE } },
        { "name": "seed", "cloudInitConfigDrive": { "secretRef": { "name": "seed" } } },
    ]);
    for (listed, order) in [
        (json!([]), ["root", "seed"]),
        (json!([{ "name": "seed" }]), ["seed", "root"]),
    ] {
        let patch = instance(json!({ "volumes": volumes, "domain": { "devices": { "disks": listed } } }));
        let vmi = case
            .api
            .dry_run(VMI, "a", vm_specs::with([patch])["template"].take())
            .await?;
        let disks = items(&vmi["spec"]["domain"]["devices"]["disks"]);
        assert_eq!(
            Vec::from_iter(disks.iter().map(|disk| text(&disk["name"]))),
            order
        );
    }
    Ok(())
}
