//! In place of a virtual machine: namespaces that boot from the VM's own user data, through real
//! cloud-init, kubeadm, kubelet and containerd. The scripts are in `test/node`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::BoxFuture;
use serde_json::json;

use super::kubevirt::{Guest, Hypervisor};
use super::storage;
use crate::clusterctl;
use crate::csi;
use crate::node::{Image, Machine};
use crate::process::{command, run};
use crate::production;
use crate::sandbox::{self, STATE};

const KUBERNETES_PROGRAMS: [&str; 6] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubeadm",
    "kubelet",
];

pub struct FullGuests {
    image: Image,
    /// Each boot takes the next /24 of the Pod range.
    boots: AtomicU8,
}

pub async fn kubernetes_version() -> Result<String> {
    Ok(run(&mut command("kubeadm", "version -o short"))
        .await?
        .trim()
        .to_owned())
}

impl FullGuests {
    /// Makes the machine image that every node boots from.
    pub async fn prepare() -> Result<Self> {
        let mut programs = vec![
            clusterctl::program("etcd"),
            sandbox::built("capkv-lab"),
            sandbox::built("capkv-csi"),
        ];
        programs.extend(csi::sidecar("csi-node-driver-registrar"));
        programs.extend(
            production::flanneld()
                .into_iter()
                .flat_map(|program| [program, "coredns".into()]),
        );
        programs.extend(KUBERNETES_PROGRAMS.map(PathBuf::from));
        Ok(Self {
            image: Image::prepare("node", &programs).await?,
            boots: AtomicU8::new(0),
        })
    }

    async fn boot(
        self: Arc<Self>,
        Guest {
            hostname,
            user_data,
            persistent_disk,
            host,
        }: Guest,
    ) -> Result<()> {
        let boot = self.boots.fetch_add(1, Ordering::Relaxed);
        let drive = "var/lib/cloud/seed/config_drive/openstack/latest";
        let metadata = json!({ "uuid": hostname, "hostname": hostname }).to_string();
        let disk = persistent_disk.map(|disk| PathBuf::from(format!("{STATE}/disks/{disk}")));
        let name = format!("node-{hostname}-{boot}");
        let devices = storage::make_devices_of(&hostname)?;
        sandbox::write(
            &format!("seeds/{name}.devices"),
            devices.as_os_str().as_encoded_bytes(),
        )?;
        let machine = Machine {
            name: &name,
            files: &[
                (&format!("{drive}/meta_data.json"), metadata.as_bytes()),
                (&format!("{drive}/user_data"), &user_data),
            ],
            pod_range: &format!("10.243.{boot}.0/24"),
            disk: disk.as_deref(),
        };
        let status = self.image.power_on(&host, machine)?.ended().await?;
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
