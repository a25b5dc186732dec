//! What the reconcilers share: the management cluster's caches, and the way to every other cluster.

use std::sync::Arc;

use capkv_api::capi::{Cluster, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, is_dns_label, label};
use capkv_runtime::cache::{Cache, Health, Watch};
use capkv_runtime::client::{Client, Error, Key, Kind};
use capkv_runtime::events::Events;
use capkv_runtime::pass::{Pass, Shared};
use capkv_runtime::queue::Trigger;
use capkv_runtime::secrets::Secrets;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Secret};
use serde_json::json;
use tokio::sync::RwLock;

use crate::flags::Flags;
use crate::placement::{self, Placement};
use crate::remote::{Connection, Remotes};
use crate::verdict::{Halt, Verdict};

pub struct Context<'a> {
    pub client: &'a Client,
    pub events: Events,
    pub secrets: Secrets,
    pub clusters: Cache<Cluster>,
    pub machines: Cache<Machine>,
    pub kubevirt_clusters: Cache<KubevirtCluster>,
    pub kubevirt_machines: Cache<KubevirtMachine>,
    /// Watches on the CCM Deployments of clusters that are being deleted.
    pub extra_deployments: Shared<Key, Cache<Deployment>>,
    /// Keeps one machine from deleting a shared user-data Secret while another starts to use it.
    pub user_data_locks: Shared<Key, RwLock<()>>,
    flags: &'a Flags,
    local: Arc<Connection>,
    remotes: Remotes,
}

/// An infra cluster as one object may use it.
pub struct Site {
    pub connection: Arc<Connection>,
    pub namespace: String,
    watches_all_namespaces: bool,
    secret: Option<Key>,
    secret_would_stay: bool,
    refusal: Option<Verdict>,
}

impl<'a> Context<'a> {
    /// Returns once the caches are full.
    pub async fn start(
        client: &'a Client,
        flags: &'a Flags,
        events: Events,
        clusters: Trigger,
        machines: Trigger,
    ) -> Self {
        let namespace = flags.namespace();
        let trim_machine = |machine: &mut Machine| {
            let role =
                machine.metadata.labels.take().and_then(|mut all| all.remove_entry(label::CONTROL_PLANE));
            machine.metadata.labels = role.map(|entry| [entry].into());
            (machine.metadata.annotations, machine.metadata.owner_references) = (None, None);
            machine.metadata.generation = None;
        };
        let context = Self {
            secrets: Secrets::watch(client, namespace),
            clusters: Cache::namespaced(client, namespace, Watch::all()),
            machines: Cache::namespaced(client, namespace, Watch::all().trim(trim_machine)),
            kubevirt_clusters: Cache::namespaced(client, namespace, Watch::all().trigger(clusters)),
            kubevirt_machines: Cache::namespaced(client, namespace, Watch::all().trigger(machines)),
            extra_deployments: Shared::default(),
            user_data_locks: Shared::default(),
            local: Connection::new(client.clone()),
            remotes: Remotes::default(),
            client,
            events,
            flags,
        };
        context.clusters.synced().await;
        context.machines.synced().await;
        context.kubevirt_clusters.synced().await;
        context.kubevirt_machines.synced().await;
        context
    }

    pub fn passes_filter(&self, object: &impl Meta) -> bool {
        self.flags.watch_filter.is_empty()
            || object.label(label::WATCH_FILTER) == Some(&self.flags.watch_filter)
    }

    pub async fn site(
        &self,
        pass: &Pass,
        object: &impl Meta,
        secret: Option<Key>,
        template_namespace: Option<&str>,
    ) -> Result<Site, Halt> {
        let invalid = |cause: String| Verdict::problem("InvalidInfraCredentials", cause);
        let (connection, grant) = match &secret {
            None => (self.local.clone(), None),
            Some(key) => {
                let remote = self.remotes.get(pass, &self.secrets, key, "kubeconfig").await;
                let remote = remote
                    .map_err(|error| Halt::Unwatched(invalid(format!("Cannot read Secret {key}: {error}"))))?
                    // A Secret outside the watched namespace changes unseen.
                    .map_err(|cause| Halt::Unwatched(invalid(cause)))?;
                (remote.connection, Some(remote.grant))
            }
        };
        let default = grant.as_ref().map_or(object.ns(), |grant| &grant.namespace);
        let namespace = placement::namespace(object, template_namespace, default).to_owned();
        if !is_dns_label(&namespace) {
            let message =
                "The infra namespace, given by the template or the infra Secret, is not a valid name";
            return Err(Halt::Watched(Verdict::problem("InvalidNamespace", message)));
        }
        let refusal = placement::refusal(object.ns(), &namespace, grant.as_ref());
        Ok(Site {
            watches_all_namespaces: secret.is_none() && self.flags.namespace().is_none(),
            refusal: refusal.filter(|_| !self.flags.allow_cross_namespace),
            secret_would_stay: grant.is_some_and(|grant| grant.should_be_labelled_to_move(object.ns())),
            connection,
            namespace,
            secret,
        })
    }

