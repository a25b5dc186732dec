//! Cuts off an answer that would take too much memory, and slows the lists and watches of an untrusted server.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Bytes, HttpBody};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body::Frame;
use kube::client::{Body, DynBody};
use tokio::time::Sleep;
use tower::{BoxError, Service};

use super::query::Query;
use super::throttle::Throttle;
use crate::memory::{ANSWERS, ASSURED_BYTES, Share};

/// Of the text of a page of several objects. A smaller page is then asked for.
const MAX_PAGE_BYTES: usize = 8 * 1024 * 1024;
/// What a list or a watch costs for the throttle however little it brings, so that endless empty pages come slowly.
const REQUEST_WEIGHT: usize = 1024 * 1024;

/// Ten times an ordinary Node. No other cluster is served while one object is decoded, so the throttle counts
/// what an object weighs beyond this several times.
const LARGE_OBJECT_WEIGHT: usize = 1024 * 1024;
/// Likewise in a list, where a page that is cut off is paid for again as smaller ones.
const LARGE_ITEM_WEIGHT: usize = 4 * LARGE_OBJECT_WEIGHT;
const LARGE_OBJECT_FACTOR: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("its answer is too large")]
pub struct TooLarge;

/// Limits each answer or, in a watch, each event.
pub struct SizeLimit<S> {
    inner: S,
    limit: usize,
    throttle: Option<Arc<Throttle>>,
}

impl<S> SizeLimit<S> {
    /// `limit` is on the memory that an answer would take once decoded. `usize::MAX` is for a trusted server.
    pub fn new(inner: S, limit: usize) -> Self {
        Self {
            inner,
            limit,
            throttle: (limit < usize::MAX).then(Arc::default),
        }
    }
}

impl<S> Service<Request<Body>> for SizeLimit<S>
where
    S: Service<Request<Body>, Response = Response<Box<DynBody>>, Error = BoxError, Future: Send + 'static>,
{
    type Response = Response<LimitedBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (limit, query) = (self.limit, Query::of(&request));
        // Other calls, such as a lease's renewal, must not wait behind a flood of events.
        let throttle = self
            .throttle
            .clone()
            .filter(|_| query.is_watch || query.page_size.is_some());
        let limited = move |answer: Response<_>| {
            let meter = Meter {
                limit,
                is_by_line: query.is_watch && answer.status().is_success(),
                is_divisible: query.page_size > Some(1) && !query.is_watch,
                ..Meter::default()
            };
            answer.map(|inner| LimitedBody {
                inner,
                meter,
                share: (limit < usize::MAX).then(|| ANSWERS.share()),
                pause: throttle
                    .as_ref()
                    .and_then(|throttle| throttle.spend(REQUEST_WEIGHT)),
                throttle,
            })
        };
        self.inner
            .call(request)
            .map(move |answer| answer.map(limited))
            .boxed()
    }
}

pub struct LimitedBody {
    inner: Box<DynBody>,
    meter: Meter,
    share: Option<Share>,
    throttle: Option<Arc<Throttle>>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl LimitedBody {
    fn admits(&mut self, data: &[u8]) -> bool {
        let Some(weight) = self.meter.weigh(data) else {
            return false;
        };
        self.pause = self.throttle.as_ref().and_then(|throttle| throttle.spend(weight));
        let Some(share) = &mut self.share else {
            return true;
        };
        // The reader's buffer keeps the size of the longest event.
        let length = self.meter.longest;
        let fits = length <= ASSURED_BYTES || share.fits(length);
        share.resize(length);
        fits
    }
}

impl HttpBody for LimitedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(context));
            self.pause = None;
        }
        Poll::Ready(match ready!(Pin::new(&mut self.inner).poll_frame(context)) {
            Some(Ok(frame)) if frame.data_ref().is_some_and(|data| !self.admits(data)) => {
                Some(Err(TooLarge.into()))
            }
            other => other,
        })
    }
}

#[derive(Default)]
struct Meter {
    limit: usize,
    is_by_line: bool,
    /// It is a page of several objects.
    is_divisible: bool,
    /// The weight and the length of the answer, or of its present line.
    used: usize,
    length: usize,
    longest: usize,
    /// The weight of the present item of a list, or object of an event, and how many braces are open.
    object: usize,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Meter {
    /// Returns what the throttle is to count, or `None` if the data passes a limit.
    fn weigh(&mut self, data: &[u8]) -> Option<usize> {
        let large = if self.is_by_line {
            LARGE_OBJECT_WEIGHT
        } else {
            LARGE_ITEM_WEIGHT
        };
        let mut total = 0;
        if self.limit == usize::MAX {
            self.length = self.length.saturating_add(data.len());
        } else {
            for byte in data {
                let weight = self.weigh_byte(*byte);
                total += weight
                    * if self.object > large {
                        LARGE_OBJECT_FACTOR
                    } else {
                        1
                    };
                if self.used > self.limit {
                    return None;
                }
            }
        }
        (!self.is_divisible || self.length <= MAX_PAGE_BYTES).then_some(total)
    }

    /// Two bytes of JSON can become a whole struct, so structure costs far more than text.
    fn weigh_byte(&mut self, byte: u8) -> usize {
        let weight = match byte {
            _ if self.is_in_string => 4,
            b'{' => 512,
            b',' | b'[' => 32,
            _ => 4,
        };
        self.depth = match byte {
            b'{' if !self.is_in_string => self.depth + 1,
            b'}' if !self.is_in_string => self.depth.saturating_sub(1),
            _ => self.depth,
        };
        self.object = if self.depth > 1 { self.object + weight } else { 0 };
        self.is_in_string ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        (self.used, self.length) = (self.used + weight, self.length + 1);
        self.longest = self.longest.max(self.length);
        if byte == b'\n' && self.is_by_line {
            // A quote that one line leaves open must not make the next one's structure pass for text.
            (self.used, self.length, self.depth, self.is_in_string) = (0, 0, 0, false);
        }
        weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_counts_and_only_a_watch_starts_afresh() {
        for (text, is_by_line, admitted) in [
            ("abc", false, true),
            ("{},", false, false),
            ("{}\n", false, false),
            ("{}\n", true, true),
            ("{},", true, false),
            (r#""{\"{""#, false, true),
            (r#""\\"{"#, false, false),
            ("\"\n{{{{{{{{{\"\n", true, false),
        ] {
            let mut meter = Meter {
                limit: 4000,
                is_by_line,
                ..Meter::default()
            };
            assert_eq!(
                (0..100).all(|_| meter.weigh(text.as_bytes()).is_some()),
                admitted,
                "{text} {is_by_line}"
            );
        }
    }

    #[test]
    fn one_large_object_costs_more_than_many_small_ones() {
        let cost = |count: usize| {
            let items = vec![format!("{{\"a\":\"{}\"}}", "b".repeat(4_000_000 / count)); count].join(",");
            let mut meter = Meter {
                limit: usize::MAX - 1,
                ..Meter::default()
            };
            meter
                .weigh(format!("{{\"items\":[{items}]}}").as_bytes())
                .unwrap()
        };
        assert!(cost(1) > 6 * cost(10) && cost(10) < 16_100_000);
    }

    #[test]
    fn a_trusted_answer_is_cut_off_only_if_a_smaller_page_can_be_had() {
        for is_divisible in [false, true] {
            let mut meter = Meter {
                limit: usize::MAX,
                is_divisible,
                ..Meter::default()
            };
            assert!(meter.weigh(&vec![b'{'; MAX_PAGE_BYTES]).is_some());
            assert_eq!(meter.weigh(b" ").is_none(), is_divisible);
        }
    }
}
