//! Which members the API Service leads to. No I/O.
//!
//! While that is every member beside it, its selector finds them all, so Kubernetes follows them with or
//! without the provider. Otherwise the selector is narrowed to one of them, and the provider lists the rest.

use crate::vm::control_plane::{ControlPlane, Member, VmState};

#[derive(Debug, PartialEq)]
pub enum Selector<'a> {
    Every,
    Only(&'a str),
    Nobody,
}

/// The members that should get traffic.
///
/// Until the tenant can say that one answers, any might. That lets a first member reach itself, and a
/// control plane that was switched off find itself again.
///
/// Without its VM's addresses a member may not be recognised in the tenant's list. So while its VM cannot be seen, one
/// that `is_backend` now stays so for as long as its Node is Ready.
pub fn backends(control_plane: &ControlPlane, is_backend: impl Fn(&str) -> bool) -> Vec<&Member> {
    let is_presumed = |member: &Member| {
        let has_ready_node = member.node.as_ref().is_some_and(|node| node.is_ready());
        let is_out_of_sight = member.seen.as_ref().is_some_and(|seen| seen.is_unreachable());
        is_out_of_sight && has_ready_node && is_backend(member.name())
    };
    let preferences: [&dyn Fn(&Member) -> bool; 5] = [
        &|member| (control_plane.answers(member) || is_presumed(member)) && !member.is_leaving(),
        &|member| control_plane.answers(member),
        &|member| member.owner.has_joined() && !member.is_leaving() && member.vm_state() != VmState::NotReady,
        &|member| !member.is_leaving(),
        &|_| true,
    ];
    let intact = || {
        control_plane
            .members
            .iter()
            .filter(|member| member.vm_state() != VmState::DiskLost)
    };
    let mut choices = preferences
        .iter()
        .map(|fits| intact().filter(|member| fits(member)).collect::<Vec<_>>());
    choices.find(|members| !members.is_empty()).unwrap_or_default()
}

/// `local` are the members that a selector reaches. It stays with the `current` one while that is a backend;
/// `turn` chooses among the others.
pub fn selector<'a>(
    local: &[&'a Member],
    backends: &[&Member],
    current: Option<&str>,
    turn: usize,
) -> Selector<'a> {
    let is_backend = |member: &&Member| backends.iter().any(|backend| backend.name() == member.name());
    let mut wanted: Vec<&Member> = local.iter().copied().filter(is_backend).collect();
    if wanted.len() == local.len() {
        return Selector::Every;
    }
    if wanted.iter().any(|member| member.vm_state() == VmState::Ready) {
        wanted.retain(|member| member.vm_state() == VmState::Ready);
    }
    let kept = wanted.iter().find(|member| Some(member.name()) == current);
    let chosen = kept.or(turn.checked_rem(wanted.len()).and_then(|index| wanted.get(index)));
    chosen.map_or(Selector::Nobody, |member| Selector::Only(member.name()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vm::control_plane::tests::control_plane;

    #[test]
    fn traffic_goes_only_to_members_that_answer() {
        for (names, expected, selected) in [
            (&["a", "b", "c"][..], &["a", "b", "c"][..], Selector::Every),
            (&["booting"], &["booting"], Selector::Every),
            (
                &["booting-a", "booting-b"],
                &["booting-a", "booting-b"],
                Selector::Every,
            ),
            (&["leaving"], &["leaving"], Selector::Every),
            (&["booting", "a"], &["a"], Selector::Only("a")),
            (&["joining", "a", "b"], &["a", "b"], Selector::Only("a")),
            (&["leaving", "a", "unseen"], &["a", "unseen"], Selector::Only("a")),
            (&["leaving", "booting"], &["leaving"], Selector::Only("leaving")),
            (
                &["hung", "persistent-restarted", "a"],
                &["a"],
                Selector::Only("a"),
            ),
            (
                &["booting", "unlisted"],
                &["unlisted"],
                Selector::Only("unlisted"),
            ),
            (&["wiped", "a", "b"], &["a", "b"], Selector::Only("a")),
            (&["wiped"], &[], Selector::Nobody),
        ] {
            let control_plane = control_plane(names);
            let backends = backends(&control_plane, |_| false);
            assert_eq!(
                backends.iter().map(|member| member.name()).collect::<Vec<_>>(),
                expected
            );
            let local: Vec<_> = control_plane.members.iter().collect();
            assert_eq!(selector(&local, &backends, None, 0), selected, "{names:?}");
        }
    }

    #[test]
    fn a_member_whose_vm_cannot_be_seen_stays_in_or_out() {
        let control_plane = control_plane(&[
            "a",
            "unseen-unlisted-in",
            "unseen-unlisted-out",
            "unseen-leaving-in",
            "hung-in",
        ]);
        let chosen = backends(&control_plane, |name| name.ends_with("-in"));
        assert_eq!(
            Vec::from_iter(chosen.iter().map(|member| member.name())),
            ["a", "unseen-unlisted-in"]
        );
    }

    #[test]
    fn a_narrowed_selector_stays_with_its_member() {
        let control_plane = control_plane(&["a", "b", "booting"]);
        let (local, backends): (Vec<_>, _) = (
            control_plane.members.iter().collect(),
            backends(&control_plane, |_| false),
        );
        assert_eq!(selector(&local, &backends, Some("b"), 0), Selector::Only("b"));
        assert_eq!(selector(&local, &backends, Some("gone"), 3), Selector::Only("b"));
    }
}
