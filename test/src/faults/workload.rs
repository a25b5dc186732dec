//! Plays the users, Cluster API and the kubelets, straight at the API servers.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::invariants::SERVICE_LABEL;
use super::stage::{CLUSTER_NAME, FAR, NAMESPACE, Side, Stage};
use crate::api::{self, encode, is_deleting, is_ready, name, text};
use crate::kinds::{KV_MACHINE, MACHINE, NODE, SECRET, SERVICE, VM, VMI};
use crate::sandbox;
use crate::stand_in::cluster_api::{machine_spec, part_of};
use crate::vm_specs;
use crate::wait::eventually;

pub const EDITED: &str = "lab.test/edition";
/// The first machine and the first Service are never changed, so that there is always a backend.
const FIRST: &str = "0";
const POPULATION: usize = 8;

/// What should exist. An entry comes before its object and goes before it, and no name is used twice.
#[derive(Clone, Default)]
pub struct Wishes {
    pub machines: BTreeMap<String, MachineWish>,
    /// The edition of each, which decides its port and an annotation.
    pub services: BTreeMap<String, u16>,
}

#[derive(Clone, Default)]
pub struct MachineWish {
    edition: u8,
    pub is_stopped: bool,
    /// Its Node is not Ready although its VM runs.
    pub is_sick: bool,
}

impl MachineWish {
    pub fn user_data(&self) -> String {
        encode(format!("#cloud-config\n# edition {}\n", self.edition))
    }
}

/// The infra namespace of a machine's VM. Three in ten are in the failure domain.
pub fn namespace_of(machine: &str) -> &'static str {
    if machine.ends_with(['2', '5', '8']) {
        FAR
    } else {
        NAMESPACE
    }
}

pub fn port(edition: u16) -> u16 {
    80 + edition
}

pub struct Workload<'a> {
    stage: &'a Stage,
    machines_made: Cell<usize>,
    services_made: Cell<usize>,
    changes: Cell<usize>,
    /// Held during a change, which could otherwise bring back what another has deleted.
    machine_turn: Mutex<()>,
    service_turn: Mutex<()>,
}

