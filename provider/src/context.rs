//! What the reconcilers share: the management cluster's caches, and the way to every other cluster.

use std::sync::Arc;

use capkv_api::capi::{Cluster, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::drain_rule::MachineDrainRule;
use capkv_api::ipam::IPAddressClaim;
use capkv_api::machine::{KubevirtMachine, KubevirtMachineTemplate};
use capkv_api::meta::{Meta, keep_annotations, keep_labels};
use capkv_api::names::{self, annotation, finalizer, is_dns_label, label};
use capkv_api::node::Node;
use capkv_api::remediation::KubevirtRemediation;
use capkv_api::workload::Deployment;
use capkv_runtime::client::{Client, Error, Key, Kind};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::{Pass, Shared};
use capkv_runtime::controller::pending_creates::PendingCreates;
use capkv_runtime::controller::queue::Trigger;
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::infra::{self, recorded_secret};
use k8s_openapi::api::core::v1::Secret;

use crate::connections::connection::Connection;
use crate::connections::placement::Placement;
use crate::connections::remotes::{self, Remotes};
use crate::controllers::machine::Memory;
use crate::flags::Flags;
use crate::status::verdict::{Halt, Verdict};

pub struct Context<'a> {
    pub client: &'a Client,
    pub flags: &'a Flags,
    pub events: Events,
    pub triggers: Triggers,
    pub secrets: Secrets,
    /// Those that are in use, without their data.
    pub infra_secrets: Cache<Secret>,
    pub clusters: Cache<Cluster>,
    /// Those of a control plane are grouped by their Cluster.
    pub machines: Cache<Machine>,
    /// Grouped by their infra Secret, as are the next.
    pub kubevirt_clusters: Cache<KubevirtCluster>,
    pub kubevirt_machines: Cache<KubevirtMachine>,
    pub remediations: Cache<KubevirtRemediation>,
    pub templates: Cache<KubevirtMachineTemplate>,
    /// Watches on the CCM Deployments of clusters that are being deleted.
    pub extra_deployments: Shared<Key, Cache<Deployment>>,
    /// Watches on the namespaces in which a machine has static addresses.
    pub address_claims: Shared<String, Cache<IPAddressClaim>>,
    /// Watches on the namespaces in which a Node is being drained.
    pub drain_rules: Shared<String, Cache<MachineDrainRule>>,
    pub memory: Memory,
    pub pending_creates: PendingCreates,
    polling_warnings: Shared<String, ()>,
    local: Arc<Connection>,
    remotes: Remotes,
}

pub struct Triggers {
    pub clusters: Trigger,
    pub machines: Trigger,
    pub remediations: Trigger,
    pub templates: Trigger,
    pub infra_secrets: Trigger,
}

/// An infra cluster as one object may use it.
pub struct Site {
    pub connection: Arc<Connection>,
    pub namespace: String,
    watches_all_namespaces: bool,
    secret: Option<Key>,
    pub refusal: Option<Verdict>,
}

impl<'a> Context<'a> {
    /// Returns once the caches are full.
    pub async fn start(client: &'a Client, flags: &'a Flags, events: Events, triggers: Triggers) -> Self {
        let namespace = flags.namespace();
        let trim_machine = |machine: &mut Machine| {
            keep_labels(machine, &[label::CONTROL_PLANE]);
            (machine.metadata.generation, machine.metadata.owner_references) = (None, None);
            keep_annotations(machine, &[annotation::EXCLUDE_NODE_DRAINING, annotation::REMEDIATE_MACHINE]);
        };
        let control_plane_of = |machine: &Machine| {
            machine.label(label::CONTROL_PLANE).map(|_| Key::new(machine.ns(), &machine.spec.cluster_name))
        };
        let infra_secrets = Watch::<Secret>::labelled(label::INFRA_SECRET)
            .trim(|secret| secret.data = None)
            .trigger(triggers.infra_secrets.clone());
        let clusters = Watch::all().group_by(recorded_secret).trigger(triggers.clusters.clone());
        let machines = Watch::all().group_by(recorded_secret).trigger(triggers.machines.clone());
        let context = Self {
            secrets: Secrets::watch(client, namespace),
            infra_secrets: Cache::namespaced(client, namespace, infra_secrets),
            clusters: Cache::namespaced(client, namespace, Watch::all()),
            machines: Cache::namespaced(
                client,
                namespace,
                Watch::all().trim(trim_machine).group_by(control_plane_of),
            ),
            kubevirt_clusters: Cache::namespaced(client, namespace, clusters),
            kubevirt_machines: Cache::namespaced(client, namespace, machines),
            remediations: Cache::namespaced(
                client,
                namespace,
                Watch::all().trigger(triggers.remediations.clone()),
            ),
            templates: Cache::namespaced(client, namespace, Watch::all().trigger(triggers.templates.clone())),
            extra_deployments: Shared::default(),
            address_claims: Shared::default(),
            drain_rules: Shared::default(),
            memory: Memory::default(),
            pending_creates: PendingCreates::default(),
            polling_warnings: Shared::default(),
            local: Connection::new(client.clone()),
            remotes: Remotes::default(),
            client,
            events,
            flags,
            triggers,
        };
        context.clusters.synced().await;
        context.machines.synced().await;
        context.kubevirt_clusters.synced().await;
        context.kubevirt_machines.synced().await;
        context.doubt_the_unfinished();
        context
    }

