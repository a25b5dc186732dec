//! Small imitations of the programs that the lab cannot run.

pub mod addresses;
pub mod certificates;
pub mod cluster_api;
pub mod full_guest;
pub mod go_provider;
pub mod kubevirt;
pub mod light_guest;
pub mod pods;
pub mod ssh_guest;
pub mod storage;
pub mod tenants;
pub mod volumes;

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use capkv_runtime::client::Key;
use capkv_runtime::controller::queue::{Next, Queue, Trigger};
use futures::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::{WatchStreamExt, watcher};
use tokio_util::task::AbortOnDropHandle;

use crate::api::Api;
use crate::kinds::Kind;
use crate::sandbox;

/// Stops when dropped.
pub type Task = AbortOnDropHandle<()>;

/// A watched kind, and the name to reconcile when one of its objects changes.
type Source = (Kind, fn(&DynamicObject) -> Option<String>);

fn itself(object: &DynamicObject) -> Option<String> {
    object.metadata.name.clone()
}

/// Calls `reconcile` with a namespace's client and a name, and again later if it fails.
fn control<F: Future<Output = Result<()>> + Send>(
    title: &'static str,
    api: &Api,
    sources: &[Source],
    reconcile: impl Fn(Api, String) -> F + Send + Sync + 'static,
) -> Task {
    let (api, queue) = (api.clone(), Queue::new(title));
    let watches = futures::future::join_all(
        sources
            .iter()
            .map(|&(kind, name_of)| follow(watchable(&api, kind), name_of, queue.trigger())),
    );
    Task::new(tokio::spawn(async move {
        let work = queue.run(8, |key, _| {
            let outcome = reconcile(api.within(&key.namespace), key.name.clone());
            async move {
                let failure = outcome
                    .await
                    .inspect_err(|error| sandbox::log(format!("{title} {key}: {error:#}")));
                Ok(if failure.is_ok() {
                    Next::Forget
                } else {
                    Next::Retry
                })
            }
        });
        tokio::join!(watches, work);
    }))
}

pub(crate) fn watchable(api: &Api, kind: Kind) -> kube::Api<DynamicObject> {
    let (group, version) = kind.group_and_version();
    let resource =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind.name), &kind.plural());
    match api.namespace.as_str() {
        "" => kube::Api::all_with(api.client.clone(), &resource),
        namespace => kube::Api::namespaced_with(api.client.clone(), namespace, &resource),
    }
}

/// Lists again soon after any error, so that a restarted API server holds up no test.
async fn follow(
    api: kube::Api<DynamicObject>,
    name_of: fn(&DynamicObject) -> Option<String>,
    trigger: Trigger,
) {
    loop {
        let mut changes = pin!(watcher(api.clone(), watcher::Config::default()).touched_objects());
        while let Some(Ok(object)) = changes.next().await {
            if let Some(name) = name_of(&object) {
                trigger.add(Key::new(&object.metadata.namespace.unwrap_or_default(), &name));
            }
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
