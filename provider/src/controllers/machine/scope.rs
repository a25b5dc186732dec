//! What observing and acting share during one pass over one machine.

use std::sync::Arc;

use capkv_api::machine::KubevirtMachine;
use capkv_runtime::client::{Client, Error, Result};
use capkv_runtime::controller::actions::Outcome;
use capkv_runtime::controller::pass::Pass;
use serde::Serialize;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard};

use super::state::{MachineState, State};
use crate::connections::tenant::Tenant;
use crate::context::Context;
use crate::vm::facts::MachineFacts;
use crate::vm::look_up::InfraClients;

pub struct Scope<'a> {
    pub context: &'a Context<'a>,
    pub state: &'a State,
    pub pass: &'a Pass,
    pub machine_state: Arc<MachineState>,
    pub seen: MachineFacts,
    infra: Option<InfraClients>,
    pub tenant: Option<Tenant>,
    pub locks: Locks,
}

/// What is taken before a fact is read, and held until the actions that rest on it are done.
#[derive(Default)]
pub struct Locks {
    pub cluster_name: Option<OwnedMutexGuard<()>>,
    pub using_user_data: Option<OwnedRwLockReadGuard<()>>,
    pub deleting_user_data: Option<OwnedRwLockWriteGuard<()>>,
}

impl<'a> Scope<'a> {
    pub fn new(
        context: &'a Context<'a>,
        state: &'a State,
        pass: &'a Pass,
        seen: MachineFacts,
        infra: Option<InfraClients>,
    ) -> Self {
        let machine_state = state.of_machine(pass, &seen.machine);
        Self {
            context,
            state,
            pass,
            machine_state,
            seen,
            infra,
            tenant: None,
            locks: Locks::default(),
        }
    }

    pub fn machine(&self) -> &KubevirtMachine {
        &self.seen.machine
    }

    pub fn infra(&self) -> Result<&InfraClients> {
        self.infra
            .as_ref()
            .ok_or_else(|| Error::other("the infra cluster was not observed"))
    }

    pub fn infra_client(&self) -> Result<&Client> {
        Ok(&self.infra()?.connection.client)
    }

    /// The VM's.
    pub fn namespace(&self) -> Result<&str> {
        let infra = self
            .seen
            .infra
            .as_ref()
            .map_err(|_| Error::other("the infra cluster was not observed"))?;
        Ok(&infra.placement.namespace)
    }

    pub fn tenant(&self) -> Result<&Tenant> {
        self.tenant
            .as_ref()
            .ok_or_else(|| Error::other("the tenant was not observed"))
    }

    pub async fn patch_machine(&self, patch: &impl Serialize) -> Result<Outcome> {
        self.context
            .kubevirt_machines
            .merge(self.pass, self.machine(), patch)
            .await?;
        Ok(Outcome::Changed)
    }

    /// Makes a creation on the machine's behalf. If it gets no clear answer, the machine's deletion waits.
    pub async fn track<T>(&self, creation: impl Future<Output = Result<T>>) -> Result<T> {
        self.state.pending_creates.track(self.machine(), creation).await
    }
}
