//! A mirror's EndpointSlices, and the change from or to a selector with no gap in its backends. No I/O.
//!
//! A slice changes hands, by its label, and is not deleted: some load balancers take that for the Service's end.

use std::sync::Arc;

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::slice::EndpointSlice;
use capkv_runtime::client::Error;
use k8s_openapi::api::core::v1::Service;

use super::candidates::{Candidates, Hosting, RemoteVms};
use super::slices;
use crate::controllers::load_balancer::action::Action;
use crate::controllers::load_balancer::mirror::has_selector;
use crate::controllers::load_balancer::policy::Policy;

const NO_NODE: &str =
    "No Node is ready, eligible and, under the Local policy, running a ready Pod of this Service";
const NO_ADDRESS: &str = "No VM has an address that may take this Service's traffic. The operator should check its \
                          IP family, and the CCM's loadBalancer.network and backendCIDRs";

#[derive(Default)]
pub struct Facts {
    /// The mirror's: ours, and those that Kubernetes has made from a selector.
    pub slices: Vec<Arc<EndpointSlice>>,
    pub may_drop_selectors: bool,
    /// Kubernetes would make slices of the mirror's Endpoints, once it has no selector. Read only before that goes.
    pub has_mirrored_endpoints: bool,
    pub pods: Pods,
    pub candidates: Arc<Candidates>,
    pub remote_vms: Arc<RemoteVms>,
}

/// Where a Service's Pods are, as far as that matters.
#[derive(Default)]
pub enum Pods {
    #[default]
    Anywhere,
    /// In the tenant's slices for it.
    Listed(Vec<Arc<EndpointSlice>>),
    Unseen,
    TooMany(Error),
}

#[derive(Default)]
pub struct Routed<'a> {
    /// In order.
    pub actions: Vec<Action<'a>>,
    /// Why the mirror has no backend.
    pub unavailable: Option<&'static str>,
    /// For Kubernetes, in a matter that is not watched.
    pub is_waiting: bool,
}

/// What must come before a mirror gets a selector, or Kubernetes would make slices of its own beside ours.
pub fn hand_over(facts: &Facts) -> impl Iterator<Item = Action<'_>> {
    facts
        .slices
        .iter()
        .filter(|slice| slices::is_ours(slice))
        .map(|slice| Action::HandOverSlice(slice))
}

/// For a mirror that has a selector, and keeps it.
pub fn beside_selector(facts: &Facts) -> Routed<'_> {
    let (ours, theirs): (Vec<_>, Vec<_>) = facts
        .slices
        .iter()
        .map(Arc::as_ref)
        .partition(|slice| slices::is_ours(slice));
    let mut routed = Routed::default();
    if theirs.iter().any(|slice| !slice.endpoints.is_empty()) {
        routed.actions.extend(ours.into_iter().map(Action::DeleteSlice));
    }
    routed
}

pub fn decide<'a>(mirror: &'a Service, facts: &'a Facts, policy: &Policy) -> Result<Routed<'a>, Error> {
    let mut routed = Routed::default();
    let hosting = match &facts.pods {
        Pods::Anywhere => None,
        Pods::Listed(slices) => Hosting::of(slices),
        // What cannot be seen has not gone.
        Pods::Unseen => return Ok(routed),
        Pods::TooMany(excess) => {
            return Err(Error::other(format!(
                "{excess}, so backends under the Local policy stay as they are"
            )));
        }
    };
    let (from_endpoints, usable): (Vec<_>, Vec<_>) = facts
        .slices
        .iter()
        .map(Arc::as_ref)
        .partition(|slice| slices::is_from_endpoints(slice));
    let backends = facts.candidates.select(hosting.as_ref());
    let writes = slices::plan(
        mirror,
        &usable,
        &backends,
        &facts.remote_vms,
        &policy.config.load_balancer,
    );
    if !writes.has_endpoints {
        routed.unavailable = Some(if backends.ready.is_empty() {
            NO_NODE
        } else {
            NO_ADDRESS
        });
    }
    if has_selector(mirror) {
        if !writes.has_endpoints {
            return Ok(routed);
        }
        if mirror.label(label::SKIP_MIRROR).is_none() {
            routed.actions.push(Action::StopMirroringEndpoints(mirror));
            return Ok(routed);
        }
        if facts.has_mirrored_endpoints {
            return Ok(Routed {
                is_waiting: true,
                ..routed
            });
        }
        routed.actions.push(Action::DropSelector(mirror));
    }
    // Kubernetes would leave the Endpoints for ever. While a slice is not ours yet, it shows that they may be there.
    let has_leftovers = has_selector(mirror) || usable.iter().any(|slice| !slices::is_ours(slice));
    if facts.may_drop_selectors && has_leftovers {
        routed.actions.push(Action::DeleteEndpoints(mirror));
    }
    routed.actions.extend(writes.actions);
    if facts.may_drop_selectors && writes.has_endpoints && !from_endpoints.is_empty() {
        routed.actions.push(Action::DeleteEndpoints(mirror));
        routed
            .actions
            .extend(from_endpoints.into_iter().map(Action::DeleteSlice));
    }
    Ok(routed)
}
