//! The management cluster's objects, how they belong together, and where each keeps its infrastructure.

use std::collections::BTreeSet;
use std::fmt;

use capkv_api::capi::{self, MachineDeployment};
use capkv_api::cluster::DomainSpec;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Key;
use capkv_runtime::infra::{self, Location};

use super::kinds::{Cluster, KubevirtCluster, KubevirtMachine, Machine};
use super::reader::{Reader, Seen};

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub clusters: Vec<Cluster>,
    pub machines: Vec<Machine>,
    pub pools: Vec<MachineDeployment>,
    pub kubevirt_clusters: Vec<KubevirtCluster>,
    pub kubevirt_machines: Vec<KubevirtMachine>,
}

/// One namespace of one infra cluster or, with no namespace, all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InfraTarget {
    pub secret: Option<Key>,
    pub namespace: String,
}

impl InfraTarget {
    pub fn cluster(&self) -> String {
        self.secret.as_ref().map_or("this cluster".into(), |secret| {
            format!("the cluster of Secret {secret}")
        })
    }
}

impl fmt::Display for InfraTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.cluster()),
            namespace => write!(f, "namespace {namespace} of {}", self.cluster()),
        }
    }
}

impl Inventory {
    /// An empty namespace means all of them.
    pub async fn read(reader: &Reader, namespace: &str) -> Seen<Self> {
        let (clusters, machines, pools, kubevirt_clusters, kubevirt_machines) = tokio::try_join!(
            reader.list_if_served(namespace),
            reader.list_if_served(namespace),
            reader.list_if_served(namespace),
            reader.list_if_served(namespace),
            reader.list_if_served(namespace),
        )?;
        Ok(Self {
            clusters,
            machines,
            pools,
            kubevirt_clusters,
            kubevirt_machines,
        })
    }

    /// The part of one namespace's inventory that belongs to this Cluster.
    pub fn of_cluster(&self, cluster: &Cluster) -> Self {
        let name = cluster.name();
        let is_member = |machine: &&KubevirtMachine| self.cluster_name(machine) == Some(name);
        Self {
            clusters: vec![cluster.clone()],
            machines: self
                .machines
                .iter()
                .filter(|machine| machine.spec.cluster_name == name)
                .cloned()
                .collect(),
            pools: self
                .pools
                .iter()
                .filter(|pool| pool.spec.cluster_name == name)
                .cloned()
                .collect(),
            kubevirt_clusters: self.infrastructure(cluster).into_iter().cloned().collect(),
            kubevirt_machines: self.kubevirt_machines.iter().filter(is_member).cloned().collect(),
        }
    }

    pub fn infrastructure(&self, cluster: &Cluster) -> Option<&KubevirtCluster> {
        let reference =
            Some(&cluster.spec.infrastructure_ref).filter(|reference| reference.kind == "KubevirtCluster")?;
        find(&self.kubevirt_clusters, cluster.ns(), &reference.name)
    }

    pub fn infrastructure_of(&self, namespace: &str, cluster: &str) -> Option<&KubevirtCluster> {
        match find(&self.clusters, namespace, cluster) {
            Some(cluster) => self.infrastructure(cluster),
            // A Cluster API older than ours shows no Clusters.
            None => {
                let mut all = self.kubevirt_clusters.iter();
                all.find(|object| {
                    object.ns() == namespace && capi::owner(*object, "Cluster") == Some(cluster)
                })
            }
        }
    }

    pub fn owner(&self, machine: &KubevirtMachine) -> Option<&Machine> {
        self.machines.iter().find(|owner| {
            let reference = &owner.spec.infrastructure_ref;
            reference.name == machine.name()
                && reference.kind == "KubevirtMachine"
                && owner.ns() == machine.ns()
        })
    }

    pub fn cluster_name<'a>(&'a self, machine: &'a KubevirtMachine) -> Option<&'a str> {
        self.owner(machine)
            .map(|owner| owner.spec.cluster_name.as_str())
            .or(machine.label(label::CLUSTER_NAME))
    }

    pub fn parent(&self, machine: &KubevirtMachine) -> Option<&KubevirtCluster> {
        self.infrastructure_of(machine.ns(), self.cluster_name(machine)?)
    }

    pub fn domain(&self, machine: &KubevirtMachine) -> Option<&DomainSpec> {
        let reported = machine
            .status
            .as_ref()
            .map(|status| &status.failure_domain)
            .filter(|domain| !domain.is_empty());
        self.parent(machine)?
            .domain(reported.or_else(|| Some(&self.owner(machine)?.spec.failure_domain))?)
    }

