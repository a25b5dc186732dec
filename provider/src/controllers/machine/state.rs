//! What the machine controller keeps between passes. None of it is needed after a restart.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use capkv_api::drain_rule::MachineDrainRule;
use capkv_api::ipam::IPAddressClaim;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::finalizer;
use capkv_runtime::client::Key;
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::{Pass, Shared, Staleness};
use capkv_runtime::controller::pending_creates::PendingCreates;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, RwLock};
use tokio_util::task::AbortOnDropHandle;

use super::evacuation::pods::Round;
use super::metrics::MachineGauge;
use super::recent::RecentMachines;
use super::reconnection::Reconnections;
use crate::context::Context;
use crate::status::Verdict;

#[derive(Default)]
pub struct State {
    pub pending_creates: PendingCreates,
    pub recent: RecentMachines,
    pub reconnections: Reconnections,
    /// By the machine's UID.
    machines: Shared<String, MachineState>,
    /// Keeps one machine from deleting a shared user-data Secret while another starts to use it.
    pub user_data_locks: Shared<Key, RwLock<()>>,
    /// By infra namespace and cluster name. Keeps two clusters of one name from both making a first VM there.
    pub name_locks: Shared<Key, tokio::sync::Mutex<()>>,
    /// By the VMI's UID and address. A check ends when no pass asks for it.
    pub ssh_checks: Shared<(String, IpAddr), OnceCell<SshCheck>>,
    /// Watches on the namespaces in which a machine has static addresses.
    pub address_claims: Shared<String, Cache<IPAddressClaim>>,
    /// Watches on the namespaces in which a Node is being drained.
    pub drain_rules: Shared<String, Cache<MachineDrainRule>>,
}

#[derive(Default)]
pub struct MachineState {
    pub last_error: Mutex<Option<String>>,
    pub eviction_round: Mutex<Option<Round>>,
    pub user_data_sync: Mutex<Option<UserDataSync>>,
    pub last_report: Mutex<Option<Instant>>,
    pub gauge: MachineGauge,
}

/// When the user data was last compared with its source. It spares an idle machine from reading either Secret.
pub struct UserDataSync {
    pub source: Staleness,
    /// The UID of the instance that was starting then.
    pub instance: Option<String>,
}

/// An ssh check that runs in the background.
pub struct SshCheck {
    pub latest: Arc<Mutex<Verdict>>,
    pub _task: Option<AbortOnDropHandle<()>>,
}

impl State {
    pub fn start(context: &Context<'_>) -> Self {
        let state = Self::default();
        // A former leader may have been in the middle of making a VM.
        for machine in context.kubevirt_machines.all(&Pass::unwatched()) {
            if machine.has_finalizer(finalizer::MACHINE) && !machine.is_provisioned() {
                state.pending_creates.assume_pending(machine.as_ref());
            }
        }
        state
    }

    /// It lasts for as long as each pass over the machine asks for it.
    pub fn of_machine(&self, pass: &Pass, machine: &KubevirtMachine) -> Arc<MachineState> {
        self.machines
            .get_or_start(pass, machine.unique_id().into(), MachineState::default)
    }
}
