//! Gathers the facts about a machine that is being resized. It changes no object.

use std::sync::Arc;

use capkv_api::meta::Meta;
use capkv_api::node::Node;
use jiff::{SignedDuration, Timestamp};

use super::decide::{Facts, Record, is_updating};
use crate::controllers::machine::migration;
use crate::controllers::machine::scope::Scope;
use crate::vm::control_plane::ControlPlane;
use crate::vm::migration::TIMEOUT_SECONDS;
use crate::vm::size;

/// `None` unless Cluster API is updating the machine and its VM can be seen. `control_plane` is `None` for a worker.
pub async fn observe(
    scope: &Scope<'_>,
    node: Option<&Node>,
    control_plane: Option<&ControlPlane>,
) -> Option<Facts> {
    let (seen, machine) = (&scope.seen, scope.machine());
    let vm = seen
        .our_vm()
        .filter(|vm| is_updating(seen) && !vm.is_deleting())?;
    let record = Record::of(machine);
    let key = record
        .as_ref()
        .zip(seen.our_vmi())
        .map(|(record, vmi)| record.migration_key(vmi));
    let limits = seen
        .parent
        .as_ref()
        .and_then(|parent| parent.spec.evacuation.as_ref());
    let seconds = limits.and_then(|limits| limits.migration_timeout_seconds);
    // A Node that is missing from a tenant in sight has no capacity.
    let capacity = node
        .and_then(|node| node.status.as_ref())
        .map(|status| status.capacity);
    Some(Facts {
        wanted: size::domain_of(&machine.spec),
        record,
        vm: Arc::new(vm.clone()),
        vmi: seen.our_vmi().cloned().map(Arc::new),
        limits: size::limits(seen),
        migration: migration::find(scope, key).await.0,
        capacity: scope.tenant.as_ref().map(|_| capacity.unwrap_or_default()),
        quorum: control_plane.map(|control_plane| control_plane.quorum(machine.name())),
        time_limit: SignedDuration::from_secs(seconds.unwrap_or(TIMEOUT_SECONDS).into()),
        now: Timestamp::now(),
    })
}
