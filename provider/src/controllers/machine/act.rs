//! Performs one action for a machine.

use capkv_api::capi::Machine;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer, label};
use capkv_api::node::{Node, NodeSpecPatch};
use capkv_runtime::client::{Error, Key, Kind, NewObject, Patch};
use capkv_runtime::controller::actions::Outcome;
use kube::api::DeleteParams;
use serde_json::{Map, Value};

use super::action::Action;
use super::member::VmGuard;
use super::scope::Scope;
use super::{bootstrap, creation, evacuation, images, lifecycle, metrics, network, node, resize};
use crate::connections::target::infra_unreachable;
use crate::connections::tenant::with_tenant_timeout;
use crate::status::{Blocked, Failure, Reason, Verdict};
use crate::vm::facts::owns;
use crate::vm::member::is_member;

type Result<T> = std::result::Result<T, Failure>;

pub async fn act(scope: &Scope<'_>, action: &Action<'_>) -> Result<Outcome> {
    let machine = scope.machine();
    match action {
        Action::AdoptUserData(secret) => {
            let patch = Patch::new().label(label::CLUSTER_NAMESPACE, machine.ns());
            scope.infra_client()?.merge(*secret, &patch).await?;
        }
        Action::RecordPlacement(patch) | Action::RecordMember(patch) => {
            return Ok(scope.patch_machine(patch).await?);
        }
        Action::Image(action) => return use_image(scope, action).await,
        Action::CreateClaim(claim) => network::act::create_claim(scope, claim).await?,
        Action::CreateNetworkData(secret) => network::act::create_secret(scope, secret).await?,
        Action::UpdateNetworkData(old, new) => network::act::update_secret(scope, old, new).await?,
        Action::WriteUserData { user_data, is_unused } => {
            bootstrap::act::write(scope, user_data, *is_unused).await?
        }
        Action::CreateVm(vm) => return create_vm(scope, vm).await,
        Action::SetProviderId(patch) => {
            let outcome = scope.patch_machine(patch).await?;
            metrics::provisioned(
                machine,
                scope.seen.owner.as_deref().is_some_and(Machine::is_control_plane),
            );
            return Ok(outcome);
        }
        Action::SetNodeProviderId(node) => return set_node_provider_id(scope, node).await,
        Action::GuardVm(vm, patch) => return guard_vm(scope, vm, patch).await,
        Action::RequestReplacement(owner, value) => {
            mark_for_replacement(scope, owner, Some(value)).await?;
            let message = "Asked a MachineHealthCheck to replace the Machine";
            scope.context.warn(machine, Reason::RemediationRequested, message);
        }
        Action::WithdrawReplacement(owner) => {
            mark_for_replacement(scope, owner, None).await?;
            scope.context.tell(
                machine,
                Reason::RemediationWithdrawn,
                "The Machine no longer needs replacing",
            );
        }
        Action::Evacuate {
            action,
            subjects,
            verdict,
        } => {
            return evacuation::act::act(scope, action, subjects, verdict.as_ref()).await;
        }
        Action::Resize { action, verdict } => return resize::act::act(scope, action, verdict.as_ref()).await,
        Action::OwnClaim(claim) => network::act::own_claim(scope, claim).await?,
        Action::RefreshUserData { user_data, instance } => {
            bootstrap::act::refresh(scope, user_data, instance.clone()).await?;
        }
        Action::DeleteVm(vm) => stop(scope, *vm).await?,
        Action::DeleteVmi(vmi) => stop(scope, *vmi).await?,
        Action::DeleteOrphanVm(vm) => {
            scope
                .infra_client()?
                .delete(*vm, DeleteParams::background())
                .await?;
            tracing::warn!(
                vm = Key::of(*vm).to_string(),
                "deleted a VM whose machine has gone"
            );
        }
        Action::DeleteSecret(secret) => {
            let deleted = scope
                .infra_client()?
                .delete(*secret, DeleteParams::default())
                .await;
            deleted.map_err(|error| deletion_failed("the VM's Secrets", &error))?;
        }
        Action::ReleaseClaim(claim) => network::act::release_claim(scope, claim).await?,
        Action::RemoveFinalizer(placement) => {
            scope
                .state
                .recent
                .note_release(machine, (*placement).clone(), scope.infra()?.clone());
            if let Some(cluster) = scope.seen.cluster.as_deref().filter(|_| is_member(&scope.seen)) {
                let duration = scope.context.flags.tenant_reconnect_time;
                scope.state.reconnections.begin(Key::of(cluster), duration);
            }
            remove_finalizer(scope).await?;
        }
        Action::Abandon => {
            scope
                .context
                .warn(machine, Reason::Abandoned, "Left the VM, which could not be seen");
            remove_finalizer(scope).await?;
        }
    }
    Ok(Outcome::Settled)
}

