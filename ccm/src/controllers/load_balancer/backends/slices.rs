//! The writes that make a mirror's EndpointSlices list exactly its backends. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{annotation, label};
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::Service;
use kube::core::{Expression, Selector};

use super::candidates::{RemoteVms, Selection};
use super::endpoint::{self, REMOTE_KIND, address};
use crate::config::cloud_config::LoadBalancer;
use crate::controllers::load_balancer::action::Action;

const MANAGER: &str = "capkv-ccm";
const GO_MANAGER: &str = "kubevirt-eps-controller";
/// Kubernetes' controllers, for a selector and for the Endpoints of a Service that has none.
pub const SELECTOR_MANAGER: &str = "endpointslice-controller.k8s.io";
const MIRRORING_MANAGER: &str = "endpointslicemirroring-controller.k8s.io";
const MAX_ENDPOINTS: usize = 100;

/// Selects a cluster's slices that are ours to write, and those that Kubernetes makes for a selector.
pub fn selector(cluster: &str) -> String {
    let managers = [MANAGER, GO_MANAGER, SELECTOR_MANAGER, MIRRORING_MANAGER]
        .into_iter()
        .map(String::from)
        .collect();
    let expressions = [
        Expression::Equal(label::CLUSTER_NAME.into(), cluster.into()),
        Expression::In(label::SLICE_MANAGER.into(), managers),
    ];
    Selector::from_iter(expressions).to_string()
}

pub fn is_ours(slice: &EndpointSlice) -> bool {
    matches!(slice.label(label::SLICE_MANAGER), Some(MANAGER | GO_MANAGER))
}

/// Whether it goes when its Service's Endpoints do, and so cannot be taken over.
pub fn is_from_endpoints(slice: &EndpointSlice) -> bool {
    slice.label(label::SLICE_MANAGER) == Some(MIRRORING_MANAGER)
}

pub fn by_service(slice: &EndpointSlice) -> Option<Key> {
    Some(Key::new(slice.ns(), slice.label(label::SLICE_SERVICE)?))
}

#[derive(Default)]
pub struct Writes<'a> {
    /// In order: deletions come last.
    pub actions: Vec<Action<'a>>,
    /// Whether they leave the mirror any endpoint.
    pub has_endpoints: bool,
}

/// An endpoint stays in the slice that holds it, so one node's change rewrites one slice. The last slice of a family
/// is emptied and kept, as Kubernetes would keep it.
pub fn plan<'a>(
    mirror: &Service,
    existing: &[&'a EndpointSlice],
    backends: &Selection,
    remote: &RemoteVms,
    config: &LoadBalancer,
) -> Writes<'a> {
    let families = mirror
        .spec
        .as_ref()
        .and_then(|spec| spec.ip_families.as_deref())
        .unwrap_or_default();
    let mut writes = Writes::default();
    let mut unwanted: Vec<_> = existing
        .iter()
        .copied()
        .filter(|slice| !families.contains(&slice.address_type))
        .collect();
    for family in families {
        let wanted = Wanted::of(backends, family, remote, config);
        // The family's first slice names them.
        let mut awaited = Some(backends.awaited.as_slice());
        let old: Vec<_> = existing
            .iter()
            .copied()
            .filter(|slice| slice.address_type == *family)
            .collect();
        let (lists, surplus) = distribute(&old, wanted.endpoints.clone(), remote);
        let has_endpoints = lists.iter().any(|list| !list.is_empty());
        writes.has_endpoints |= has_endpoints || !surplus.is_empty();
        for (index, (slice, endpoints)) in old.into_iter().zip(lists).enumerate() {
            if endpoints.is_empty() && (has_endpoints || index > 0) {
                unwanted.push(slice);
                continue;
            }
            let new = wanted.slice(mirror, slice.name(), family, endpoints, awaited.take());
            if slice.differs_from(&new) || !is_ours(slice) || !names_all_vms(slice, &new) {
                writes.actions.push(Action::UpdateSlice(slice, new));
            }
        }
        // Fixed names make a repeated creation fail rather than double the slice.
        let names = (0..).map(|index: usize| format!("{}-{}-{index}", mirror.name(), family.to_lowercase()));
        let free_names = names.filter(|name| existing.iter().all(|slice| slice.name() != name));
        for (endpoints, name) in surplus.chunks(MAX_ENDPOINTS).zip(free_names) {
            writes.actions.push(Action::CreateSlice(wanted.slice(
                mirror,
                &name,
                family,
                endpoints.to_vec(),
                awaited.take(),
            )));
        }
    }
    writes
        .actions
        .extend(unwanted.into_iter().map(Action::DeleteSlice));
    writes
}

