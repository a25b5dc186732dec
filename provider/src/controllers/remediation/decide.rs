//! What to do for a KubevirtRemediation. No I/O.

use std::sync::Arc;

use capkv_api::capi::Machine;
use capkv_api::control_plane::Quorum;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::remediation::{KubevirtRemediation, KubevirtRemediationStatus};
use capkv_runtime::controller::actions::{Actions, Outcome};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::status::{Blocked, Reason, Verdict};
use crate::vm::facts::MachineFacts;
use crate::vm::readiness;

const DEFAULT_TIMEOUT_SECONDS: u32 = 300;
const DEFAULT_RETRY_LIMIT: u32 = 1;

pub struct Facts {
    pub remediation: Arc<KubevirtRemediation>,
    pub owner: Arc<Machine>,
    /// Read live.
    pub seen: MachineFacts,
    pub is_paused: bool,
    /// `None` unless the machine is an etcd member that must be protected.
    pub quorum: Option<Quorum>,
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    RestartVm(&'a VirtualMachineInstance),
    /// Asks the Machine's owner to replace it, for this cause.
    HandBack(&'static str),
}

pub struct Plan<'a> {
    pub actions: Actions<Action<'a>>,
    /// Its conditions are still those that are stored.
    pub status: KubevirtRemediationStatus,
    /// For the Ready condition. `None` leaves that as it is.
    pub verdict: Option<Verdict>,
    pub wake_at: Option<Timestamp>,
    pub outcome: Outcome,
}

enum Stage<'a> {
    Blocked(Blocked),
    /// A try is noted before it is made, so that a crash in between repeats none.
    CountTry,
    Restart(&'a VirtualMachineInstance),
    WaitUntil(Timestamp),
    HandBack(&'static str),
}

pub fn decide(facts: &Facts) -> Plan<'_> {
    let mut plan = Plan {
        actions: Actions::default(),
        status: facts.remediation.status.clone().unwrap_or_default(),
        verdict: None,
        wake_at: None,
        outcome: Outcome::Settled,
    };
    if facts.is_paused {
        return plan;
    }
    match stage(facts, &plan.status) {
        Stage::Blocked(blocked) => {
            plan.verdict = blocked.verdict().cloned();
            plan.outcome = blocked.outcome();
        }
        Stage::CountTry => {
            plan.status.retry_count = Some(plan.status.retry_count.unwrap_or(0).saturating_add(1));
            plan.status.last_remediated = Some(Time(facts.now));
            plan.status.restarted_instance_uid = facts.seen.our_vmi().map(|vmi| vmi.unique_id().into());
            plan.verdict = Some(restarting(&plan.status));
            plan.outcome = Outcome::Changed;
        }
        Stage::Restart(vmi) => {
            plan.actions.add_each([Action::RestartVm(vmi)]);
            plan.verdict = Some(restarting(&plan.status));
        }
        Stage::WaitUntil(deadline) => {
            plan.wake_at = Some(deadline);
            plan.verdict = Some(restarting(&plan.status));
        }
        Stage::HandBack(cause) => {
            plan.actions.add_each([Action::HandBack(cause)]);
            let message = format!("{cause}, so the Machine's owner is to replace it");
            plan.verdict = Some(Verdict::good(Reason::HandedBack, message));
        }
    }
    plan
}

fn stage<'a>(facts: &'a Facts, status: &KubevirtRemediationStatus) -> Stage<'a> {
    if let Some(stage) = obstacle(facts) {
        return stage;
    }
    if let Some(vmi) = facts.seen.our_vmi()
        && status.restarted_instance_uid.as_deref() == Some(vmi.unique_id())
        && !vmi.is_deleting()
    {
        return Stage::Restart(vmi);
    }
    let spec = &facts.remediation.spec;
    let timeout = SignedDuration::from_secs(spec.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into());
    match status
        .last_remediated
        .as_ref()
        .and_then(|last| last.0.checked_add(timeout).ok())
    {
        Some(deadline) if facts.now < deadline => Stage::WaitUntil(deadline),
        _ if status.retry_count.unwrap_or(0) < spec.retry_limit.unwrap_or(DEFAULT_RETRY_LIMIT) => {
            Stage::CountTry
        }
        _ => Stage::HandBack("Restarting did not help"),
    }
}

