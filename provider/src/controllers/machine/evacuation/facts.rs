//! What is known of a machine that is leaving a host. No I/O.

use std::sync::Arc;

use capkv_api::cluster::Evacuation;
use capkv_api::control_plane::Quorum;
use capkv_api::departure::Guest;
use capkv_api::kubevirt::{VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label::EVACUATING;
use capkv_api::node::Node;
use capkv_runtime::client::Error;
use jiff::Timestamp;

use super::pods::Remaining;
use super::turn::Peers;
use crate::vm::migration::Migration;

#[derive(Clone, Debug)]
pub struct Facts {
    pub machine: Arc<KubevirtMachine>,
    pub vmi: Option<Arc<VirtualMachineInstance>>,
    pub guest: Guest,
    pub starts_by_itself: bool,
    /// Cluster API is deleting the Machine, and has cordoned its Node for that.
    pub is_owner_deleting: bool,
    /// A MachineHealthCheck looks after the Machine, or may.
    pub has_health_check: bool,
    pub limits: Evacuation,
    pub migration: Migration,
    pub node: NodeState,
    /// Its Node has not reported since its instance started.
    pub is_rebooting: bool,
    /// `None` for a worker.
    pub quorum: Option<Quorum>,
    pub peers: Peers,
    /// For messages: how to replace this Machine, and every member of the control plane.
    pub delete_command: String,
    pub rollout_command: String,
    pub now: Timestamp,
}

impl Facts {
    pub fn has_turn(&self) -> bool {
        self.machine.label(EVACUATING).is_some()
    }

    pub fn is_protected_member(&self) -> bool {
        self.quorum.is_some() && !self.guest.may_lose_data
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeState {
    /// There may be a Node that cannot be drained.
    Unseen,
    /// There has never been one.
    Absent,
    Schedulable,
    Cordoned {
        is_empty: bool,
    },
}

/// The objects that an evacuation's actions are aimed at.
#[derive(Debug, Default)]
pub struct Subjects {
    pub node: Option<Arc<Node>>,
    pub migration: Option<Arc<VirtualMachineInstanceMigration>>,
    /// `None` unless the Node is being drained and the watches have started.
    pub pods: Option<Result<Remaining, Error>>,
}
