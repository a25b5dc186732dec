//! A watched copy of the objects of one kind.
//!
//! Unlike kube's reflector it wakes the passes that read from it, knows when it is out of touch, and
//! takes in the answers to our own writes, so that no pass acts on a state older than its last write.

mod raw;
mod room;
mod settings;
mod sorted;
mod store;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::runtime::watcher;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::pass::Pass;
use super::watch::Then;
use crate::client::{Client, Key, Kind, Result};
pub(super) use raw::RawMetadata;
pub use settings::Watch;
pub use store::Health;
use store::{Store, Topic};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// For a watch that has no budget of its own. It holds about 10,000 VMs.
const UNTRUSTED_BUDGET: usize = 64 * 1024 * 1024;

/// The watch ends when the cache is dropped.
pub struct Cache<K> {
    client: Client,
    store: Arc<Mutex<Store<K>>>,
    _watch: AbortOnDropHandle<()>,
}

impl<K: Kind<Scope = NamespaceResourceScope> + PartialEq> Cache<K> {
    /// Watches one namespace, or all.
    pub fn namespaced(client: &Client, namespace: Option<&str>, watch: Watch<K>) -> Self {
        Self::start(client, namespace, watch)
    }
}

impl<K: Kind<Scope = ClusterResourceScope> + PartialEq> Cache<K> {
    pub fn cluster_scoped(client: &Client, watch: Watch<K>) -> Self {
        Self::start(client, None, watch)
    }
}

impl<K: Kind + PartialEq> Cache<K> {
    fn start(client: &Client, namespace: Option<&str>, watch: Watch<K>) -> Self {
        let watch = if watch.budget.is_none() && client.is_untrusted() {
            watch.within_budget(Some(UNTRUSTED_BUDGET))
        } else {
            watch
        };
        let selectors = watcher::Config::default()
            .labels(&watch.labels)
            .fields(&watch.fields);
        let store = Arc::new(Mutex::new(Store::new(watch)));
        let writer = store.clone();
        let handle = Box::new(move |event: Result<_>| {
            let mut store = writer.lock();
            store.handle(event.map(raw::decode));
            // Only a new list can bring back what was kept out.
            if store.is_partial() {
                Then::RelistSoon
            } else {
                Then::GoOn
            }
        });
        let watch = crate::controller::watch::start(
            client.collection(&K::url_path(&(), namespace)),
            selectors,
            handle,
        );
        Self {
            client: client.clone(),
            store,
            _watch: watch,
        }
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn health(&self, pass: &Pass) -> Health {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Health, pass);
        store.health.clone()
    }

