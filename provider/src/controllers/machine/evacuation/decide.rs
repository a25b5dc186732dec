//! The next step in getting a VM off a host that is being drained. No I/O.
//!
//! Progress is kept in annotations on the machine, two of them the Go provider's, so it survives a
//! restart, a move and a change of provider.

use capkv_api::cluster::Evacuation;
use capkv_api::condition::{self, READY, Truth};
use capkv_api::control_plane::Quorum;
use capkv_api::departure::{Guest, Obstacle, Way};
use capkv_api::kubevirt::{Condition, VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation::{
    ALLOW_DATA_LOSS, DRAIN_DEADLINE, EVACUATION, MIGRATION_DEADLINE, MIGRATION_QUOTA_DEADLINE,
    MIGRATION_RUN_DEADLINE, NODE_CORDONED,
};
use capkv_api::names::label::EVACUATING;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::turn::{Peers, START_TIME};
use crate::status::verdict::Verdict;
use crate::vm::readiness::{shortened, waiting_for_stop};

const MIGRATION_TIMEOUT_SECONDS: u32 = 900;
const DRAIN_TIMEOUT_SECONDS: u32 = 600;
const MIGRATION_DEADLINES: [&str; 3] = [MIGRATION_DEADLINE, MIGRATION_QUOTA_DEADLINE, MIGRATION_RUN_DEADLINE];
/// The annotations that belong to one evacuation.
pub const PROGRESS: [&str; 5] =
    [EVACUATION, MIGRATION_DEADLINE, MIGRATION_QUOTA_DEADLINE, MIGRATION_RUN_DEADLINE, DRAIN_DEADLINE];

#[derive(Clone, Debug)]
pub struct Facts<'a> {
    pub machine: &'a KubevirtMachine,
    pub vmi: Option<&'a VirtualMachineInstance>,
    pub guest: Guest,
    pub starts_by_itself: bool,
    /// Cluster API is deleting the Machine, and has cordoned its Node for that.
    pub is_doomed: bool,
    /// A MachineHealthCheck looks after the Machine, or may.
    pub has_health_check: bool,
    pub limits: Evacuation,
    pub migration: Migration,
    pub node: NodeState,
    /// Its Node has not reported since its instance started.
    pub is_rebooting: bool,
    /// `None` for a worker.
    pub quorum: Option<Quorum>,
    pub peers: Peers,
    /// For messages: how to replace this Machine, and every member of the control plane.
    pub delete_command: String,
    pub rollout_command: String,
    pub now: Timestamp,
}

