//! Labels, annotations and derived names. Stored objects depend on every one of them.

/// Labels. Those that mark ownership are the ones the Go programs set.
pub mod label {
    /// On what the provider has made for a cluster's `spec.addons`.
    pub const ADDON: &str = "capk.cluster.x-k8s.io/addon";
    /// With the value `fleet`, on a Cluster that the fleet's CCM is to serve.
    pub const CLOUD_CONTROLLER: &str = "capk.cluster.x-k8s.io/cloud-controller";
    pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
    /// The management namespace of the cluster that a Service or Secret belongs to.
    pub const CLUSTER_NAMESPACE: &str = "capk.cluster.x-k8s.io/cluster-namespace";
    pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
    /// On the DataVolumes that KubeVirt makes for a VM, and on an instance's launcher Pods.
    pub const CREATED_BY: &str = "kubevirt.io/created-by";
    pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
    /// Tells a KubeStellar BindingPolicy where to send a VM and its Secrets.
    pub const DESTINATION: &str = "capk.cluster.x-k8s.io/destination";
    /// With its cluster's name, on the one machine of that cluster whose turn it is to leave a host.
    pub const EVACUATING: &str = "capk.cluster.x-k8s.io/evacuating";
    /// On a tenant's Node: the same for all Nodes whose VMs run on one host.
    pub const HOST_ID: &str = "capk.cluster.x-k8s.io/host-id";
    /// On a Pod: `skip` or `wait-completed`, for a drain of its Node.
    pub const POD_DRAIN: &str = "cluster.x-k8s.io/drain";
    /// On a DataVolume that holds a node image for VMs to clone. Those with one value differ only in size.
    pub const IMAGE_CACHE: &str = "capk.cluster.x-k8s.io/image-cache";
    /// Such a DataVolume has one label that begins so for each cluster that uses it.
    pub const IMAGE_USER_PREFIX: &str = "image-user.capk.cluster.x-k8s.io/";
    /// Marks the infra Secrets that carry our finalizer.
    pub const INFRA_SECRET: &str = "capk.cluster.x-k8s.io/infra-secret";
    pub const MACHINE_NAME: &str = "capk.cluster.x-k8s.io/kubevirt-machine-name";
    pub const MACHINE_NAMESPACE: &str = "capk.cluster.x-k8s.io/kubevirt-machine-namespace";
    /// Has `clusterctl move` take along an object that no Cluster owns.
    pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
    pub const ROLE: &str = "cluster.x-k8s.io/role";
    pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
    /// Keeps Kubernetes from making EndpointSlices from a Service's Endpoints.
    pub const SKIP_MIRROR: &str = "endpointslice.kubernetes.io/skip-mirror";
    pub const SLICE_MANAGER: &str = "endpointslice.kubernetes.io/managed-by";
    pub const SLICE_SERVICE: &str = "kubernetes.io/service-name";
    pub const TEMPLATE_KIND: &str = "capk.cluster.x-k8s.io/template-kind";
    pub const TENANT_SERVICE_NAME: &str = "cluster.x-k8s.io/tenant-service-name";
    pub const TENANT_SERVICE_NAMESPACE: &str = "cluster.x-k8s.io/tenant-service-namespace";
    /// The UID of a tenant's `kube-system` namespace, which tells clusters of one name apart.
    pub const TENANT_UID: &str = "capk.cluster.x-k8s.io/tenant-uid";
    pub const VM_IS_TERMINAL: &str = "capk.cluster.x-k8s.io/vm-is-terminal";
    pub const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
}

