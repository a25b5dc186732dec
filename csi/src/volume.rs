//! The names and rules that the controller and the node share. No I/O.

use std::collections::BTreeMap;

use capkv_api::meta::Meta;
use capkv_api::names::{is_object_name, vm_of_provider_id};
use capkv_api::node::Node;
use tonic::Status;

use crate::protocol::r#use::Form;
use crate::protocol::{AccessMode, Filesystem, Range, Use};

pub const DRIVER_NAME: &str = "csi.kubevirt.io";
/// An annotation for a Node that has no provider ID of KubeVirt's.
pub const INFRA_VM_NAME: &str = "csi.kubevirt.io/infra-vm-name";

/// The keys of a class's parameters, and of a volume's context.
pub mod key {
    pub const ANY_ZONE: &str = "anyZone";
    pub const BUS: &str = "bus";
    pub const INFRA_SNAPSHOT_CLASS: &str = "infraSnapshotClassName";
    pub const INFRA_STORAGE_CLASS: &str = "infraStorageClassName";
    /// Cozystack's driver marks with this a volume that is mounted over NFS.
    pub const NFS: &str = "nfsVolume";
    pub const SERIAL: &str = "serial";
    pub const UNZEROED: &str = "unzeroed";
}

/// The labels of a Node by which a volume is kept where it can be reached.
pub mod topology {
    pub const DOMAIN: &str = "capk.cluster.x-k8s.io/storage-domain";
    /// The value of [`DOMAIN`] for the infra cluster that the flags name.
    pub const HOME: &str = "default";
    pub const ZONE: &str = "topology.kubernetes.io/zone";
}

pub type Attributes = BTreeMap<String, String>;

/// A way to use a volume that the driver offers.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// `None` for a block device.
    pub filesystem: Option<Filesystem>,
    pub is_multi_node: bool,
    pub is_read_only: bool,
}

impl Access {
    pub fn of(usage: Option<&Use>) -> Result<Self, Status> {
        let usage = usage.ok_or_else(|| missing("volume capability"))?;
        let filesystem = match &usage.form {
            Some(Form::Filesystem(filesystem)) => Some(filesystem.clone()),
            Some(Form::Block(_)) => None,
            None => return Err(missing("access type")),
        };
        let (is_multi_node, is_read_only) = match usage.sharing.unwrap_or_default().mode() {
            AccessMode::Unknown => return Err(missing("access mode")),
            AccessMode::SingleNodeWriter
            | AccessMode::SingleNodeSingleWriter
            | AccessMode::SingleNodeMultiWriter => (false, false),
            AccessMode::SingleNodeReaderOnly => (false, true),
            AccessMode::MultiNodeSingleWriter | AccessMode::MultiNodeMultiWriter => (true, false),
            AccessMode::MultiNodeReaderOnly => (true, true),
        };
        if is_multi_node && filesystem.is_some() {
            return Err(Status::invalid_argument(
                "Several Nodes can share a volume only with volumeMode Block",
            ));
        }
        Ok(Self {
            filesystem,
            is_multi_node,
            is_read_only,
        })
    }
}

pub fn vm_of_node(node: &Node) -> Option<&str> {
    let stated = node.annotation(INFRA_VM_NAME).filter(|name| is_object_name(name));
    node.provider_id().and_then(vm_of_provider_id).or(stated)
}

pub fn missing(field: &str) -> Status {
    Status::invalid_argument(format!("The request has no {field}"))
}

pub fn required<'a>(field: &str, value: &'a str) -> Result<&'a str, Status> {
    if value.is_empty() {
        Err(missing(field))
    } else {
        Ok(value)
    }
}

/// An empty value is as good as none.
pub fn value<'a>(context: &'a Attributes, key: &str) -> Option<&'a str> {
    context
        .get(key)
        .map(String::as_str)
        .filter(|value| !value.is_empty())
}

pub fn is_set(context: &Attributes, key: &str) -> Result<bool, Status> {
    match value(context, key).map(str::to_lowercase).as_deref() {
        None | Some("false") => Ok(false),
        Some("true") => Ok(true),
        Some(_) => Err(Status::invalid_argument(format!(
            "The parameter {key} must be true or false"
        ))),
    }
}

pub fn bus(context: &Attributes) -> Result<&str, Status> {
    match value(context, key::BUS).unwrap_or("scsi") {
        known @ ("scsi" | "virtio") => Ok(known),
        _ => Err(Status::invalid_argument(
            "The parameter bus must be scsi or virtio",
        )),
    }
}

/// As a disk, the claim of such a volume would look blank.
pub fn refuse_nfs(context: &Attributes) -> Result<(), Status> {
    if is_set(context, key::NFS)? {
        return Err(Status::failed_precondition(
            "This volume is shared over NFS by Cozystack's driver, which capkv cannot do",
        ));
    }
    Ok(())
}

/// The size to give a volume: whole MiB, as KubeVirt makes disks, and at least `least`.
pub fn size_within(range: Option<Range>, least: i64) -> Result<i64, Status> {
    const MIB: i64 = 1 << 20;
    const USUAL: i64 = 1 << 30;
    /// A PiB. Sizes up to here are exact as quantities, and leave room for overhead.
    const MOST: i64 = 1 << 50;
    let Range { required, limit } = range.unwrap_or_default();
    if required < 0 || limit < 0 {
        return Err(Status::invalid_argument("A size cannot be negative"));
    }
    let limit = if limit == 0 { MOST } else { limit.min(MOST) };
    let wanted = match required.max(least) {
        0 => USUAL.min(limit / MIB * MIB).max(MIB),
        stated => stated.saturating_add(MIB - 1) / MIB * MIB,
    };
    if wanted > limit {
        return Err(Status::out_of_range(format!(
            "The volume would need {wanted} bytes, and may have at most {limit}"
        )));
    }
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::protocol::{Empty, Sharing};

    #[test]
    fn sizes_are_whole_mebibytes_within_the_range() {
        const MIB: i64 = 1 << 20;
        for (required, limit, least, expected) in [
            (0, 0, 0, Ok(1024 * MIB)),
            (0, 5 * MIB + 1, 0, Ok(5 * MIB)),
            (1, 0, 0, Ok(MIB)),
            (1_000_000_000, 0, 0, Ok(954 * MIB)),
            (MIB, 0, 3 * MIB, Ok(3 * MIB)),
            (MIB, 2 * MIB, 3 * MIB, Err(Code::OutOfRange)),
            (0, 1, 0, Err(Code::OutOfRange)),
            (i64::MAX, 0, 0, Err(Code::OutOfRange)),
            (-1, 0, 0, Err(Code::InvalidArgument)),
        ] {
            let size = size_within(Some(Range { required, limit }), least);
            assert_eq!(
                size.map_err(|status| status.code()),
                expected,
                "{required} {limit}"
            );
        }
    }

    #[test]
    fn only_a_block_device_is_shared() {
        for (form, mode, is_offered) in [
            (Some(Form::Block(Empty {})), 5, true),
            (Some(Form::Filesystem(Filesystem::default())), 1, true),
            (Some(Form::Filesystem(Filesystem::default())), 3, false),
            (Some(Form::Block(Empty {})), 99, false),
            (None, 1, false),
        ] {
            let sharing = Some(Sharing { mode });
            assert_eq!(
                Access::of(Some(&Use { form, sharing })).is_ok(),
                is_offered,
                "{mode}"
            );
        }
    }
}
