//! Gathers the facts for one evacuation.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::capi::{Machine, MachineHealth};
use capkv_api::condition::{self, READY};
use capkv_api::departure::rollout_command;
use capkv_api::drain_rule::MachineDrainRule;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::node::Node;
use capkv_runtime::client::{Key, Kind, Result};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::decide;
use super::facts::{Facts, NodeState, Subjects};
use super::pods::{self, Labels, Remaining};
use super::turn::{Peers, Worker};
use crate::connections::tenant::node_of;
use crate::controllers::machine::scope::Scope;
use crate::controllers::machine::{member, migration, node};
use crate::vm::control_plane::ControlPlane;

const RETRY_DELAY: Duration = Duration::from_secs(3);

/// `found_node` has the machine's provider ID or name. `control_plane` is `None` for a worker.
pub async fn observe(
    scope: &Scope<'_>,
    vm: &VirtualMachine,
    found_node: Option<Arc<Node>>,
    control_plane: Option<&ControlPlane>,
) -> (Facts, Subjects) {
    let seen = &scope.seen;
    let machine = scope.machine();
    let is_draining = machine.annotation(annotation::DRAIN_DEADLINE).is_some();
    let (migration, found_migration) =
        migration::find(scope, decide::migration_key(seen).filter(|_| !is_draining)).await;
    let mut subjects = Subjects {
        node: found_node.clone().filter(|found| node::is_own(machine, found)),
        migration: found_migration,
        pods: None,
    };
    let node = subjects.node.as_deref();
    if let Some(node) = node.filter(|node| node.spec.unschedulable)
        && is_draining
    {
        subjects.pods = remaining_pods(scope, node).await.transpose();
    }
    // A kubelet may state another provider ID, and a kubeconfig may lead to the wrong cluster.
    let may_have_node = scope.tenant.is_none()
        || found_node.is_some()
        || seen.owner.as_ref().is_some_and(|owner| owner.has_joined());
    let node_state = match node {
        None if may_have_node => NodeState::Unseen,
        None => NodeState::Absent,
        Some(node) if !node.spec.unschedulable => NodeState::Schedulable,
        Some(_) => NodeState::Cordoned {
            is_empty: matches!(&subjects.pods, Some(Ok(pods)) if pods.is_empty()),
        },
    };

    let vmi = seen.our_vmi().cloned().map(Arc::new);
    let start = vmi
        .as_ref()
        .and_then(|vmi| vmi.metadata.creation_timestamp.as_ref());
    let provider = seen
        .cluster
        .as_ref()
        .map(|cluster| cluster.spec.control_plane_ref.clone())
        .unwrap_or_default();
    let facts = Facts {
        machine: seen.machine.clone(),
        guest: seen.guest().unwrap_or_default(),
        starts_by_itself: vm.starts_by_itself(),
        is_owner_deleting: seen.owner.as_deref().is_some_and(Meta::is_deleting),
        has_health_check: has_health_check(scope, vm).await,
        limits: seen
            .parent
            .as_ref()
            .and_then(|parent| parent.spec.evacuation.clone())
            .unwrap_or_default(),
        migration,
        node: node_state,
        is_rebooting: node.is_some_and(|node| node.is_ready_only_from_before(start)),
        quorum: control_plane.map(|control_plane| control_plane.quorum(machine.name())),
        peers: peers(scope, node, control_plane.is_none()),
        delete_command: member::delete_command(seen),
        rollout_command: rollout_command(machine.ns(), &provider.kind, &provider.name),
        now: Timestamp::now(),
        vmi,
    };
    (facts, subjects)
}

/// `None` while a watch is starting.
async fn remaining_pods(scope: &Scope<'_>, node: &Node) -> Result<Option<Remaining>> {
    let owner = scope.seen.owner.as_deref();
    if owner.is_some_and(|owner| owner.annotation(annotation::EXCLUDE_NODE_DRAINING).is_some()) {
        return Ok(Some(Remaining::default()));
    }
    let tenant = &scope.tenant()?.connection;
    let pods = all_of(scope, &tenant.pods_to_drain(scope.pass, node.name()))?;
    let Some((pods, rules)) = pods.zip(drain_rules(scope).await?) else {
        return Ok(None);
    };
    let namespaces = if rules.is_empty() {
        Some(Vec::new())
    } else {
        all_of(scope, &tenant.namespaces(scope.pass))?
    };
    let Some(namespaces) = namespaces else {
        return Ok(None);
    };
    let labels: HashMap<&str, &Labels> = namespaces
        .iter()
        .map(|namespace| (namespace.name(), namespace.labels()))
        .collect();
    Ok(Some(Remaining::of(pods.into_iter().map(|pod| {
        let drain = pods::treatment(&pod, labels.get(pod.ns()).unwrap_or(&&Labels::new()), &rules);
        (pod, drain)
    }))))
}