impl<'a> Workload<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        Self {
            stage,
            machines_made: 0.into(),
            services_made: 0.into(),
            changes: 0.into(),
            machine_turn: ().into(),
            service_turn: ().into(),
        }
    }

    pub fn changes(&self) -> usize {
        self.changes.get()
    }

    pub async fn add_machine_and_service(&self) -> Result<()> {
        let _turns = (self.machine_turn.lock().await, self.service_turn.lock().await);
        tokio::try_join!(self.add_machine(), self.add_service()).map(drop)
    }

    pub async fn churn(&self, mut random: Rng, is_calm: &Cell<bool>) -> Result<()> {
        let lane = async |mut random: Rng, is_for_machines| {
            while !is_calm.get() {
                let turn = if is_for_machines {
                    &self.machine_turn
                } else {
                    &self.service_turn
                }
                .lock()
                .await;
                if is_for_machines {
                    self.change_a_machine(&mut random).await?
                } else {
                    self.change_a_service(&mut random).await?
                }
                drop(turn);
                self.changes.update(|count| count + 1);
                sleep(Duration::from_millis(random.u64(..500))).await;
            }
            anyhow::Ok(())
        };
        tokio::try_join!(lane(random.fork(), true), lane(random.fork(), false)).map(drop)
    }

    /// Deletes the machine or the Service for which this object is to be made, if it is a VM, Secret or mirror.
    pub async fn withdraw(&self, object: &[u8]) -> Result<()> {
        let object: Value = serde_json::from_slice(object)?;
        let service = object["metadata"]["labels"][SERVICE_LABEL].as_str();
        match service.unwrap_or(name(&object).trim_end_matches("-userdata")) {
            owner if owner.starts_with("m-") => {
                let _turn = self.machine_turn.lock().await;
                self.delete_machine(owner).await
            }
            owner if owner.starts_with("s-") => {
                let _turn = self.service_turn.lock().await;
                self.delete_service(owner).await
            }
            _ => Ok(()),
        }
    }

    pub async fn delete_machine(&self, name: &str) -> Result<()> {
        self.stage.wishes.lock().machines.remove(name);
        eventually(|| self.stage.api(Side::Management).delete(KV_MACHINE, name)).await
    }

    pub async fn delete_service(&self, name: &str) -> Result<()> {
        self.stage.wishes.lock().services.remove(name);
        eventually(|| self.stage.api(Side::Tenant).delete(SERVICE, name)).await
    }

    async fn add_machine(&self) -> Result<()> {
        let (api, name) = (
            self.stage.api(Side::Management),
            next_name("m", &self.machines_made),
        );
        let wish = MachineWish::default();
        self.stage
            .wishes
            .lock()
            .machines
            .insert(name.clone(), wish.clone());
        let vm = vm_specs::plain();
        let spec = json!({ "virtualMachineBootstrapCheck": { "checkStrategy": "none" }, "virtualMachineTemplate": { "spec": vm } });
        eventually(|| async {
            api.ensure(SECRET, &name, json!({ "data": { "value": wish.user_data() } }))
                .await?;
            let mut owner = machine_spec(CLUSTER_NAME, &name, json!({ "dataSecretName": name }));
            if namespace_of(&name) == FAR {
                owner["failureDomain"] = json!(FAR);
            }
            let mut metadata = part_of(&api.ensure(MACHINE, &name, json!({ "spec": owner })).await?);
            metadata["labels"][api::CLUSTER_NAME] = json!(CLUSTER_NAME);
            api.ensure(KV_MACHINE, &name, json!({ "metadata": metadata, "spec": spec }))
                .await
                .map(drop)
        })
        .await
    }

    async fn change_a_machine(&self, random: &mut Rng) -> Result<()> {
        let Some((name, mut wish)) = pick(&self.stage.wishes.lock().machines, random) else {
            return self.add_machine().await;
        };
        let api = self.stage.api(Side::Management);
        let infra = self.stage.api(Side::Infra).within(namespace_of(&name));
        let action = random.u8(..9);
        sandbox::log(format!("change {action} to {name}"));
        match action {
            0..3 => return self.delete_machine(&name).await,
            3..5 => {
                wish.edition = random.u8(..3);
                let patch = json!({ "data": { "value": wish.user_data() } });
                eventually(|| api.patch(SECRET, &name, patch.clone())).await?;
            }
            5..7 => wish.is_sick = !wish.is_sick,
            7 => eventually(|| infra.delete(VMI, &name)).await?,
            _ if eventually(|| infra.find(VM, &name)).await?.is_none() => {}
            _ => {
                wish.is_stopped = !wish.is_stopped;
                let patch =
                    json!({ "spec": { "runStrategy": if wish.is_stopped { "Halted" } else { "Always" } } });
                eventually(|| infra.patch(VM, &name, patch.clone())).await?;
            }
        }
        self.stage.wishes.lock().machines.insert(name, wish);
        Ok(())
    }

    async fn add_service(&self) -> Result<()> {
        let name = next_name("s", &self.services_made);
        self.stage.wishes.lock().services.insert(name.clone(), 0);
        eventually(|| self.stage.api(Side::Tenant).ensure(SERVICE, &name, service(0)))
            .await
            .map(drop)
    }

    async fn change_a_service(&self, random: &mut Rng) -> Result<()> {
        let Some((name, _)) = pick(&self.stage.wishes.lock().services, random) else {
            return self.add_service().await;
        };
        let (api, action) = (self.stage.api(Side::Tenant), random.u8(..9));
        sandbox::log(format!("change {action} to {name}"));
        if action >= 3 {
            // Few editions, so that a Service often returns to an earlier one.
            let edition = random.u16(..3);
            self.stage.wishes.lock().services.insert(name.clone(), edition);
            return eventually(|| api.patch(SERVICE, &name, service(edition)))
                .await
                .map(drop);
        }
        if action > 0 {
            return self.delete_service(&name).await;
        }
        self.stage.wishes.lock().services.remove(&name);
        eventually(|| api.patch(SERVICE, &name, json!({ "spec": { "type": "ClusterIP" } })))
            .await
            .map(drop)
    }

    /// Never returns.
    pub async fn run_kubelets(&self) -> Result<()> {
        let mut reported = HashMap::new();
        loop {
            if let Err(error) = self.report_nodes(&mut reported).await {
                sandbox::log(format!("kubelets: {error:#}"));
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    /// `reported` has, for each Node, the instance with which it is Ready.
    async fn report_nodes(&self, reported: &mut HashMap<String, Option<String>>) -> Result<()> {
        let nodes = self.stage.api(Side::Tenant).within("");
        let mut vmis = self
            .stage
            .api(Side::Infra)
            .within("")
            .list(VMI, &format!("{}={CLUSTER_NAME}", api::CLUSTER_NAME))
            .await?;
        vmis.retain(|vmi| is_ready(vmi) && !is_deleting(vmi));
        for vmi in &vmis {
            if !reported.contains_key(name(vmi)) {
                let taint = json!({ "key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule" });
                nodes
                    .ensure(NODE, name(vmi), json!({ "spec": { "taints": [taint] } }))
                    .await?;
                reported.insert(name(vmi).into(), None);
            }
        }
        for (node, last) in reported {
            let is_sick = self
                .stage
                .wishes
                .lock()
                .machines
                .get(node)
                .is_some_and(|wish| wish.is_sick);
            let vmi = vmis.iter().find(|vmi| name(vmi) == node && !is_sick);
            let instance = vmi.map(|vmi| text(&vmi["metadata"]["uid"]).to_owned());
            if instance != *last && nodes.find(NODE, node).await?.is_some() {
                let status = if instance.is_some() { "True" } else { "Unknown" };
                let ready =
                    json!({ "type": "Ready", "status": status, "lastHeartbeatTime": jiff::Timestamp::now() });
                nodes
                    .patch_status(NODE, node, json!({ "conditions": [ready] }))
                    .await?;
            }
            *last = instance;
        }
        Ok(())
    }
}

fn next_name(prefix: &str, made: &Cell<usize>) -> String {
    format!("{prefix}-{}", made.replace(made.get() + 1))
}

/// The fewer there are, the likelier it is to pick none.
fn pick<T: Clone>(wishes: &BTreeMap<String, T>, random: &mut Rng) -> Option<(String, T)> {
    let mut changeable = wishes.iter().filter(|(name, _)| name[2..] != *FIRST);
    changeable
        .nth(random.usize(..POPULATION))
        .map(|(name, wish)| (name.clone(), wish.clone()))
}

fn service(edition: u16) -> Value {
    json!({
        "metadata": { "annotations": { EDITED: edition.to_string() } },
        "spec": { "type": "LoadBalancer", "ports": [{ "name": "http", "port": port(edition) }] },
    })
}
