//! Initialises tenant Nodes, and keeps them true to their VMs.

mod addresses;
mod decide;
mod host_id;
mod labels;
mod observe;

use std::sync::atomic::Ordering;

use capkv_api::meta::Meta;
use capkv_api::names;
use capkv_api::node::{Node, NodeSpecPatch};
use capkv_runtime::client::{Key, Patch, Result};
use capkv_runtime::controller::actions::Outcome;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use k8s_openapi::api::core::v1::NodeStatus;
use kube::api::DeleteParams;

use crate::context::Context;
use crate::reason::Reason;
use decide::{Action, Plan, decide};
pub use observe::State;
use observe::observe;

pub async fn reconcile(context: &Context<'_>, state: &State, key: Key, pass: Pass) -> Result<Next> {
    let Some(node) = context.nodes.get(&pass, &key).filter(|node| !node.is_deleting()) else {
        state.forget(&key.name);
        return Ok(Next::Forget);
    };
    let facts = observe(context, state, &pass, node).await?;
    let plan = decide(&facts);
    let outcome = match &plan.action {
        Some(action) => act(context, state, &pass, &facts.node, action).await,
        None => plan.failure.clone().map_or(Ok(Outcome::Settled), Err),
    };
    report(context, &pass, &facts.node, &plan, outcome)?.next()
}

async fn act(
    context: &Context<'_>,
    state: &State,
    pass: &Pass,
    node: &Node,
    action: &Action,
) -> Result<Outcome> {
    let nodes = &context.nodes;
    match action {
        Action::SetAddresses(addresses) => {
            let status = NodeStatus {
                addresses: Some(addresses.clone()),
                ..NodeStatus::default()
            };
            match nodes.merge_status(pass, node, &status).await {
                Ok(_) => tracing::info!("set the Node's addresses"),
                Err(error) if error.is_forbidden() => {
                    context.tenant.warn_of_missing(
                        "patch nodes/status",
                        "Nodes keep the addresses that their kubelets give them",
                    );
                    state.may_set_addresses.store(false, Ordering::Relaxed);
                }
                Err(error) => return Err(error),
            }
        }
        Action::RecordAddresses(patch) => _ = nodes.merge(pass, node, patch).await?,
        Action::Initialize(patch) => {
            let initialized = nodes.merge(pass, node, patch).await?;
            context.tell(
                node,
                Reason::Synced,
                &format!("Initialised from VM {}", vm_of(&initialized)),
            );
        }
        Action::SetLabels(patch) => {
            nodes.merge(pass, node, patch).await?;
            tracing::info!("updated the Node's labels");
        }
        Action::SetTaints(taints) => {
            let spec = NodeSpecPatch {
                taints: Some(taints.clone()),
                ..NodeSpecPatch::default()
            };
            nodes.merge(pass, node, &Patch::new().spec(spec)).await?;
            tracing::info!("changed the Node's shutdown taint");
            return Ok(Outcome::Settled);
        }
        Action::DeleteNode => {
            context
                .tenant
                .delete_unchanged(node, DeleteParams::default())
                .await?;
            context.tell(
                node,
                Reason::DeletingNode,
                &format!("Deleted the Node, since VM {} no longer exists", vm_of(node)),
            );
            return Ok(Outcome::Settled);
        }
    }
    Ok(Outcome::Changed)
}

fn vm_of(node: &Node) -> &str {
    node.provider_id()
        .and_then(names::vm_of_provider_id)
        .unwrap_or_default()
}

fn report(
    context: &Context<'_>,
    pass: &Pass,
    node: &Node,
    plan: &Plan,
    outcome: Result<Outcome>,
) -> Result<Outcome> {
    for (reason, message) in &plan.warnings {
        context.warn(pass, node, *reason, message);
    }
    let message = match (&outcome, &plan.action) {
        (Err(error), None) => format!("Cannot tell whether its VM is gone: {error}"),
        (Err(error), Some(Action::DeleteNode)) if !error.is_conflict() => {
            format!("Cannot delete the Node: {error}")
        }
        _ => return outcome,
    };
    context.warn(pass, node, Reason::DeletingNodeFailed, &message);
    Ok(Outcome::Failed)
}