async fn use_image(scope: &Scope<'_>, action: &images::Action<'_>) -> Result<Outcome> {
    let namespace = scope.namespace()?;
    let cache = scope.infra()?.connection.cached_images(scope.pass, namespace);
    let written = match action {
        images::Action::Import(image) => cache.create(scope.pass, namespace, image).await,
        images::Action::Use(image, patch) => cache.merge(scope.pass, image, patch).await,
    };
    match written {
        Ok(_) => Ok(Outcome::Settled),
        // Most often another machine of the same pool was first.
        Err(error) if error.is_conflict() => Err(Failure::Deferred(Verdict::waiting(
            Reason::DVPending,
            "Waiting for the image cache",
        ))),
        Err(error) => Err(images::failed(&error).into()),
    }
}

async fn create_vm(scope: &Scope<'_>, vm: &NewObject<Map<String, Value>>) -> Result<Outcome> {
    let machine = scope.machine();
    let vms = &scope.infra()?.vms;
    let key = Key::new(scope.namespace()?, machine.name());
    match scope.track(vms.create(scope.pass, &key.namespace, vm)).await {
        Ok(_) => {
            scope.context.tell(
                machine,
                Reason::VMCreated,
                &format!("Created VirtualMachine {key}"),
            );
            Ok(Outcome::Changed)
        }
        Err(error) if error.is_conflict() => {
            match vms.get_live(scope.pass, &key).await.map_err(infra_unreachable)? {
                Some(other) if !owns(machine, other.as_ref()) => Err(lifecycle::name_conflict(&key).into()),
                // The cache has yet to hear of it.
                _ => Ok(Outcome::Waiting),
            }
        }
        Err(error) => {
            let message = format!("Cannot create VirtualMachine {key}: {error}");
            let blocked = Blocked::UntilRetry(Verdict::problem(Reason::VMCreateFailed, message));
            let is_refused = error.is_about_content();
            Err(if is_refused {
                blocked.adding(creation::REMEDY)
            } else {
                blocked
            }
            .into())
        }
    }
}

/// No answer holds up the status or another action, since a tenant may answer whatever it likes.
async fn set_node_provider_id(scope: &Scope<'_>, node: &Node) -> Result<Outcome> {
    let machine = scope.machine();
    let spec = NodeSpecPatch {
        provider_id: Some(names::provider_id(machine.name())),
        ..NodeSpecPatch::default()
    };
    let patch = Patch::new().spec(spec);
    let name = node.name();
    match with_tenant_timeout(scope.tenant()?.nodes.merge(scope.pass, node, &patch)).await {
        Ok(written) if node::verdict(machine, Some(&written)).is_good() => {
            scope.context.tell(
                machine,
                Reason::NodeUpdated,
                &format!("Set the provider ID of Node {name}"),
            );
            Ok(Outcome::Settled)
        }
        Ok(written) => Err(Failure::Deferred(node::verdict(machine, Some(&written)))),
        Err(error) if error.is_conflict() => Err(Failure::Deferred(node::verdict(machine, Some(node)))),
        Err(error) => {
            let message = format!("Cannot set the provider ID of Node {name} yet: {error}");
            Err(Verdict::waiting(Reason::SettingProviderID, message).into())
        }
    }
}

async fn guard_vm(scope: &Scope<'_>, vm: &VirtualMachine, patch: &Patch<VmGuard>) -> Result<Outcome> {
    let Err(error) = scope.infra()?.vms.merge(scope.pass, vm, patch).await else {
        return Ok(Outcome::Changed);
    };
    let verdict = |error: &Error| {
        let message = format!(
            "Cannot set the VM's runStrategy, which takes the right to patch virtualmachines. After a crash it would \
             start blank, and could answer on the API address while the provider is down: {error}"
        );
        Verdict::problem(Reason::RestartNotPrevented, message)
    };
    if error.is_forbidden() {
        return Err(Blocked::UntilChange(verdict(&error)).into());
    }
    Err(Failure::unless_conflict(error, verdict))
}

async fn mark_for_replacement(scope: &Scope<'_>, owner: &Machine, value: Option<&str>) -> Result<()> {
    let patch = Patch::new().annotation(annotation::REMEDIATE_MACHINE, value);
    scope.context.machines.merge(scope.pass, owner, &patch).await?;
    Ok(())
}

/// Deletes a VM or its instance.
async fn stop(scope: &Scope<'_>, object: &impl Kind) -> Result<()> {
    let deleted = scope
        .infra_client()?
        .delete(object, DeleteParams::background())
        .await;
    deleted.map_err(|error| deletion_failed("the VM", &error))?;
    scope.context.tell(
        scope.machine(),
        Reason::VMDeleted,
        "Asked KubeVirt to delete the VM",
    );
    Ok(())
}

async fn remove_finalizer(scope: &Scope<'_>) -> Result<()> {
    scope
        .patch_machine(&Patch::new().remove_finalizer(scope.machine(), finalizer::MACHINE))
        .await?;
    tracing::info!("removed the finalizer");
    Ok(())
}

fn deletion_failed(what: &str, error: &Error) -> Verdict {
    Verdict::problem(Reason::DeletionFailed, format!("Cannot delete {what}: {error}"))
}
