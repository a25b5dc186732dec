//! What `capkv-api` has released.

use capkv_api::addresses::{
    AddressKind as _, AddressRule as _, PROVIDED_NODE_IP as _, backend_ip as _, missing_provided_ip as _,
    node_addresses as _,
};
use capkv_api::capi::{
    Bootstrap as _, Cluster as _, ClusterInitialization as _, ClusterNetwork as _, ClusterSpec as _,
    ClusterStatus as _, DeploymentSpec as _, DeploymentTemplate as _, GROUP as _, Machine as _,
    MachineDeployment as _, MachineHealth as _, MachineSpec as _, MachineStatus as _, MemberSpec as _,
    MemberStatus as _, PoolMember as _, Reference as _, is_paused as _, owner as _,
};
use capkv_api::cluster::{
    ClusterTemplateResource as _, CsiVolumes as _, DeletionPolicy as _, DomainSpec as _, Endpoint as _,
    Evacuation as _, FailureDomain as _, KubeStellar as _, KubevirtCluster as _, KubevirtClusterSpec as _,
    KubevirtClusterStatus as _, KubevirtClusterTemplate as _, KubevirtClusterTemplateSpec as _,
    ServiceTemplate as _, ServiceTemplateSpec as _, SshKeys as _,
};
use capkv_api::condition::{
    Condition as _, PAUSED as _, READY as _, Truth as _, find as _, merge as _, merge_transient as _,
};
use capkv_api::instancetype::{
    Device as _, Guest as _, InstancetypeSpec as _, VirtualMachineClusterInstancetype as _,
    VirtualMachineInstancetype as _,
};
use capkv_api::ipam::{AddressSpec as _, ClaimStatus as _, IPAddress as _, IPAddressClaim as _};
use capkv_api::kubestellar::{Binding as _, BindingSpec as _, destinations as _, presumed_instance as _};
use capkv_api::kubevirt::{
    Claim as _, CloudInit as _, Condition as _, DataVolume as _, DataVolumeStatus as _,
    DataVolumeTemplate as _, Devices as _, Disk as _, Domain as _, Firmware as _, InstanceDomain as _,
    InstanceVolumes as _, Interface as _, MigrationStatus as _, Named as _, Network as _,
    VirtualMachine as _, VirtualMachineInstance as _, VirtualMachineInstanceMigration as _, VmSpec as _,
    VmStatus as _, VmiSpec as _, VmiStatus as _, VmiTemplate as _, VmiTemplateSpec as _, Volume as _,
};
use capkv_api::machine::{
    BootstrapCheck as _, CheckStrategy as _, CloudInit as _, CloudInitKind as _, KubevirtMachine as _,
    KubevirtMachineSpec as _, KubevirtMachineStatus as _, KubevirtMachineTemplate as _,
    KubevirtMachineTemplateSpec as _, KubevirtMachineTemplateStatus as _, LocalReference as _,
    MachineAddress as _, MachineTemplateResource as _, NodeInfo as _, PoolReference as _, StaticAddress as _,
    VirtualMachineTemplate as _,
};
use capkv_api::meta::{
    InfraMetadata as _, Initialization as _, Meta as _, ObjectReference as _, Opaque as _, Present as _,
    TemplateMetadata as _, is_tracking_key as _, keep_annotations as _, keep_labels as _, string_map as _,
    without_tracking_keys as _,
};
use capkv_api::mirror::{FOLLOWED as _, is_always_denied as _, matches as _};
use capkv_api::names::annotation::{
    ABANDON as _, ADDRESS_RULES as _, ALLOW_DATA_LOSS as _, ALLOWED_NAMESPACES as _, APPLIED_TEMPLATE as _,
    BOOTSTRAP_CHECK as _, COPIED as _, CREATED as _, DELETE_FOR_MOVE as _, DELETE_MACHINE as _,
    DESTINATION as _, DOMAIN_CREDENTIALS as _, DRAIN_DEADLINE as _, ENDPOINT_SOURCE as _, EVACUATION as _,
    FAILURE_DOMAIN as _, INFRA_CLUSTER as _, INFRA_NAMESPACE as _, INFRA_SECRET as _, MADE_FOR as _,
    MANAGED_BY as _, MIGRATION_DEADLINE as _, NETWORK_DATA_SECRET as _, NODE_CORDONED as _,
    NOTHING_MADE as _, PAUSED as _, REMEDIATE_MACHINE as _, REMOTE_BACKENDS as _, SCALED_DOWN as _,
    SERVICE_ADDRESS as _, SOURCE_DIGEST as _, TENANT_UID as _, USER_DATA_SECRET as _, VM_ADDRESSES as _,
    VM_LABELS as _,
};
use capkv_api::names::finalizer::{
    CLASSED_LOAD_BALANCER as _, CLUSTER as _, INFRA_SECRET as _, LOAD_BALANCER as _, MACHINE as _,
};
use capkv_api::names::label::{
    CLOUD_CONTROLLER as _, CLUSTER_NAME as _, CLUSTER_NAMESPACE as _, CONTROL_PLANE as _, CREATED_BY as _,
    DEPLOYMENT_NAME as _, DESTINATION as _, INFRA_SECRET as _, MACHINE_NAME as _, MACHINE_NAMESPACE as _,
    MOVE as _, ROLE as _, SLICE_MANAGER as _, SLICE_SERVICE as _, TEMPLATE_KIND as _,
    TENANT_SERVICE_NAME as _, TENANT_SERVICE_NAMESPACE as _, TENANT_UID as _, VM_IS_TERMINAL as _,
    WATCH_FILTER as _,
};
use capkv_api::names::role::{CONTROL_PLANE as _, WORKER as _};
use capkv_api::names::{
    is_dns_label as _, is_label_key as _, is_label_value as _, is_object_name as _, kubeconfig_secret as _,
    mirror as _, network_data_secret as _, provider_id as _, user_data_secret as _, vm_of_provider_id as _,
};
use capkv_api::node::{Node as _, NodeCondition as _, NodeSpec as _, NodeStatus as _, SystemInfo as _};
use capkv_api::remediation::{
    KubevirtRemediation as _, KubevirtRemediationSpec as _, KubevirtRemediationStatus as _,
    KubevirtRemediationTemplate as _, KubevirtRemediationTemplateSpec as _, RemediationTemplateResource as _,
};
use capkv_api::slice::{Endpoint as _, EndpointSlice as _};
use capkv_api::workload::{Deployment as _, Pod as _, PodStatus as _};
use capkv_api::{crds as _, resource as _};

