//! Gathers the facts for one evacuation.

use std::collections::HashMap;
use std::sync::Arc;

use capkv_api::capi::{Machine, MachineHealth};
use capkv_api::condition::{self, READY};
use capkv_api::departure::rollout_command;
use capkv_api::drain_rule::MachineDrainRule;
use capkv_api::kubevirt::VirtualMachineInstanceMigration;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_api::node::Node;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::digest;
use jiff::Timestamp;
use kube::ResourceExt;

use super::decide::{self, Facts, Migration, NodeState, Plan, Step};
use super::pods::{self, Labels, Remaining};
use super::turn::{Peers, Worker};
use super::{TENANT_PATIENCE, concerns};
use crate::controllers::machine::decide::{is_control_plane, owns};
use crate::controllers::machine::observe::Tenant;
use crate::controllers::machine::{Actor, member};
use crate::vm::control_plane::ControlPlane;

impl Actor<'_> {
    /// `control_plane` is `None` for a worker.
    pub(in crate::controllers::machine) async fn plan_evacuation(
        &self,
        tenant: Option<&Tenant>,
        control_plane: Option<&ControlPlane>,
    ) -> Plan {
        let Self { seen, machine, .. } = *self;
        let Some(vm) = seen.our_vm().filter(|vm| !vm.is_deleting() && concerns(seen)) else {
            let is_gone = seen.our_vm().is_none() && !seen.is_out_of_sight();
            return if is_gone && machine.label(label::EVACUATING).is_some() {
                Step::EndTurn
            } else {
                Step::Rest
            }
            .into();
        };
        let migration = match self.migration().await {
            Ok(None) => Migration::Absent,
            Ok(Some(migration)) => Migration::of(&migration),
            Err(_) => Migration::Unseen,
        };
        let node = match tenant {
            Some(tenant) => self.node_state(tenant).await,
            None => NodeState::Unseen,
        };
        let start = seen.our_vmi().and_then(|vmi| vmi.metadata.creation_timestamp.as_ref());
        let provider = seen.cluster.as_ref().map(|it| it.spec.control_plane_ref.clone()).unwrap_or_default();
        decide::decide(&Facts {
            machine,
            vmi: seen.our_vmi(),
            guest: seen.guest().unwrap_or_default(),
            starts_by_itself: vm.starts_by_itself(),
            is_doomed: seen.owner.as_deref().is_some_and(Meta::is_deleting),
            has_health_check: self.has_health_check().await,
            limits: seen
                .parent
                .as_ref()
                .and_then(|parent| parent.spec.evacuation.clone())
                .unwrap_or_default(),
            migration,
            node,
            is_rebooting: tenant
                .and_then(|it| self.own_node(it))
                .is_some_and(|it| it.is_ready_only_from_before(start)),
            quorum: control_plane.map(|control_plane| control_plane.quorum(machine.name())),
            peers: self.peers(tenant, control_plane.is_none()),
            delete_command: member::delete_command(seen),
            rollout_command: rollout_command(machine.ns(), &provider.kind, &provider.name),
            now: Timestamp::now(),
        })
    }

    /// The name is new for each evacuation and the same in each of its passes, so exactly one is made.
    pub(super) fn migration_key(&self) -> Option<Key> {
        let vmi = self.seen.our_vmi()?;
        let (identity, deadline) =
            (decide::identity(vmi)?, self.machine.annotation(annotation::MIGRATION_DEADLINE)?);
        let suffix = digest::hex(&[identity.as_bytes(), deadline.as_bytes()], 10);
        Some(Key::new(vmi.ns(), &format!("{:.50}-{suffix}", vmi.name().replace('.', "-"))))
    }

    pub(super) async fn migration(&self) -> Result<Option<Arc<VirtualMachineInstanceMigration>>> {
        let Some(key) =
            self.migration_key().filter(|_| self.machine.annotation(annotation::DRAIN_DEADLINE).is_none())
        else {
            return Ok(None);
        };
        let migrations = self.access()?.connection.migrations(self.pass, &key.namespace);
        match migrations.health(self.pass) {
            Health::Loading => return Err(Error::other("the watch is starting")),
            Health::Failing(error) if !error.is_forbidden() => return Err(error),
            Health::Synced | Health::Failing(_) => {}
        }
        match migrations.read(self.pass, &key, false).await {
            Err(error) if error.is_forbidden() => Ok(None),
            other => Ok(other?.filter(|migration| owns(self.machine, migration.as_ref()))),
        }
    }

    /// A Node that has the machine's name and another provider ID is somebody else's.
    pub(super) fn own_node<'t>(&self, tenant: &'t Tenant) -> Option<&'t Node> {
        let id = names::provider_id(self.machine.name());
        tenant.node.as_deref().filter(|node| node.provider_id().is_none_or(|stated| stated == id))
    }

    async fn node_state(&self, tenant: &Tenant) -> NodeState {
        let Some(node) = self.own_node(tenant) else {
            // A kubelet may state another provider ID, and a kubeconfig may lead to the wrong cluster.
            let may_have_one =
                tenant.node.is_some() || self.seen.owner.as_ref().is_some_and(|it| it.has_joined());
            return if may_have_one { NodeState::Unseen } else { NodeState::Absent };
        };
        if !node.spec.unschedulable {
            return NodeState::Schedulable;
        }
        let is_empty = self.machine.annotation(annotation::DRAIN_DEADLINE).is_some()
            && self.remaining_pods(tenant, node).await.is_ok_and(|it| it.is_some_and(|pods| pods.is_empty()));
        NodeState::Cordoned { is_empty }
    }

    /// `None` while a watch is starting.
    pub(super) async fn remaining_pods(&self, tenant: &Tenant, node: &Node) -> Result<Option<Remaining>> {
        let owner = self.seen.owner.as_deref();
        if owner.is_some_and(|owner| owner.annotation(annotation::EXCLUDE_NODE_DRAINING).is_some()) {
            return Ok(Some(Remaining::default()));
        }
        let pods = self.all_of(&tenant.connection.pods_to_drain(self.pass, node.name()))?;
        let Some((pods, rules)) = pods.zip(self.drain_rules().await?) else { return Ok(None) };
        let namespaces = match rules.is_empty() {
            true => Some(Vec::new()),
            false => self.all_of(&tenant.connection.namespaces(self.pass))?,
        };
        let Some(namespaces) = namespaces else { return Ok(None) };
        let labels: HashMap<&str, &Labels> = namespaces.iter().map(|it| (it.name(), it.labels())).collect();
        Ok(Some(Remaining::of(pods.into_iter().map(|pod| {
            let drain = pods::treatment(&pod, labels.get(pod.ns()).unwrap_or(&&Labels::new()), &rules);
            (pod, drain)
        }))))
    }

    /// Those that are for this Machine. Without the right to watch them there are none, and the watch has warned.
    async fn drain_rules(&self) -> Result<Option<Vec<Arc<MachineDrainRule>>>> {
        let Self { context, pass, machine, seen, .. } = *self;
        let start = || Cache::namespaced(context.client, Some(machine.ns()), Watch::all());
        let mut rules = match self.all_of(&context.drain_rules.get_or_start(pass, machine.ns().into(), start))
        {
            Ok(Some(rules)) => rules,
            Err(error) if error.is_forbidden() => Vec::new(),
            other => return other,
        };
        // The cache keeps few of a Machine's labels.
        let needs_labels = rules.iter().any(|rule| !rule.spec.machines.is_empty());
        let owner = match seen.owner.as_deref().filter(|_| needs_labels) {
            Some(owner) => context.client.get::<Machine>(&Key::of(owner)).await?.unwrap_or_default(),
            None => Machine::default(),
        };
        let cluster = seen.cluster.clone().unwrap_or_default();
        rules.retain(|rule| pods::applies_to_machine(rule, owner.labels(), cluster.labels()));
        Ok(Some(rules))
    }

    fn all_of<K: capkv_runtime::client::Kind + PartialEq>(
        &self,
        cache: &Cache<K>,
    ) -> Result<Option<Vec<Arc<K>>>> {
        match cache.health_as_whole(self.pass) {
            Health::Synced => Ok(Some(cache.all(self.pass))),
            Health::Loading => Ok(None),
            Health::Failing(error) => Err(error),
        }
    }

    /// Whether a MachineHealthCheck looks after the Machine. It matters only once that is marked for replacement.
    async fn has_health_check(&self) -> bool {
        let is_marked = |owner: &&Machine| owner.annotation(annotation::REMEDIATE_MACHINE).is_some();
        let Some(owner) = self.seen.owner.as_deref() else { return false };
        if !is_marked(&owner) || owner.is_deleting() {
            return true;
        }
        match self.context.client.get::<MachineHealth>(&Key::of(owner)).await {
            Ok(owner) => {
                let conditions = owner.and_then(|owner| owner.status).unwrap_or_default().conditions;
                condition::find(&conditions, "HealthCheckSucceeded").is_some()
            }
            Err(_) => {
                self.pass.wake_after(TENANT_PATIENCE);
                true
            }
        }
    }

    fn peers(&self, tenant: Option<&Tenant>, is_worker: bool) -> Peers {
        let Self { context, pass, machine, seen, .. } = *self;
        let is_waiting = machine.label(label::EVACUATING).is_none();
        let Some(cluster) = seen.cluster.as_deref().filter(|_| is_waiting) else { return Peers::default() };
        let mut machines = context.kubevirt_machines.all(pass);
        machines.retain(|other| other.ns() == machine.ns() && other.name() != machine.name());
        let has_turn = machines.iter().find(|other| other.label(label::EVACUATING) == Some(cluster.name()));
        let mut peers = Peers { has_turn: has_turn.map(|other| other.name().into()), ..Peers::default() };
        if !is_worker {
            return peers;
        }

        let mut owners = context.machines.all(pass);
        owners.retain(|owner| {
            (owner.ns(), owner.spec.cluster_name.as_str()) == (cluster.ns(), cluster.name())
                && !is_control_plane(owner)
                && !owner.is_deleting()
        });
        let desired = cluster.status.as_ref().map_or(0, |status| status.workers.desired_replicas);
        peers.missing = desired.saturating_sub(owners.len());
        // With no network plugin no Node is Ready, and there is nothing to wait for.
        let is_ready = tenant.and_then(|tenant| self.own_node(tenant)).is_some_and(Node::is_ready);
        for owner in owners {
            let name = &owner.spec.infrastructure_ref.name;
            if owner.spec.infrastructure_ref.kind != "KubevirtMachine" || name == machine.name() {
                continue;
            }
            let node = tenant.map(|it| it.nodes.group(pass, &Key::new("", &names::provider_id(name))).pop());
            let status = machines.iter().find(|other| other.name() == name).and_then(|it| it.status.as_ref());
            let changed_at = status
                .and_then(|status| condition::find(&status.conditions, READY))
                .and_then(|ready| ready.last_transition_time.as_ref());
            let has_unready_node = node.iter().flatten().any(|node| !node.is_ready());
            peers.workers.push(Worker {
                name: name.clone(),
                is_to_be_replaced: owner.annotation(annotation::REMEDIATE_MACHINE).is_some(),
                lacks_node: node.map_or(!owner.has_joined(), |node| node.is_none()),
                unready_since: changed_at.filter(|_| is_ready && has_unready_node).map(|time| time.0),
            });
        }
        peers
    }
}
