//! Keeps one watch running for ever.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::client::{Error, PAGE_SIZE};

const PAGE_DEADLINE: Duration = Duration::from_secs(30);
const RELIST_DELAY: Duration = Duration::from_secs(30);
const MAX_DELAY: Duration = Duration::from_secs(10);

type Handler<K> = Box<dyn FnMut(Result<Event<K>, Error>) -> Then + Send>;

#[derive(PartialEq)]
pub(crate) enum Then {
    GoOn,
    RelistSoon,
}

pub(crate) fn start<K>(api: Api<K>, selectors: watcher::Config, handle: Handler<K>) -> AbortOnDropHandle<()>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    AbortOnDropHandle::new(tokio::spawn(follow(api, selectors, handle)))
}

/// Feeds `handle` a list, then changes, and starts over after any error. Only a failure to list is
/// passed on, so "failing" always ends with a fresh list, and a dropped connection is not news.
async fn follow<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static>(
    api: Api<K>,
    selectors: watcher::Config,
    mut handle: Handler<K>,
) {
    let mut config = selectors.page_size(PAGE_SIZE);
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(MAX_DELAY / 2)
        .with_jitter()
        .without_max_times();
    let mut delays = backoff.build();
    let (mut last_failure, mut warned_of_polling) = (None, false);
    loop {
        let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
        let (mut listed_at, mut relist_at) = (None, None);
        let failure = loop {
            let next = match (listed_at, relist_at) {
                (None, _) => timeout(PAGE_DEADLINE, events.next()).await.ok().flatten(),
                (Some(_), None) => events.next().await,
                (Some(_), Some(at)) => match timeout_at(at, events.next()).await {
                    Ok(next) => next,
                    Err(_) => break None,
                },
            };
            match next {
                Some(Ok(event)) => {
                    if matches!(event, Event::InitDone) {
                        listed_at = Some(Instant::now());
                    }
                    if handle(Ok(event)) == Then::RelistSoon && listed_at.is_some() {
                        relist_at.get_or_insert_with(|| Instant::now() + RELIST_DELAY);
                    }
                }
                Some(Err(watcher::Error::InitialListFailed(error))) => break Some(Error::from(error)),
                Some(Err(error)) if listed_at.is_none() => break Some(Error::other(error.to_string())),
                None => break Some(Error::other("the API server did not answer in time")),
                Some(Err(error)) => {
                    if is_refusal(&error) && !std::mem::replace(&mut warned_of_polling, true) {
                        tracing::warn!(
                            resource = api.resource_url(),
                            "may list but not watch; polling instead"
                        );
                    }
                    break None;
                }
            }
        };
        if failure.as_ref().is_some_and(Error::is_too_large) && config.page_size > Some(1) {
            config.page_size = config.page_size.map(|size| size.div_ceil(4));
            continue;
        }
        if let Some(error) = &failure {
            if last_failure != failure {
                tracing::warn!(
                    resource = api.resource_url(),
                    error = error.to_string(),
                    "cannot watch; retrying"
                );
            }
            handle(Err(error.clone()));
        }
        last_failure = failure;
        if listed_at.is_some_and(|at| at.elapsed() > MAX_DELAY) {
            delays = backoff.build();
        }
        sleep(delays.next().unwrap_or(MAX_DELAY)).await;
    }
}

fn is_refusal(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::WatchError(status)
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status)) => status.code == 403,
        _ => false,
    }
}
