//! The writes that make a mirror's EndpointSlices list exactly its backends. No I/O.

use std::collections::BTreeMap;

use capkv_api::addresses::backend_ip;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::Service;
use kube::core::{Expression, Selector};

use super::candidates::RemoteVms;
use crate::config::cloud_config::LoadBalancer;
use crate::controllers::load_balancer::action::Action;

const MANAGER: &str = "capkv-ccm";
const GO_MANAGER: &str = "kubevirt-eps-controller";
const KUBERNETES_MANAGERS: [&str; 2] = [
    "endpointslice-controller.k8s.io",
    "endpointslicemirroring-controller.k8s.io",
];
/// Only an endpoint in another infra cluster names its VM.
const REMOTE_KIND: &str = "VirtualMachine";
const MAX_ENDPOINTS: usize = 100;

/// Selects a cluster's slices that are ours to write, and those that Kubernetes makes for a selector.
pub fn selector(cluster: &str) -> String {
    let managers = [MANAGER, GO_MANAGER]
        .into_iter()
        .chain(KUBERNETES_MANAGERS)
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

pub fn by_service(slice: &EndpointSlice) -> Option<Key> {
    Some(Key::new(slice.ns(), slice.label(label::SLICE_SERVICE)?))
}

/// An endpoint stays in the slice that holds it, so one node's change rewrites one slice.
/// Deletions come last.
pub fn plan<'a>(
    mirror: &Service,
    existing: &[&'a EndpointSlice],
    backends: &[&VirtualMachineInstance],
    remote: &RemoteVms,
    config: &LoadBalancer,
) -> Vec<Action<'a>> {
    let families = mirror
        .spec
        .as_ref()
        .and_then(|spec| spec.ip_families.as_deref())
        .unwrap_or_default();
    let mut writes = Vec::new();
    let mut unwanted: Vec<_> = existing
        .iter()
        .copied()
        .filter(|slice| !families.contains(&slice.address_type))
        .collect();
    for family in families {
        let mut unplaced = endpoints(backends, family, remote, config);
        let mut slices = Vec::new();
        for slice in existing
            .iter()
            .copied()
            .filter(|slice| slice.address_type == *family)
        {
            let staying = slice.endpoints.iter().filter_map(|old| {
                let address = old.addresses.first()?;
                let is_unseen = old
                    .target(REMOTE_KIND)
                    .is_some_and(|name| remote.unseen.contains(name));
                unplaced
                    .remove(address)
                    .or_else(|| is_unseen.then(|| old.clone()))
            });
            slices.push((slice, staying.collect::<Vec<_>>()));
        }
        let mut unplaced = unplaced.into_values();
        for (slice, mut endpoints) in slices {
            endpoints.extend(
                unplaced
                    .by_ref()
                    .take(MAX_ENDPOINTS.saturating_sub(endpoints.len())),
            );
            if endpoints.is_empty() {
                unwanted.push(slice);
                continue;
            }
            let wanted = EndpointSlice::of(mirror, MANAGER, slice.name(), family, endpoints);
            if slice.differs_from(&wanted) {
                writes.push(Action::UpdateSlice(slice, Box::new(wanted)));
            }
        }
        // Fixed names make a repeated creation fail rather than double the slice.
        let names = (0..).map(|index: usize| format!("{}-{}-{index}", mirror.name(), family.to_lowercase()));
        let free_names = names.filter(|name| existing.iter().all(|slice| slice.name() != name));
        for (endpoints, name) in unplaced.collect::<Vec<_>>().chunks(MAX_ENDPOINTS).zip(free_names) {
            writes.push(Action::CreateSlice(Box::new(EndpointSlice::of(
                mirror,
                MANAGER,
                &name,
                family,
                endpoints.to_vec(),
            ))));
        }
    }
    writes.extend(unwanted.into_iter().map(Action::DeleteSlice));
    writes
}

fn endpoints(
    backends: &[&VirtualMachineInstance],
    family: &str,
    remote: &RemoteVms,
    config: &LoadBalancer,
) -> BTreeMap<String, Endpoint> {
    let endpoint = |vmi: &&VirtualMachineInstance| {
        let is_trusted = |ip: &_| config.backend_cidrs.iter().any(|net| net.contains(ip));
        let trust = remote.is_believed.get(vmi.name());
        let is_believed = trust.is_none_or(|is_believed| *is_believed && config.backend_cidrs.is_empty());
        let network = config.network.as_deref();
        let address = backend_ip(vmi, network, family == "IPv6", is_believed, is_trusted)?;
        let mut endpoint = Endpoint::ready(address);
        match trust {
            None => endpoint.node_name = vmi.host().map(Into::into),
            // Another cluster's host is no Node of this one.
            Some(_) => endpoint = endpoint.with_target(REMOTE_KIND, vmi.name()),
        }
        Some((address.to_string(), endpoint))
    };
    backends.iter().filter_map(endpoint).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// Plans for these backends, applies the plan, and returns the number of writes.
    fn converge(slices: &mut Vec<Arc<EndpointSlice>>, hosts: &BTreeSet<u8>) -> usize {
        let mirror = json!({ "metadata": { "name": "m", "uid": "u" }, "spec": { "ipFamilies": ["IPv4"] } });
        let vmi = |host| json!({ "status": { "interfaces": [{ "name": "n", "ipAddress": format!("10.0.0.{host}") }] } });
        let vmis: Vec<_> = hosts
            .iter()
            .map(|host| serde_json::from_value(vmi(host)).unwrap())
            .collect();
        let before = slices.clone();
        let writes = plan(
            &serde_json::from_value(mirror).unwrap(),
            &before.iter().map(Arc::as_ref).collect::<Vec<_>>(),
            &vmis.iter().collect::<Vec<_>>(),
            &RemoteVms::default(),
            &LoadBalancer::default(),
        );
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
                prop_assert!(lists().all(|list| (1..=MAX_ENDPOINTS).contains(&list.len())));
                prop_assert_eq!(converge(&mut slices, hosts), 0);
            }
            let one_changed = history.last().unwrap() ^ &BTreeSet::from([toggled]);
            prop_assert_eq!(converge(&mut slices, &one_changed), 1);
        }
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
        let writes = plan(&mirror, &existing, &[], &remote, &LoadBalancer::default());
        assert!(
            matches!(&writes[..], [Action::UpdateSlice(old, new)] if new.endpoints == old.endpoints[..1])
        );
    }
}
