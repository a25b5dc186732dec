//! One cluster's node groups: what is known of them, and the writes that resize them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::capi::{Cluster, MachineDeployment, PoolMember, is_paused};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::condition::{self, READY};
use capkv_api::machine::{KubevirtMachine, KubevirtMachineTemplate};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Patch;
use capkv_runtime::client::{self, Client, Key};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use tonic::Status;

use super::group::{self, Group, Plan};
use super::node_template;
use super::protocol::{Failure, Node, failure};
use crate::status::Reason;

/// Cluster API writes to a MachineDeployment several times after each change of its size.
const ATTEMPTS: usize = 10;

pub struct Pools {
    cluster: Key,
    client: Client,
    clusters: Cache<Cluster>,
    kubevirt_clusters: Cache<KubevirtCluster>,
    deployments: Cache<MachineDeployment>,
    /// Grouped by their MachineDeployment.
    members: Cache<PoolMember>,
    machines: Cache<KubevirtMachine>,
    templates: Cache<KubevirtMachineTemplate>,
    placement_timeout: Duration,
    /// By the KubevirtMachine's key.
    unplaced_since: Mutex<HashMap<Key, Instant>>,
    resizing: tokio::sync::Mutex<()>,
}

impl Pools {
    /// Returns once the caches are full.
    pub async fn watch(client: &Client, cluster: Key, placement_timeout: Duration) -> Self {
        let (scope, ours) = (
            Some(cluster.namespace.as_str()),
            format!("{}={}", label::CLUSTER_NAME, cluster.name),
        );
        let members = Watch::<PoolMember>::labelled(&ours)
            .group_by(|member| Some(Key::new(member.ns(), member.label(label::DEPLOYMENT_NAME)?)));
        let machines = Watch::<KubevirtMachine>::labelled(&ours)
            .trim(|machine| machine.spec.virtual_machine_template = None);
        let pools = Self {
            clusters: Cache::namespaced(client, scope, Watch::all()),
            kubevirt_clusters: Cache::namespaced(client, scope, Watch::all()),
            deployments: Cache::namespaced(client, scope, Watch::all()),
            members: Cache::namespaced(client, scope, members),
            machines: Cache::namespaced(client, scope, machines),
            templates: Cache::namespaced(client, scope, Watch::all()),
            unplaced_since: Mutex::default(),
            resizing: Default::default(),
            client: client.clone(),
            cluster,
            placement_timeout,
        };
        pools.clusters.synced().await;
        pools.kubevirt_clusters.synced().await;
        pools.deployments.synced().await;
        pools.members.synced().await;
        pools.machines.synced().await;
        pools.templates.synced().await;
        pools
    }

    pub fn groups(&self) -> Result<Vec<Group>, Status> {
        let pass = Pass::unwatched();
        if self.deployments.health(&pass) != Health::Synced || self.members.health(&pass) != Health::Synced {
            return Err(unavailable());
        }
        let with_members = |deployment: Arc<MachineDeployment>| {
            let members = self.members.group(&pass, &Key::of(deployment.as_ref()));
            self.as_group(deployment, members)
        };
        Ok(self
            .deployments
            .all(&pass)
            .into_iter()
            .filter_map(with_members)
            .collect())
    }

    /// Another cluster's group gets the same answer as one that does not exist.
    pub fn group(&self, id: &str) -> Result<Group, Status> {
        self.groups()?
            .into_iter()
            .find(|group| group.deployment.name() == id)
            .ok_or_else(no_such_group)
    }

    pub fn node_template(&self, Group { deployment, .. }: &Group) -> Result<Node, Status> {
        let (pass, spec) = (Pass::unwatched(), &deployment.spec.template.spec);
        let template = self
            .templates
            .get(&pass, &self.beside(&spec.infrastructure_ref.name));
        let cluster = self.clusters.get(&pass, &self.cluster);
        let parent = cluster.and_then(|cluster| {
            self.kubevirt_clusters
                .get(&pass, &self.beside(&cluster.spec.infrastructure_ref.name))
        });
        let domain = parent
            .iter()
            .flat_map(|parent| parent.spec.failure_domains())
            .find(|domain| domain.name == spec.failure_domain);
        let selector = domain
            .and_then(|domain| domain.node_selector.clone())
            .unwrap_or_default();
        node_template::build(
            deployment,
            &template
                .and_then(|template| template.status.clone())
                .unwrap_or_default(),
            &selector,
        )
        .map_err(|cause| Status::failed_precondition(format!("group {}: {cause}", deployment.name())))
    }