/// Those that are for this Machine. Without the right to watch them there are none, and the watch has warned.
async fn drain_rules(scope: &Scope<'_>) -> Result<Option<Vec<Arc<MachineDrainRule>>>> {
    let client = scope.context.client;
    let namespace = scope.machine().ns();
    let start = || Cache::namespaced(client, Some(namespace), Watch::all());
    let mut rules = match all_of(
        scope,
        &scope
            .state
            .drain_rules
            .get_or_start(scope.pass, namespace.into(), start),
    ) {
        Ok(Some(rules)) => rules,
        Err(error) if error.is_forbidden() => Vec::new(),
        other => return other,
    };
    // The cache keeps few of a Machine's labels.
    let needs_labels = rules.iter().any(|rule| !rule.spec.machines.is_empty());
    let owner = match scope.seen.owner.as_deref() {
        Some(owner) if needs_labels => client.get::<Machine>(&Key::of(owner)).await?.unwrap_or_default(),
        _ => Machine::default(),
    };
    let cluster = scope.seen.cluster.clone().unwrap_or_default();
    rules.retain(|rule| pods::applies_to_machine(rule, owner.labels(), cluster.labels()));
    Ok(Some(rules))
}

/// `None` while the watch is starting.
fn all_of<K: Kind + PartialEq>(scope: &Scope<'_>, cache: &Cache<K>) -> Result<Option<Vec<Arc<K>>>> {
    match cache.health_as_whole(scope.pass) {
        Health::Synced => Ok(Some(cache.all(scope.pass))),
        Health::Loading => Ok(None),
        Health::Failing(error) => Err(error),
    }
}

/// Whether a MachineHealthCheck looks after the Machine, or may. It matters only once that is marked for replacement.
async fn has_health_check(scope: &Scope<'_>, vm: &VirtualMachine) -> bool {
    // In the middle of a restore a machine has no Machine, and nothing could replace it.
    let Some(owner) = scope.seen.owner.as_deref() else {
        return true;
    };
    let awaited =
        decide::awaits_health_check_until(owner, vm).map(|time| Timestamp::now().duration_until(time));
    if let Some(left) = awaited.filter(SignedDuration::is_positive) {
        scope.pass.wake_after(left.unsigned_abs());
        return true;
    }
    if owner.annotation(annotation::REMEDIATE_MACHINE).is_none() || owner.is_deleting() {
        return true;
    }
    let Ok(owner) = scope.context.client.get::<MachineHealth>(&Key::of(owner)).await else {
        scope.pass.wake_after(RETRY_DELAY);
        return true;
    };
    let conditions = owner
        .and_then(|owner| owner.status)
        .unwrap_or_default()
        .conditions;
    condition::find(&conditions, "HealthCheckSucceeded").is_some()
}

fn peers(scope: &Scope<'_>, own_node: Option<&Node>, is_worker: bool) -> Peers {
    let machine = scope.machine();
    let is_waiting = machine.label(label::EVACUATING).is_none();
    let Some(cluster) = scope.seen.cluster.as_deref().filter(|_| is_waiting) else {
        return Peers::default();
    };
    let mut others = scope.context.kubevirt_machines.all(scope.pass);
    others.retain(|other| other.ns() == machine.ns() && other.name() != machine.name());
    let holder = others
        .iter()
        .find(|other| other.label(label::EVACUATING) == Some(cluster.name()));
    let mut peers = Peers {
        has_turn: holder.map(|holder| holder.name().into()),
        ..Peers::default()
    };
    if !is_worker {
        return peers;
    }

    peers.reconnecting_until = scope.state.reconnections.end(&Key::of(cluster));
    let mut owners = scope.context.machines.all(scope.pass);
    owners.retain(|owner| {
        owner.ns() == cluster.ns()
            && owner.spec.cluster_name == cluster.name()
            && !owner.is_control_plane()
            && !owner.is_deleting()
    });
    let desired = cluster
        .status
        .as_ref()
        .map_or(0, |status| status.workers.desired_replicas);
    peers.missing = desired.saturating_sub(owners.len());
    // With no network plugin no Node is Ready, and there is nothing to wait for.
    let can_be_ready = own_node.is_some_and(Node::is_ready);
    for owner in owners {
        let reference = &owner.spec.infrastructure_ref;
        if reference.kind == "KubevirtMachine" && reference.name != machine.name() {
            let other = others.iter().find(|other| other.name() == reference.name);
            peers
                .workers
                .push(worker(scope, &owner, other.map(Arc::as_ref), can_be_ready));
        }
    }
    peers
}

fn worker(
    scope: &Scope<'_>,
    owner: &Machine,
    machine: Option<&KubevirtMachine>,
    can_be_ready: bool,
) -> Worker {
    let name = &owner.spec.infrastructure_ref.name;
    let node = scope
        .tenant
        .as_ref()
        .and_then(|tenant| node_of(scope.pass, &tenant.nodes, name));
    let ready = machine.and_then(|machine| condition::find(&machine.status.as_ref()?.conditions, READY));
    let changed_at = ready
        .and_then(|ready| ready.last_transition_time.as_ref())
        .map(|time| time.0);
    let is_unready = can_be_ready && node.as_ref().is_some_and(|node| !node.is_ready());
    Worker {
        name: name.clone(),
        is_to_be_replaced: owner.annotation(annotation::REMEDIATE_MACHINE).is_some(),
        lacks_node: if scope.tenant.is_some() {
            node.is_none()
        } else {
            !owner.has_joined()
        },
        unready_since: changed_at.filter(|_| is_unready),
    }
}