/// Annotations.
pub mod annotation {
    pub const ABANDON: &str = "capk.cluster.x-k8s.io/abandon";
    pub const ADDRESS_RULES: &str = "capk.cluster.x-k8s.io/address-rules";
    pub const ALLOW_DATA_LOSS: &str = "capk.cluster.x-k8s.io/allow-data-loss";
    pub const ALLOWED_NAMESPACES: &str = "capk.cluster.x-k8s.io/allowed-namespaces";
    pub const APPLIED_TEMPLATE: &str = "capk.cluster.x-k8s.io/applied-template";
    pub const BOOTSTRAP_CHECK: &str = "capk.cluster.x-k8s.io/bootstrap-check";
    /// The UID that the object had when it last recorded its place. A move or a restore makes a copy with another.
    pub const CLAIMED_BY: &str = "capk.cluster.x-k8s.io/claimed-by";
    pub const COPIED: &str = "capk.cluster.x-k8s.io/copied";
    /// When a cluster was first made. A move changes its creation timestamp.
    pub const CREATED: &str = "capk.cluster.x-k8s.io/created";
    pub const DELETE_FOR_MOVE: &str = "clusterctl.cluster.x-k8s.io/delete-for-move";
    pub const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";
    pub const DESTINATION: &str = super::label::DESTINATION;
    /// On a machine whose infra Secret is its failure domain's.
    pub const DOMAIN_CREDENTIALS: &str = "capk.cluster.x-k8s.io/domain-credentials";
    pub const DRAIN_DEADLINE: &str = "capk.cluster.x-k8s.io/vmi-deletion-grace-time";
    pub const ENDPOINT_SOURCE: &str = "capk.cluster.x-k8s.io/endpoint-source";
    pub const EVACUATION: &str = "capk.cluster.x-k8s.io/evacuation";
    pub const EXCLUDE_NODE_DRAINING: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
    pub const FAILURE_DOMAIN: &str = "capk.cluster.x-k8s.io/failure-domain";
    /// The UIDs, separated by commas, that a cluster's tenant had before it was rebuilt.
    pub const FORMER_TENANT_UIDS: &str = "capk.cluster.x-k8s.io/former-tenant-uids";
    /// On a cached image: a hash of the spec that it is imported with.
    pub const IMAGE_IMPORT: &str = "capk.cluster.x-k8s.io/image-import";
    /// On a cached image: its size, which no clone may be below.
    pub const IMAGE_SIZE: &str = "capk.cluster.x-k8s.io/image-size";
    pub const INFRA_CLUSTER: &str = "capk.cluster.x-k8s.io/infra-cluster";
    pub const INFRA_NAMESPACE: &str = "capk.cluster.x-k8s.io/infra-namespace";
    pub const INFRA_SECRET: &str = "capk.cluster.x-k8s.io/infra-secret";
    /// On a cluster: the infra namespaces that may hold its NetworkPolicy, separated by commas. Each is followed by
    /// `@` and its Secret, if it has one.
    pub const ISOLATED_IN: &str = "capk.cluster.x-k8s.io/isolated-in";
    /// On a VM: the UID that its machine had when it was made. A move changes that, so it is no proof of ownership.
    pub const MADE_FOR: &str = "capk.cluster.x-k8s.io/made-for";
    pub const MANAGED_BY: &str = "cluster.x-k8s.io/managed-by";
    /// On a control-plane machine: the address that its guest has on the pod network, and etcd may be bound to.
    pub const MEMBER_ADDRESS: &str = "capk.cluster.x-k8s.io/member-address";
    /// On a control-plane machine whose disk lasts only as long as one instance: the UID of that instance.
    pub const MEMBER_INSTANCE: &str = "capk.cluster.x-k8s.io/member-instance";
    /// For a migration to be made and to leave KubeVirt's queue. The migration's name derives from it.
    pub const MIGRATION_DEADLINE: &str = "capk.cluster.x-k8s.io/migration-deadline";
    /// For a quota that refuses a migration to make room.
    pub const MIGRATION_QUOTA_DEADLINE: &str = "capk.cluster.x-k8s.io/migration-quota-deadline";
    /// For a migration that has left the queue to finish.
    pub const MIGRATION_RUN_DEADLINE: &str = "capk.cluster.x-k8s.io/migration-run-deadline";
    pub const NETWORK_DATA_SECRET: &str = "capk.cluster.x-k8s.io/network-data-secret";
    pub const NODE_CORDONED: &str = "capk.cluster.x-k8s.io/node-cordoned";
    pub const NOTHING_MADE: &str = "capk.cluster.x-k8s.io/nothing-made";
    pub const PAUSED: &str = "cluster.x-k8s.io/paused";
    pub const REMEDIATE_MACHINE: &str = "cluster.x-k8s.io/remediate-machine";
    /// On a cluster whose Service may have EndpointSlices of ours.
    pub const REMOTE_BACKENDS: &str = "capk.cluster.x-k8s.io/remote-backends";
    /// On a machine that is being resized: its time limit, and the memory that its Node is to reach.
    pub const RESIZE: &str = "capk.cluster.x-k8s.io/resize";
    /// On a MachineDeployment: the Machines for which the autoscaler has lowered its replicas.
    pub const SCALED_DOWN: &str = "capk.cluster.x-k8s.io/scaled-down";
    pub const SERVICE_ADDRESS: &str = "capk.cluster.x-k8s.io/service-address";
    /// On a mirror: when it last lost an EndpointSlice.
    pub const SLICE_DELETED: &str = "capk.cluster.x-k8s.io/slice-deleted";
    /// On a mirror's EndpointSlice: the VMs, separated by commas, that were chosen when the tenant was last seen.
    pub const SLICE_VMS: &str = "capk.cluster.x-k8s.io/vms";
    pub const SOURCE_DIGEST: &str = "capk.cluster.x-k8s.io/source-digest";
    /// On a VM that the provider has set to `Manual`: the run strategy that it had before.
    pub const STATED_RUN_STRATEGY: &str = "capk.cluster.x-k8s.io/stated-run-strategy";
    pub const TENANT_UID: &str = super::label::TENANT_UID;
    /// Cluster API's mark on a Machine and its KubevirtMachine, while it updates them in place.
    pub const UPDATE_IN_PROGRESS: &str = "in-place-updates.internal.cluster.x-k8s.io/update-in-progress";
    pub const USER_DATA_SECRET: &str = "capk.cluster.x-k8s.io/user-data-secret";
    pub const VM_ADDRESSES: &str = "capk.cluster.x-k8s.io/vm-addresses";
    pub const VM_LABELS: &str = "capk.cluster.x-k8s.io/vm-labels";
}

