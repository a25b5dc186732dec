//! What the infra and tenant clusters hold for an inventory. One that does not answer leaves only its own
//! part unknown.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use capkv_api::cluster::DomainSpec;
use capkv_api::control_plane::API_SERVER_SLICES;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_dns_label, label};
use capkv_runtime::client::{Key, Kind, Role};
use capkv_runtime::infra::Grant;
use capkv_runtime::infra::Location;
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, LoadBalancerIngress, Node, Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::inventory::{InfraTarget, Inventory, cluster_location, domain_location};
use super::kinds::{Cluster, KubevirtCluster, KubevirtMachine};
use super::programs::Programs;
use super::reader::{Obstacle, Reader, Seen, known};
use super::rights::{self, Right};
use super::storage::{InfraStorage, TenantStorage};

/// Each takes several connections, and a process may have few files open.
pub const CLUSTERS_AT_ONCE: usize = 24;
const HOSTS_AT_ONCE: usize = 8;
/// A tenant can make any number of them.
const MAX_EVENT_NAMESPACES: usize = 10;

#[derive(Default)]
pub struct Survey {
    pub inventory: Inventory,
    /// By infra Secret, for those that could be read.
    pub grants: BTreeMap<Key, Grant>,
    pub sites: BTreeMap<InfraTarget, Result<InfraSnapshot, Obstacle>>,
    /// By Cluster.
    pub tenants: BTreeMap<Key, Result<TenantSnapshot, Obstacle>>,
    pub programs: Programs,
    /// By Cluster, the rights that its CCM lacks beside the VMs.
    pub lacking_by_ccm: BTreeMap<Key, Seen<Vec<Right>>>,
}

/// The way to each infra cluster that answered.
pub type Readers = BTreeMap<Option<Key>, Reader>;

pub struct InfraSnapshot {
    /// As the provider would record it, if that can be known.
    pub identity: Option<String>,
    pub server: String,
    pub vms: Seen<Vec<VirtualMachine>>,
    /// False if the credentials may not list VMs, so that only the machines' own were read.
    pub has_every_vm: bool,
    pub vmis: Seen<Vec<VirtualMachineInstance>>,
    /// By name, those that the machines' instances are on.
    pub hosts: BTreeMap<String, Seen<Option<Node>>>,
    pub services: Seen<Vec<Service>>,
    pub slices: Seen<Vec<EndpointSlice>>,
    pub storage: InfraStorage,
}

pub struct TenantSnapshot {
    pub server: String,
    pub uid: Option<String>,
    pub nodes: Seen<Vec<Node>>,
    /// The addresses that it lists for its own API servers.
    pub api_servers: Vec<IpAddr>,
    /// Those of type LoadBalancer.
    pub services: Seen<Vec<Service>>,
    /// Warnings about Services that have no address, oldest first.
    pub warnings: Vec<Event>,
    pub storage: TenantStorage,
    /// How long ago a CCM last renewed its lease.
    pub ccm_lease_age: Seen<Option<SignedDuration>>,
}

impl Survey {
    /// `extra` are places to look in, beyond those that the inventory names.
    pub async fn take(management: &Reader, inventory: Inventory, extra: Vec<Location>) -> (Self, Readers) {
        let locations = [inventory.locations(), extra].concat();
        let ours = inventory
            .clusters
            .iter()
            .filter(|cluster| inventory.infrastructure(cluster).is_some());
        let tenants = stream::iter(ours.map(Key::of).collect::<Vec<_>>())
            .map(async |cluster| (cluster.clone(), TenantSnapshot::read(management, &cluster).await))
            .buffer_unordered(CLUSTERS_AT_ONCE)
            .collect();
        let programs = match Vec::from_iter(inventory.namespaces())[..] {
            [] => Programs::default(),
            [only] => Programs::read(management, only).await,
            _ => Programs::read(management, "").await,
        };
        let mut survey = Self {
            inventory,
            programs,
            ..Self::default()
        };
        let readers = survey.visit(management, &locations).await;
        survey.lacking_by_ccm = survey.review_ccms(&readers).await;
        // Last, so that the Service of a new mirror is seen too.
        survey.tenants = tenants.await;
        (survey, readers)
    }

