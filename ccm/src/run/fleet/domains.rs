//! Finds a Cluster's other infra clusters from what its machines have recorded, which outlasts an edit
//! of its list of failure domains.

use std::collections::BTreeMap;
use std::sync::Arc;

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::{Meta, keep_annotations};
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Key;
use capkv_runtime::controller::cache::Watch;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::digest;
use capkv_runtime::infra::{Location, locate_recorded};

use super::state::{Fleet, Obstacle};
use crate::infra::target::{Domain, InfraTarget};

/// Each has a connection and caches, and users write the records.
const MAX_PLACES: usize = 16;
const RECORD: [&str; 6] = [
    annotation::DESTINATION,
    annotation::DOMAIN_CREDENTIALS,
    annotation::FAILURE_DOMAIN,
    annotation::INFRA_CLUSTER,
    annotation::INFRA_NAMESPACE,
    annotation::INFRA_SECRET,
];

#[derive(Default)]
pub struct Domains {
    pub targets: Vec<InfraTarget>,
    /// Why others cannot be used.
    pub faults: Vec<String>,
    pub fingerprint: Vec<u8>,
}

pub fn watch() -> Watch<KubevirtMachine> {
    Watch::<KubevirtMachine>::all()
        .trim(|machine| {
            (machine.spec, machine.status, machine.metadata.generation) = Default::default();
            keep_annotations(machine, &RECORD);
        })
        .keep(KubevirtMachine::has_domain_credentials)
        .group_by(|machine| Some(Key::new(machine.ns(), machine.label(label::CLUSTER_NAME)?)))
}

/// `home` is the identity and namespace of the place that holds the mirrors.
pub async fn find(
    fleet: &Fleet<'_>,
    pass: &Pass,
    cluster: &Key,
    home: (Option<&str>, &str),
    is_believed: bool,
) -> Result<Domains, Obstacle> {
    let recorded = recorded(&fleet.machines.group(pass, cluster), home, is_believed);
    let mut domains = Domains::default();
    if recorded.len() > MAX_PLACES {
        domains.faults.push(format!(
            "Its VMs are in more than {MAX_PLACES} other infra clusters and namespaces"
        ));
        domains.fingerprint = vec![0];
    }
    for (location, domain) in recorded.into_iter().take(MAX_PLACES) {
        let description = format!("{domain:?} {:?}", location.namespace);
        let credentials = match fleet.infra(pass, &cluster.namespace, &location).await {
            Ok((target, digest)) => {
                domains.targets.push(InfraTarget {
                    domain: Some(domain),
                    ..target
                });
                digest
            }
            Err(Obstacle::Invalid(cause)) => {
                domains
                    .faults
                    .push(format!("Failure domain {:?}: {cause}", domain.name));
                Vec::new()
            }
            Err(other) => return Err(other),
        };
        domains.fingerprint = digest::bytes(&[&domains.fingerprint, description.as_bytes(), &credentials]);
    }
    Ok(domains)
}

/// Each place but `home` that a machine has recorded. Domains that share one go by the last of their names,
/// whichever machines they have.
fn recorded(
    machines: &[Arc<KubevirtMachine>],
    home: (Option<&str>, &str),
    is_believed: bool,
) -> Vec<(Location, Domain)> {
    let mut names = BTreeMap::new();
    for machine in machines.iter().map(Arc::as_ref) {
        let identity = machine.annotation(annotation::INFRA_CLUSTER);
        if let Some((secret, namespace)) = locate_recorded(machine)
            && let Some(name) = machine.annotation(annotation::FAILURE_DOMAIN)
            && (identity, namespace) != home
        {
            let domain = (name, machine.annotation(annotation::DESTINATION).is_some());
            let last = names.entry((identity, namespace, secret)).or_insert(domain);
            *last = domain.max(*last);
        }
    }
    let mut places = Vec::new();
    for ((identity, namespace, secret), (name, is_space)) in names {
        let location = Location {
            secret: Some(secret),
            namespace: Some(namespace.into()),
        };
        places.push((
            location,
            Domain {
                name: name.into(),
                is_space,
                is_believed,
                identity: identity.map(Into::into),
            },
        ));
    }
    places
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_place_but_home_is_one_domain_in_whatever_order_its_machines_come() {
        let mut machines =
            [("a", "far"), ("b", "far"), ("c", "home"), ("d", "other")].map(|(domain, cluster)| {
                let annotations = json!({
                    annotation::FAILURE_DOMAIN: domain,
                    annotation::INFRA_CLUSTER: cluster,
                    annotation::INFRA_NAMESPACE: "vms",
                    annotation::INFRA_SECRET: cluster,
                });
                Arc::new(
                    serde_json::from_value(json!({ "metadata": { "annotations": annotations } })).unwrap(),
                )
            });
        for _ in 0..2 {
            let found = recorded(&machines, (Some("home"), "vms"), false);
            assert_eq!(
                Vec::from_iter(found.into_iter().map(|(_, domain)| domain.name)),
                ["b", "d"]
            );
            machines.reverse();
        }
    }
}