impl Facts<'_> {
    fn has_turn(&self) -> bool {
        self.machine.label(EVACUATING).is_some()
    }

    fn is_protected_member(&self) -> bool {
        self.quorum.is_some() && !self.guest.may_lose_data
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Migration {
    Unseen,
    Absent,
    /// KubeVirt runs only a few at once.
    Queued,
    /// A quota refuses the Pod that the VM would move to.
    OverQuota,
    UnderWay,
    Failed,
}

impl Migration {
    pub fn of(migration: &VirtualMachineInstanceMigration) -> Self {
        let status = migration.status.clone().unwrap_or_default();
        let is_refusal = |it: &Condition| it.kind == "migrationRejectedByResourceQuota" && it.is_true();
        match status.phase.as_str() {
            _ if migration.is_deleting() => Self::Failed,
            "Failed" => Self::Failed,
            "" | "Pending" if status.conditions.iter().any(is_refusal) => Self::OverQuota,
            "" | "Pending" => Self::Queued,
            _ => Self::UnderWay,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    /// There may be a Node that cannot be drained.
    Unseen,
    /// There has never been one.
    Absent,
    Schedulable,
    Cordoned {
        is_empty: bool,
    },
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    /// Annotations for the machine.
    Record(Value),
    TakeTurn,
    EndTurn,
    Migrate,
    AbortMigration,
    Cordon,
    Evict,
    Restart,
    Uncordon,
}

#[derive(Debug)]
pub struct Plan {
    pub step: Step,
    pub verdict: Option<Verdict>,
    pub deadline: Option<Timestamp>,
    pub wants_replacement: bool,
}

impl From<Step> for Plan {
    fn from(step: Step) -> Self {
        Self { step, verdict: None, deadline: None, wants_replacement: false }
    }
}

impl Plan {
    fn resting(verdict: Verdict) -> Self {
        Self { verdict: Some(verdict), ..Step::Rest.into() }
    }
}

/// Names one evacuation: this instance, off this host.
pub fn identity(vmi: &VirtualMachineInstance) -> Option<String> {
    Some(format!("{}/{}", vmi.unique_id(), vmi.host_to_leave()?))
}

pub fn decide(facts: &Facts) -> Plan {
    let Some((vmi, identity)) = facts.vmi.and_then(|vmi| Some((vmi, identity(vmi)?))) else {
        return settle(facts);
    };
    let host = vmi.host().unwrap_or_default();
    match facts.machine.annotation(EVACUATION) {
        _ if vmi.is_deleting() => {
            let stop = waiting_for_stop(vmi).unwrap_or_default();
            let verdict = match facts.starts_by_itself {
                true => {
                    Verdict::waiting("Restarting", format!("Restarting the VM to leave host {host}. {stop}"))
                }
                false => Verdict::waiting("Stopping", stop),
            };
            Plan::resting(verdict)
        }
        // A drain deadline that is already there is the Go provider's, and stands.
        None => Step::Record(json!({ EVACUATION: identity })).into(),
        Some(other) if other != identity => {
            let mut annotations = no_progress();
            annotations[EVACUATION] = json!(identity);
            Step::Record(annotations).into()
        }
        Some(_) if facts.is_doomed && facts.is_protected_member() => {
            let message = format!("Cluster API is deleting the Machine, which frees host {host}");
            Plan::resting(Verdict::waiting("WaitingForReplacement", message))
        }
        Some(_) => migrate(facts, host).unwrap_or_else(|| leave_without_migration(facts, host)),
    }
}

/// `None` once it has the turn.
fn get_turn(facts: &Facts, way: Way, host: &str) -> Option<Plan> {
    if facts.has_turn() {
        return None;
    }
    let Some(wait) = facts.peers.wait(way, facts.now) else { return Some(Step::TakeTurn.into()) };
    let mut message = format!("Waiting to leave host {host}: {}", wait.cause);
    if !facts.is_protected_member() {
        message += &format!(". To replace it without waiting, run `{}`", facts.delete_command);
    }
    Some(Plan { deadline: wait.until, ..Plan::resting(Verdict::waiting("EvacuationQueued", message)) })
}

/// `None` once migration is out of the question.
fn migrate(facts: &Facts, host: &str) -> Option<Plan> {
    let timeout = facts.limits.migration_timeout_seconds.unwrap_or(MIGRATION_TIMEOUT_SECONDS);
    if deadline(facts, DRAIN_DEADLINE).is_some() {
        return None;
    }
    let (queue_deadline, is_made) =
        (deadline(facts, MIGRATION_DEADLINE), facts.migration != Migration::Absent);
    let earliest = MIGRATION_DEADLINES.into_iter().filter_map(|key| deadline(facts, key)).min();
    if !is_made && earliest.is_some_and(|earliest| facts.now >= earliest) {
        return None;
    }
    if queue_deadline.is_none() || !is_made {
        if facts.guest.way_out(facts.quorum) != Way::Migrate {
            return None;
        }
        if facts.is_protected_member() && !facts.has_turn() {
            return get_turn(facts, Way::Migrate, host);
        }
    }
    let Some(queue_deadline) = queue_deadline else {
        return Some(set_deadline(facts, MIGRATION_DEADLINE, timeout));
    };
    let plan = |step, verdict, deadline| {
        Some(Plan { step, verdict: Some(verdict), deadline, wants_replacement: false })
    };
    let queued = || {
        Verdict::waiting("Migrating", format!("Waiting for KubeVirt to start the migration off host {host}"))
    };
    // The time limit starts anew at each stage, so that none spends another's.
    let stage = match facts.migration {
        Migration::Failed => return None,
        Migration::Unseen => {
            return plan(
                Step::Rest,
                Verdict::waiting("Migrating", format!("Migrating off host {host}")),
                None,
            );
        }
        Migration::Absent => return plan(Step::Migrate, queued(), earliest),
        Migration::Queued if facts.now < queue_deadline => {
            return plan(Step::Rest, queued(), Some(queue_deadline));
        }
        // Nothing is wrong with this VM, so giving up would only cost its Node.
        Migration::Queued => {
            let message = format!(
                "The migration off host {host} has been in KubeVirt's queue for over {timeout} seconds. See what is \
                 ahead of it with `kubectl get vmim -A`, and that virt-controller runs. To drain the Node instead, \
                 delete the VM's VirtualMachineInstanceMigration"
            );
            return plan(Step::Rest, Verdict::problem("MigrationNotStarted", message), None);
        }
        Migration::OverQuota => MIGRATION_QUOTA_DEADLINE,
        Migration::UnderWay => MIGRATION_RUN_DEADLINE,
    };
    let Some(deadline) = deadline(facts, stage) else { return Some(set_deadline(facts, stage, timeout)) };
    let verdict = if facts.migration == Migration::OverQuota {
        let message = format!(
            "A ResourceQuota refuses the second Pod that the migration off host {host} needs \
             (migrationRejectedByResourceQuota). Make room by {deadline}, or the Node is drained instead"
        );
        Verdict::problem("MigrationOverQuota", message)
    } else {
        Verdict::waiting("Migrating", format!("Migrating off host {host}, until {deadline} at the latest"))
    };
    plan(if facts.now < deadline { Step::Rest } else { Step::AbortMigration }, verdict, Some(deadline))
}

fn leave_without_migration(facts: &Facts, host: &str) -> Plan {
    let way = Guest { can_migrate: false, ..facts.guest }.way_out(facts.quorum);
    if let Way::Wait(obstacle) = way {
        // A member that is down may be the one that can go.
        return if facts.has_turn() { Step::EndTurn.into() } else { blocked(facts, obstacle, host) };
    }
    // A worker with no Node runs nothing, so it need not wait for the others.
    let needs_turn = facts.is_protected_member() || facts.node != NodeState::Absent;
    if let Some(plan) = get_turn(facts, way, host).filter(|_| needs_turn) {
        return plan;
    }
    if way == Way::Replace && facts.is_protected_member() {
        let message = format!(
            "This etcd member would not survive a restart off host {host}, so a MachineHealthCheck should replace \
             the Machine. Without one, run `{}`",
            facts.delete_command
        );
        return Plan {
            wants_replacement: true,
            ..Plan::resting(Verdict::waiting("WaitingForReplacement", message))
        };
    }
    drain(facts, host)
}

fn blocked(facts: &Facts, obstacle: Obstacle, host: &str) -> Plan {
    let verdict = match (obstacle, &facts.peers.has_turn) {
        (Obstacle::OthersUnsteady, Some(name)) => Verdict::waiting(
            "EvacuationQueued",
            format!("Waiting to leave host {host}: it is the turn of {name}"),
        ),
        (Obstacle::OthersUnsteady, None) => {
            let message = format!(
                "This etcd member stays on host {host} while another is down, joining or leaving, or the tenant \
                 does not answer. Mend or replace that one first. Then it goes by itself, or by `{}`",
                facts.delete_command
            );
            Verdict::problem("EvacuationBlocked", message)
        }
        (Obstacle::OnlyMember, _) => {
            let message = format!(
                "The only etcd member cannot leave host {host} without stopping the cluster. Have a new one made \
                 first, with `{}`. To restart it whatever that costs, annotate this KubevirtMachine with \
                 {ALLOW_DATA_LOSS}=true",
                facts.rollout_command
            );
            Verdict::problem("EvacuationBlocked", message)
        }
    };
    Plan::resting(verdict)
}

fn drain(facts: &Facts, host: &str) -> Plan {
    // Its join token has expired, so after a restart it could not be this Node again.
    let wants_replacement = facts.guest.forgets_on_restart && facts.node != NodeState::Absent;
    let Some(deadline) = deadline(facts, DRAIN_DEADLINE) else {
        let timeout = facts.limits.drain_timeout_seconds.unwrap_or(DRAIN_TIMEOUT_SECONDS);
        return Plan { wants_replacement, ..set_deadline(facts, DRAIN_DEADLINE, timeout) };
    };
    let step = match facts.node {
        _ if facts.now >= deadline => Step::Restart,
        NodeState::Unseen => Step::Rest,
        NodeState::Schedulable if facts.machine.annotation(NODE_CORDONED).is_none() => {
            Step::Record(json!({ NODE_CORDONED: "true" }))
        }
        NodeState::Schedulable => Step::Cordon,
        NodeState::Cordoned { is_empty: false } => Step::Evict,
        NodeState::Cordoned { is_empty: true } if wants_replacement => Step::Rest,
        NodeState::Cordoned { is_empty: true } | NodeState::Absent => Step::Restart,
    };
    if step == Step::Restart && wants_replacement && facts.has_health_check && !facts.is_doomed {
        let message = format!(
            "A restart off host {host} would wipe the VM's disk, and its MachineHealthCheck has not begun to replace \
             the Machine. See whether too many are unhealthy for that, or run `{}`",
            facts.delete_command
        );
        return Plan { wants_replacement, ..Plan::resting(Verdict::problem("EvacuationBlocked", message)) };
    }
    if step == Step::Restart && !facts.starts_by_itself {
        let message = format!(
            "The VM is due to leave host {host}, but with its runStrategy it would stay off. Run `virtctl restart`"
        );
        return Plan { wants_replacement, ..Plan::resting(Verdict::problem("EvacuationBlocked", message)) };
    }
    let (reason, doing) = match wants_replacement {
        true => (
            "WaitingForReplacement",
            "A restart would wipe the VM's disk, so a MachineHealthCheck should replace the Machine",
        ),
        false => ("Draining", "Draining the Node"),
    };
    let mut message = match facts.starts_by_itself {
        true if wants_replacement && facts.has_health_check && !facts.is_doomed => doing.to_owned(),
        true => format!("{doing}. The VM is restarted off host {host} by {deadline}"),
        false => format!("{doing}. By {deadline} the VM will need `virtctl restart` to leave host {host}"),
    };
    let migration = facts.vmi.and_then(|vmi| vmi.status.as_ref()?.migration_state.as_ref());
    if let Some(failed) = migration.filter(|it| it.failed && !it.failure_reason.is_empty()) {
        message += &format!(". Its last migration failed: {}", shortened(&failed.failure_reason));
    }
    Plan {
        step,
        verdict: Some(Verdict::waiting(reason, message)),
        deadline: Some(deadline),
        wants_replacement,
    }
}

/// After an evacuation, or a cancelled one.
fn settle(facts: &Facts) -> Plan {
    let has = |key| facts.machine.annotation(key).is_some();
    if PROGRESS.into_iter().any(has) {
        return Step::Record(no_progress()).into();
    }
    if facts.is_doomed {
        return Step::Rest.into();
    }
    if !facts.vmi.is_some_and(VirtualMachineInstance::is_ready) || facts.is_rebooting {
        // A VM that finds no other host must not hold up the others for good.
        let limit = down_since(facts.machine).and_then(|since| since.checked_add(START_TIME).ok());
        return match limit.filter(|_| facts.has_turn()) {
            Some(limit) if facts.now >= limit => Step::EndTurn.into(),
            deadline => Plan { deadline, ..Step::Rest.into() },
        };
    }
    let step = match facts.node {
        NodeState::Cordoned { .. } if has(NODE_CORDONED) => Step::Uncordon,
        NodeState::Schedulable | NodeState::Absent if has(NODE_CORDONED) => {
            Step::Record(json!({ NODE_CORDONED: null }))
        }
        _ if facts.has_turn() => Step::EndTurn,
        _ => Step::Rest,
    };
    step.into()
}

fn down_since(machine: &KubevirtMachine) -> Option<Timestamp> {
    let ready = condition::find(&machine.status.as_ref()?.conditions, READY)?;
    Some(ready.last_transition_time.as_ref().filter(|_| ready.status != Truth::True)?.0)
}

fn no_progress() -> Value {
    PROGRESS.into_iter().map(|key| (key, Value::Null)).collect()
}

/// One that cannot be read counts as not set, and is replaced.
fn deadline(facts: &Facts, key: &str) -> Option<Timestamp> {
    facts.machine.annotation(key)?.parse().ok()
}

fn set_deadline(facts: &Facts, key: &str, seconds: u32) -> Plan {
    let deadline =
        facts.now.saturating_add(SignedDuration::from_secs(seconds.into())).unwrap_or(Timestamp::MAX);
    Step::Record(json!({ key: format!("{deadline:.0}") })).into()
}

#[cfg(test)]
mod tests;