    async fn visit(&mut self, management: &Reader, locations: &[Location]) -> Readers {
        let secrets: BTreeSet<_> = locations
            .iter()
            .filter_map(|location| location.secret.as_ref())
            .collect();
        let mut follows = stream::iter(secrets)
            .map(async |secret| (secret, management.follow(secret, Role::Infra).await))
            .buffer_unordered(CLUSTERS_AT_ONCE);
        let mut ways = BTreeMap::from([(None, Ok(management.clone()))]);
        while let Some((secret, followed)) = follows.next().await {
            self.grants
                .extend(followed.iter().map(|(_, grant)| (secret.clone(), grant.clone())));
            ways.insert(Some(secret.clone()), followed.map(|(reader, _)| reader));
        }

        let mut machines: BTreeMap<_, Vec<&str>> = locations
            .iter()
            .map(|location| (self.place(location), vec![]))
            .collect();
        for machine in &self.inventory.kubevirt_machines {
            machines
                .entry(self.machine_place(machine))
                .or_default()
                .push(machine.name());
        }
        let visits = machines.iter().filter_map(|(place, machines)| {
            let way = ways.get(&place.secret)?.clone();
            Some(async move {
                (
                    place.clone(),
                    async { InfraSnapshot::read(&way?, place, machines).await }.await,
                )
            })
        });
        self.sites = stream::iter(visits)
            .buffer_unordered(CLUSTERS_AT_ONCE)
            .collect()
            .await;
        let answered = |secret: &_| {
            self.sites
                .iter()
                .any(|(place, site)| place.secret == *secret && site.is_ok())
        };
        ways.into_iter()
            .filter(|(secret, _)| answered(secret))
            .filter_map(|(secret, way)| Some((secret, way.ok()?)))
            .collect()
    }

    /// A CCM uses its cluster's infra Secret or, if there is none, its own account.
    async fn review_ccms(&self, readers: &Readers) -> BTreeMap<Key, Seen<Vec<Right>>> {
        let wanted = &rights::spell_out(&rights::ccm_rules().unwrap_or_default());
        let reviews = self.inventory.clusters.iter().filter_map(|cluster| {
            let (ccm, home) = (
                self.programs.ccm_of(cluster)?,
                self.home(self.inventory.infrastructure(cluster)?),
            );
            let reader = readers.get(&home.secret)?;
            let account =
                Some(ccm.spec.template.spec.service_account_name.as_str()).filter(|name| !name.is_empty());
            let account = home
                .secret
                .is_none()
                .then(|| Key::new(ccm.ns(), account.unwrap_or("default")));
            Some(async move {
                (
                    Key::of(cluster),
                    reader
                        .lacking(wanted.clone(), &home.namespace, account.as_ref())
                        .await,
                )
            })
        });
        stream::iter(reviews)
            .buffer_unordered(CLUSTERS_AT_ONCE)
            .collect()
            .await
    }

    pub fn place(&self, location: &Location) -> InfraTarget {
        let namespace = location.namespace_with(self.grant(location.secret.as_ref()));
        InfraTarget {
            secret: location.secret.clone(),
            namespace: namespace.into(),
        }
    }

    pub fn machine_place(&self, machine: &KubevirtMachine) -> InfraTarget {
        self.place(&self.inventory.machine_location(machine))
    }

    /// Where the cluster's Service and mirrors are.
    pub fn home(&self, cluster: &KubevirtCluster) -> InfraTarget {
        self.place(&cluster_location(cluster))
    }

    /// Whether KubeStellar takes the VMs from there, so that none runs there.
    pub fn only_delivers(&self, place: &InfraTarget) -> bool {
        self.domains_in(place).any(|domain| domain.kube_stellar.is_some())
    }

    /// A place that only failure domains use has no Services of ours.
    pub fn holds_services(&self, place: &InfraTarget) -> bool {
        place.secret.is_none()
            || self.domains_in(place).next().is_none()
            || self
                .inventory
                .kubevirt_clusters
                .iter()
                .any(|cluster| self.home(cluster) == *place)
    }

    fn domains_in(&self, place: &InfraTarget) -> impl Iterator<Item = &DomainSpec> {
        self.inventory.kubevirt_clusters.iter().flat_map(move |cluster| {
            let domains = cluster.spec.failure_domains().iter();
            domains.filter(move |domain| domain_location(cluster, domain).secret == place.secret)
        })
    }

    pub fn grant(&self, secret: Option<&Key>) -> Option<&Grant> {
        self.grants.get(secret?)
    }

    pub fn site(&self, place: &InfraTarget) -> Result<&InfraSnapshot, Obstacle> {
        looked_up(self.sites.get(place))
    }

    pub fn tenant(&self, cluster: &Cluster) -> Result<&TenantSnapshot, Obstacle> {
        looked_up(self.tenants.get(&Key::of(cluster)))
    }
}

fn looked_up<T>(entry: Option<&Result<T, Obstacle>>) -> Result<&T, Obstacle> {
    entry
        .ok_or_else(|| Obstacle::Unreadable("It was not looked at".into()))?
        .as_ref()
        .map_err(Clone::clone)
}

