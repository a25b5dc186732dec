//! Gives each tenant LoadBalancer Service a mirror in the infra cluster, aimed at its NodePorts.

mod act;
mod action;
mod backends;
mod copied;
mod decide;
mod lifecycle;
mod limits;
mod metrics;
mod mirror;
mod observe;
mod orphans;
pub mod outage;
mod policy;
mod report;
mod start;
mod state;
mod status;

use std::sync::Arc;

use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use tokio::sync::Notify;

use act::act;
use backends::refresh::refresh_candidates;
use decide::decide;
use observe::observe;
use report::{report, report_failure};
use start::Queues;
pub use start::start;
use state::State;

/// Never returns.
pub async fn run(state: &State<'_>, Queues { services, mirrors }: Queues, workers: usize) {
    // No Service is served before the candidates are known. The pass keeps what it has started until the end.
    let woken = Arc::new(Notify::new());
    let waker = woken.clone();
    let first = Pass::new(move || waker.notify_one());
    while !refresh_candidates(state, &first) {
        woken.notified().await;
    }
    let candidates = Queue::new("backends");
    candidates.trigger().add(Key::new("", "all"));
    tokio::join!(
        candidates.run(1, async |_, pass| {
            refresh_candidates(state, &pass);
            Ok(Next::OnChange)
        }),
        services.run(workers, |key, pass| reconcile(state, key, pass)),
        mirrors.run(workers, |key, pass| orphans::reconcile(state, key, pass)),
    );
}

async fn reconcile(state: &State<'_>, key: Key, pass: Pass) -> Result<Next> {
    let Some(service) = state.services.get(&pass, &key) else {
        state.forget(&key);
        return Ok(Next::Forget);
    };
    let facts = match observe(state, &pass, service.clone()).await {
        Ok(Some(facts)) => facts,
        Ok(None) => return Ok(Next::OnChange),
        Err(error) => return report_failure(state, &pass, &service, &error)?.next(),
    };
    let plan = decide(&facts, &state.policy);
    let performed = plan
        .actions
        .perform(async |action| act(state, &pass, &facts.service, action).await)
        .await;
    report(state, &pass, &facts.service, &plan, &performed)?.next()
}
