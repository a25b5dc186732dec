//! Puts a disk where a Pod uses it, and takes it away.
//!
//! Each Pod's path is a mount of the disk itself, and nothing is mounted at the staging path. The Go driver does
//! the same, so either can take over the other's mounted volumes.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::fs::{CWD, StatVfsMountFlags, statvfs};
use rustix::io::Errno;
use rustix::mount::{
    MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_bind, move_mount, open_tree, unmount,
};
use tonic::Status;

use super::disk::Disk;
use super::filesystem;
use super::programs::{at, run};
use crate::protocol::{Unit, Usage};

/// A device that is mounted at a path.
pub struct Mounted {
    pub number: u64,
    pub is_block: bool,
}

impl Mounted {
    pub fn at(path: &Path) -> Result<Option<Self>, Status> {
        let Some(parent) = path.parent().filter(|_| path.is_absolute()) else {
            return Ok(None);
        };
        if !path.try_exists().map_err(at(path))? {
            return Ok(None);
        }
        let (own, parents) = (
            path.metadata().map_err(at(path))?,
            parent.metadata().map_err(at(parent))?,
        );
        Ok(if own.file_type().is_block_device() {
            Some(Self {
                number: own.rdev(),
                is_block: true,
            })
        } else {
            (own.dev() != parents.dev()).then(|| Self {
                number: own.dev(),
                is_block: false,
            })
        })
    }
}

/// Returns whether the disk is there already.
fn is_published(disk: &Disk, path: &Path, is_block: bool) -> Result<bool, Status> {
    match Mounted::at(path)? {
        None => Ok(false),
        Some(mounted) if Some(mounted.number) == disk.number() && mounted.is_block == is_block => Ok(true),
        Some(_) => Err(Status::already_exists(format!(
            "Something else is mounted at {}",
            path.display()
        ))),
    }
}

/// A read-only mount would not stop writes to a device. The kubelet does, by the container's rights.
pub fn publish_block(disk: &Disk, path: &Path) -> Result<(), Status> {
    if !is_published(disk, path, true)? {
        fs::File::create(path).map_err(at(path))?;
        mount_bind(&disk.device, path).map_err(at(path))?;
    }
    Ok(())
}

pub fn publish_filesystem(
    disk: &Disk,
    path: &Path,
    options: &[String],
    is_read_only: bool,
) -> Result<(), Status> {
    let kind = filesystem::type_on(disk)?
        .ok_or_else(|| Status::failed_precondition("The disk has no filesystem"))?;
    let mut options: Vec<_> = options.iter().flat_map(|listed| listed.split(',')).collect();
    let is_read_only = is_read_only || options.contains(&"ro");
    if !is_published(disk, path, false)? {
        // A clone has the UUID of its source.
        options.extend((kind == "xfs").then_some("nouuid"));
        // All mounts of a disk must agree on this, and other Pods may write. So the path alone becomes read-only, below.
        options.push(if disk.is_read_only() { "ro" } else { "rw" });
        fs::create_dir_all(path).map_err(at(path))?;
        run(
            "mount",
            &[&"-t", &kind, &"-o", &options.join(","), &disk.device, &path],
        )?;
    }
    if is_writable(path)? {
        // A restored or cloned volume may be larger than its source.
        filesystem::grow(disk, &kind, path)?;
        if is_read_only && let Err(status) = make_read_only(path) {
            // The next call would otherwise take it for read-only.
            unpublish(path)?;
            return Err(status);
        }
    }
    Ok(())
}

/// A change of a mount's flags stays in this container, while a new mount reaches the Node. So the mount is replaced
/// by a read-only copy of itself.
fn make_read_only(path: &Path) -> Result<(), Status> {
    run("mount", &[&"-o", &"remount,bind,ro", &path])?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = open_tree(CWD, path, flags).map_err(at(path))?;
    unmount(path, UnmountFlags::NOFOLLOW).map_err(at(path))?;
    move_mount(copy, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).map_err(at(path))
}

fn is_writable(path: &Path) -> Result<bool, Status> {
    Ok(!statvfs(path)
        .map_err(at(path))?
        .f_flag
        .contains(StatVfsMountFlags::RDONLY))
}

/// It reads nothing of the filesystem, whose disk may have gone, and never removes what a folder holds.
pub fn unpublish(path: &Path) -> Result<(), Status> {
    loop {
        match unmount(path, UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::NOENT) => return Ok(()),
            // Nothing is mounted there, or no longer.
            Err(Errno::INVAL) => break,
            Err(error) => return Err(at(path)(error)),
        }
    }
    if path.is_dir() {
        fs::remove_dir(path)
    } else {
        fs::remove_file(path)
    }
    .map_err(at(path))
}

pub fn usage(path: &Path) -> Result<Vec<Usage>, Status> {
    let counts = statvfs(path).map_err(at(path))?;
    let usage = |unit: Unit, each: u64, [total, free, available]: [u64; 3]| Usage {
        total: signed(total.saturating_mul(each)),
        used: signed(total.saturating_sub(free).saturating_mul(each)),
        available: signed(available.saturating_mul(each)),
        unit: unit.into(),
    };
    Ok(vec![
        usage(
            Unit::Bytes,
            counts.f_frsize,
            [counts.f_blocks, counts.f_bfree, counts.f_bavail],
        ),
        usage(Unit::Inodes, 1, [counts.f_files, counts.f_ffree, counts.f_favail]),
    ])
}

pub fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
