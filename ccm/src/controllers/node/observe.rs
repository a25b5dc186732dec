//! Gathers the facts about one Node. It changes no object.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_api::node::Node;
use capkv_runtime::client::{Client, Key, Result};
use capkv_runtime::controller::pass::Pass;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::addresses::under_operators_rules;
use super::decide::{Facts, Instance, Vm, decide, needs_host};
use super::host_id::{self, HostId};
use super::labels::Host;
use crate::context::Context;
use crate::infra::instance::{self, NoMatch};
use crate::infra::target::InfraTarget;
use crate::infra::vms::{Loading, VmLookup};

/// For a VM that lacks the cluster's label, and so cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

pub struct State {
    initializes: bool,
    follows_vms: bool,
    /// The Nodes whose VM has been seen.
    seen: Mutex<HashSet<String>>,
    /// Until the tenant refuses that.
    pub may_set_addresses: AtomicBool,
    /// Of the infra credentials.
    account_uid: OnceCell<Option<String>>,
}

impl State {
    pub fn new(initializes: bool, follows_vms: bool) -> Self {
        Self {
            initializes,
            follows_vms,
            seen: Mutex::default(),
            may_set_addresses: true.into(),
            account_uid: OnceCell::new(),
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
        facts.instance = match find_instance(context, pass, &node) {
            Ok(Ok((vmi, target))) => Some(Ok(describe(context, state, &node, &vmi, target).await?)),
            Ok(Err(cause)) => Some(Err(cause)),
            Err(Loading) => None,
        };
    }
    if let Some(name) = node.provider_id().and_then(names::vm_of_provider_id)
        && state.follows_vms
        && decide(&facts).action.is_none()
    {
        facts.vm = Some(find_vm(context, state, pass, &node, name).await);
    }
    Ok(facts)
}

type Match<'a> = std::result::Result<(Arc<VirtualMachineInstance>, &'a InfraTarget), NoMatch>;

fn find_instance<'a>(
    context: &'a Context<'_>,
    pass: &Pass,
    node: &Node,
) -> std::result::Result<Match<'a>, Loading> {
    let found = find_labelled(context, pass, node);
    if !matches!(found, Err(NoMatch::Missing)) {
        return Ok(found);
    }
    let vmi = context.home().unlabelled(pass, instance::likely_name(node))?;
    Ok(vmi
        .map(|vmi| (vmi, context.home().target))
        .ok_or(NoMatch::Missing))
}

fn find_labelled<'a>(context: &'a Context<'_>, pass: &Pass, node: &Node) -> Match<'a> {
    if let Some(name) = instance::stated_name(node)? {
        return context.instance(pass, name).ok_or(NoMatch::Missing);
    }
    let all = context.instances(pass);
    let vmis: Vec<_> = all.iter().map(|(vmi, _)| vmi.clone()).collect();
    let found = instance::find(node, &vmis)?;
    all.into_iter()
        .find(|(vmi, _)| vmi.name() == found.name())
        .ok_or(NoMatch::Missing)
}

async fn describe(
    context: &Context<'_>,
    state: &State,
    node: &Node,
    vmi: &VirtualMachineInstance,
    target: &InfraTarget,
) -> Result<Instance> {
    let config = &context.config.instances_v2;
    let mut instance = Instance {
        vmi: Arc::new(under_operators_rules(vmi, config)),
        domain: target.domain.as_ref().map(|domain| domain.name.clone()),
        syncs_labels: config.sync_labels,
        sets_addresses: state.may_set_addresses.load(Ordering::Relaxed),
        host: Host::NotWanted,
        host_id: find_host_id(context, state, vmi, target).await?,
    };
    if let Some(name) = vmi.host()
        && config.zone_and_region_enabled
        && needs_host(node, &instance)
    {
        instance.host = read_host(&target.client, name).await?;
    }
    Ok(instance)
}

async fn find_host_id(
    context: &Context<'_>,
    state: &State,
    vmi: &VirtualMachineInstance,
    target: &InfraTarget,
) -> Result<HostId> {
    let config = &context.config.instances_v2;
    if !config.host_id {
        return Ok(HostId::NotWanted);
    }
    let key = if config.host_id_key.is_empty() {
        let read = state.account_uid.get_or_try_init(|| context.infra.account_uid());
        read.await?.as_deref()
    } else {
        Some(config.host_id_key.as_str())
    };
    Ok(match (key, vmi.host()) {
        (None, _) => HostId::NoKey,
        (_, None) => HostId::Unknown,
        (Some(key), Some(host)) => {
            let source = host_id::Source {
                key,
                tenant: [context.namespace, context.cluster],
                infra_server: target.client.server(),
            };
            HostId::of(host, &source)
        }
    })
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