    /// As the provider chooses it.
    pub fn machine_location(&self, machine: &KubevirtMachine) -> Location {
        let parent = self.parent(machine);
        let domain = parent
            .zip(self.owner(machine))
            .and_then(|(parent, owner)| parent.domain(&owner.spec.failure_domain));
        infra::locate_machine(
            machine,
            &machine.spec,
            parent.map(|parent| (parent, &parent.spec)),
            domain,
        )
    }

    /// Every location that is in use, or that a failure domain offers.
    pub fn locations(&self) -> Vec<Location> {
        let clusters = self.kubevirt_clusters.iter().flat_map(|cluster| {
            let domains = cluster
                .spec
                .failure_domains()
                .iter()
                .map(|domain| domain_location(cluster, domain));
            domains.chain([cluster_location(cluster)])
        });
        clusters
            .chain(
                self.kubevirt_machines
                    .iter()
                    .map(|machine| self.machine_location(machine)),
            )
            .collect()
    }

    pub fn namespaces(&self) -> BTreeSet<&str> {
        self.kubevirt_clusters.iter().map(Meta::ns).collect()
    }
}

pub fn cluster_location(cluster: &KubevirtCluster) -> Location {
    infra::locate_cluster(cluster, &cluster.spec)
}

pub fn domain_location(cluster: &KubevirtCluster, domain: &DomainSpec) -> Location {
    infra::locate_domain(cluster, &cluster.spec, domain)
}

pub fn template_namespace(machine: &KubevirtMachine) -> Option<&str> {
    machine
        .spec
        .vm_metadata()?
        .namespace
        .as_deref()
        .filter(|namespace| !namespace.is_empty())
}

pub fn find<'a, K: Meta>(objects: &'a [K], namespace: &str, name: &str) -> Option<&'a K> {
    objects
        .iter()
        .find(|object| object.name() == name && object.ns() == namespace)
}

pub fn recorded_namespace(object: &impl Meta) -> Option<&str> {
    object.annotation(annotation::INFRA_NAMESPACE)
}

#[cfg(test)]
mod tests {
    use capkv_api::names::finalizer;
    use serde_json::json;

    use super::*;
    use crate::read::kinds::object;

    #[test]
    fn a_machine_is_sought_where_the_provider_would_seek_it() {
        let recorded = |secret: Option<&str>, namespace| {
            let mut annotations = json!({ annotation::INFRA_NAMESPACE: namespace });
            secret.inspect(|secret| annotations[annotation::INFRA_SECRET] = json!(secret));
            json!({ "annotations": annotations })
        };
        let domains = json!([{ "name": "far", "infraClusterSecretRef": { "name": "far" } }]);
        let parent = json!({
            "metadata": recorded(Some("home"), "vms"),
            "spec": { "infraClusterSecretRef": { "name": "home" }, "failureDomains": domains },
        });
        let reference = |kind, name| json!({ "kind": kind, "name": name });
        let mut of_domain = recorded(Some("x/old"), "there");
        of_domain["annotations"][annotation::DOMAIN_CREDENTIALS] = json!("");
        let spec = json!({ "infraClusterSecretRef": { "name": "new" } });
        let repointed = json!({ "metadata": recorded(Some("old"), "there"), "spec": spec });
        assert_eq!(
            cluster_location(&object("n/k", repointed.clone())),
            Location {
                secret: Some(Key::new("n", "new")),
                namespace: Some("there".into())
            }
        );
        for (domain, machine, secret, namespace) in [
            ("", json!({}), Some("n/home"), Some("vms")),
            (
                "far",
                json!({ "metadata": { "finalizers": [finalizer::MACHINE] } }),
                Some("n/home"),
                None,
            ),
            ("far", json!({}), Some("n/far"), None),
            (
                "far",
                json!({ "metadata": of_domain }),
                Some("x/old"),
                Some("there"),
            ),
            (
                "far",
                json!({ "metadata": recorded(Some("old"), "there") }),
                Some("n/home"),
                Some("there"),
            ),
            (
                "",
                json!({ "metadata": recorded(None, "here") }),
                Some("n/home"),
                Some("here"),
            ),
            ("", repointed.clone(), Some("n/new"), Some("there")),
        ] {
            let owner = json!({ "clusterName": "c", "failureDomain": domain, "infrastructureRef": reference("KubevirtMachine", "m") });
            let cluster = json!({ "infrastructureRef": reference("KubevirtCluster", "k") });
            let inventory = Inventory {
                clusters: vec![object("n/c", json!({ "spec": cluster }))],
                machines: vec![object("n/owner", json!({ "spec": owner }))],
                kubevirt_clusters: vec![object("n/k", parent.clone())],
                ..Inventory::default()
            };
            let location = inventory.machine_location(&object("n/m", machine.clone()));
            let found = location.secret.map(|secret| secret.to_string());
            assert_eq!(
                (found.as_deref(), location.namespace.as_deref()),
                (secret, namespace),
                "{machine}"
            );
        }
    }
}
