//! What a control-plane machine needs beyond a worker: a VM that has lost its disk must stay off, and one
//! that has lost its address must be replaced. No I/O.
//!
//! From a blank disk the guest would run its user data again. If that founds a cluster, a second, empty one
//! would answer on the first one's address, with the same certificates.

use std::net::IpAddr;

use capkv_api::addresses::pod_addresses;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label, role};
use capkv_runtime::client::Patch;
use serde::Serialize;

use crate::status::{Reason, Verdict};
use crate::vm::control_plane::{ControlPlane, Member, Visibility, VmState};
use crate::vm::facts::MachineFacts;
use crate::vm::member::{fragile_vm, has_lost_disk};

/// Stands for the UID of an instance that had stopped before it could be recorded.
const GONE: &str = "gone";

/// The annotations that the machine needs, to tell later what its guest has lost.
pub fn record(seen: &MachineFacts, control_plane: &ControlPlane) -> Option<Patch> {
    let stored = seen.machine.annotation(annotation::MEMBER_INSTANCE);
    let instance = fragile_vm(seen).and_then(|_| stored.or_else(|| first_instance(seen, control_plane)));
    let address = working_address(seen, control_plane).or(recorded_address(seen));
    if stored == instance && recorded_address(seen) == address {
        return None;
    }
    let address = address.map(|address| address.to_string());
    let patch = Patch::new().annotation(annotation::MEMBER_INSTANCE, instance);
    Some(patch.annotation(annotation::MEMBER_ADDRESS, address.as_deref()))
}

/// The instance that has the member's data, once that can be told. A machine that is taken over from another
/// provider may have lost it already.
fn first_instance<'a>(seen: &'a MachineFacts, control_plane: &ControlPlane) -> Option<&'a str> {
    if has_lost_disk(seen) {
        return Some(GONE);
    }
    let vmi = seen
        .our_vmi()
        .filter(|vmi| vmi.is_running() && control_plane.tenant != Visibility::Loading)?;
    let silent = control_plane
        .member(seen.machine.name())
        .filter(|member| !control_plane.answers(member));
    let joined_at = silent.and_then(|member| member.node.as_ref()?.metadata.creation_timestamp.as_ref());
    let is_younger_than_node =
        joined_at.is_some_and(|time| Some(time) < vmi.metadata.creation_timestamp.as_ref());
    Some(if is_younger_than_node {
        GONE
    } else {
        vmi.unique_id()
    })
}

/// The guest's first address on the pod network, or a later one at which it is known to work.
fn working_address(seen: &MachineFacts, control_plane: &ControlPlane) -> Option<IpAddr> {
    let addresses = pod_addresses(seen.our_vmi().filter(|vmi| vmi.is_running())?);
    let is_same_family =
        |address: &IpAddr| recorded_address(seen).is_none_or(|old| old.is_ipv6() == address.is_ipv6());
    let answers_unlisted =
        control_plane.lists_no_member() && control_plane.quorum(seen.machine.name()).answers;
    let listed = addresses
        .iter()
        .copied()
        .find(|address| control_plane.api_servers.contains(address));
    let first = addresses.into_iter().find(is_same_family);
    listed.or(first.filter(|_| recorded_address(seen).is_none() || answers_unlisted))
}

fn recorded_address(seen: &MachineFacts) -> Option<IpAddr> {
    seen.machine.annotation(annotation::MEMBER_ADDRESS)?.parse().ok()
}

/// The fields of a VM's spec that [`guard`] sets.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VmGuard {
    run_strategy: String,
    /// A null, which removes it: KubeVirt refuses it beside `runStrategy`.
    running: (),
    template: Patch,
}

