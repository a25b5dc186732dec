//! Gathers the facts about a control plane.

use std::sync::Arc;
use std::time::Duration;

use capkv_api::capi::Cluster;
use capkv_api::meta::Meta;
use capkv_api::names;
use capkv_api::node::Node;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;

use super::{ControlPlane, Member, Sight};
use crate::connections::connection::Connection;
use crate::context::Context;
use crate::controllers::machine;
use crate::status::verdict::Halt;

/// For how long what a tenant last said still counts.
const RECENT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// With `live`, the members' VMs are read from their API servers.
pub async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &Cluster,
    live: bool,
) -> Result<ControlPlane> {
    let desired = cluster.status.as_ref().map_or(0, |status| status.control_plane.desired_replicas);
    let mut control_plane = ControlPlane { desired, ..ControlPlane::default() };
    for owner in context.machines.group(pass, &Key::of(cluster)) {
        let key = Key::new(owner.ns(), &owner.spec.infrastructure_ref.name);
        let seen = match context.kubevirt_machines.get(pass, &key) {
            Some(machine) => Some(machine::observe(context, pass, &machine, live).await?.0),
            None => None,
        };
        if seen.as_ref().is_some_and(|seen| matches!(seen.infra, Err(Halt::Unwatched(_)))) {
            pass.wake_after(RETRY_DELAY);
        }
        control_plane.members.push(Member { owner, seen, node: None });
    }
    if control_plane.members.is_empty() {
        return Ok(control_plane);
    }
    match context.tenant_connection(pass, cluster).await {
        Ok(tenant) => Ok(ask_tenant(pass, &tenant, control_plane)),
        Err(Halt::Unwatched(_)) => {
            pass.wake_after(RETRY_DELAY);
            Ok(control_plane)
        }
        Err(_) => Ok(control_plane),
    }
}

/// Adds what the tenant says, if that can be believed.
fn ask_tenant(pass: &Pass, tenant: &Connection, without_tenant: ControlPlane) -> ControlPlane {
    let (nodes, slices) = (tenant.nodes(pass), tenant.api_servers(pass));
    let sight = match (nodes.health_as_whole(pass), slices.health(pass)) {
        (Health::Failing(_), _) => match RECENT.checked_sub(tenant.note_silence()) {
            Some(remaining) => {
                pass.wake_after(remaining);
                Sight::Recent
            }
            None => return without_tenant,
        },
        (Health::Loading, _) | (_, Health::Loading) => Sight::Loading,
        (Health::Synced, _) => {
            tenant.note_answer();
            Sight::Current
        }
    };
    let mut control_plane = ControlPlane { tenant: sight, ..without_tenant.clone() };
    control_plane.api_servers = slices.all(pass).iter().flat_map(|slice| slice.addresses()).collect();
    for member in &mut control_plane.members {
        member.node = node_of(pass, &nodes, member.name());
    }
    if sight != Sight::Loading && control_plane.is_second_cluster() { without_tenant } else { control_plane }
}

fn node_of(pass: &Pass, nodes: &Cache<Node>, machine: &str) -> Option<Arc<Node>> {
    nodes.group(pass, &Key::new("", &names::provider_id(machine))).pop()
}
