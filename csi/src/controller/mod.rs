//! The part of the driver that works in the infra cluster.

mod attachments;
mod classes;
mod errors;
mod expansion;
mod hotplug;
mod infra;
mod kinds;
mod nodes;
mod ownership;
mod placement;
mod plugging;
mod settings;
mod snapshots;
mod state;
mod unanswered;
mod volumes;
mod wait;

use std::sync::Arc;

use capkv_runtime::process::files::Files;
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

use crate::flags::Flags;
use crate::grpc::{Answer, answer};
use crate::protocol::controller_server::Controller;
use crate::protocol::*;
use settings::Settings;
use state::{Call, State};

/// Making and deleting volumes; attaching; snapshots and their list; clones; read-only attachments; expansion.
const CAPABILITIES: [i32; 7] = [1, 2, 5, 6, 7, 8, 9];

pub struct ControllerService {
    settings: Arc<Mutex<Arc<Settings>>>,
    state: Arc<State>,
}

impl ControllerService {
    /// The future keeps the settings and the tenant's objects up to date.
    pub fn start(flags: &Flags) -> anyhow::Result<(Self, impl Future<Output = anyhow::Result<()>>)> {
        let load = |files: &mut Files| Settings::load(flags, files).map(Arc::new);
        let mut files = Files::default();
        let loaded = load(&mut files)?;
        let current = Arc::new(Mutex::new(loaded.clone()));
        let service = Self {
            settings: current.clone(),
            state: Arc::default(),
        };
        let keep_up = async move |settings: &Arc<Settings>| {
            *current.lock() = settings.clone();
            if let Some(tenant) = &settings.tenant {
                let label_nodes = async {
                    if flags.topology {
                        nodes::label(tenant, &settings.infras).await;
                    }
                };
                let keep_classes = async {
                    if flags.controller.config.is_some() {
                        classes::keep(tenant, &settings.config.storage_classes).await;
                    }
                };
                tokio::join!(label_nodes, keep_classes);
            }
            std::future::pending().await
        };
        Ok((service, files.follow(loaded, load, keep_up)))
    }

    async fn call<Asked, Given: Send + 'static, F>(
        &self,
        name: &'static str,
        request: Request<Asked>,
        work: fn(Call, Asked) -> F,
    ) -> Answer<Given>
    where
        F: Future<Output = Result<Given, Status>> + Send + 'static,
    {
        let (settings, state) = (self.settings.lock().clone(), self.state.clone());
        answer(name, request, |asked, deadline| {
            work(
                Call {
                    settings,
                    state,
                    deadline,
                },
                asked,
            )
        })
        .await
    }
}

#[tonic::async_trait]
impl Controller for ControllerService {
    async fn controller_get_capabilities(&self, _: Request<Empty>) -> Answer<Capabilities> {
        Ok(Response::new(Capabilities::of(&CAPABILITIES)))
    }

    async fn create_volume(&self, request: Request<NewVolume>) -> Answer<OneVolume> {
        self.call("CreateVolume", request, volumes::create).await
    }

    async fn delete_volume(&self, request: Request<Id>) -> Answer<Empty> {
        self.call("DeleteVolume", request, volumes::delete).await
    }

    async fn validate_volume_capabilities(&self, request: Request<ProposedUses>) -> Answer<Validation> {
        self.call("ValidateVolumeCapabilities", request, volumes::validate)
            .await
    }

    async fn controller_publish_volume(&self, request: Request<Attachment>) -> Answer<Attached> {
        self.call("ControllerPublishVolume", request, attachments::attach)
            .await
    }

    async fn controller_unpublish_volume(&self, request: Request<Detachment>) -> Answer<Empty> {
        self.call("ControllerUnpublishVolume", request, attachments::detach)
            .await
    }

    async fn controller_expand_volume(&self, request: Request<Expansion>) -> Answer<Expanded> {
        self.call("ControllerExpandVolume", request, expansion::expand)
            .await
    }

    async fn create_snapshot(&self, request: Request<NewSnapshot>) -> Answer<OneSnapshot> {
        self.call("CreateSnapshot", request, snapshots::create).await
    }

    async fn delete_snapshot(&self, request: Request<Id>) -> Answer<Empty> {
        self.call("DeleteSnapshot", request, snapshots::delete).await
    }

    async fn list_snapshots(&self, request: Request<SnapshotQuery>) -> Answer<SnapshotPage> {
        self.call("ListSnapshots", request, snapshots::list).await
    }
}
