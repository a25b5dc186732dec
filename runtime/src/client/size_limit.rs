//! Cuts off an answer that would take too much memory once decoded.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Bytes, HttpBody};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body::Frame;
use kube::client::{Body, DynBody};
use tower::{BoxError, Service};

#[derive(Debug, thiserror::Error)]
#[error("its answer is too large")]
pub struct TooLarge;

/// Limits each answer or, in a watch, each event.
pub struct SizeLimit<S> {
    pub inner: S,
    pub limit: usize,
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
        let (limit, is_watch) = (
            self.limit,
            request
                .uri()
                .query()
                .is_some_and(|query| query.contains("watch=true")),
        );
        let meter = move |answer: Response<_>| {
            let meter = Meter {
                limit,
                is_by_line: is_watch && answer.status().is_success(),
                ..Meter::default()
            };
            answer.map(|inner| LimitedBody { inner, meter })
        };
        self.inner
            .call(request)
            .map(move |answer| answer.map(meter))
            .boxed()
    }
}

pub struct LimitedBody {
    inner: Box<DynBody>,
    meter: Meter,
}

impl HttpBody for LimitedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Poll::Ready(match ready!(Pin::new(&mut self.inner).poll_frame(context)) {
            Some(Ok(frame)) if frame.data_ref().is_some_and(|data| !self.meter.admits(data)) => {
                Some(Err(TooLarge.into()))
            }
            other => other,
        })
    }
}

#[derive(Default)]
struct Meter {
    limit: usize,
    used: usize,
    is_by_line: bool,
    is_in_string: bool,
    is_escaped: bool,
}

impl Meter {
    /// Two bytes of JSON can become a whole struct, so structure costs far more than text.
    fn admits(&mut self, data: &[u8]) -> bool {
        self.limit == usize::MAX
            || data.iter().all(|byte| {
                self.used = match byte {
                    b'\n' if self.is_by_line => 0,
                    _ if self.is_in_string => self.used + 4,
                    b'{' => self.used + 512,
                    b',' | b'[' => self.used + 32,
                    _ => self.used + 4,
                };
                self.is_in_string ^= *byte == b'"' && !self.is_escaped;
                self.is_escaped = *byte == b'\\' && !self.is_escaped;
                self.used <= self.limit
            })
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
        ] {
            let mut meter = Meter {
                limit: 4000,
                is_by_line,
                ..Meter::default()
            };
            assert_eq!(
                (0..100).all(|_| meter.admits(text.as_bytes())),
                admitted,
                "{text} {is_by_line}"
            );
        }
    }
}
