//! The kinds of trouble that a cluster's conditions tell of. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::condition::{Condition, READY, Truth};
use capkv_api::machine::KubevirtMachine;
use jiff::Timestamp;

use crate::status::Reason;

/// Alerts match on these names, so none may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
pub enum Problem {
    /// The infra cluster or the tenant does not answer.
    Unreachable,
    /// Most often its API Service has no load balancer.
    ClusterNotReady,
    QuorumOnOneHost,
    MachineNotReady,
    NodeNotJoined,
    /// A VM has yet to leave a host that is being drained.
    HostDrainWaiting,
}

/// Each with the start of its oldest case, so that many short cases, as in a roll, do not pass for a long one.
pub fn find(object: &KubevirtCluster, machines: &[Arc<KubevirtMachine>]) -> BTreeMap<Problem, Timestamp> {
    let of_cluster = object.status.iter().flat_map(|status| &status.conditions);
    let of_machines = machines
        .iter()
        .flat_map(|machine| &machine.status)
        .flat_map(|status| &status.conditions);
    let cases = of_cluster
        .map(|condition| (condition, Problem::ClusterNotReady))
        .chain(of_machines.map(|condition| (condition, Problem::MachineNotReady)));
    let mut found = BTreeMap::new();
    for (condition, not_ready) in cases {
        if let Some((problem, since)) =
            told_by(condition, not_ready).zip(condition.last_transition_time.as_ref())
        {
            let oldest = found.entry(problem).or_insert(since.0);
            *oldest = since.0.min(*oldest);
        }
    }
    found
}

fn told_by(condition: &Condition, not_ready: Problem) -> Option<Problem> {
    let reason = condition.reason.as_deref().and_then(|reason| reason.parse().ok());
    match (condition.kind.as_str(), reason) {
        _ if condition.status == Truth::True => None,
        (_, Some(Reason::InfraClusterUnreachable | Reason::TenantUnreachable)) => Some(Problem::Unreachable),
        (_, Some(Reason::QuorumOnOneHost)) => Some(Problem::QuorumOnOneHost),
        (READY, _) => Some(not_ready),
        ("NodeProviderIDSet", _) => Some(Problem::NodeNotJoined),
        ("HostEvacuated", _) => Some(Problem::HostDrainWaiting),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with_condition<T: serde::de::DeserializeOwned>([kind, status, reason]: [&str; 3], second: i64) -> T {
        let time = Timestamp::from_second(second).unwrap();
        let condition: Value =
            json!({ "type": kind, "status": status, "reason": reason, "lastTransitionTime": time });
        serde_json::from_value(json!({ "status": { "conditions": [condition] } })).unwrap()
    }

    #[test]
    fn each_kind_of_trouble_dates_from_its_oldest_case() {
        let machines = [
            (["Ready", "False", "DVPending"], 3),
            (["Ready", "False", "Unschedulable"], 2),
            (["Ready", "True", "Ready"], 1),
            (["VMLiveMigratable", "False", "DisksNotLiveMigratable"], 1),
            (["NodeProviderIDSet", "False", "WaitingForNode"], 4),
            (["NodeProviderIDSet", "Unknown", "TenantUnreachable"], 5),
            (["HostEvacuated", "False", "EvacuationBlocked"], 6),
        ]
        .map(|(condition, second)| Arc::new(with_condition(condition, second)));
        let object = with_condition(["Ready", "False", "WaitingForLoadBalancer"], 7);
        let found = find(&object, &machines).into_iter();
        assert_eq!(
            Vec::from_iter(found.map(|(problem, since)| (problem, since.as_second()))),
            [
                (Problem::Unreachable, 5),
                (Problem::ClusterNotReady, 7),
                (Problem::MachineNotReady, 2),
                (Problem::NodeNotJoined, 4),
                (Problem::HostDrainWaiting, 6),
            ]
        );
    }
}
