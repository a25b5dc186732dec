//! What the driver says of itself.

use tonic::{Request, Response};

use crate::flags::Flags;
use crate::grpc::Answer;
use crate::protocol::identity_server::Identity;
use crate::protocol::plugin_capability::Kind;
use crate::protocol::{Code, Empty, PluginCapabilities, PluginCapability, PluginInfo};
use crate::volume::DRIVER_NAME;

const CONTROLLER_SERVICE: Kind = Kind::Service(Code { number: 1 });
const TOPOLOGY: Kind = Kind::Service(Code { number: 2 });
const ONLINE_EXPANSION: Kind = Kind::Expansion(Code { number: 1 });

pub struct IdentityService {
    has_topology: bool,
}

impl IdentityService {
    pub fn new(flags: &Flags) -> Self {
        Self {
            has_topology: flags.topology,
        }
    }
}

#[tonic::async_trait]
impl Identity for IdentityService {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Answer<PluginInfo> {
        Ok(Response::new(PluginInfo {
            name: DRIVER_NAME.into(),
            version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    /// The specification asks for one answer from every part of a driver.
    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> Answer<PluginCapabilities> {
        let kinds = [CONTROLLER_SERVICE, ONLINE_EXPANSION]
            .into_iter()
            .chain(self.has_topology.then_some(TOPOLOGY));
        Ok(Response::new(PluginCapabilities {
            capabilities: kinds.map(|kind| PluginCapability { kind: Some(kind) }).collect(),
        }))
    }

    /// It asks no API server, since a restart would not mend one.
    async fn probe(&self, _: Request<Empty>) -> Answer<Empty> {
        Ok(Response::new(Empty {}))
    }
}