/// The VMs, separated by commas, whose endpoints a slice keeps while the tenant cannot be seen.
pub fn chosen_vms(slice: &EndpointSlice) -> Option<&str> {
    slice.annotation(annotation::SLICE_VMS)
}

/// A name that is left over is not worth a write: a selector would reach that VM too.
fn names_all_vms(slice: &EndpointSlice, new: &EndpointSlice) -> bool {
    chosen_vms(slice).is_some_and(|names| {
        let names: BTreeSet<_> = names.split(',').collect();
        let mut wanted = chosen_vms(new).unwrap_or_default().split_terminator(',');
        wanted.all(|name| names.contains(name))
    })
}

/// The endpoints for each slice, and those that none has room for.
fn distribute(
    slices: &[&EndpointSlice],
    mut unplaced: BTreeMap<String, Endpoint>,
    remote: &RemoteVms,
) -> (Vec<Vec<Endpoint>>, Vec<Endpoint>) {
    let mut staying = |old: &Endpoint| {
        let is_unseen = old
            .target(REMOTE_KIND)
            .is_some_and(|name| remote.unseen.contains(name));
        unplaced
            .remove(address(old))
            .or_else(|| is_unseen.then(|| old.clone()))
    };
    let mut lists: Vec<Vec<_>> = slices
        .iter()
        .map(|slice| slice.endpoints.iter().filter_map(&mut staying).collect())
        .collect();
    let mut unplaced = unplaced.into_values();
    for list in &mut lists {
        list.extend(unplaced.by_ref().take(MAX_ENDPOINTS.saturating_sub(list.len())));
    }
    (lists, unplaced.collect())
}

/// The backends of one family, by address.
#[derive(Default)]
struct Wanted<'a> {
    endpoints: BTreeMap<String, Endpoint>,
    /// The names of the ready VMs beside the mirror.
    vms: BTreeMap<String, &'a str>,
}

impl<'a> Wanted<'a> {
    fn of(backends: &Selection<'a>, family: &str, remote: &RemoteVms, config: &LoadBalancer) -> Self {
        let mut wanted = Self::default();
        let endpoint = |candidate| endpoint::of(candidate, family, remote, config);
        for endpoint in backends.terminating.iter().copied().filter_map(endpoint) {
            wanted
                .endpoints
                .insert(address(&endpoint).into(), endpoint.terminating());
        }
        for candidate in &backends.ready {
            let Some(endpoint) = endpoint(candidate) else {
                continue;
            };
            if endpoint.target(REMOTE_KIND).is_none() {
                wanted.vms.insert(address(&endpoint).into(), candidate.vmi.name());
            }
            wanted.endpoints.insert(address(&endpoint).into(), endpoint);
        }
        wanted
    }

