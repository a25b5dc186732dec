//! Asks KubeVirt to plug volumes in and out. Two such requests to one VM would collide, so each VM has a queue.
//! Whatever gathers in it goes as one edit of the VM, where the rights and KubeVirt's gates allow.

use capkv_api::meta::Meta;
use capkv_api::resource;
use capkv_runtime::client::{Error, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Mutex as AsyncMutex, oneshot};

use super::infra::Infra;
use super::kinds::{self, KubeVirt};
use crate::locks::ByName;

resource! {
    /// Whole, so that an edit keeps the fields that the driver does not know.
    VirtualMachine(Value) in "kubevirt.io", "v1", "virtualmachines"
}

#[derive(Clone, Debug)]
pub enum Change {
    Add(Disk),
    Remove(String),
}

#[derive(Clone, Debug)]
pub struct Disk {
    pub volume: String,
    pub serial: String,
    pub bus: String,
    pub is_read_only: bool,
    pub is_shared: bool,
}

impl Disk {
    fn device(&self) -> Value {
        let mut device = json!({ "name": self.volume, "serial": self.serial, "disk": { "bus": self.bus } });
        if self.is_read_only {
            device["disk"]["readonly"] = json!(true);
        }
        if self.is_shared {
            device["shareable"] = json!(true);
        }
        device
    }

    fn source(&self) -> Value {
        json!({ "dataVolume": { "name": self.volume, "hotpluggable": true } })
    }
}

