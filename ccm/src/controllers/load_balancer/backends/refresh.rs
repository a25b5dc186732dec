//! Works out the candidates for traffic, once for all of a tenant's Services.

use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_runtime::controller::pass::Pass;

use super::candidates::{Candidates, RemoteVms, unseen_vms};
use crate::controllers::load_balancer::state::State;
use crate::infra::instance;

/// Returns false, and changes nothing, while a cache that it needs is being filled.
pub fn refresh_candidates(state: &State<'_>, pass: &Pass) -> bool {
    let nodes = state.context.nodes.all(pass);
    let mut proven = state.proven_domains.lock();
    let mut remote = RemoteVms::default();
    let mut vmis = Vec::new();
    for (vmi, target) in state.context.instances(pass) {
        if let Some(domain) = &target.domain {
            remote
                .is_believed
                .insert(vmi.name().to_owned(), domain.is_believed);
            let provider_id = names::provider_id(vmi.name());
            if !proven.contains(&domain.name)
                && nodes.iter().any(|node| node.provider_id() == Some(&provider_id))
            {
                proven.insert(domain.name.clone());
            }
        }
        vmis.push(vmi);
    }
    // The Go CCM's own slices reach VMs by name alone. A selector does not.
    if state.policy.config.load_balancer.enable_eps_controller {
        let unmatched = nodes
            .iter()
            .filter(|node| instance::find_for_traffic(node, &vmis).is_none());
        let found: Result<Vec<_>, _> = unmatched
            .map(|node| state.context.home().unlabelled(pass, instance::likely_name(node)))
            .collect();
        let Ok(found) = found else { return false };
        vmis.extend(found.into_iter().flatten());
        vmis.sort_by(|first, second| first.name().cmp(second.name()));
    }
    // The Nodes whose VM may run where it cannot be seen.
    let mut doubtful = nodes.clone();
    if !state.context.has_unseen_domain(pass) {
        doubtful.retain(|node| {
            node.annotation(annotation::FAILURE_DOMAIN)
                .is_some_and(|domain| !proven.contains(domain))
        });
    }
    remote.unseen = unseen_vms(&doubtful, &vmis);
    state.remote_vms.set(remote);
    let previous = state.candidates.get(&Pass::unwatched());
    let candidates = Candidates::of(&nodes, &vmis).with_launchers(|vmi| state.launchers.of(pass, vmi));
    state.candidates.set(candidates.remembering(&previous));
    true
}
