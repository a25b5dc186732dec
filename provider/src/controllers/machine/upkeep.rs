//! What a machine needs while it lives, beside its VM. Each part is done whatever becomes of the others. No I/O.

use std::sync::Arc;

use capkv_api::ipam::IPAddressClaim;
use capkv_api::node::Node;

use super::action::Action;
use super::bootstrap::user_data::{self, LastSync};
use super::evacuation::decide as evacuation;
use super::evacuation::facts::{Facts as EvacuationFacts, Subjects};
use super::network::decide::needs_owner;
use super::plan::Plan;
use super::replacement::{self, Change, Fate};
use super::resize::decide as resize;
use super::{member, node};
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::control_plane::{ControlPlane, Visibility};
use crate::vm::facts::MachineFacts;
use crate::vm::version;

#[derive(Default)]
pub struct Facts {
    /// `None` while there is no cause to ask the tenant.
    pub node: Option<Result<Option<Arc<Node>>, Blocked>>,
    /// `None` for a worker, and for a member whose VM cannot be seen.
    pub control_plane: Option<ControlPlane>,
    /// `None` unless the machine has a VM that is leaving a host, or has just left one.
    pub evacuation: Option<EvacuationFacts>,
    pub evacuation_subjects: Subjects,
    /// `None` unless Cluster API is updating the machine in place.
    pub resize: Option<resize::Facts>,
    pub claims: Vec<Arc<IPAddressClaim>>,
    pub user_data_sync: Option<LastSync>,
}

pub fn decide<'a>(seen: &'a MachineFacts, facts: &'a Facts, plan: &mut Plan<'a>) {
    if let Some(patch) = facts
        .control_plane
        .as_ref()
        .and_then(|control_plane| member::record(seen, control_plane))
    {
        // Everything else that is decided about a member rests on this record.
        plan.actions.add_each([Action::RecordMember(patch)]);
        plan.findings.vm = None;
        return;
    }
    identify_node(seen, facts, plan);
    let fate = protect_member(seen, facts, plan).unwrap_or_else(|| match &plan.findings.vm {
        Some(vm) if replacement::is_dead(seen, vm) => Fate::Dead,
        _ => Fate::Open,
    });

    let evacuation = match &facts.evacuation {
        Some(facts) => evacuation::decide(facts),
        None => evacuation::without_evacuation(seen),
    };
    if let Some((owner, vm)) = seen.owner.as_deref().zip(plan.findings.vm.as_ref()) {
        let change = replacement::change(seen, owner, vm, fate, evacuation.wants_replacement);
        plan.actions.add_each(change.map(|change| match change {
            Change::Request(value) => Action::RequestReplacement(owner, value),
            Change::Withdraw => Action::WithdrawReplacement(owner),
        }));
    }
    let verdict: Option<Verdict> = evacuation.verdict;
    plan.findings.evacuation.clone_from(&verdict);
    plan.wake_at = evacuation.deadline;
    let subjects = &facts.evacuation_subjects;
    plan.actions
        .add_each(evacuation.action.map(|action| Action::Evacuate {
            action,
            subjects,
            verdict,
        }));

    let resize = facts
        .resize
        .as_ref()
        .map_or_else(|| resize::without_resize(seen), resize::decide);
    plan.findings.resize.clone_from(&resize.verdict);
    plan.wake_at = plan.wake_at.into_iter().chain(resize.deadline).min();
    let verdict = resize.verdict;
    plan.actions
        .add_each(resize.action.map(|action| Action::Resize { action, verdict }));

    let ownerless = facts
        .claims
        .iter()
        .filter(|claim| needs_owner(claim, &seen.machine));
    plan.actions
        .add_each(ownerless.map(|claim| Action::OwnClaim(claim)));
    if let Some((user_data, instance)) = user_data::refresh(seen, facts.user_data_sync.as_ref()) {
        plan.actions
            .add_each([Action::RefreshUserData { user_data, instance }]);
    }
}

fn identify_node<'a>(seen: &MachineFacts, facts: &'a Facts, plan: &mut Plan<'a>) {
    match &facts.node {
        None => {}
        Some(Err(blocked)) => {
            plan.findings.node_verdict = blocked.verdict().cloned();
            plan.outcome = plan.outcome.max(blocked.outcome());
        }
        Some(Ok(node)) => {
            let node = node.as_deref();
            plan.findings.node = node;
            let own = node.filter(|node| node::is_own(&seen.machine, node));
            plan.findings.version = seen
                .owner
                .as_deref()
                .zip(own)
                .and_then(|(owner, node)| version::mismatch(owner, node));
            let unidentified = node.filter(|node| node::needs_provider_id(seen, node));
            plan.findings.node_verdict = Some(match unidentified {
                // If the write fails, its verdict takes the place of this one.
                Some(_) => Verdict::good(Reason::ProviderIDSet, ""),
                None => node::verdict(&seen.machine, node),
            });
            plan.actions.add_each(unidentified.map(Action::SetNodeProviderId));
        }
    }
}

/// Returns the fate of a member that cannot be one again.
fn protect_member<'a>(seen: &'a MachineFacts, facts: &Facts, plan: &mut Plan<'a>) -> Option<Fate> {
    let control_plane = facts.control_plane.as_ref()?;
    if let Some((vm, patch)) = seen.our_vm().zip(member::guard(seen)) {
        plan.actions.add_each([Action::GuardVm(vm, patch)]);
    }
    plan.findings.member = member::warning(seen);
    let loss = member::loss(seen, control_plane)?;
    plan.findings.vm = Some(loss.verdict);
    Some(if loss.may_be_replaced {
        Fate::Dead
    } else if control_plane.tenant == Visibility::Loading {
        // A start of the provider takes back no request.
        Fate::Open
    } else {
        Fate::DeadAndNeeded
    })
}