/// Finalizers.
pub mod finalizer {
    /// For Services with a class, whose usual finalizer may be another implementation's.
    pub const CLASSED_LOAD_BALANCER: &str = "capk.cluster.x-k8s.io/load-balancer-cleanup";
    pub const CLUSTER: &str = "kubevirtcluster.infrastructure.cluster.x-k8s.io";
    pub const INFRA_SECRET: &str = "capk.cluster.x-k8s.io/in-use";
    pub const LOAD_BALANCER: &str = "service.kubernetes.io/load-balancer-cleanup";
    pub const MACHINE: &str = "kubevirtmachine.infrastructure.cluster.x-k8s.io";
    /// On a KubevirtCluster that something else manages, once it has something to clean up, such as a mirror.
    pub const MIRRORS: &str = "capk.cluster.x-k8s.io/mirrors";
}

/// Values of [`label::ROLE`].
pub mod role {
    pub const CONTROL_PLANE: &str = "control-plane";
    /// Of any instance of a control-plane VM that starts after its disk is lost. No Service selects it.
    pub const WIPED: &str = "wiped";
    pub const WORKER: &str = "worker";
}

/// The taint that tells Kubernetes that a Node is off, so that it lets go of its Pods and volumes.
pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";

/// Begins a value of [`annotation::INFRA_CLUSTER`] that is the UID of the provider's ServiceAccount there.
pub const KNOWN_BY_ACCOUNT: &str = "account:";

const PROVIDER_ID_SCHEME: &str = "kubevirt://";

pub fn provider_id(vm: &str) -> String {
    format!("{PROVIDER_ID_SCHEME}{vm}")
}

/// The VM that a provider ID names, or `None` for another provider's ID.
pub fn vm_of_provider_id(id: &str) -> Option<&str> {
    id.strip_prefix(PROVIDER_ID_SCHEME)
        .filter(|vm| is_object_name(vm))
}

pub fn kubeconfig_secret(cluster: &str) -> String {
    format!("{cluster}-kubeconfig")
}

pub fn user_data_secret(bootstrap_secret: &str) -> String {
    format!("{bootstrap_secret}-userdata")
}

pub fn network_data_secret(machine: &str) -> String {
    format!("{machine}-networkdata")
}

/// The name of the mirror of the tenant Service with this UID.
pub fn mirror(service_uid: &str) -> String {
    std::iter::once('a')
        .chain(service_uid.chars().filter(|c| *c != '-'))
        .take(32)
        .collect()
}

/// Whether `name` is a DNS label, as namespaces are.
pub fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && is_dns_part(name)
}

/// Whether `name` is a DNS subdomain, as most object names are. Such a name is safe in a URL path.
pub fn is_object_name(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_part)
}

pub fn is_label_value(value: &str) -> bool {
    let inner = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let edge = |c: char| c.is_ascii_alphanumeric();
    value.is_empty()
        || (value.len() <= 63 && value.chars().all(inner) && value.starts_with(edge) && value.ends_with(edge))
}

pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key
        .split_once('/')
        .map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_object_name) && !name.is_empty() && is_label_value(name)
}

fn is_dns_part(part: &str) -> bool {
    !part.is_empty()
        && part
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
        && !part.starts_with('-')
        && !part.ends_with('-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_has_the_name_the_go_ccm_gave_it() {
        assert_eq!(
            mirror("01234567-89ab-cdef-0123-456789abcdef"),
            "a0123456789abcdef0123456789abcde"
        );
    }

    #[test]
    fn provider_ids_name_a_vm_or_are_foreign() {
        assert_eq!(vm_of_provider_id(&provider_id("w1.example")), Some("w1.example"));
        for foreign in [
            "",
            "kubevirt://",
            "aws:///i-1",
            "kubevirt://ns/w1",
            "kubevirt://..",
            "kubevirt://a?b",
        ] {
            assert_eq!(vm_of_provider_id(foreign), None, "{foreign}");
        }
    }

    #[test]
    fn label_syntax_follows_kubernetes() {
        assert!(is_label_key("example.com/A_b.c") && is_label_value("") && is_label_value(&"a".repeat(63)));
        for bad in ["\"a\"", "-a", "a b", "a,b", "é", &"a".repeat(64)] {
            assert!(!is_label_value(bad) && !is_label_key(bad), "{bad}");
        }
        assert!(!is_label_key("a/") && !is_label_key("/a") && !is_label_key("a/b/c"));
    }

    #[test]
    fn fuzz_provider_ids() {
        capkv_fuzz::run(
            &["kubevirt://worker-1", "kubevirt://a.b-c.d0123456789"],
            |input| {
                let id = String::from_utf8_lossy(input);
                let Some(vm) = vm_of_provider_id(&id) else {
                    return false;
                };
                let is_safe_in_a_path = vm
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
                    && !vm.contains("..");
                assert!(provider_id(vm) == id && is_safe_in_a_path && !vm.is_empty());
                true
            },
        );
    }
}
