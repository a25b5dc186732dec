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

/// By UID, with the time at which each ends.
#[derive(Default)]
pub struct Doubts(Mutex<HashMap<String, Instant>>);

impl Doubts {
    /// For an object that a new leader finds half done.
    pub fn raise(&self, object: &impl Resource) {
        let (mut all, now) = (self.0.lock(), Instant::now());
        if all.len() == all.capacity() {
            all.retain(|_, end| *end > now);
        }
        all.insert(object.unique_id().into(), now + GRACE);
    }

    /// Makes a `creation` on behalf of `object`.
    pub async fn attempt<T>(
        &self,
        object: &impl Resource,
        creation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = creation.await;
        if outcome.as_ref().is_err_and(|error| error.may_yet_succeed()) {
            self.raise(object);
        }
        outcome
    }

    /// Whether the object's clean-up has to wait. If so, the pass is woken when it may go on.
    pub fn postpone(&self, pass: &Pass, object: &impl Resource) -> bool {
        let end = self.0.lock().get(object.unique_id()).copied();
        let left = end.map(|end| end - Instant::now()).filter(|left| !left.is_zero());
        left.inspect(|left| pass.wake_after(*left)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use capkv_api::node::Node;
    use kube::core::Status;

    use super::*;
    use crate::client::Error;
    use crate::controller::pass::tests::counting_pass;

    #[tokio::test(start_paused = true)]
    async fn only_an_unclear_answer_postpones_and_only_for_a_while() {
        let answer =
            |code| Err(Error::from(kube::Error::Api(Box::new(Status { code, ..Status::default() }))));
        for (outcome, is_unclear) in [
            (Ok(()), false),
            (answer(403), false),
            (answer(409), false),
            (answer(500), true),
            (Err(Error::other("no answer")), true),
        ] {
            let (doubts, object, (pass, wakes)) = (Doubts::default(), Node::default(), counting_pass());
            assert_eq!(doubts.attempt(&object, async { outcome.clone() }).await, outcome);
            assert_eq!(doubts.postpone(&pass, &object), is_unclear);
            tokio::time::sleep(2 * GRACE).await;
            assert_eq!((wakes(), doubts.postpone(&pass, &object)), (usize::from(is_unclear), false));
        }
    }
}
