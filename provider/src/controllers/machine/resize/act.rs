//! Performs one action of a resize.

use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Key, Result};
use capkv_runtime::controller::actions::Outcome;
use kube::api::DeleteParams;

use super::decide::Action;
use crate::connections::target::Source;
use crate::controllers::machine::migration;
use crate::controllers::machine::scope::Scope;
use crate::status::{Failure, Verdict};
use crate::vm::control_plane;
use crate::vm::member::is_member;

/// `verdict` is what the condition was to say, to which a failure is added.
pub async fn act(
    scope: &Scope<'_>,
    action: &Action,
    verdict: Option<&Verdict>,
) -> std::result::Result<Outcome, Failure> {
    let Err(error) = perform(scope, action).await else {
        return Ok(if matches!(action, Action::Record(_)) {
            Outcome::Changed
        } else {
            Outcome::Settled
        });
    };
    let Some(mut verdict) = verdict.cloned() else {
        return Err(error.into());
    };
    verdict.message = format!("{}. That has failed so far: {error}", verdict.message);
    Err(if error.is_conflict() {
        Failure::Deferred(verdict)
    } else {
        verdict.into()
    })
}

async fn perform(scope: &Scope<'_>, action: &Action) -> Result<()> {
    let (seen, unseen) = (&scope.seen, || Error::other("the VM was not observed"));
    match action {
        Action::Record(patch) => scope.patch_machine(patch).await.map(drop),
        Action::Grow(patch) => {
            let vm = seen.our_vm().ok_or_else(unseen)?;
            // Not through the cache, so that the change wakes this machine's next pass.
            scope.infra_client()?.patch(vm, patch.clone()).await.map(drop)
        }
        Action::Migrate(key) => migration::start(scope, seen.our_vmi().ok_or_else(unseen)?, key).await,
        Action::DeleteMachine => delete_machine(scope).await,
    }
}

/// The other members' VMs are read again live, since a cache may still show one that has stopped.
async fn delete_machine(scope: &Scope<'_>) -> Result<()> {
    let Scope {
        context, pass, seen, ..
    } = scope;
    let (owner, cluster) = seen
        .owner
        .as_deref()
        .zip(seen.cluster.as_deref())
        .ok_or_else(|| Error::other("it has no Machine"))?;
    let _lock = context.lock_cluster(pass, Key::of(cluster)).await;
    if is_member(seen) {
        let members = control_plane::observe(context, pass, cluster, Source::Live).await?;
        if !super::decide::others_answer(members.quorum(scope.machine().name())) {
            return Err(Error::other(
                "another member of the control plane does not answer",
            ));
        }
    }
    context.client.delete(owner, DeleteParams::background()).await
}
