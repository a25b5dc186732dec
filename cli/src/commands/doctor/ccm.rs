//! The check that each cluster's cloud controller manager works. No I/O.

use capkv_runtime::client::Key;

use super::facts::Facts;
use super::findings::Findings;
use crate::commands::ccm;

pub fn check(facts: &Facts, findings: &mut Findings) {
    let survey = &facts.survey;
    facts.sees_cluster_api(findings);
    findings.need(&survey.programs.ccms, "the CCMs' Deployments", "");
    for cluster in &survey.inventory.clusters {
        let Some(found) = ccm::of_surveyed(survey, cluster) else {
            continue;
        };
        let subject = format!("The CCM of Cluster {}", Key::of(cluster));
        if let Some(lacking) = survey.lacking_by_ccm.get(&Key::of(cluster)) {
            findings.need(lacking, "its rights", &subject);
        }
        if let Some(fault) = found.fault {
            findings.fail(&subject, fault.message, fault.remedy);
        } else if found.is_unseen {
            let remedy = "Run this where the tenant can be reached, with the right to get its kubeconfig";
            findings.not_checked(&subject, "Its lease in the tenant could not be read", remedy);
        }
        for warning in found.warnings {
            findings.warn(&subject, warning.message, warning.remedy);
        }
    }
}
