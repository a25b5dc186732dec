//! The next action in getting a VM off a host that is being drained. No I/O.
//!
//! Progress is kept in annotations on the machine, two of them the Go provider's, so it survives a
//! restart, a move and a change of provider.

use capkv_api::capi::Machine;
use capkv_api::condition::{self, READY, Truth};
use capkv_api::departure::{Guest, Obstacle, Way};
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::annotation::{
    ALLOW_DATA_LOSS, DRAIN_DEADLINE, EVACUATION, MIGRATION_DEADLINE, MIGRATION_QUOTA_DEADLINE,
    MIGRATION_RUN_DEADLINE, NODE_CORDONED,
};
use capkv_api::names::label::EVACUATING;
use capkv_runtime::client::{Key, Patch};
use jiff::{SignedDuration, Timestamp};

use super::facts::{Facts, NodeState};
use super::turn::START_TIME;
use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;
use crate::vm::migration::{self, Migration};
use crate::vm::readiness::{shortened, waiting_for_stop};

const DRAIN_TIMEOUT_SECONDS: u32 = 600;
const CATCH_UP_TIME: SignedDuration = SignedDuration::from_mins(5);
const MIGRATION_DEADLINES: [&str; 3] = [
    MIGRATION_DEADLINE,
    MIGRATION_QUOTA_DEADLINE,
    MIGRATION_RUN_DEADLINE,
];
/// The annotations that belong to one evacuation.
const PROGRESS: [&str; 5] = [
    EVACUATION,
    MIGRATION_DEADLINE,
    MIGRATION_QUOTA_DEADLINE,
    MIGRATION_RUN_DEADLINE,
    DRAIN_DEADLINE,
];

#[derive(Debug, PartialEq)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action {
    /// Notes progress in the machine's annotations.
    Record(Patch),
    TakeTurn,
    EndTurn,
    Migrate,
    AbortMigration,
    Cordon,
    Evict,
    Restart,
    Uncordon,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub action: Option<Action>,
    pub verdict: Option<Verdict>,
    pub deadline: Option<Timestamp>,
    pub wants_replacement: bool,
}

impl From<Action> for Plan {
    fn from(action: Action) -> Self {
        Self {
            action: Some(action),
            ..Self::default()
        }
    }
}

impl Plan {
    fn resting(verdict: Verdict) -> Self {
        Self {
            verdict: Some(verdict),
            ..Self::default()
        }
    }
}

/// Whether the machine is to leave a host, or still shows that it was.
pub fn concerns(seen: &MachineFacts) -> bool {
    let mut marks = PROGRESS.into_iter().chain([NODE_CORDONED]);
    seen.our_vmi().is_some_and(|vmi| vmi.host_to_leave().is_some())
        || seen.machine.label(EVACUATING).is_some()
        || marks.any(|key| seen.machine.annotation(key).is_some())
}

/// For a machine that has no VM which is leaving. One whose VM has gone must not keep the turn.
pub fn without_evacuation(seen: &MachineFacts) -> Plan {
    let is_gone = seen.our_vm().is_none() && !seen.is_unreachable();
    if is_gone && seen.machine.label(EVACUATING).is_some() {
        Action::EndTurn.into()
    } else {
        Plan::default()
    }
}

/// The name is new for each evacuation and the same in each of its passes, so exactly one is made.
pub fn migration_key(seen: &MachineFacts) -> Option<Key> {
    let vmi = seen.our_vmi()?;
    let deadline = seen.machine.annotation(MIGRATION_DEADLINE)?;
    Some(migration::key(vmi, [&identity(vmi)?, deadline]))
}

/// Until when a Machine that shows no health check may yet show one. One that is younger than its VM was restored
/// or moved, and has its conditions only once Cluster API has caught up.
pub fn awaits_health_check_until(owner: &Machine, vm: &VirtualMachine) -> Option<Timestamp> {
    let created = owner.metadata.creation_timestamp.as_ref()?;
    let is_copy = vm
        .metadata
        .creation_timestamp
        .as_ref()
        .is_some_and(|vm_created| vm_created < created);
    created.0.checked_add(CATCH_UP_TIME).ok().filter(|_| is_copy)
}

