//! Keeps one watch running for ever.
//!
//! A watch whose connection breaks resumes where it was. If that fails, or an event may have been lost, it
//! starts over with a list.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::{Stream, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::client::{Error, PAGE_SIZE, is_too_large};

const PAGE_DEADLINE: Duration = Duration::from_secs(30);
const RELIST_DELAY: Duration = Duration::from_secs(30);
const MIN_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(10);

/// Gets each event, and each failure to list. So "failing" always ends with a fresh list, and a broken
/// connection is not news.
type Handler<K> = Box<dyn FnMut(Result<Event<K>, Error>) -> Then + Send>;

/// What a handler asks for.
#[derive(PartialEq)]
pub(crate) enum Then {
    GoOn,
    RelistSoon,
}

pub(crate) fn start<K>(api: Api<K>, selectors: watcher::Config, handle: Handler<K>) -> AbortOnDropHandle<()>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let resource = api.resource_url().to_owned();
    let open = move |page_size| watcher::watcher(api.clone(), selectors.clone().page_size(page_size));
    AbortOnDropHandle::new(tokio::spawn(follow(resource, open, handle)))
}

/// `open` lists in pages of the given size, and then watches.
async fn follow<K, Events>(resource: String, open: impl Fn(u32) -> Events, mut handle: Handler<K>)
where
    Events: Stream<Item = watcher::Result<Event<K>>>,
{
    let mut page_size = PAGE_SIZE;
    let mut pace = Pace::default();
    let mut last_failure = None;
    let mut has_warned_of_polling = false;
    loop {
        let mut events = pin!(open(page_size));
        match list(&mut events, &mut handle).await {
            Ok(then) => {
                last_failure = None;
                let cause = watch(&mut events, &mut handle, &mut pace, then).await;
                if cause.as_ref().is_some_and(is_refusal) && !has_warned_of_polling {
                    tracing::warn!(resource, "may list but not watch; polling instead");
                    has_warned_of_polling = true;
                }
            }
            Err(error) if error.is_too_large() && page_size > 1 => {
                page_size = page_size.div_ceil(4);
                continue;
            }
            Err(error) => {
                if last_failure.as_ref() != Some(&error) {
                    tracing::warn!(resource, error = error.to_string(), "cannot watch; retrying");
                }
                handle(Err(error.clone()));
                last_failure = Some(error);
            }
        }
        pace.wait().await;
    }
}

/// Passes on the events of the first list.
async fn list<K>(
    events: &mut (impl Stream<Item = watcher::Result<Event<K>>> + Unpin),
    handle: &mut Handler<K>,
) -> Result<Then, Error> {
    loop {
        match timeout(PAGE_DEADLINE, events.next()).await {
            Ok(Some(Ok(Event::InitDone))) => return Ok(handle(Ok(Event::InitDone))),
            Ok(Some(Ok(event))) => _ = handle(Ok(event)),
            Ok(Some(Err(watcher::Error::InitialListFailed(error)))) => return Err(error.into()),
            Ok(Some(Err(error))) => return Err(Error::other(error.to_string())),
            Ok(None) | Err(_) => return Err(Error::other("the API server did not answer in time")),
        }
    }
}

/// Passes on changes until a new list is due, and returns the error that made it so, if one did.
async fn watch<K>(
    events: &mut (impl Stream<Item = watcher::Result<Event<K>>> + Unpin),
    handle: &mut Handler<K>,
    pace: &mut Pace,
    mut then: Then,
) -> Option<watcher::Error> {
    let mut relist_at = None;
    let mut opened_at = Instant::now();
    loop {
        if then == Then::RelistSoon {
            relist_at.get_or_insert_with(|| Instant::now() + RELIST_DELAY);
        }
        let next = match relist_at {
            Some(deadline) => timeout_at(deadline, events.next()).await.ok().flatten(),
            None => events.next().await,
        };
        if opened_at.elapsed() > MAX_DELAY {
            *pace = Pace::default();
        }
        match next? {
            Ok(event) => then = handle(Ok(event)),
            Err(error) if can_resume(&error) => {
                pace.wait().await;
                opened_at = Instant::now();
            }
            Err(error) => return Some(error),
        }
    }
}

