//! Tells what a disk holds, formats one that holds nothing, and grows a filesystem.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use tonic::Status;

use super::disk::Disk;
use super::programs::{at, failure, output, run};

const MIB: u64 = 1 << 20;
/// This reaches the first backup of an ext4 superblock.
const READ_WHOLE: u64 = 136 * MIB;
const SAMPLES: u64 = 256;
const SAMPLE_BYTES: u64 = 64 * 1024;
/// In the staging folder, from before a disk is formatted until that has ended.
const FORMATTING: &str = ".capkv-formatting";

/// The type of the disk's filesystem, or `None` if it has no signature at all.
pub fn type_on(disk: &Disk) -> Result<Option<String>, Status> {
    // blkid finds nothing on a disk that it cannot read, too.
    let file = File::open(&disk.device).map_err(at(&disk.device))?;
    file.read_exact_at(&mut vec![0; SAMPLE_BYTES as usize], 0)
        .map_err(at(&disk.device))?;
    let probe = output("blkid", &[&"--probe", &"--output=export", &disk.device])?;
    match probe.status.code() {
        Some(0) => filesystem_in(&String::from_utf8_lossy(&probe.stdout)).map(Some),
        Some(2) if probe.stderr.is_empty() => Ok(None),
        _ => Err(failure("blkid", &probe)),
    }
}

fn filesystem_in(report: &str) -> Result<String, Status> {
    let value = |key| report.lines().find_map(|line| line.strip_prefix(key));
    let found = match (value("TYPE="), value("PTTYPE=")) {
        (Some(kind @ ("ext2" | "ext3" | "ext4" | "xfs")), None) => return Ok(kind.into()),
        (_, Some(table)) => format!("a partition table of the type {table}"),
        (Some(kind), None) => format!("data of the type {kind}"),
        (None, None) => "data".into(),
    };
    Err(Status::failed_precondition(format!(
        "The disk holds {found}, which is neither mounted nor formatted. Use it with volumeMode Block"
    )))
}

/// Formats the disk unless it has a filesystem. A disk that `may_be_unzeroed` is blank if it has no signature.
pub fn ensure(disk: &Disk, wanted: &str, staging: &Path, may_be_unzeroed: bool) -> Result<(), Status> {
    let mark = staging.join(FORMATTING);
    let is_empty = || is_zeroed(&disk.device, disk.bytes()).map_err(at(&disk.device));
    // An interrupted mkfs leaves data and no signature, or an xfs that cannot be mounted.
    match type_on(disk)?.as_deref() {
        None if may_be_unzeroed || mark.exists() || is_empty()? => {}
        None => {
            return Err(Status::failed_precondition(
                "The disk has no filesystem but is not empty, so it is not formatted. If the infra cluster's new \
                 volumes are not zeroed, give the StorageClass the parameter unzeroed: \"true\"",
            ));
        }
        Some("xfs") if mark.exists() && is_unfinished_xfs(&disk.device).map_err(at(&disk.device))? => {}
        Some(_) => return forget_formatting(staging),
    }
    let (program, option) = match wanted {
        // No blocks are reserved for root.
        "" | "ext4" => ("mkfs.ext4", "-m0"),
        "xfs" => ("mkfs.xfs", "-f"),
        _ => {
            return Err(Status::invalid_argument(format!(
                "Only ext4 and xfs can be made, not {wanted:?}"
            )));
        }
    };
    std::fs::create_dir_all(staging)
        .and_then(|()| File::create(&mark)?.sync_all())
        .map_err(at(&mark))?;
    let outcome = run(program, &[&"-q", &option, &disk.device]);
    // The kubelet does not unstage after a failure, and the disk may get data in another way.
    if outcome.is_ok() || is_empty()? {
        forget_formatting(staging)?;
    }
    outcome.inspect(|()| tracing::info!(device = %disk.device.display(), program, "formatted"))
}

pub fn forget_formatting(staging: &Path) -> Result<(), Status> {
    let mark = staging.join(FORMATTING);
    if mark.exists() {
        std::fs::remove_file(&mark).map_err(at(&mark))?;
    }
    Ok(())
}

/// mkfs.xfs clears this byte of the superblock, `sb_inprogress`, last.
fn is_unfinished_xfs(device: &Path) -> std::io::Result<bool> {
    let mut in_progress = [0];
    File::open(device)?.read_exact_at(&mut in_progress, 126)?;
    Ok(in_progress != [0])
}

/// A filesystem whose superblock is damaged has no signature either, nor has encrypted or raw data.
fn is_zeroed(device: &Path, size: u64) -> std::io::Result<bool> {
    let (file, zeros) = (File::open(device)?, vec![0; MIB as usize]);
    let mut buffer = zeros.clone();
    for Range { start, end } in parts_to_read(size) {
        let length = (end - start) as usize;
        file.read_exact_at(&mut buffer[..length], start)?;
        if buffer[..length] != zeros[..length] {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The start, the end, and samples between, since to read a large disk whole would take hours. None is over a MiB.
fn parts_to_read(size: u64) -> impl Iterator<Item = Range<u64>> {
    let start = (0..READ_WHOLE).step_by(MIB as usize).map(|from| (from, MIB));
    let samples = (1..SAMPLES).map(move |index| (size / SAMPLES * index, SAMPLE_BYTES));
    let all = start.chain(samples).chain([(size.saturating_sub(MIB), MIB)]);
    all.map(move |(from, length)| from..(from + length).min(size))
        .filter(|part| !part.is_empty())
}

/// Does nothing if the filesystem fills its disk already.
pub fn grow(disk: &Disk, kind: &str, mounted_at: &Path) -> Result<(), Status> {
    match kind {
        "xfs" => run("xfs_growfs", &[&"-d", &mounted_at]),
        _ => run("resize2fs", &[&disk.device]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_filesystem_on_the_whole_disk_is_mounted() {
        assert_eq!(
            filesystem_in("DEVNAME=/dev/sda\nSEC_TYPE=ext2\nTYPE=ext4\n").unwrap(),
            "ext4"
        );
        for (report, words) in [
            ("PTTYPE=gpt", "partition table"),
            ("TYPE=ext4\nPTTYPE=dos", "partition table"),
            ("TYPE=crypto_LUKS", "crypto_LUKS"),
            ("DEVNAME=/dev/sda", "holds data"),
        ] {
            assert!(
                filesystem_in(report).unwrap_err().message().contains(words),
                "{report}"
            );
        }
    }

    #[test]
    fn the_parts_lie_within_the_disk_and_cover_its_superblocks() {
        for size in [MIB, 64 * MIB + 512, 1 << 30, 1 << 50] {
            let parts: Vec<_> = parts_to_read(size).collect();
            assert!(
                parts
                    .iter()
                    .all(|part| part.end <= size && part.end - part.start <= MIB)
            );
            // The backups of ext4 and of xfs, and that of a partition table.
            for place in [0, 128 * MIB, size / 4, size - 1]
                .into_iter()
                .filter(|place| *place < size)
            {
                assert!(
                    parts.iter().any(|part| part.contains(&place)),
                    "{place} of {size}"
                );
            }
        }
    }
}