    fn slice(
        &self,
        mirror: &Service,
        name: &str,
        family: &str,
        endpoints: Vec<Endpoint>,
        awaited: Option<&[&'a str]>,
    ) -> Box<EndpointSlice> {
        let vms: Vec<_> = endpoints
            .iter()
            .filter_map(|endpoint| self.vms.get(address(endpoint)).copied())
            .chain(awaited.unwrap_or_default().iter().copied())
            .collect();
        let mut slice = EndpointSlice::of(mirror, MANAGER, name, family, endpoints);
        slice.metadata.annotations = Some(string_map([(annotation::SLICE_VMS, vms.join(",").as_str())]));
        Box::new(slice)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::controllers::load_balancer::backends::candidates::Candidates;

    /// Plans for these backends, applies the plan, and returns the number of writes.
    fn converge(slices: &mut Vec<Arc<EndpointSlice>>, hosts: &BTreeSet<u8>) -> usize {
        let mirror = json!({ "metadata": { "name": "m", "uid": "u" }, "spec": { "ipFamilies": ["IPv4"] } });
        let vmi = |host| json!({ "status": { "phase": "Running", "interfaces": [{ "name": "n", "ipAddress": format!("10.0.0.{host}") }] } });
        let vmis: Vec<_> = hosts
            .iter()
            .map(|host| Arc::new(serde_json::from_value(vmi(host)).unwrap()))
            .collect();
        let (before, candidates) = (slices.clone(), Candidates::of(&[], &vmis));
        let writes = plan(
            &serde_json::from_value(mirror).unwrap(),
            &before.iter().map(Arc::as_ref).collect::<Vec<_>>(),
            &candidates.select(None),
            &RemoteVms::default(),
            &LoadBalancer::default(),
        )
        .actions;
        for write in &writes {
            if let Action::UpdateSlice(old, _) | Action::DeleteSlice(old) = write {
                slices.retain(|slice| slice.name() != old.name());
            }
            if let Action::CreateSlice(new) | Action::UpdateSlice(_, new) = write {
                assert!(slices.iter().all(|slice| slice.name() != new.name()));
                slices.push(Arc::new(new.as_ref().clone()));
            }
        }
        writes.len()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn slices_list_each_backend_once_and_change_as_little_as_they_can(
            history in prop::collection::vec(prop::collection::btree_set(any::<u8>(), 0..240), 1..4),
            toggled: u8,
        ) {
            let mut slices = Vec::new();
            for hosts in &history {
                converge(&mut slices, hosts);
                let lists = || slices.iter().map(|slice| &slice.endpoints);
                let mut listed: Vec<u8> = lists().flatten().map(|endpoint| endpoint.addresses[0][7..].parse().unwrap()).collect();
                listed.sort_unstable();
                prop_assert!(listed.iter().eq(hosts));
                prop_assert!(lists().all(|list| (usize::from(!hosts.is_empty())..=MAX_ENDPOINTS).contains(&list.len())));
                prop_assert_eq!(converge(&mut slices, hosts), 0);
            }
            let one_changed = history.last().unwrap() ^ &BTreeSet::from([toggled]);
            prop_assert_eq!(converge(&mut slices, &one_changed), 1);
        }
    }

    #[test]
    fn the_last_slice_is_emptied_and_kept() {
        let mut slices = Vec::new();
        converge(&mut slices, &(0..=255).collect());
        assert_eq!(slices.len(), 3);
        converge(&mut slices, &BTreeSet::new());
        assert!(matches!(&slices[..], [last] if last.endpoints.is_empty()));
        assert_eq!(converge(&mut slices, &BTreeSet::new()), 0);
    }

    #[test]
    fn only_another_clusters_vm_stays_while_unseen() {
        let mirror =
            serde_json::from_value(serde_json::json!({ "spec": { "ipFamilies": ["IPv4"] } })).unwrap();
        let endpoints = serde_json::json!([
            { "addresses": ["192.0.2.1"], "targetRef": { "kind": REMOTE_KIND, "name": "far" } },
            { "addresses": ["192.0.2.2"], "targetRef": { "kind": REMOTE_KIND, "name": "not-ready" } },
            { "addresses": ["192.0.2.3"], "nodeName": "host" },
        ]);
        let slice = serde_json::json!({ "addressType": "IPv4", "endpoints": endpoints });
        let existing = [&serde_json::from_value(slice).unwrap()];
        let remote = RemoteVms {
            unseen: ["far".into(), "near".into()].into(),
            ..RemoteVms::default()
        };
        let writes = plan(
            &mirror,
            &existing,
            &Selection::default(),
            &remote,
            &LoadBalancer::default(),
        )
        .actions;
        assert!(
            matches!(&writes[..], [Action::UpdateSlice(old, new)] if new.endpoints == old.endpoints[..1])
        );
    }
}
