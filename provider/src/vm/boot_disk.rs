//! Makes sure that a VM boots from its root volume. No I/O.
//!
//! A guest boots from the disk with the lowest `bootOrder` or, if none has one, from the first. KubeVirt gives
//! the volumes that have no disk theirs after all listed ones, and so after the cloud-init disk.

use serde_json::{Value, json};

const CLOUD_INIT_SOURCES: [&str; 2] = ["cloudInitConfigDrive", "cloudInitNoCloud"];
/// The other volume sources that cannot hold an operating system.
const DATA_SOURCES: [&str; 9] = [
    "configMap",
    "containerPath",
    "downwardAPI",
    "downwardMetrics",
    "emptyDisk",
    "memoryDump",
    "secret",
    "serviceAccount",
    "sysprep",
];

/// Edits the template's `disks`, before ours is added. Listed disks keep their places, and so their names in
/// the guest.
pub fn choose(disks: &mut Vec<Value>, volumes: &[Value], devices: &Value) {
    let listed = |field: &str| devices[field].as_array().into_iter().flatten();
    let has_source = |name: &Value, sources: &[&str]| {
        let volume = volumes.iter().find(|volume| volume["name"] == *name);
        volume.is_some_and(|volume| sources.iter().any(|source| !volume[source].is_null()))
    };
    for disk in disks
        .iter_mut()
        .filter(|disk| has_source(&disk["name"], &CLOUD_INIT_SOURCES))
    {
        if let Value::Object(fields) = disk {
            fields.remove("bootOrder");
        }
    }
    if disks
        .iter()
        .chain(listed("interfaces"))
        .any(|device| !device["bootOrder"].is_null())
    {
        return;
    }

    let is_cdrom = |disk: &Value| !disk["cdrom"].is_null();
    let can_boot = |name: &&Value| {
        name.is_string()
            && !has_source(name, &CLOUD_INIT_SOURCES)
            && !has_source(name, &DATA_SOURCES)
            && !listed("filesystems").any(|filesystem| filesystem["name"] == **name)
            && !disks.iter().any(|disk| disk["name"] == **name && is_cdrom(disk))
    };
    let Some(root) = disks
        .iter()
        .chain(volumes)
        .map(|entry| &entry["name"])
        .find(can_boot)
        .cloned()
    else {
        return;
    };
    let index = disks
        .iter()
        .position(|disk| disk["name"] == root)
        .unwrap_or_else(|| {
            disks.push(json!({ "name": root }));
            disks.len() - 1
        });
    if !disks[..index].iter().all(is_cdrom) {
        disks[index]["bootOrder"] = json!(1);
    }
}
