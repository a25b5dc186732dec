//! Where an object says that its infrastructure is. No I/O.
//!
//! The functions take metadata and spec apart, since the command has types of its own for the same kinds.

use capkv_api::cluster::{DomainSpec, KubevirtClusterSpec};
use capkv_api::machine::KubevirtMachineSpec;
use capkv_api::meta::{Meta, ObjectReference};
use capkv_api::names::{annotation, finalizer, is_dns_label};

use super::grant::{Grant, refusal};
use crate::client::Key;

#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// `None` means the management cluster.
    pub secret: Option<Key>,
    /// `None` leaves it to the Secret.
    pub namespace: Option<String>,
}

/// A location, once its Secret has been read.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub namespace: String,
    /// Why nothing new may be made there.
    pub refusal: Option<String>,
}

impl Location {
    /// The object's recorded namespace wins over a stated one.
    fn of(object: &impl Meta, secret: Option<Key>, stated: Option<&str>) -> Self {
        let own = secret.is_none().then_some(object.ns());
        let namespace = object
            .annotation(annotation::INFRA_NAMESPACE)
            .or(non_empty(stated))
            .or(own);
        Self {
            secret,
            namespace: namespace.map(Into::into),
        }
    }

    /// The namespace, which may not be a valid name. It is empty if that takes a Secret which was not read.
    pub fn namespace_with<'a>(&'a self, grant: Option<&'a Grant>) -> &'a str {
        self.namespace
            .as_deref()
            .or(grant.map(|grant| grant.namespace.as_str()))
            .unwrap_or_default()
    }

    /// For an object in namespace `requester`. `None` if the infra namespace is not a valid name.
    pub fn resolve(
        &self,
        requester: &str,
        grant: Option<&Grant>,
        allow_cross_namespace: bool,
    ) -> Option<Target> {
        let namespace = self.namespace_with(grant);
        if !is_dns_label(namespace) {
            return None;
        }
        let refusal = if allow_cross_namespace {
            None
        } else {
            refusal(requester, namespace, grant)
        };
        Some(Target {
            namespace: namespace.to_owned(),
            refusal,
        })
    }
}

/// Where a KubevirtCluster has its API Service and its mirrors.
pub fn locate_cluster(cluster: &impl Meta, spec: &KubevirtClusterSpec) -> Location {
    let stated = spec
        .service_metadata()
        .and_then(|metadata| metadata.namespace.as_deref());
    Location::of(
        cluster,
        secret(cluster, [spec.infra_cluster_secret_ref.as_ref(), None]),
        stated,
    )
}

/// Where a failure domain would put a new VM.
pub fn locate_domain(cluster: &impl Meta, spec: &KubevirtClusterSpec, domain: &DomainSpec) -> Location {
    let home = locate_cluster(cluster, spec);
    match named_secret(cluster, domain.infra_cluster_secret_ref.as_ref()) {
        secret @ Some(_) if secret != home.secret => Location {
            secret,
            namespace: None,
        },
        _ => home,
    }
}

/// Where a KubevirtMachine has its VM, or one made from a KubevirtMachineTemplate would.
pub fn locate_machine(
    machine: &impl Meta,
    spec: &KubevirtMachineSpec,
    parent: Option<(&impl Meta, &KubevirtClusterSpec)>,
    domain: Option<&DomainSpec>,
) -> Location {
    let mut inherited = None;
    if machine.annotation(annotation::DOMAIN_CREDENTIALS).is_none() {
        inherited = parent.and_then(|(_, spec)| spec.infra_cluster_secret_ref.as_ref());
    }
    if !is_placed(machine, spec) {
        inherited = domain
            .and_then(|domain| domain.infra_cluster_secret_ref.as_ref())
            .or(inherited);
    }
    let secret = secret(machine, [spec.infra_cluster_secret_ref.as_ref(), inherited]);
    let mut stated = non_empty(
        spec.vm_metadata()
            .and_then(|metadata| metadata.namespace.as_deref()),
    );
    // The Go provider did not put a VM beside its cluster's Service, and its machines have the finalizer.
    if stated.is_none() && !machine.has_finalizer(finalizer::MACHINE) {
        stated = parent.and_then(|(parent, _)| cluster_namespace(parent, secret.as_ref()));
    }
    Location::of(machine, secret, stated)
}

/// The Secret and namespace that an object has recorded, if it has both.
pub fn locate_recorded(object: &impl Meta) -> Option<(Key, &str)> {
    recorded_secret(object).zip(object.annotation(annotation::INFRA_NAMESPACE))
}

