//! In place of what a tenant's volumes need in the infra cluster: CDI, a storage system with snapshots, and
//! KubeVirt's hot-plug. It runs beside the stand-in for KubeVirt. A volume's data is a sparse file.

mod cdi;
mod disks;
mod hotplug;
mod snapshots;
mod subresources;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use serde_json::json;

use super::volumes::VOLUME_CLAIM;
use super::{Task, control, itself};
use crate::api::{Api, items};
use crate::kinds::*;
use crate::plane::Plane;
use crate::sandbox::STATE;
use disks::Disks;
pub use disks::make_devices_of;

/// Infra classes. The first is the default, and the second provisions a volume only once it is plugged in.
pub const IMMEDIATE_CLASS: &str = "immediate";
pub const WAITING_CLASS: &str = "waiting";
/// An infra snapshot class whose snapshots fail.
pub const BROKEN_CLASS: &str = "broken";
/// On a VM: its guest neither takes up a disk nor lets one go.
pub const HOLD: &str = "lab.test/hold-disks";

const INSTALLATION_NAME: &str = "kubevirt";

pub struct Storage {
    api: Api,
    requests: Arc<Requests>,
    _controllers: [Task; 3],
}

/// Those that KubeVirt's subresources have answered.
#[derive(Default)]
struct Requests {
    all: AtomicUsize,
    collided: AtomicUsize,
}

impl Storage {
    /// KubeVirt has its default gates, under which an edit of a VM's spec plugs volumes.
    pub async fn start(plane: &Plane) -> Result<Self> {
        plane.install(&[INSTALLATION, SNAPSHOT]).await?;
        let (api, own) = (&plane.api, plane.namespace(INSTALLATION_NAME).await?);
        own.create(INSTALLATION, INSTALLATION_NAME, json!({ "spec": {} }))
            .await?;
        own.patch_status(
            INSTALLATION,
            INSTALLATION_NAME,
            json!({ "observedKubeVirtVersion": "v1.9.0" }),
        )
        .await?;
        let reader = "create clusterrole kubevirt --verb=get,list --resource=kubevirts.kubevirt.io";
        let everyone =
            "create clusterrolebinding kubevirt --clusterrole=kubevirt --group=system:authenticated";
        for arguments in [reader, everyone] {
            crate::process::run(&mut plane.kubectl(arguments)).await?;
        }
        for (class, mode) in [
            (IMMEDIATE_CLASS, "Immediate"),
            (WAITING_CLASS, "WaitForFirstConsumer"),
        ] {
            let object = json!({ "provisioner": "lab.test/files", "volumeBindingMode": mode, "allowVolumeExpansion": true });
            api.create(STORAGE_CLASS, class, object).await?;
        }
        let (requests, disks) = (Arc::<Requests>::default(), Arc::<Disks>::default());
        subresources::install(&own, requests.clone()).await?;
        let growing = disks.clone();
        let controllers = [
            control(
                "cdi",
                api,
                &[(DATA_VOLUME, itself), (VOLUME_CLAIM, itself)],
                move |api, name| cdi::reconcile(api, name, growing.clone()),
            ),
            control("snapshots", api, &[(SNAPSHOT, itself)], snapshots::reconcile),
            control(
                "hotplug",
                api,
                &[(VM, itself), (VMI, itself)],
                move |api, name| hotplug::reconcile(api, name, disks.clone()),
            ),
        ];
        Ok(Self {
            api: own,
            requests,
            _controllers: controllers,
        })
    }

    /// With the gate `HotplugVolumes`, only the subresources plug volumes, by way of a VM's status.
    pub async fn use_old_gate(&self) -> Result<()> {
        let gates = json!({ "developerConfiguration": { "featureGates": ["HotplugVolumes"] } });
        let patch = json!({ "spec": { "configuration": gates } });
        self.api
            .patch(INSTALLATION, INSTALLATION_NAME, patch)
            .await
            .map(drop)
    }

    /// How many calls of the subresources there have been, and how many of those met another change of their VM.
    pub fn requests(&self) -> (usize, usize) {
        (
            self.requests.all.load(Ordering::Relaxed),
            self.requests.collided.load(Ordering::Relaxed),
        )
    }
}

async fn has_old_gate(api: &Api) -> Result<bool> {
    let installation = api
        .within(INSTALLATION_NAME)
        .get(INSTALLATION, INSTALLATION_NAME)
        .await?;
    let gates = &installation["spec"]["configuration"]["developerConfiguration"]["featureGates"];
    Ok(items(gates).iter().any(|gate| gate == "HotplugVolumes"))
}

/// The file with the data of a claim or a snapshot.
pub fn file_of(api: &Api, kind: Kind, name: &str) -> PathBuf {
    format!("{STATE}/volumes/{}.{}.{name}", api.namespace, kind.name).into()
}
