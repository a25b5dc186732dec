//! Turns the early end of a watch into an error. kube opens a watch that has ended again at once, and
//! waits only after an error.

use std::time::Duration;

use futures::{StreamExt, stream};
use http_body_util::{BodyStream, StreamBody};
use kube::client::DynBody;
use tokio::time::Instant;
use tower::BoxError;

/// API servers keep a watch open for minutes.
const SHORTEST_WATCH: Duration = Duration::from_secs(10);

pub fn fail_if_short(watch: Box<DynBody>) -> Box<DynBody> {
    let start = Instant::now();
    // kube takes some errors for an ordinary end too, so their causes are not passed on.
    let frames = BodyStream::new(watch).map(|frame| frame.map_err(|error| BoxError::from(error.to_string())));
    let end = stream::iter([()]).filter_map(move |()| {
        let is_short = start.elapsed() < SHORTEST_WATCH;
        std::future::ready(is_short.then(|| Err("the watch ended at once".into())))
    });
    Box::new(StreamBody::new(frames.chain(end)))
}
