//! The next action in growing a running VM. No I/O.
//!
//! Cluster API has no way back from an update that was accepted. So one that cannot finish ends in the deletion of
//! the Machine, whose successor starts at the new size.

use std::sync::Arc;

use capkv_api::control_plane::Quorum;
use capkv_api::kubevirt::{Condition, VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::ResizeLimits;
use capkv_api::meta::Meta;
use capkv_api::names::annotation::{RESIZE, UPDATE_IN_PROGRESS};
use capkv_api::node::Capacity;
use capkv_runtime::client::{Key, Patch};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;
use crate::vm::migration::{self, Migration};
use crate::vm::readiness::shortened;
use crate::vm::size::{self, Size};

/// What the provider notes on the machine before it touches the VM, so that a restart loses nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The size that was asked for, so that a record of an earlier resize is not taken for this one's.
    sockets: u32,
    memory: u64,
    deadline: Timestamp,
    /// What the Node must report, in bytes. A guest's kernel keeps some of its memory for itself.
    node_memory: u64,
    /// Whether the time has been started a second time.
    #[serde(default)]
    is_renewed: bool,
}

impl Record {
    pub fn of(machine: &impl Meta) -> Option<Self> {
        serde_json::from_str(machine.annotation(RESIZE)?).ok()
    }

    pub fn migration_key(&self, vmi: &VirtualMachineInstance) -> Key {
        migration::key(vmi, [vmi.unique_id(), &self.deadline.to_string()])
    }
}

#[derive(Clone, Debug)]
pub struct Facts {
    /// The VM's domain, as the machine's spec now has it.
    pub wanted: Value,
    pub record: Option<Record>,
    pub vm: Arc<VirtualMachine>,
    pub vmi: Option<Arc<VirtualMachineInstance>>,
    pub limits: Option<ResizeLimits>,
    /// The one that the provider has started for this resize.
    pub migration: Migration,
    /// The Node's. `None` while the tenant cannot be seen.
    pub capacity: Option<Capacity>,
    /// `None` for a worker.
    pub quorum: Option<Quorum>,
    pub time_limit: SignedDuration,
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Writes or removes the [`Record`].
    Record(Patch),
    /// A merge patch of the VM.
    Grow(Value),
    /// KubeVirt plugs CPUs and memory in at the end of a migration, and starts one itself only if it is set up to.
    Migrate(Key),
    DeleteMachine,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub action: Option<Action>,
    pub verdict: Option<Verdict>,
    pub deadline: Option<Timestamp>,
}

/// Cluster API marks both objects, and writes the KubevirtMachine's mark together with its new spec.
pub fn is_updating(seen: &MachineFacts) -> bool {
    seen.machine.annotation(UPDATE_IN_PROGRESS).is_some()
        && seen
            .owner
            .as_ref()
            .is_some_and(|owner| owner.annotation(UPDATE_IN_PROGRESS).is_some() && !owner.is_deleting())
}

/// For a machine that has no VM which is being updated.
pub fn without_resize(seen: &MachineFacts) -> Plan {
    let is_over =
        seen.machine.annotation(RESIZE).is_some() && seen.machine.annotation(UPDATE_IN_PROGRESS).is_none();
    Plan {
        action: is_over.then(|| Action::Record(Patch::new().annotation(RESIZE, None))),
        ..Plan::default()
    }
}

