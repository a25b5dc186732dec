//! What the bootstrap check can say. No I/O.

use capkv_api::machine::CheckStrategy;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;

use crate::status::{Reason, Verdict};
use crate::vm::facts::MachineFacts;

pub fn passed() -> Verdict {
    Verdict::good(Reason::BootstrapExecSucceeded, "")
}

pub fn no_account() -> Verdict {
    skipped("The user data has no account to log in with")
}

pub fn not_yet() -> Verdict {
    Verdict::waiting(Reason::Bootstrapping, "Waiting to log in to the VM")
}

fn skipped(cause: &str) -> Verdict {
    Verdict::good(Reason::BootstrapCheckSkipped, cause)
}

/// `running` is what a check that is under way has found.
pub fn of_machine(seen: &MachineFacts, running: Option<&Verdict>) -> Verdict {
    let machine = seen.machine.as_ref();
    if machine.spec.check_strategy() == CheckStrategy::None {
        return skipped("checkStrategy is none");
    }
    if seen.is_delivered() {
        return skipped("KubeStellar tells no address to log in to");
    }
    if !machine.is_provisioned() {
        return running.cloned().unwrap_or_else(not_yet);
    }
    match machine
        .annotation(annotation::BOOTSTRAP_CHECK)
        .and_then(|recorded| recorded.parse().ok())
    {
        Some(Reason::BootstrapExecSucceeded) => passed(),
        Some(Reason::BootstrapCheckSkipped) => no_account(),
        _ => skipped("The machine was already provisioned"),
    }
}
