//! Every write that the machine controller can make, but for its status and Events. No I/O.

use capkv_api::capi::Machine;
use capkv_api::ipam::IPAddressClaim;
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::PoolReference;
use capkv_api::node::Node;
use capkv_runtime::client::{NewObject, Patch};
use k8s_openapi::api::core::v1::Secret;
use serde::Serialize;
use serde_json::{Map, Value};

use super::bootstrap::user_data::UserData;
use super::evacuation::decide::Action as EvacuationAction;
use super::evacuation::facts::Subjects;
use super::images;
use super::member::VmGuard;
use super::resize::decide::Action as ResizeAction;
use crate::connections::placement::Placement;
use crate::status::Verdict;

#[derive(Debug)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action<'a> {
    /// Marks as ours a Secret that the Go provider made. Its data stays as it is.
    AdoptUserData(&'a Secret),
    /// Adds the finalizer, and notes where the VM and its Secrets are or will be.
    RecordPlacement(Patch),
    Image(images::Action<'a>),
    CreateClaim(Box<NewObject<ClaimSpec>>),
    CreateNetworkData(Box<Secret>),
    UpdateNetworkData(&'a Secret, Box<Secret>),
    /// Copies the bootstrap data for a VM that is about to be made. If that takes the ssh check's account, it
    /// first makes the cluster's key pair, or labels it for a move.
    WriteUserData {
        user_data: UserData,
        /// No VM refers to the target.
        is_unused: bool,
    },
    CreateVm(Box<NewObject<Map<String, Value>>>),
    SetProviderId(Patch<ProviderId>),

    SetNodeProviderId(&'a Node),
    /// Notes which instance has a member's data, and its address.
    RecordMember(Patch),
    /// Keeps KubeVirt from starting a member's VM blank, or allows it again.
    GuardVm(&'a VirtualMachine, Patch<VmGuard>),
    /// Annotates the Machine for its MachineHealthCheck, with this value.
    RequestReplacement(&'a Machine, String),
    WithdrawReplacement(&'a Machine),
    Evacuate {
        action: EvacuationAction,
        subjects: &'a Subjects,
        /// What the evacuation's condition is to say, to which a failure is added.
        verdict: Option<Verdict>,
    },
    Resize {
        action: ResizeAction,
        /// What the resize's condition is to say, to which a failure is added.
        verdict: Option<Verdict>,
    },
    /// Makes the machine the owner again, as after a restore.
    OwnClaim(&'a IPAddressClaim),
    /// Copies the bootstrap data again if it has changed, or the copy has gone.
    RefreshUserData {
        user_data: UserData,
        /// The UID of the instance that is starting, if one is.
        instance: Option<String>,
    },

    DeleteVm(&'a VirtualMachine),
    DeleteVmi(&'a VirtualMachineInstance),
    /// Deletes a VM whose machine no longer exists.
    DeleteOrphanVm(&'a VirtualMachine),
    DeleteSecret(&'a Secret),
    /// Takes our finalizer off, so that the address can go back to its pool.
    ReleaseClaim(&'a IPAddressClaim),
    /// Lets the machine go, and watches this place for a VM that comes late.
    RemoveFinalizer(&'a Placement),
    /// Lets the machine go without having seen its VM go, as the operator asked.
    Abandon,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    pub cluster_name: String,
    pub pool_ref: PoolReference,
}

#[derive(Debug, Serialize)]
pub struct ProviderId {
    #[serde(rename = "providerID")]
    pub provider_id: String,
}
