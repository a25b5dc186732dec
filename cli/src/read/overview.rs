//! What the list of clusters reads. It asks no tenant, and makes few requests however many clusters there are.

use std::collections::{BTreeMap, BTreeSet};

use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::{Meta, Present};
use capkv_api::names::label;
use capkv_api::resource;
use capkv_runtime::client::{Key, Kind, Role};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use serde::Deserialize;

use super::inventory::cluster_location;
use super::kinds::{Cluster, KubevirtCluster, Status, Versioned};
use super::programs::Programs;
use super::reader::{Reader, Seen};
use super::storage::InfraStorage;
use super::survey::CLUSTERS_AT_ONCE;

resource! {
    /// A KubevirtMachine, read for its status.
    MachineStatus(Present, Status) in "infrastructure.cluster.x-k8s.io", "v1alpha1", "kubevirtmachines"
}

resource! {
    KubeadmControlPlane(Versioned) in "controlplane.cluster.x-k8s.io", "v1beta2", "kubeadmcontrolplanes"
}

resource! {
    MachineDeployment(PoolSpec) in "cluster.x-k8s.io", "v1beta2", "machinedeployments"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolSpec {
    cluster_name: String,
    template: PoolTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct PoolTemplate {
    spec: Versioned,
}

pub struct Overview {
    /// Those on KubeVirt, in the order of their namespaces and names.
    pub clusters: Vec<Entry>,
    pub programs: Programs,
}

#[derive(Default)]
pub struct Entry {
    pub cluster: Cluster,
    pub object: Option<KubevirtCluster>,
    /// Of Kubernetes, as it is asked for. Empty if that is not known.
    pub version: String,
    pub machines: Vec<MachineStatus>,
    /// `None` if they could not be read, and likewise below.
    pub mirrors: Option<Vec<Service>>,
    pub volumes: Option<Vec<DataVolume>>,
}

/// What one infra namespace holds, or all of them.
struct Holdings {
    mirrors: Seen<Vec<Service>>,
    storage: InfraStorage,
}

impl Overview {
    /// An empty namespace means all of them.
    pub async fn read(reader: &Reader, namespace: &str) -> Seen<Self> {
        let (clusters, objects, machines, programs, here) = tokio::join!(
            reader.list::<Cluster>(namespace, ""),
            reader.list::<KubevirtCluster>(namespace, ""),
            reader.list_cached::<MachineStatus>(namespace),
            Programs::read(reader, namespace),
            Holdings::read(reader, namespace),
        );
        let mut objects: BTreeMap<_, _> = objects?
            .into_iter()
            .map(|object| (Key::of(&object), object))
            .collect();
        let mut by_cluster = BTreeMap::<Key, Vec<MachineStatus>>::new();
        for machine in machines? {
            let cluster = Key::new(
                machine.ns(),
                machine.label(label::CLUSTER_NAME).unwrap_or_default(),
            );
            by_cluster.entry(cluster).or_default().push(machine);
        }
        let ours = clusters?
            .into_iter()
            .filter(|cluster| cluster.spec.infrastructure_ref.kind == "KubevirtCluster");
        let entry = |cluster: Cluster| Entry {
            object: objects.remove(&Key::new(cluster.ns(), &cluster.spec.infrastructure_ref.name)),
            version: cluster.spec.topology.version.clone(),
            machines: by_cluster.remove(&Key::of(&cluster)).unwrap_or_default(),
            cluster,
            ..Entry::default()
        };
        let mut clusters: Vec<_> = ours.map(entry).collect();
        clusters.sort_by_key(|entry| Key::of(&entry.cluster));
        add_versions(reader, namespace, &mut clusters).await;
        add_holdings(reader, (namespace, &here), &mut clusters).await;
        Ok(Self { clusters, programs })
    }
}

/// A cluster with no topology has its version in its control plane or, failing that, in a pool.
async fn add_versions(reader: &Reader, namespace: &str, entries: &mut [Entry]) {
    let mut versions = BTreeMap::new();
    for plane in if_lacking::<KubeadmControlPlane>(reader, namespace, entries).await {
        versions.insert(Key::of(&plane), plane.spec.version);
    }
    fill(entries, &versions, |cluster| &cluster.spec.control_plane_ref.name);
    versions.clear();
    for pool in if_lacking::<MachineDeployment>(reader, namespace, entries).await {
        versions.insert(
            Key::new(pool.ns(), &pool.spec.cluster_name),
            pool.spec.template.spec.version,
        );
    }
    fill(entries, &versions, Meta::name);
}

/// A version that cannot be read is shown as unknown.
async fn if_lacking<K: Kind>(reader: &Reader, namespace: &str, entries: &[Entry]) -> Vec<K> {
    if entries.iter().all(|entry| !entry.version.is_empty()) {
        return Vec::new();
    }
    reader.list(namespace, "").await.unwrap_or_default()
}

fn fill(entries: &mut [Entry], versions: &BTreeMap<Key, String>, name_of: fn(&Cluster) -> &str) {
    for entry in entries.iter_mut().filter(|entry| entry.version.is_empty()) {
        let key = Key::new(entry.cluster.ns(), name_of(&entry.cluster));
        entry.version = versions.get(&key).cloned().unwrap_or_default();
    }
}

/// `here` has been read already. All other places together get the time of one request, so that dead infra
/// clusters do not hold up the list.
async fn add_holdings(reader: &Reader, (scope, here): (&str, &Holdings), entries: &mut [Entry]) {
    let place_of = |entry: &Entry| {
        let location = cluster_location(entry.object.as_ref()?);
        Some((location.secret.clone(), location.namespace.clone(), location))
    };
    let is_here = |secret: &Option<Key>, namespace: &Option<String>| {
        secret.is_none() && (scope.is_empty() || namespace.as_deref() == Some(scope))
    };
    let mut visited = BTreeSet::new();
    let elsewhere = entries
        .iter()
        .filter_map(place_of)
        .filter(|(secret, namespace, _)| {
            !is_here(secret, namespace) && visited.insert((secret.clone(), namespace.clone()))
        });
    let visits = stream::iter(elsewhere).map(async |(secret, stated, location)| {
        let (reader, grant) = match &secret {
            None => (reader.clone(), None),
            Some(secret) => reader
                .follow(secret, Role::Infra)
                .await
                .ok()
                .map(|(reader, grant)| (reader, Some(grant)))?,
        };
        let namespace =
            Some(location.namespace_with(grant.as_ref()).to_owned()).filter(|name| !name.is_empty())?;
        let holdings = Holdings::read(&reader, &namespace).await;
        Some(((secret, stated), (namespace, holdings)))
    });
    let visits = visits
        .buffer_unordered(CLUSTERS_AT_ONCE)
        .take_until(tokio::time::sleep(reader.patience));
    let found: BTreeMap<_, _> = visits.filter_map(std::future::ready).collect().await;
    for entry in entries {
        match place_of(entry) {
            Some((secret, namespace, location)) if is_here(&secret, &namespace) => {
                here.give(entry, location.namespace_with(None))
            }
            Some((secret, namespace, _)) => {
                if let Some((namespace, holdings)) = found.get(&(secret, namespace)) {
                    holdings.give(entry, namespace);
                }
            }
            None => {}
        }
    }
}

impl Holdings {
    async fn read(reader: &Reader, namespace: &str) -> Self {
        // That leaves out the VMs' own disks.
        let unowned = format!("!{}", label::CREATED_BY);
        let (mirrors, volumes) = tokio::join!(
            reader.list(namespace, label::TENANT_SERVICE_NAME),
            reader.list_labelled_if_served(namespace, &unowned)
        );
        let storage = InfraStorage {
            volumes,
            instances: Vec::new(),
        };
        Self { mirrors, storage }
    }

    fn give(&self, entry: &mut Entry, namespace: &str) {
        let name = entry.cluster.name();
        let is_its =
            |mirror: &&Service| mirror.ns() == namespace && mirror.label(label::CLUSTER_NAME) == Some(name);
        entry.mirrors = self
            .mirrors
            .as_ref()
            .ok()
            .map(|all| all.iter().filter(is_its).cloned().collect());
        entry.volumes = entry
            .object
            .as_ref()
            .filter(|_| self.storage.volumes.is_ok())
            .map(|object| {
                let all = self.storage.volumes_of(object, name);
                all.into_iter()
                    .filter(|volume| volume.ns() == namespace)
                    .cloned()
                    .collect()
            });
    }
}