/// The patch that keeps KubeVirt from starting the VM blank, or that allows it again. It holds while the
/// provider is down, and changes nothing for the instance that runs.
pub fn guard(seen: &MachineFacts) -> Option<Patch<VmGuard>> {
    let vm = seen
        .our_vm()
        .filter(|vm| !vm.is_deleting() && !seen.is_delivered())?;
    let stated = vm.annotation(annotation::STATED_RUN_STRATEGY);
    let has_run = seen.machine.annotation(annotation::MEMBER_INSTANCE).is_some();
    let (strategy, stated, next_role) = match (fragile_vm(seen), stated) {
        (None, Some(stated)) => (stated, None, role::CONTROL_PLANE),
        (Some(_), _) if !has_run => return None,
        (Some(_), Some(_)) if ["Manual", "Halted"].contains(&vm.run_strategy()) => return None,
        // The role keeps an instance that someone starts by hand out of the API Service.
        (Some(_), _) => ("Manual", Some(vm.run_strategy()), role::WIPED),
        (None, None) => return None,
    };
    let template = Patch::new().label(label::ROLE, next_role);
    let spec = VmGuard {
        run_strategy: strategy.into(),
        running: (),
        template,
    };
    Some(
        Patch::new()
            .annotation(annotation::STATED_RUN_STRATEGY, stated)
            .spec(spec),
    )
}

/// A member that cannot be one again.
#[derive(Debug, PartialEq)]
pub struct Loss {
    pub verdict: Verdict,
    /// Otherwise its disks may hold what is needed to recover the cluster.
    pub may_be_replaced: bool,
}

pub fn loss(seen: &MachineFacts, control_plane: &ControlPlane) -> Option<Loss> {
    if has_lost_disk(seen) {
        Some(lost_disk(seen, control_plane))
    } else {
        lost_address(seen, control_plane)
    }
}

fn lost_disk(seen: &MachineFacts, control_plane: &ControlPlane) -> Loss {
    let others: Vec<&Member> = control_plane
        .members
        .iter()
        .filter(|member| member.name() != seen.machine.name())
        .collect();
    let intact = |members: &[&Member]| {
        members
            .iter()
            .filter(|member| member.vm_state() != VmState::DiskLost)
            .count()
    };
    let is_founded = seen
        .cluster
        .as_ref()
        .is_some_and(|cluster| cluster.initialization().control_plane_initialized)
        || seen
            .parent
            .as_ref()
            .is_some_and(|parent| parent.annotation(annotation::TENANT_UID).is_some());
    // After a move or a restore no Machine shows its Node, until the tenant answers.
    let lacks_status = is_founded
        && !control_plane
            .members
            .iter()
            .any(|member| member.owner.has_joined());
    let joined: Vec<_> = others
        .iter()
        .copied()
        .filter(|member| member.owner.has_joined() || lacks_status)
        .collect();
    let may_be_replaced = if lacks_status || seen.owner.as_ref().is_some_and(|owner| owner.has_joined()) {
        intact(&joined) * 2 > joined.len() + 1
    } else {
        intact(&others) > 0 || !is_founded
    };
    let outlook = if may_be_replaced {
        format!(
            "A MachineHealthCheck replaces its Machine; without one, run `{}`",
            delete_command(seen)
        )
    } else if intact(&joined) > 0 {
        "Too few members are left for etcd's quorum. Recover etcd from one of them, or from a snapshot".into()
    } else {
        format!(
            "No other member has a copy, so the cluster's data is gone, unless etcd runs elsewhere. Make the \
             cluster anew and restore a backup. To start the VM blank, annotate this KubevirtMachine with {}=true",
            annotation::ALLOW_DATA_LOSS
        )
    };
    let message = format!(
        "The VM has stopped once, which wiped its disk, and it is kept off the API address. {outlook}"
    );
    Loss {
        verdict: Verdict::problem(Reason::DiskLost, message),
        may_be_replaced,
    }
}