    /// Labels the infra Secret for `clusterctl move`. An owner reference would also take it along, but
    /// would delete it with the cluster. A failure holds nothing up.
    pub async fn take_secret_along(&self, object: &impl Kind, placement: &Placement) {
        let Some(key) = placement.secret.as_ref().filter(|_| placement.secret_would_stay) else { return };
        let patch = json!({ "metadata": { "labels": { label::MOVE: "" } } });
        let labelled = match self.client.get::<Secret>(key).await {
            Ok(Some(secret)) => self.client.patch(&secret, patch).await.map(drop),
            other => other.map(drop),
        };
        if let Err(error) = labelled
            && !error.is_conflict()
        {
            let message =
                format!("Cannot label Secret {key}, so clusterctl move will leave it behind: {error}");
            self.events.warning(object, "InfraSecretNotLabelled", &message);
        }
    }

    /// The tenant cluster and its Nodes, once they can be seen.
    pub async fn tenant(
        &self,
        pass: &Pass,
        cluster: &Cluster,
    ) -> Result<(Arc<Connection>, Arc<Cache<Node>>), Halt> {
        let unreachable = |cause: String| Verdict::unknown("TenantUnreachable", cause);
        let key = Key::new(cluster.ns(), &names::kubeconfig_secret(cluster.name()));
        let remote = self.remotes.get(pass, &self.secrets, &key, "value").await;
        let remote = remote
            .map_err(|error| Halt::Unwatched(unreachable(format!("Cannot read Secret {key}: {error}"))))?
            .map_err(|cause| Halt::Watched(unreachable(cause)))?;
        let nodes = remote.connection.nodes(pass);
        match nodes.health(pass) {
            Health::Synced => Ok((remote.connection, nodes)),
            Health::Loading => Err(Halt::Loading),
            Health::Failing(error) => Err(Halt::Watched(unreachable(format!("Cannot watch Nodes: {error}")))),
        }
    }
}

impl Site {
    /// Remote credentials are usually good for one namespace only.
    pub fn scope(&self) -> Option<&str> {
        (!self.watches_all_namespaces).then_some(&self.namespace)
    }

    /// Call this only after [`require_synced`], so that a dead cluster does not hold up a worker.
    pub async fn placement(&self) -> Result<Placement, Halt> {
        let cluster = match (self.connection.uid().await.map_err(unreachable)?, &self.secret) {
            (Some(uid), _) => uid,
            (None, Some(_)) => self.connection.client.server(),
            // Seen from a Pod, every cluster has the same URL.
            (None, None) => {
                return Err(unreachable(Error::other(
                    "the provider's role may not get namespace kube-system",
                )));
            }
        };
        Ok(Placement {
            cluster: cluster.to_owned(),
            namespace: self.namespace.clone(),
            secret: self.secret.clone(),
            secret_would_stay: self.secret_would_stay,
            refusal: self.refusal.clone(),
        })
    }
}

pub fn require_synced<K: Kind + PartialEq>(cache: &Cache<K>, pass: &Pass) -> Result<(), Halt> {
    let cause = match cache.health(pass) {
        Health::Synced => return Ok(()),
        Health::Loading => return Err(Halt::Loading),
        Health::Failing(error) if error.is_not_found() => {
            "they are not served; is KubeVirt installed?".into()
        }
        Health::Failing(error) => error.to_string(),
    };
    let message = format!("Cannot watch {} in the infra cluster: {cause}", K::plural(&()));
    Err(Halt::Watched(Verdict::unknown("InfraClusterUnreachable", message)))
}

pub fn unreachable(error: Error) -> Halt {
    Halt::Unwatched(Verdict::unknown(
        "InfraClusterUnreachable",
        format!("Cannot read the infra cluster: {error}"),
    ))
}
