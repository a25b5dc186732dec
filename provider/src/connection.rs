//! One cluster that the provider talks to, and its watches there.

use std::sync::Arc;

use capkv_api::addresses::PROVIDED_NODE_IP;
use capkv_api::instancetype::{VirtualMachineClusterInstancetype, VirtualMachineInstancetype};
use capkv_api::kubestellar::Binding;
use capkv_api::kubevirt::{
    DataVolume, VirtualMachine, VirtualMachineInstance, VirtualMachineInstanceMigration,
};
use capkv_api::meta::{Meta, keep_annotations};
use capkv_api::names::{annotation, label};
use capkv_api::workload::Pod;
use capkv_runtime::cache::{Cache, Watch};
use capkv_runtime::client::{self, Client, Key};
use capkv_runtime::pass::{Pass, Shared};
use k8s_openapi::api::core::v1::{Node, NodeCondition, NodeSpec, NodeStatus, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use tokio::sync::OnceCell;

pub const SLICE_MANAGER: &str = "capkv-provider";
const STATIC_POD: &str = "kubernetes.io/config.mirror";

/// A namespace, or all of them.
type Scope = Option<String>;

/// Each watch starts when a pass first asks for it, and ends when no pass uses it.
pub struct Connection {
    pub client: Client,
    uid: OnceCell<Option<String>>,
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
    services: Shared<Scope, Cache<Service>>,
    nodes: Shared<(), Cache<Node>>,
    pods: Shared<String, Cache<Pod>>,
}

impl Connection {
    pub fn new(client: Client) -> Arc<Self> {
        Arc::new(Self { client, uid: OnceCell::new(), watches: Watches::default() })
    }

    /// The cluster's UID, or `None` if the credentials may not read it.
    pub async fn uid(&self) -> client::Result<Option<&str>> {
        let read = async || match self.client.cluster_uid().await {
            Err(error) if error.is_forbidden() => Ok(None),
            other => other.map(Some),
        };
        Ok(self.uid.get_or_try_init(read).await?.as_deref())
    }

    /// Grouped by the Secret that holds their user data.
    pub fn vms(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachine>> {
        self.watches.vms.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::<VirtualMachine>::labelled(label::MACHINE_NAME)
                .trim(|vm| {
                    (vm.metadata.annotations, vm.metadata.finalizers, vm.metadata.generation) =
                        Default::default()
                })
                .group_by(|vm| Some(Key::new(vm.ns(), vm.user_data_secret()?)));
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    pub fn vmis(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<VirtualMachineInstance>> {
        self.watches.vmis.get_or_start(pass, scope.map(Into::into), || {
            let watch = Watch::labelled(label::MACHINE_NAME).trim(|vmi: &mut VirtualMachineInstance| {
                keep_annotations(vmi, &[annotation::ADDRESS_RULES]);
                (vmi.metadata.owner_references, vmi.metadata.finalizers, vmi.metadata.generation) =
                    Default::default();
            });
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    pub fn migrations(&self, pass: &Pass, namespace: &str) -> Arc<Cache<VirtualMachineInstanceMigration>> {
        let start = || Cache::namespaced(&self.client, Some(namespace), Watch::labelled(label::MACHINE_NAME));
        self.watches.migrations.get_or_start(pass, namespace.into(), start)
    }

    pub fn data_volumes(&self, pass: &Pass, namespace: &str) -> Arc<Cache<DataVolume>> {
        self.watches.data_volumes.get_or_start(pass, namespace.into(), || {
            let watch = Watch::labelled(label::CREATED_BY).trim(|volume| keep_annotations(volume, &[]));
            Cache::namespaced(&self.client, Some(namespace), watch)
        })
    }

    /// Control-plane Services and mirrors. Mirrors with no tenant UID are grouped by their cluster's name.
    pub fn services(&self, pass: &Pass, scope: Option<&str>) -> Arc<Cache<Service>> {
        self.watches.services.get_or_start(pass, scope.map(Into::into), || {
            let unstamped = |service: &Service| {
                service
                    .label(label::TENANT_SERVICE_NAME)
                    .filter(|_| service.label(label::TENANT_UID).is_none())?;
                Some(Key::new(service.ns(), service.label(label::CLUSTER_NAME)?))
            };
            let watch = Watch::labelled(label::CLUSTER_NAME)
                .trim(|service| keep_annotations(service, &[annotation::APPLIED_TEMPLATE]))
                .group_by(unstamped);
            Cache::namespaced(&self.client, scope, watch)
        })
    }

    /// The provider's own, grouped by their Service.
    pub fn slices(&self, pass: &Pass, namespace: &str) -> Arc<Cache<EndpointSlice>> {
        self.watches.slices.get_or_start(pass, namespace.into(), || {
            let watch = Watch::<EndpointSlice>::labelled(format!("{}={SLICE_MANAGER}", label::SLICE_MANAGER))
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
        self.watches.instancetypes.get_or_start(pass, namespace.into(), start)
    }

    pub fn cluster_instancetypes(&self, pass: &Pass) -> Arc<Cache<VirtualMachineClusterInstancetype>> {
        let start = || Cache::cluster_scoped(&self.client, Watch::all().trim(keep_identity));
        self.watches.cluster_instancetypes.get_or_start(pass, (), start)
    }

    /// Grouped by provider ID.
    pub fn nodes(&self, pass: &Pass) -> Arc<Cache<Node>> {
        self.watches.nodes.get_or_start(pass, (), || {
            let by_provider_id = |node: &Node| Some(Key::new("", node.spec.as_ref()?.provider_id.as_ref()?));
            Cache::cluster_scoped(&self.client, Watch::all().trim(trim_node).group_by(by_provider_id))
        })
    }

    /// The Pods that a drain of this Node must move.
    pub fn pods_to_drain(&self, pass: &Pass, node: &str) -> Arc<Cache<Pod>> {
        self.watches.pods.get_or_start(pass, node.into(), || {
            let watch =
                Watch::all().with_fields(format!("spec.nodeName={node}")).trim(trim_pod).keep(must_move);
            Cache::namespaced(&self.client, None, watch)
        })
    }
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn keep_identity(object: &mut impl Meta) {
    (object.meta_mut().labels, object.meta_mut().annotations) = (None, None);
}

fn trim_node(node: &mut Node) {
    let (spec, status) = (node.spec.take().unwrap_or_default(), node.status.take().unwrap_or_default());
    let provider_id = spec.provider_id.filter(|id| !id.is_empty());
    node.spec = Some(NodeSpec { provider_id, unschedulable: spec.unschedulable, ..NodeSpec::default() });
    let ready = status.conditions.into_iter().flatten().find(|it| it.type_ == "Ready" && it.status == "True");
    let addresses = status.addresses.into_iter().flatten().filter(|it| it.type_ == "InternalIP");
    node.status = Some(NodeStatus {
        conditions: ready
            .map(|it| vec![NodeCondition { type_: it.type_, status: it.status, ..NodeCondition::default() }]),
        addresses: Some(addresses.take(2).collect()),
        ..NodeStatus::default()
    });
    node.metadata.labels = None;
    keep_annotations(node, &[PROVIDED_NODE_IP]);
}

fn trim_pod(pod: &mut Pod) {
    pod.metadata.labels = None;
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
