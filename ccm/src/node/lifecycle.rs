//! Taints the Node of a stopped VM, and deletes that of a VM which is gone.

use std::time::Duration;

use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_runtime::cache::{Cache, Watch};
use capkv_runtime::client::{Key, Result};
use capkv_runtime::pass::Pass;
use k8s_openapi::api::core::v1::Node;
use kube::api::DeleteParams;
use serde_json::json;

use super::Nodes;
use super::decide::taints_without;
use crate::instance::{self, has_taint};

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// For a VM that lacks the cluster's label, and so cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

impl Nodes<'_> {
    /// Returns whether it changed the Node. Only a provider ID is sure enough a link to act on.
    pub(super) async fn follow_vm(&self, pass: &Pass, node: &Node) -> Result<bool> {
        let Some(name) = instance::provider_id(node).and_then(names::vm_of_provider_id) else {
            return Ok(false);
        };
        let (context, key) = (self.context, Key::new(self.context.namespace, name));
        if context.vmis.get(pass, &key).is_some() {
            self.seen.lock().insert(node.name().into());
        }
        if instance::ready_condition(node).is_some() {
            return self.set_shutdown_taint(pass, node, false).await;
        }
        if context.vmis.get(pass, &key).is_some_and(|vmi| !vmi.has_ended()) {
            return Ok(false);
        }
        let vms = self.vms.get_or_start(pass, (), || {
            let watch =
                Watch::<VirtualMachine>::labelled(format!("{}={}", label::CLUSTER_NAME, context.cluster))
                    .trim(|vm| (vm.spec, vm.status, vm.metadata.annotations) = Default::default())
                    .within_budget(context.cache_budget);
            Cache::namespaced(context.infra, Some(context.namespace), watch)
        });
        let (vm, vmi) =
            tokio::try_join!(vms.get_live(pass, &key), context.infra.get::<VirtualMachineInstance>(&key))?;
        if vm.is_some() || vmi.is_some() {
            self.seen.lock().insert(node.name().into());
            if vms.get(pass, &key).is_none() {
                pass.wake_after(POLL_INTERVAL);
            }
            return Ok(
                vmi.is_none_or(|vmi| vmi.has_ended()) && self.set_shutdown_taint(pass, node, true).await?
            );
        }
        // A VM in another infra cluster seems gone too, and with the wrong namespace all of them do.
        let was_here = node.annotation(annotation::VM_ADDRESSES).is_some() && !vms.all(pass).is_empty();
        if !was_here && !self.seen.lock().contains(node.name()) {
            return Ok(false);
        }
        context.tenant.delete_unchanged(node, DeleteParams::default()).await?;
        context.events.normal(
            node,
            "DeletingNode",
            &format!("Deleted the Node, since VM {name} no longer exists"),
        );
        Ok(true)
    }

    async fn set_shutdown_taint(&self, pass: &Pass, node: &Node, present: bool) -> Result<bool> {
        if has_taint(node, SHUTDOWN) == present {
            return Ok(false);
        }
        let mut taints = taints_without(node, SHUTDOWN);
        taints.extend(present.then(|| json!({ "key": SHUTDOWN, "effect": "NoSchedule" })));
        self.context.nodes.patch(pass, node, json!({ "spec": { "taints": taints } })).await?;
        tracing::info!(present, "set the Node's shutdown taint");
        Ok(true)
    }
}
