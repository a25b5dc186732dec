//! Cleans up after a machine that no longer exists, if this process has a record of it. A VM with no machine is
//! normal after a move or on shared infra, so none is collected for that alone.
//!
//! Two races leave something behind. An API server that has begun to delete a machine finishes even if a finalizer
//! is added meanwhile, and by then its Secrets and VM may have been made. And a creation that a slow network or a
//! frozen former leader holds up for longer than a deletion waits for it still succeeds.

pub mod decide;

use std::time::Instant;

use capkv_api::meta::Meta;
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::actions::{Actions, Outcome};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;

use super::act::act;
use super::action::Action;
use super::lifecycle::{self, Stage, Startup};
use super::observe::leftovers;
use super::recent::{Phase, Record};
use super::scope::Scope;
use super::state::State;
use crate::connections::target::Source;
use crate::context::Context;
use crate::status::conclude;
use crate::vm::facts::{Infra, MachineFacts};
use crate::vm::look_up::look_up;
use decide::Then;

pub async fn reconcile(context: &Context<'_>, state: &State, key: &Key, pass: &Pass) -> Result<Next> {
    let Some(Record {
        machine,
        phase,
        until,
    }) = state.recent.missing(key)
    else {
        return Ok(Next::Forget);
    };
    // The record keeps the machine's state alive, but the machine no longer counts.
    state.of_machine(pass, &machine).gauge.set(None);
    if let Phase::Released(placement, clients) = phase {
        pass.wake_after(until.saturating_duration_since(Instant::now()));
        let vm_key = Key::new(&placement.namespace, machine.name());
        let vm = match clients.vms.get(pass, &vm_key) {
            Some(cached) if !cached.is_deleting() => clients.vms.get_live(pass, &vm_key).await?,
            _ => None,
        };
        let infra = Ok(Infra {
            placement,
            vm,
            vmi: None,
            data_volumes: Vec::new(),
            destinations: None,
        });
        let seen = MachineFacts {
            machine,
            owner: None,
            cluster: None,
            parent: None,
            infra,
            is_live: true,
        };
        let scope = Scope::new(context, state, pass, seen, Some(clients));
        return perform(&scope, decide::delete_vm(&scope.seen)).await?.next();
    }

    if context.kubevirt_machines.get_live(pass, key).await?.is_some() {
        state.recent.forget(key);
        return Ok(Next::Forget);
    }
    // Asked first, so that whatever lands until then is found by the reads below.
    let is_creation_pending = state.pending_creates.delays_deletion(pass, machine.as_ref());
    let (seen, infra) = look_up(context, pass, &machine, Source::Live).await?;
    let mut scope = Scope::new(context, state, pass, seen.clone(), infra);
    let leftovers = match lifecycle::stage(&seen, &Startup::default()) {
        Stage::Releasing(placement) => Some(leftovers::observe(&mut scope, Some(placement)).await?),
        _ => None,
    };
    let (actions, then) = decide::clean_up(&seen, leftovers.as_ref(), is_creation_pending);
    if perform(&scope, actions).await? == Outcome::Failed {
        return Outcome::Failed.next();
    }
    match then {
        Then::LookAgain => Outcome::Waiting.next(),
        Then::Watch(placement) => {
            state
                .recent
                .note_release(&machine, placement.clone(), scope.infra()?.clone());
            tracing::warn!("cleaned up after a machine that went in spite of its finalizer");
            Outcome::Changed.next()
        }
        Then::Forget => {
            state.recent.forget(key);
            Ok(Next::Forget)
        }
    }
}

async fn perform<'a>(scope: &Scope<'_>, actions: impl IntoIterator<Item = Action<'a>>) -> Result<Outcome> {
    let actions = Actions::in_order(actions);
    let performed = actions.perform(async |action| act(scope, action).await).await;
    // There is no object left that could have a condition.
    for verdict in performed
        .failures
        .iter()
        .filter_map(|(_, failure)| failure.verdict())
    {
        tracing::warn!(detail = verdict.message, "cannot clean up after a machine yet");
    }
    conclude(Outcome::Settled, &performed)
}
