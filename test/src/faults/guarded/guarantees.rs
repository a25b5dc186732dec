//! What must hold for the guarded cluster at every moment. No I/O.

use super::world::{World, find, is_marked};
use super::{Guest, Harm, Phase, Role, State};
use crate::api::{is_deleting, name, uid};

pub fn breaches(state: &State, world: &World) -> Vec<String> {
    let mut breaches = Vec::new();
    for vm in &world.vms {
        if find(&world.kubevirt_machines, name(vm)).is_null() {
            breaches.push(format!("the machine {} went before its VM", name(vm)));
        }
    }
    if state.phase == Phase::Deleting {
        if world.kubevirt_cluster.is_null() && !world.service.is_null() {
            breaches.push("the API Service has outlived its cluster".into());
        }
        return breaches;
    }
    for (name, guest) in &state.guests {
        breaches
            .extend(of_guest(state, world, name, guest).into_iter().map(|breach| format!("{name} {breach}")));
    }
    let working: Vec<_> = state
        .guests
        .iter()
        .filter(|(name, guest)| guest.role == Role::Member && world.works(name, guest))
        .collect();
    if !working.is_empty() && !working.iter().any(|(name, _)| world.is_backend(name)) {
        breaches.push("the API address leads to no member that answers".into());
    }
    if world.machines.iter().filter(|machine| is_marked(machine)).count() > 1 {
        breaches.push("two machines are to be replaced at once".into());
    }
    breaches
}

fn of_guest(state: &State, world: &World, name: &str, guest: &Guest) -> Vec<&'static str> {
    let (vm, vmi) = (find(&world.vms, name), find(&world.vmis, name));
    let is_marked = is_marked(find(&world.machines, name));
    let is_first_instance = guest.joined.as_deref() == Some(uid(vmi));
    let has_joined = guest.joined.is_some();
    let should_live = has_joined && !guest.is_leaving;
    let should_run = should_live && matches!(guest.harm, None | Some(Harm::Evicted));
    let peers = state.guests.values().filter(|other| other.role == guest.role && other.joined.is_some());
    let checks = [
        (should_live && (vm.is_null() || is_deleting(vm)), "had its VM deleted, and should live"),
        (should_run && (!is_first_instance || is_deleting(vmi)), "was restarted, which it cannot survive"),
        (
            should_run && !vmi["status"]["migrationState"].is_null() && guest.role == Role::Member,
            "was migrated to another address",
        ),
        (
            has_joined && !is_first_instance && !guest.is_persistent && world.is_backend(name),
            "has lost its disk, and is behind the API address",
        ),
        (guest.is_left_out && world.is_backend(name), "does not answer, and is behind the API address again"),
        (is_marked && guest.harm.is_none(), "is to be replaced with no cause"),
        (
            is_marked && guest.harm == Some(Harm::Evicted) && peers.count() < guest.role.desired(),
            "is to be replaced before the last one's replacement has joined",
        ),
    ];
    checks.into_iter().filter(|(is_broken, _)| *is_broken).map(|(_, breach)| breach).collect()
}
