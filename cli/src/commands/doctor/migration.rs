//! The check for VMs that a host drain cannot migrate. No I/O.

use capkv_api::meta::Meta;
use serde_json::Value;

use super::facts::Facts;
use super::findings::{Findings, named};
use crate::read::inventory::find;
use crate::read::kinds::KubevirtMachine;
use crate::read::survey::owns;

const TIED: &str = "A host drain cannot migrate its VM";
const SHARED: &str = "ReadWriteMany";
const SHARE_DISKS: &str = "Use a template whose disks are ReadWriteMany, on a storage class that offers it";

pub fn check(facts: &Facts, findings: &mut Findings) {
    for machine in &facts.survey.inventory.kubevirt_machines {
        if let Some(disk) = disk_templates(machine).iter().find(|disk| is_unshared(disk)) {
            findings.warn(
                named(machine),
                format!("{TIED}: disk {} is not {SHARED}", disk["metadata"]["name"]),
                SHARE_DISKS,
            );
            continue;
        }
        let place = facts.survey.machine_place(machine);
        let Some((_, site, _)) = facts.site(&place, findings) else {
            continue;
        };
        // A delivered VM has its instance's conditions. Any other's may be those of a former instance.
        let verdict = if facts.survey.only_delivers(&place) {
            let Some(vms) = findings.need(&site.vms, "VMs", &place) else {
                continue;
            };
            find(vms, &place.namespace, machine.name()).and_then(|vm| vm.condition("LiveMigratable"))
        } else {
            let Some(vmis) = findings.need(&site.vmis, "VM instances", &place) else {
                continue;
            };
            let vmi = find(vmis, &place.namespace, machine.name()).filter(|vmi| owns(machine, *vmi));
            vmi.and_then(|vmi| vmi.condition("LiveMigratable"))
        };
        match verdict {
            Some(verdict) if verdict.is_true() => {}
            Some(verdict) => {
                let cause = if verdict.message.is_empty() {
                    &verdict.reason
                } else {
                    &verdict.message
                };
                findings.warn(
                    named(machine),
                    format!("{TIED}: {cause}"),
                    remedy(&verdict.reason),
                );
            }
            None => findings.not_checked(
                named(machine),
                "KubeVirt has not said whether its VM can migrate",
                "Run this again once the VM runs",
            ),
        }
    }
}

fn remedy(reason: &str) -> &'static str {
    match reason {
        "DisksNotLiveMigratable" => SHARE_DISKS,
        "InterfaceNotLiveMigratable" => {
            "Give workers the passt binding. If the infra network moves a Pod's address with its VM, keep bridge, \
             with the annotation kubevirt.io/allow-pod-bridge-network-live-migration"
        }
        _ => "Use a template without that obstacle, or accept that its Node is drained instead",
    }
}

pub fn disk_templates(machine: &KubevirtMachine) -> Vec<Value> {
    let templates = machine.spec.vm_spec().remove("dataVolumeTemplates");
    templates
        .and_then(|templates| serde_json::from_value(templates).ok())
        .unwrap_or_default()
}

/// With no modes stated, the storage class decides.
fn is_unshared(disk: &Value) -> bool {
    let modes = ["storage", "pvc"]
        .iter()
        .find_map(|section| disk["spec"][section]["accessModes"].as_array());
    modes.is_some_and(|modes| !modes.is_empty() && modes.iter().all(|mode| mode != SHARED))
}
