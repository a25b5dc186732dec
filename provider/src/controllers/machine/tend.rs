//! The end of a pass that had nothing to make or delete: upkeep, and the status.

use std::time::{Duration, Instant};

use capkv_api::condition::READY;
use capkv_api::machine::KubevirtMachineStatus;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_runtime::client::Result;
use capkv_runtime::controller::queue::Next;
use jiff::Timestamp;
use serde_json::json;

use super::evacuation::{self, Progress, promptly};
use super::observe::{self, Tenant};
use super::status::{self, Findings};
use super::{Actor, member, network_data, replacement};
use crate::status::verdict::{Halt, Tone, Verdict};

/// A VM that is starting passes through several states, and each write wakes Cluster API too.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

impl Actor<'_> {
    /// A failure of one chore holds up neither the others nor the status.
    pub(super) async fn tend(&self, vm: &Verdict) -> Result<Next> {
        let Self { context, pass, machine, seen, .. } = *self;
        let is_alive = !machine.is_deleting();
        let mut tenant = match is_alive && (machine.is_provisioned() || evacuation::concerns(seen)) {
            true => observe::tenant(context, pass, seen).await,
            false => Err(Halt::Loading),
        };
        let mut retry = matches!(tenant, Err(Halt::Unwatched(_)));
        // First, so that one status tells of both the machine and its Node.
        if let Ok(tenant) = &mut tenant
            && let Err(error) = self.identify_node(tenant).await
        {
            if !error.is_conflict() {
                tracing::warn!(error = error.to_string(), "cannot set the Node's provider ID; retrying");
            }
            retry = true;
        }
        let mut found = Findings {
            node: tenant.as_ref().ok().and_then(|tenant| tenant.node.as_deref()),
            node_verdict: match &tenant {
                Ok(tenant) => Some(status::node_verdict(machine, tenant.node.as_deref())),
                Err(halt) => halt.verdict().cloned(),
            },
            ..Findings::default()
        };

        let control_plane =
            if is_alive && !seen.is_out_of_sight() { self.control_plane().await? } else { None };
        if let Some(control_plane) = &control_plane {
            found.member = match self.protect_member(control_plane).await? {
                Ok(true) => return Ok(Next::Now),
                Ok(false) => member::warning(seen),
                Err(halt) => {
                    retry |= matches!(halt, Halt::Unwatched(_));
                    halt.verdict().cloned()
                }
            };
        }
        let loss = control_plane.as_ref().and_then(|control_plane| member::loss(seen, control_plane));
        let (vm, is_dead) = match &loss {
            Some(loss) => (&loss.verdict, loss.may_be_replaced),
            None => (vm, replacement::is_dead(seen, vm)),
        };

        if is_alive {
            let plan = self.plan_evacuation(tenant.as_ref().ok(), control_plane.as_ref()).await;
            if let Err(error) = self.request_replacement(vm, is_dead, plan.wants_replacement).await {
                tracing::warn!(error = error.to_string(), "cannot tell the Machine's health check; retrying");
                retry = true;
            }
            match self.evacuate(plan, tenant.as_ref().ok()).await? {
                Progress::Stepped => return Ok(Next::Now),
                Progress::Resting(verdict) => found.evacuation = verdict,
                Progress::Retrying(verdict) => (found.evacuation, retry) = (Some(verdict), true),
            }
            if let Err(error) = network_data::own_claims(context, pass, machine).await {
                tracing::warn!(error = error.to_string(), "cannot take back an IPAddressClaim; retrying");
                retry = true;
            }
            if let Err(halt) = self.refresh_user_data().await {
                retry |= matches!(halt, Halt::Unwatched(_));
                found.user_data = halt.verdict().cloned();
            }
        }

        let (status, ready) = status::status(seen, vm, &found, Timestamp::now());
        self.remembered.tally.set(Some(&ready));
        let age = self.remembered.last_report.lock().map_or(Duration::MAX, |at| at.elapsed());
        match PROGRESS_INTERVAL
            .checked_sub(age)
            .filter(|_| ready.tone == Tone::Waiting && status::is_progress(machine, &status))
        {
            Some(wait) => pass.wake_after(wait),
            None => self.write_status(status).await?,
        }
        let before = machine.status.as_ref().map_or(&[][..], |status| &status.conditions);
        for (kind, verdict) in std::iter::once((READY, &ready)).chain(found.transient()) {
            verdict.announce(kind, &context.events, machine, before);
        }
        Ok(if retry { Next::Retry } else { Next::OnChange })
    }

    async fn request_replacement(&self, vm: &Verdict, is_dead: bool, for_evacuation: bool) -> Result<()> {
        let Some(owner) = self.seen.owner.as_deref() else { return Ok(()) };
        let Some(request) = replacement::change(self.seen, owner, vm, is_dead, for_evacuation) else {
            return Ok(());
        };
        let patch = json!({ "metadata": { "annotations": { annotation::REMEDIATE_MACHINE: request } } });
        self.context.machines.patch(self.pass, owner, patch).await?;
        match request {
            Some(_) => self.context.events.warning(
                self.machine,
                "RemediationRequested",
                "Asked a MachineHealthCheck to replace the Machine",
            ),
            None => self.context.events.normal(
                self.machine,
                "RemediationWithdrawn",
                "The Machine no longer needs replacing",
            ),
        }
        Ok(())
    }

    /// A CCM would set the same ID, so there is no need to know whether one runs.
    async fn identify_node(&self, tenant: &mut Tenant) -> Result<()> {
        let is_due = self.machine.is_provisioned() && self.seen.our_vm().is_some();
        let Some(node) = tenant.node.as_deref().filter(|node| is_due && node.provider_id().is_none()) else {
            return Ok(());
        };
        let patch = json!({ "spec": { "providerID": names::provider_id(self.machine.name()) } });
        promptly(tenant.nodes.patch(self.pass, node, patch)).await?;
        self.context.events.normal(
            self.machine,
            "NodeUpdated",
            &format!("Set the provider ID of Node {}", node.name()),
        );
        tenant.node = observe::node(self.pass, &tenant.nodes, self.machine, self.seen.hostname());
        Ok(())
    }

    pub(super) async fn write_status(&self, status: KubevirtMachineStatus) -> Result<()> {
        if self.machine.status.as_ref() != Some(&status) {
            self.context.kubevirt_machines.patch_status(self.pass, self.machine, json!(status)).await?;
            *self.remembered.last_report.lock() = Some(Instant::now());
        }
        Ok(())
    }
}
