//! Reads and writes the objects that add-ons are made of, whatever their kind.

use capkv_api::meta::{Meta, keep_annotations, keep_labels};
use capkv_api::names::{annotation, label};
use capkv_api::workload::Deployment;
use capkv_runtime::client::{self, Client, Error, Key};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::NamespaceResourceScope;
use kube::api::DeleteParams;
use kube::core::ObjectMeta;

use super::decide::{Action, Existing, failed};
use super::kinds::{ClusterResourceSet, ConfigMap, Kind, RoleBinding, ServiceAccount};
use crate::status::Blocked;

trait Part: client::Kind<Scope = NamespaceResourceScope> + Default + PartialEq {}
impl<K: client::Kind<Scope = NamespaceResourceScope> + Default + PartialEq> Part for K {}

/// Each cache is grouped by Cluster.
pub struct Watches {
    accounts: Cache<ServiceAccount>,
    bindings: Cache<RoleBinding>,
    configs: Cache<ConfigMap>,
    deployments: Cache<Deployment>,
    resource_sets: Cache<ClusterResourceSet>,
}

impl Watches {
    pub fn start(client: &Client, namespace: Option<&str>) -> Self {
        Self {
            accounts: watch(client, namespace),
            bindings: watch(client, namespace),
            configs: watch(client, namespace),
            deployments: watch(client, namespace),
            resource_sets: watch(client, namespace),
        }
    }

    pub fn of_cluster(&self, pass: &Pass, cluster: &Key) -> Result<Existing, Blocked> {
        let parts = [
            read(Kind::ServiceAccount, &self.accounts, pass, cluster)?,
            read(Kind::RoleBinding, &self.bindings, pass, cluster)?,
            read(Kind::ConfigMap, &self.configs, pass, cluster)?,
            read(Kind::Deployment, &self.deployments, pass, cluster)?,
            read(Kind::ClusterResourceSet, &self.resource_sets, pass, cluster)?,
        ];
        Ok(parts.into_iter().flatten().collect())
    }

    pub async fn perform(
        &self,
        pass: &Pass,
        namespace: &str,
        kind: Kind,
        action: &Action<'_>,
    ) -> client::Result<()> {
        match kind {
            Kind::ServiceAccount => write(&self.accounts, pass, namespace, action).await,
            Kind::RoleBinding => write(&self.bindings, pass, namespace, action).await,
            Kind::ConfigMap => write(&self.configs, pass, namespace, action).await,
            Kind::Deployment => write(&self.deployments, pass, namespace, action).await,
            Kind::ClusterResourceSet => write(&self.resource_sets, pass, namespace, action).await,
        }
    }
}

fn watch<K: Part>(client: &Client, namespace: Option<&str>) -> Cache<K> {
    let watch = Watch::<K>::labelled(label::ADDON)
        .trim(|object| {
            keep_labels(object, &[label::CLUSTER_NAME]);
            keep_annotations(object, &[annotation::SOURCE_DIGEST]);
            object.meta_mut().owner_references = None;
        })
        .group_by(|object| Some(Key::new(object.ns(), object.label(label::CLUSTER_NAME)?)));
    Cache::namespaced(client, namespace, watch)
}

fn read<K: Part>(kind: Kind, cache: &Cache<K>, pass: &Pass, cluster: &Key) -> Result<Existing, Blocked> {
    match cache.health(pass) {
        Health::Loading => Err(Blocked::Loading),
        Health::Failing(error) => Err(Blocked::UntilChange(failed(&error))),
        Health::Synced => {
            let found = cache.group(pass, cluster).into_iter();
            Ok(found
                .map(|object| ((kind, object.name().into()), object.meta().clone()))
                .collect())
        }
    }
}

async fn write<K: Part>(
    cache: &Cache<K>,
    pass: &Pass,
    namespace: &str,
    action: &Action<'_>,
) -> client::Result<()> {
    let seen = |metadata: &ObjectMeta| {
        let mut object = K::default();
        object.meta_mut().clone_from(metadata);
        object
    };
    match action {
        Action::Create(manifest) => match cache.create(pass, namespace, manifest).await {
            Err(error) if error.is_conflict() => Err(Error::other(format!(
                "{error}. If it comes from a flavor, delete it"
            ))),
            created => created.map(drop),
        },
        Action::Update(old, manifest) => cache.patch(pass, &seen(old), manifest.clone()).await.map(drop),
        Action::Delete(old) => {
            cache
                .client()
                .delete(&seen(old), DeleteParams::background())
                .await
        }
    }
}
