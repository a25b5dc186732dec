//! The operator's settings: which infra classes a tenant may use, and under which names. No I/O.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use capkv_api::names::{is_dns_label, is_object_name};
use capkv_runtime::yaml::{self, or_default};
use serde::{Deserialize, Serialize};
use serde_saphyr::UserMessageFormatter;
use tonic::Status;

use crate::volume::{Attributes, key, topology};

/// Whatever it does not allow is refused.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Config {
    #[serde(deserialize_with = "or_default")]
    pub storage_classes: Vec<Class>,
    #[serde(deserialize_with = "or_default")]
    pub failure_domains: Vec<Domain>,
    #[serde(deserialize_with = "or_default")]
    allow_all: bool,
    #[serde(deserialize_with = "or_default")]
    allow_default: bool,
    #[serde(deserialize_with = "or_default")]
    allow_list: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    storage_snapshot_mapping: Vec<Group>,
}

/// A StorageClass and a VolumeSnapshotClass that the tenant gets.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Class {
    pub name: String,
    /// Empty for the infra cluster's default, as is the next.
    #[serde(deserialize_with = "or_default")]
    pub infra_storage_class_name: String,
    #[serde(deserialize_with = "or_default")]
    pub infra_snapshot_class_name: String,
    #[serde(deserialize_with = "or_default")]
    pub default: bool,
    pub reclaim_policy: Option<ReclaimPolicy>,
    #[serde(deserialize_with = "or_default")]
    pub mount_options: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub parameters: Attributes,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum ReclaimPolicy {
    Delete,
    Retain,
}

/// A further infra cluster that has some of the tenant's VMs.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Domain {
    pub name: String,
    pub kubeconfig: PathBuf,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
}

/// Infra classes that go together.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Group {
    #[serde(deserialize_with = "or_default")]
    storage_classes: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    volume_snapshot_classes: Vec<String>,
}

impl Config {
    /// What holds when the operator has given no settings at all.
    pub fn open() -> Self {
        Self {
            allow_all: true,
            ..Self::default()
        }
    }

    /// Also returns the keys that mean nothing.
    pub fn parse(bytes: &[u8]) -> anyhow::Result<(Self, Vec<String>)> {
        ensure!(bytes.len() <= 1 << 20, "it is larger than 1 MiB");
        let text = yaml::decode(bytes)?;
        let text = yaml::without_empty_last_documents(&text);
        yaml::check_size(text)?;
        let mut unknown = Vec::new();
        let parsed = serde_saphyr::with_deserializer_from_str(text, |input| {
            serde_ignored::deserialize(input, |path| unknown.push(path.to_string().replace("?.", "")))
        });
        let config: Option<Self> = parsed.map_err(|error| {
            anyhow!(
                "{}",
                error
                    .without_snippet()
                    .render_with_formatter(&UserMessageFormatter)
            )
        })?;
        let config = config.unwrap_or_default();
        config.validate()?;
        Ok((config, unknown))
    }

    fn validate(&self) -> anyhow::Result<()> {
        let mut names = BTreeSet::new();
        for Class { name, parameters, .. } in &self.storage_classes {
            ensure!(
                is_object_name(name),
                "storageClasses: {name:?} is not a valid name"
            );
            ensure!(names.insert(name), "storageClasses: {name} is there twice");
            let mut keys = [key::INFRA_STORAGE_CLASS, key::INFRA_SNAPSHOT_CLASS].into_iter();
            if let Some(key) = keys.find(|key| parameters.contains_key(*key)) {
                bail!("storageClasses: {name} must give {key} beside its name, not among its parameters");
            }
        }
        let defaults = self.storage_classes.iter().filter(|class| class.default);
        ensure!(
            defaults.count() <= 1,
            "storageClasses: only one can be the default"
        );
        let mut names = BTreeSet::from([topology::HOME]);
        for Domain { name, kubeconfig, .. } in &self.failure_domains {
            ensure!(is_dns_label(name), "failureDomains: {name:?} is not a valid name");
            ensure!(names.insert(name), "failureDomains: the name {name} is taken");
            ensure!(
                !kubeconfig.as_os_str().is_empty(),
                "failureDomains: {name} has no kubeconfig"
            );
        }
        Ok(())
    }

    /// `class` is empty for the infra cluster's default.
    pub fn permit_storage_class(&self, class: &str) -> Result<(), Status> {
        let is_mapped = self
            .storage_classes
            .iter()
            .any(|mapped| mapped.infra_storage_class_name == class);
        let is_listed = match class {
            "" => self.allow_default,
            named => self.allow_list.iter().any(|listed| listed == named),
        };
        if self.allow_all || is_mapped || is_listed {
            return Ok(());
        }
        Err(refusal("storage class", class))
    }

