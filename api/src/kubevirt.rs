//! The fields of KubeVirt's kinds that capkv reads.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::meta::{Meta, Present};

resource! {
    VirtualMachine(VmSpec, VmStatus) in "kubevirt.io", "v1", "virtualmachines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmSpec {
    pub run_strategy: String,
    pub data_volume_templates: Vec<DataVolumeTemplate>,
    pub template: VmiTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DataVolumeTemplate {
    pub metadata: Named,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmiTemplate {
    pub spec: VmiTemplateSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmiTemplateSpec {
    pub domain: Domain,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Domain {
    pub devices: Devices,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Devices {
    pub disks: Vec<Disk>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    pub name: String,
    pub boot_order: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub data_volume: Option<Box<Named>>,
    pub persistent_volume_claim: Option<Box<Claim>>,
    pub container_disk: Option<Present>,
    pub ephemeral: Option<Present>,
    pub empty_disk: Option<Present>,
    pub cloud_init_config_drive: Option<CloudInit>,
    pub cloud_init_no_cloud: Option<CloudInit>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Claim {
    pub claim_name: String,
}

impl Volume {
    /// A DataVolume's claim has its name.
    pub fn claim(&self) -> Option<&str> {
        let direct = self.persistent_volume_claim.as_ref().map(|it| it.claim_name.as_str());
        self.data_volume.as_ref().map(|it| it.name.as_str()).or(direct)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudInit {
    pub secret_ref: Option<Named>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmStatus {
    pub printable_status: String,
    pub ready: bool,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

impl VirtualMachine {
    /// The Secret that the guest's user data comes from. KubeVirt uses the first cloud-init volume only.
    pub fn user_data_secret(&self) -> Option<&str> {
        let cloud_init = self.spec.template.spec.volumes.iter().find_map(|volume| {
            volume.cloud_init_config_drive.as_ref().or(volume.cloud_init_no_cloud.as_ref())
        })?;
        cloud_init.secret_ref.as_ref().map(|secret| secret.name.as_str())
    }

    /// Whether KubeVirt makes a new instance when the present one is deleted.
    pub fn starts_by_itself(&self) -> bool {
        !["Manual", "RerunOnFailure"].contains(&self.spec.run_strategy.as_str())
    }

    /// Whether a restart would lose what was written to the disk that the guest boots from.
    pub fn forgets_on_restart(&self) -> bool {
        let VmiTemplateSpec { domain, volumes } = &self.spec.template.spec;
        let mut disks: Vec<&Disk> = domain.devices.disks.iter().collect();
        disks.sort_by_key(|disk| disk.boot_order.unwrap_or(u32::MAX));
        let with_disk =
            disks.iter().filter_map(|disk| volumes.iter().find(|volume| volume.name == disk.name));
        // KubeVirt gives the other volumes disks too, after those that are listed.
        with_disk
            .chain(volumes)
            .find(|volume| volume.cloud_init_config_drive.is_none() && volume.cloud_init_no_cloud.is_none())
            .is_some_and(|boot| {
                boot.container_disk.is_some() || boot.ephemeral.is_some() || boot.empty_disk.is_some()
            })
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.kind == kind)
    }
}

resource! {
    VirtualMachineInstance(VmiSpec, VmiStatus) in "kubevirt.io", "v1", "virtualmachineinstances"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiSpec {
    pub eviction_strategy: String,
    pub hostname: Option<String>,
    pub networks: Vec<Network>,
    pub node_selector: BTreeMap<String, String>,
    pub domain: InstanceDomain,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct InstanceDomain {
    pub firmware: Firmware,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Firmware {
    pub uuid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Network {
    pub name: String,
    pub pod: Option<Present>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiStatus {
    pub phase: String,
    pub node_name: Option<String>,
    pub evacuation_node_name: String,
    pub conditions: Vec<Condition>,
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    /// The network's name. Interfaces that exist only inside the guest have none.
    pub name: String,
    pub ip_address: String,
    pub ip_addresses: Vec<String>,
    pub info_source: String,
}

impl VirtualMachineInstance {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.kind == kind)
    }

    /// Running, and not on its way out.
    pub fn is_running(&self) -> bool {
        !self.is_deleting() && self.status.as_ref().is_some_and(|status| status.phase == "Running")
    }

    pub fn is_ready(&self) -> bool {
        self.is_running() && self.condition("Ready").is_some_and(Condition::is_true)
    }

    pub fn host(&self) -> Option<&str> {
        self.status.as_ref()?.node_name.as_deref().filter(|host| !host.is_empty())
    }

    /// Its guest has stopped for good.
    pub fn has_ended(&self) -> bool {
        self.status.as_ref().is_some_and(|status| ["Succeeded", "Failed"].contains(&status.phase.as_str()))
    }

    /// The host that this must leave, if KubeVirt leaves that to us.
    pub fn host_to_leave(&self) -> Option<&str> {
        let marked = &self.status.as_ref()?.evacuation_node_name;
        let is_left_to_us = self.spec.eviction_strategy == "External" && !self.has_ended();
        self.host().filter(|host| is_left_to_us && host == marked)
    }

    /// The hostname that KubeVirt gives the guest, which a kubelet registers under.
    pub fn hostname(&self) -> &str {
        let from_name = || {
            let label = self.name().split('.').next().unwrap_or_default();
            &label[..label.floor_char_boundary(63)]
        };
        self.spec.hostname.as_deref().filter(|hostname| !hostname.is_empty()).unwrap_or_else(from_name)
    }
}

resource! {
    /// A VirtualMachineInstance, read for its volumes, which may have been plugged into it alone.
    InstanceVolumes(VmiTemplateSpec) in "kubevirt.io", "v1", "virtualmachineinstances"
}

resource! {
    VirtualMachineInstanceMigration(Present, MigrationStatus) in "kubevirt.io", "v1", "virtualmachineinstancemigrations"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MigrationStatus {
    pub phase: String,
}

resource! {
    DataVolume(Present, DataVolumeStatus) in "cdi.kubevirt.io", "v1beta1", "datavolumes"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DataVolumeStatus {
    pub phase: String,
    pub progress: String,
    pub conditions: Vec<Condition>,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_boot_disk_decides_what_a_restart_loses() {
        let volumes = json!([
            { "name": "seed", "cloudInitNoCloud": {} },
            { "name": "image", "containerDisk": { "image": "x" } },
            { "name": "claim", "dataVolume": { "name": "x" } },
        ]);
        for (disks, forgets) in [
            (json!([]), true),
            (json!([{ "name": "seed" }]), true),
            (json!([{ "name": "claim" }, { "name": "image" }]), false),
            (json!([{ "name": "image" }, { "name": "claim", "bootOrder": 2 }]), false),
            (json!([{ "name": "claim", "bootOrder": 2 }, { "name": "image", "bootOrder": 1 }]), true),
        ] {
            let spec = json!({ "domain": { "devices": { "disks": disks } }, "volumes": volumes });
            let vm: VirtualMachine =
                serde_json::from_value(json!({ "spec": { "template": { "spec": spec } } })).unwrap();
            assert_eq!(vm.forgets_on_restart(), forgets, "{disks}");
        }
    }
}
