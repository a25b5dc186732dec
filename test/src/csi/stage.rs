//! An infra cluster with storage, and tenants' namespaces in it for which a test runs the driver itself.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::api::{Api, CLUSTER_NAME, is_ready};
use crate::csi::Csi;
use crate::kinds::{KUBEVIRT, ROLE, VM, VMI};
use crate::management::Management;
use crate::plane::Plane;
use crate::process::{Daemon, command, run};
use crate::sandbox::{self, STATE};
use crate::stand_in::storage::Storage;
use crate::stand_in::{Task, kubevirt};
use crate::vm_specs;

pub struct Stage {
    pub plane: Plane,
    pub storage: Storage,
    _kubevirt: Task,
}

/// The namespace of the cluster `c`.
pub struct Site {
    pub api: Api,
    /// The path of one with the role of `config/csi`.
    pub kubeconfig: String,
}

pub struct Driver {
    pub csi: Csi,
    pub process: Daemon,
    pub endpoint: String,
}

fn next_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Stage {
    pub async fn start() -> Result<Self> {
        let mut plane = Management::plane(&format!("storage-{}", next_number()), &[&KUBEVIRT]).await?;
        let storage = Storage::start(&plane).await?;
        plane.start_controllers()?;
        let stand_in = kubevirt::start(&plane.api, None);
        kubevirt::until_serving(&plane.api).await?;
        Ok(Self {
            plane,
            storage,
            _kubevirt: stand_in,
        })
    }

    pub async fn site(&self) -> Result<Site> {
        let api = self.plane.namespace(&format!("vms-{}", next_number())).await?;
        Site::new(&self.plane, api).await
    }
}

impl Site {
    pub async fn new(plane: &Plane, api: Api) -> Result<Self> {
        let role = sandbox::repository().join("config/csi/rbac.yaml");
        run(plane.kubectl(&format!("apply -n {} -f", api.namespace)).arg(role)).await?;
        let kubeconfig = plane.kubeconfig_of(&api.namespace, "csi").await?;
        Ok(Self {
            kubeconfig: sandbox::write(&format!("{}.kubeconfig", api.namespace), kubeconfig)?,
            api,
        })
    }

    /// Leaves the role only the rights that the Go driver's samples give in a namespace.
    pub async fn use_go_role(&self) -> Result<()> {
        let rule = |group, resources: &[&str], verbs: &[&str]| json!({ "apiGroups": [group], "resources": resources, "verbs": verbs });
        let rules = [
            rule("cdi.kubevirt.io", &["datavolumes"], &["get", "create", "delete"]),
            rule(
                "snapshot.storage.k8s.io",
                &["volumesnapshots"],
                &["get", "create", "delete"],
            ),
            rule(
                "kubevirt.io",
                &["virtualmachines", "virtualmachineinstances"],
                &["get", "list"],
            ),
            rule(
                "subresources.kubevirt.io",
                &["virtualmachines/addvolume", "virtualmachines/removevolume"],
                &["update"],
            ),
            rule("", &["persistentvolumeclaims"], &["get", "patch"]),
        ];
        self.api
            .patch(ROLE, "csi", json!({ "rules": rules }))
            .await
            .map(drop)
    }

    /// Runs a VM of this cluster, and returns its instance.
    pub async fn vm(&self, name: &str, cluster: &str) -> Result<Value> {
        let metadata = json!({ "labels": { CLUSTER_NAME: cluster } });
        let spec = vm_specs::with([json!({ "template": { "metadata": metadata } })]);
        self.api
            .create(VM, name, json!({ "metadata": metadata, "spec": spec }))
            .await?;
        self.api.until(VMI, name, is_ready).await
    }

    pub fn controller_arguments(&self) -> String {
        format!(
            "--infra-cluster-kubeconfig={} --infra-cluster-namespace={} --infra-cluster-labels={CLUSTER_NAME}=c",
            self.kubeconfig, self.api.namespace
        )
    }

    pub async fn controller(&self, arguments: &str, environment: &[(&str, &str)]) -> Result<Driver> {
        let arguments = format!(
            "--run-node-service=false {} {arguments}",
            self.controller_arguments()
        );
        Driver::start(command(sandbox::built("capkv-csi"), &arguments).envs(environment.iter().copied()))
            .await
    }
}

impl Driver {
    /// Adds the endpoint to the command.
    pub async fn start(command: &mut Command) -> Result<Self> {
        let name = format!("csi-{}", next_number());
        let endpoint = format!("unix://{STATE}/{name}.sock");
        let process = Daemon::start(&name, command.arg(format!("--endpoint={endpoint}")))?;
        Ok(Self {
            csi: Csi::connect(&endpoint).await?,
            process,
            endpoint,
        })
    }
}
