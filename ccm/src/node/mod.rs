//! Initialises tenant Nodes, and keeps their addresses true.

mod decide;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::pass::Pass;
use capkv_runtime::queue::Next;
use k8s_openapi::api::core::v1::Node;
use serde_json::json;

use crate::context::Context;
use crate::instance::{self, NoMatch};
use decide::{Step, UNINITIALIZED};

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(node) = context.nodes.get(&pass, &key) else {
        context.clear_warning(&key);
        return Ok(Next::Forget);
    };
    let vmis = context.vmis.all(&pass);
    let vmi = match instance::find(&node, &vmis) {
        Ok(vmi) => vmi,
        Err(cause) => {
            if instance::has_taint(&node, UNINITIALIZED) {
                context.warn(node.as_ref(), "InstanceNotFound", &explain(context, &cause));
            }
            return Ok(Next::OnChange);
        }
    };
    match decide::decide(&node, vmi) {
        Step::Nothing => return Ok(Next::OnChange),
        Step::SetAddresses(addresses) => {
            context.nodes.patch_status(&pass, &node, json!({ "addresses": addresses })).await?;
            tracing::info!("set the Node's addresses");
        }
        Step::RecordAddresses(record) => {
            let patch = json!({ "metadata": { "annotations": { annotation::VM_ADDRESSES: record } } });
            context.nodes.patch(&pass, &node, patch).await?;
        }
        Step::Initialize => {
            let host = host(context, &node, vmi).await?;
            context.nodes.patch(&pass, &node, decide::initialization(&node, vmi, host.as_ref())).await?;
            context.events.normal(node.as_ref(), "Synced", &format!("Initialised from VM {}", vmi.name()));
        }
    }
    Ok(Next::Now)
}

/// The infra Node that gives the zone and region, if those are wanted and may be read.
async fn host(context: &Context<'_>, node: &Node, vmi: &VirtualMachineInstance) -> Result<Option<Node>> {
    let Some(name) = vmi.host().filter(|_| context.config.instances_v2.zone_and_region_enabled) else {
        return Ok(None);
    };
    match context.infra.get::<Node>(&Key::new("", name)).await {
        Err(error) if error.is_forbidden() => {
            let message = "No zone or region: the CCM may not get infra Nodes. Allow that, or set \
                           instancesV2.zoneAndRegionEnabled to false";
            context.warn(node, "ZoneUnknown", message);
            Ok(None)
        }
        other => other,
    }
}

fn explain(context: &Context<'_>, cause: &NoMatch) -> String {
    match cause {
        NoMatch::Missing => format!("No running VM of cluster {} matches this Node", context.cluster),
        NoMatch::Ambiguous => "Several VMs have this Node's hostname; give each its own".into(),
        NoMatch::ForeignProviderId => "This Node's provider ID does not name a KubeVirt VM".into(),
    }
}
