//! In place of a virtual machine: namespaces that boot from the VM's own user data, through real
//! cloud-init, kubeadm, kubelet and containerd. The scripts are in `test/node`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::BoxFuture;
use serde_json::json;
use tokio::sync::OnceCell;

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
    /// For a node image whose tag is [`older_version`]. Few tests need it.
    older_image: OnceCell<Image>,
    /// Each boot takes the next /24 of the Pod range.
    boots: AtomicU8,
}

pub async fn kubernetes_version() -> Result<String> {
    version_in(Path::new("")).await
}

/// The Kubernetes from which a test can upgrade.
pub async fn older_version() -> Result<String> {
    version_in(&older_programs()).await
}

fn older_programs() -> PathBuf {
    sandbox::tool("older-kubernetes").join("bin")
}

async fn version_in(folder: &Path) -> Result<String> {
    Ok(run(&mut command(folder.join("kubeadm"), "version -o short"))
        .await?
        .trim()
        .to_owned())
}

/// Takes Kubernetes from a folder or, if that is empty, from `PATH`.
async fn prepare_image(name: &str, kubernetes: &Path) -> Result<Image> {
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
    programs.extend(KUBERNETES_PROGRAMS.map(|program| kubernetes.join(program)));
    Image::prepare(name, &programs).await
}

impl FullGuests {
    /// Makes the machine image that nodes boot from. All clusters of a lab share it.
    pub async fn shared() -> Result<Arc<Self>> {
        static SHARED: OnceCell<Arc<FullGuests>> = OnceCell::const_new();
        let prepare = async || {
            anyhow::Ok(Arc::new(Self {
                image: prepare_image("node", Path::new("")).await?,
                older_image: OnceCell::new(),
                boots: AtomicU8::new(0),
            }))
        };
        SHARED.get_or_try_init(prepare).await.cloned()
    }

    async fn image_for(&self, reference: &str) -> Result<&Image> {
        let folder = older_programs();
        if !folder.exists() || !reference.ends_with(&older_version().await?) {
            return Ok(&self.image);
        }
        self.older_image
            .get_or_try_init(|| prepare_image("older-node", &folder))
            .await
    }

    async fn boot(
        self: Arc<Self>,
        Guest {
            hostname,
            user_data,
            image,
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
        let status = self
            .image_for(&image)
            .await?
            .power_on(&host, machine)?
            .ended()
            .await?;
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
