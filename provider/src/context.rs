//! What the reconcilers share: the management cluster's caches, and the way to every other cluster.

use std::sync::Arc;

use capkv_api::capi::{self, Cluster, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::{KubevirtMachine, KubevirtMachineTemplate};
use capkv_api::meta::{Meta, keep_annotations, keep_labels};
use capkv_api::names::{self, annotation, label};
use capkv_api::remediation::KubevirtRemediation;
use capkv_runtime::client::{self, Client, Key, Kind, Role};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::{Pass, Shared};
use capkv_runtime::controller::queue::Trigger;
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::infra::{Location, recorded_secret};
use k8s_openapi::api::core::v1::Secret;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::connections::connection::Connection;
use crate::connections::remotes::{Remote, Remotes};
use crate::connections::target::InfraTarget;
use crate::connections::tenant::Tenant;
use crate::flags::Flags;
use crate::images::Images;
use crate::status::{Blocked, Reason, Verdict};

pub struct Context<'a> {
    pub client: &'a Client,
    pub flags: &'a Flags,
    pub images: Images,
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
    /// Grouped by their Cluster.
    pub templates: Cache<KubevirtMachineTemplate>,
    cluster_locks: Shared<Key, Mutex<()>>,
    local: Arc<Connection>,
    infra_clusters: Remotes,
    tenants: Remotes,
}

pub struct Triggers {
    pub clusters: Trigger,
    pub machines: Trigger,
    pub remediations: Trigger,
    pub templates: Trigger,
    pub infra_secrets: Trigger,
}

