//! The requests to KubeVirt that got no clear answer, and so may yet take effect.
//!
//! One that lands late would undo a different request about its volume, after that has been reported done.

use std::collections::HashMap;
use std::time::Duration;

use capkv_runtime::client::Error;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Status;

use super::errors::failed;

const GRACE: Duration = Duration::from_secs(10);

/// What is asked about a volume, with the VM's name.
#[derive(Clone, PartialEq)]
pub enum Request {
    Attach(String),
    Detach(String),
    Delete,
}

/// By the volume's handle. One for each is enough, since no other is sent meanwhile.
#[derive(Default)]
pub struct Unanswered(Mutex<HashMap<String, (Request, Instant)>>);

impl Unanswered {
    pub fn require_none_but(&self, handle: &str, request: &Request) -> Result<(), Status> {
        let (mut all, now) = (self.0.lock(), Instant::now());
        all.retain(|_, (_, end)| *end > now);
        match all.get(handle) {
            Some((earlier, _)) if earlier != request => Err(Status::unavailable(
                "An earlier request to KubeVirt may still take effect",
            )),
            _ => Ok(()),
        }
    }

    pub fn record(&self, handle: &str, request: &Request, outcome: Result<(), Error>) -> Result<(), Status> {
        if outcome.as_ref().is_err_and(Error::may_yet_succeed) {
            let entry = (request.clone(), Instant::now() + GRACE);
            self.0.lock().insert(handle.into(), entry);
        }
        outcome.map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_same_request_follows_an_unanswered_one_at_once() {
        let requests = [
            Request::Attach("a".into()),
            Request::Attach("b".into()),
            Request::Detach("a".into()),
            Request::Delete,
        ];
        let unanswered = Unanswered::default();
        let allowed = |handle| {
            let each = requests.each_ref();
            each.map(|request| unanswered.require_none_but(handle, request).is_ok())
        };
        unanswered.record("v", &requests[0], Ok(())).unwrap();
        assert_eq!(allowed("v"), [true; 4]);
        let silence = Err(Error::other("no answer"));
        unanswered.record("v", &requests[0], silence).unwrap_err();
        assert_eq!(
            (allowed("v"), allowed("w")),
            ([true, false, false, false], [true; 4])
        );
        tokio::time::sleep(GRACE).await;
        assert_eq!(allowed("v"), [true; 4]);
    }
}
