//! Waits as long as a busy API server asks.

use std::collections::HashMap;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use kube::client::retry::RetryPolicy as KubePolicy;
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::BoxError;
use tower::retry::Policy;

/// API servers ask for about half a minute at most.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// KubeVirt's subresources. They take no precondition, and 503 from there says that virt-api is down, which is what
/// the caller wants to know.
pub(super) const VIRT_API: &str = "/apis/subresources.kubevirt.io/v1";

/// Repeats a call that met a busy server.
#[derive(Clone)]
pub struct RetryPolicy(KubePolicy);

impl Default for RetryPolicy {
    fn default() -> Self {
        Self(KubePolicy::server_retry())
    }
}

impl<B> Policy<Request<Body>, Response<B>, BoxError> for RetryPolicy {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        answer: &mut Result<Response<B>, BoxError>,
    ) -> Option<Self::Future> {
        // After any other answer a write with no precondition may still land, and its caller has to know.
        let is_in_doubt = (request.method() == Method::POST || is_for_virt_api(request))
            && !answer
                .as_ref()
                .is_ok_and(|answer| answer.status() == StatusCode::TOO_MANY_REQUESTS);
        let is_final = is_in_doubt || is_eviction(request);
        if is_final {
            None
        } else {
            self.0.retry(request, answer)
        }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<B>, _>::clone_request(&mut self.0, request)
    }
}

/// When each method and path may be tried again. A pause can outlast a call's deadline, and must then hold
/// for the next call too.
#[derive(Default)]
pub struct Pauses(Mutex<HashMap<(Method, String), Instant>>);

impl Pauses {
    pub async fn send<B, E, F: Future<Output = Result<Response<B>, E>>>(
        &self,
        request: Request<Body>,
        send: impl FnOnce(Request<Body>) -> F,
    ) -> Result<Response<B>, E> {
        if is_eviction(&request) {
            return send(request).await;
        }
        let key = (request.method().clone(), request.uri().path().to_owned());
        let end = self.0.lock().get(&key).copied();
        if let Some(end) = end.filter(|end| *end > Instant::now()) {
            tokio::time::sleep_until(end).await;
        }
        let answer = send(request).await?;
        if let Some(pause) = pause(&answer) {
            let (mut all, now) = (self.0.lock(), Instant::now());
            all.retain(|_, end| *end > now);
            all.insert(key, now + pause);
        }
        Ok(answer)
    }
}

fn pause<B>(answer: &Response<B>) -> Option<Duration> {
    let header = answer
        .headers()
        .get(RETRY_AFTER)
        .filter(|_| answer.status() == StatusCode::TOO_MANY_REQUESTS)?;
    Some(Duration::from_secs(header.to_str().ok()?.parse().ok()?).min(LONGEST_PAUSE))
}

/// There 429 is a disruption budget's refusal, which a worker must not sit out.
fn is_eviction(request: &Request<Body>) -> bool {
    request.method() == Method::POST && request.uri().path().ends_with("/eviction")
}

fn is_for_virt_api(request: &Request<Body>) -> bool {
    request.uri().path().starts_with(VIRT_API)
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVICTION: &str = "/api/v1/namespaces/a/pods/b/eviction";

    fn post(path: &str) -> Request<Body> {
        Request::post(path).body(Body::empty()).unwrap()
    }

    fn busy(seconds: u64) -> Result<Response<()>, BoxError> {
        Ok(Response::builder()
            .status(429)
            .header(RETRY_AFTER, seconds)
            .body(())?)
    }

    #[tokio::test(start_paused = true)]
    async fn a_429_is_waited_out_unless_it_refuses_an_eviction() {
        for (path, expected) in [("/api/v1/nodes", Some(3)), (EVICTION, None)] {
            let wait = RetryPolicy::default().retry(&mut post(path), &mut busy(3));
            assert_eq!(
                wait.map(|wait| (wait.deadline() - Instant::now()).as_secs()),
                expected
            );
        }
    }

    #[tokio::test]
    async fn a_write_with_no_precondition_that_timed_out_is_not_repeated() {
        for (method, path, is_repeated) in [
            (Method::POST, "/a", false),
            (Method::PATCH, "/a", true),
            (Method::PUT, VIRT_API, false),
        ] {
            let mut request = Request::builder()
                .method(method)
                .uri(path)
                .body(Body::empty())
                .unwrap();
            let mut answer = Ok(Response::builder().status(504).body(()).unwrap());
            assert_eq!(
                RetryPolicy::default().retry(&mut request, &mut answer).is_some(),
                is_repeated
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_holds_for_the_next_call_of_its_sort() {
        for (first, asked, second, waited) in [
            ("/a", 32, "/a?b", 32),
            ("/a", 32, "/b", 0),
            ("/a", u64::MAX, "/a", 300),
            (EVICTION, 10, EVICTION, 0),
        ] {
            let (pauses, start) = (Pauses::default(), Instant::now());
            for path in [first, second] {
                pauses.send(post(path), async |_| busy(asked)).await.unwrap();
            }
            assert_eq!(start.elapsed().as_secs(), waited, "{first} {asked} {second}");
        }
    }
}
