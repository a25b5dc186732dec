//! The mistakes for which admission refuses an object. Each message has the key words of KubeVirt's.

use serde_json::Value;

use super::devices::memory;
use super::objects::{MIGRATED_VMI_LABEL, has_ended, label_value};
use super::storage::claim_of;
use crate::api::{Api, condition, items, name, text};
use crate::kinds::{MIGRATION, VMI};

const RUN_STRATEGIES: [&str; 5] = ["Always", "RerunOnFailure", "Once", "Manual", "Halted"];
const BINDINGS: [&str; 5] = ["bridge", "masquerade", "passtBinding", "sriov", "binding"];

type Checked = Result<(), String>;

fn require(holds: bool, message: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(message.into()) }
}

/// A VM without memory passes, and then gets no VMI.
pub fn check_vm(spec: &Value) -> Checked {
    let instance = &spec["template"]["spec"];
    require(instance.is_object(), "missing virtual machine template")?;
    match (spec["runStrategy"].as_str(), spec["running"].as_bool()) {
        (None, None) => return Err("RunStrategy must be specified".into()),
        (Some(_), Some(_)) => return Err("Running and RunStrategy are mutually exclusive".into()),
        (Some(strategy), None) => require(
            RUN_STRATEGIES.contains(&strategy),
            format!("Invalid RunStrategy ({strategy})"),
        )?,
        (None, Some(_)) => {}
    }
    let is_sized = memory(instance).is_some() || !instance["domain"]["cpu"]["cores"].is_null();
    require(
        spec["instancetype"].is_null() || !is_sized,
        "CPU or memory conflicts with selected instance type",
    )?;
    for template in items(&spec["dataVolumeTemplates"]) {
        let has_storage = ["pvc", "storage"]
            .iter()
            .any(|key| template["spec"][key].is_object());
        require(has_storage, "Missing Data volume PVC or Storage")?;
        let is_used = items(&instance["volumes"])
            .iter()
            .any(|volume| claim_of(volume) == Some(name(template)));
        require(
            is_used,
            format!(
                "DataVolumeTemplate {} must be referenced by a volume",
                name(template)
            ),
        )?;
    }
    check_devices(instance)
}

pub fn check_vmi(spec: &Value) -> Checked {
    require(memory(spec).is_some(), "no memory requested")?;
    check_devices(spec)
}

fn check_devices(spec: &Value) -> Checked {
    let devices = &spec["domain"]["devices"];
    let (networks, interfaces) = (items(&spec["networks"]), items(&devices["interfaces"]));
    each_is_among("networks", networks, interfaces)?;
    each_is_among("domain.devices.interfaces", interfaces, networks)?;
    each_is_among(
        "domain.devices.disks",
        items(&devices["disks"]),
        items(&spec["volumes"]),
    )?;
    for interface in interfaces {
        require(
            interface.get("passt").is_none(),
            "the passt binding is discontinued",
        )?;
        let bindings = BINDINGS
            .iter()
            .filter(|binding| interface.get(binding).is_some())
            .count();
        require(
            bindings == 1,
            format!("{} must have exactly one binding", interface["name"]),
        )?;
        let is_on_pod_network = networks
            .iter()
            .any(|network| network["name"] == interface["name"] && network.get("pod").is_some());
        require(
            interface.get("masquerade").is_none() || is_on_pod_network,
            "Masquerade interface only implemented with pod network",
        )?;
    }
    let hostname = text(&spec["hostname"]);
    let is_allowed = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '-';
    require(
        hostname.len() <= 63 && hostname.chars().all(is_allowed) && hostname.trim_matches('-') == hostname,
        "hostname does not conform to the kubernetes DNS_LABEL rules",
    )
}

fn each_is_among(field: &str, these: &[Value], those: &[Value]) -> Checked {
    these.iter().enumerate().try_for_each(|(index, this)| {
        let message = format!("{field}[{index}].name '{}' not found.", text(&this["name"]));
        require(those.iter().any(|that| that["name"] == this["name"]), message)
    })
}

pub async fn check_migration(api: &Api, migration: &Value) -> anyhow::Result<Checked> {
    let vmi_name = text(&migration["spec"]["vmiName"]);
    let others = api
        .list(
            MIGRATION,
            &format!("{MIGRATED_VMI_LABEL}={}", label_value(vmi_name)),
        )
        .await?;
    Ok(match api.find(VMI, vmi_name).await? {
        None => Err(format!("the VMI \"{}/{vmi_name}\" does not exist", api.namespace)),
        Some(vmi) if has_ended(&vmi) => Err("Cannot migrate VMI in finalized state.".into()),
        Some(vmi) if condition(&vmi, "LiveMigratable")["status"] == "False" => Err(format!(
            "Cannot migrate VMI, Reason: {}",
            text(&condition(&vmi, "LiveMigratable")["reason"])
        )),
        Some(_) => require(others.iter().all(has_ended), "in-flight migration detected"),
    })
}