/// Ends a migration that the credentials may not start or abort: it gets another name, and no time.
pub fn give_up_migration() -> Patch {
    Patch::new().annotation(MIGRATION_DEADLINE, Timestamp::UNIX_EPOCH.to_string().as_str())
}

/// Names one evacuation: this instance, off this host.
fn identity(vmi: &VirtualMachineInstance) -> Option<String> {
    Some(format!("{}/{}", vmi.unique_id(), vmi.host_to_leave()?))
}

pub fn decide(facts: &Facts) -> Plan {
    let Some((vmi, identity)) = facts.vmi.as_deref().and_then(|vmi| Some((vmi, identity(vmi)?))) else {
        return settle(facts);
    };
    let host = vmi.host().unwrap_or_default();
    match facts.machine.annotation(EVACUATION) {
        _ if vmi.is_deleting() => {
            let stop = waiting_for_stop(vmi).unwrap_or_default();
            let verdict = if facts.starts_by_itself {
                Verdict::waiting(
                    Reason::Restarting,
                    format!("Restarting the VM to leave host {host}. {stop}"),
                )
            } else {
                Verdict::waiting(Reason::Stopping, stop)
            };
            Plan::resting(verdict)
        }
        // A drain deadline that is already there is the Go provider's, and stands.
        None => Action::Record(Patch::new().annotation(EVACUATION, identity.as_str())).into(),
        Some(other) if other != identity => {
            Action::Record(no_progress().annotation(EVACUATION, identity.as_str())).into()
        }
        Some(_) if facts.is_owner_deleting && facts.is_protected_member() => {
            let message = format!("Cluster API is deleting the Machine, which frees host {host}");
            Plan::resting(Verdict::waiting(Reason::WaitingForReplacement, message))
        }
        Some(_) => migrate(facts, host).unwrap_or_else(|| leave_without_migration(facts, host)),
    }
}

/// `None` once it has the turn.
fn get_turn(facts: &Facts, way: Way, host: &str) -> Option<Plan> {
    if facts.has_turn() {
        return None;
    }
    let Some(wait) = facts.peers.wait(way, facts.now) else {
        return Some(Action::TakeTurn.into());
    };
    let mut message = format!("Waiting to leave host {host}: {}", wait.cause);
    if !facts.is_protected_member() {
        message += &format!(". To replace it without waiting, run `{}`", facts.delete_command);
    }
    Some(Plan {
        deadline: wait.until,
        ..Plan::resting(Verdict::waiting(Reason::EvacuationQueued, message))
    })
}

/// `None` once migration is out of the question.
fn migrate(facts: &Facts, host: &str) -> Option<Plan> {
    let timeout = facts
        .limits
        .migration_timeout_seconds
        .unwrap_or(migration::TIMEOUT_SECONDS);
    if deadline(facts, DRAIN_DEADLINE).is_some() {
        return None;
    }
    let (queue_deadline, is_made) = (
        deadline(facts, MIGRATION_DEADLINE),
        facts.migration != Migration::Absent,
    );
    let earliest = MIGRATION_DEADLINES
        .into_iter()
        .filter_map(|key| deadline(facts, key))
        .min();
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
    let plan = |action, verdict, deadline| {
        Some(Plan {
            action,
            verdict: Some(verdict),
            deadline,
            wants_replacement: false,
        })
    };
    let queued = || {
        Verdict::waiting(
            Reason::Migrating,
            format!("Waiting for KubeVirt to start the migration off host {host}"),
        )
    };
    // The time limit starts anew at each stage, so that none spends another's.
    let stage = match facts.migration {
        Migration::Failed => return None,
        Migration::Unseen => {
            return plan(
                None,
                Verdict::waiting(Reason::Migrating, format!("Migrating off host {host}")),
                None,
            );
        }
        Migration::Absent => return plan(Some(Action::Migrate), queued(), earliest),
        Migration::Queued if facts.now < queue_deadline => {
            return plan(None, queued(), Some(queue_deadline));
        }
        // Nothing is wrong with this VM, so giving up would only cost its Node.
        Migration::Queued => {
            let message = format!(
                "The migration off host {host} has been in KubeVirt's queue for over {timeout} seconds. See what is \
                 ahead of it with `kubectl get vmim -A`, and that virt-controller runs. To drain the Node instead, \
                 delete the VM's VirtualMachineInstanceMigration"
            );
            return plan(None, Verdict::problem(Reason::MigrationNotStarted, message), None);
        }
        Migration::OverQuota => MIGRATION_QUOTA_DEADLINE,
        Migration::UnderWay => MIGRATION_RUN_DEADLINE,
    };
    let Some(deadline) = deadline(facts, stage) else {
        return Some(set_deadline(facts, stage, timeout));
    };
    let verdict = if facts.migration == Migration::OverQuota {
        let message = format!(
            "A ResourceQuota refuses the second Pod that the migration off host {host} needs \
             (migrationRejectedByResourceQuota). Make room by {deadline}, or the Node is drained instead"
        );
        Verdict::problem(Reason::MigrationOverQuota, message)
    } else {
        Verdict::waiting(
            Reason::Migrating,
            format!("Migrating off host {host}, until {deadline} at the latest"),
        )
    };
    plan(
        (facts.now >= deadline).then_some(Action::AbortMigration),
        verdict,
        Some(deadline),
    )
}

