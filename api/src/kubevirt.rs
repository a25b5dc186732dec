//! The fields of KubeVirt's kinds that capkv reads.

use serde::Deserialize;

use crate::meta::Meta;

resource! {
    VirtualMachine(VmSpec, VmStatus) in "kubevirt.io", "v1", "virtualmachines"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmSpec {
    pub template: VmiTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmiTemplate {
    pub spec: VmiTemplateSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmiTemplateSpec {
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub cloud_init_config_drive: Option<CloudInit>,
    pub cloud_init_no_cloud: Option<CloudInit>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudInit {
    pub secret_ref: Option<SecretName>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct SecretName {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmStatus {
    pub printable_status: String,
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

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.kind == kind)
    }
}

resource! {
    VirtualMachineInstance(VmiSpec, VmiStatus) in "kubevirt.io", "v1", "virtualmachineinstances"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VmiSpec {
    pub hostname: Option<String>,
    pub networks: Vec<Network>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Network {
    pub name: String,
    pub pod: Option<PodNetwork>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct PodNetwork {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmiStatus {
    pub phase: String,
    pub node_name: Option<String>,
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

    /// The hostname that KubeVirt gives the guest, which a kubelet registers under.
    pub fn hostname(&self) -> &str {
        let from_name = || {
            let label = self.name().split('.').next().unwrap_or_default();
            &label[..label.floor_char_boundary(63)]
        };
        self.spec.hostname.as_deref().filter(|hostname| !hostname.is_empty()).unwrap_or_else(from_name)
    }
}