impl<'a> Context<'a> {
    /// Returns once the caches are full.
    pub async fn start(
        client: &'a Client,
        flags: &'a Flags,
        images: Images,
        events: Events,
        triggers: Triggers,
    ) -> Self {
        let namespace = flags.namespace();
        let trim_machine = |machine: &mut Machine| {
            keep_labels(machine, &[label::CONTROL_PLANE]);
            (machine.metadata.generation, machine.metadata.owner_references) = (None, None);
            keep_annotations(
                machine,
                &[
                    annotation::EXCLUDE_NODE_DRAINING,
                    annotation::REMEDIATE_MACHINE,
                    annotation::UPDATE_IN_PROGRESS,
                ],
            );
        };
        let control_plane_of = |machine: &Machine| {
            machine
                .label(label::CONTROL_PLANE)
                .map(|_| Key::new(machine.ns(), &machine.spec.cluster_name))
        };
        let infra_secrets = Watch::<Secret>::labelled(label::INFRA_SECRET)
            .trim(|secret| secret.data = None)
            .trigger(triggers.infra_secrets.clone());
        let clusters = Watch::all()
            .group_by(recorded_secret)
            .trigger(triggers.clusters.clone());
        let machines = Watch::all()
            .group_by(recorded_secret)
            .group_by(|machine: &KubevirtMachine| {
                Some(machine_group(machine.ns(), machine.label(label::CLUSTER_NAME)?))
            })
            .trigger(triggers.machines.clone());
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
            templates: Cache::namespaced(
                client,
                namespace,
                Watch::all()
                    .group_by(cluster_of_template)
                    .trigger(triggers.templates.clone()),
            ),
            cluster_locks: Shared::default(),
            local: Connection::new(client.clone()),
            infra_clusters: Remotes::new(Role::Infra),
            tenants: Remotes::new(Role::Tenant),
            client,
            events,
            flags,
            images,
            triggers,
        };
        context.clusters.synced().await;
        context.machines.synced().await;
        context.kubevirt_clusters.synced().await;
        context.kubevirt_machines.synced().await;
        context
    }

    /// Those that have the label of this Cluster.
    pub fn machines_of(&self, pass: &Pass, cluster: &Key) -> Vec<Arc<KubevirtMachine>> {
        self.kubevirt_machines
            .group(pass, &machine_group(&cluster.namespace, &cluster.name))
    }

    /// Its name is empty if the machine or its label is not known.
    pub fn cluster_of_machine(&self, machine: &Key) -> Key {
        let found = self.kubevirt_machines.peek(machine);
        let cluster = found
            .as_deref()
            .and_then(|found| found.label(label::CLUSTER_NAME));
        Key::new(&machine.namespace, cluster.unwrap_or_default())
    }

    pub fn passes_filter(&self, object: &impl Meta) -> bool {
        self.flags.watch_filter.is_empty()
            || object.label(label::WATCH_FILTER) == Some(&self.flags.watch_filter)
    }

    /// Makes an Event about what has been done.
    pub fn tell(&self, object: &impl Kind, reason: Reason, message: &str) {
        self.events.normal(object, reason.as_str(), message);
    }

    pub fn warn(&self, object: &impl Kind, reason: Reason, message: &str) {
        self.events.warning(object, reason.as_str(), message);
    }

    /// Says once, in an Event, that these credentials make the provider slow.
    pub fn warn_of_polling(&self, pass: &Pass, object: &impl Kind, kinds: &str) {
        let message =
            format!("The infra credentials may not list and watch {kinds}, so changes are seen late");
        self.events
            .warn_once(pass, object, Reason::Polling.as_str(), &message);
    }

    /// Held while one of a Cluster's machines takes its turn to leave a host, and while a member is restarted.
    pub async fn lock_cluster(&self, pass: &Pass, cluster: Key) -> OwnedMutexGuard<()> {
        self.cluster_locks
            .get_or_start(pass, cluster, Mutex::default)
            .lock_owned()
            .await
    }

    /// The infra cluster and namespace at an object's location.
    pub async fn infra(
        &self,
        pass: &Pass,
        object: &impl Meta,
        location: Location,
    ) -> Result<InfraTarget, Blocked> {
        let (connection, grant) = match &location.secret {
            None => (self.local.clone(), None),
            Some(key) => {
                let remote = self.infra_clusters.get(pass, &self.secrets, key).await;
                let invalid = |cause| Verdict::problem(Reason::InvalidInfraCredentials, cause);
                let remote = usable(remote, key, invalid)?;
                (remote.connection, Some(remote.grant))
            }
        };
        let Some(target) = location.resolve(object.ns(), grant.as_ref(), self.flags.allow_cross_namespace)
        else {
            let message =
                "The infra namespace, given by the template or the infra Secret, is not a valid name";
            return Err(Blocked::UntilChange(Verdict::problem(
                Reason::InvalidNamespace,
                message,
            )));
        };
        if target.refusal.is_none() {
            self.queue_unmarked_secret(object);
        }
        Ok(InfraTarget {
            connection,
            namespace: target.namespace,
            watches_all_namespaces: location.secret.is_none() && self.flags.namespace().is_none(),
            secret: location.secret,
            refusal: target
                .refusal
                .map(|cause| Verdict::problem(Reason::NamespaceNotAllowed, cause)),
        })
    }

    /// An infra Secret is watched only once it has our label, so its first user has to queue it.
    fn queue_unmarked_secret(&self, user: &impl Meta) {
        if let Some(key) = recorded_secret(user)
            && self
                .flags
                .namespace()
                .is_none_or(|watched| watched == key.namespace)
            && self.infra_secrets.get(&Pass::unwatched(), &key).is_none()
        {
            self.triggers.infra_secrets.add(key);
        }
    }

    pub async fn tenant_connection(
        &self,
        pass: &Pass,
        cluster: &Cluster,
    ) -> Result<Arc<Connection>, Blocked> {
        let key = Key::new(cluster.ns(), &names::kubeconfig_secret(cluster.name()));
        let remote = self.tenants.get(pass, &self.secrets, &key).await;
        Ok(usable(remote, &key, tenant_unreachable)?.connection)
    }

    /// The tenant cluster, once its Nodes can be seen.
    pub async fn tenant(&self, pass: &Pass, cluster: &Cluster) -> Result<Tenant, Blocked> {
        let connection = self.tenant_connection(pass, cluster).await?;
        let nodes = connection.nodes(pass);
        match nodes.health_as_whole(pass) {
            Health::Synced => Ok(Tenant { connection, nodes }),
            Health::Loading => Err(Blocked::Loading),
            Health::Failing(error) => Err(Blocked::UntilChange(tenant_unreachable(format!(
                "Cannot watch Nodes: {error}"
            )))),
        }
    }
}

pub fn cluster_of_template(template: &KubevirtMachineTemplate) -> Option<Key> {
    let name = capi::owner(template, "Cluster").or(template.label(label::CLUSTER_NAME))?;
    Some(Key::new(template.ns(), name))
}

/// No Secret has such a name, so it differs from the keys of the machines' other index.
fn machine_group(namespace: &str, cluster: &str) -> Key {
    Key::new(namespace, &format!("cluster {cluster}"))
}

fn usable(
    remote: client::Result<Result<Remote, String>>,
    secret: &Key,
    verdict: fn(String) -> Verdict,
) -> Result<Remote, Blocked> {
    match remote {
        Ok(Ok(remote)) => Ok(remote),
        Ok(Err(cause)) => Err(Blocked::UntilChange(verdict(cause))),
        Err(error) => Err(Blocked::UntilRetry(verdict(format!(
            "Cannot read Secret {secret}: {error}"
        )))),
    }
}

fn tenant_unreachable(cause: String) -> Verdict {
    Verdict::unknown(Reason::TenantUnreachable, cause)
}
