//! `doctor`: checks with remedies. `facts` reads, and each check is a pure function of what it read.

mod ccm;
mod facts;
mod findings;
mod flags;
mod infra;
mod installation;
mod isolation;
mod leftovers;
mod members;
mod migration;
mod mirrors;
mod network;
mod rules;
mod storage;

use std::process::ExitCode;

use anyhow::Result;

use crate::flags::Doctor;
use crate::output;
use crate::read::session::Session;
use facts::Facts;
use findings::{Findings, Outcome, Report};

type Check = fn(&Facts, &mut Findings);

/// Each has a name, and a sentence for when it finds nothing.
const CHECKS: [(&str, Check, &str); 16] = [
    (
        "scope",
        installation::scope,
        "No cluster is in a namespace that was not checked",
    ),
    (
        "cluster-api",
        installation::cluster_api,
        "Cluster API is 1.11 or later",
    ),
    ("provider", installation::provider, "The provider is running"),
    (
        "rights",
        installation::provider_rights,
        "The provider has the rights that it needs",
    ),
    (
        "ccm",
        ccm::check,
        "Each cluster that has a cloud controller manager has one that works",
    ),
    (
        "credentials",
        infra::credentials,
        "Each infra cluster answers, and each infra Secret has the rights needed",
    ),
    (
        "kubevirt",
        infra::kubevirt,
        "KubeVirt runs and is 1.0 or later, with CDI where disks need it",
    ),
    (
        "load-balancer",
        network::load_balancer,
        "LoadBalancer Services get addresses",
    ),
    (
        "ranges",
        network::ranges,
        "No tenant's ranges overlap its infra cluster's",
    ),
    (
        "isolation",
        isolation::check,
        "Each cluster that asks for isolation has a network plugin that enforces it, and the infra ranges closed",
    ),
    (
        "migration",
        migration::check,
        "No VM is tied to its host by a disk or a device",
    ),
    (
        "storage",
        storage::check,
        "Each tenant's StorageClasses lead to infra classes, and its volumes are known as its own",
    ),
    (
        "control-plane",
        members::check,
        "The provider has no warning about a control-plane VM",
    ),
    (
        "leftovers",
        leftovers::check,
        "No VM, Secret or Service has outlived its owner",
    ),
    (
        "rules",
        rules::check,
        "No namespace, kubeconfig, name, key or failure domain would stop a new VM",
    ),
    (
        "mirrors",
        mirrors::check,
        "No load balancer has a setting that the CCM would hold back or drop",
    ),
];

pub async fn run(session: &Session, options: &Doctor) -> Result<ExitCode> {
    let report = judge(&Facts::gather(session, options).await?);
    output::report(&report, options.output, Report::draw)?;
    Ok(if report.count(Outcome::Failed) == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn judge(facts: &Facts) -> Report {
    let run = |(name, check, all_clear): (_, Check, _)| {
        let mut findings = Findings::of(name);
        check(facts, &mut findings);
        findings.or_passed(all_clear)
    };
    Report {
        findings: CHECKS.into_iter().flat_map(run).collect(),
    }
}

#[cfg(test)]
mod tests;
