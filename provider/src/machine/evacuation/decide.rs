//! The next step in getting a VM off a host that is being drained. No I/O.
//!
//! Progress is kept in annotations on the machine, two of them the Go provider's, so it survives a
//! restart, a move and a change of provider.

use capkv_api::cluster::Evacuation;
use capkv_api::kubevirt::{Condition, VirtualMachineInstance};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation::{
    ALLOW_DATA_LOSS, DRAIN_DEADLINE, EVACUATION, MIGRATION_DEADLINE, NODE_CORDONED,
};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::verdict::Verdict;

const MIGRATION_TIMEOUT_SECONDS: u32 = 900;
const DRAIN_TIMEOUT_SECONDS: u32 = 600;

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
    UnderWay,
    Failed,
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
            let verdict = Verdict::waiting("Restarting", format!("Restarting the VM to leave host {host}"));
            Plan { verdict: Some(verdict), ..Step::Rest.into() }
        }
        // A drain deadline that is already there is the Go provider's, and stands.
        None => Step::Record(json!({ EVACUATION: identity })).into(),
        Some(other) if other != identity => {
            Step::Record(json!({ EVACUATION: identity, MIGRATION_DEADLINE: null, DRAIN_DEADLINE: null }))
                .into()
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
    let Some(deadline) = deadline(facts, MIGRATION_DEADLINE) else {
        let can_migrate = timeout > 0 && vmi.condition("LiveMigratable").is_some_and(Condition::is_true);
        return can_migrate.then(|| set_deadline(facts, MIGRATION_DEADLINE, timeout));
    };
    let step = match (facts.migration, facts.now < deadline) {
        (Migration::Absent, true) => Step::Migrate,
        (Migration::UnderWay | Migration::Unseen, true) => Step::Rest,
        (Migration::UnderWay, false) => Step::AbortMigration,
        (Migration::Failed, _) | (_, false) => return None,
    };
    let verdict =
        Verdict::waiting("Migrating", format!("Migrating off host {host}, until {deadline} at the latest"));
    Some(Plan { step, verdict: Some(verdict), deadline: Some(deadline), wants_replacement: false })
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
    let message = format!("{doing}. The VM is restarted off host {host} by {deadline}");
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
    if has(EVACUATION) || has(MIGRATION_DEADLINE) || has(DRAIN_DEADLINE) {
        return Step::Record(json!({ EVACUATION: null, MIGRATION_DEADLINE: null, DRAIN_DEADLINE: null }));
    }
    let is_back = facts.vmi.is_some_and(VirtualMachineInstance::is_ready);
    match facts.node {
        _ if !has(NODE_CORDONED) || !is_back || facts.is_doomed => Step::Rest,
        NodeState::Unseen => Step::Rest,
        NodeState::Cordoned { .. } => Step::Uncordon,
        NodeState::Schedulable | NodeState::Absent => Step::Record(json!({ NODE_CORDONED: null })),
    }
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