/// What rules out a restart, for now or for good.
fn obstacle(Facts { seen, quorum, .. }: &Facts) -> Option<Stage<'static>> {
    let infra = match &seen.infra {
        Ok(infra) => infra,
        Err(blocked) => return Some(Stage::Blocked(blocked.clone())),
    };
    let Some(vm) = seen.our_vm() else {
        return Some(match infra.placement.elsewhere(seen.machine.as_ref()) {
            Some(elsewhere) => Stage::Blocked(Blocked::UntilChange(elsewhere)),
            None => Stage::HandBack("There is no VM to restart"),
        });
    };
    if readiness::terminal(vm, seen.our_vmi()).is_some() {
        return Some(Stage::HandBack("The VM cannot recover"));
    }
    if seen.is_delivered() {
        return Some(Stage::HandBack("KubeStellar offers no way to restart the VM"));
    }
    if vm.forgets_on_restart() {
        return Some(Stage::HandBack("A restart would wipe the VM's disk"));
    }
    if !vm.starts_by_itself() {
        return Some(Stage::HandBack("KubeVirt would not start the VM again"));
    }
    // With no instance there is nothing to restart, and a try only waits for KubeVirt.
    let (quorum, guest) = quorum.zip(seen.guest())?;
    if !guest.keeps_address_on_restart {
        return Some(Stage::HandBack(
            "A restart would change the address that etcd is bound to",
        ));
    }
    if quorum.members <= 2 {
        return Some(Stage::HandBack("etcd has no member to spare for a restart"));
    }
    if !quorum.can_spare() {
        let message = "Another etcd member is down, so a restart of this one would cost the quorum";
        return Some(Stage::Blocked(Blocked::UntilChange(Verdict::waiting(
            Reason::WaitingForQuorum,
            message,
        ))));
    }
    None
}

fn restarting(status: &KubevirtRemediationStatus) -> Verdict {
    let count = status.retry_count.unwrap_or(0);
    let message = match status.restarted_instance_uid {
        Some(_) => format!("Restart {count} of the VM; waiting for the Machine to be healthy"),
        None => format!("Try {count} found the VM off; waiting for KubeVirt to start it"),
    };
    Verdict::waiting(Reason::Restarting, message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::vm::control_plane::tests::control_plane;

    #[test]
    fn in_every_state_only_a_counted_try_restarts_and_only_a_vm_that_survives() {
        let quorums = [None, Some((2, 1)), Some((3, 1)), Some((3, 2))];
        let mut reasons = std::collections::BTreeSet::new();
        for (bits, quorum) in (0..64).flat_map(|bits| quorums.map(|quorum| (bits, quorum))) {
            let [
                is_paused,
                is_persistent,
                keeps_address,
                has_tried,
                is_same_instance,
                is_overdue,
            ] = [0, 1, 2, 3, 4, 5].map(|bit| bits >> bit & 1 == 1);
            let member = control_plane(&[if is_persistent { "persistent" } else { "a" }])
                .members
                .remove(0);
            let mut seen = member.seen.unwrap();
            let parent = json!({ "spec": { "networkKeepsAddresses": keeps_address } });
            seen.parent = Some(Arc::new(serde_json::from_value(parent).unwrap()));
            let status = has_tried.then(|| {
                let uid = if is_same_instance { "first" } else { "earlier" };
                json!({ "retryCount": 1, "lastRemediated": "2026-01-01T00:00:00Z", "restartedInstanceUID": uid })
            });
            let facts = Facts {
                remediation: Arc::new(serde_json::from_value(json!({ "status": status })).unwrap()),
                owner: member.owner,
                seen,
                is_paused,
                quorum: quorum.map(|(members, steady)| Quorum {
                    members,
                    desired: members,
                    steady,
                    answers: true,
                }),
                now: if is_overdue {
                    "2026-01-01T00:05:00Z"
                } else {
                    "2026-01-01T00:04:59Z"
                }
                .parse()
                .unwrap(),
            };
            let plan = decide(&facts);
            let survives = is_persistent && quorum.is_none_or(|(members, _)| keeps_address && members > 2);
            let may_restart = !is_paused && survives && quorum != Some((3, 1));
            match plan.actions.iter().next() {
                Some(Action::RestartVm(_)) => assert!(may_restart && has_tried && is_same_instance),
                Some(Action::HandBack(_)) => assert!(!is_paused && (!survives || (has_tried && is_overdue))),
                None => assert_eq!(plan.outcome == Outcome::Changed, may_restart && !has_tried),
            }
            reasons.extend(
                plan.verdict
                    .map(|verdict| (verdict.reason.as_str(), plan.actions.iter().count())),
            );
        }
        let expected = [
            ("HandedBack", 1),
            ("Restarting", 0),
            ("Restarting", 1),
            ("WaitingForQuorum", 0),
        ];
        assert_eq!(reasons, expected.into());
    }
}
