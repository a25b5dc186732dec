//! KubevirtCluster: the control-plane Service and endpoint, and the clean-up after a cluster.

mod act;
mod action;
mod addons;
mod cleanup;
mod decide;
mod images;
mod isolation;
mod lifecycle;
mod observe;
mod report;
mod scope;
mod service;
mod spread;
mod status;

use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::actions::Outcome;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;

use crate::context::Context;
use crate::status::{Blocked, conclude};
use act::act;
use cleanup::mirrors;
use decide::decide;
use observe::observe;
use report::report;
use scope::Scope;
pub use scope::State;

pub async fn reconcile(context: &Context<'_>, state: &State, key: Key, pass: Pass) -> Result<Next> {
    let object = match context.kubevirt_clusters.get(&pass, &key) {
        Some(object) if context.passes_filter(object.as_ref()) => object,
        _ => return Ok(Next::Forget),
    };
    let (scope, facts) = observe(context, state, &pass, &object).await?;
    let plan = decide(&scope.seen, &facts);
    let performed = plan
        .actions
        .perform(async |action| act(&scope, action).await)
        .await;
    let mut outcome = report(&scope, &plan, &performed).await?;
    if plan.is_working() && outcome != Outcome::Changed {
        outcome = outcome.max(recognise_mirrors(&scope).await?);
    }
    outcome.next()
}

/// Comes after the report, since it asks the tenant, and a slow tenant must not hold up its own API address.
async fn recognise_mirrors(scope: &Scope<'_>) -> Result<Outcome> {
    let facts = match cleanup::observe::tenant(scope).await? {
        Ok(Some(facts)) => facts,
        Ok(None) => return Ok(Outcome::Settled),
        // No condition tells of this, so the queue logs it.
        Err(Blocked::UntilRetry(verdict)) => return Err(Error::other(verdict.message)),
        Err(blocked) => return Ok(blocked.outcome()),
    };
    let actions = mirrors::recognise(&facts);
    conclude(
        Outcome::Settled,
        &actions.perform(async |action| act(scope, action).await).await,
    )
}
