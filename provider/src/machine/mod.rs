//! KubevirtMachine: one VM, made once, followed by watch and deleted before the finalizer goes.

mod decide;
mod observe;
mod status;
mod user_data;
mod vm;

use capkv_api::capi::Machine;
use capkv_api::machine::{KubevirtMachine, KubevirtMachineStatus};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer};
use capkv_runtime::client::{Error, Key, Result, finalizers};
use capkv_runtime::pass::Pass;
use capkv_runtime::queue::Next;
use jiff::Timestamp;
use kube::api::DeleteParams;
use serde_json::{Value, json};
use tokio::sync::RwLock;

use crate::context::{Context, unreachable};
use crate::placement::Placement;
use crate::verdict::{Halt, Verdict};
use decide::{Observed, Step, decide};
use observe::{Vms, observe};

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let machine = context.kubevirt_machines.get(&pass, &key);
    let Some(machine) = machine.filter(|machine| context.passes_filter(machine.as_ref())) else {
        return Ok(Next::Forget);
    };
    let (mut seen, mut vms) = observe(context, &pass, &machine, false).await?;
    if decide(&seen) == Step::Confirm {
        (seen, vms) = observe(context, &pass, &machine, true).await?;
    }
    Actor { context, pass: &pass, seen: &seen, machine: &machine, vms }.perform(decide(&seen)).await
}

struct Actor<'a> {
    context: &'a Context<'a>,
    pass: &'a Pass,
    seen: &'a Observed,
    machine: &'a KubevirtMachine,
    vms: Option<Vms>,
}