    /// `storage_classes` has the one that a volume asked for and the one that it got, which differ for the default.
    pub fn permit_snapshot_class(&self, class: &str, storage_classes: [&str; 2]) -> Result<(), Status> {
        let is_mapped = self.storage_classes.iter().any(|mapped| {
            storage_classes.contains(&mapped.infra_storage_class_name.as_str())
                && mapped.infra_snapshot_class_name == class
        });
        let is_grouped = self.storage_snapshot_mapping.iter().any(|group| {
            group
                .storage_classes
                .iter()
                .any(|name| storage_classes.contains(&name.as_str()))
                && group.volume_snapshot_classes.iter().any(|name| name == class)
        });
        if self.allow_all || is_mapped || is_grouped || (class.is_empty() && self.allow_default) {
            return Ok(());
        }
        Err(refusal("snapshot class", class))
    }
}

fn refusal(kind: &str, class: &str) -> Status {
    let class = match class {
        "" => format!("the infra cluster's default {kind}"),
        named => format!("the infra {kind} {named:?}"),
    };
    Status::invalid_argument(format!(
        "This cluster's operator does not allow {class} for this volume"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPPED: &str = "storageClasses:\n- {name: usual, default: true}\n\
                          - {name: fast, infraStorageClassName: ssd, infraSnapshotClassName: quick, parameters: {anyZone: true}}\n";
    const OF_GO: &str = "allowList: [ssd, hdd]\nstorageSnapshotMapping:\n- {storageClasses: [ssd], volumeSnapshotClasses: [quick]}\n";

    fn parsed(text: &str) -> Config {
        let (config, unknown) = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(unknown, [""; 0]);
        config
    }

    #[test]
    fn only_what_is_named_is_allowed() {
        let commented_out = "allowList:\n# - ssd\nstorageClasses:\n";
        for (text, storage, snapshots) in [
            ("allowAll: true", [true; 3], [true; 4]),
            ("", [false; 3], [false; 4]),
            (commented_out, [false; 3], [false; 4]),
            (
                "allowDefault: true",
                [true, false, false],
                [true, false, false, true],
            ),
            (OF_GO, [false, true, true], [false, true, false, false]),
            (MAPPED, [true, true, false], [false, true, false, true]),
        ] {
            let config = parsed(text);
            assert_eq!(
                ["", "ssd", "hdd"].map(|class| config.permit_storage_class(class).is_ok()),
                storage,
                "{text}"
            );
            let asked = [
                ("", ["ssd"; 2]),
                ("quick", ["ssd"; 2]),
                ("quick", ["hdd"; 2]),
                ("", ["", "hdd"]),
            ];
            assert_eq!(
                asked.map(|(class, of)| config.permit_snapshot_class(class, of).is_ok()),
                snapshots,
                "{text}"
            );
        }
    }

    #[test]
    fn a_file_reads_alike_however_it_is_saved() {
        let utf16: Vec<u8> = format!("\u{feff}{MAPPED}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let texts = [
            format!("\u{feff}{}", MAPPED.replace('\n', "\r\n")),
            format!("---\n{MAPPED}---\n"),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(Config::parse(&bytes).unwrap().0, parsed(MAPPED));
        }
        assert_eq!(parsed(MAPPED).storage_classes[1].parameters["anyZone"], "true");
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("storageClasses: [{name: A}]", "not a valid name"),
            ("storageClasses: [{name: a}, {name: a}]", "twice"),
            (
                "storageClasses: [{name: a, default: true}, {name: b, default: true}]",
                "only one",
            ),
            (
                "storageClasses: [{name: a, parameters: {infraStorageClassName: b}}]",
                "beside its name",
            ),
            ("storageClasses: [{name: a, reclaimPolicy: Keep}]", "Retain"),
            ("failureDomains: [{name: default, kubeconfig: a}]", "taken"),
            ("failureDomains: [{name: a}]", "no kubeconfig"),
            ("\nallowAll: sure", "line 2"),
            ("allowAll: false\n---\nallowAll: true", "document"),
        ] {
            let error = Config::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(words), "{text}: {error}");
        }
        let (_, unknown) = Config::parse(b"storageSnapshotMapping: [{StorageClasses: [a]}]").unwrap();
        assert_eq!(unknown, ["storageSnapshotMapping.0.StorageClasses"]);
    }

    #[test]
    fn fuzz_storage_configs() {
        capkv_fuzz::run(&[MAPPED, OF_GO], |input| Config::parse(input).is_ok());
    }
}
