//! A machine made of namespaces, with a real containerd and kubelet: a guest of the full lab, or a host
//! of the KubeVirt lab. The scripts are in `test/node`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::network::Host;
use crate::process::{Daemon, command, run};
use crate::sandbox::{self, STATE};

/// The files that machines boot from.
pub struct Image {
    pub folder: String,
}

pub struct Machine<'a> {
    /// Unique in the lab, and fit for a file's name.
    pub name: &'a str,
    /// Paths and contents of the files that a new root gets beside the image's.
    pub files: &'a [(&'a str, &'a [u8])],
    pub pod_range: &'a str,
    /// The folder that holds its root. Without one, that is in memory and ends with the machine.
    pub disk: Option<&'a Path>,
}

impl Image {
    /// The programs are paths, or names on `PATH`.
    pub async fn prepare(name: &str, programs: &[impl AsRef<OsStr>]) -> Result<Self> {
        let maps = std::fs::read_to_string("/proc/self/uid_map")?;
        ensure!(maps.contains("4294967295"), "this lab needs root");
        sandbox::on_exit(remove_cgroups);
        let folder = format!("{STATE}/{name}");
        run(command(script("prepare.sh"), &folder).args(programs)).await?;
        Ok(Self { folder })
    }

    /// Boots a machine in the network namespace of `host`. Dropping the result switches it off.
    pub fn power_on(&self, host: &Host, machine: Machine) -> Result<Daemon> {
        let Machine {
            name,
            files,
            pod_range,
            disk,
        } = machine;
        for (path, contents) in files {
            sandbox::write(&format!("seeds/{name}/{path}"), contents)?;
        }
        let arguments = format!(
            "{} {STATE}/seeds/{name} {}/{name} {pod_range}",
            self.folder,
            cgroup()?
        );
        Daemon::start(name, host.command(script("power-on.sh"), &arguments).args(disk))
    }
}

fn script(name: &str) -> PathBuf {
    sandbox::repository().join("test/node").join(name)
}

fn cgroup() -> Result<String> {
    Ok(format!(
        "capkv-lab-{}",
        sandbox::id().context("cannot read /proc")?
    ))
}

fn remove_cgroups() {
    if let Ok(name) = cgroup() {
        let _ = std::process::Command::new(script("remove-cgroups.sh"))
            .arg(name)
            .status();
    }
}
