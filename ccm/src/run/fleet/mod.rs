//! Serves every Cluster that opts in, each under its own tenant's lease.

mod assignment;
mod domains;
mod session;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use capkv_api::capi::{Cluster, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::{Meta, keep_annotations};
use capkv_api::names::{annotation, label};
use capkv_runtime::client::kubeconfig;
use capkv_runtime::client::{Client, Key, Result};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::process::Process;
use futures::StreamExt;
use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use crate::config::cloud_config::CloudConfig;
use crate::config::files::Files;
use crate::flags::Flags;
use assignment::{Assignment, Obstacle};

const WORKERS: usize = 4;

type Assignments = watch::Receiver<Option<Assignment>>;

struct Fleet<'a> {
    flags: &'a Flags,
    process: &'a Process,
    config: &'a CloudConfig,
    client: &'a Client,
    events: Events,
    secrets: Secrets,
    clusters: Cache<Cluster>,
    kubevirt_clusters: Cache<KubevirtCluster>,
    /// Those with a failure domain's own credentials, grouped by their Cluster.
    machines: Cache<KubevirtMachine>,
    sessions: Mutex<HashMap<Key, watch::Sender<Option<Assignment>>>>,
    new_sessions: mpsc::UnboundedSender<(Key, Assignments)>,
}

pub async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    ensure!(flags.leader_elect, "--fleet always takes each tenant's lease; remove --leader-elect=false");
    let mut files = Files::default();
    let loaded = load(flags, &mut files)?;
    crate::serve_probes(flags, process)?;
    files
        .follow(
            loaded,
            |files| load(flags, files),
            async |(config, client)| serve(flags, process, config, client).await,
        )
        .await
}

fn load(flags: &Flags, files: &mut Files) -> anyhow::Result<(CloudConfig, Client)> {
    files.note(flags.cloud_config.iter().chain(&flags.kubeconfig).map(PathBuf::as_path));
    let config = match &flags.cloud_config {
        Some(path) if path.exists() => {
            CloudConfig::load(path).with_context(|| format!("cloud-config {}", path.display()))?
        }
        // The shipped Deployment mounts a ConfigMap that need not exist.
        Some(path) => {
            tracing::warn!(
                missing = path.display().to_string(),
                "no cloud-config; using the defaults until there is one"
            );
            CloudConfig::default()
        }
        None => CloudConfig::default(),
    };
    ensure!(
        !config.names_a_place(),
        "with --fleet each Cluster gives its own kubeconfig and namespace; remove them from the cloud-config"
    );
    Ok((config, kubeconfig::connect(flags.kubeconfig.as_deref(), flags.master.as_ref())?))
}

async fn serve(
    flags: &Flags,
    process: &Process,
    config: &CloudConfig,
    client: &Client,
) -> anyhow::Result<()> {
    let (queue, namespace) = (Queue::new("Cluster"), flags.namespace.as_deref());
    let clusters = Watch::<Cluster>::labelled(format!("{}=fleet", label::CLOUD_CONTROLLER))
        .trim(|cluster| keep_annotations(cluster, &[annotation::PAUSED, annotation::DELETE_FOR_MOVE]))
        .trigger(queue.trigger());
    let kubevirt_clusters = Watch::<KubevirtCluster>::all().trim(|object| object.status = None);
    let ((events, delivery), (new_sessions, sessions)) =
        (Events::new(client, "capkv-ccm"), mpsc::unbounded());
    let fleet = Fleet {
        secrets: Secrets::watch(client, namespace),
        clusters: Cache::namespaced(client, namespace, clusters),
        kubevirt_clusters: Cache::namespaced(client, namespace, kubevirt_clusters),
        machines: Cache::namespaced(client, namespace, domains::watch()),
        sessions: Mutex::default(),
        client,
        flags,
        process,
        config,
        events,
        new_sessions,
    };
    fleet.clusters.synced().await;
    fleet.kubevirt_clusters.synced().await;
    fleet.machines.synced().await;
    process.set_ready();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "watching for Clusters");
    let tenants = sessions.for_each_concurrent(None, |(key, assignments): (Key, Assignments)| {
        Box::pin(
            fleet.session(assignments).instrument(tracing::error_span!("tenant", cluster = key.to_string())),
        )
    });
    tokio::join!(queue.run(WORKERS, |key, pass| fleet.reconcile(key, pass)), tenants, delivery);
    Ok(())
}

impl Fleet<'_> {
    async fn reconcile(&self, key: Key, pass: Pass) -> Result<Next> {
        let Some(cluster) = self.clusters.get(&pass, &key) else {
            self.sessions.lock().remove(&key);
            return Ok(Next::Forget);
        };
        let reference = Some(&cluster.spec.infrastructure_ref).filter(|it| it.kind == "KubevirtCluster");
        let object =
            reference.and_then(|it| self.kubevirt_clusters.get(&pass, &Key::new(&key.namespace, &it.name)));
        // The provider removes the mirrors of a deleted cluster, and they must not come back.
        let object = object.filter(|it| {
            !it.is_deleting() && !is_paused(it.as_ref(), Some(&cluster)) && !is_paused(cluster.as_ref(), None)
        });
        let assignment = match object {
            Some(object) => self.assign(&pass, &key.name, &object).await,
            None => Err(Obstacle::NotYet),
        };
        let assignment = match assignment {
            Ok(assignment) => Some(assignment),
            Err(Obstacle::NotYet) => None,
            Err(Obstacle::Invalid(cause)) => {
                self.events.warning(cluster.as_ref(), "CloudControllerRefused", &cause);
                None
            }
            // The tenant is served as before meanwhile.
            Err(Obstacle::Unreadable(error)) => return Err(error),
        };
        self.hand_over(key, assignment);
        Ok(Next::OnChange)
    }

    fn hand_over(&self, key: Key, assignment: Option<Assignment>) {
        let mut sessions = self.sessions.lock();
        let session = sessions.entry(key).or_insert_with_key(|key| {
            let (sender, receiver) = watch::channel(None);
            // This fails only at shutdown.
            let _ = self.new_sessions.unbounded_send((key.clone(), receiver));
            sender
        });
        let fingerprint = |it: &Option<Assignment>| it.as_ref().map(|it| it.fingerprint.clone());
        if fingerprint(&session.borrow()) != fingerprint(&assignment) {
            session.send_replace(assignment);
        }
    }
}
