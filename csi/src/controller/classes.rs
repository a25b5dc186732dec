//! Gives the tenant the StorageClasses and VolumeSnapshotClasses of the operator's mapping.

use std::collections::BTreeMap;
use std::sync::Arc;

use capkv_api::meta::{Meta, Present};
use capkv_api::resource;
use capkv_runtime::client::{Client, Key, Kind, Result, selector};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use capkv_runtime::digest;
use k8s_openapi::ClusterResourceScope;
use kube::api::DeleteParams;
use serde_json::{Value, json};

use crate::config::{Class, ReclaimPolicy};
use crate::volume::{DRIVER_NAME, key};

/// A label that marks a class as ours. Its value is a digest of what the class was made from.
const MAPPING: &str = "capk.cluster.x-k8s.io/class-mapping";
const SNAPSHOT_CHECK_INTERVAL: std::time::Duration = std::time::Duration::from_secs(30);

resource! {
    StorageClass(Present) in "storage.k8s.io", "v1", "storageclasses", ClusterResourceScope
}

resource! {
    VolumeSnapshotClass(Present) in "snapshot.storage.k8s.io", "v1", "volumesnapshotclasses", ClusterResourceScope
}

/// Never returns.
pub async fn keep(tenant: &Client, classes: &[Class]) {
    let snapshot_classes = async {
        // The tenant installs that kind, if it wants snapshots.
        while !tenant.serves::<VolumeSnapshotClass>().await.unwrap_or(false) {
            tokio::time::sleep(SNAPSHOT_CHECK_INTERVAL).await;
        }
        keep_kind::<VolumeSnapshotClass>("VolumeSnapshotClass", tenant, classes.iter().map(snapshot_class))
            .await
    };
    tokio::join!(
        keep_kind::<StorageClass>("StorageClass", tenant, classes.iter().map(storage_class)),
        snapshot_classes
    );
}

fn storage_class(class: &Class) -> (&Class, Value) {
    let mut parameters = class.parameters.clone();
    if !class.infra_storage_class_name.is_empty() {
        parameters.insert(
            key::INFRA_STORAGE_CLASS.into(),
            class.infra_storage_class_name.clone(),
        );
    }
    let default = class
        .default
        .then(|| json!({ "storageclass.kubernetes.io/is-default-class": "true" }));
    let object = json!({
        "metadata": { "annotations": default },
        "provisioner": DRIVER_NAME,
        "parameters": parameters,
        "mountOptions": class.mount_options,
        "reclaimPolicy": class.reclaim_policy.unwrap_or(ReclaimPolicy::Delete),
        "allowVolumeExpansion": true,
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    (class, object)
}

fn snapshot_class(class: &Class) -> (&Class, Value) {
    let named = Some(&class.infra_snapshot_class_name).filter(|name| !name.is_empty());
    let default = class
        .default
        .then(|| json!({ "snapshot.storage.kubernetes.io/is-default-class": "true" }));
    let object = json!({
        "metadata": { "annotations": default },
        "driver": DRIVER_NAME,
        "parameters": BTreeMap::from_iter(named.map(|name| (key::INFRA_SNAPSHOT_CLASS, name))),
        "deletionPolicy": class.reclaim_policy.unwrap_or(ReclaimPolicy::Delete),
    });
    (class, object)
}

async fn keep_kind<'a, K>(
    kind: &'static str,
    tenant: &Client,
    classes: impl Iterator<Item = (&'a Class, Value)>,
) where
    K: Kind<Scope = ClusterResourceScope> + PartialEq,
{
    let queue = Queue::new(kind);
    let mut wanted = BTreeMap::new();
    for (Class { name, .. }, mut object) in classes {
        object["metadata"]["labels"] = json!({ MAPPING: digest::hex(&[object.to_string().as_bytes()], 16) });
        object["metadata"]["name"] = json!(name);
        object["apiVersion"] = json!(K::api_version(&()));
        object["kind"] = json!(kind);
        wanted.insert(name.as_str(), object);
        queue.trigger().add(Key::new("", name));
    }
    let watch = Watch::<K>::labelled(selector([(MAPPING, None)])).trigger(queue.trigger());
    let cache = Cache::cluster_scoped(tenant, watch);
    cache.synced().await;
    let (cache, wanted) = (&cache, &wanted);
    queue
        .run(1, |key, pass| async move {
            reconcile(cache, &pass, &key, wanted.get(key.name.as_str())).await
        })
        .await;
}

/// A class's parameters cannot be edited, so one that differs is made anew. Its volumes do not depend on it.
async fn reconcile<K: Kind + PartialEq>(
    cache: &Cache<K>,
    pass: &Pass,
    key: &Key,
    wanted: Option<&Value>,
) -> Result<Next> {
    let is_current = |class: &Arc<K>| {
        wanted.is_some_and(|wanted| wanted["metadata"]["labels"][MAPPING].as_str() == class.label(MAPPING))
    };
    match (cache.get(pass, key), wanted) {
        (Some(class), _) if is_current(&class) => {}
        (Some(class), _) => {
            cache
                .client()
                .delete_unchanged(class.as_ref(), DeleteParams::background())
                .await?;
            tracing::info!(
                kind = &*K::kind(&()),
                class = key.name,
                "deleted a class that is no longer mapped so"
            );
        }
        (None, Some(wanted)) => {
            // A class of the tenant's own with this name makes this fail, and stays.
            cache.create(pass, "", wanted).await?;
            tracing::info!(kind = &*K::kind(&()), class = key.name, "made a class");
        }
        (None, None) => {}
    }
    Ok(Next::Forget)
}
