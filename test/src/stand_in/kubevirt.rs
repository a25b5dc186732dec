//! In place of KubeVirt: takes VMs through VMIs to launcher Pods, with KubeVirt's labels, finalizers and
//! status. What runs inside, if anything, is up to a [`Hypervisor`].

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Task, control, itself};
use crate::api::{Api, condition, decode, is_deleting, is_ready, items, name, owned_by, text};
use crate::kinds::{DATA_VOLUME, NODE, POD, SECRET, VM, VMI};
use crate::management::HOST;
use crate::network::{self, Host};
use crate::sandbox;

pub const LAUNCHER_LABEL: (&str, &str) = ("kubevirt.io", "virt-launcher");
const MIGRATABLE: &str = "lab/migratable";
const FINALIZER: &str = "kubevirt.io/virtualMachineControllerFinalize";

pub struct Guest {
    pub hostname: String,
    pub user_data: Vec<u8>,
    /// Names the root disk, if that outlives the VMI.
    pub persistent_disk: Option<String>,
    pub host: Host,
}

pub trait Hypervisor: Send + Sync {
    /// Runs the guest. Dropping the future switches it off.
    fn run(self: Arc<Self>, guest: Guest) -> BoxFuture<'static, Result<()>>;

    /// How long a guest goes on after it is asked to stop.
    fn shutdown_time(&self) -> Duration {
        Duration::ZERO
    }
}

struct KubeVirt {
    hypervisor: Option<Arc<dyn Hypervisor>>,
    /// By the UID of their VMI.
    guests: Mutex<HashMap<String, Task>>,
}

pub fn start(api: &Api, hypervisor: Option<Arc<dyn Hypervisor>>) -> Task {
    let kubevirt = Arc::new(KubeVirt { hypervisor, guests: Mutex::default() });
    control("kubevirt", api, &[(VM, itself), (VMI, itself)], move |api, name| {
        let kubevirt = kubevirt.clone();
        async move {
            let vmi = api.find(VMI, &name).await?;
            if let Some(vm) = api.find(VM, &name).await? {
                steer_vm(&api, &vm, vmi.as_ref()).await?;
            }
            match vmi {
                Some(vmi) if is_deleting(&vmi) => {
                    kubevirt.stop(&api, &vmi).await?;
                    // A watch that is down just now would never tell that the VMI has gone.
                    match api.find(VM, &name).await? {
                        Some(vm) => steer_vm(&api, &vm, api.find(VMI, &name).await?.as_ref()).await,
                        None => Ok(()),
                    }
                }
                Some(vmi) if ["", "Scheduling"].contains(&text(&vmi["status"]["phase"])) => {
                    kubevirt.launch(&api, &vmi).await
                }
                _ => Ok(()),
            }
        }
    })
}

async fn steer_vm(api: &Api, vm: &Value, vmi: Option<&Value>) -> Result<()> {
    if is_deleting(vm) && vmi.is_none() {
        return api.set_finalizer(VM, vm, FINALIZER, false).await;
    }
    let runs_once = vm["spec"]["runStrategy"] == "Once";
    let should_run = !is_deleting(vm)
        && (["Always", "Once", "RerunOnFailure"].contains(&text(&vm["spec"]["runStrategy"]))
            || vm["spec"]["running"] == true);
    let is_over =
        |vmi: &Value| !runs_once && ["Failed", "Succeeded"].contains(&text(&vmi["status"]["phase"]));
    if !is_deleting(vm) {
        api.set_finalizer(VM, vm, FINALIZER, true).await?;
    }
    match vmi {
        None if should_run => {
            wait_for_disks(api, vm).await?;
            let mut vmi = vm["spec"]["template"].clone();
            vmi["metadata"]["finalizers"] = json!([FINALIZER]);
            vmi["metadata"]["ownerReferences"] = owned_by(vm);
            if vmi["spec"]["networks"].is_null() {
                vmi["spec"]["networks"] = json!([{ "name": "default", "pod": {} }]);
            }
            vmi["metadata"]["annotations"][MIGRATABLE] = json!(can_migrate(vm).to_string());
            api.create(VMI, name(vm), vmi).await?;
        }
        Some(vmi) if !should_run || is_over(vmi) => {
            api.delete(VMI, name(vm)).await?;
        }
        _ => {}
    }
    let state = match vmi {
        _ if is_deleting(vm) => "Terminating",
        None if !should_run => "Stopped",
        Some(vmi) if is_deleting(vmi) => "Stopping",
        Some(vmi) if vmi["status"]["phase"] == "Running" => "Running",
        Some(vmi) if !condition(vmi, "PodScheduled").is_null() => "ErrorUnschedulable",
        _ => "Starting",
    };
    let conditions = vmi.map(|vmi| &vmi["status"]["conditions"]);
    let status =
        json!({ "printableStatus": state, "ready": vmi.is_some_and(is_ready), "conditions": conditions });
    api.patch_status(VM, name(vm), status).await.map(drop)
}

/// Nothing is imported, but a test can make a VM's DataVolume itself and leave it unfinished.
async fn wait_for_disks(api: &Api, vm: &Value) -> Result<()> {
    for template in items(&vm["spec"]["dataVolumeTemplates"]) {
        if api.find(DATA_VOLUME, name(template)).await?.is_some_and(|it| it["status"]["phase"] != "Succeeded")
        {
            api.patch_status(VM, name(vm), json!({ "printableStatus": "Provisioning" })).await?;
            bail!("waiting for DataVolume {}", name(template));
        }
    }
    Ok(())
}

