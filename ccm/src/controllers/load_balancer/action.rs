//! Every write that the Service controller can make, but for its Events. No I/O.

use capkv_api::slice::EndpointSlice;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use serde_json::Value;

use super::mirror::Update;

#[derive(Debug, PartialEq)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action<'a> {
    AddFinalizer,
    /// Most of it is copied from the Service, whatever fields that has.
    CreateMirror(Value),
    UpdateMirror(&'a Service, Update),
    /// Writes the mirror's address into the Service's status.
    PublishAddress(Vec<LoadBalancerIngress>),

    CreateSlice(Box<EndpointSlice>),
    UpdateSlice(&'a EndpointSlice, Box<EndpointSlice>),
    DeleteSlice(&'a EndpointSlice),
    DropSelector(&'a Service),
    /// Deletes the Endpoints that Kubernetes made from this mirror's selector.
    DeleteEndpoints(&'a Service),

    DeleteMirror(&'a Service),
    ClearAddress,
    RemoveFinalizer,
}
