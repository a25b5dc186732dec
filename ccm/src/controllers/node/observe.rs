//! Gathers the facts about one Node. It changes no object.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_api::node::Node;
use capkv_runtime::client::{Client, Key, Result};
use capkv_runtime::controller::pass::Pass;
use parking_lot::Mutex;

use super::decide::{Facts, Instance, Vm, decide, needs_host};
use super::labels::Host;
use crate::context::Context;
use crate::infra::instance::{self, NoMatch};
use crate::infra::vms::VmLookup;

/// For a VM that lacks the cluster's label, and so cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

pub struct State {
    initializes: bool,
    follows_vms: bool,
    /// The Nodes whose VM has been seen.
    seen: Mutex<HashSet<String>>,
}

impl State {
    pub fn new(initializes: bool, follows_vms: bool) -> Self {
        Self {
            initializes,
            follows_vms,
            seen: Mutex::default(),
        }
    }

    pub fn forget(&self, node: &str) {
        self.seen.lock().remove(node);
    }
}

pub async fn observe<'a>(
    context: &Context<'a>,
    state: &State,
    pass: &Pass,
    node: Arc<Node>,
) -> Result<Facts<'a>> {
    let mut facts = Facts {
        cluster: context.cluster,
        node: node.clone(),
        instance: None,
        vm: None,
    };
    if state.initializes {
        facts.instance = Some(find_instance(context, pass, &node).await?);
    }
    if let Some(name) = node.provider_id().and_then(names::vm_of_provider_id)
        && state.follows_vms
        && decide(&facts).action.is_none()
    {
        facts.vm = Some(find_vm(context, state, pass, &node, name).await);
    }
    Ok(facts)
}

async fn find_instance(
    context: &Context<'_>,
    pass: &Pass,
    node: &Node,
) -> Result<std::result::Result<Instance, NoMatch>> {
    let (vmis, targets): (Vec<_>, Vec<_>) = match instance::stated_name(node) {
        Ok(Some(name)) => context.instance(pass, name).into_iter().unzip(),
        Ok(None) => context.instances(pass).into_iter().unzip(),
        Err(cause) => return Ok(Err(cause)),
    };
    let vmi = match instance::find(node, &vmis) {
        Ok(vmi) => vmi,
        Err(cause) => return Ok(Err(cause)),
    };
    let Some((_, target)) = vmis
        .iter()
        .zip(targets)
        .find(|(listed, _)| listed.name() == vmi.name())
    else {
        return Ok(Err(NoMatch::Missing));
    };
    let config = &context.config.instances_v2;
    let mut instance = Instance {
        vmi: vmi.clone(),
        domain: target.domain.as_ref().map(|domain| domain.name.clone()),
        syncs_labels: config.sync_labels,
        host: Host::NotWanted,
    };
    if let Some(name) = vmi.host()
        && config.zone_and_region_enabled
        && needs_host(node, &instance)
    {
        instance.host = read_host(&target.client, name).await?;
    }
    Ok(Ok(instance))
}

async fn read_host(infra: &Client, name: &str) -> Result<Host> {
    match infra.get::<Node>(&Key::new("", name)).await {
        Ok(Some(host)) => Ok(Host::Read(host.into())),
        Ok(None) => Ok(Host::Missing),
        Err(error) if error.is_forbidden() => Ok(Host::Forbidden),
        Err(error) => Err(error),
    }
}

/// Asks each infra cluster live, unless the Node is Ready or the VM is seen to run.
async fn find_vm(context: &Context<'_>, state: &State, pass: &Pass, node: &Node, name: &str) -> Vm {
    let vmi = context.instance(pass, name).map(|(vmi, _)| vmi);
    if vmi.is_some() {
        state.seen.lock().insert(node.name().into());
    }
    if node.is_ready() || vmi.is_some_and(|vmi| !vmi.has_ended()) {
        return Vm::Running;
    }
    let mut has_neighbours = false;
    let mut failure = None;
    for vms in &context.vms {
        match vms.look_for(pass, name).await {
            Ok(VmLookup::Nothing { has_other_vms }) => {
                let domain = vms.target.domain.as_ref().map(|domain| domain.name.as_str());
                has_neighbours |= has_other_vms && domain == node.annotation(annotation::FAILURE_DOMAIN);
            }
            Ok(VmLookup::Vm {
                is_running,
                is_watched,
            }) => {
                state.seen.lock().insert(node.name().into());
                if !is_watched {
                    pass.wake_after(POLL_INTERVAL);
                }
                return if is_running { Vm::Running } else { Vm::Stopped };
            }
            Err(error) => failure = Some(error),
        }
    }
    match failure {
        Some(error) => Vm::Unknown(error),
        None => Vm::Absent {
            was_seen: state.seen.lock().contains(node.name()),
            has_neighbours,
            has_unusable_domain: context.has_unusable_domain,
        },
    }
}
