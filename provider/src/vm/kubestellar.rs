//! How far KubeStellar has got with a VM. No I/O.

use std::collections::BTreeSet;

use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label;

use super::readiness;
use crate::status::{Reason, Verdict};

/// `clusters` is `None` if the Bindings cannot be read.
pub fn verdict(
    vm: &VirtualMachine,
    clusters: Option<&BTreeSet<String>>,
    last_error: Option<&str>,
) -> Verdict {
    let selector = format!(
        "{}={}",
        label::DESTINATION,
        vm.label(label::DESTINATION).unwrap_or_default()
    );
    match clusters.map(Vec::from_iter).as_deref() {
        Some([]) => Verdict::waiting(
            Reason::NotDelivered,
            format!(
                "KubeStellar sends the VM to no cluster. A BindingPolicy must select {selector} and one cluster"
            ),
        ),
        Some(several @ [_, _, ..]) => Verdict::problem(
            Reason::DeliveredToSeveral,
            format!(
                "KubeStellar runs a copy of the VM in each of {several:?}. Send {selector} to exactly one"
            ),
        ),
        _ if vm.is_ready() => Verdict::good(Reason::VMProvisioned, ""),
        _ if !vm.state().is_empty() => readiness::why_not_ready(vm, None, &[], last_error),
        None => Verdict::waiting(
            Reason::NotDelivered,
            "No status has come back: the VM may be sent to no cluster or to several. \
             Let the credentials list and watch Bindings to learn which",
        ),
        Some(_) => Verdict::waiting(
            Reason::VMNotReady,
            "No status has come back. The BindingPolicy needs wantSingletonReportedState, and the \
             cluster may have refused the VM; see its ManifestWork",
        ),
    }
}
