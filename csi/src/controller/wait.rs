//! Waits for the infra cluster: by a watch where the credentials allow one, and otherwise by polling.
//!
//! A check that cannot succeed yet returns the code `Unavailable`, with what it waits for. At the deadline that is
//! the call's answer, which the sidecars show to the tenant and then try again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use capkv_runtime::client::{Client, Error, Key, Kind};
use capkv_runtime::controller::cache::{Cache, Health, Watch};
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::NamespaceResourceScope;
use tokio::sync::{Notify, OnceCell};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::errors::failed;

const FIRST_POLL: Duration = Duration::from_millis(20);
const SLOWEST_POLL: Duration = Duration::from_secs(1);

/// One run of a check, and the record of how it read.
#[derive(Clone)]
pub struct Attempt {
    pub pass: Pass,
    is_live: bool,
    has_read_cache: Arc<AtomicBool>,
    has_read_live: Arc<AtomicBool>,
}

impl Attempt {
    /// Whether all that it has read so far is from the API server. If not, an outcome is checked again.
    pub fn is_live(&self) -> bool {
        self.is_live || !self.has_read_cache.load(Ordering::Relaxed)
    }
}

/// Repeats `check` until it no longer waits. No other outcome is believed on a cache's word.
pub async fn until<T, F>(deadline: Instant, check: impl Fn(Attempt) -> F) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    let waits = |outcome: &Result<T, Status>| {
        outcome
            .as_ref()
            .is_err_and(|status| status.code() == Code::Unavailable)
    };
    let mut delay = FIRST_POLL;
    loop {
        let changed = Arc::new(Notify::new());
        let notifier = changed.clone();
        let attempt = Attempt {
            pass: Pass::new(move || notifier.notify_one()),
            is_live: false,
            has_read_cache: Arc::default(),
            has_read_live: Arc::default(),
        };
        let mut outcome = check(attempt.clone()).await;
        let has_read_cache = attempt.has_read_cache.load(Ordering::Relaxed);
        if has_read_cache && !waits(&outcome) {
            outcome = check(Attempt {
                is_live: true,
                ..attempt.clone()
            })
            .await;
        }
        if !waits(&outcome) {
            return outcome;
        }
        if !has_read_cache || attempt.has_read_live.load(Ordering::Relaxed) {
            attempt.pass.wake_after(delay);
            delay = delay.mul_f64(1.5).min(SLOWEST_POLL);
        }
        if timeout_at(deadline, changed.notified()).await.is_err() || Instant::now() >= deadline {
            return outcome;
        }
    }
}

/// The objects of one kind in one namespace. Their watch starts when one is first waited for.
pub struct Objects<K> {
    client: Client,
    namespace: String,
    labels: String,
    /// `None` if the credentials may not watch.
    cache: OnceCell<Option<Cache<K>>>,
}

impl<K: Kind<Scope = NamespaceResourceScope> + PartialEq> Objects<K> {
    pub fn new(client: &Client, namespace: &str, labels: &str) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.into(),
            labels: labels.into(),
            cache: OnceCell::new(),
        }
    }

    pub fn key(&self, name: &str) -> Key {
        Key::new(&self.namespace, name)
    }

    /// Asks the API server, whatever the object's labels.
    pub async fn get(&self, name: &str) -> Result<Option<K>, Status> {
        self.client.get(&self.key(name)).await.map_err(failed)
    }

    /// As [`Self::get`], and has the attempt repeated when the object changes.
    pub async fn follow(&self, attempt: &Attempt, name: &str) -> Result<Option<Arc<K>>, Status> {
        if let Some(cache) = self.cache().await.filter(|_| !attempt.is_live) {
            let (health, cached) = (
                cache.health(&attempt.pass),
                cache.get(&attempt.pass, &self.key(name)),
            );
            if health == Health::Synced && cached.is_some() {
                attempt.has_read_cache.store(true, Ordering::Relaxed);
                return Ok(cached);
            }
        }
        attempt.has_read_live.store(true, Ordering::Relaxed);
        Ok(self.get(name).await?.map(Arc::new))
    }

    async fn cache(&self) -> Option<&Cache<K>> {
        let start = async || {
            let resource = format!("{}.{}", K::plural(&()), K::group(&()));
            let (verbs, resource) = (["list", "watch"], resource.trim_end_matches('.'));
            let may = self
                .client
                .may_or_warn(&verbs, resource, &self.namespace, "they are polled")
                .await?;
            let watch = Watch::labelled(&self.labels);
            Ok::<_, Error>(may.then(|| Cache::namespaced(&self.client, Some(&self.namespace), watch)))
        };
        self.cache.get_or_try_init(start).await.ok()?.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn polling_slows_down_and_ends_with_the_last_cause() {
        let (start, count) = (Instant::now(), Cell::new(0));
        let outcome: Result<(), _> = until(start + Duration::from_secs(10), |_| async {
            count.update(|count| count + 1);
            Err(Status::unavailable(count.get().to_string()))
        })
        .await;
        assert_eq!(outcome.unwrap_err().message(), count.get().to_string());
        assert!(
            (15..22).contains(&count.get()) && start.elapsed().as_secs() == 10,
            "{count:?}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_caches_word_is_confirmed_and_its_silence_is_not_polled() {
        for (cached, expected_runs) in [(Code::NotFound, 2), (Code::Unavailable, 1)] {
            let runs = &Cell::new(0);
            let outcome = until(Instant::now() + Duration::from_secs(10), |attempt| async move {
                runs.update(|runs| runs + 1);
                attempt.has_read_cache.store(true, Ordering::Relaxed);
                if attempt.is_live {
                    Ok(())
                } else {
                    Err(Status::new(cached, ""))
                }
            })
            .await;
            assert_eq!((outcome.is_ok(), runs.get()), (expected_runs == 2, expected_runs));
        }
    }
}
