//! What follows from a VMI's spec: its memory, hostname, boot disk and interfaces, and whether it can migrate.

use serde_json::{Value, json};

use super::objects::annotation;
use super::storage::Claim;
use crate::api::{items, merged, name, text, uid};

const BRIDGE_MAY_MIGRATE: &str = "kubevirt.io/allow-pod-bridge-network-live-migration";

pub fn memory(spec: &Value) -> Option<&Value> {
    [
        "/memory/guest",
        "/resources/requests/memory",
        "/resources/limits/memory",
    ]
    .iter()
    .find_map(|path| spec["domain"].pointer(path))
}

pub fn hostname(vmi: &Value) -> String {
    let from_name = || name(vmi).split('.').next().unwrap_or_default();
    format!(
        "{:.63}",
        vmi["spec"]["hostname"].as_str().unwrap_or_else(from_name)
    )
}

/// The volume of the disk with the lowest boot order, or else of the first disk. Null if there is none.
pub fn boot_volume(vmi: &Value) -> &Value {
    let disks = items(&vmi["spec"]["domain"]["devices"]["disks"]).iter();
    let disk = disks
        .min_by_key(|disk| disk["bootOrder"].as_u64().unwrap_or(u64::MAX))
        .unwrap_or(&Value::Null);
    items(&vmi["spec"]["volumes"])
        .iter()
        .find(|volume| volume["name"] == disk["name"])
        .unwrap_or(&Value::Null)
}

pub fn cloud_init(volume: &Value) -> Option<&Value> {
    volume
        .get("cloudInitConfigDrive")
        .or(volume.get("cloudInitNoCloud"))
}

/// The interface on the pod network. Null if there is none.
pub fn pod_interface(vmi: &Value) -> &Value {
    let is_on_pod_network = |interface: &&Value| {
        items(&vmi["spec"]["networks"])
            .iter()
            .any(|network| network["name"] == interface["name"] && network["pod"].is_object())
    };
    items(&vmi["spec"]["domain"]["devices"]["interfaces"])
        .iter()
        .find(is_on_pod_network)
        .unwrap_or(&Value::Null)
}

/// The interfaces for a VMI's status, the pod network's first. Only that one has an address, and only once the
/// guest runs at `address`.
pub fn interfaces(vmi: &Value, address: Option<&str>) -> Vec<Value> {
    let mut listed: Vec<_> = items(&vmi["spec"]["domain"]["devices"]["interfaces"])
        .iter()
        .collect();
    listed.sort_by_key(|interface| *interface != pod_interface(vmi));
    let describe = |(index, interface): (usize, &Value)| {
        let known = json!({ "name": interface["name"], "podInterfaceName": format!("eth{index}") });
        let Some(address) = address else { return known };
        let digits = uid(vmi);
        let made_up = format!(
            "02:{}:{}:{}:00:{index:02x}",
            &digits[..2],
            &digits[2..4],
            &digits[4..6]
        );
        let link = json!({ "mac": interface["macAddress"].as_str().unwrap_or(&made_up), "linkState": "up" });
        let source = if interface == pod_interface(vmi) {
            json!({ "infoSource": "domain", "ipAddress": address, "ipAddresses": [address] })
        } else {
            json!({ "infoSource": "domain, multus-status" })
        };
        merged(merged(known, link), source)
    };
    listed.into_iter().enumerate().map(describe).collect()
}

/// The first obstacle to a live migration, as a reason and a message.
pub fn why_not_migratable(vmi: &Value, claims: &[Claim]) -> Option<(&'static str, String)> {
    let (interface, devices) = (pod_interface(vmi), &vmi["spec"]["domain"]["devices"]);
    let can_move = interface.is_null()
        || ["masquerade", "passtBinding"]
            .iter()
            .any(|binding| interface.get(binding).is_some())
        || (interface.get("bridge").is_some() && annotation(vmi, BRIDGE_MAY_MIGRATE).is_some());
    if !can_move {
        let message = format!(
            "the binding of interface {} cannot migrate",
            text(&interface["name"])
        );
        return Some(("InterfaceNotLiveMigratable", message));
    }
    if ["gpus", "hostDevices"]
        .iter()
        .any(|kind| !items(&devices[kind]).is_empty())
    {
        return Some((
            "HostDeviceNotLiveMigratable",
            "the VMI has a device of its host".into(),
        ));
    }
    let claim = claims.iter().find(|claim| !claim.is_shared)?;
    Some((
        "DisksNotLiveMigratable",
        format!("PVC {} is not shared", claim.name),
    ))
}
