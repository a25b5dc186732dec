//! The roles that `config/` ships, read at build time so that the command cannot differ from them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::api::rbac::v1::PolicyRule;
use serde_json::Value;

const CCM: &str = include_str!("../../../config/ccm/rbac.yaml");
const INFRA: &str = include_str!("../../../config/infra/rbac.yaml");
const PROVIDER: &str = include_str!("../../../config/provider/rbac.yaml");

#[derive(Clone, Debug, PartialEq)]
pub struct Right {
    pub verb: String,
    pub group: String,
    /// It may end in `/subresource`.
    pub resource: String,
    /// Empty for all objects.
    pub name: String,
}

/// For one namespace of a separate infra cluster.
pub fn infra_rules() -> Result<Vec<PolicyRule>> {
    rules(INFRA, "capkv-infra")
}

/// For a CCM, in the namespace of its cluster's VMs.
pub fn ccm_rules() -> Result<Vec<PolicyRule>> {
    rules(CCM, "ccm")
}

/// For the provider, throughout the management cluster.
pub fn provider_rules() -> Result<Vec<PolicyRule>> {
    rules(PROVIDER, "capk-manager-role")
}

/// For the provider, in its own namespace.
pub fn election_rules() -> Result<Vec<PolicyRule>> {
    rules(PROVIDER, "capk-leader-election-role")
}

fn rules(manifest: &str, role: &str) -> Result<Vec<PolicyRule>> {
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifest)?;
    let found = objects
        .iter()
        .find(|object| object["metadata"]["name"] == role && object["rules"].is_array());
    Ok(serde_json::from_value(
        found.with_context(|| format!("this build lacks {role}"))?["rules"].clone(),
    )?)
}

pub fn spell_out(rules: &[PolicyRule]) -> Vec<Right> {
    let mut rights = Vec::new();
    for rule in rules {
        let names = rule.resource_names.clone().unwrap_or_else(|| vec![String::new()]);
        for group in rule.api_groups.iter().flatten() {
            for resource in rule.resources.iter().flatten() {
                rights.extend(names.iter().flat_map(|name| {
                    rule.verbs.iter().map(|verb| Right {
                        verb: verb.clone(),
                        group: group.clone(),
                        resource: resource.clone(),
                        name: name.clone(),
                    })
                }));
            }
        }
    }
    rights
}

/// Such as `list, watch events; delete secrets`.
pub fn describe(rights: &[Right]) -> String {
    let mut verbs = BTreeMap::<&str, Vec<&str>>::new();
    for right in rights {
        verbs.entry(&right.resource).or_default().push(&right.verb);
    }
    let phrases = verbs
        .iter()
        .map(|(resource, verbs)| format!("{} {resource}", verbs.join(", ")));
    phrases.collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_roles_are_found_and_have_no_wildcard() {
        for rules in [ccm_rules(), infra_rules(), provider_rules(), election_rules()] {
            let rights = spell_out(&rules.unwrap());
            assert!(!rights.is_empty());
            assert!(
                rights
                    .iter()
                    .all(|right| right.verb != "*" && right.resource != "*" && right.group != "*")
            );
        }
    }
}