impl InfraSnapshot {
    async fn read(reader: &Reader, place: &InfraTarget, machines: &[&str]) -> Result<Self, Obstacle> {
        let (namespace, server) = (place.namespace.as_str(), reader.client.server().to_owned());
        let is_everywhere = namespace.is_empty() && place.secret.is_none();
        if !is_everywhere && !is_dns_label(namespace) {
            return Err(Obstacle::InvalidNamespace(namespace.into()));
        }
        let identity = reader
            .cluster_uid()
            .await?
            .or(place.secret.as_ref().map(|_| server.clone()));
        let ((vms, has_every_vm), (vmis, _), services, slices, storage) = tokio::join!(
            list_or_get(reader, namespace, machines),
            list_or_get::<VirtualMachineInstance>(reader, namespace, machines),
            reader.list(namespace, ""),
            reader.list(namespace, label::SLICE_SERVICE),
            InfraStorage::read(reader, namespace),
        );
        let ours = known(&vmis).iter().filter(|vmi| machines.contains(&vmi.name()));
        let hosts = stream::iter(ours.filter_map(|vmi| vmi.host()).collect::<BTreeSet<_>>())
            .map(async |host| (host.to_owned(), reader.get(&Key::new("", host)).await))
            .buffer_unordered(HOSTS_AT_ONCE)
            .collect()
            .await;
        Ok(Self {
            identity,
            server,
            vms,
            has_every_vm,
            vmis,
            hosts,
            services,
            slices,
            storage,
        })
    }

    /// The infra cluster that an object was made in, if it is not this one.
    pub fn other_cluster<'a>(&self, object: &'a impl Meta) -> Option<&'a str> {
        let identity = self.identity.as_deref()?;
        object
            .annotation(annotation::INFRA_CLUSTER)
            .filter(|recorded| *recorded != identity && !recorded.starts_with(names::KNOWN_BY_ACCOUNT))
    }
}

/// Also returns whether that is all of them.
async fn list_or_get<K: Kind>(reader: &Reader, namespace: &str, names: &[&str]) -> (Seen<Vec<K>>, bool) {
    match reader.list(namespace, "").await {
        Err(error) if error.is_forbidden() && !names.is_empty() => {
            let gets = names
                .iter()
                .map(async |name| reader.get::<K>(&Key::new(namespace, name)).await);
            (
                try_join_all(gets)
                    .await
                    .map(|found| found.into_iter().flatten().collect()),
                false,
            )
        }
        listed => (listed, true),
    }
}

impl TenantSnapshot {
    async fn read(management: &Reader, cluster: &Key) -> Result<Self, Obstacle> {
        let secret = Key::new(&cluster.namespace, &names::kubeconfig_secret(&cluster.name));
        let (reader, _) = management.follow(&secret, Role::Tenant).await?;
        let uid = reader.cluster_uid().await?;
        let lease = Key::new("kube-system", "cloud-controller-manager");
        let (nodes, mut services, slices, storage, lease) = tokio::join!(
            reader.list("", ""),
            reader.list::<Service>("", ""),
            reader.list::<capkv_api::slice::EndpointSlice>("default", API_SERVER_SLICES),
            TenantStorage::read(&reader),
            reader.get::<Lease>(&lease),
        );
        let api_servers = known(&slices)
            .iter()
            .flat_map(|slice| slice.addresses())
            .collect();
        services.iter_mut().for_each(|all| all.retain(is_load_balancer));

        let pending = services
            .iter()
            .flatten()
            .filter(|service| ingress(service).is_empty());
        let namespaces: BTreeSet<_> = pending.map(Meta::ns).collect();
        let lists = namespaces
            .into_iter()
            .take(MAX_EVENT_NAMESPACES)
            .map(|namespace| reader.list::<Event>(namespace, ""));
        // They only explain a wait, so it is no loss if they cannot be read.
        let events = join_all(lists).await.into_iter().flatten().flatten();
        let mut warnings: Vec<_> = events
            .filter(|event| event.type_.as_deref() == Some("Warning"))
            .collect();
        warnings.sort_by_key(|event| {
            event
                .last_timestamp
                .clone()
                .or(event.metadata.creation_timestamp.clone())
        });
        Ok(Self {
            server: reader.client.server().into(),
            uid,
            nodes,
            api_servers,
            services,
            warnings,
            storage,
            ccm_lease_age: lease
                .map(|lease| Some(Timestamp::now().duration_since(lease?.spec?.renew_time?.0))),
        })
    }

    /// The Go CCM's mirrors are known by their name, and ours by their labels.
    pub fn is_mirror_of(&self, mirror: &Service, service: &Service) -> bool {
        mirror.label(label::TENANT_SERVICE_NAME) == Some(service.name())
            && mirror.label(label::TENANT_SERVICE_NAMESPACE) == Some(service.ns())
            && match mirror.label(label::TENANT_UID) {
                Some(stamp) => self.uid.as_deref() == Some(stamp),
                None => mirror.name() == names::mirror(service.unique_id()),
            }
    }
}

