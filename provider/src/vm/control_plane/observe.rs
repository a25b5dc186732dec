//! Gathers the facts about a control plane.

use std::time::Duration;

use capkv_api::capi::Cluster;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::Health;
use capkv_runtime::controller::pass::Pass;

use super::members::{ControlPlane, Member, Visibility};
use crate::connections::connection::Connection;
use crate::connections::target::Source;
use crate::connections::tenant::node_of;
use crate::context::Context;
use crate::status::Blocked;
use crate::vm::look_up::look_up;

/// For how long what a tenant last said still counts.
const RECENT: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// `source` is where the members' VMs are read from.
pub async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &Cluster,
    source: Source,
) -> Result<ControlPlane> {
    let desired = cluster
        .status
        .as_ref()
        .map_or(0, |status| status.control_plane.desired_replicas);
    let mut control_plane = ControlPlane {
        desired,
        ..ControlPlane::default()
    };
    for owner in context.machines.group(pass, &Key::of(cluster)) {
        let key = Key::new(owner.ns(), &owner.spec.infrastructure_ref.name);
        let seen = match context.kubevirt_machines.get(pass, &key) {
            Some(machine) => Some(look_up(context, pass, &machine, source).await?.0),
            None => None,
        };
        if seen
            .as_ref()
            .is_some_and(|seen| matches!(seen.infra, Err(Blocked::UntilRetry(_))))
        {
            pass.wake_after(RETRY_DELAY);
        }
        control_plane.members.push(Member {
            owner,
            seen,
            node: None,
        });
    }
    if control_plane.members.is_empty() {
        return Ok(control_plane);
    }
    match context.tenant_connection(pass, cluster).await {
        Ok(tenant) => Ok(ask_tenant(pass, &tenant, control_plane)),
        Err(Blocked::UntilRetry(_)) => {
            pass.wake_after(RETRY_DELAY);
            Ok(control_plane)
        }
        Err(_) => Ok(control_plane),
    }
}

/// Adds what the tenant says, if that can be believed.
fn ask_tenant(pass: &Pass, tenant: &Connection, without_tenant: ControlPlane) -> ControlPlane {
    let (nodes, slices) = (tenant.nodes(pass), tenant.api_servers(pass));
    let visibility = match (nodes.health_as_whole(pass), slices.health(pass)) {
        (Health::Failing(_), _) => match RECENT.checked_sub(tenant.note_silence()) {
            Some(remaining) => {
                pass.wake_after(remaining);
                Visibility::Recent
            }
            None => return without_tenant,
        },
        (Health::Loading, _) | (_, Health::Loading) => Visibility::Loading,
        (Health::Synced, _) => {
            tenant.note_answer();
            Visibility::Current
        }
    };
    let mut control_plane = ControlPlane {
        tenant: visibility,
        ..without_tenant.clone()
    };
    control_plane.api_servers = slices
        .all(pass)
        .iter()
        .flat_map(|slice| slice.addresses())
        .collect();
    for member in &mut control_plane.members {
        member.node = node_of(pass, &nodes, member.name());
    }
    if visibility != Visibility::Loading && control_plane.is_second_cluster() {
        without_tenant
    } else {
        control_plane
    }
}