struct Request {
    /// Of the VM that was found to be the tenant's.
    uid: String,
    change: Change,
    answer: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
struct Queue {
    waiting: Mutex<Vec<Request>>,
    turn: AsyncMutex<()>,
}

#[derive(Default)]
pub struct Queues(ByName<Queue>);

impl Queues {
    /// Returns once KubeVirt has accepted the change, which is before the guest sees it.
    pub async fn submit(&self, infra: &Infra, vm: &kinds::VirtualMachine, change: Change) -> Result<()> {
        let (queue, (answer, outcome)) = (self.0.get(&infra.handle(vm.name())), oneshot::channel());
        let uid = vm.unique_id().into();
        queue.waiting.lock().push(Request { uid, change, answer });
        {
            // Whoever has the turn serves all who wait, so this request may be answered already.
            let _turn = queue.turn.lock().await;
            let mut requests = Vec::new();
            if outcome.is_empty() {
                requests = std::mem::take(&mut *queue.waiting.lock());
            }
            serve(infra, vm.name(), requests).await;
        }
        outcome
            .await
            .unwrap_or_else(|_| Err(Error::other("the request was dropped")))
    }
}

async fn serve(infra: &Infra, vm: &str, requests: Vec<Request>) {
    let together = if requests.len() > 1 {
        edit(infra, vm, &requests).await
    } else {
        None
    };
    for Request { change, answer, .. } in requests {
        let outcome = match &together {
            Some(outcome) => outcome.clone(),
            None => ask(infra, vm, &change).await,
        };
        // Its caller waits for as long as this process runs.
        let _ = answer.send(outcome);
    }
}

async fn ask(infra: &Infra, vm: &str, change: &Change) -> Result<()> {
    let (action, body) = match change {
        Change::Add(disk) => (
            "addvolume",
            json!({ "name": disk.volume, "disk": disk.device(), "volumeSource": disk.source() }),
        ),
        Change::Remove(volume) => ("removevolume", json!({ "name": volume })),
    };
    infra
        .client
        .ask_kubevirt::<VirtualMachine>(&infra.vms.key(vm), action, &body)
        .await
}

/// `None` if the VM is surely unchanged, so that each request can be made alone and get its own answer.
async fn edit(infra: &Infra, vm: &str, requests: &[Request]) -> Option<Result<()>> {
    let (client, fallback) = (&infra.client, "volumes are plugged one by one");
    let (may, installations, whole) = tokio::join!(
        client.may_or_warn(
            &["patch"],
            "virtualmachines.kubevirt.io",
            &infra.namespace,
            fallback
        ),
        client.list::<KubeVirt>("", ""),
        async { client.get::<VirtualMachine>(&infra.vms.key(vm)).await },
    );
    let (whole, installations) = (whole.ok()??, installations.ok()?);
    let is_possible = may.ok()? && matches!(&installations[..], [only] if plugs_by_spec(only));
    if !is_possible || requests.iter().any(|request| request.uid != whole.unique_id()) {
        return None;
    }
    let spec = edited(
        &whole.spec["template"]["spec"],
        requests.iter().map(|request| &request.change),
    );
    match client
        .patch(&whole, json!({ "spec": { "template": { "spec": spec } } }))
        .await
    {
        Err(error) if !error.may_yet_succeed() => None,
        outcome => Some(outcome.map(drop)),
    }
}

/// Whether an edit of a VM's spec reaches the running guest.
fn plugs_by_spec(kubevirt: &KubeVirt) -> bool {
    const GATE: &str = "DeclarativeHotplugVolumes";
    let gates = &kubevirt.spec.configuration.developer_configuration;
    let has = |list: &[String], gate: &str| list.iter().any(|listed| listed == gate);
    let version = kubevirt
        .status
        .as_ref()
        .map_or("", |status| &status.observed_kube_virt_version);
    let mut numbers = version
        .trim_start_matches('v')
        .split('.')
        .map(|number| number.parse::<u32>().ok());
    let is_on_by_default = (numbers.next().flatten(), numbers.next().flatten()) >= (Some(1), Some(9));
    !has(&gates.feature_gates, "HotplugVolumes")
        && !has(&gates.disabled_feature_gates, GATE)
        && (is_on_by_default || has(&gates.feature_gates, GATE))
}

/// A merge patch for an instance's spec.
fn edited<'a>(spec: &Value, changes: impl Iterator<Item = &'a Change>) -> Value {
    let [mut volumes, mut disks] = [&spec["volumes"], &spec["domain"]["devices"]["disks"]]
        .map(|list| list.as_array().cloned().unwrap_or_default());
    for change in changes {
        match change {
            Change::Add(disk) if volumes.iter().any(|volume| volume["name"] == disk.volume) => {}
            Change::Add(disk) => {
                let mut volume = disk.source();
                volume["name"] = json!(disk.volume);
                volumes.push(volume);
                disks.push(disk.device());
            }
            Change::Remove(name) => {
                volumes.retain(|volume| volume["name"] != *name);
                disks.retain(|disk| disk["name"] != *name);
            }
        }
    }
    json!({ "volumes": volumes, "domain": { "devices": { "disks": disks } } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spec_is_edited_only_under_the_gate_that_plugs_by_it() {
        let (new, old) = ("DeclarativeHotplugVolumes", "HotplugVolumes");
        for (version, on, off, expected) in [
            ("v1.9.0", vec![], vec![], true),
            ("v1.10.2", vec![], vec![], true),
            ("v1.9.0", vec![old], vec![], false),
            ("v1.9.0", vec![], vec![new], false),
            ("v1.8.1", vec![], vec![], false),
            ("v1.6.0", vec![new], vec![], true),
            ("v1.6.0", vec![new, old], vec![], false),
            ("sha256:abc", vec![], vec![], false),
        ] {
            let gates = json!({ "featureGates": on, "disabledFeatureGates": off });
            let kubevirt = json!({
                "spec": { "configuration": { "developerConfiguration": gates } },
                "status": { "observedKubeVirtVersion": version },
            });
            assert_eq!(
                plugs_by_spec(&serde_json::from_value(kubevirt).unwrap()),
                expected,
                "{version} {gates}"
            );
        }
    }

    #[test]
    fn an_edit_keeps_the_other_disks_whole_and_in_order() {
        let entries = json!([{ "name": "root", "unknown": 1 }, { "name": "old" }, { "name": "there" }]);
        let spec = json!({ "volumes": entries, "domain": { "devices": { "disks": entries } } });
        let add = |volume: &str| {
            Change::Add(Disk {
                volume: volume.into(),
                serial: "1".into(),
                bus: "scsi".into(),
                is_read_only: false,
                is_shared: false,
            })
        };
        let patch = edited(
            &spec,
            [add("new"), Change::Remove("old".into()), add("there")].iter(),
        );
        for list in [&patch["volumes"], &patch["domain"]["devices"]["disks"]] {
            assert_eq!(
                [&list[0], &list[1], &list[3]],
                [&entries[0], &entries[2], &Value::Null]
            );
            assert_eq!(list[2]["name"], "new");
        }
    }
}
