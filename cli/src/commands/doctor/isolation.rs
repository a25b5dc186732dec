//! Checks whether a cluster's NetworkPolicy closes what it should. No I/O.

use std::collections::BTreeSet;

use capkv_api::meta::Meta;
use ipnet::IpNet;

use super::facts::{Facts, Infra};
use super::findings::{Findings, named};
use super::network::{infra_ranges, places_of};
use crate::read::inventory::InfraTarget;

/// The DaemonSets of network plugins that enforce policies unless that is turned off.
const ENFORCERS: [&str; 9] = [
    "antrea-agent",
    "calico-node",
    "canal",
    "cilium",
    "kube-network-policies",
    "kube-ovn-cni",
    "kube-router",
    "ovnkube-node",
    "rke2-canal",
];
const NEVER_ENFORCES: &str = "kube-flannel";

pub fn check(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    let mut judged = BTreeSet::new();
    for object in &survey.inventory.kubevirt_clusters {
        let Some(isolation) = &object.spec.isolation else {
            continue;
        };
        let closed = match isolation.closed_ranges() {
            Ok(closed) => closed,
            Err(cause) => {
                findings.fail(named(object), format!("In spec.isolation, {cause}"), "Correct it");
                continue;
            }
        };
        for place in places_of(survey, object) {
            if survey.only_delivers(&place) {
                let message = "The clusters that KubeStellar delivers to get no NetworkPolicy";
                findings.warn(named(object), message, "Make one there");
                continue;
            }
            let Some((_, site, infra)) = facts.site(&place, findings) else {
                continue;
            };
            if judged.insert(place.secret.clone()) {
                enforcement(&place, infra, findings);
            }
            let is_open = |(_, used): &(&str, IpNet)| !closed.iter().any(|range| range.contains(used));
            if let Some((what, open)) = infra_ranges(&place, site, infra, findings)
                .into_iter()
                .find(is_open)
            {
                findings.fail(
                    named(object),
                    format!(
                        "Its VMs can reach {open}, {what} in {}, which is not private",
                        place.cluster()
                    ),
                    "Add that network to spec.isolation.closedCIDRs",
                );
            }
        }
    }
}

/// An API server stores a policy whether or not anything enforces it, and trying one would be a change.
fn enforcement(place: &InfraTarget, infra: &Infra, findings: &mut Findings) {
    let Some(daemon_sets) = findings.need(&infra.daemon_sets, "DaemonSets", place.cluster()) else {
        return;
    };
    let try_it = "From an isolated VM, call a Pod of the infra cluster; that must fail";
    let mut enforcers = daemon_sets
        .iter()
        .filter(|daemons| ENFORCERS.contains(&daemons.name()));
    if let Some(enforcer) = enforcers.next() {
        let status = enforcer.status.clone().unwrap_or_default();
        if status.number_ready < status.desired_number_scheduled.max(1) {
            let message = format!(
                "{} enforces NetworkPolicies, and is not ready on every host",
                named(enforcer)
            );
            findings.warn(place.cluster(), message, "See its Pods");
        }
    } else if daemon_sets
        .iter()
        .any(|daemons| daemons.name().starts_with(NEVER_ENFORCES))
    {
        findings.fail(
            place.cluster(),
            "Its network plugin is Flannel, which ignores NetworkPolicies",
            "Add a program that enforces them, such as kube-router's firewall",
        );
    } else {
        let message =
            "It has no DaemonSet that is known to enforce NetworkPolicies, though k3s does so without one";
        findings.not_checked(place.cluster(), message, try_it);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::commands::doctor::findings::Outcome::{Failed, NotChecked, Passed, Warning};
    use crate::commands::doctor::tests::{infra, sound};
    use crate::read::kinds::object;

    #[test]
    fn it_passes_only_with_a_ready_enforcer_and_every_infra_range_closed() {
        for (plugin, ready, host, closed, outcome, words) in [
            ("cilium", 1, "10.9.0.1", "::/0", Passed, ""),
            (
                "cilium",
                0,
                "10.9.0.1",
                "::/0",
                Warning,
                "not ready on every host",
            ),
            ("kube-flannel-ds", 1, "10.9.0.1", "::/0", Failed, "Flannel"),
            ("other", 1, "10.9.0.1", "::/0", NotChecked, "known to enforce"),
            (
                "cilium",
                1,
                "203.0.113.1",
                "::/0",
                Failed,
                "203.0.113.1/32, a host's address",
            ),
            ("cilium", 1, "203.0.113.1", "203.0.113.0/24", Passed, ""),
            ("cilium", 1, "10.9.0.1", "hosts", Failed, "not a range"),
        ] {
            let mut facts = sound();
            let isolation = serde_json::from_value(json!({ "closedCIDRs": [closed] })).unwrap();
            facts.survey.inventory.kubevirt_clusters[0].spec.isolation = isolation;
            let status = json!({ "status": { "desiredNumberScheduled": 1, "numberReady": ready } });
            infra(&mut facts).daemon_sets = Ok(vec![object(&format!("k/{plugin}"), status)]);
            let addresses = json!({ "addresses": [{ "type": "InternalIP", "address": host }] });
            infra(&mut facts).nodes.as_mut().unwrap()[0].status = serde_json::from_value(addresses).unwrap();
            let mut findings = Findings::of("isolation");
            check(&facts, &mut findings);
            let found = Vec::from_iter(findings.or_passed(""));
            assert!(
                matches!(&found[..], [only] if only.outcome == outcome && only.message.contains(words)),
                "{found:?}"
            );
        }
    }
}
