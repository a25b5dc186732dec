//! Every write that the cluster controller can make, but for its status and Events. No I/O.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Present;
use capkv_api::resource;
use capkv_api::slice::EndpointSlice;
use capkv_api::workload::Deployment;
use capkv_runtime::client::Patch;
use k8s_openapi::api::core::v1::{ConfigMap, Service, ServiceAccount};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::core::PartialObjectMeta;

use super::addons::kinds::ClusterResourceSet;
use super::service::endpoint::Published;
use super::service::template::SpecChanges;
use super::{addons, images, isolation};

#[derive(Debug)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action<'a> {
    /// For a cluster of which nothing can be made yet, so that its extra resources are still removed.
    AddFinalizer(Patch),
    /// Adds the finalizer, and notes where the Service and the mirrors are or will be.
    RecordPlacement(Patch),
    /// For a managed cluster whose manager has said that it is ready in the field of the older contract only.
    MarkProvisioned,
    CreateService(Box<Service>),
    /// Applies an edit of the Service's template.
    UpdateService(&'a Service, Box<Patch<SpecChanges>>),
    PublishEndpoint(Patch<Published>),

    /// Narrows the Service's selector to the machine of this name or, with `None`, widens it again.
    SetSelector(&'a Service, Option<&'a str>),
    /// Notes on the KubevirtCluster whether the Service may have EndpointSlices of ours.
    MarkSlices(bool),
    CreateSlice(&'a Service, Box<EndpointSlice>),
    UpdateSlice(&'a EndpointSlice, Box<EndpointSlice>),
    DeleteSlice(&'a EndpointSlice),

    Isolate(isolation::decide::Action<'a>),
    Addon(addons::kinds::Kind, addons::decide::Action<'a>),
    Image(images::Action<'a>),

    RecordTenantUid(&'a KubevirtCluster, Patch),
    /// Labels a mirror of the Go CCM's with this UID of its tenant.
    StampMirror(&'a Service, &'a str),

    DeleteService(&'a Service),
    /// In the foreground, so that once it is gone no Pod of it can bring a mirror back.
    DeleteDeployment(&'a Deployment),
    DeleteExtraResource(&'a ExtraResource),
    DeleteMirror(&'a Service),
    DeleteSnapshots(Vec<&'a VolumeSnapshot>),
    DeleteVolumes(Vec<&'a DataVolume>),
    RemoveFinalizer(&'static str),
}

/// What a cluster template puts beside the Deployment of a CCM or a CSI driver, and nothing owns.
#[derive(Debug)]
pub enum ExtraResource {
    RoleBinding(PartialObjectMeta<RoleBinding>),
    Role(PartialObjectMeta<Role>),
    ServiceAccount(PartialObjectMeta<ServiceAccount>),
    ConfigMap(PartialObjectMeta<ConfigMap>),
    ResourceSet(ClusterResourceSet),
}

resource! {
    VolumeSnapshot(Present) in "snapshot.storage.k8s.io", "v1", "volumesnapshots"
}
