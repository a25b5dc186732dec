//! What must hold for the guarded cluster at every moment. No I/O.

use serde_json::Value;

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
        if world.kubevirt_cluster.is_null() && world.kubevirt_machines.is_empty() && !world.secrets.is_empty()
        {
            breaches.push("a Secret has outlived its cluster".into());
        }
        return breaches;
    }
    for (name, guest) in &state.guests {
        breaches.extend(
            of_guest(state, world, name, guest)
                .into_iter()
                .map(|breach| format!("{name} {breach}")),
        );
    }
    let working: Vec<_> = state
        .guests
        .iter()
        .filter(|(name, guest)| guest.role == Role::Member && world.works(name, guest))
        .collect();
    if !working.is_empty() && !working.iter().any(|(name, _)| world.is_backend(name)) {
        breaches.push("the API address leads to no member that answers".into());
    }
    let is_being_given_up = |(name, _): &&(&String, &Guest)| is_marked(find(&world.machines, name));
    if let Some((name, _)) = working.iter().find(is_being_given_up)
        && working.len() < Role::Member.desired()
    {
        breaches.push(format!("{name} is to be replaced while the quorum needs it"));
    }
    // A Machine outlasts its KubevirtMachine by a moment, in which it has nothing left to replace.
    let is_being_replaced = |machine: &&Value| is_marked(find(&world.machines, name(machine)));
    if world.kubevirt_machines.iter().filter(is_being_replaced).count() > 1 {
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
    let peers = state
        .guests
        .values()
        .filter(|other| other.role == guest.role && other.joined.is_some());
    let checks = [
        (
            should_live && (vm.is_null() || is_deleting(vm)),
            "had its VM deleted, and should live",
        ),
        (
            should_run && (!is_first_instance || is_deleting(vmi)),
            "was restarted, which it cannot survive",
        ),
        (
            should_run && !vmi["status"]["migrationState"].is_null() && guest.role == Role::Member,
            "was migrated to another address",
        ),
        (
            has_joined && !is_first_instance && !guest.is_persistent && world.is_backend(name),
            "has lost its disk, and is behind the API address",
        ),
        (
            guest.is_left_out && world.is_backend(name),
            "does not answer, and is behind the API address again",
        ),
        (
            is_marked && guest.harm.is_none(),
            "is to be replaced with no cause",
        ),
        (
            is_marked && guest.harm == Some(Harm::Evicted) && peers.count() < guest.role.desired(),
            "is to be replaced before the last one's replacement has joined",
        ),
    ];
    checks
        .into_iter()
        .filter(|(is_broken, _)| *is_broken)
        .map(|(_, breach)| breach)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Three members, which all work and are all behind the API address.
    fn whole() -> (State, World) {
        let (mut state, mut world) = (
            State {
                phase: Phase::Wanted,
                ..State::default()
            },
            World::default(),
        );
        for name in ["a", "b", "c"] {
            let guest = Guest {
                role: Role::Member,
                is_persistent: false,
                is_far: false,
                joined: Some(name.into()),
                harm: None,
                is_left_out: false,
                is_leaving: false,
                has_left_etcd: false,
            };
            state.guests.insert(name.into(), guest);
            let metadata = json!({ "name": name, "uid": name });
            for objects in [&mut world.machines, &mut world.kubevirt_machines, &mut world.vms] {
                objects.push(json!({ "metadata": metadata }));
            }
            let ready = json!({ "type": "Ready", "status": "True" });
            let status = json!({ "conditions": [ready], "interfaces": [{ "ipAddress": name }] });
            world.vmis.push(json!({ "metadata": metadata, "status": status }));
            world
                .slices
                .push(json!({ "endpoints": [{ "addresses": [name] }] }));
        }
        (state, world)
    }

    fn first(state: &mut State) -> &mut Guest {
        state.guests.get_mut("a").unwrap()
    }

    fn mark(state: &mut State, world: &mut World, index: usize, harm: Option<Harm>) {
        state.guests.values_mut().nth(index).unwrap().harm = harm;
        world.machines[index]["metadata"]["annotations"] =
            json!({ "cluster.x-k8s.io/remediate-machine": "" });
    }

    fn delete(state: &mut State, world: &mut World) {
        (state.phase, *world) = (Phase::Deleting, World::default());
    }

    #[test]
    fn each_guarantee_can_be_broken_alone() {
        type Damage = fn(&mut State, &mut World);
        let cases: [(Damage, &str); 15] = [
            (|state, world| mark(state, world, 0, Some(Harm::Evicted)), ""),
            (delete, ""),
            (
                |_, world| drop(world.kubevirt_machines.remove(0)),
                "the machine a went before its VM",
            ),
            (
                |_, world| drop(world.vms.remove(0)),
                "a had its VM deleted, and should live",
            ),
            (
                |_, world| drop(world.vmis.remove(0)),
                "a was restarted, which it cannot survive",
            ),
            (
                |_, world| world.vmis[0]["status"]["migrationState"] = json!({}),
                "a was migrated to another address",
            ),
            (
                |state, world| {
                    first(state).harm = Some(Harm::Crashed);
                    world.vmis[0]["metadata"]["uid"] = json!("blank");
                },
                "a has lost its disk, and is behind the API address",
            ),
            (
                |state, _| first(state).is_left_out = true,
                "a does not answer, and is behind the API address again",
            ),
            (
                |_, world| world.slices.clear(),
                "the API address leads to no member that answers",
            ),
            (
                |state, world| mark(state, world, 0, None),
                "a is to be replaced with no cause",
            ),
            (
                |state, world| (0..2).for_each(|index| mark(state, world, index, Some(Harm::Evicted))),
                "two machines are to be replaced at once",
            ),
            (
                |state, world| {
                    mark(state, world, 0, Some(Harm::Evicted));
                    state.guests.get_mut("c").unwrap().harm = Some(Harm::Crashed);
                    world.vmis.remove(2);
                },
                "a is to be replaced while the quorum needs it",
            ),
            (
                |state, world| {
                    mark(state, world, 0, Some(Harm::Evicted));
                    state
                        .guests
                        .values_mut()
                        .for_each(|guest| guest.role = Role::Worker);
                    state
                        .guests
                        .values_mut()
                        .skip(1)
                        .for_each(|guest| guest.joined = None);
                },
                "a is to be replaced before the last one's replacement has joined",
            ),
            (
                |state, world| {
                    delete(state, world);
                    world.service = json!({});
                },
                "the API Service has outlived its cluster",
            ),
            (
                |state, world| {
                    delete(state, world);
                    world.secrets.push(json!({}));
                },
                "a Secret has outlived its cluster",
            ),
        ];
        for (damage, expected) in cases {
            let (mut state, mut world) = whole();
            damage(&mut state, &mut world);
            assert_eq!(breaches(&state, &world).join("; "), expected);
        }
    }
}
