//! The check for control-plane VMs that are made in a way that can damage their cluster. No I/O.

use capkv_api::condition;

use super::facts::Facts;
use super::findings::{Findings, named};

pub fn check(facts: &Facts, findings: &mut Findings) {
    for machine in &facts.survey.inventory.kubevirt_machines {
        let warning = machine
            .status
            .as_ref()
            .and_then(|status| condition::find(&status.conditions, "MemberSafe"));
        if let Some(warning) = warning {
            let reason = warning.reason.as_deref().unwrap_or_default();
            let remedy = format!("See {reason} in docs/troubleshooting.md");
            findings.warn(
                named(machine),
                warning.message.clone().unwrap_or_default(),
                remedy,
            );
        }
    }
}