fn leave_without_migration(facts: &Facts, host: &str) -> Plan {
    let way = Guest {
        can_migrate: false,
        ..facts.guest
    }
    .way_out(facts.quorum);
    if let Way::Wait(obstacle) = way {
        // A member that is down may be the one that can go.
        return if facts.has_turn() {
            Action::EndTurn.into()
        } else {
            blocked(facts, obstacle, host)
        };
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
            ..Plan::resting(Verdict::waiting(Reason::WaitingForReplacement, message))
        };
    }
    drain(facts, host)
}

fn blocked(facts: &Facts, obstacle: Obstacle, host: &str) -> Plan {
    let verdict = match (obstacle, &facts.peers.has_turn) {
        (Obstacle::OthersUnsteady, Some(name)) => Verdict::waiting(
            Reason::EvacuationQueued,
            format!("Waiting to leave host {host}: it is the turn of {name}"),
        ),
        (Obstacle::OthersUnsteady, None) => {
            let message = format!(
                "This etcd member stays on host {host} while another is down, joining or leaving, or the tenant \
                 does not answer. Mend or replace that one first. Then it goes by itself, or by `{}`",
                facts.delete_command
            );
            Verdict::problem(Reason::EvacuationBlocked, message)
        }
        (Obstacle::OnlyMember, _) => {
            let message = format!(
                "The only etcd member cannot leave host {host} without stopping the cluster. Have a new one made \
                 first, with `{}`. To restart it whatever that costs, annotate this KubevirtMachine with \
                 {ALLOW_DATA_LOSS}=true",
                facts.rollout_command
            );
            Verdict::problem(Reason::EvacuationBlocked, message)
        }
    };
    Plan::resting(verdict)
}

