//! One cluster that the provider talks to, and its watches there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::addresses::PROVIDED_NODE_IP;
use capkv_api::control_plane::API_SERVER_SLICES;
use capkv_api::departure::BRIDGE_MIGRATION;
use capkv_api::instancetype::{VirtualMachineClusterInstancetype, VirtualMachineInstancetype};
use capkv_api::kubestellar::Binding;
use capkv_api::kubevirt::{
    DataVolume, VirtualMachine, VirtualMachineInstance, VirtualMachineInstanceMigration,
};
use capkv_api::meta::{Meta, keep_annotations, keep_labels};
use capkv_api::names::{annotation, label};
use capkv_api::node::Node;
use capkv_api::slice::EndpointSlice;
use capkv_api::workload::{Namespace, Pod};
use capkv_runtime::client::{self, Client, Key, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::{Pass, Shared};
use k8s_openapi::api::core::v1::{Event, Service, ServiceSpec};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub const SLICE_MANAGER: &str = "capkv-provider";
const CONTROL_PLANE_NODE: &str = "node-role.kubernetes.io/control-plane";
const STATIC_POD: &str = "kubernetes.io/config.mirror";
/// For each cache of a tenant's objects: more than the 5,000 Nodes that Kubernetes supports take.
const TENANT_BUDGET: Option<usize> = Some(16 * 1024 * 1024);
/// Events only explain a wait, so it is no great loss if some do not fit.
const EVENT_BUDGET: Option<usize> = Some(4 * 1024 * 1024);

/// A namespace, or all of them.
type Scope = Option<String>;

/// Each watch starts when a pass first asks for it, and ends when no pass uses it.
pub struct Connection {
    pub client: Client,
    uid: OnceCell<Option<String>>,
    account: OnceCell<Option<String>>,
    silent_since: Mutex<Option<Instant>>,
    watches: Watches,
}

#[derive(Default)]
struct Watches {
    bindings: Shared<(), Cache<Binding>>,
    instancetypes: Shared<String, Cache<VirtualMachineInstancetype>>,
    cluster_instancetypes: Shared<(), Cache<VirtualMachineClusterInstancetype>>,
    slices: Shared<String, Cache<EndpointSlice>>,
    vms: Shared<Scope, Cache<VirtualMachine>>,
    vmis: Shared<Scope, Cache<VirtualMachineInstance>>,
    migrations: Shared<String, Cache<VirtualMachineInstanceMigration>>,
    data_volumes: Shared<String, Cache<DataVolume>>,
    cached_images: Shared<String, Cache<DataVolume>>,
    sync_failures: Shared<String, Cache<Event>>,
    services: Shared<Scope, Cache<Service>>,
    network_policies: Shared<Scope, Cache<NetworkPolicy>>,
    api_servers: Shared<(), Cache<EndpointSlice>>,
    namespaces: Shared<(), Cache<Namespace>>,
    nodes: Shared<(), Cache<Node>>,
    pods: Shared<String, Cache<Pod>>,
}

impl Connection {
    pub fn new(client: Client) -> Arc<Self> {
        Arc::new(Self {
            client,
            uid: OnceCell::new(),
            account: OnceCell::new(),
            silent_since: Mutex::default(),
            watches: Watches::default(),
        })
    }

    /// Returns for how long the cluster has not answered.
    pub fn note_silence(&self) -> Duration {
        self.silent_since
            .lock()
            .get_or_insert_with(Instant::now)
            .elapsed()
    }

    pub fn note_answer(&self) {
        *self.silent_since.lock() = None;
    }

    /// The cluster's UID, or `None` if the credentials may not read it.
    pub async fn uid(&self) -> client::Result<Option<&str>> {
        let read = async || match self.client.cluster_uid().await {
            Err(error) if error.is_forbidden() => Ok(None),
            other => other.map(Some),
        };
        Ok(self.uid.get_or_try_init(read).await?.as_deref())
    }

    pub async fn account_uid(&self) -> client::Result<Option<&str>> {
        let read = || self.client.account_uid();
        Ok(self.account.get_or_try_init(read).await?.as_deref())
    }

    /// Grouped by the Secret that holds their user data, by [`vms_of_cluster`] and by [`vms_of_namesakes`].
    pub fn vms(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachine>> {
        self.watches.vms.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::<VirtualMachine>::labelled(label::MACHINE_NAME)
                .trim(trim_vm)
                .group_by(|vm| Some(Key::new(vm.ns(), vm.user_data_secret()?)))
                .group_by(cluster_group)
                .group_by(|vm| Some(vms_of_namesakes(vm.label(label::CLUSTER_NAME)?, vm.ns())));
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    /// Grouped by [`vms_of_cluster`].
    pub fn vmis(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachineInstance>> {
        self.watches.vmis.get_or_start(pass, scope.map(Into::into), || {
            Cache::namespaced(
                &self.client,
                scope,
                Watch::labelled(label::MACHINE_NAME)
                    .trim(trim_vmi)
                    .group_by(cluster_group),
            )
        })
    }

    pub fn migrations(&self, pass: &Pass, namespace: &str) -> Arc<Cache<VirtualMachineInstanceMigration>> {
        let start = || {
            Cache::namespaced(
                &self.client,
                Some(namespace),
                Watch::labelled(label::MACHINE_NAME),
            )
        };
        self.watches
            .migrations
            .get_or_start(pass, namespace.into(), start)
    }

    pub fn data_volumes(&self, pass: &Pass, namespace: &str) -> Arc<Cache<DataVolume>> {
        self.watches
            .data_volumes
            .get_or_start(pass, namespace.into(), || {
                let watch = Watch::labelled(label::CREATED_BY).trim(|volume| keep_annotations(volume, &[]));
                Cache::namespaced(&self.client, Some(namespace), watch)
            })
    }

    pub fn cached_images(&self, pass: &Pass, namespace: &str) -> Arc<Cache<DataVolume>> {
        self.watches
            .cached_images
            .get_or_start(pass, namespace.into(), || {
                let watch = Watch::labelled(label::IMAGE_CACHE).trim(|volume| {
                    keep_annotations(volume, &[annotation::IMAGE_IMPORT, annotation::IMAGE_SIZE])
                });
                Cache::namespaced(&self.client, Some(namespace), watch)
            })
    }

    /// The Events in which a host says why it cannot run an instance, grouped by the instance's UID.
    pub fn sync_failures(&self, pass: &Pass, namespace: &str) -> Arc<Cache<Event>> {
        self.watches
            .sync_failures
            .get_or_start(pass, namespace.into(), || {
                let watch = Watch::<Event>::all()
                    .with_fields("involvedObject.kind=VirtualMachineInstance,reason=SyncFailed".into())
                    .group_by(|event| Some(Key::new("", event.involved_object.uid.as_deref()?)));
                Cache::namespaced(&self.client, Some(namespace), watch.within_budget(EVENT_BUDGET))
            })
    }

    /// Control-plane Services and mirrors. Mirrors are grouped by their cluster's name.
    pub fn services(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<Service>> {
        self.watches
            .services
            .get_or_start(pass, scope.map(Into::into), || {
                let by_cluster = |service: &Service| {
                    service.label(label::TENANT_SERVICE_NAME)?;
                    Some(Key::new(service.ns(), service.label(label::CLUSTER_NAME)?))
                };
                let watch = Watch::labelled(label::CLUSTER_NAME)
                    .trim(trim_service)
                    .group_by(by_cluster);
                Cache::namespaced(&self.client, scope, watch)
            })
    }

    pub fn network_policies(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<NetworkPolicy>> {
        let start = || Cache::namespaced(&self.client, scope, Watch::labelled(label::CLUSTER_NAMESPACE));
        self.watches
            .network_policies
            .get_or_start(pass, scope.map(Into::into), start)
    }

    /// The provider's own, grouped by their Service.
    pub fn slices(&self, pass: &Pass, namespace: &str) -> Arc<Cache<EndpointSlice>> {
        self.watches.slices.get_or_start(pass, namespace.into(), || {
            let watch =
                Watch::<EndpointSlice>::labelled(selector([(label::SLICE_MANAGER, Some(SLICE_MANAGER))]))
                    .group_by(|slice| Some(Key::new(slice.ns(), slice.label(label::SLICE_SERVICE)?)));
            Cache::namespaced(&self.client, Some(namespace), watch)
        })
    }

    pub fn bindings(&self, pass: &Pass) -> Arc<Cache<Binding>> {
        self.watches.bindings.get_or_start(pass, (), || {
            Cache::cluster_scoped(&self.client, Watch::all().trim(Binding::keep_vms))
        })
    }

    pub fn instancetypes(&self, pass: &Pass, namespace: &str) -> Arc<Cache<VirtualMachineInstancetype>> {
        let start = || Cache::namespaced(&self.client, Some(namespace), Watch::all().trim(keep_identity));
        self.watches
            .instancetypes
            .get_or_start(pass, namespace.into(), start)
    }

    pub fn cluster_instancetypes(&self, pass: &Pass) -> Arc<Cache<VirtualMachineClusterInstancetype>> {
        let start = || Cache::cluster_scoped(&self.client, Watch::all().trim(keep_identity));
        self.watches.cluster_instancetypes.get_or_start(pass, (), start)
    }

    /// A tenant's list of its own API servers.
    pub fn api_servers(&self, pass: &Pass) -> Arc<Cache<EndpointSlice>> {
        self.watches.api_servers.get_or_start(pass, (), || {
            let watch = Watch::labelled(API_SERVER_SLICES)
                .trim(keep_identity)
                .within_budget(TENANT_BUDGET);
            Cache::namespaced(&self.client, Some("default"), watch)
        })
    }

    pub fn namespaces(&self, pass: &Pass) -> Arc<Cache<Namespace>> {
        self.watches.namespaces.get_or_start(pass, (), || {
            let watch = Watch::all().trim(|namespace| keep_annotations(namespace, &[]));
            Cache::cluster_scoped(&self.client, watch.within_budget(TENANT_BUDGET))
        })
    }

    /// Grouped by provider ID.
    pub fn nodes(&self, pass: &Pass) -> Arc<Cache<Node>> {
        self.watches.nodes.get_or_start(pass, (), || {
            let by_provider_id = |node: &Node| Some(Key::new("", node.provider_id()?));
            let watch = Watch::all().trim(trim_node).group_by(by_provider_id);
            Cache::cluster_scoped(&self.client, watch.within_budget(TENANT_BUDGET))
        })
    }

    /// The Pods that a drain of this Node must move.
    pub fn pods_to_drain(&self, pass: &Pass, node: &str) -> Arc<Cache<Pod>> {
        self.watches.pods.get_or_start(pass, node.into(), || {
            let watch = Watch::all()
                .with_fields(format!("spec.nodeName={node}"))
                .trim(trim_pod)
                .keep(must_move);
            Cache::namespaced(&self.client, None, watch.within_budget(TENANT_BUDGET))
        })
    }
}

/// The group of a Cluster's VMs, or of their instances, in one infra namespace.
pub fn vms_of_cluster(cluster: &Key, infra_namespace: &str) -> Key {
    Key::new(infra_namespace, &cluster.to_string())
}

/// The group of the VMs of all Clusters of this name, in one infra namespace.
pub fn vms_of_namesakes(cluster: &str, infra_namespace: &str) -> Key {
    vms_of_cluster(&Key::new("*", cluster), infra_namespace)
}

fn cluster_group(vm: &impl Meta) -> Option<Key> {
    let cluster = Key::new(
        vm.label(label::MACHINE_NAMESPACE)?,
        vm.label(label::CLUSTER_NAME)?,
    );
    Some(vms_of_cluster(&cluster, vm.ns()))
}

fn keep_identity(object: &mut impl Meta) {
    (object.meta_mut().labels, object.meta_mut().annotations) = (None, None);
}

fn trim_service(service: &mut Service) {
    keep_annotations(service, &[annotation::APPLIED_TEMPLATE]);
    // A tenant chooses the rest of a mirror's spec, and so its size.
    if service.label(label::TENANT_SERVICE_NAME).is_some() {
        service.spec = service.spec.take().map(|spec| ServiceSpec {
            ports: spec.ports,
            ..ServiceSpec::default()
        });
    }
}

fn trim_node(node: &mut Node) {
    node.keep_readiness();
    // A heartbeat shows that a guest is back from a restart. Those of other Nodes would wake passes in vain.
    let needs_heartbeat = node.spec.unschedulable || node.label(CONTROL_PLANE_NODE).is_some();
    if let Some(status) = &mut node.status {
        for ready in status.conditions.iter_mut().filter(|_| !needs_heartbeat) {
            ready.last_heartbeat_time = None;
        }
        status.addresses.retain(|address| address.type_ == "InternalIP");
        status.addresses.truncate(2);
        status.node_info.system_uuid = String::new();
    }
    (node.spec.taints, node.metadata.labels) = (None, None);
    keep_annotations(node, &[PROVIDED_NODE_IP]);
}

fn trim_vm(vm: &mut VirtualMachine) {
    use label::{CLUSTER_NAME, DESTINATION, MACHINE_NAME, MACHINE_NAMESPACE, ROLE, VM_IS_TERMINAL};
    keep_labels(
        vm,
        &[
            CLUSTER_NAME,
            DESTINATION,
            MACHINE_NAME,
            MACHINE_NAMESPACE,
            ROLE,
            VM_IS_TERMINAL,
        ],
    );
    keep_annotations(vm, &[annotation::STATED_RUN_STRATEGY]);
    (vm.metadata.finalizers, vm.metadata.generation) = Default::default();
}

fn trim_vmi(vmi: &mut VirtualMachineInstance) {
    keep_labels(
        vmi,
        &[
            label::CLUSTER_NAME,
            label::MACHINE_NAME,
            label::MACHINE_NAMESPACE,
            label::ROLE,
            label::VM_IS_TERMINAL,
        ],
    );
    keep_annotations(vmi, &[annotation::ADDRESS_RULES, BRIDGE_MIGRATION]);
    (
        vmi.metadata.owner_references,
        vmi.metadata.finalizers,
        vmi.metadata.generation,
    ) = Default::default();
}

fn trim_pod(pod: &mut Pod) {
    keep_annotations(pod, &[STATIC_POD]);
}

/// As `kubectl drain --force --ignore-daemonsets` sees it.
fn must_move(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let mut owners = pod.metadata.owner_references.iter().flatten();
    !matches!(phase, Some("Succeeded" | "Failed"))
        && pod.annotation(STATIC_POD).is_none()
        && !owners.any(|owner| owner.kind == "DaemonSet")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn of_a_mirrors_spec_only_the_ports_are_kept() {
        let spec = json!({ "ports": [{ "port": 80 }], "loadBalancerSourceRanges": ["192.0.2.0/24"] });
        let trimmed = |label: &str| {
            let service = json!({ "metadata": { "labels": { label: "a" } }, "spec": spec });
            let mut service = serde_json::from_value(service).unwrap();
            trim_service(&mut service);
            json!(service.spec)
        };
        assert_eq!(
            trimmed(label::TENANT_SERVICE_NAME),
            json!({ "ports": spec["ports"] })
        );
        assert_eq!(trimmed(label::CLUSTER_NAME), spec);
    }
}