pub fn decide(facts: &Facts) -> Plan {
    let stated = stated_size(&facts.vm);
    let wanted = Size::stated_in(&facts.wanted).or(stated);
    let record = facts
        .record
        .as_ref()
        .filter(|record| (record.sockets, record.memory) == (wanted.sockets, wanted.memory));
    let Some(record) = record else {
        return if stated == wanted {
            finished()
        } else {
            begin(facts, wanted, stated)
        };
    };
    let (action, doing) = match step(facts, record, wanted) {
        Step::Done => return finished(),
        Step::Fail(cause) => return give_up(facts, &cause),
        Step::Blind => {
            let message = "The VM has grown, but its Node cannot be seen";
            return Plan {
                verdict: Some(Verdict::unknown(Reason::Resizing, message)),
                ..Plan::default()
            };
        }
        Step::WaitForMembers => {
            let message = "The provider is waiting for the other members of the control plane";
            return Plan {
                verdict: Some(Verdict::waiting(Reason::Resizing, message)),
                ..Plan::default()
            };
        }
        // The time went on waiting for members, or the provider was away. The step gets its chance all the same.
        Step::Do(..) if facts.now >= record.deadline && !record.is_renewed => {
            return note(Record {
                deadline: deadline(facts),
                is_renewed: true,
                ..record.clone()
            });
        }
        Step::Wait(doing) => (None, doing),
        Step::Do(action, doing) => (Some(action), doing),
    };
    if facts.now >= record.deadline {
        return give_up(facts, &format!("it ran out of time while {doing}"));
    }
    let message = format!(
        "The provider is {doing}. Unless all is done by {}, the Machine is replaced",
        record.deadline
    );
    Plan {
        action,
        verdict: Some(Verdict::waiting(Reason::Resizing, message)),
        deadline: Some(record.deadline),
    }
}

fn stated_size(vm: &VirtualMachine) -> Size {
    let domain = &vm.spec.template.spec.domain;
    Size::of(domain.cpu, domain.memory)
}

fn finished() -> Plan {
    Plan {
        verdict: Some(Verdict::good(
            Reason::Resized,
            "The VM and its Node have the size that is asked for",
        )),
        ..Plan::default()
    }
}

/// The Node must gain nine tenths of the added memory or, if what it had is not known, reach four fifths of the whole.
fn begin(facts: &Facts, wanted: Size, stated: Size) -> Plan {
    let added = wanted.memory.saturating_sub(stated.memory);
    let node_memory = match facts.capacity.filter(|capacity| capacity.memory.0 > 0) {
        _ if added == 0 => 0,
        Some(capacity) => capacity
            .memory
            .0
            .min(stated.memory)
            .saturating_add(added / 10 * 9),
        None => wanted.memory / 5 * 4,
    };
    note(Record {
        sockets: wanted.sockets,
        memory: wanted.memory,
        deadline: deadline(facts),
        node_memory,
        is_renewed: false,
    })
}

/// In whole seconds.
fn deadline(facts: &Facts) -> Timestamp {
    let end = facts
        .now
        .saturating_add(facts.time_limit)
        .unwrap_or(Timestamp::MAX);
    Timestamp::from_second(end.as_second()).unwrap_or(end)
}

fn note(record: Record) -> Plan {
    Plan {
        action: Some(Action::Record(
            Patch::new().annotation(RESIZE, json!(record).to_string().as_str()),
        )),
        ..Plan::default()
    }
}

