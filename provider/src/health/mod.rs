//! The metrics that name a cluster. They are worked out from the caches, and change no object.

mod problems;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use capkv_api::capi::{Cluster, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{Meta, keep_annotations, keep_labels};
use capkv_api::names::label;
use capkv_api::program::{self, Deployment};
use capkv_runtime::client::Key;
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::cluster_gauges::ClusterGauges;
use capkv_runtime::controller::pass::Pass;
use tokio::sync::Notify;

use crate::context::Context;

/// Changes are gathered for this long, since each round goes over every machine.
const LEAST_INTERVAL: Duration = Duration::from_secs(2);

static MACHINES: LazyLock<ClusterGauges> = LazyLock::new(|| {
    ClusterGauges::new(
        "cluster_machines",
        "A cluster's KubevirtMachines, by whether they are ready",
    )
});
static PROBLEMS: LazyLock<ClusterGauges> = LazyLock::new(|| {
    ClusterGauges::new(
        "cluster_problem_start_time_seconds",
        "Since when a cluster has had a problem of this kind, as Unix time",
    )
});
static CCM: LazyLock<ClusterGauges> = LazyLock::new(|| {
    ClusterGauges::new(
        "cluster_ccm_available",
        "Whether the CCM that serves a cluster has an available Pod",
    )
});

/// The Deployments of the CCMs in the management cluster.
struct Ccms {
    /// Grouped by their Cluster.
    own: Cache<Deployment>,
    fleet: Cache<Deployment>,
}

/// Never returns. It keeps the metrics up to date.
pub async fn publish(context: &Context<'_>) {
    let ccms = Ccms::watch(context).await;
    loop {
        let changed = Arc::new(Notify::new());
        let waker = changed.clone();
        let pass = Pass::new(move || waker.notify_one());
        for gauges in [&MACHINES, &PROBLEMS, &CCM] {
            gauges.clear();
        }
        for cluster in context.clusters.all(&pass) {
            let reference = &cluster.spec.infrastructure_ref;
            let object = context
                .kubevirt_clusters
                .get(&pass, &Key::new(cluster.ns(), &reference.name));
            let is_ours = |object: &Arc<KubevirtCluster>| {
                reference.kind == "KubevirtCluster" && context.passes_filter(object.as_ref())
            };
            if let Some(object) = object.filter(is_ours) {
                publish_cluster(context, &pass, &cluster, &object, ccms.as_ref());
            }
        }
        changed.notified().await;
        tokio::time::sleep(LEAST_INTERVAL).await;
    }
}

fn publish_cluster(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &Cluster,
    object: &KubevirtCluster,
    ccms: Option<&Ccms>,
) {
    let key = Key::of(cluster);
    let machines = context.machines_of(pass, &key);
    let ready = machines
        .iter()
        .filter(|machine| machine.status.iter().any(|status| status.ready))
        .count();
    MACHINES.set(&key, &[("state", "ready")], ready as i64);
    MACHINES.set(&key, &[("state", "not_ready")], (machines.len() - ready) as i64);
    // The conditions of a paused cluster are out of date.
    if is_paused(object, Some(cluster)) {
        return;
    }
    for (problem, since) in problems::find(object, &machines) {
        PROBLEMS.set(&key, &[("problem", problem.into())], since.as_second());
    }
    // A CCM cannot start before its tenant, and is deleted before its cluster.
    if cluster.initialization().control_plane_initialized
        && !cluster.is_deleting()
        && let Some(is_available) = ccms.and_then(|ccms| ccms.is_available(pass, cluster, object))
    {
        CCM.set(&key, &[], is_available.into());
    }
}

impl Ccms {
    /// `None` if the provider may not watch Deployments.
    async fn watch(context: &Context<'_>) -> Option<Self> {
        let (client, namespace) = (context.client, context.flags.namespace());
        let fallback = "no metric tells whether a cluster's CCM runs";
        let may = client.may_or_warn(
            &["watch"],
            "deployments.apps",
            namespace.unwrap_or_default(),
            fallback,
        );
        if may.await == Ok(false) {
            return None;
        }
        let own = Watch::labelled(program::CCM_CANDIDATES)
            .keep(|deployment: &Deployment| deployment.ccm().is_some())
            .trim(trim)
            .group_by(|deployment| Some(Key::new(deployment.ns(), deployment.label(label::CLUSTER_NAME)?)));
        let fleet = Watch::all()
            .with_fields(format!("metadata.name={}", program::FLEET))
            .trim(trim);
        Some(Self {
            own: Cache::namespaced(client, namespace, own),
            fleet: Cache::namespaced(
                client,
                Some(namespace.unwrap_or(client.default_namespace())),
                fleet,
            ),
        })
    }

    /// `None` if the cluster is not known to have a CCM here.
    fn is_available(&self, pass: &Pass, cluster: &Cluster, object: &KubevirtCluster) -> Option<bool> {
        if [&self.own, &self.fleet]
            .iter()
            .any(|cache| cache.health(pass) != Health::Synced)
        {
            return None;
        }
        let mut serving = self.own.group(pass, &Key::of(cluster));
        if cluster.label(label::CLOUD_CONTROLLER) == Some("fleet") {
            serving.extend(self.fleet.all(pass));
        }
        let is_asked_for = object
            .spec
            .addons
            .iter()
            .any(|addons| addons.cloud_controller.is_some());
        (is_asked_for || !serving.is_empty())
            .then(|| serving.iter().any(|deployment| deployment.is_available()))
    }
}

fn trim(deployment: &mut Deployment) {
    keep_labels(deployment, &[label::CLUSTER_NAME]);
    keep_annotations(deployment, &[]);
    deployment.metadata.owner_references = None;
    for container in &mut deployment.spec.template.spec.containers {
        container.args = Vec::new();
    }
}