impl Actor<'_> {
    async fn perform(&self, step: Step<'_>) -> Result<Next> {
        let outcome = match step {
            Step::Nothing => Ok(Next::OnChange),
            Step::Confirm => Ok(Next::Retry),
            Step::Halt(halt) => Err(halt),
            Step::Report(verdict) => return self.report(&verdict).await,
            Step::ReportPaused => {
                self.write_status(status::paused(self.machine, Timestamp::now())).await?;
                Ok(Next::OnChange)
            }
            Step::Claim { placement, user_data } => return self.claim(placement, user_data).await,
            Step::CreateVm { placement, owner, bootstrap_secret } => {
                self.create_vm(placement, owner, bootstrap_secret).await
            }
            Step::SetProviderId => {
                return self
                    .patch(json!({ "spec": { "providerID": names::provider_id(self.machine.name()) } }))
                    .await;
            }
            Step::DeleteVm(vm) => {
                self.deleted(self.vms()?.client().delete(vm, DeleteParams::background()).await)
            }
            Step::DeleteVmi(vmi) => {
                self.deleted(self.vms()?.client().delete(vmi, DeleteParams::background()).await)
            }
            Step::Release(placement) => match self.delete_user_data(placement).await {
                Ok(()) => return self.release().await,
                Err(error) => Err(deletion_failed("the user-data Secret", &error)),
            },
        };
        match outcome {
            Ok(next) => Ok(next),
            Err(Halt::Loading) => Ok(Next::OnChange),
            Err(Halt::Watched(verdict)) => self.report(&verdict).await,
            Err(Halt::Unwatched(verdict)) => self.report(&verdict).await.map(|_| Next::Retry),
        }
    }

    async fn claim(&self, placement: &Placement, user_data: Option<String>) -> Result<Next> {
        if let Some(vm) = self.seen.our_vm() {
            user_data::adopt(self.vms()?.client(), vm, self.machine).await?;
        }
        self.context.take_secret_along(self.machine, placement).await;
        let mut patch = placement.claim(self.machine, finalizer::MACHINE);
        patch["metadata"]["annotations"][annotation::USER_DATA_SECRET] = json!(user_data);
        self.patch(patch).await
    }

    async fn create_vm(
        &self,
        placement: &Placement,
        owner: &Machine,
        bootstrap_secret: &str,
    ) -> std::result::Result<Next, Halt> {
        let Self { context, pass, machine, .. } = *self;
        let vms = self.vms().map_err(unreachable)?;
        let key = Key::new(&placement.namespace, machine.name());
        let secret = Key::new(&placement.namespace, &names::user_data_secret(bootstrap_secret));
        let vm = vm::build(machine, owner, &secret.name).map_err(|cause| {
            Halt::Watched(Verdict::problem("InvalidVMTemplate", format!("Cannot make a VM: {cause}")))
        })?;
        let data =
            user_data::read_source(&context.secrets, pass, &Key::new(machine.ns(), bootstrap_secret)).await?;

        let lock = context.user_data_locks.get_or_start(pass, secret.clone(), RwLock::default);
        let _in_use = lock.read().await;
        user_data::write(vms.client(), &secret, machine, &owner.spec.cluster_name, data).await?;
        match vms.create(pass, &key.namespace, &vm).await {
            Ok(_) => {
                context.events.normal(machine, "VMCreated", &format!("Created VirtualMachine {key}"));
                Ok(Next::Now)
            }
            Err(error) if error.is_conflict() => match vms.get_live(pass, &key).await.map_err(unreachable)? {
                Some(other) if !decide::owns(machine, other.as_ref()) => Err(decide::name_conflict(&key)),
                _ => Ok(Next::Retry),
            },
            Err(error) => {
                let message = format!("Cannot create VirtualMachine {key}: {error}");
                Err(Halt::Unwatched(Verdict::problem("VMCreateFailed", message)))
            }
        }
    }

    fn deleted(&self, outcome: Result<()>) -> std::result::Result<Next, Halt> {
        outcome.map_err(|error| deletion_failed("the VM", &error))?;
        self.context.events.normal(self.machine, "VMDeleted", "Asked KubeVirt to delete the VM");
        Ok(Next::OnChange)
    }

    async fn delete_user_data(&self, placement: &Placement) -> Result<()> {
        let name = self.machine.annotation(annotation::USER_DATA_SECRET);
        // A VM that has lost its ownership labels is left alone, and still needs its Secret.
        let disowned_vm = self.seen.infra.as_ref().ok().and_then(|infra| infra.vm.as_deref());
        let Some(name) = name.filter(|name| disowned_vm.and_then(|vm| vm.user_data_secret()) != Some(name))
        else {
            return Ok(());
        };
        let key = Key::new(&placement.namespace, name);
        let lock = self.context.user_data_locks.get_or_start(self.pass, key.clone(), RwLock::default);
        let _exclusive = lock.write().await;
        user_data::delete_if_unused(self.vms()?, self.pass, &key, self.machine).await
    }

    async fn release(&self) -> Result<Next> {
        let remaining = finalizers(self.machine, finalizer::MACHINE, false);
        self.patch(json!({ "metadata": { "finalizers": remaining } })).await?;
        tracing::info!("no VM of this machine is left; removed the finalizer");
        Ok(Next::OnChange)
    }

    async fn report(&self, vm: &Verdict) -> Result<Next> {
        let Self { context, pass, machine, seen, .. } = *self;
        let tenant =
            match seen.cluster.as_deref().filter(|_| machine.is_provisioned() && !machine.is_deleting()) {
                Some(cluster) => context.tenant(pass, cluster).await,
                None => Err(Halt::Loading),
            };
        let found = tenant.map(|(_, nodes)| (observe::node(pass, &nodes, machine, seen.our_vmi()), nodes));
        let node_verdict = match &found {
            Ok((node, _)) => Some(status::node_verdict(machine, node.as_deref())),
            Err(halt) => halt.verdict().cloned(),
        };

        let (status, ready) = status::status(seen, vm, node_verdict.as_ref(), Timestamp::now());
        self.write_status(status).await?;
        ready.announce(
            &context.events,
            machine,
            machine.status.as_ref().map_or(&[], |status| &status.conditions),
        );

        match found {
            // A CCM would set the same ID, so there is no need to know whether one runs.
            Ok((Some(node), nodes)) if status::provider_id_of(&node).is_none() && seen.our_vm().is_some() => {
                let patch = json!({ "spec": { "providerID": names::provider_id(machine.name()) } });
                nodes.patch(pass, &node, patch).await?;
                context.events.normal(
                    machine,
                    "NodeUpdated",
                    &format!("Set the provider ID of Node {}", node.name()),
                );
                Ok(Next::Now)
            }
            Err(Halt::Unwatched(_)) => Ok(Next::Retry),
            _ => Ok(Next::OnChange),
        }
    }

    async fn write_status(&self, status: KubevirtMachineStatus) -> Result<()> {
        if self.machine.status.as_ref() != Some(&status) {
            self.context.kubevirt_machines.patch_status(self.pass, self.machine, json!(status)).await?;
        }
        Ok(())
    }

    async fn patch(&self, patch: Value) -> Result<Next> {
        self.context.kubevirt_machines.patch(self.pass, self.machine, patch).await.map(|_| Next::Now)
    }

    fn vms(&self) -> Result<&Vms> {
        self.vms.as_ref().ok_or_else(|| Error::other("the infra cluster was not observed"))
    }
}

fn deletion_failed(what: &str, error: &Error) -> Halt {
    Halt::Unwatched(Verdict::problem("DeletionFailed", format!("Cannot delete {what}: {error}")))
}
