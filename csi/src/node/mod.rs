//! The part of the driver that works in a guest.

mod calls;
mod disk;
mod filesystem;
mod info;
mod mounts;
mod programs;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use capkv_api::node::Node as NodeObject;
use capkv_runtime::client::{Client, Key, Role, kubeconfig};
use tonic::{Request, Response, Status};

use crate::flags::{Flags, file};
use crate::grpc::{Answer, answer};
use crate::locks::Locks;
use crate::protocol::node_server::Node;
use crate::protocol::*;
use crate::volume;

/// Staging; statistics; expansion.
const CAPABILITIES: [i32; 3] = [1, 2, 3];
/// Only a new Node is waited for, and to watch one would take the right to list them all.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct NodeService {
    tenant: Client,
    name: String,
    max_volumes: u8,
    has_topology: bool,
    volumes: Arc<Locks>,
}

impl NodeService {
    pub fn new(flags: &Flags) -> anyhow::Result<Self> {
        ensure!(
            !flags.node.node_name.is_empty(),
            "the node service needs --node-name"
        );
        Ok(Self {
            tenant: kubeconfig::connect_to_tenant(file(&flags.tenant_cluster_kubeconfig), None)?
                .in_role(Role::Tenant),
            name: flags.node.node_name.clone(),
            max_volumes: flags.node.max_volumes,
            has_topology: flags.topology,
            volumes: Arc::default(),
        })
    }

    async fn info(&self) -> Result<NodeInfo, Status> {
        let name = &self.name;
        let node = self.tenant.get::<NodeObject>(&Key::new("", name)).await;
        let node =
            node.map_err(|error| Status::unavailable(format!("Cannot read the Node {name}: {error}")))?;
        let node = node.ok_or_else(|| Status::unavailable(format!("There is no Node {name}")))?;
        let info = info::of(&node, self.max_volumes, self.has_topology);
        info.map_err(|lack| Status::unavailable(format!("The Node {name} lacks {lack}")))
    }

    /// Waits until the Node has all that the kubelet asks for. A refusal would end the registrar.
    pub async fn wait_for_info(&self) -> NodeInfo {
        let mut last_cause = String::new();
        loop {
            match self.info().await {
                Ok(info) => return info,
                Err(status) if status.message() != last_cause => {
                    last_cause = status.message().into();
                    tracing::info!(cause = last_cause, "waiting");
                }
                Err(_) => {}
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Calls about one volume run one at a time, even after their callers have given up.
    async fn call<Asked: Send + 'static, Given: Send + 'static>(
        &self,
        name: &'static str,
        volume: String,
        request: Request<Asked>,
        work: fn(Asked, Instant) -> Result<Given, Status>,
    ) -> Answer<Given> {
        let volumes = self.volumes.clone();
        answer(name, request, |asked, deadline| async move {
            let _lock = volumes
                .lock(volume::required("volume ID", &volume)?, deadline)
                .await?;
            let outcome = tokio::task::spawn_blocking(move || work(asked, deadline.into_std())).await;
            outcome.map_err(|error| Status::internal(error.to_string()))?
        })
        .await
    }
}

#[tonic::async_trait]
impl Node for NodeService {
    async fn node_get_capabilities(&self, _: Request<Empty>) -> Answer<Capabilities> {
        Ok(Response::new(Capabilities::of(&CAPABILITIES)))
    }

    async fn node_get_info(&self, _: Request<Empty>) -> Answer<NodeInfo> {
        Ok(Response::new(self.wait_for_info().await))
    }

    async fn node_stage_volume(&self, request: Request<Staging>) -> Answer<Empty> {
        self.call(
            "NodeStageVolume",
            request.get_ref().volume.clone(),
            request,
            calls::stage,
        )
        .await
    }

    async fn node_unstage_volume(&self, request: Request<VolumeAt>) -> Answer<Empty> {
        self.call(
            "NodeUnstageVolume",
            request.get_ref().volume.clone(),
            request,
            calls::unstage,
        )
        .await
    }

    async fn node_publish_volume(&self, request: Request<Publication>) -> Answer<Empty> {
        self.call(
            "NodePublishVolume",
            request.get_ref().volume.clone(),
            request,
            calls::publish,
        )
        .await
    }

    async fn node_unpublish_volume(&self, request: Request<VolumeAt>) -> Answer<Empty> {
        self.call(
            "NodeUnpublishVolume",
            request.get_ref().volume.clone(),
            request,
            calls::unpublish,
        )
        .await
    }

    async fn node_get_volume_stats(&self, request: Request<VolumeAt>) -> Answer<Statistics> {
        self.call(
            "NodeGetVolumeStats",
            request.get_ref().volume.clone(),
            request,
            calls::statistics,
        )
        .await
    }

    async fn node_expand_volume(&self, request: Request<NodeExpansion>) -> Answer<Size> {
        self.call(
            "NodeExpandVolume",
            request.get_ref().volume.clone(),
            request,
            calls::expand,
        )
        .await
    }
}
