//! The members of a control plane, and which of them work. No I/O.

use std::net::IpAddr;
use std::sync::Arc;

use capkv_api::addresses;
use capkv_api::capi::Machine;
use capkv_api::control_plane::{Quorum, Signs};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_api::node::Node;

use crate::vm::facts::MachineFacts;
use crate::vm::member::has_lost_disk;

#[derive(Clone, Debug, Default)]
pub struct ControlPlane {
    pub members: Vec<Member>,
    /// How many it is meant to have, or 0 if that is not known.
    pub desired: usize,
    pub tenant: Visibility,
    /// The addresses that the tenant lists for its API servers.
    pub api_servers: Vec<IpAddr>,
}

/// How well the tenant can be seen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Visibility {
    Loading,
    Current,
    /// It stopped answering a moment ago, as it does when the member that we were connected to goes.
    Recent,
    #[default]
    None,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub owner: Arc<Machine>,
    /// `None` until its KubevirtMachine exists.
    pub seen: Option<MachineFacts>,
    pub node: Option<Arc<Node>>,
}

/// What the infra cluster says of a member's VM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VmState {
    Unseen,
    /// Not made yet, starting, stopped or paused.
    NotReady,
    Ready,
    DiskLost,
}

impl Member {
    /// Its KubevirtMachine's, and so its VM's.
    pub fn name(&self) -> &str {
        &self.owner.spec.infrastructure_ref.name
    }

    pub fn vm_state(&self) -> VmState {
        let Some(seen) = &self.seen else {
            return VmState::Unseen;
        };
        match seen.our_vmi() {
            _ if seen.is_unreachable() || seen.is_delivered() => VmState::Unseen,
            _ if has_lost_disk(seen) => VmState::DiskLost,
            Some(vmi) if vmi.is_ready() => VmState::Ready,
            _ => VmState::NotReady,
        }
    }

    /// Cluster API takes such a member out of etcd before its VM stops.
    pub fn is_leaving(&self) -> bool {
        self.owner.is_deleting() || self.seen.as_ref().is_some_and(|seen| seen.machine.is_deleting())
    }

    /// It is leaving, or about to be replaced, restarted, migrated or resized.
    fn is_unsettled(&self) -> bool {
        let has_turn = self
            .seen
            .as_ref()
            .is_some_and(|seen| seen.machine.label(label::EVACUATING).is_some());
        let marks = [annotation::REMEDIATE_MACHINE, annotation::UPDATE_IN_PROGRESS];
        self.is_leaving() || has_turn || marks.iter().any(|key| self.owner.annotation(key).is_some())
    }

    fn signs(&self, api_servers: &[IpAddr]) -> Signs {
        let (vmi, node) = (
            self.seen.as_ref().and_then(MachineFacts::our_vmi),
            self.node.as_deref(),
        );
        let is_its = |address: &IpAddr| {
            vmi.is_some_and(|vmi| addresses::is_reported(vmi, *address))
                || node.is_some_and(|node| node.internal_ips().any(|ip| ip.parse() == Ok(*address)))
        };
        Signs {
            is_listed: api_servers.iter().any(is_its),
            has_ready_node: node.is_some_and(Node::is_ready),
        }
    }

    /// What the tenant says of it is about an earlier instance.
    fn is_rebooting(&self) -> bool {
        let vmi = self.seen.as_ref().and_then(MachineFacts::our_vmi);
        let start = vmi.and_then(|vmi| vmi.metadata.creation_timestamp.as_ref());
        self.node
            .as_ref()
            .is_some_and(|node| node.is_ready_only_from_before(start))
    }
}

impl ControlPlane {
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name() == name)
    }

    /// Whether this member's API server answers, as far as is known.
    pub fn answers(&self, member: &Member) -> bool {
        let all: Vec<_> = self
            .members
            .iter()
            .map(|other| other.signs(&self.api_servers))
            .collect();
        matches!(member.vm_state(), VmState::Ready | VmState::Unseen)
            && !member.is_rebooting()
            && member.signs(&self.api_servers).answers(&all)
    }

    /// Whether the Nodes have to tell who answers.
    pub fn lists_no_member(&self) -> bool {
        !self
            .members
            .iter()
            .any(|member| member.signs(&self.api_servers).is_listed)
    }

    /// As the machine of this name sees it. One that has lost its Machine counts as a member too.
    pub fn quorum(&self, name: &str) -> Quorum {
        let is_steady = |member: &Member| {
            self.tenant == Visibility::Current && self.answers(member) && !member.is_unsettled()
        };
        let others: Vec<_> = self
            .members
            .iter()
            .filter(|member| member.name() != name)
            .collect();
        Quorum {
            members: others.len() + 1,
            desired: self.desired,
            steady: others.into_iter().filter(|member| is_steady(member)).count(),
            answers: self.member(name).is_some_and(|member| self.answers(member)),
        }
    }

    /// Whether the cluster that answers is another one, founded by a member that started from a blank disk.
    /// Such a cluster knows nothing of most members.
    pub(super) fn is_second_cluster(&self) -> bool {
        let joined: Vec<_> = self
            .members
            .iter()
            .filter(|member| member.owner.has_joined() && !member.is_leaving())
            .collect();
        joined.iter().filter(|member| member.node.is_none()).count() * 2 > joined.len()
    }
}
