//! Gathers the facts for a living machine's upkeep.

use std::sync::Arc;

use capkv_api::meta::Meta;
use capkv_api::node::Node;
use capkv_runtime::client::{Key, Result};

use crate::connections::target::Source;
use crate::connections::tenant::{Tenant, node_of};
use crate::controllers::machine::bootstrap::user_data::{self, LastSync};
use crate::controllers::machine::scope::Scope;
use crate::controllers::machine::upkeep::Facts;
use crate::controllers::machine::{evacuation, network, resize};
use crate::vm::control_plane::{self, ControlPlane};
use crate::vm::member;

pub async fn observe(scope: &mut Scope<'_>) -> Result<Facts> {
    let Scope { context, pass, .. } = *scope;
    let mut facts = Facts::default();
    let is_evacuating = evacuation::decide::concerns(&scope.seen);
    if let Some(cluster) = scope.seen.cluster.clone()
        && (scope.machine().is_provisioned() || is_evacuating)
    {
        let tenant = context.tenant(pass, &cluster).await;
        facts.node = Some(
            tenant
                .as_ref()
                .map(|tenant| node(scope, tenant))
                .map_err(Clone::clone),
        );
        scope.tenant = tenant.ok();
    }

    let seen = &scope.seen;
    if member::is_member(seen) && !seen.is_unreachable() {
        facts.control_plane = Some(match &seen.cluster {
            Some(cluster) => control_plane::observe(context, pass, cluster, Source::Cache).await?,
            None => ControlPlane::default(),
        });
    }
    let node = facts.node.clone().and_then(std::result::Result::ok).flatten();
    facts.resize = resize::observe::observe(scope, node.as_deref(), facts.control_plane.as_ref()).await;
    if let Some(vm) = seen.our_vm().filter(|vm| !vm.is_deleting() && is_evacuating) {
        let (evacuation, subjects) =
            evacuation::observe::observe(scope, vm, node, facts.control_plane.as_ref()).await;
        facts.evacuation = Some(evacuation);
        facts.evacuation_subjects = subjects;
    }
    facts.claims = network::observe::claims_of_machine(scope);
    if let Some(user_data) = user_data::of_vm(seen) {
        context.secrets.follow(pass, &user_data.source);
    }
    facts.user_data_sync = scope
        .machine_state
        .user_data_sync
        .lock()
        .as_ref()
        .map(|sync| LastSync {
            has_source_changed: sync.source.is_stale(),
            instance: sync.instance.clone(),
        });
    Ok(facts)
}

/// The Node with the machine's provider ID, else one named as its kubelet would be.
fn node(scope: &Scope<'_>, tenant: &Tenant) -> Option<Arc<Node>> {
    let machine = scope.machine().name();
    let mut names = std::iter::once(machine).chain(scope.seen.hostname());
    let named = |name| tenant.nodes.get(scope.pass, &Key::new("", name));
    node_of(scope.pass, &tenant.nodes, machine).or_else(|| names.find_map(named))
}
