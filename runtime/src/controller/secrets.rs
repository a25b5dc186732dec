//! Secrets are watched as metadata, of which nothing is stored, and read on demand.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::runtime::watcher::{Config, Event};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::cache::RawMetadata;
use super::pass::{Pass, Subscribers};
use super::watch::Then;
use crate::client::{Client, Key, Result};

/// For a Secret outside the watched namespace.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

pub struct Secrets {
    client: Client,
    namespace: Option<String>,
    subscribers: Arc<Mutex<Subscribers>>,
    _watch: AbortOnDropHandle<()>,
}

impl Secrets {
    pub fn watch(client: &Client, namespace: Option<&str>) -> Self {
        let subscribers = Arc::<Mutex<Subscribers>>::default();
        let waker = subscribers.clone();
        // Only names are decoded, so nothing that one Secret holds can stop the watch for the rest.
        let api = client.collection::<RawMetadata>(&Secret::url_path(&(), namespace));
        let watch = crate::controller::watch::start(
            api,
            Config::default(),
            Box::new(move |event| {
                match event {
                    Ok(Event::Apply(secret) | Event::Delete(secret)) => {
                        waker.lock().wake(Key::of(&secret), None)
                    }
                    // Anything may have changed while there was no watch.
                    Ok(Event::InitDone) => waker.lock().wake_all(),
                    Ok(Event::Init | Event::InitApply(_)) | Err(_) => {}
                }
                Then::GoOn
            }),
        );
        Self {
            client: client.clone(),
            namespace: namespace.map(Into::into),
            subscribers,
            _watch: watch,
        }
    }

    /// Wakes the pass when the Secret appears, changes or goes.
    pub fn follow(&self, pass: &Pass, key: &Key) {
        if self
            .namespace
            .as_ref()
            .is_none_or(|watched| *watched == key.namespace)
        {
            self.subscribers.lock().add(key, pass)
        } else {
            pass.wake_after(POLL_INTERVAL)
        }
    }

    /// Reads the Secret live, and follows it.
    pub async fn read(&self, pass: &Pass, key: &Key) -> Result<Option<Secret>> {
        self.follow(pass, key);
        self.client.get(key).await
    }
}
