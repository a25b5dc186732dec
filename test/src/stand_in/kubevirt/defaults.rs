//! What admission adds to a new VM, VMI or migration.

use serde_json::{Value, json};

use super::objects::{MIGRATED_VMI_LABEL, entering, label_value};
use super::{MIGRATION_FINALIZER, VMI_FINALIZER, resize};
use crate::api::{items, merged, text};

pub fn of_vm(vm: Value, uuid: &str) -> Value {
    let domain = json!({ "machine": { "type": "q35" }, "firmware": { "uuid": uuid } });
    merged(
        json!({ "spec": { "template": { "spec": { "architecture": "amd64", "domain": domain } } } }),
        vm,
    )
}

pub fn of_vmi(mut vmi: Value) -> Value {
    let spec = &mut vmi["spec"];
    let devices = spec["domain"]["devices"].clone();
    if items(&spec["networks"]).is_empty()
        && items(&devices["interfaces"]).is_empty()
        && devices["autoattachPodInterface"] != false
    {
        spec["networks"] = json!([{ "name": "default", "pod": {} }]);
        spec["domain"]["devices"]["interfaces"] = json!([{ "name": "default", "bridge": {} }]);
    }
    // Volumes without a disk get one, after all the disks that are listed.
    for volume in items(&spec["volumes"].clone()) {
        let mut listed = items(&devices["disks"])
            .iter()
            .chain(items(&devices["filesystems"]));
        if !listed.any(|device| device["name"] == volume["name"]) {
            push(
                &mut spec["domain"]["devices"]["disks"],
                json!({ "name": volume["name"], "disk": {} }),
            );
        }
    }
    if spec["evictionStrategy"].is_null() {
        spec["evictionStrategy"] = json!("None");
    }
    push(&mut vmi["metadata"]["finalizers"], json!(VMI_FINALIZER));
    let status = entering(&vmi, "Pending");
    resize::with_defaults(merged(vmi, json!({ "status": status })))
}

pub fn of_migration(mut migration: Value) -> Value {
    let vmi = label_value(text(&migration["spec"]["vmiName"]));
    migration["metadata"]["labels"][MIGRATED_VMI_LABEL] = json!(vmi);
    push(
        &mut migration["metadata"]["finalizers"],
        json!(MIGRATION_FINALIZER),
    );
    migration
}

fn push(list: &mut Value, item: Value) {
    *list = items(list).iter().cloned().chain([item]).collect();
}