enum Step {
    Done,
    /// Each text goes on from "the provider is".
    Wait(&'static str),
    Do(Action, &'static str),
    Fail(String),
    /// This has no time limit, since a replacement would have to wait for them too.
    WaitForMembers,
    /// Only the Node could tell whether it is done. A tenant's outage must not cost it a Machine.
    Blind,
}

fn step(facts: &Facts, record: &Record, wanted: Size) -> Step {
    let Some(vmi) = facts.vmi.as_deref().filter(|vmi| vmi.is_running()) else {
        return Step::Wait("waiting for the VM to run");
    };
    let stated = stated_size(&facts.vm);
    if stated != wanted {
        return match size::check(stated, &facts.wanted, facts.limits) {
            Err(cause) => Step::Fail(cause),
            Ok(()) => when_safe(
                facts,
                Action::Grow(growth(&facts.wanted, stated)),
                "raising the VM's size",
            ),
        };
    }
    if !Size::of_guest(vmi).covers(wanted) {
        return plug_in(facts, record, vmi, wanted);
    }
    let cpu = vmi.spec.domain.cpu;
    let cpus = wanted
        .sockets
        .saturating_mul(cpu.cores.max(1))
        .saturating_mul(cpu.threads.max(1));
    match facts.capacity {
        None => Step::Blind,
        Some(capacity) if capacity.cpu.0 >= cpus.into() && capacity.memory.0 >= record.node_memory => {
            Step::Done
        }
        Some(_) => Step::Wait(
            "waiting for the guest to bring its new CPUs and memory online, and to restart its kubelet",
        ),
    }
}

/// It has only the fields that change.
fn growth(wanted: &Value, stated: Size) -> Value {
    let (size, mut domain) = (Size::stated_in(wanted).or(stated), json!({}));
    if size.sockets != stated.sockets {
        domain["cpu"] = json!({ "sockets": size.sockets });
    }
    if size.memory != stated.memory {
        domain["memory"] = json!({ "guest": wanted["memory"]["guest"] });
    }
    json!({ "spec": { "template": { "spec": { "domain": domain } } } })
}

fn plug_in(facts: &Facts, record: &Record, vmi: &VirtualMachineInstance, wanted: Size) -> Step {
    let refusal = facts
        .vm
        .condition("RestartRequired")
        .filter(|condition| condition.is_true());
    let failure = vmi
        .condition("HotMemoryChange")
        .filter(|condition| condition.status == "False");
    if let Some(condition) = refusal.or(failure) {
        return Step::Fail(format!(
            "KubeVirt says {}: {}",
            condition.kind,
            shortened(&condition.message)
        ));
    }
    let (guest, status) = (Size::of_guest(vmi), vmi.status.as_ref());
    let is_pending = |kind| vmi.condition(kind).is_some_and(Condition::is_true);
    // The migration's new Pod is made for what the instance asks at that moment, so it must ask for everything first.
    let is_prepared = (guest.sockets >= wanted.sockets || is_pending("HotVCPUChange"))
        && (guest.memory >= wanted.memory || is_pending("HotMemoryChange"));
    let last = status.and_then(|status| status.migration_state.as_ref());
    let is_moving = vmi.host_to_leave().is_some() || last.is_some_and(|last| !last.completed && !last.failed);
    match facts.migration {
        Migration::Failed if is_prepared && !is_moving => Step::Fail(format!(
            "its migration failed: {}",
            shortened(last.map_or("", |last| &last.failure_reason))
        )),
        Migration::OverQuota => {
            Step::Wait("waiting for a ResourceQuota to allow the second Pod that a migration needs")
        }
        Migration::Absent if is_prepared && !is_moving => when_safe(
            facts,
            Action::Migrate(record.migration_key(vmi)),
            "starting a migration",
        ),
        _ if is_prepared || is_moving => {
            Step::Wait("waiting for the VM to migrate, which takes a second host with room")
        }
        _ => Step::Wait("waiting for KubeVirt to plug the CPUs and memory in"),
    }
}

/// A missing member does not count. Cluster API makes none while a Machine is updating, so it would never come.
pub fn others_answer(quorum: Quorum) -> bool {
    quorum.steady + 1 >= quorum.members
}

/// For an action that leads to a migration.
fn when_safe(facts: &Facts, action: Action, doing: &'static str) -> Step {
    if facts
        .quorum
        .is_none_or(|quorum| quorum.can_spare() || others_answer(quorum))
    {
        Step::Do(action, doing)
    } else {
        Step::WaitForMembers
    }
}

fn give_up(facts: &Facts, cause: &str) -> Plan {
    let (action, outcome) = match facts.quorum {
        Some(quorum) if quorum.members < 2 => (
            None,
            "It is the only etcd member, so it is not deleted. Restart the VM if its disk and address last",
        ),
        Some(quorum) if !others_answer(quorum) => (
            None,
            "The Machine is replaced once all other members of the control plane answer",
        ),
        _ => (Some(Action::DeleteMachine), "The Machine is replaced"),
    };
    Plan {
        action,
        verdict: Some(Verdict::problem(
            Reason::ResizeFailed,
            format!("The VM cannot grow, since {cause}. {outcome}"),
        )),
        deadline: None,
    }
}

#[cfg(test)]
mod tests;
