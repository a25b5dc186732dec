//! The label that tells a tenant which of its Nodes share a host. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::label::HOST_ID;
use capkv_api::node::Node;
use capkv_runtime::client::Patch;
use capkv_runtime::digest;

#[derive(Debug, PartialEq)]
pub enum HostId {
    NotWanted,
    /// The VM is on no host. The label stays as it is.
    Unknown,
    /// The infra credentials give no secret to derive it from.
    NoKey,
    Known(String),
}

/// What an ID derives from, beside the host.
pub struct Source<'a> {
    /// The tenant must not know it, or it could try out the names that hosts may have.
    pub key: &'a str,
    /// The infra namespace and the cluster's name, so that two tenants never get the same ID.
    pub tenant: [&'a str; 2],
    /// Two infra clusters may have hosts of one name.
    pub infra_server: &'a str,
}

impl HostId {
    pub fn of(host: &str, source: &Source) -> Self {
        let parts = [
            source.key,
            source.tenant[0],
            source.tenant[1],
            source.infra_server,
            host,
        ];
        Self::Known(digest::hex(&parts.map(str::as_bytes), 16))
    }

    /// Adds the label to a patch. One that is no longer wanted is removed, since it would not follow the VM.
    pub fn apply(&self, node: &Node, patch: Patch) -> Patch {
        match self {
            Self::Known(id) => patch.label(HOST_ID, id.as_str()),
            _ if self.differs(node) => patch.label(HOST_ID, None),
            _ => patch,
        }
    }

    pub fn differs(&self, node: &Node) -> bool {
        match self {
            Self::Known(id) => node.label(HOST_ID) != Some(id),
            Self::NotWanted | Self::NoKey => node.label(HOST_ID).is_some(),
            Self::Unknown => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_shared_only_on_one_host_of_one_tenant() {
        let id = |[key, namespace, cluster, infra_server, host]: [&str; 5]| {
            let tenant = [namespace, cluster];
            HostId::of(
                host,
                &Source {
                    key,
                    tenant,
                    infra_server,
                },
            )
        };
        let usual = ["key", "team", "c", "https://infra", "rack1-a"];
        assert_eq!(id(usual), id(usual));
        for index in 0..usual.len() {
            let mut other = usual;
            other[index] = "other";
            assert_ne!(id(usual), id(other), "{other:?}");
        }
    }
}
