//! The fields of KubeVirt's kinds that capkv reads.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::meta::{Meta, Present};
use crate::quantity::Amount;

resource! {
    VirtualMachine(VmSpec, VmStatus) in "kubevirt.io", "v1", "virtualmachines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmSpec {
    pub run_strategy: String,
    /// The deprecated way to say `Always` or `Halted`.
    pub running: Option<bool>,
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
#[serde(default, rename_all = "camelCase")]
pub struct VmiTemplateSpec {
    pub readiness_probe: Option<Present>,
    pub hostname: Option<String>,
    pub domain: Domain,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Domain {
    pub cpu: Cpu,
    pub memory: Memory,
    pub devices: Devices,
}

/// What is not stated is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cpu {
    pub sockets: u32,
    pub cores: u32,
    pub threads: u32,
    pub max_sockets: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Memory {
    pub guest: Amount,
    pub max_guest: Amount,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Devices {
    pub disks: Vec<Disk>,
    pub interfaces: Vec<InterfaceBinding>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InterfaceBinding {
    pub masquerade: Option<Present>,
    pub passt_binding: Option<Present>,
    pub ports: Vec<Present>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    pub name: String,
    pub boot_order: Option<u32>,
    pub cdrom: Option<Present>,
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
        let direct = self
            .persistent_volume_claim
            .as_ref()
            .map(|claim| claim.claim_name.as_str());
        self.data_volume
            .as_ref()
            .map(|data_volume| data_volume.name.as_str())
            .or(direct)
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
    pub start_failure: Option<Box<StartFailure>>,
}

/// Present from when an instance ends without having run, until one runs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct StartFailure {
    #[serde(rename = "lastFailedVMIUID")]
    pub last_failed_vmi_uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<Timestamp>,
}

impl Condition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

/// Whether only the launcher Pod's readiness gate keeps a guest that is not paused from being ready.
/// The gate means "not paused", and KubeVirt sets it on a migration's new Pod just after the handover.
fn waits_for_gate(conditions: &[Condition]) -> bool {
    conditions
        .iter()
        .any(|condition| condition.kind == "Ready" && condition.reason == "ReadinessGatesNotReady")
        && !is_paused(conditions)
}

/// The `Ready` condition, if it says only that the launcher Pod is ending, as a migration's old Pod does while the
/// guest runs on in the new one. A container that is not ready may also mean that the guest fails its probe.
fn pod_is_ending(conditions: &[Condition], has_probe: bool) -> Option<&Condition> {
    let ready = conditions.iter().find(|condition| condition.kind == "Ready")?;
    let is_ending = ready.reason == "PodTerminating" || (ready.reason == "ContainersNotReady" && !has_probe);
    (is_ending && !is_paused(conditions)).then_some(ready)
}

fn is_paused(conditions: &[Condition]) -> bool {
    conditions
        .iter()
        .any(|condition| condition.kind == "Paused" && condition.is_true())
}

/// The hostname that is stated, else the name up to its first dot.
fn guest_hostname<'a>(stated: Option<&'a str>, name: &'a str) -> &'a str {
    let label = name.split('.').next().unwrap_or_default();
    stated
        .filter(|hostname| !hostname.is_empty())
        .unwrap_or(&label[..label.floor_char_boundary(63)])
}

impl VirtualMachine {
    /// The hostname that KubeVirt gives the guest of its next instance.
    pub fn hostname(&self) -> &str {
        guest_hostname(self.spec.template.spec.hostname.as_deref(), self.name())
    }

    /// KubeVirt's word for its state, such as `Starting`. Empty until KubeVirt has reported.
    pub fn state(&self) -> &str {
        self.status.as_ref().map_or("", |status| &status.printable_status)
    }

    /// A migration's handover does not interrupt this.
    pub fn is_ready(&self) -> bool {
        let Some(status) = self.status.as_ref().filter(|_| !self.is_deleting()) else {
            return false;
        };
        let has_probe = self.spec.template.spec.readiness_probe.is_some();
        let is_at_handover = match self.state() {
            "Migrating" => {
                waits_for_gate(&status.conditions) || pod_is_ending(&status.conditions, has_probe).is_some()
            }
            "Running" => waits_for_gate(&status.conditions),
            _ => false,
        };
        status.ready || is_at_handover
    }

    /// Whichever of the two fields gives it.
    pub fn run_strategy(&self) -> &str {
        match (self.spec.run_strategy.as_str(), self.spec.running) {
            ("", Some(false)) => "Halted",
            ("", _) => "Always",
            (stated, _) => stated,
        }
    }

    /// Whether it is off, and KubeVirt would accept `virtctl start` for it.
    pub fn waits_to_be_started(&self) -> bool {
        self.state() == "Stopped" && matches!(self.run_strategy(), "Halted" | "Manual" | "RerunOnFailure")
    }

    /// The Secret that the guest's user data comes from. KubeVirt uses the first cloud-init volume only.
    pub fn user_data_secret(&self) -> Option<&str> {
        let cloud_init = self.spec.template.spec.volumes.iter().find_map(|volume| {
            volume
                .cloud_init_config_drive
                .as_ref()
                .or(volume.cloud_init_no_cloud.as_ref())
        })?;
        cloud_init.secret_ref.as_ref().map(|secret| secret.name.as_str())
    }

    /// Whether KubeVirt makes a new instance when the present one is deleted.
    pub fn starts_by_itself(&self) -> bool {
        matches!(self.run_strategy(), "Always" | "Once")
    }

    /// Whether a restart would lose what was written to the disk that the guest boots from. A guest that
    /// boots from a CD-ROM keeps its state on the next disk.
    pub fn forgets_on_restart(&self) -> bool {
        let VmiTemplateSpec { domain, volumes, .. } = &self.spec.template.spec;
        let mut disks: Vec<&Disk> = domain.devices.disks.iter().collect();
        disks.sort_by_key(|disk| disk.boot_order.unwrap_or(u32::MAX));
        let with_disk = disks
            .iter()
            .filter_map(|disk| volumes.iter().find(|volume| volume.name == disk.name));
        let is_cdrom = |volume: &Volume| {
            disks
                .iter()
                .any(|disk| disk.name == volume.name && disk.cdrom.is_some())
        };
        let has_claim = volumes.iter().any(|volume| volume.claim().is_some());
        // KubeVirt gives the other volumes disks too, after those that are listed.
        with_disk
            .chain(volumes)
            .filter(|volume| !(has_claim && is_cdrom(volume)))
            .find(|volume| volume.cloud_init_config_drive.is_none() && volume.cloud_init_no_cloud.is_none())
            .is_some_and(|boot| {
                boot.container_disk.is_some() || boot.ephemeral.is_some() || boot.empty_disk.is_some()
            })
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }
}

resource! {
    VirtualMachineInstance(VmiSpec, VmiStatus) in "kubevirt.io", "v1", "virtualmachineinstances"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiSpec {
    pub architecture: Architecture,
    pub readiness_probe: Option<Present>,
    pub eviction_strategy: String,
    pub hostname: Option<String>,
    pub networks: Vec<Network>,
    pub node_selector: BTreeMap<String, String>,
    pub domain: InstanceDomain,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Arm64,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct InstanceDomain {
    pub cpu: Cpu,
    pub memory: Memory,
    pub firmware: Firmware,
    pub devices: InstanceDevices,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct InstanceDevices {
    pub interfaces: Vec<InterfaceBinding>,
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
    pub multus: Option<Multus>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Multus {
    /// It takes the place of the pod network.
    pub default: bool,
}

impl Network {
    /// Whether the launcher Pod's address is on it.
    pub fn is_primary(&self) -> bool {
        self.pod.is_some() || self.multus.as_ref().is_some_and(|multus| multus.default)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiStatus {
    pub phase: String,
    pub node_name: Option<String>,
    pub evacuation_node_name: String,
    pub conditions: Vec<Condition>,
    pub interfaces: Vec<Interface>,
    /// The latest migration's. It stays when that is over.
    pub migration_state: Option<Box<MigrationState>>,
    /// What the guest has now, which is less than the spec while a hot-plug is under way.
    #[serde(rename = "currentCPUTopology")]
    pub current_cpu_topology: Cpu,
    pub memory: MemoryStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemoryStatus {
    pub guest_current: Amount,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MigrationState {
    pub completed: bool,
    pub end_timestamp: Option<Timestamp>,
    pub failed: bool,
    pub failure_reason: String,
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
        self.status
            .as_ref()?
            .conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    /// Running, and not on its way out.
    pub fn is_running(&self) -> bool {
        !self.is_deleting()
            && self
                .status
                .as_ref()
                .is_some_and(|status| status.phase == "Running")
    }

    /// A migration's handover does not interrupt this.
    pub fn is_ready(&self) -> bool {
        self.is_running()
            && (self.condition("Ready").is_some_and(Condition::is_true) || self.is_at_handover())
    }

    fn is_at_handover(&self) -> bool {
        /// How long after a migration's end the old Pod may still give the `Ready` condition its reason.
        const LAG: SignedDuration = SignedDuration::from_secs(30);
        let Some(status) = &self.status else { return false };
        let Some(migration) = status.migration_state.as_ref().filter(|state| !state.failed) else {
            return false;
        };
        let is_of_old_pod = |ready: &Condition| match ready.last_transition_time.zip(migration.end_timestamp)
        {
            Some((since, end)) => since.duration_since(end) <= LAG,
            None => !migration.completed,
        };
        waits_for_gate(&status.conditions)
            || pod_is_ending(&status.conditions, self.spec.readiness_probe.is_some())
                .is_some_and(is_of_old_pod)
    }

    pub fn host(&self) -> Option<&str> {
        self.status
            .as_ref()?
            .node_name
            .as_deref()
            .filter(|host| !host.is_empty())
    }

    /// Whether the guest has a private address on the pod network, the same in every VM.
    pub fn is_masqueraded(&self) -> bool {
        self.spec
            .domain
            .devices
            .interfaces
            .iter()
            .any(|interface| interface.masquerade.is_some())
    }

    /// Its guest has stopped for good.
    pub fn has_ended(&self) -> bool {
        self.status
            .as_ref()
            .is_some_and(|status| ["Succeeded", "Failed"].contains(&status.phase.as_str()))
    }

    /// The host that this must leave, if KubeVirt leaves that to us.
    pub fn host_to_leave(&self) -> Option<&str> {
        let marked = &self.status.as_ref()?.evacuation_node_name;
        let is_left_to_us = self.spec.eviction_strategy == "External" && !self.has_ended();
        self.host().filter(|host| is_left_to_us && host == marked)
    }

    /// The hostname that KubeVirt gives the guest, which a kubelet registers under.
    pub fn hostname(&self) -> &str {
        guest_hostname(self.spec.hostname.as_deref(), self.name())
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
    pub conditions: Vec<Condition>,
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
mod tests;
