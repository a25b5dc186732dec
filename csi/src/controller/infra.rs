//! The infra clusters that hold a tenant's volumes, and the handles that name them.

use std::path::Path;

use anyhow::{Context, ensure};
use capkv_api::meta::Meta;
use capkv_api::names::{is_dns_label, is_object_name};
use capkv_runtime::client::{Client, Role, kubeconfig};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use tokio::sync::Semaphore;
use tonic::Status;

use super::errors::{failed, not_found};
use super::kinds::{DataVolume, VirtualMachine, VirtualMachineInstance, VolumeSnapshot};
use super::ownership::Tenant;
use super::plugging::Users;
use super::wait::Objects;
use crate::volume::topology::HOME;

/// A list of a large namespace's VMs takes megabytes, and a tenant may attach many volumes at once.
const LISTS_AT_ONCE: usize = 4;

/// One namespace of one infra cluster.
pub struct Infra {
    pub domain: String,
    pub client: Client,
    pub namespace: String,
    pub tenant: Tenant,
    pub volumes: Objects<DataVolume>,
    pub claims: Objects<PersistentVolumeClaim>,
    pub snapshots: Objects<VolumeSnapshot>,
    pub vms: Objects<VirtualMachine>,
    pub instances: Objects<VirtualMachineInstance>,
    lists: Semaphore,
}

impl Infra {
    /// With no file, as the Pod's ServiceAccount.
    pub fn connect(
        domain: &str,
        file: Option<&Path>,
        namespace: &str,
        tenant: &Tenant,
    ) -> anyhow::Result<Self> {
        let client = match file {
            Some(path) => kubeconfig::connect(Some(path), None),
            None => kubeconfig::connect_in_cluster(None).context("give --infra-cluster-kubeconfig"),
        };
        let client = client?.in_role(Role::Infra);
        let namespace = if namespace.is_empty() {
            client.default_namespace()
        } else {
            namespace
        };
        ensure!(
            is_dns_label(namespace),
            "{namespace:?} is not a valid namespace name"
        );
        let (ours, our_vms) = (tenant.selector(), tenant.vm_selector());
        Ok(Self {
            domain: domain.into(),
            namespace: namespace.into(),
            tenant: tenant.clone(),
            volumes: Objects::new(&client, namespace, &ours),
            claims: Objects::new(&client, namespace, &ours),
            snapshots: Objects::new(&client, namespace, &ours),
            vms: Objects::new(&client, namespace, &our_vms),
            instances: Objects::new(&client, namespace, &our_vms),
            lists: Semaphore::new(LISTS_AT_ONCE),
            client,
        })
    }

    /// What the tenant calls a volume or a snapshot of this name.
    pub fn handle(&self, name: &str) -> String {
        match self.domain.as_str() {
            HOME => name.into(),
            domain => format!("{domain}/{name}"),
        }
    }

    /// Fails for one that is not the tenant's.
    pub async fn find_volume(&self, name: &str) -> Result<Option<DataVolume>, Status> {
        let volume = if is_object_name(name) {
            self.volumes.get(name).await?
        } else {
            None
        };
        volume
            .iter()
            .try_for_each(|volume| self.tenant.require_volume(volume))?;
        Ok(volume)
    }

    pub async fn volume(&self, name: &str) -> Result<DataVolume, Status> {
        self.find_volume(name)
            .await?
            .ok_or_else(|| not_found("volume", name))
    }

    /// A volume that is not provisioned yet has no data to copy or to grow.
    pub async fn bound_claim(&self, name: &str) -> Result<PersistentVolumeClaim, Status> {
        let is_bound = |claim: &PersistentVolumeClaim| {
            claim.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Bound")
        };
        let claim = self.claims.get(name).await?.filter(is_bound).ok_or_else(|| {
            Status::failed_precondition(format!(
                "The infra cluster has not provisioned {name} yet. It may wait for a Pod to use it"
            ))
        })?;
        self.tenant.require_volume(&claim)?;
        Ok(claim)
    }

    /// Fails for one that is not the tenant's.
    pub async fn find_snapshot(&self, name: &str) -> Result<Option<VolumeSnapshot>, Status> {
        if !is_object_name(name) {
            return Ok(None);
        }
        let snapshot = match self.client.get::<VolumeSnapshot>(&self.snapshots.key(name)).await {
            Err(error)
                if error.is_not_found()
                    && !self.client.serves::<VolumeSnapshot>().await.map_err(failed)? =>
            {
                return Err(Status::failed_precondition(
                    "The infra cluster has no VolumeSnapshots",
                ));
            }
            answer => answer.map_err(failed)?,
        };
        snapshot
            .iter()
            .try_for_each(|snapshot| self.tenant.require_snapshot(snapshot))?;
        Ok(snapshot)
    }

    /// Every VM and instance, whoever's it is. A volume leaves a VM before it leaves the instance, so they are read
    /// in that order.
    pub async fn users(&self) -> Result<Users, Status> {
        let _turn = self.lists.acquire().await;
        Ok(Users {
            vms: self.client.list(&self.namespace, "").await.map_err(failed)?,
            instances: self.client.list(&self.namespace, "").await.map_err(failed)?,
        })
    }

    /// Fails while one of the tenant's volumes has yet to be filled from a source, as one that waits for its first Pod.
    pub async fn require_unneeded(&self, is_source: impl Fn(&DataVolume) -> bool) -> Result<(), Status> {
        let volumes: Vec<DataVolume> = match self.client.list(&self.namespace, &self.tenant.selector()).await
        {
            Err(error) if error.is_forbidden() => {
                let fallback = "a source can be deleted before its copy is made";
                self.client
                    .warn_of_missing("list datavolumes.cdi.kubevirt.io", fallback);
                return Ok(());
            }
            listed => listed.map_err(failed)?,
        };
        let is_unfilled = |volume: &&DataVolume| volume.phase() != "Succeeded" && is_source(volume);
        match volumes.iter().find(is_unfilled) {
            Some(copy) => Err(Status::failed_precondition(format!(
                "The volume {} has yet to be filled from it",
                copy.name()
            ))),
            None => Ok(()),
        }
    }
}