fn lost_address(seen: &MachineFacts, control_plane: &ControlPlane) -> Option<Loss> {
    let (old, vmi) = (
        recorded_address(seen)?,
        seen.our_vmi().filter(|vmi| vmi.is_ready())?,
    );
    let addresses = pod_addresses(vmi);
    let new = addresses
        .iter()
        .find(|new| new.is_ipv6() == old.is_ipv6() && !addresses.contains(&old))?;
    let quorum = control_plane.quorum(seen.machine.name());
    let is_excused = seen
        .guest()
        .is_some_and(|guest| guest.keeps_address_on_restart || guest.may_lose_data);
    if is_excused || quorum.answers {
        return None;
    }
    let outlook = if quorum.can_spare() {
        format!(
            "A MachineHealthCheck replaces its Machine; without one, run `{}`",
            delete_command(seen)
        )
    } else {
        "The other members are not known to hold the quorum, so it is not replaced. Its disk is kept".into()
    };
    let message = format!(
        "The VM's address has changed from {old}, to which etcd is bound, to {new}, and its API server does not \
         answer. {outlook}"
    );
    Some(Loss {
        verdict: Verdict::problem(Reason::AddressChanged, message),
        may_be_replaced: quorum.can_spare(),
    })
}

/// A warning about how the VM is made, if there is one to give.
pub fn warning(seen: &MachineFacts) -> Option<Verdict> {
    seen.our_vmi()
        .filter(|vmi| vmi.is_masqueraded() && vmi.spec.networks.len() == 1)?;
    let message = "With the masquerade binding every guest has the same private address, which a control plane \
                   would advertise to Pods and to other members. Use a template with the bridge binding";
    Some(Verdict::problem(Reason::BehindMasquerade, message))
}

/// The command that has Cluster API replace the machine now.
pub fn delete_command(seen: &MachineFacts) -> String {
    let name = seen.owner.as_deref().map_or(seen.machine.name(), Meta::name);
    format!("kubectl delete machine -n {} {name}", seen.machine.ns())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm::control_plane::tests::control_plane;

    #[test]
    fn a_member_that_is_taken_over_may_have_lost_its_disk_already() {
        for (name, expected) in [
            ("a", "first"),
            ("hung", "first"),
            ("crashed", GONE),
            ("hung-restarted", GONE),
            ("nodeless", "first"),
        ] {
            let mut control_plane = control_plane(&[name, "b", "c"]);
            let mut seen = control_plane.members[0].seen.take().unwrap();
            let machine = std::sync::Arc::make_mut(&mut seen.machine);
            (machine.metadata.annotations, machine.spec.provider_id) =
                (None, Some(format!("kubevirt://{name}")));
            control_plane.members[0].seen = Some(seen.clone());
            assert_eq!(
                serde_json::json!(record(&seen, &control_plane))["metadata"]["annotations"]
                    [annotation::MEMBER_INSTANCE],
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn a_member_is_replaced_only_while_the_others_hold_the_data() {
        for (names, expected) in [
            (&["a", "b", "c"][..], None),
            (&["persistent-crashed", "b", "c"], None),
            (&["crashed", "b", "c"], Some((true, "replaces its Machine"))),
            (
                &["wiped", "b", "c", "booting"],
                Some((true, "replaces its Machine")),
            ),
            (&["crashed-booting", "b"], Some((true, "replaces its Machine"))),
            (&["crashed", "wiped", "c"], Some((false, "Too few members"))),
            (&["crashed", "b"], Some((false, "Too few members"))),
            (&["crashed", "booting"], Some((false, "data is gone"))),
            (
                &["crashed-booting", "wiped-booting", "booting"],
                Some((false, "Too few members")),
            ),
            (&["crashed"], Some((false, "data is gone"))),
            (
                &["persistent-readdressed", "b", "c"],
                Some((true, "from 198.51.100.1")),
            ),
            (
                &["persistent-readdressed", "hung", "c"],
                Some((false, "disk is kept")),
            ),
        ] {
            let control_plane = control_plane(names);
            let loss = loss(control_plane.members[0].seen.as_ref().unwrap(), &control_plane);
            assert_eq!(
                loss.as_ref().map(|loss| loss.may_be_replaced),
                expected.map(|expected| expected.0),
                "{names:?}"
            );
            assert!(
                loss.zip(expected)
                    .is_none_or(|(loss, (_, words))| loss.verdict.message.contains(words)),
                "{names:?}"
            );
        }
    }
}
