//! The next step in getting a VM off a host that is being drained. No I/O.
//!
//! Progress is kept in annotations on the machine, two of them the Go provider's, so it survives a
//! restart, a move and a change of provider.

use capkv_api::cluster::Evacuation;
use capkv_api::kubevirt::{Condition, VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation::{
    ALLOW_DATA_LOSS, DRAIN_DEADLINE, EVACUATION, MIGRATION_DEADLINE, MIGRATION_QUOTA_DEADLINE,
    MIGRATION_RUN_DEADLINE, NODE_CORDONED,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::machine::readiness::{shortened, waiting_for_stop};
use crate::verdict::Verdict;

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
    pub forgets_on_restart: bool,
    pub starts_by_itself: bool,
    /// Cluster API is deleting the Machine, and has cordoned its Node for that.
    pub is_doomed: bool,
    pub limits: Evacuation,
    pub migration: Migration,
    pub node: NodeState,
    pub control_plane: Option<ControlPlane>,
    pub now: Timestamp,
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
    Unseen,
    Absent,
    Schedulable,
    Cordoned { is_empty: bool },
}

/// The control plane that the machine is part of.
#[derive(Clone, Copy, Debug)]
pub struct ControlPlane {
    pub members: usize,
    /// Those, besides this one, that work and are not leaving.
    pub steady: usize,
    /// Its user data makes a new cluster, so from a blank disk it would answer as a second, empty one.
    pub is_founder: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Rest,
    /// Annotations for the machine.
    Record(Value),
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

/// Names one evacuation: this instance, off this host.
pub fn identity(vmi: &VirtualMachineInstance) -> Option<String> {
    Some(format!("{}/{}", vmi.unique_id(), vmi.host_to_leave()?))
}

pub fn decide(facts: &Facts) -> Plan {
    let Some((vmi, identity)) = facts.vmi.and_then(|vmi| Some((vmi, identity(vmi)?))) else {
        return settle(facts).into();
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
            Plan { verdict: Some(verdict), ..Step::Rest.into() }
        }
        // A drain deadline that is already there is the Go provider's, and stands.
        None => Step::Record(json!({ EVACUATION: identity })).into(),
        Some(other) if other != identity => {
            let mut annotations = no_progress();
            annotations[EVACUATION] = json!(identity);
            Step::Record(annotations).into()
        }
        Some(_) => migrate(facts, vmi, host).unwrap_or_else(|| drain(facts, host)),
    }
}

/// `None` once migration is out of the question.
fn migrate(facts: &Facts, vmi: &VirtualMachineInstance, host: &str) -> Option<Plan> {
    let timeout = facts.limits.migration_timeout_seconds.unwrap_or(MIGRATION_TIMEOUT_SECONDS);
    if deadline(facts, DRAIN_DEADLINE).is_some() {
        return None;
    }
    let Some(queue_deadline) = deadline(facts, MIGRATION_DEADLINE) else {
        let can_migrate = timeout > 0 && vmi.condition("LiveMigratable").is_some_and(Condition::is_true);
        return can_migrate.then(|| set_deadline(facts, MIGRATION_DEADLINE, timeout));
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
        Migration::Absent => {
            let earliest = MIGRATION_DEADLINES.into_iter().filter_map(|key| deadline(facts, key)).min();
            return plan(Step::Migrate, queued(), Some(earliest.filter(|it| facts.now < *it)?));
        }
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

fn drain(facts: &Facts, host: &str) -> Plan {
    let may_lose_data = facts.machine.annotation(ALLOW_DATA_LOSS) == Some("true");
    if let Some(ControlPlane { members, steady, is_founder }) = facts.control_plane
        && facts.forgets_on_restart
        && (steady * 2 <= members || is_founder)
        && !may_lose_data
    {
        let harm = if steady * 2 <= members {
            "an etcd member that cannot be spared"
        } else {
            "start a second, empty control plane"
        };
        let message = format!(
            "The VM cannot migrate off host {host}, and a restart would wipe its disk and {harm}. Have the \
             Machine replaced by rolling the control plane, or annotate this KubevirtMachine with {ALLOW_DATA_LOSS}=true"
        );
        let verdict = Some(Verdict::problem("EvacuationBlocked", message));
        // The control-plane provider replaces members one at a time, and never the only one.
        return Plan { verdict, wants_replacement: members > 1, ..Step::Rest.into() };
    }
    // Its join token has expired, so after a restart it could not be this Node again.
    let wants_replacement = facts.forgets_on_restart && facts.node != NodeState::Absent;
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
    if step == Step::Restart && !facts.starts_by_itself {
        let message = format!(
            "The VM is due to leave host {host}, but with its runStrategy it would stay off. Run `virtctl restart`"
        );
        return Plan {
            verdict: Some(Verdict::problem("EvacuationBlocked", message)),
            wants_replacement,
            ..Step::Rest.into()
        };
    }
    let (reason, doing) = match wants_replacement {
        true => (
            "WaitingForReplacement",
            "A restart would wipe the VM's disk, so a MachineHealthCheck should replace the Machine",
        ),
        false => ("Draining", "Draining the Node"),
    };
    let mut message = match facts.starts_by_itself {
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
fn settle(facts: &Facts) -> Step {
    let has = |key| facts.machine.annotation(key).is_some();
    if PROGRESS.into_iter().any(has) {
        return Step::Record(no_progress());
    }
    let is_back = facts.vmi.is_some_and(VirtualMachineInstance::is_ready);
    match facts.node {
        _ if !has(NODE_CORDONED) || !is_back || facts.is_doomed => Step::Rest,
        NodeState::Unseen => Step::Rest,
        NodeState::Cordoned { .. } => Step::Uncordon,
        NodeState::Schedulable | NodeState::Absent => Step::Record(json!({ NODE_CORDONED: null })),
    }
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
