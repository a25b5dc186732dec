//! What to do for a machine that no longer exists. No I/O.

use capkv_api::meta::Meta;
use capkv_api::names::annotation;

use crate::connections::placement::Placement;
use crate::controllers::machine::action::Action;
use crate::controllers::machine::deletion::{self, Leftovers};
use crate::controllers::machine::lifecycle::{self, Stage, Startup};
use crate::vm::facts::MachineFacts;

/// What is left to do once the actions have succeeded.
#[derive(Debug, PartialEq)]
pub enum Then<'a> {
    LookAgain,
    /// All is clean. Watch this place for a VM that comes late.
    Watch(&'a Placement),
    Forget,
}

/// Only a VM that names the machine's UID is touched. Any other may be a namesake's, or have been moved here.
pub fn delete_vm(seen: &MachineFacts) -> Option<Action<'_>> {
    let vm = seen.infra.as_ref().ok()?.vm.as_deref()?;
    let is_orphan = seen.is_live && vm.annotation(annotation::MADE_FOR) == Some(seen.machine.unique_id());
    (is_orphan && !vm.is_deleting()).then_some(Action::DeleteOrphanVm(vm))
}

/// For a machine that went in spite of its finalizer. `leftovers` are read once its VM has gone.
///
/// What is there goes at once, even while a creation may still land, since a restart would forget the machine.
pub fn clean_up<'a>(
    seen: &'a MachineFacts,
    leftovers: Option<&'a Leftovers>,
    is_creation_pending: bool,
) -> (Vec<Action<'a>>, Then<'a>) {
    match (lifecycle::stage(seen, &Startup::default()), leftovers) {
        (Stage::Stopping, _) if seen.our_vm().is_some() => match delete_vm(seen) {
            Some(action) => (vec![action], Then::LookAgain),
            None => (Vec::new(), Then::Forget),
        },
        (Stage::Releasing(_), Some(leftovers)) if is_creation_pending => {
            let mut actions = deletion::clean_up(seen, leftovers);
            // A late VM would have the address.
            actions.retain(|action| !matches!(action, Action::ReleaseClaim(_)));
            (actions, Then::LookAgain)
        }
        (Stage::Releasing(placement), Some(leftovers)) => {
            (deletion::clean_up(seen, leftovers), Then::Watch(placement))
        }
        (Stage::Stopping | Stage::Releasing(_) | Stage::Steady(_) | Stage::Blocked(_), _) => {
            (Vec::new(), Then::LookAgain)
        }
        _ => (Vec::new(), Then::Forget),
    }
}