fn methods() {
    let _ = capkv_api::addresses::AddressKind::as_str;
    let _ = capkv_api::capi::Cluster::initialization;
    let _ = capkv_api::cluster::KubevirtClusterSpec::endpoint_host;
    let _ = capkv_api::cluster::KubevirtClusterSpec::endpoint_port;
    let _ = capkv_api::cluster::KubevirtClusterSpec::service_metadata;
    let _ = capkv_api::cluster::KubevirtClusterSpec::service_spec;
    let _ = capkv_api::cluster::KubevirtClusterSpec::service_type;
    let _ = capkv_api::cluster::KubevirtClusterSpec::failure_domains;
    let _ = capkv_api::cluster::KubevirtClusterSpec::suits_control_plane;
    let _ = capkv_api::cluster::KubevirtClusterSpec::wants_service;
    let _ = capkv_api::condition::Condition::new;
    let _ = capkv_api::kubestellar::Binding::keep_vms;
    let _ = capkv_api::kubevirt::Volume::claim;
    let _ = capkv_api::kubevirt::Condition::is_true;
    let _ = capkv_api::kubevirt::VirtualMachine::user_data_secret;
    let _ = capkv_api::kubevirt::VirtualMachine::starts_by_itself;
    let _ = capkv_api::kubevirt::VirtualMachine::forgets_on_restart;
    let _ = capkv_api::kubevirt::VirtualMachine::condition;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::condition;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::is_running;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::is_ready;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::host;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::has_ended;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::host_to_leave;
    let _ = capkv_api::kubevirt::VirtualMachineInstance::hostname;
    let _ = capkv_api::machine::KubevirtMachine::has_domain_credentials;
    let _ = capkv_api::machine::KubevirtMachine::is_provisioned;
    let _ = capkv_api::machine::KubevirtMachineSpec::check_strategy;
    let _ = capkv_api::machine::KubevirtMachineSpec::static_addresses;
    let _ = capkv_api::machine::KubevirtMachineSpec::network_data_source;
    let _ = capkv_api::machine::KubevirtMachineSpec::vm_spec;
    let _ = capkv_api::machine::KubevirtMachineSpec::has_network_data;
    let _ = capkv_api::machine::KubevirtMachineSpec::vm_metadata;
    let _ = capkv_api::meta::Opaque::to_object;
    let _ = capkv_api::node::Node::provider_id;
    let _ = capkv_api::node::Node::readiness;
    let _ = capkv_api::node::Node::is_ready;
    let _ = capkv_api::node::Node::has_taint;
    let _ = capkv_api::node::Node::addresses;
    let _ = capkv_api::node::Node::internal_ips;
    let _ = capkv_api::node::Node::keep_readiness;
    let _ = capkv_api::slice::EndpointSlice::of;
    let _ = capkv_api::slice::EndpointSlice::differs_from;
    let _ = capkv_api::slice::Endpoint::ready;
    let _ = capkv_api::slice::Endpoint::with_target;
    let _ = capkv_api::slice::Endpoint::target;
    let _ = capkv_api::slice::Endpoint::keep_placement;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::name;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::ns;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::unique_id;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::label;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::annotation;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::has_finalizer;
    let _ = <capkv_api::node::Node as capkv_api::meta::Meta>::is_deleting;
}