    /// Fails while the budget keeps objects or their changes out.
    pub fn require_whole(&self, pass: &Pass) -> Result<()> {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Health, pass);
        store.excess().map_or(Ok(()), Err)
    }

    /// As [`Self::health`], for a reader that has no use for a part of the objects.
    pub fn health_as_whole(&self, pass: &Pass) -> Health {
        self.require_whole(pass)
            .map_or_else(Health::Failing, |()| self.health(pass))
    }

    /// Waits until the cache is full.
    pub async fn synced(&self) {
        self.until(|pass| self.health(pass) == Health::Synced).await;
    }

    /// Waits until the cache is full, or is known to be [polled](Self::is_polled).
    pub async fn synced_or_polled(&self) {
        self.until(|pass| self.health(pass) == Health::Synced || self.is_polled(pass))
            .await;
    }

    async fn until(&self, holds: impl Fn(&Pass) -> bool) {
        let changed = Arc::new(tokio::sync::Notify::new());
        let notifier = changed.clone();
        let pass = Pass::new(move || notifier.notify_one());
        while !holds(&pass) {
            changed.notified().await;
        }
    }

    /// A miss proves nothing; confirm it with [`Self::get_live`] before acting on it.
    pub fn get(&self, pass: &Pass, key: &Key) -> Option<Arc<K>> {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Object(key), pass);
        store.objects.get(key).cloned()
    }

    /// As [`Self::get`], without following.
    pub fn peek(&self, key: &Key) -> Option<Arc<K>> {
        self.store.lock().objects.get(key).cloned()
    }

    /// Asks the API server, and also finds objects that the watch filters out.
    pub async fn get_live(&self, pass: &Pass, key: &Key) -> Result<Option<Arc<K>>> {
        self.store.lock().follow_live(key, pass);
        Ok(self.client.get(key).await?.map(Arc::new))
    }

    /// Whether the credentials may not list, so that the cache knows nothing and [`Self::read`] polls.
    pub fn is_polled(&self, pass: &Pass) -> bool {
        matches!(self.health(pass), Health::Failing(error) if error.is_forbidden())
    }

    /// [`Self::get_live`] or [`Self::get`], for code that observes the same things both ways.
    pub async fn read(&self, pass: &Pass, key: &Key, live: bool) -> Result<Option<Arc<K>>> {
        let is_polled = self.is_polled(pass);
        if is_polled {
            pass.wake_after(POLL_INTERVAL);
        }
        if live || is_polled {
            self.get_live(pass, key).await
        } else {
            Ok(self.get(pass, key))
        }
    }

    pub fn group(&self, pass: &Pass, group: &Key) -> Vec<Arc<K>> {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Group(group), pass);
        store.members(group).cloned().collect()
    }

    /// Looks without following, and takes no longer for a large group.
    pub fn group_size(&self, group: &Key) -> usize {
        self.store.lock().group_size(group)
    }

    /// Looks without following.
    pub fn any(&self, fits: impl Fn(&K) -> bool) -> bool {
        self.store.lock().objects.all().iter().any(|object| fits(object))
    }

    pub fn count(&self) -> usize {
        self.store.lock().objects.all().len()
    }

    /// Every object, ordered by key.
    pub fn all(&self, pass: &Pass) -> Vec<Arc<K>> {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Any, pass);
        store.objects.all().to_vec()
    }

    /// Wakes the pass when any object, or the cache's health, changes. Call it before a live list.
    pub fn subscribe(&self, pass: &Pass) {
        let mut store = self.store.lock();
        store.subscribers.add(Topic::Any, pass);
        store.subscribers.add(Topic::Health, pass);
    }

    /// The object must match the watch's labels, or the cache would never hear of its end.
    pub async fn create(&self, pass: &Pass, namespace: &str, object: &impl Serialize) -> Result<K> {
        self.write(pass, self.client.create(namespace, object)).await
    }

    pub async fn patch(&self, pass: &Pass, seen: &K, patch: Value) -> Result<K> {
        self.write(pass, self.client.patch(seen, patch)).await
    }

    pub async fn patch_status(&self, pass: &Pass, seen: &K, status: Value) -> Result<K> {
        self.write(pass, self.client.patch_status(seen, status)).await
    }

    /// As [`Self::patch`], with a typed body.
    pub async fn merge(&self, pass: &Pass, seen: &K, patch: &impl Serialize) -> Result<K> {
        self.write(pass, self.client.merge(seen, patch)).await
    }

    /// As [`Self::patch_status`], with a typed body.
    pub async fn merge_status(&self, pass: &Pass, seen: &K, status: &impl Serialize) -> Result<K> {
        self.write(pass, self.client.merge_status(seen, status)).await
    }

    /// See [`Client::merge_through_status`].
    pub async fn merge_through_status(&self, pass: &Pass, seen: &K, patch: &impl Serialize) -> Result<K> {
        self.write(pass, self.client.merge_through_status(seen, patch))
            .await
    }

    async fn write(&self, pass: &Pass, call: impl Future<Output = Result<K>>) -> Result<K> {
        let lists = self.store.lock().lists;
        let written = call.await?;
        self.store.lock().record(written.clone(), lists, pass);
        Ok(written)
    }
}
