//! The node's calls about volumes. Each blocks, and so runs on a thread of its own.

use std::path::Path;
use std::time::Instant;

use tonic::Status;

use super::disk::Disk;
use super::filesystem;
use super::mounts::{self, Mounted, signed};
use crate::protocol::{Empty, NodeExpansion, Publication, Size, Staging, Statistics, Unit, Usage, VolumeAt};
use crate::volume::{self, Access, Attributes, key};

pub fn stage(request: Staging, deadline: Instant) -> Result<Empty, Status> {
    let (path, access) = (absolute(&request.path)?, Access::of(request.usage.as_ref())?);
    let disk = find_disk(&request.context, &request.attachment_context, deadline)?;
    if let Some(wanted) = access.filesystem {
        filesystem::ensure(
            &disk,
            &wanted.r#type,
            path,
            volume::is_set(&request.context, key::UNZEROED)?,
        )?;
    }
    Ok(Empty {})
}

pub fn unstage(request: VolumeAt, _: Instant) -> Result<Empty, Status> {
    filesystem::forget_formatting(absolute(&request.path)?).map(|()| Empty {})
}

pub fn publish(request: Publication, deadline: Instant) -> Result<Empty, Status> {
    let (path, access) = (absolute(&request.path)?, Access::of(request.usage.as_ref())?);
    let disk = find_disk(&request.context, &request.attachment_context, deadline)?;
    match access.filesystem {
        None => mounts::publish_block(&disk, path)?,
        Some(wanted) => {
            let is_read_only = request.is_read_only || access.is_read_only;
            mounts::publish_filesystem(&disk, path, &wanted.mount_options, is_read_only)?;
        }
    }
    Ok(Empty {})
}

pub fn unpublish(request: VolumeAt, _: Instant) -> Result<Empty, Status> {
    mounts::unpublish(absolute(&request.path)?).map(|()| Empty {})
}

pub fn statistics(request: VolumeAt, _: Instant) -> Result<Statistics, Status> {
    let (path, mounted, disk) = published_at(&request.path)?;
    let usages = if mounted.is_block {
        vec![Usage {
            total: signed(disk.bytes()),
            unit: Unit::Bytes.into(),
            ..Usage::default()
        }]
    } else {
        mounts::usage(path)?
    };
    Ok(Statistics { usages })
}

pub fn expand(request: NodeExpansion, deadline: Instant) -> Result<Size, Status> {
    let (path, mounted, disk) = published_at(&request.path)?;
    let wanted = request
        .size
        .map_or(0, |size| size.required.try_into().unwrap_or_default());
    let has_reached = disk.reaches(wanted, deadline);
    // A disk that ends a little short has still grown.
    if !mounted.is_block {
        filesystem::grow(&disk, &filesystem::type_on(&disk)?.unwrap_or_default(), path)?;
    }
    if !has_reached {
        // With this code the kubelet starts the Pod all the same, and asks again at the next mount.
        return Err(Status::failed_precondition(format!(
            "The disk has {} bytes of {wanted}. If that is nearly all, ask for a little more. Before 1.9, KubeVirt \
             grows a disk only with the gate ExpandDisks",
            disk.bytes()
        )));
    }
    Ok(Size {
        bytes: signed(disk.bytes()),
    })
}

/// No other path could be taken for an option of a program.
fn absolute(path: &str) -> Result<&Path, Status> {
    let path = Path::new(volume::required("path", path)?);
    path.is_absolute()
        .then_some(path)
        .ok_or_else(|| Status::invalid_argument("The path is not absolute"))
}

fn find_disk(context: &Attributes, of_attachment: &Attributes, deadline: Instant) -> Result<Disk, Status> {
    volume::refuse_nfs(context)?;
    let serial = volume::value(context, key::SERIAL).or(volume::value(of_attachment, key::SERIAL));
    Disk::with_serial(serial.ok_or_else(|| volume::missing("serial"))?, deadline)
}

fn published_at(path: &str) -> Result<(&Path, Mounted, Disk), Status> {
    let path = Path::new(volume::required("path", path)?);
    let found = Mounted::at(path)?.and_then(|mounted| Some((Disk::with_number(mounted.number)?, mounted)));
    let (disk, mounted) =
        found.ok_or_else(|| Status::not_found(format!("No disk is mounted at {}", path.display())))?;
    Ok((path, mounted, disk))
}
