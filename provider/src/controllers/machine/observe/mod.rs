//! Gathers the facts about one KubevirtMachine. It changes no object.

mod creation;
pub mod leftovers;
mod upkeep;

use std::sync::Arc;

use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_runtime::client::Result;
use capkv_runtime::controller::pass::Pass;

use super::bootstrap::{ssh, user_data};
use super::decide::{Facts, needs_upkeep};
use super::last_error;
use super::lifecycle::{self, Stage, Startup};
use super::scope::Scope;
use super::state::State;
use crate::connections::target::Source;
use crate::context::Context;
use crate::vm::look_up::look_up;

pub async fn observe<'a>(
    context: &'a Context<'a>,
    state: &'a State,
    pass: &'a Pass,
    machine: &Arc<KubevirtMachine>,
) -> Result<(Scope<'a>, Facts)> {
    // A pass that fails below must not lose the machine's state.
    state.of_machine(pass, machine);
    // Asked first, so that whatever lands until then is found by the reads below.
    let is_creation_pending =
        machine.is_deleting() && state.pending_creates.delays_deletion(pass, machine.as_ref());
    let (mut seen, mut infra) = look_up(context, pass, machine, Source::Cache).await?;
    if lifecycle::needs_live_facts(&seen) {
        (seen, infra) = look_up(context, pass, machine, Source::Live).await?;
    }
    let mut scope = Scope::new(context, state, pass, seen.clone(), infra);
    let mut facts = Facts {
        is_creation_pending,
        ..Facts::default()
    };
    if let Ok(infra) = scope.infra() {
        facts.startup = Startup {
            check: ssh::check::follow(&scope, &infra.connection.client).await,
            last_error: last_error::follow(&scope, &infra.connection),
        };
    }

    let stage = lifecycle::stage(&seen, &facts.startup);
    match &stage {
        Stage::Unrecorded(_) => {
            if let Some(key) = seen.our_vm().and_then(user_data::adoptable) {
                facts.found_user_data = scope.infra_client()?.get(&key).await?;
            }
        }
        Stage::Creating(new) => facts.creation = Some(creation::observe(&mut scope, new).await?),
        Stage::Releasing(placement) if !is_creation_pending => {
            facts.leftovers = Some(leftovers::observe(&mut scope, Some(placement)).await);
        }
        Stage::Abandoning => facts.leftovers = Some(leftovers::observe(&mut scope, None).await),
        _ => {}
    }
    if needs_upkeep(&seen, &stage) {
        facts.upkeep = Some(upkeep::observe(&mut scope).await?);
    }
    Ok((scope, facts))
}