pub fn owns(machine: &KubevirtMachine, object: &impl Meta) -> bool {
    let owner = [label::MACHINE_NAMESPACE, label::MACHINE_NAME].map(|key| object.label(key));
    owner == [Some(machine.ns()), Some(machine.name())]
}

pub fn is_mirror(service: &Service) -> bool {
    service.label(label::TENANT_SERVICE_NAME).is_some()
}

pub fn is_load_balancer(service: &Service) -> bool {
    matches!(&service.spec, Some(ServiceSpec { type_: Some(kind), .. }) if kind == "LoadBalancer")
}

/// A load balancer's addresses and hostnames.
pub fn ingress(service: &Service) -> Vec<&str> {
    let entries = service
        .status
        .iter()
        .flat_map(|status| &status.load_balancer)
        .flat_map(|balancer| &balancer.ingress)
        .flatten();
    entries
        .filter_map(|LoadBalancerIngress { ip, hostname, .. }| ip.as_deref().or(hostname.as_deref()))
        .collect()
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::read::kinds::object;

    pub fn here() -> InfraTarget {
        InfraTarget {
            secret: None,
            namespace: "n".into(),
        }
    }

    pub fn vm_labels(namespace: &str, machine: &str) -> Value {
        json!({ label::CLUSTER_NAME: "c", label::MACHINE_NAMESPACE: namespace, label::MACHINE_NAME: machine })
    }

    pub fn conditions(kind: &str, status: &str, reason: &str) -> Value {
        json!({ "conditions": [{ "type": kind, "status": status, "reason": reason, "message": "Do this" }] })
    }

    /// The ready cluster `n/c` with one machine `m`, all in the management cluster.
    pub fn healthy() -> Survey {
        let reference = |kind, name| json!({ "kind": kind, "name": name });
        let ready = json!({ "status": conditions("Ready", "True", "Ready") });
        let cluster = json!({
            "spec": { "infrastructureRef": reference("KubevirtCluster", "c") },
            "status": { "initialization": { "controlPlaneInitialized": true } },
        });
        let owner = json!({ "clusterName": "c", "infrastructureRef": reference("KubevirtMachine", "m") });
        let inventory = Inventory {
            clusters: vec![object("n/c", cluster)],
            machines: vec![object("n/m", json!({ "spec": owner }))],
            pools: vec![],
            kubevirt_clusters: vec![object("n/c", ready.clone())],
            kubevirt_machines: vec![object("n/m", ready.clone())],
        };
        let metadata = json!({ "labels": vm_labels("n", "m") });
        let (mut vm, mut vmi) = (ready.clone(), ready.clone());
        (vm["metadata"], vm["status"]["printableStatus"]) = (metadata.clone(), json!("Running"));
        (vmi["metadata"], vmi["status"]["phase"], vmi["status"]["nodeName"]) =
            (metadata, json!("Running"), json!("h"));
        let site = InfraSnapshot {
            identity: Some("infra".into()),
            server: "https://infra".into(),
            vms: Ok(vec![object("n/m", vm)]),
            has_every_vm: true,
            vmis: Ok(vec![object("n/m", vmi)]),
            hosts: [("h".into(), Ok(Some(object("h", ready.clone()))))].into(),
            services: Ok(vec![]),
            slices: Ok(vec![]),
            storage: InfraStorage {
                volumes: Ok(vec![]),
                instances: vec![],
            },
        };
        let tenant = TenantSnapshot {
            server: "https://tenant".into(),
            uid: Some("t".into()),
            nodes: Ok(vec![object("m", ready)]),
            services: Ok(vec![]),
            api_servers: vec![],
            warnings: vec![],
            ccm_lease_age: Ok(None),
            storage: TenantStorage {
                classes: Ok(vec![]),
                volumes: Ok(vec![]),
            },
        };
        let (sites, tenants) = (
            [(here(), Ok(site))].into(),
            [(Key::new("n", "c"), Ok(tenant))].into(),
        );
        Survey {
            inventory,
            sites,
            tenants,
            ..Survey::default()
        }
    }

    impl Survey {
        pub fn only_site(&mut self) -> &mut InfraSnapshot {
            self.sites.values_mut().flatten().next().unwrap()
        }

        pub fn only_tenant(&mut self) -> &mut TenantSnapshot {
            self.tenants.values_mut().flatten().next().unwrap()
        }

        pub fn lose_tenant(&mut self) {
            self.tenants
                .insert(Key::new("n", "c"), Err(Obstacle::Unreachable("no route".into())));
        }
    }
}
