//! Checks of the management cluster. No I/O.

use super::facts::Facts;
use super::findings::{Findings, named};
use crate::read::rights;

const INSTALL: &str =
    "Install it with `clusterctl init --infrastructure kubevirt`, or give --provider-namespace";

pub fn scope(facts: &Facts, findings: &mut Findings) {
    let Some(everyone) = findings.need(&facts.everyone, "the clusters of other namespaces", "") else {
        return;
    };
    let others: Vec<_> = everyone
        .namespaces()
        .into_iter()
        .filter(|namespace| *namespace != facts.scope)
        .collect();
    if !facts.scope.is_empty() && !others.is_empty() {
        findings.not_checked(
            "",
            format!("There are also clusters in {}", others.join(", ")),
            "Add -A",
        );
    }
}

pub fn cluster_api(facts: &Facts, findings: &mut Findings) {
    if !facts.has_cluster_api {
        let remedy = "Install Cluster API 1.11 or later with `clusterctl init`, or `clusterctl upgrade`";
        findings.fail("", "cluster.x-k8s.io/v1beta2 is not served", remedy);
    }
}

pub fn provider(facts: &Facts, findings: &mut Findings) {
    let key = &facts.provider.key;
    match findings.need(&facts.provider.deployment, "the provider's Deployment", "") {
        None => {}
        Some(None) => findings.warn("", format!("Deployment {key} does not exist"), INSTALL),
        Some(Some(deployment)) if facts.provider.is_foreign() => findings.warn(
            named(deployment),
            "This is not capkv, so it is taken for the Go provider",
            "Mend what fails here, then replace it with `clusterctl upgrade apply`",
        ),
        Some(Some(deployment))
            if deployment
                .status
                .as_ref()
                .and_then(|status| status.available_replicas)
                > Some(0) => {}
        Some(Some(deployment)) => {
            let remedy = format!("Run `kubectl logs -n {} deployment/{}`", key.namespace, key.name);
            findings.fail(named(deployment), "It has no available Pod", remedy);
        }
    }
}

pub fn provider_rights(facts: &Facts, findings: &mut Findings) {
    if facts.provider.is_foreign() || facts.provider.lacking == Ok(None) {
        return findings.not_checked(
            "",
            "capkv is not installed",
            "Run this again once it is; it brings its role",
        );
    }
    let lacking = findings.need(&facts.provider.lacking, "the provider's rights", "");
    if let Some(lacking) = lacking
        .and_then(Option::as_ref)
        .filter(|rights| !rights.is_empty())
    {
        let message = format!("The provider may not {}", rights::describe(lacking));
        let remedy = "Apply the roles in this release's capkv.yaml";
        if lacking.iter().all(is_optional) {
            findings.warn("", format!("{message}. It works without, but does less"), remedy)
        } else {
            findings.fail("", message, remedy)
        }
    }
}

fn is_optional(right: &rights::Right) -> bool {
    matches!(
        (right.resource.as_str(), right.verb.as_str()),
        ("events" | "machinedrainrules", "list" | "watch")
            | ("clusterresourcesets" | "networkpolicies" | "volumesnapshots", _)
            | ("virtualmachines", "patch")
            | ("kubeadmcontrolplanes" | "namespaces" | "pods", "get")
    )
}
