//! Finds a Cluster's other infra clusters from what its machines have recorded, which outlasts an edit
//! of its list of failure domains.

use std::collections::BTreeMap;

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::{Meta, keep_annotations};
use capkv_api::names::{annotation, is_dns_label, label};
use capkv_runtime::client::{Key, Role};
use capkv_runtime::controller::cache::Watch;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::digest;
use capkv_runtime::infra::{self, Grant};

use super::Fleet;
use super::assignment::{Obstacle, connect};
use crate::infra::vms::{Domain, Place};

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
    pub places: Vec<Place>,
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

impl Fleet<'_> {
    /// `home` is the identity and namespace of the place that holds the mirrors.
    pub(super) async fn domains(
        &self,
        pass: &Pass,
        cluster: &Key,
        home: (Option<&str>, &str),
        is_believed: bool,
    ) -> Result<Domains, Obstacle> {
        let machines = self.machines.group(pass, cluster);
        let mut records: Vec<_> = machines
            .iter()
            .filter_map(|it| {
                let [identity, namespace, name] =
                    [annotation::INFRA_CLUSTER, annotation::INFRA_NAMESPACE, annotation::FAILURE_DOMAIN]
                        .map(|key| it.annotation(key));
                let place = (identity, namespace?, infra::recorded_secret(it.as_ref())?);
                ((identity, namespace?) != home)
                    .then_some((place, (name?, it.annotation(annotation::DESTINATION).is_some())))
            })
            .collect();
        // Domains that share a place go by one of their names, whichever machines they have.
        records.sort();
        let by_place = BTreeMap::from_iter(records);
        let mut domains = Domains::default();
        if by_place.len() > MAX_PLACES {
            domains
                .faults
                .push(format!("Its VMs are in more than {MAX_PLACES} other infra clusters and namespaces"));
            domains.fingerprint = vec![0];
        }
        for ((identity, namespace, key), (name, is_space)) in by_place.into_iter().take(MAX_PLACES) {
            let domain =
                Domain { name: name.into(), is_space, is_believed, identity: identity.map(Into::into) };
            let description = format!("{domain:?} {namespace}");
            let kubeconfig = match self.place(pass, &cluster.namespace, &key, namespace, domain).await {
                Ok((place, kubeconfig)) => {
                    domains.places.push(place);
                    kubeconfig
                }
                Err(Obstacle::Invalid(cause)) => {
                    domains.faults.push(format!("Failure domain {name:?}: {cause}"));
                    Vec::new()
                }
                Err(other) => return Err(other),
            };
            domains.fingerprint = digest::bytes(&[&domains.fingerprint, description.as_bytes(), &kubeconfig]);
        }
        Ok(domains)
    }

    async fn place(
        &self,
        pass: &Pass,
        requester: &str,
        key: &Key,
        namespace: &str,
        domain: Domain,
    ) -> Result<(Place, Vec<u8>), Obstacle> {
        let secret = self.secrets.read(pass, key).await.map_err(Obstacle::Unreadable)?;
        let secret = secret.ok_or_else(|| Obstacle::Invalid(format!("Secret {key} does not exist")))?;
        let (client, kubeconfig) = connect(&secret, Role::Infra)?;
        let refusal = match is_dns_label(namespace) {
            true => infra::refusal(requester, namespace, Some(&Grant::of(&secret, &client)))
                .filter(|_| !self.flags.allow_cross_namespace),
            false => Some("its infra namespace is not a valid name".into()),
        };
        match refusal {
            Some(refusal) => Err(Obstacle::Invalid(refusal)),
            None => {
                Ok((Place { client, namespace: namespace.into(), domain: Some(domain) }, kubeconfig.into()))
            }
        }
    }
}
