//! Which objects of the infra namespace are this tenant's. A tenant can write any name into a PersistentVolume
//! or a Node, so a name proves nothing. No I/O.

use std::collections::BTreeMap;

use anyhow::ensure;
use capkv_api::meta::Meta;
use capkv_api::names::{is_dns_label, is_object_name, label};
use capkv_runtime::client::selector;
use capkv_runtime::digest;
use tonic::Status;

use crate::flags::ControllerFlags;

#[derive(Clone, Debug)]
pub struct Tenant {
    pub labels: BTreeMap<String, String>,
    /// With its hyphen.
    prefix: String,
    cluster: Option<String>,
}

impl Tenant {
    pub fn of(flags: &ControllerFlags) -> anyhow::Result<Self> {
        let labels = flags.infra_cluster_labels.clone();
        ensure!(!labels.is_empty(), "the controller needs --infra-cluster-labels");
        Ok(Self {
            cluster: flags
                .cluster_name
                .clone()
                .or(labels.get(label::CLUSTER_NAME).cloned()),
            prefix: format!("{}-", flags.volume_prefix),
            labels,
        })
    }

    pub fn knows_its_vms(&self) -> bool {
        self.cluster.is_some()
    }

    /// For volumes, claims and snapshots.
    pub fn selector(&self) -> String {
        selector(
            self.labels
                .iter()
                .map(|(key, value)| (key.as_str(), Some(value.as_str()))),
        )
    }

    pub fn vm_selector(&self) -> String {
        selector(
            self.cluster
                .as_deref()
                .map(|name| (label::CLUSTER_NAME, Some(name))),
        )
    }

    /// The name that was asked for, if a DataVolume and a VM's disk may have it.
    pub fn volume_name(&self, asked: &str) -> String {
        if self.is_volume_name(asked) {
            return asked.into();
        }
        format!("{}{}", self.prefix, digest::hex(&[asked.as_bytes()], 32))
    }

    pub fn snapshot_name(&self, asked: &str) -> String {
        if is_object_name(asked) {
            return asked.into();
        }
        format!("snapshot-{}", digest::hex(&[asked.as_bytes()], 32))
    }

    pub fn is_volume_name(&self, name: &str) -> bool {
        name.starts_with(&self.prefix) && is_dns_label(name)
    }

    /// For a DataVolume or a claim. A VM's own disks may have its cluster's label too.
    pub fn require_volume(&self, volume: &impl Meta) -> Result<(), Status> {
        let mut owners = volume.meta().owner_references.iter().flatten();
        let is_of_a_vm = owners.any(|owner| owner.kind == "VirtualMachine");
        require(
            self.has_labels(volume) && self.is_volume_name(volume.name()) && !is_of_a_vm,
            "volume",
            volume,
        )
    }

    pub fn require_snapshot(&self, snapshot: &impl Meta) -> Result<(), Status> {
        require(self.has_labels(snapshot), "snapshot", snapshot)
    }

    /// With no cluster's name to go by, only a VM with another value for one of the labels is refused.
    pub fn require_vm(&self, vm: &impl Meta) -> Result<(), Status> {
        let is_ours = match &self.cluster {
            Some(cluster) => vm.label(label::CLUSTER_NAME) == Some(cluster),
            None => self
                .labels
                .iter()
                .all(|(key, ours)| vm.label(key).is_none_or(|value| value == ours)),
        };
        require(is_ours, "VM", vm)
    }

    fn has_labels(&self, object: &impl Meta) -> bool {
        self.labels
            .iter()
            .all(|(key, value)| object.label(key).unwrap_or_default() == value)
    }
}

fn require(is_ours: bool, kind: &str, object: &impl Meta) -> Result<(), Status> {
    let message = || {
        format!(
            "The {kind} {} in the infra cluster is not this cluster's",
            object.name()
        )
    };
    is_ours
        .then_some(())
        .ok_or_else(|| Status::permission_denied(message()))
}

#[cfg(test)]
pub mod tests {
    use clap::Parser;
    use serde_json::{Value, json};

    use super::*;
    use crate::controller::kinds::DataVolume;
    use crate::flags::Flags;

    pub fn tenant(arguments: &str) -> Tenant {
        Tenant::of(&Flags::parse_from(format!("capkv-csi {arguments}").split(' ')).controller).unwrap()
    }

    fn object(metadata: Value) -> DataVolume {
        serde_json::from_value(json!({ "metadata": metadata })).unwrap()
    }

    #[test]
    fn a_volume_needs_every_label_and_the_prefix() {
        let tenant = tenant("--infra-cluster-labels=a=1,b=2");
        let (both, vm) = (
            json!({ "a": "1", "b": "2" }),
            json!([{ "kind": "VirtualMachine" }]),
        );
        for (metadata, is_ours) in [
            (json!({ "name": "pvc-1", "labels": both }), true),
            (json!({ "name": "pvc1", "labels": both }), false),
            (json!({ "name": "pvc-1", "labels": { "a": "1" } }), false),
            (
                json!({ "name": "pvc-1", "labels": { "a": "1", "b": "3" } }),
                false,
            ),
            (
                json!({ "name": "pvc-1", "labels": both, "ownerReferences": vm }),
                false,
            ),
        ] {
            assert_eq!(
                tenant.require_volume(&object(metadata.clone())).is_ok(),
                is_ours,
                "{metadata}"
            );
        }
    }

    #[test]
    fn a_vm_is_known_by_its_clusters_name_if_there_is_one() {
        let vms = [
            json!({ label::CLUSTER_NAME: "c" }),
            json!({ label::CLUSTER_NAME: "d" }),
            json!({ "a": "2" }),
        ];
        for (arguments, expected) in [
            (
                "--infra-cluster-labels=cluster.x-k8s.io/cluster-name=c",
                [true, false, false],
            ),
            (
                "--infra-cluster-labels=a=1 --cluster-name=d",
                [false, true, false],
            ),
            ("--infra-cluster-labels=a=1", [true, true, false]),
        ] {
            let is_ours = |labels| {
                tenant(arguments)
                    .require_vm(&object(json!({ "labels": labels })))
                    .is_ok()
            };
            assert_eq!(vms.each_ref().map(is_ours), expected, "{arguments}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn any_name_gives_one_of_the_tenants(asked in "(pvc-)?[a-cA./é-]{0,70}") {
            let tenant = tenant("--infra-cluster-labels=a=1");
            let name = tenant.volume_name(&asked);
            assert!(tenant.is_volume_name(&name) && tenant.volume_name(&name) == name);
            assert!(is_object_name(&tenant.snapshot_name(&asked)));
        }
    }
}