/// The default bridge binding cannot migrate, nor can a disk that only one host may mount.
fn can_migrate(vm: &Value) -> bool {
    let interface = &vm["spec"]["template"]["spec"]["domain"]["devices"]["interfaces"][0];
    let is_shared = |disk: &Value| disk["spec"]["storage"]["accessModes"][0] == "ReadWriteMany";
    ["masquerade", "passtBinding"].iter().any(|binding| interface.get(binding).is_some())
        && items(&vm["spec"]["dataVolumeTemplates"]).iter().all(is_shared)
}

/// A test may add Nodes, which take the VMs that select them and tolerate their taints.
async fn choose_host(api: &Api, spec: &Value) -> Result<Option<String>> {
    let Some(selector) = spec["nodeSelector"].as_object() else { return Ok(Some(HOST.into())) };
    let is_tolerated = |taint: &Value| {
        items(&spec["tolerations"])
            .iter()
            .any(|it| (&it["key"], &it["value"]) == (&taint["key"], &taint["value"]))
    };
    let fits = |node: &&Value| {
        selector.iter().all(|(key, value)| node["metadata"]["labels"][key] == *value)
            && items(&node["spec"]["taints"]).iter().all(is_tolerated)
    };
    Ok(api.within("").list(NODE, "").await?.iter().find(fits).map(|node| name(node).into()))
}

impl KubeVirt {
    async fn launch(&self, api: &Api, vmi: &Value) -> Result<()> {
        let spec = &vmi["spec"];
        let Some(host) = choose_host(api, spec).await? else {
            let message = "0/1 nodes are available: the lab's host matches no selector";
            let cause = json!({ "type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message });
            api.patch(VMI, name(vmi), json!({ "status": { "phase": "Scheduling", "conditions": [cause] } }))
                .await?;
            bail!("waiting for a host");
        };
        let sources = items(&spec["volumes"])
            .iter()
            .flat_map(|it| [&it["cloudInitConfigDrive"], &it["cloudInitNoCloud"]]);
        let secret = sources.filter_map(|source| source["secretRef"]["name"].as_str()).next();
        let user_data = match secret {
            Some(secret) => decode(&api.get(SECRET, secret).await?["data"]["userdata"])?,
            None => Vec::new(),
        };

        let mut labels = vmi["metadata"]["labels"].clone();
        labels[LAUNCHER_LABEL.0] = json!(LAUNCHER_LABEL.1);
        let restricted = json!({
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            "runAsNonRoot": true,
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        let containers =
            json!([{ "name": "compute", "image": "localhost/lab/launcher", "securityContext": restricted }]);
        let pod = json!({
            "metadata": { "labels": labels, "ownerReferences": owned_by(vmi) },
            "spec": { "nodeName": host, "containers": containers, "terminationGracePeriodSeconds": 0 },
        });
        api.ensure(POD, &launcher(vmi), pod).await?;
        let ip = network::next_address();
        if let Some(hypervisor) = self.hypervisor.clone() {
            let hostname =
                spec["hostname"].as_str().or(name(vmi).split('.').next()).context("no name")?.to_owned();
            let guest = hypervisor.run(Guest {
                hostname: hostname.clone(),
                user_data,
                persistent_disk: spec["volumes"][0]
                    .get("dataVolume")
                    .map(|_| text(&vmi["metadata"]["ownerReferences"][0]["uid"]).into()),
                host: Host::attach(ip).await?,
            });
            let task =
                tokio::spawn(
                    async move { sandbox::log(format!("guest {hostname} ended: {:?}", guest.await)) },
                );
            self.guests.lock().insert(text(&vmi["metadata"]["uid"]).into(), Task::new(task));
        }
        let ready = json!({ "type": "Ready", "status": "True" });
        let pod_status =
            json!({ "phase": "Running", "podIP": ip, "podIPs": [{ "ip": ip }], "conditions": [ready] });
        api.patch_status(POD, &launcher(vmi), pod_status).await?;
        let migratable = match vmi["metadata"]["annotations"][MIGRATABLE] == "true" {
            true => json!({ "type": "LiveMigratable", "status": "True" }),
            false => json!({ "type": "LiveMigratable", "status": "False", "reason": "NotLiveMigratable" }),
        };
        let network = &spec["networks"][0]["name"];
        let interface =
            json!({ "name": network, "ipAddress": ip, "ipAddresses": [ip], "infoSource": "domain" });
        let status = json!({ "phase": "Running", "nodeName": host, "conditions": [ready, migratable], "interfaces": [interface] });
        api.patch(VMI, name(vmi), json!({ "status": status })).await.map(drop)
    }

    async fn stop(&self, api: &Api, vmi: &Value) -> Result<()> {
        api.delete(POD, &launcher(vmi)).await?;
        let guest = self.guests.lock().remove(text(&vmi["metadata"]["uid"]));
        if let (Some(_running), Some(hypervisor)) = (guest, &self.hypervisor) {
            tokio::time::sleep(hypervisor.shutdown_time()).await;
        }
        api.set_finalizer(VMI, vmi, FINALIZER, false).await
    }
}

fn launcher(vmi: &Value) -> String {
    format!("virt-launcher-{}-{:.5}", name(vmi), text(&vmi["metadata"]["uid"]))
}