/// Whether a machine has its place, so that its failure domain no longer moves it.
pub fn is_placed(machine: &impl Meta, spec: &KubevirtMachineSpec) -> bool {
    machine.has_finalizer(finalizer::MACHINE)
        || spec.is_provisioned_as(machine.name())
        || machine.annotation(annotation::INFRA_NAMESPACE).is_some()
}

/// The infra namespace that a KubevirtCluster has recorded, if it uses these credentials.
pub fn cluster_namespace<'a>(cluster: &'a impl Meta, secret: Option<&Key>) -> Option<&'a str> {
    if recorded_secret(cluster).as_ref() != secret {
        return None;
    }
    cluster.annotation(annotation::INFRA_NAMESPACE)
}

/// The infra Secret: the one referred to, else the one recorded, so that clean-up outlives a
/// KubevirtCluster. `None` means the management cluster.
pub fn secret(object: &impl Meta, references: [Option<&ObjectReference>; 2]) -> Option<Key> {
    references
        .into_iter()
        .find_map(|reference| named_secret(object, reference))
        .or_else(|| recorded_secret(object))
}

pub fn named_secret(object: &impl Meta, reference: Option<&ObjectReference>) -> Option<Key> {
    let namespace = non_empty(reference?.namespace.as_deref()).unwrap_or(object.ns());
    Some(Key::new(namespace, non_empty(reference?.name.as_deref())?))
}

pub fn recorded_secret(object: &impl Meta) -> Option<Key> {
    let recorded = object.annotation(annotation::INFRA_SECRET)?;
    let (namespace, name) = recorded.split_once('/').unwrap_or((object.ns(), recorded));
    Some(Key::new(namespace, name))
}

/// The recorded namespace, else the template's, else the credentials' own.
pub fn namespace<'a>(object: &'a impl Meta, from_template: Option<&'a str>, default: &'a str) -> &'a str {
    object
        .annotation(annotation::INFRA_NAMESPACE)
        .or(non_empty(from_template))
        .unwrap_or(default)
}

fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use capkv_api::cluster::KubevirtCluster;
    use capkv_api::machine::KubevirtMachine;
    use serde_json::{Value, json};

    use super::*;

    fn object<K: serde::de::DeserializeOwned>(mut fields: Value) -> K {
        (fields["metadata"]["namespace"], fields["metadata"]["name"]) = ("n".into(), "m".into());
        serde_json::from_value(fields).unwrap()
    }

    #[test]
    fn a_failure_domain_moves_only_a_machine_that_has_no_place_yet() {
        let parent: KubevirtCluster = object(json!({
            "metadata": { "annotations": { annotation::INFRA_SECRET: "home", annotation::INFRA_NAMESPACE: "vms" } },
            "spec": { "infraClusterSecretRef": { "name": "home" } },
        }));
        let far =
            serde_json::from_value(json!({ "name": "far", "infraClusterSecretRef": { "name": "far" } }))
                .unwrap();
        let stated = json!({ "virtualMachineTemplate": { "metadata": { "namespace": "stated" } } });
        for (machine, domain, secret, namespace) in [
            (json!({}), None, "home", Some("vms")),
            (json!({ "spec": stated }), None, "home", Some("stated")),
            (json!({}), Some(&far), "far", None),
            (
                json!({ "metadata": { "finalizers": [finalizer::MACHINE] } }),
                Some(&far),
                "home",
                None,
            ),
            (
                json!({ "spec": { "providerID": "kubevirt://m" } }),
                Some(&far),
                "home",
                Some("vms"),
            ),
        ] {
            let machine: KubevirtMachine = object(machine);
            let found = locate_machine(&machine, &machine.spec, Some((&parent, &parent.spec)), domain);
            let expected = Location {
                secret: Some(Key::new("n", secret)),
                namespace: namespace.map(Into::into),
            };
            assert_eq!(found, expected, "{machine:?}");
        }
    }

    #[test]
    fn only_a_valid_namespace_resolves_and_only_the_flag_lifts_a_refusal() {
        let at = |namespace: &str| Location {
            secret: None,
            namespace: Some(namespace.into()),
        };
        for (namespace, allow_cross_namespace, is_refused) in [
            ("n", false, Some(false)),
            ("other", false, Some(true)),
            ("other", true, Some(false)),
            ("a/b", true, None),
        ] {
            let target = at(namespace).resolve("n", None, allow_cross_namespace);
            assert_eq!(
                target.map(|target| target.refusal.is_some()),
                is_refused,
                "{namespace}"
            );
        }
    }
}
