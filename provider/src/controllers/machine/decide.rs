//! What to do for a KubevirtMachine, from what was observed. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_runtime::client::{Error, Patch};
use k8s_openapi::api::core::v1::Secret;

use super::action::{Action, ProviderId};
use super::bootstrap::ssh::verdicts;
use super::bootstrap::user_data;
use super::deletion::{self, Leftovers};
use super::lifecycle::{self, Stage, Startup};
use super::plan::Plan;
use super::{creation, upkeep};
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::facts::MachineFacts;

/// What is observed beyond the machine and its VM. Each part is read only in the stage that needs it.
#[derive(Default)]
pub struct Facts {
    pub startup: Startup,
    /// A creation that got no clear answer may still land.
    pub is_creation_pending: bool,
    /// The user data of a VM that is being taken over.
    pub found_user_data: Option<Secret>,
    pub creation: Option<creation::Facts>,
    pub leftovers: Option<Result<Leftovers, Error>>,
    pub upkeep: Option<upkeep::Facts>,
}

pub fn decide<'a>(seen: &'a MachineFacts, facts: &'a Facts) -> Plan<'a> {
    let mut plan = Plan::default();
    let mut steps = Vec::new();
    match lifecycle::stage(seen, &facts.startup) {
        Stage::Finished => {}
        Stage::Paused => plan.is_paused = true,
        Stage::Blocked(blocked) => plan.block(&blocked),
        Stage::Steady(verdict) => plan.findings.vm = Some(verdict),
        Stage::Unrecorded(patch) => {
            let left_by_go = facts
                .found_user_data
                .as_ref()
                .filter(|secret| user_data::is_unstamped(secret));
            steps.extend(left_by_go.map(Action::AdoptUserData));
            steps.push(Action::RecordPlacement(patch));
        }
        Stage::Creating(new) => {
            if let Some(creation) = &facts.creation
                && let Err(blocked) = creation::decide(seen, &new, creation, &mut steps)
            {
                plan.block(&blocked);
            }
        }
        Stage::Provisioned => steps.push(set_provider_id(seen, &facts.startup)),
        Stage::Stopping | Stage::Releasing(_) if facts.is_creation_pending => {
            plan.findings.vm = Some(Verdict::postponed());
        }
        Stage::Stopping => steps.extend(deletion::stop(seen)),
        Stage::Releasing(placement) => release(
            seen,
            facts,
            Action::RemoveFinalizer(placement),
            &mut steps,
            &mut plan,
        ),
        Stage::Abandoning => release(seen, facts, Action::Abandon, &mut steps, &mut plan),
        Stage::Discarding => steps.push(Action::Abandon),
    }
    plan.actions.add_in_order(steps);
    plan.findings.bootstrap = Some(verdicts::of_machine(seen, facts.startup.check.as_ref()));
    if let Some(upkeep) = &facts.upkeep {
        upkeep::decide(seen, upkeep, &mut plan);
    }
    plan
}

/// Whether a machine in this stage gets its upkeep.
pub fn needs_upkeep(seen: &MachineFacts, stage: &Stage) -> bool {
    match stage {
        Stage::Blocked(Blocked::Loading) => false,
        Stage::Blocked(_) | Stage::Steady(_) | Stage::Creating(_) => !seen.machine.is_deleting(),
        Stage::Finished
        | Stage::Paused
        | Stage::Unrecorded(_)
        | Stage::Provisioned
        | Stage::Stopping
        | Stage::Releasing(_)
        | Stage::Abandoning
        | Stage::Discarding => false,
    }
}

fn set_provider_id<'a>(seen: &MachineFacts, startup: &Startup) -> Action<'a> {
    let mut patch = Patch::new();
    if let Some(check) = &startup.check {
        patch = patch.annotation(annotation::BOOTSTRAP_CHECK, check.reason.as_str());
    }
    Action::SetProviderId(patch.spec(ProviderId {
        provider_id: names::provider_id(seen.machine.name()),
    }))
}

/// The finalizer goes `last`, and only once the leftovers have been seen.
fn release<'a>(
    seen: &MachineFacts,
    facts: &'a Facts,
    last: Action<'a>,
    steps: &mut Vec<Action<'a>>,
    plan: &mut Plan,
) {
    match &facts.leftovers {
        None => {}
        Some(Err(error)) => {
            let message = format!("Cannot delete the VM's Secrets or release its addresses: {error}");
            plan.block(&Blocked::UntilRetry(Verdict::problem(
                Reason::DeletionFailed,
                message,
            )));
        }
        Some(Ok(leftovers)) => {
            steps.extend(deletion::clean_up(seen, leftovers));
            steps.push(last);
        }
    }
}

#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;