fn drain(facts: &Facts, host: &str) -> Plan {
    // Its join token has expired, so after a restart it could not be this Node again.
    let wants_replacement = facts.guest.forgets_on_restart && facts.node != NodeState::Absent;
    let Some(deadline) = deadline(facts, DRAIN_DEADLINE) else {
        let timeout = facts
            .limits
            .drain_timeout_seconds
            .unwrap_or(DRAIN_TIMEOUT_SECONDS);
        return Plan {
            wants_replacement,
            ..set_deadline(facts, DRAIN_DEADLINE, timeout)
        };
    };
    let action = match facts.node {
        _ if facts.now >= deadline => Some(Action::Restart),
        NodeState::Unseen => None,
        NodeState::Schedulable if facts.machine.annotation(NODE_CORDONED).is_none() => {
            Some(Action::Record(Patch::new().annotation(NODE_CORDONED, "true")))
        }
        NodeState::Schedulable => Some(Action::Cordon),
        NodeState::Cordoned { is_empty: false } => Some(Action::Evict),
        NodeState::Cordoned { is_empty: true } if wants_replacement => None,
        NodeState::Cordoned { is_empty: true } | NodeState::Absent => Some(Action::Restart),
    };
    if action == Some(Action::Restart)
        && wants_replacement
        && facts.has_health_check
        && !facts.is_owner_deleting
    {
        let message = format!(
            "A restart off host {host} would wipe the VM's disk, and its MachineHealthCheck has not begun to replace \
             the Machine. See whether too many are unhealthy for that, or run `{}`",
            facts.delete_command
        );
        return Plan {
            wants_replacement,
            ..Plan::resting(Verdict::problem(Reason::EvacuationBlocked, message))
        };
    }
    if action == Some(Action::Restart) && !facts.starts_by_itself {
        let message = format!(
            "The VM is due to leave host {host}, but with its runStrategy it would stay off. Run `virtctl restart`"
        );
        return Plan {
            wants_replacement,
            ..Plan::resting(Verdict::problem(Reason::EvacuationBlocked, message))
        };
    }
    let (reason, doing) = if wants_replacement {
        (
            Reason::WaitingForReplacement,
            "A restart would wipe the VM's disk, so a MachineHealthCheck should replace the Machine",
        )
    } else {
        (Reason::Draining, "Draining the Node")
    };
    let mut message = if !facts.starts_by_itself {
        format!("{doing}. By {deadline} the VM will need `virtctl restart` to leave host {host}")
    } else if wants_replacement && facts.has_health_check && !facts.is_owner_deleting {
        doing.to_owned()
    } else {
        format!("{doing}. The VM is restarted off host {host} by {deadline}")
    };
    let migration = facts
        .vmi
        .as_deref()
        .and_then(|vmi| vmi.status.as_ref()?.migration_state.as_ref());
    if let Some(failed) =
        migration.filter(|migration| migration.failed && !migration.failure_reason.is_empty())
    {
        message += &format!(
            ". Its last migration failed: {}",
            shortened(&failed.failure_reason)
        );
    }
    Plan {
        action,
        verdict: Some(Verdict::waiting(reason, message)),
        deadline: Some(deadline),
        wants_replacement,
    }
}

/// After an evacuation, or a cancelled one.
fn settle(facts: &Facts) -> Plan {
    let has = |key| facts.machine.annotation(key).is_some();
    if PROGRESS.into_iter().any(has) {
        return Action::Record(no_progress()).into();
    }
    if facts.is_owner_deleting {
        return Plan::default();
    }
    if !facts.vmi.as_deref().is_some_and(VirtualMachineInstance::is_ready) || facts.is_rebooting {
        // A VM that finds no other host must not hold up the others for good.
        let limit = down_since(&facts.machine).and_then(|since| since.checked_add(START_TIME).ok());
        return match limit.filter(|_| facts.has_turn()) {
            Some(limit) if facts.now >= limit => Action::EndTurn.into(),
            deadline => Plan {
                deadline,
                ..Plan::default()
            },
        };
    }
    match facts.node {
        NodeState::Cordoned { .. } if has(NODE_CORDONED) => Action::Uncordon.into(),
        NodeState::Schedulable | NodeState::Absent if has(NODE_CORDONED) => {
            Action::Record(Patch::new().annotation(NODE_CORDONED, None)).into()
        }
        _ if facts.has_turn() => Action::EndTurn.into(),
        _ => Plan::default(),
    }
}

fn down_since(machine: &KubevirtMachine) -> Option<Timestamp> {
    let ready = condition::find(&machine.status.as_ref()?.conditions, READY)?;
    Some(
        ready
            .last_transition_time
            .as_ref()
            .filter(|_| ready.status != Truth::True)?
            .0,
    )
}

fn no_progress() -> Patch {
    PROGRESS
        .into_iter()
        .fold(Patch::new(), |patch, key| patch.annotation(key, None))
}

/// One that cannot be read counts as not set, and is replaced.
fn deadline(facts: &Facts, key: &str) -> Option<Timestamp> {
    facts.machine.annotation(key)?.parse().ok()
}

fn set_deadline(facts: &Facts, key: &str, seconds: u32) -> Plan {
    let deadline = facts
        .now
        .saturating_add(SignedDuration::from_secs(seconds.into()))
        .unwrap_or(Timestamp::MAX);
    Action::Record(Patch::new().annotation(key, format!("{deadline:.0}").as_str())).into()
}

#[cfg(test)]
mod tests;
