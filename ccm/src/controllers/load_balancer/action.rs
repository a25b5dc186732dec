//! Every write that the Service controller can make, but for its Events. No I/O.

use capkv_api::slice::EndpointSlice;
use k8s_openapi::api::core::v1::{Service, ServiceStatus};
use serde_json::Value;

use super::mirror::Update;

#[derive(Debug, PartialEq)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action<'a> {
    AddFinalizer,
    /// Most of it is copied from the Service, whatever fields that has.
    CreateMirror(Value),
    UpdateMirror(&'a Service, Update),
    /// Changes an annotation, so that a load balancer looks at the mirror again.
    TouchMirror(&'a Service),
    /// Writes the mirror's address, and perhaps its conditions, into the Service's status.
    PublishAddress(ServiceStatus),

    CreateSlice(Box<EndpointSlice>),
    UpdateSlice(&'a EndpointSlice, Box<EndpointSlice>),
    DeleteSlice(&'a EndpointSlice),
    /// Labels the slice as Kubernetes' own.
    HandOverSlice(&'a EndpointSlice),
    /// Gives the mirror the label, which its Endpoints inherit, by which Kubernetes makes no slices of them.
    StopMirroringEndpoints(&'a Service),
    DropSelector(&'a Service),
    /// Deletes the Endpoints that Kubernetes made from this mirror's selector.
    DeleteEndpoints(&'a Service),

    DeleteMirror(&'a Service),
    ClearAddress(ServiceStatus),
    RemoveFinalizer,
}
