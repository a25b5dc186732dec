//! KubevirtMachine: one VM, made once, followed by watch and deleted before the finalizer goes.

mod act;
mod action;
mod bootstrap;
mod creation;
mod decide;
mod deletion;
mod evacuation;
mod images;
mod last_error;
mod lifecycle;
mod member;
mod metrics;
mod migration;
mod network;
mod node;
mod observe;
mod orphans;
mod plan;
mod recent;
mod reconnection;
mod replacement;
mod report;
mod resize;
mod scope;
mod state;
mod status;
mod upkeep;

use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;

use crate::context::Context;
use act::act;
use decide::decide;
use observe::observe;
use report::report;
pub use state::State;

pub async fn reconcile(context: &Context<'_>, state: &State, key: Key, pass: Pass) -> Result<Next> {
    let Some(machine) = context.kubevirt_machines.get(&pass, &key) else {
        return orphans::reconcile(context, state, &key, &pass).await;
    };
    state.recent.review(&machine);
    if !context.passes_filter(machine.as_ref()) {
        return Ok(Next::Forget);
    }
    let (scope, facts) = observe(context, state, &pass, &machine).await?;
    let plan = decide(&scope.seen, &facts);
    let performed = plan
        .actions
        .perform(async |action| act(&scope, action).await)
        .await;
    report(&scope, &plan, &performed).await?.next()
}
