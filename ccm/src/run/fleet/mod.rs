//! Serves every Cluster that opts in, each under its own tenant's lease.

mod assignment;
mod domains;
mod policy_file;
mod session;
mod state;

use std::path::PathBuf;

use anyhow::ensure;
use capkv_api::capi::{Cluster, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{Meta, keep_annotations};
use capkv_api::names::{annotation, label};
use capkv_runtime::client::{Client, Key, Result, kubeconfig, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::process::Process;
use capkv_runtime::process::files::Files;
use futures::StreamExt;
use tracing::Instrument;

use super::probes;
use crate::config::cloud_config::CloudConfig;
use crate::flags::Flags;
use crate::reason::Reason;
use policy_file::{Found, PolicyFile};
use session::Sessions;
use state::{Fleet, Obstacle};

const WORKERS: usize = 4;

pub async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    ensure!(
        flags.leader_elect,
        "--fleet always takes each tenant's lease; remove --leader-elect=false"
    );
    let (mut files, policy) = (Files::default(), PolicyFile::default());
    let loaded = match find_policy(flags, &mut files, &policy)? {
        Found::Fault(error) => return Err(error),
        found => (found, connect(flags)?),
    };
    let load = |files: &mut Files| Ok((find_policy(flags, files, &policy)?, connect(flags)?));
    probes::serve(flags, process)?;
    let work = async |(found, client): &(Found, Client)| {
        let obstacle = match (found, &flags.cloud_config) {
            (Found::Policy(config), _) => {
                return tokio::join!(
                    serve(flags, process, config, client),
                    policy_file::note_existence(client)
                )
                .0;
            }
            (Found::Fault(error), _) => format!("{error:#}"),
            (Found::Nothing, Some(_)) if policy_file::has_existed(client).await => {
                "the cloud-config has gone".into()
            }
            (Found::Nothing, path) => {
                // The shipped Deployment mounts a ConfigMap that need not exist.
                if let Some(missing) = path.as_ref().map(|path| path.display().to_string()) {
                    tracing::warn!(missing, "no cloud-config; using the defaults until there is one");
                }
                return serve(flags, process, &CloudConfig::default(), client).await;
            }
        };
        tracing::error!(
            obstacle,
            "serving no tenant until there is a valid cloud-config, even an empty one"
        );
        std::future::pending().await
    };
    files.follow(loaded, load, work).await
}

/// Also notes the files whose change starts the fleet over.
fn find_policy(flags: &Flags, files: &mut Files, policy: &PolicyFile) -> anyhow::Result<Found> {
    files.note(
        flags
            .cloud_config
            .iter()
            .chain(&flags.kubeconfig)
            .map(PathBuf::as_path),
    );
    flags
        .cloud_config
        .as_deref()
        .map_or(Ok(Found::Nothing), |path| policy.load(path))
}

fn connect(flags: &Flags) -> anyhow::Result<Client> {
    kubeconfig::connect(flags.kubeconfig.as_deref(), flags.master.as_ref())
}

async fn serve(
    flags: &Flags,
    process: &Process,
    config: &CloudConfig,
    client: &Client,
) -> anyhow::Result<()> {
    let (queue, namespace) = (Queue::new("Cluster"), flags.namespace.as_deref());
    let clusters = Watch::<Cluster>::labelled(selector([(label::CLOUD_CONTROLLER, Some("fleet"))]))
        .trim(|cluster| keep_annotations(cluster, &[annotation::PAUSED, annotation::DELETE_FOR_MOVE]))
        .trigger(queue.trigger());
    let kubevirt_clusters = Watch::<KubevirtCluster>::all().trim(|object| object.status = None);
    let (events, delivery) = Events::new(client, "capkv-ccm");
    let (sessions, new_sessions) = Sessions::new();
    let fleet = Fleet {
        secrets: Secrets::watch(client, namespace),
        clusters: Cache::namespaced(client, namespace, clusters),
        kubevirt_clusters: Cache::namespaced(client, namespace, kubevirt_clusters),
        machines: Cache::namespaced(client, namespace, domains::watch()),
        client,
        flags,
        process,
        config,
        events,
    };
    fleet.clusters.synced().await;
    fleet.kubevirt_clusters.synced().await;
    fleet.machines.synced().await;
    process.set_ready();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "watching for Clusters");
    let tenants = new_sessions.for_each_concurrent(None, |(key, assignments)| {
        let span = tracing::error_span!("tenant", cluster = key.to_string());
        Box::pin(session::run(&fleet, assignments).instrument(span))
    });
    tokio::join!(
        queue.run(WORKERS, |key, pass| reconcile(&fleet, &sessions, key, pass)),
        tenants,
        delivery
    );
    Ok(())
}

/// Writes nothing but Events. Its one action is to hand a Cluster's session what it is to serve.
async fn reconcile(fleet: &Fleet<'_>, sessions: &Sessions, key: Key, pass: Pass) -> Result<Next> {
    let Some(cluster) = fleet.clusters.get(&pass, &key) else {
        sessions.end(&key);
        return Ok(Next::Forget);
    };
    let reference = &cluster.spec.infrastructure_ref;
    let assignment = match fleet
        .kubevirt_clusters
        .get(&pass, &Key::new(&key.namespace, &reference.name))
    {
        Some(object) if is_served(&cluster, &object) => {
            assignment::find(fleet, &pass, &key.name, &object).await
        }
        _ => Err(Obstacle::NotYet),
    };
    let assignment = match assignment {
        Ok(assignment) => Some(assignment),
        Err(Obstacle::NotYet) => None,
        Err(Obstacle::Invalid(cause)) => {
            fleet.events.warn_once(
                &pass,
                cluster.as_ref(),
                Reason::CloudControllerRefused.as_str(),
                &cause,
            );
            None
        }
        // The tenant is served as before meanwhile.
        Err(Obstacle::Unreadable(error)) => return Err(error),
    };
    sessions.assign(key, assignment);
    Ok(Next::OnChange)
}

/// The provider removes the mirrors of a deleted cluster, and they must not come back.
fn is_served(cluster: &Cluster, object: &KubevirtCluster) -> bool {
    cluster.spec.infrastructure_ref.kind == "KubevirtCluster"
        && !object.is_deleting()
        && !is_paused(object, Some(cluster))
        && !is_paused(cluster, None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_that_is_paused_or_going_is_not_served() {
        let paused = || json!({ "annotations": { annotation::PAUSED: "" } });
        for (kind, cluster, object, expected) in [
            ("KubevirtCluster", json!({}), json!({}), true),
            ("OtherCluster", json!({}), json!({}), false),
            ("KubevirtCluster", paused(), json!({}), false),
            ("KubevirtCluster", json!({}), paused(), false),
            (
                "KubevirtCluster",
                json!({}),
                json!({ "deletionTimestamp": "2026-01-01T00:00:00Z" }),
                false,
            ),
        ] {
            let cluster = json!({ "metadata": cluster, "spec": { "infrastructureRef": { "kind": kind } } });
            let object = serde_json::from_value(json!({ "metadata": object })).unwrap();
            assert_eq!(
                is_served(&serde_json::from_value(cluster).unwrap(), &object),
                expected,
                "{object:?}"
            );
        }
    }
}
