//! In place of a guest's disks: loop devices, with the device nodes and the files of sysfs that a kernel would give.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, major, minor, mknodat};
use serde_json::Value;
use tokio::sync::Mutex;

use crate::api::{Api, name, text, uid};
use crate::process::{command, run};
use crate::sandbox::STATE;

/// A guest that really runs has this folder's `dev` as `/dev`, and its `block` as `/sys/block`. The others get no disks.
pub fn make_devices_of(vm: &str) -> Result<PathBuf> {
    for part in ["dev", "block"] {
        fs::create_dir_all(devices_of(vm).join(part))?;
    }
    Ok(devices_of(vm))
}

fn devices_of(vm: &str) -> PathBuf {
    format!("{STATE}/devices/{vm}").into()
}

#[derive(Default)]
pub struct Disks(Mutex<Vec<Disk>>);

struct Disk {
    vm: (String, String),
    instance: String,
    volume: String,
    file: PathBuf,
    loop_device: String,
    /// The loop device ends when this and its mounts do, however the lab ends.
    _held: File,
    node: PathBuf,
    facts: PathBuf,
}

impl Disks {
    pub async fn plug(&self, api: &Api, vmi: &Value, disk: &Value, file: &Path) -> Result<()> {
        let (mut all, folder) = (self.0.lock().await, devices_of(name(vmi)));
        if !folder.exists()
            || all
                .iter()
                .any(|other| other.instance == uid(vmi) && other.volume == disk["name"])
        {
            return Ok(());
        }
        let (serial, is_virtio) = (text(&disk["serial"]), disk["disk"]["bus"] == "virtio");
        let is_read_only = disk["disk"]["readonly"] == true;
        // As in a real guest, a disk takes the first free name, whichever disk had that before.
        let mut names = ('a'..='z').map(|letter| format!("{}d{letter}", if is_virtio { 'v' } else { 's' }));
        let device = names
            .find(|name| !folder.join("block").join(name).exists())
            .context("no name is free")?;
        let arguments = if is_read_only {
            "--find --show --read-only"
        } else {
            "--find --show"
        };
        let loop_device = run(command("losetup", arguments).arg(file))
            .await?
            .trim()
            .to_owned();
        let held = File::open(&loop_device)?;
        run(command("losetup", "--detach").arg(&loop_device)).await?;

        let (node, facts) = (
            folder.join("dev").join(&device),
            folder.join("block").join(&device),
        );
        let number = held.metadata()?.rdev();
        mknodat(CWD, &node, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number)?;
        fs::create_dir_all(facts.join("device"))?;
        fs::write(
            facts.join("dev"),
            format!("{}:{}\n", major(number), minor(number)),
        )?;
        fs::write(facts.join("ro"), format!("{}\n", u8::from(is_read_only)))?;
        if is_virtio {
            fs::write(facts.join("serial"), format!("{serial:.20}"))?;
        } else {
            fs::write(
                facts.join("device/vpd_pg80"),
                [&[0, 0x80, 0, serial.len() as u8], serial.as_bytes()].concat(),
            )?;
        }
        let disk = Disk {
            vm: (api.namespace.clone(), name(vmi).into()),
            instance: uid(vmi).into(),
            volume: text(&disk["name"]).into(),
            file: file.into(),
            loop_device,
            _held: held,
            node,
            facts,
        };
        disk.write_size()?;
        all.push(disk);
        Ok(())
    }

    pub async fn show_new_size(&self, file: &Path) -> Result<()> {
        for disk in self.0.lock().await.iter().filter(|disk| disk.file == file) {
            run(command("losetup", "--set-capacity").arg(&disk.loop_device)).await?;
            disk.write_size()?;
        }
        Ok(())
    }

    pub async fn unplug(&self, vmi: &Value, volume: &str) -> Result<()> {
        self.remove(|disk| disk.instance == uid(vmi) && disk.volume == volume)
            .await
    }

    /// Unplugs the disks of a VM's earlier instances.
    pub async fn forget_others(&self, api: &Api, vm: &str, instance: &str) -> Result<()> {
        self.remove(|disk| disk.vm.0 == api.namespace && disk.vm.1 == vm && disk.instance != instance)
            .await
    }

    async fn remove(&self, is_it: impl Fn(&Disk) -> bool) -> Result<()> {
        for disk in self.0.lock().await.extract_if(.., |disk| is_it(disk)) {
            fs::remove_dir_all(&disk.facts)?;
            fs::remove_file(&disk.node)?;
        }
        Ok(())
    }
}

impl Disk {
    fn write_size(&self) -> Result<()> {
        Ok(fs::write(
            self.facts.join("size"),
            format!("{}\n", self.file.metadata()?.len() / 512),
        )?)
    }
}
