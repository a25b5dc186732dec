//! A mirror's EndpointSlices, and the change from or to a selector with no gap in its backends. No I/O.

use std::sync::Arc;

use capkv_api::slice::EndpointSlice;
use capkv_runtime::client::Error;
use k8s_openapi::api::core::v1::Service;

use super::candidates::{Candidates, RemoteVms, hosting_nodes};
use super::slices;
use crate::controllers::load_balancer::action::Action;
use crate::controllers::load_balancer::mirror::has_selector;
use crate::controllers::load_balancer::policy::{Policy, Routing};

const NO_NODE: &str =
    "No Node is ready, eligible and, under the Local policy, running a ready Pod of this Service";
const NO_ADDRESS: &str = "No VM has an address that may take this Service's traffic. The operator should check its \
                          IP family, and the CCM's loadBalancer.network and backendCIDRs";

#[derive(Default)]
pub struct Facts {
    /// The mirror's: ours, and those that Kubernetes has made from a selector.
    pub slices: Vec<Arc<EndpointSlice>>,
    pub may_drop_selectors: bool,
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
}

pub fn keeps_selector(mirror: &Service, may_drop_selectors: bool, policy: &Policy) -> bool {
    policy.routing == Routing::Selector || (has_selector(mirror) && !may_drop_selectors)
}

pub fn decide<'a>(mirror: &'a Service, facts: &'a Facts, policy: &Policy) -> Result<Routed<'a>, Error> {
    let (ours, from_selector): (Vec<_>, Vec<_>) = facts
        .slices
        .iter()
        .map(Arc::as_ref)
        .partition(|slice| slices::is_ours(slice));
    let mut routed = Routed::default();
    if keeps_selector(mirror, facts.may_drop_selectors, policy) {
        if from_selector.iter().any(|slice| !slice.endpoints.is_empty()) {
            routed.actions.extend(ours.into_iter().map(Action::DeleteSlice));
        }
        return Ok(routed);
    }
    let hosting = match &facts.pods {
        Pods::Anywhere => None,
        Pods::Listed(slices) => hosting_nodes(slices),
        // What cannot be seen has not gone.
        Pods::Unseen => return Ok(routed),
        Pods::TooMany(excess) => {
            return Err(Error::other(format!(
                "{excess}, so backends under the Local policy stay as they are"
            )));
        }
    };
    let backends = facts.candidates.select(hosting.as_ref());
    routed.actions = slices::plan(
        mirror,
        &ours,
        &backends,
        &facts.remote_vms,
        &policy.config.load_balancer,
    );
    let created = routed
        .actions
        .iter()
        .filter(|action| matches!(action, Action::CreateSlice(_)))
        .count();
    let deleted = routed
        .actions
        .iter()
        .filter(|action| matches!(action, Action::DeleteSlice(_)))
        .count();
    if ours.len() + created == deleted {
        routed.unavailable = Some(if backends.is_empty() { NO_NODE } else { NO_ADDRESS });
        return Ok(routed);
    }

    // kube-proxy counts an endpoint once, however many slices list it. So ours go in first, then the
    // selector goes, and last what Kubernetes made from it, which it would leave there for ever.
    if has_selector(mirror) {
        routed.actions.push(Action::DropSelector(mirror));
    }
    if facts.may_drop_selectors && (has_selector(mirror) || !from_selector.is_empty()) {
        routed.actions.push(Action::DeleteEndpoints(mirror));
        routed
            .actions
            .extend(from_selector.into_iter().map(Action::DeleteSlice));
    }
    Ok(routed)
}