    /// The message names no host or quota, which are not the tenant's to know.
    pub fn failure(&self, member: &PoolMember) -> Option<Failure> {
        let (pass, key) = (Pass::unwatched(), self.beside(group::vm_of(member)));
        let machine = self.machines.get(&pass, &key)?;
        let ready = condition::find(&machine.status.as_ref()?.conditions, READY)?;
        let mut since = self.unplaced_since.lock();
        let (code, class) = match ready.reason.as_deref()?.parse() {
            Ok(reason @ Reason::Unschedulable) => (reason.as_str(), failure::Class::OutOfResources),
            // Kubernetes tells a full quota from any other refusal only in words.
            _ if ready.message.as_deref()?.contains("exceeded quota") => {
                ("QuotaExceeded", failure::Class::OutOfResources)
            }
            Ok(
                reason @ (Reason::VMCreateFailed | Reason::InvalidVMTemplate | Reason::UnknownFailureDomain),
            ) => (reason.as_str(), failure::Class::Other),
            _ => return since.remove(&key).and(None),
        };
        (since.entry(key).or_insert_with(Instant::now).elapsed() >= self.placement_timeout).then(|| Failure {
            code: code.into(),
            message: format!(
                "The infra cluster has not taken the VM; see KubevirtMachine {}",
                machine.name()
            ),
            class: class.into(),
        })
    }

    pub fn is_paused(&self, group: &Group) -> bool {
        is_paused(
            group.deployment.as_ref(),
            self.clusters.get(&Pass::unwatched(), &self.cluster).as_deref(),
        )
    }

    pub fn forget_deleted_machines(&self) {
        let pass = Pass::unwatched();
        self.unplaced_since
            .lock()
            .retain(|key, _| self.machines.get(&pass, key).is_some());
    }

    /// Plans from a live read, and again if anything changed before the write.
    pub async fn resize(
        &self,
        id: &str,
        plan: impl for<'a> Fn(&'a Group) -> Result<Plan<'a>, Status>,
    ) -> Result<(), Status> {
        let _alone = self.resizing.lock().await;
        let key = Key::of(self.group(id)?.deployment.as_ref());
        let selector = format!(
            "{}={},{}={id}",
            label::CLUSTER_NAME,
            self.cluster.name,
            label::DEPLOYMENT_NAME
        );
        for _ in 0..ATTEMPTS {
            let (cluster, deployment, members) = tokio::try_join!(
                self.client.get::<Cluster>(&self.cluster),
                self.client.get::<MachineDeployment>(&key),
                self.client.list::<PoolMember>(&key.namespace, &selector),
            )
            .map_err(|error| failed(&error))?;
            let members = members.into_iter().map(Arc::new).collect();
            let group = deployment
                .and_then(|deployment| self.as_group(Arc::new(deployment), members))
                .ok_or_else(no_such_group)?;
            if is_paused(group.deployment.as_ref(), cluster.as_ref()) {
                return Err(Status::unavailable("the cluster or the group is paused"));
            }
            match self.apply(&group, plan(&group)?).await {
                Err(error) if error.is_conflict() => {}
                outcome => return outcome.map_err(|error| failed(&error)),
            }
        }
        Err(Status::aborted("the group kept changing; try again"))
    }

    /// The mark steers Cluster API's scale-down. The deletion is for when that removes nothing, because
    /// another Machine is already on its way out.
    async fn apply(&self, group: &Group, plan: Plan<'_>) -> client::Result<()> {
        let living = || {
            plan.removed
                .iter()
                .copied()
                .filter(|member| !member.is_deleting())
        };
        let delete = async || {
            for member in living() {
                self.client.delete(member, DeleteParams::background()).await?;
                tracing::info!(
                    group = group.deployment.name(),
                    machine = member.name(),
                    "deleted a Machine"
                );
            }
            client::Result::Ok(())
        };
        for member in living().filter(|member| member.annotation(annotation::DELETE_MACHINE).is_none()) {
            let mark = Patch::new().annotation(annotation::DELETE_MACHINE, "capkv");
            self.client.merge(member, &mark).await?;
        }
        if plan.deletes_first {
            delete().await?;
        }
        if let Some(patch) = &plan.patch {
            let resized = self
                .deployments
                .merge(&Pass::unwatched(), &group.deployment, patch)
                .await?;
            tracing::info!(
                group = resized.name(),
                replicas = resized.spec.replicas,
                "resized"
            );
        }
        if plan.deletes_first {
            Ok(())
        } else {
            delete().await
        }
    }

    fn as_group(
        &self,
        deployment: Arc<MachineDeployment>,
        mut members: Vec<Arc<PoolMember>>,
    ) -> Option<Group> {
        let (min, max) =
            group::bounds(&deployment).filter(|_| deployment.spec.cluster_name == self.cluster.name)?;
        members.retain(|member| member.spec.cluster_name == self.cluster.name);
        Some(Group {
            deployment,
            members,
            min,
            max,
        })
    }

    fn beside(&self, name: &str) -> Key {
        Key::new(&self.cluster.namespace, name)
    }
}

fn no_such_group() -> Status {
    Status::not_found("this cluster has no such node group")
}

/// The API server's words are for the operator, not the tenant.
fn failed(error: &client::Error) -> Status {
    tracing::warn!(error = error.to_string(), "cannot resize a group");
    unavailable()
}

fn unavailable() -> Status {
    Status::unavailable("the management cluster does not answer, or refuses; see this service's log")
}
