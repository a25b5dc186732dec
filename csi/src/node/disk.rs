//! Finds the guest's disks. It asks the kernel and not udev, which can miss an event.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tonic::Status;

const DISKS: &str = "/sys/block";
const SCSI_HOSTS: &str = "/sys/class/scsi_host";
/// A virtio disk shows only so many characters of its serial.
const VIRTIO_SERIAL_LENGTH: usize = 20;
/// No event tells of a device that the kernel has not scanned for.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// The guest sees a disk, or its new size, a moment after KubeVirt has reported it.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Disk {
    pub device: PathBuf,
    /// Its folder in sysfs.
    facts: PathBuf,
}

impl Disk {
    pub fn with_serial(serial: &str, deadline: Instant) -> Result<Self, Status> {
        let found = retry(deadline, || {
            let mut found = Self::all()
                .filter(|disk| disk.has_serial(serial))
                .collect::<Vec<_>>();
            // The kernel may remember the serial of an earlier disk in the same place.
            found.retain(|disk| {
                disk.rescan();
                disk.has_serial(serial) && disk.bytes() > 0 && disk.device.exists()
            });
            if found.is_empty() {
                scan_for_new_disks();
            }
            (!found.is_empty()).then_some(found)
        });
        let found = found
            .ok_or_else(|| Status::not_found(format!("This Node has no disk with the serial {serial}")))?;
        let [only] = found
            .try_into()
            .map_err(|_| Status::failed_precondition(format!("Several disks have the serial {serial}")))?;
        Ok(only)
    }

    /// The one with this major and minor number.
    pub fn with_number(number: u64) -> Option<Self> {
        Self::all().find(|disk| disk.number() == Some(number))
    }

    fn all() -> impl Iterator<Item = Self> {
        fs::read_dir(DISKS)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| Self {
                device: Path::new("/dev").join(entry.file_name()),
                facts: entry.path(),
            })
    }

    pub fn number(&self) -> Option<u64> {
        self.device.metadata().ok().map(|found| found.rdev())
    }

    pub fn bytes(&self) -> u64 {
        self.fact("size")
            .parse::<u64>()
            .map_or(0, |sectors| sectors.saturating_mul(512))
    }

    pub fn is_read_only(&self) -> bool {
        self.fact("ro") == "1"
    }

    /// Returns whether it has at least this size in time.
    pub fn reaches(&self, bytes: u64, deadline: Instant) -> bool {
        let check = || {
            self.rescan();
            (self.bytes() >= bytes).then_some(())
        };
        retry(deadline, check).is_some()
    }

    fn has_serial(&self, serial: &str) -> bool {
        let page = fs::read(self.facts.join("device/vpd_pg80")).unwrap_or_default();
        is_serial(serial, &self.fact("serial"), &page)
    }

    fn fact(&self, name: &str) -> String {
        fs::read_to_string(self.facts.join(name))
            .unwrap_or_default()
            .trim()
            .into()
    }

    /// Has the kernel read a SCSI disk's serial and size again. Other disks have no such file.
    fn rescan(&self) {
        tell_kernel(&self.facts.join("device/rescan"), "1");
    }
}

/// `page` is a SCSI disk's page 0x80: four bytes of header, and the serial.
fn is_serial(serial: &str, of_virtio: &str, page: &[u8]) -> bool {
    let of_scsi = page.get(4..).unwrap_or_default().trim_ascii();
    let cut = serial.get(..VIRTIO_SERIAL_LENGTH).unwrap_or(serial);
    !serial.is_empty() && (of_scsi == serial.as_bytes() || of_virtio == cut)
}

fn scan_for_new_disks() {
    for host in fs::read_dir(SCSI_HOSTS).into_iter().flatten().flatten() {
        // To scan an empty SATA port takes seconds, and no volume is on one.
        if fs::read_to_string(host.path().join("proc_name")).is_ok_and(|name| name.trim() == "virtio_scsi") {
            tell_kernel(&host.path().join("scan"), "- - -");
        }
    }
    Disk::all().for_each(|disk| disk.rescan());
}

fn tell_kernel(file: &Path, text: &str) {
    if file.exists()
        && let Err(error) = fs::write(file, text)
    {
        tracing::debug!(file = %file.display(), %error, "cannot have the kernel scan");
    }
}

fn retry<T>(deadline: Instant, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = deadline.min(Instant::now() + PATIENCE);
    loop {
        let outcome = attempt();
        if outcome.is_some() || Instant::now() + RETRY_DELAY > deadline {
            return outcome;
        }
        std::thread::sleep(RETRY_DELAY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_is_whole_on_scsi_and_cut_on_virtio() {
        let uid = "0a1b2c3d-0000-4000-8000-123456789abc";
        let page = |serial: &str| [&[0, 0x80, 0, serial.len() as u8], serial.as_bytes()].concat();
        assert!(
            is_serial(uid, "", &page(uid)) && is_serial(uid, &uid[..20], &[]) && is_serial("a", "a", &[])
        );
        assert!(!is_serial(uid, "", &page(&uid[..20])) && !is_serial(uid, &uid[..19], &[]));
        assert!(!is_serial("", "", &[]) && !is_serial("", "", &page("")) && !is_serial(uid, "", &[0]));
    }
}
