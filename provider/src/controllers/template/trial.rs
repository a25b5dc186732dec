//! Tries a template's VM in the infra cluster by a dry run, so that a mistake shows before any machine is made.

use std::time::Duration;

use capkv_api::capi::Machine;
use capkv_api::condition;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::{KubevirtMachine, KubevirtMachineTemplate};
use capkv_runtime::client::Error;
use capkv_runtime::controller::pass::Pass;
use kube::core::ObjectMeta;

use crate::connections::target::InfraTarget;
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::spec;

pub const VM_ACCEPTED: &str = "VMAccepted";
const NAME: &str = "capkv-dry-run";
/// No watch tells that KubeVirt has got a feature gate, or the provider a right.
const RETRY_INTERVAL: Duration = Duration::from_secs(600);

/// A VM that has been accepted in a place is not tried there again.
pub async fn observe(
    pass: &Pass,
    template: &KubevirtMachineTemplate,
    target: &InfraTarget,
) -> Result<Verdict, Blocked> {
    let through = target
        .secret
        .iter()
        .map(|secret| format!(", through Secret {secret}"));
    let accepted = Verdict::good(
        Reason::VMAccepted,
        format!(
            "Tried in namespace {}{}",
            target.namespace,
            String::from_iter(through)
        ),
    );
    let stored = template
        .status
        .as_ref()
        .and_then(|status| condition::find(&status.conditions, VM_ACCEPTED));
    if stored.is_some_and(|stored| {
        stored.message.as_ref() == Some(&accepted.message)
            && stored.observed_generation == template.metadata.generation
    }) {
        return Ok(accepted);
    }
    let machine = KubevirtMachine {
        metadata: ObjectMeta {
            name: Some(NAME.into()),
            namespace: template.metadata.namespace.clone(),
            ..ObjectMeta::default()
        },
        spec: template.spec.template.spec.clone(),
        status: None,
    };
    let vm = match spec::build(&machine, &Machine::default(), None, NAME, false) {
        Ok(vm) => vm.object,
        Err(cause) => return Ok(refused(&cause)),
    };
    match target
        .connection
        .client
        .dry_run::<VirtualMachine>(&target.namespace, &vm)
        .await
    {
        // A name is looked at only after all else has passed.
        Err(error) if !error.is_conflict() => {
            pass.wake_after(RETRY_INTERVAL);
            judge(&error)
        }
        _ => Ok(accepted),
    }
}

fn judge(error: &Error) -> Result<Verdict, Blocked> {
    if error.is_about_content() {
        return Ok(refused(&error.to_string()));
    }
    let untried = |cause: &str| Verdict::unknown(Reason::VMNotTried, format!("Cannot try the VM: {cause}"));
    if error.is_not_found() {
        return Ok(untried(
            "this cluster has no KubeVirt. It is tried again once a Cluster uses the template",
        ));
    }
    if error.may_yet_succeed() {
        return Err(Blocked::UntilRetry(untried(&error.to_string())));
    }
    Ok(untried(&error.to_string()))
}

fn refused(cause: &str) -> Verdict {
    Verdict::problem(
        Reason::InvalidVMTemplate,
        format!("No VM can be made from this template, so make a corrected one: {cause}"),
    )
}
