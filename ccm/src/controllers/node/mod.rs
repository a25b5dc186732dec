//! Initialises tenant Nodes, and keeps them true to their VMs.

mod decide;
mod labels;
mod lifecycle;

use std::collections::HashSet;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_api::node::Node;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::context::Context;
use crate::infra::instance::{self, NoMatch};
use crate::infra::vms::Place;
use decide::{Step, UNINITIALIZED};
use labels::Host;

pub struct Nodes<'a> {
    context: &'a Context<'a>,
    initialises: bool,
    follows_vms: bool,
    /// The Nodes whose VM has been seen.
    seen: Mutex<HashSet<String>>,
}

impl<'a> Nodes<'a> {
    pub fn new(context: &'a Context<'a>, initialises: bool, follows_vms: bool) -> Self {
        Self { context, initialises, follows_vms, seen: Mutex::default() }
    }

    pub async fn reconcile(&self, key: Key, pass: Pass) -> Result<Next> {
        let Some(node) = self.context.nodes.get(&pass, &key).filter(|node| !node.is_deleting()) else {
            self.context.clear_warning(&key);
            self.seen.lock().remove(&key.name);
            return Ok(Next::Forget);
        };
        if self.initialises && self.describe(&pass, &node).await? {
            return Ok(Next::Now);
        }
        if self.follows_vms {
            self.follow_vm(&pass, &node).await.inspect_err(|error| {
                if !error.is_conflict() {
                    self.context.warn(
                        node.as_ref(),
                        "DeletingNodeFailed",
                        &format!("Cannot tell whether its VM is gone: {error}"),
                    );
                }
            })?;
        }
        Ok(Next::OnChange)
    }

    /// Returns whether it changed the Node.
    async fn describe(&self, pass: &Pass, node: &Node) -> Result<bool> {
        let context = self.context;
        let (vmis, places): (Vec<_>, Vec<_>) = match instance::stated_name(node) {
            Ok(Some(name)) => context.instance(pass, name).into_iter().unzip(),
            Ok(None) => context.instances(pass).into_iter().unzip(),
            Err(_) => Default::default(),
        };
        let vmi = match instance::find(node, &vmis) {
            Ok(vmi) => vmi.as_ref(),
            Err(NoMatch::Missing) if !node.has_taint(UNINITIALIZED) => return Ok(false),
            Err(cause) => {
                context.warn(node, "InstanceNotFound", &self.explain(&cause));
                return Ok(false);
            }
        };
        let Some((_, place)) = vmis.iter().zip(places).find(|(it, _)| it.name() == vmi.name()) else {
            return Ok(false);
        };
        let patch = match decide::decide(node, vmi) {
            Step::SetAddresses(addresses) => {
                context.nodes.patch_status(pass, node, json!({ "addresses": addresses })).await?;
                tracing::info!("set the Node's addresses");
                return Ok(true);
            }
            Step::RecordAddresses(record) => {
                let domain = place.domain.as_ref().map(|domain| &domain.name);
                let annotations =
                    json!({ annotation::VM_ADDRESSES: record, annotation::FAILURE_DOMAIN: domain });
                json!({ "metadata": { "annotations": annotations } })
            }
            Step::Initialize => {
                context
                    .nodes
                    .patch(pass, node, decide::initialization(node, vmi, &self.host(node, vmi, place).await?))
                    .await?;
                context.events.normal(node, "Synced", &format!("Initialised from VM {}", vmi.name()));
                return Ok(true);
            }
            step @ (Step::Nothing | Step::WaitForAddress(_)) => {
                if let (Step::WaitForAddress(ip), true) = (step, vmi.is_running()) {
                    context.warn(
                        node,
                        "NodeIPNotFound",
                        &format!("The kubelet was given the address {ip}, which its VM does not report"),
                    );
                }
                let Some(patch) = self.relabelling(node, vmi, place).await? else { return Ok(false) };
                tracing::info!("updating the Node's labels");
                patch
            }
        };
        context.nodes.patch(pass, node, patch).await.map(|_| true)
    }

    async fn relabelling(
        &self,
        node: &Node,
        vmi: &VirtualMachineInstance,
        place: &Place,
    ) -> Result<Option<Value>> {
        if self.context.config.instances_v2.sync_labels && vmi.is_running() && labels::are_stale(node, vmi) {
            return Ok(Some(json!({ "metadata": labels::patch(vmi, &self.host(node, vmi, place).await?) })));
        }
        let labels = labels::from_twins(node);
        Ok((!labels.is_empty()).then(|| json!({ "metadata": { "labels": labels } })))
    }

    async fn host(&self, node: &Node, vmi: &VirtualMachineInstance, place: &Place) -> Result<Host> {
        let Some(name) = vmi.host().filter(|_| self.context.config.instances_v2.zone_and_region_enabled)
        else {
            return Ok(Host::NotWanted);
        };
        match place.client.get::<Node>(&Key::new("", name)).await {
            Err(error) if error.is_forbidden() => {
                let message = "The CCM may not get infra Nodes, so only a VM's node selector can give its zone and \
                               region. Allow that, or set instancesV2.zoneAndRegionEnabled to false";
                self.context.warn(node, "ZoneUnknown", message);
                Ok(Host::Unreadable)
            }
            read => Ok(read?.map_or(Host::Unreadable, |host| Host::Read(host.into()))),
        }
    }

    fn explain(&self, cause: &NoMatch) -> String {
        match cause {
            NoMatch::Missing => {
                format!("No running VM of cluster {} matches this Node", self.context.cluster)
            }
            NoMatch::Ambiguous => {
                "Several VMs have this Node's hostname or system UUID; give each its own".into()
            }
            NoMatch::ForeignProviderId => "This Node's provider ID does not name a KubeVirt VM".into(),
        }
    }
}
