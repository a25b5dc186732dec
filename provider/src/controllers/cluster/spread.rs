//! Whether the loss of one host would take most of a control plane with it. No I/O.

use std::collections::BTreeMap;

use crate::status::{Reason, Verdict};
use crate::vm::control_plane::{ControlPlane, Member};

/// A verdict if over half of the members run on one host. A sole member is where it has to be.
pub fn verdict(control_plane: &ControlPlane) -> Option<Verdict> {
    let members = control_plane.members.iter().filter(|member| !member.is_leaving());
    judge(&members.map(host_of).collect::<Vec<_>>())
}

/// The infra cluster, and the host in it.
type Host<'a> = (&'a str, &'a str);

fn host_of(member: &Member) -> Option<Host<'_>> {
    let seen = member.seen.as_ref()?;
    Some((
        &seen.infra.as_ref().ok()?.placement.cluster,
        seen.our_vmi()?.host()?,
    ))
}

fn judge(hosts: &[Option<Host>]) -> Option<Verdict> {
    let mut counts = BTreeMap::<Host, usize>::new();
    for host in hosts.iter().flatten() {
        *counts.entry(*host).or_default() += 1;
    }
    let all = hosts.len();
    let ((_, host), count) = counts
        .into_iter()
        .find(|(_, count)| *count > 1 && count * 2 > all)?;
    let message = format!(
        "{count} of the {all} control-plane VMs run on host {host}, so its loss would stop the cluster. Once another \
         host has room, migrate one of them, or delete its Machine to have it replaced"
    );
    Some(Verdict::problem(Reason::QuorumOnOneHost, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_majority_on_one_host_of_one_infra_cluster_is_reported() {
        let (a, b, c, far) = (
            Some(("i", "a")),
            Some(("i", "b")),
            Some(("i", "c")),
            Some(("j", "a")),
        );
        for (hosts, words) in [
            (vec![], None),
            (vec![a], None),
            (vec![a, b, c], None),
            (vec![a, far, b], None),
            (vec![a, a, b, c], None),
            (vec![a, a, b, b, c], None),
            (vec![a, None, None], None),
            (vec![b, a, b], Some("2 of the 3 control-plane VMs run on host b")),
            (vec![a, a, None], Some("2 of the 3")),
            (vec![a, a, a, b, c], Some("3 of the 5")),
        ] {
            let message = judge(&hosts).map(|verdict| verdict.message);
            assert_eq!(message.is_some(), words.is_some(), "{hosts:?}");
            assert!(message.unwrap_or_default().starts_with(words.unwrap_or_default()));
        }
    }
}