    /// A former leader may have been in the middle of making a VM or a Service.
    fn doubt_the_unfinished(&self) {
        for machine in self.kubevirt_machines.all(&Pass::unwatched()) {
            if machine.has_finalizer(finalizer::MACHINE) && !machine.is_provisioned() {
                self.pending_creates.assume_pending(machine.as_ref());
            }
        }
        for cluster in self.kubevirt_clusters.all(&Pass::unwatched()) {
            if cluster.has_finalizer(finalizer::CLUSTER)
                && !cluster.status.as_ref().is_some_and(|it| it.ready)
            {
                self.pending_creates.assume_pending(cluster.as_ref());
            }
        }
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
                let remote = self.remotes.get(pass, &self.secrets, key, remotes::INFRA).await;
                let remote = remote
                    .map_err(|error| Halt::Unwatched(invalid(format!("Cannot read Secret {key}: {error}"))))?
                    .map_err(|cause| Halt::Watched(invalid(cause)))?;
                (remote.connection, Some(remote.grant))
            }
        };
        let default = grant.as_ref().map_or(object.ns(), |grant| &grant.namespace);
        let namespace = infra::namespace(object, template_namespace, default).to_owned();
        if !is_dns_label(&namespace) {
            let message =
                "The infra namespace, given by the template or the infra Secret, is not a valid name";
            return Err(Halt::Watched(Verdict::problem("InvalidNamespace", message)));
        }
        let refusal = infra::refusal(object.ns(), &namespace, grant.as_ref())
            .map(|cause| Verdict::problem("NamespaceNotAllowed", cause));
        let refusal = refusal.filter(|_| !self.flags.allow_cross_namespace);
        if let Some(key) = recorded_secret(object).filter(|_| refusal.is_none())
            && self.flags.namespace().is_none_or(|watched| watched == key.namespace)
            && self.infra_secrets.get(&Pass::unwatched(), &key).is_none()
        {
            self.triggers.infra_secrets.add(key);
        }
        Ok(Site {
            watches_all_namespaces: secret.is_none() && self.flags.namespace().is_none(),
            refusal,
            connection,
            namespace,
            secret,
        })
    }

    /// Says once, in an Event, that these credentials make the provider slow.
    pub fn warn_of_polling(&self, pass: &Pass, object: &impl Kind, kinds: &str) {
        self.polling_warnings.get_or_start(pass, object.unique_id().into(), || {
            let message =
                format!("The infra credentials may not list and watch {kinds}, so changes are seen late");
            self.events.warning(object, "Polling", &message);
        });
    }

    pub async fn tenant_connection(&self, pass: &Pass, cluster: &Cluster) -> Result<Arc<Connection>, Halt> {
        let key = Key::new(cluster.ns(), &names::kubeconfig_secret(cluster.name()));
        let remote = self.remotes.get(pass, &self.secrets, &key, remotes::TENANT).await;
        let remote = remote
            .map_err(|error| {
                Halt::Unwatched(tenant_unreachable(format!("Cannot read Secret {key}: {error}")))
            })?
            .map_err(|cause| Halt::Watched(tenant_unreachable(cause)))?;
        Ok(remote.connection)
    }

    /// The tenant cluster and its Nodes, once they can be seen.
    pub async fn tenant(
        &self,
        pass: &Pass,
        cluster: &Cluster,
    ) -> Result<(Arc<Connection>, Arc<Cache<Node>>), Halt> {
        let connection = self.tenant_connection(pass, cluster).await?;
        let nodes = connection.nodes(pass);
        match nodes.health_as_whole(pass) {
            Health::Synced => Ok((connection, nodes)),
            Health::Loading => Err(Halt::Loading),
            Health::Failing(error) => {
                Err(Halt::Watched(tenant_unreachable(format!("Cannot watch Nodes: {error}"))))
            }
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
            refusal: self.refusal.clone(),
        })
    }
}

/// A cache that may not list is as good, because reads from it then poll.
pub fn require_synced<K: Kind + PartialEq>(cache: &Cache<K>, pass: &Pass) -> Result<(), Halt> {
    let cause = match cache.health_as_whole(pass) {
        Health::Synced => return Ok(()),
        Health::Loading => return Err(Halt::Loading),
        Health::Failing(error) if error.is_forbidden() => return Ok(()),
        Health::Failing(error) if error.is_not_found() => {
            "they are not served; is KubeVirt installed?".into()
        }
        Health::Failing(error) => error.to_string(),
    };
    let message = format!("Cannot watch {} in the infra cluster: {cause}", K::plural(&()));
    Err(Halt::Watched(Verdict::unknown("InfraClusterUnreachable", message)))
}

fn tenant_unreachable(cause: String) -> Verdict {
    Verdict::unknown("TenantUnreachable", cause)
}

pub fn unreachable(error: Error) -> Halt {
    Halt::Unwatched(Verdict::unknown(
        "InfraClusterUnreachable",
        format!("Cannot read the infra cluster: {error}"),
    ))
}
