//! Gets a VM with evictionStrategy External off a host that is being drained.

mod decide;

use std::sync::Arc;
use std::time::Duration;

use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance, VirtualMachineInstanceMigration};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label, role};
use capkv_api::node::Node;
use capkv_runtime::cache::Health;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::secrets;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use super::Actor;
use super::decide::{Observed, is_control_plane, owns};
use super::observe::{self, Tenant};
use super::user_data::DATA_KEY;
use crate::verdict::Verdict;
use capkv_runtime::digest;
pub use decide::Plan;
use decide::{ControlPlane, Facts, Migration, NodeState, Step};

/// A tenant that has stopped answering must not keep a worker.
const TENANT_PATIENCE: Duration = Duration::from_secs(3);
const EVICTIONS_AT_ONCE: usize = 16;

pub enum Progress {
    /// Something was changed, and another pass is due.
    Stepped,
    Resting(Option<Verdict>),
    Retrying(Verdict),
}

pub fn concerns(seen: &Observed) -> bool {
    let mut marks = decide::PROGRESS.into_iter().chain([annotation::NODE_CORDONED]);
    seen.our_vmi().is_some_and(|vmi| vmi.host_to_leave().is_some())
        || marks.any(|key| seen.machine.annotation(key).is_some())
}

impl Actor<'_> {
    pub(super) async fn plan_evacuation(&self, tenant: Option<&Tenant>) -> Plan {
        let Self { seen, machine, .. } = *self;
        let Some(vm) = seen.our_vm().filter(|vm| !vm.is_deleting() && concerns(seen)) else {
            return Step::Rest.into();
        };
        let migration = match self.migration().await {
            Ok(None) => Migration::Absent,
            Ok(Some(migration)) => Migration::of(&migration),
            Err(_) => Migration::Unseen,
        };
        decide::decide(&Facts {
            machine,
            vmi: seen.our_vmi(),
            forgets_on_restart: vm.forgets_on_restart(),
            starts_by_itself: vm.starts_by_itself(),
            is_doomed: seen.owner.as_deref().is_some_and(Meta::is_deleting),
            limits: seen
                .parent
                .as_ref()
                .and_then(|parent| parent.spec.evacuation.clone())
                .unwrap_or_default(),
            migration,
            node: tenant.map_or(NodeState::Unseen, |tenant| self.node_state(tenant)),
            control_plane: self.control_plane(tenant, vm).await,
            now: Timestamp::now(),
        })
    }

    pub(super) async fn evacuate(&self, plan: Plan, tenant: Option<&Tenant>) -> Result<Progress> {
        if let Some(deadline) = plan.deadline {
            self.pass
                .wake_after(Timestamp::now().duration_until(deadline).try_into().unwrap_or(TENANT_PATIENCE));
        }
        let vmi = || self.seen.our_vmi().ok_or_else(|| Error::other("the VM has no instance"));
        let node = || {
            tenant
                .and_then(|it| Some((it, it.node.as_deref()?)))
                .ok_or_else(|| Error::other("there is no Node"))
        };
        let (action, outcome) = match plan.step {
            Step::Rest => return Ok(Progress::Resting(plan.verdict)),
            Step::Record(annotations) => return self.record(annotations).await,
            Step::Cordon => ("cordon the Node", self.set_cordon(node()?, true).await),
            Step::Uncordon => ("uncordon the Node", self.set_cordon(node()?, false).await),
            Step::Evict => ("evict every Pod", self.evict(node()?).await),
            Step::AbortMigration => ("abort the migration", self.abort_migration().await),
            Step::Restart => ("restart the VM", self.restart(vmi()?).await),
            Step::Migrate => match self.start_migration(vmi()?).await {
                Err(error) if error.is_forbidden() => {
                    self.context.events.warning(
                        self.machine,
                        "MigrationRefused",
                        &format!("Draining instead: {error}"),
                    );
                    return self.record(json!({ annotation::MIGRATION_DEADLINE: Timestamp::now() })).await;
                }
                outcome => ("start the migration", outcome),
            },
        };
        match outcome {
            Ok(true) => Ok(Progress::Stepped),
            Ok(false) => Ok(Progress::Resting(plan.verdict)),
            Err(error) => {
                let verdict = plan
                    .verdict
                    .unwrap_or_else(|| Verdict::problem("UncordonFailed", "The VM has left its host"));
                Ok(Progress::Retrying(Verdict {
                    message: format!("{}. Cannot {action} yet: {error}", verdict.message),
                    ..verdict
                }))
            }
        }
    }

    async fn record(&self, annotations: Value) -> Result<Progress> {
        self.patch(json!({ "metadata": { "annotations": annotations } })).await.map(|_| Progress::Stepped)
    }

    /// The name is new for each evacuation and the same in each of its passes, so exactly one is made.
    fn migration_key(&self) -> Option<Key> {
        let vmi = self.seen.our_vmi()?;
        let (identity, deadline) =
            (decide::identity(vmi)?, self.machine.annotation(annotation::MIGRATION_DEADLINE)?);
        let suffix = digest::hex(&[identity.as_bytes(), deadline.as_bytes()], 10);
        Some(Key::new(vmi.ns(), &format!("{:.50}-{suffix}", vmi.name().replace('.', "-"))))
    }

    async fn migration(&self) -> Result<Option<Arc<VirtualMachineInstanceMigration>>> {
        let Some(key) =
            self.migration_key().filter(|_| self.machine.annotation(annotation::DRAIN_DEADLINE).is_none())
        else {
            return Ok(None);
        };
        let migrations = self.access()?.connection.migrations(self.pass, &key.namespace);
        match migrations.health(self.pass) {
            Health::Loading => return Err(Error::other("the watch is starting")),
            Health::Failing(error) if !error.is_forbidden() && !error.is_not_found() => return Err(error),
            Health::Synced | Health::Failing(_) => {}
        }
        match migrations.read(self.pass, &key, false).await {
            Err(error) if error.is_forbidden() => Ok(None),
            other => Ok(other?.filter(|migration| owns(self.machine, migration.as_ref()))),
        }
    }

    // Each action returns whether another pass is due at once.

    async fn start_migration(&self, vmi: &VirtualMachineInstance) -> Result<bool> {
        let Some(key) = self.migration_key() else { return Ok(false) };
        let labels =
            json!({ label::MACHINE_NAME: self.machine.name(), label::MACHINE_NAMESPACE: self.machine.ns() });
        let migration = json!({
            "apiVersion": VirtualMachineInstanceMigration::api_version(&()),
            "kind": VirtualMachineInstanceMigration::kind(&()),
            "metadata": { "name": key.name, "labels": labels, "ownerReferences": [vmi.owner_ref(&())] },
            "spec": { "vmiName": vmi.name() },
        });
        match self
            .access()?
            .connection
            .migrations(self.pass, &key.namespace)
            .create(self.pass, &key.namespace, &migration)
            .await
        {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(false),
        }
    }

    async fn abort_migration(&self) -> Result<bool> {
        if let Some(migration) = self.migration().await? {
            match self.infra()?.delete(migration.as_ref(), DeleteParams::background()).await {
                Ok(()) => self.context.events.warning(
                    self.machine,
                    "MigrationTimedOut",
                    "Gave up the migration; draining instead",
                ),
                Err(error) if !error.is_forbidden() => return Err(error),
                // Without the right to abort it, the migration is forgotten instead.
                Err(_) => {
                    return self
                        .record(json!({ annotation::MIGRATION_DEADLINE: Timestamp::UNIX_EPOCH }))
                        .await
                        .map(|_| true);
                }
            }
        }
        Ok(false)
    }

    async fn set_cordon(&self, (tenant, node): (&Tenant, &Node), cordoned: bool) -> Result<bool> {
        let patch = json!({ "spec": { "unschedulable": cordoned.then_some(true) } });
        promptly(tenant.nodes.patch(self.pass, node, patch)).await?;
        let reason = if cordoned { "Cordoned" } else { "Uncordoned" };
        self.context.events.normal(self.machine, reason, &format!("{reason} Node {}", node.name()));
        Ok(true)
    }

    async fn evict(&self, (tenant, node): (&Tenant, &Node)) -> Result<bool> {
        let cache = tenant.connection.pods_to_drain(self.pass, node.name());
        if let Health::Failing(error) = cache.health(self.pass) {
            return Err(error);
        }
        let pods = cache.all(self.pass);
        let evictions = stream::iter(pods.iter().filter(|pod| !pod.is_deleting())).map(|pod| async move {
            let evicted = tenant.connection.client.evict(pod.as_ref()).await;
            evicted.map_err(|error| Error::other(format!("{}: {error}", Key::of(pod.as_ref()))))
        });
        let all =
            async { evictions.buffered(EVICTIONS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect() };
        promptly(all).await.map(|()| false)
    }

    /// The precondition keeps a VM that has just finished migrating from being restarted all the same.
    async fn restart(&self, vmi: &VirtualMachineInstance) -> Result<bool> {
        self.infra()?.delete_unchanged(vmi, DeleteParams::background()).await?;
        let host = vmi.host().unwrap_or_default();
        self.context.events.normal(
            self.machine,
            "VMRestarted",
            &format!("Asked KubeVirt to restart the VM off host {host}"),
        );
        Ok(false)
    }

    fn node_state(&self, tenant: &Tenant) -> NodeState {
        let Some(node) = tenant.node.as_deref() else { return NodeState::Absent };
        if !node.spec.unschedulable {
            return NodeState::Schedulable;
        }
        let is_empty = self.machine.annotation(annotation::DRAIN_DEADLINE).is_some() && {
            let pods = tenant.connection.pods_to_drain(self.pass, node.name());
            pods.health_as_whole(self.pass) == Health::Synced && pods.all(self.pass).is_empty()
        };
        NodeState::Cordoned { is_empty }
    }

    /// The VM's own role counts too, so that a machine which has lost its Machine is still protected.
    async fn control_plane(&self, tenant: Option<&Tenant>, vm: &VirtualMachine) -> Option<ControlPlane> {
        let Self { context, pass, machine, seen, .. } = *self;
        let Some(owner) = seen.owner.as_deref().filter(|owner| is_control_plane(owner)) else {
            return (vm.label(label::ROLE) == Some(role::CONTROL_PLANE)).then_some(ControlPlane {
                members: 1,
                steady: 0,
                is_founder: true,
            });
        };
        let is_founder = vm.forgets_on_restart() && self.may_found_a_cluster(vm).await;
        let members = context.machines.group(pass, &Key::new(owner.ns(), &owner.spec.cluster_name));
        let staying = members
            .iter()
            .filter(|it| !it.is_deleting() && it.annotation(annotation::REMEDIATE_MACHINE).is_none());
        let steady = staying
            .filter_map(|it| {
                context.kubevirt_machines.get(pass, &Key::new(it.ns(), &it.spec.infrastructure_ref.name))
            })
            .filter(|peer| peer.name() != machine.name() && peer.annotation(annotation::EVACUATION).is_none())
            .filter(|peer| peer.status.as_ref().is_some_and(|status| status.ready))
            .filter_map(|peer| observe::node(pass, &tenant?.nodes, &peer, None))
            .filter(|node| node.is_ready());
        Some(ControlPlane { members: members.len(), steady: steady.count(), is_founder })
    }

    async fn may_found_a_cluster(&self, vm: &VirtualMachine) -> bool {
        let (Some(name), Ok(infra)) = (vm.user_data_secret(), self.infra()) else { return true };
        match infra.get::<Secret>(&Key::new(vm.ns(), name)).await {
            // Ignition holds scripts in URL encoding.
            Ok(Some(secret)) => secrets::value(&secret, DATA_KEY)
                .map(String::from_utf8_lossy)
                .is_none_or(|data| data.contains("kubeadm init") || data.contains("kubeadm%20init")),
            Ok(None) => true,
            Err(_) => {
                self.pass.wake_after(TENANT_PATIENCE);
                true
            }
        }
    }
}

pub async fn promptly<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TENANT_PATIENCE, call)
        .await
        .map_err(|_| Error::other("the tenant is slow to answer"))?
}
