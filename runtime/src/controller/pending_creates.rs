//! Objects for which a creation may still be on its way.
//!
//! A creation has one precondition: that its name is free. So while a former leader's request, or one of
//! ours that got no clear answer, may yet land, we neither free that name nor lift the finalizer that would
//! clean up after it.

use std::collections::HashMap;
use std::time::Duration;

use capkv_api::meta::Meta;
use kube::Resource;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::pass::Pass;
use crate::client::Result;

const GRACE: Duration = Duration::from_secs(10);

/// The time until which a creation may still land, by the UID of the object that it is for.
#[derive(Default)]
pub struct PendingCreates(Mutex<HashMap<String, Instant>>);

impl PendingCreates {
    /// For an object that a new leader finds half done.
    pub fn assume_pending(&self, object: &impl Resource) {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() == all.capacity() {
            all.retain(|_, end| *end > now);
        }
        all.insert(object.unique_id().into(), now + GRACE);
    }

    /// Makes a `creation` on behalf of `object`.
    pub async fn track<T>(
        &self,
        object: &impl Resource,
        creation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = creation.await;
        if outcome.as_ref().is_err_and(|error| error.may_yet_succeed()) {
            self.assume_pending(object);
        }
        outcome
    }

    /// Whether the object's clean-up has to wait. If so, the pass is woken when it may go on.
    pub fn delays_deletion(&self, pass: &Pass, object: &impl Resource) -> bool {
        let end = self.0.lock().get(object.unique_id()).copied();
        let left = end.map(|end| end - Instant::now()).filter(|left| !left.is_zero());
        if let Some(left) = left {
            pass.wake_after(left);
        }
        left.is_some()
    }

    #[deprecated(note = "renamed to assume_pending")]
    pub fn raise(&self, object: &impl Resource) {
        self.assume_pending(object);
    }

    #[deprecated(note = "renamed to track")]
    pub async fn attempt<T>(
        &self,
        object: &impl Resource,
        creation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.track(object, creation).await
    }

    #[deprecated(note = "renamed to delays_deletion")]
    pub fn postpone(&self, pass: &Pass, object: &impl Resource) -> bool {
        self.delays_deletion(pass, object)
    }
}

#[deprecated(note = "renamed to PendingCreates")]
pub type Doubts = PendingCreates;

#[cfg(test)]
mod tests {
    use capkv_api::node::Node;
    use kube::core::Status;

    use super::*;
    use crate::client::Error;
    use crate::controller::pass::tests::counting_pass;

    #[tokio::test(start_paused = true)]
    async fn only_an_unclear_answer_postpones_and_only_for_a_while() {
        let answer = |code| {
            Err(Error::from(kube::Error::Api(Box::new(Status {
                code,
                ..Status::default()
            }))))
        };
        for (outcome, is_unclear) in [
            (Ok(()), false),
            (answer(403), false),
            (answer(409), false),
            (answer(500), true),
            (Err(Error::other("no answer")), true),
        ] {
            let (pending_creates, object, (pass, wakes)) =
                (PendingCreates::default(), Node::default(), counting_pass());
            assert_eq!(
                pending_creates.track(&object, async { outcome.clone() }).await,
                outcome
            );
            assert_eq!(pending_creates.delays_deletion(&pass, &object), is_unclear);
            tokio::time::sleep(2 * GRACE).await;
            assert_eq!(
                (wakes(), pending_creates.delays_deletion(&pass, &object)),
                (usize::from(is_unclear), false)
            );
        }
    }
}