/// Whether the connection broke. An event that was too large would only come again.
fn can_resume(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::WatchFailed(kube::Error::ReadEvents(cause)) if !is_too_large(cause))
}

fn is_refusal(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::WatchError(status)
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status)) => status.code == 403,
        _ => false,
    }
}

/// The growing delays between attempts that fail or do not last.
struct Pace(ExponentialBackoff);

impl Default for Pace {
    fn default() -> Self {
        // Jitter comes on top of the limit, and may double a delay.
        let growth = ExponentialBuilder::new()
            .with_min_delay(MIN_DELAY)
            .with_max_delay(MAX_DELAY / 2);
        Self(growth.with_jitter().without_max_times().build())
    }
}

impl Pace {
    async fn wait(&mut self) {
        sleep(self.0.next().unwrap_or(MAX_DELAY)).await;
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::Arc;

    use futures::stream;
    use kube::core::Status;
    use parking_lot::Mutex;

    use super::*;
    use crate::client::TooLarge;

    fn item(word: &str) -> watcher::Result<Event<()>> {
        let status = |code| {
            Box::new(Status {
                code,
                ..Status::default()
            })
        };
        let too_large = || kube::Error::ReadEvents(io::Error::other(TooLarge));
        match word {
            "listed" => Ok(Event::InitDone),
            "change" => Ok(Event::Apply(())),
            "deletion" => Ok(Event::Delete(())),
            "reset" => Err(watcher::Error::WatchFailed(kube::Error::ReadEvents(
                io::Error::other("reset"),
            ))),
            "large-event" => Err(watcher::Error::WatchFailed(too_large())),
            "expired" => Err(watcher::Error::WatchError(status(410))),
            "no-watch" => Err(watcher::Error::WatchStartFailed(kube::Error::Api(status(503)))),
            "large-page" => Err(watcher::Error::InitialListFailed(too_large())),
            "no-list" => Err(watcher::Error::InitialListFailed(kube::Error::Api(status(500)))),
            other => panic!("{other}"),
        }
    }

    /// Plays one script for each list, for a minute of paused time. A deletion makes the handler ask for a list.
    async fn play(scripts: &'static str) -> String {
        let log = Arc::new(Mutex::new(Vec::new()));
        let scripts = Mutex::new(scripts.split(" | "));
        let open = |page_size| {
            log.lock().push(format!("open-{page_size}"));
            let words = scripts.lock().next().unwrap_or("listed").split_whitespace();
            stream::iter(words.map(item)).chain(stream::pending())
        };
        let handled = log.clone();
        let handle = move |event: Result<Event<()>, Error>| {
            let (word, then) = match event {
                Ok(Event::InitDone) => ("listed", Then::GoOn),
                Ok(Event::Delete(())) => ("deletion", Then::RelistSoon),
                Ok(_) => ("change", Then::GoOn),
                Err(_) => ("failing", Then::GoOn),
            };
            handled.lock().push(word.into());
            then
        };
        timeout(
            Duration::from_secs(60),
            follow(String::new(), open, Box::new(handle)),
        )
        .await
        .unwrap_err();
        log.lock().join(" ")
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_broken_connection_resumes_and_only_a_failed_list_is_told() {
        for (scripts, expected) in [
            (
                "listed reset change reset change",
                "open-250 listed change change",
            ),
            ("listed reset no-watch change", "open-250 listed open-250 listed"),
            ("listed large-event change", "open-250 listed open-250 listed"),
            ("listed expired change", "open-250 listed open-250 listed"),
            (
                "listed deletion reset change",
                "open-250 listed deletion change open-250 listed",
            ),
            (
                "no-list | no-list",
                "open-250 failing open-250 failing open-250 listed",
            ),
            ("large-page | large-page", "open-250 open-63 open-16 listed"),
            (" | listed", "open-250 failing open-250 listed"),
        ] {
            assert_eq!(play(scripts).await, expected, "{scripts}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_keeps_breaking_is_tried_ever_more_slowly() {
        let script = format!("listed{}", " reset change".repeat(100)).leak();
        let changes = play(script).await.matches("change").count();
        assert!((8..20).contains(&changes), "{changes}");
    }
}
