//! Taints the Node of a stopped VM, and deletes that of a VM which is gone.

use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_api::node::Node;
use capkv_runtime::client::Result;
use capkv_runtime::controller::pass::Pass;
use kube::api::DeleteParams;
use serde_json::json;

use super::Nodes;
use super::decide::taints_without;
use crate::infra::vms::Sighting;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// For a VM that lacks the cluster's label, and so cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

impl Nodes<'_> {
    /// Returns whether it changed the Node. Only a provider ID is sure enough a link to act on.
    pub(super) async fn follow_vm(&self, pass: &Pass, node: &Node) -> Result<bool> {
        let Some(name) = node.provider_id().and_then(names::vm_of_provider_id) else {
            return Ok(false);
        };
        let context = self.context;
        let vmi = context.instance(pass, name).map(|(vmi, _)| vmi);
        if vmi.is_some() {
            self.seen.lock().insert(node.name().into());
        }
        if node.is_ready() {
            return self.set_shutdown_taint(pass, node, false).await;
        }
        if vmi.is_some_and(|vmi| !vmi.has_ended()) {
            return Ok(false);
        }
        let (mut has_vms, mut unseen) = (false, None);
        for site in &context.sites {
            match site.look_for(pass, name).await {
                Ok(Sighting::Nothing { has_other_vms }) => {
                    let domain = site.place.domain.as_ref().map(|it| it.name.as_str());
                    has_vms |= has_other_vms && domain == node.annotation(annotation::FAILURE_DOMAIN);
                }
                Ok(Sighting::Vm { is_running, is_watched }) => {
                    self.seen.lock().insert(node.name().into());
                    if !is_watched {
                        pass.wake_after(POLL_INTERVAL);
                    }
                    return Ok(!is_running && self.set_shutdown_taint(pass, node, true).await?);
                }
                Err(error) => unseen = Some(error),
            }
        }
        if let Some(error) = unseen {
            return Err(error);
        }
        // A VM in a cluster that we were not told of seems gone too, and with the wrong namespace all do.

        let was_here = node.annotation(annotation::VM_ADDRESSES).is_some() && has_vms;
        if context.has_unusable_domain || !(was_here || self.seen.lock().contains(node.name())) {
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
        if node.has_taint(SHUTDOWN) == present {
            return Ok(false);
        }
        let mut taints = taints_without(node, SHUTDOWN);
        taints.extend(present.then(|| json!({ "key": SHUTDOWN, "effect": "NoSchedule" })));
        self.context.nodes.patch(pass, node, json!({ "spec": { "taints": taints } })).await?;
        tracing::info!(present, "set the Node's shutdown taint");
        Ok(true)
    }
}
