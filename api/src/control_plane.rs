//! Which members of a control plane work. The provider acts on this, and `capkv status` foretells from it.

/// Selects the EndpointSlices, in a tenant's `default` namespace, in which each API server lists itself for as
/// long as it can write to etcd.
pub const API_SERVER_SLICES: &str = "kubernetes.io/service-name=kubernetes";

/// What the tenant says of one member.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Signs {
    /// One of its addresses is among the API servers'.
    pub is_listed: bool,
    pub has_ready_node: bool,
}

impl Signs {
    /// Whether this member's API server answers. Some distributions list another address than their members',
    /// such as a load balancer's. Then the Node has to tell.
    pub fn answers(self, all: &[Self]) -> bool {
        if all.iter().any(|member| member.is_listed) {
            self.is_listed
        } else {
            self.has_ready_node
        }
    }
}

/// A control plane as one of its members sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quorum {
    /// This one, and those that are joining or leaving, included.
    pub members: usize,
    /// How many it is meant to have, or 0 if that is not known.
    pub desired: usize,
    /// The others that answer and are not leaving.
    pub steady: usize,
    /// Whether this one does.
    pub answers: bool,
}

impl Quorum {
    /// Whether etcd works without this member.
    pub fn can_spare(self) -> bool {
        self.steady * 2 > self.members
    }

    /// Whether no other member is down, joining, leaving or missing.
    pub fn others_are_steady(self) -> bool {
        self.steady + 1 >= self.members.max(self.desired)
    }
}
