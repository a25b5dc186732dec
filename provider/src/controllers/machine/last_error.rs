//! Keeps hold of why a VM does not start.
//!
//! KubeVirt may show the cause in a condition for one second of a crash loop, or only in an Event.

use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_runtime::client::Key;
use capkv_runtime::controller::pass::Pass;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Event;

use super::scope::Scope;
use crate::connections::connection::Connection;
use crate::status::Reason;
use crate::vm::readiness;

/// Listing Events is dear, so an instance gets this long to start before they are watched for it.
const USUAL_START: SignedDuration = SignedDuration::from_secs(10);
/// Marks the launcher's own refusal. The host's later errors mostly follow from it.
const REFUSAL: &str = "SyncVMI";

/// Brings the remembered error up to date, and returns it. It is forgotten once the VM runs.
pub fn follow(scope: &Scope<'_>, infra: &Connection) -> Option<String> {
    let Scope {
        context, pass, seen, ..
    } = scope;
    let machine_state = &scope.machine_state.last_error;
    let vmi = seen.our_vmi();
    let runs = |vm: &VirtualMachine| {
        if seen.is_delivered() {
            vm.is_ready()
        } else {
            vmi.is_some_and(VirtualMachineInstance::is_running)
        }
    };
    let Some(vm) = seen
        .our_vm()
        .filter(|vm| !runs(vm) && !seen.machine.is_deleting())
    else {
        *machine_state.lock() = None;
        return None;
    };
    let shown = readiness::sync_error(vm, vmi).filter(|condition| !readiness::is_ordinary_wait(condition));
    // Asked for in any case, so that the watch lasts through a crash loop.
    let logged = (!seen.is_delivered())
        .then(|| from_events(pass, infra, vm, vmi))
        .flatten();
    let mut machine_state = machine_state.lock();
    if let Some(error) = shown.map(|condition| condition.message.clone()).or(logged)
        && machine_state.replace(error.clone()).is_none()
    {
        context.warn(
            seen.machine.as_ref(),
            Reason::VMStartFailed,
            &readiness::shortened(&error),
        );
    }
    machine_state.clone()
}

/// Credentials that may not list Events find none.
fn from_events(
    pass: &Pass,
    infra: &Connection,
    vm: &VirtualMachine,
    vmi: Option<&VirtualMachineInstance>,
) -> Option<String> {
    let failed = vm
        .status
        .as_ref()
        .and_then(|status| status.start_failure.as_ref());
    let failed = failed.map(|failure| failure.last_failed_vmi_uid.as_str());
    let on_host = vmi.filter(|vmi| vmi.host().is_some() && !vmi.is_deleting());
    let suspect = on_host.filter(|vmi| failed.is_some() || vmi.has_ended() || is_overdue(pass, vmi));
    suspect
        .map(Meta::unique_id)
        .into_iter()
        .chain(failed)
        .find_map(|uid| {
            let events = infra.sync_failures(pass, vm.ns()).group(pass, &Key::new("", uid));
            most_telling(events.iter().map(AsRef::as_ref))
        })
}

fn is_overdue(pass: &Pass, vmi: &VirtualMachineInstance) -> bool {
    let age = vmi
        .metadata
        .creation_timestamp
        .as_ref()
        .map(|made| Timestamp::now().duration_since(made.0));
    let Some(left) = age
        .and_then(|age| USUAL_START.checked_sub(age))
        .filter(SignedDuration::is_positive)
    else {
        return true;
    };
    pass.wake_after(left.unsigned_abs());
    false
}

fn most_telling<'a>(events: impl Iterator<Item = &'a Event>) -> Option<String> {
    let messages = events.filter_map(|event| Some((event.message.as_ref()?, event.last_timestamp.as_ref())));
    messages
        .max_by_key(|(message, time)| (message.contains(REFUSAL), *time))
        .map(|(message, _)| message.clone())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_launchers_refusal_wins_and_otherwise_the_latest_event() {
        let refusal = "command SyncVMI failed";
        for (messages, expected) in [
            (["first", "second"], "second"),
            ([refusal, "no connection"], refusal),
        ] {
            let events = messages.iter().zip(1..).map(|(message, second)| {
                let time = format!("2026-01-01T00:00:0{second}Z");
                serde_json::from_value(json!({ "message": message, "lastTimestamp": time })).unwrap()
            });
            let events: Vec<Event> = events.collect();
            assert_eq!(most_telling(events.iter().rev()).as_deref(), Some(expected));
        }
    }
}
