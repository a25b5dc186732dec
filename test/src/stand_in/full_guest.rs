//! In place of a virtual machine: namespaces that boot from the VM's own user data, through real
//! cloud-init, kubeadm, kubelet and containerd. The scripts are in `test/node`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::BoxFuture;
use serde_json::json;

use super::kubevirt::{Guest, Hypervisor};
use super::pods::WEB_IMAGE;
use crate::clusterctl;
use crate::process::{Daemon, command, run};
use crate::sandbox::{self, STATE};

const KUBERNETES_PROGRAMS: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubelet"];

pub struct FullGuests {
    /// Each boot takes the next /24 of the Pod range.
    boots: AtomicU8,
}

pub async fn kubernetes_version() -> Result<String> {
    Ok(run(&mut command("kubeadm", "version -o short")).await?.trim().to_owned())
}

impl FullGuests {
    /// Makes the machine image that every node boots from.
    pub async fn prepare() -> Result<Self> {
        let maps = std::fs::read_to_string("/proc/self/uid_map")?;
        ensure!(maps.contains("4294967295"), "the full lab needs root");
        sandbox::on_exit(remove_cgroups);
        let mut prepare = command(
            script("prepare.sh"),
            &format!("{STATE}/node {} {WEB_IMAGE}", kubernetes_version().await?),
        );
        prepare.arg(clusterctl::program("etcd")).arg(sandbox::built("capkv-lab")).args(KUBERNETES_PROGRAMS);
        run(&mut prepare).await?;
        Ok(Self { boots: AtomicU8::new(0) })
    }

    async fn boot(
        self: Arc<Self>,
        Guest { hostname, user_data, persistent_disk, host }: Guest,
    ) -> Result<()> {
        let boot = self.boots.fetch_add(1, Ordering::Relaxed);
        let drive = format!("drives/{boot}");
        let metadata = json!({ "uuid": hostname, "hostname": hostname });
        sandbox::write(&format!("{drive}/openstack/latest/meta_data.json"), metadata.to_string())?;
        sandbox::write(&format!("{drive}/openstack/latest/user_data"), user_data)?;

        let mut power_on = host.command(
            script("power-on.sh"),
            &format!("{STATE}/node {STATE}/{drive} {}/{boot} {boot}", cgroup()?),
        );
        power_on.args(persistent_disk.map(|disk| format!("{STATE}/disks/{disk}")));
        let status = Daemon::start(&format!("node-{hostname}"), &mut power_on)?.ended().await?;
        bail!("the node ended: {status}")
    }
}

impl Hypervisor for FullGuests {
    fn run(self: Arc<Self>, guest: Guest) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.boot(guest))
    }

    fn shutdown_time(&self) -> Duration {
        Duration::from_secs(5)
    }
}

fn script(name: &str) -> std::path::PathBuf {
    sandbox::repository().join("test/node").join(name)
}

/// Named after the lab's PID namespace, so that two labs share none.
fn cgroup() -> Result<String> {
    let namespace = std::fs::read_link("/proc/self/ns/pid").context("cannot read /proc")?;
    Ok(format!("capkv-lab-{}", namespace.to_string_lossy().replace(|c: char| !c.is_ascii_digit(), "")))
}

fn remove_cgroups() {
    if let Ok(name) = cgroup() {
        let _ = std::process::Command::new(script("remove-cgroups.sh")).arg(name).status();
    }
}
