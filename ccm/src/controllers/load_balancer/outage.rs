//! Keeps backends with their VMs while the tenant's API server is down, and with it the lease.
//!
//! It chooses no backends. Each slice names the VMs that were chosen, and gets the present endpoints of those. So
//! several processes may do this at once, and as a rule all write the same. One whose write is undone, by a leader
//! that it cannot see, gives way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_api::slice::{Endpoint, EndpointSlice};
use capkv_runtime::client::{Key, Result};
use capkv_runtime::controller::cache::{Cache, Watch};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::{Next, Queue};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::backends::candidates::{Candidate, Candidates, RemoteVms, prefer_ready, reports_an_address};
use super::backends::endpoint::{self, REMOTE_KIND, address};
use super::backends::slices;
use crate::config::cloud_config::LoadBalancer;
use crate::infra::launcher::Launchers;
use crate::infra::tenant::Tenant;
use crate::infra::vms::{InfraVms, Loading};

const RETRY_DELAY: Duration = Duration::from_secs(2);
/// How long a write that someone has undone is not repeated.
const REPEAT_DELAY: Duration = Duration::from_secs(30);

struct State<'a> {
    config: &'a LoadBalancer,
    slices: Cache<EndpointSlice>,
    vms: InfraVms<'a>,
    launchers: Launchers,
    candidates: Mutex<Arc<Candidates>>,
    /// By the slice's UID.
    last_writes: Mutex<BTreeMap<String, (Value, Instant)>>,
}

#[derive(Debug)]
struct Change<'a> {
    slice: &'a EndpointSlice,
    vms: String,
    endpoints: Vec<Endpoint>,
}

/// Returns at once if the slices are not ours to write, and otherwise never.
pub async fn follow_vms(tenant: &Tenant, config: &LoadBalancer) {
    if config.use_selector || config.leaves_slices_to_others() {
        return;
    }
    let Tenant {
        name,
        home,
        cache_budget,
        ..
    } = tenant;
    let (may_write, launchers) = loop {
        let may_write = home.client.may(
            &["list", "patch"],
            "endpointslices.discovery.k8s.io",
            &home.namespace,
        );
        match tokio::try_join!(may_write, Launchers::watch(home, name, *cache_budget)) {
            Ok(answers) => break answers,
            Err(_) => tokio::time::sleep(RETRY_DELAY).await,
        }
    };
    if !may_write {
        return;
    }
    let watch = Watch::labelled(slices::selector(name))
        .keep(slices::is_ours)
        .within_budget(cache_budget.map(|bytes| 4 * bytes));
    let state = State {
        config,
        slices: Cache::namespaced(&home.client, Some(&home.namespace), watch),
        vms: InfraVms::watch(home, name, *cache_budget),
        launchers,
        candidates: Mutex::default(),
        last_writes: Mutex::default(),
    };
    tokio::join!(
        state.slices.synced(),
        state.vms.synced(),
        state.launchers.synced()
    );
    tracing::info!("the tenant cannot be reached; backends follow their VMs meanwhile");
    let queue = Queue::new("backends");
    queue.trigger().add(Key::new("", "all"));
    queue.run(1, |_, pass| reconcile(&state, pass)).await;
}

async fn reconcile(state: &State<'_>, pass: Pass) -> Result<Next> {
    let all = state.slices.all(&pass);
    let Ok(vmis) = observe_vms(state, &pass, &all) else {
        return Ok(Next::OnChange);
    };
    let candidates = Candidates::of(&[], &vmis).with_launchers(|vmi| state.launchers.of(&pass, vmi));
    let candidates = Arc::new(candidates.remembering(&state.candidates.lock()));
    *state.candidates.lock() = candidates.clone();

    let mut by_mirror = BTreeMap::<_, Vec<_>>::new();
    // The Go CCM's own slices may lead to VMs with no label, which are found only by their names.
    let is_followed = |slice: &&Arc<EndpointSlice>| {
        !state.config.enable_eps_controller || slices::chosen_vms(slice).is_some()
    };
    for slice in all.iter().filter(is_followed) {
        by_mirror
            .entry(slices::by_service(slice))
            .or_default()
            .push(slice.as_ref());
    }
    let mut outcome = Ok(Next::OnChange);
    for slices in by_mirror.values() {
        for Change {
            slice,
            vms,
            endpoints,
        } in decide(slices, &candidates, state.config)
        {
            let patch = json!({ "metadata": { "annotations": { annotation::SLICE_VMS: vms } }, "endpoints": endpoints });
            if let Err(error) = write(state, &pass, slice, patch).await {
                outcome = Err(error);
            }
        }
    }
    outcome
}

async fn write(state: &State<'_>, pass: &Pass, slice: &EndpointSlice, patch: Value) -> Result<()> {
    let last = state.last_writes.lock().get(slice.unique_id()).cloned();
    if let Some((_, time)) = last.filter(|(last, _)| *last == patch)
        && let Some(delay) = REPEAT_DELAY.checked_sub(time.elapsed())
    {
        tracing::info!(
            slice = slice.name(),
            "something else writes this EndpointSlice too"
        );
        pass.wake_after(delay);
        return Ok(());
    }
    let written = state.slices.patch(pass, slice, patch.clone()).await?;
    tracing::info!(
        slice = slice.name(),
        backends = written.endpoints.len(),
        "updated an EndpointSlice"
    );
    state
        .last_writes
        .lock()
        .insert(slice.unique_id().into(), (patch, Instant::now()));
    Ok(())
}

fn observe_vms(
    state: &State<'_>,
    pass: &Pass,
    all: &[Arc<EndpointSlice>],
) -> std::result::Result<Vec<Arc<VirtualMachineInstance>>, Loading> {
    let mut vmis = state.vms.instances(pass, |_| None);
    if state.config.enable_eps_controller {
        let chosen: BTreeSet<_> = all
            .iter()
            .filter_map(|slice| slices::chosen_vms(slice))
            .flat_map(|names| names.split(','))
            .collect();
        for name in chosen {
            vmis.extend(state.vms.unlabelled(pass, name)?);
        }
    }
    Ok(vmis)
}

/// For the slices of one mirror.
fn decide<'a>(
    slices: &[&'a EndpointSlice],
    candidates: &Candidates,
    config: &LoadBalancer,
) -> Vec<Change<'a>> {
    let endpoint_in = |slice: &EndpointSlice, candidate: &Candidate| {
        endpoint::of(candidate, &slice.address_type, &RemoteVms::default(), config)
    };
    let vm_at = |slice: &EndpointSlice, old: &Endpoint| {
        candidates
            .iter()
            .find(|candidate| endpoint_in(slice, candidate).is_some_and(|new| new.addresses == old.addresses))
    };
    // A slice of an earlier release, or of the Go CCM, names no VMs yet.
    let names_of = |slice: &&'a EndpointSlice| match slices::chosen_vms(slice) {
        Some(names) => names.split(',').collect(),
        None => {
            let ready = slice.endpoints.iter().filter(|old| old.is_ready());
            ready
                .filter_map(|old| Some(vm_at(slice, old)?.vmi.name()))
                .collect()
        }
    };
    let names: Vec<Vec<&str>> = slices.iter().map(names_of).collect();
    let is_chosen = |candidate: &&Candidate| names.iter().any(|names| names.contains(&candidate.vmi.name()));
    let serving = prefer_ready(candidates.iter().filter(is_chosen).collect());

    let mut changes = Vec::new();
    for (slice, names) in slices.iter().zip(&names) {
        let own = serving
            .iter()
            .filter(|candidate| names.contains(&candidate.vmi.name()));
        // A guest agent may have gone quiet before this process could note its address.
        let quiet_hosts: Vec<_> = own
            .clone()
            .filter(|candidate| !reports_an_address(&candidate.vmi))
            .filter_map(|candidate| candidate.vmi.host())
            .collect();
        let is_quiet = |old: &Endpoint| {
            let is_there = old
                .node_name
                .as_deref()
                .is_some_and(|host| quiet_hosts.contains(&host));
            is_there && old.target("Pod").is_none() && vm_at(slice, old).is_none()
        };
        let mut unplaced: BTreeMap<_, _> = own
            .filter_map(|candidate| endpoint_in(slice, candidate))
            .map(|new| (address(&new).to_owned(), new))
            .collect();
        let staying = slice.endpoints.iter().filter_map(|old| {
            let is_finishing = || !old.is_ready() && vm_at(slice, old).is_some_and(|vm| vm.vmi.is_ready());
            unplaced.remove(address(old)).or_else(|| {
                (old.target(REMOTE_KIND).is_some() || is_finishing() || is_quiet(old)).then(|| old.clone())
            })
        });
        let mut endpoints: Vec<_> = staying.collect();
        endpoints.extend(unplaced.into_values());
        if endpoints != slice.endpoints || slices::chosen_vms(slice).is_none() {
            changes.push(Change {
                slice,
                vms: names.join(","),
                endpoints,
            });
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_whose_agent_is_quiet_keeps_its_endpoint_on_its_host() {
        let status = json!({ "phase": "Running", "nodeName": "here", "conditions": [{ "type": "Ready", "status": "True" }] });
        let vmi = serde_json::from_value(json!({ "metadata": { "name": "a" }, "status": status })).unwrap();
        let candidates = Candidates::of(&[], &[Arc::new(vmi)]);
        for (names, host, stays) in [("a", "here", true), ("a", "there", false), ("b", "here", false)] {
            let endpoint = Endpoint::ready([10, 0, 0, 1].into()).on_node(Some(host.into()));
            let slice = json!({ "metadata": { "annotations": { annotation::SLICE_VMS: names } }, "addressType": "IPv4", "endpoints": [endpoint] });
            let slice = serde_json::from_value(slice).unwrap();
            assert_eq!(
                decide(&[&slice], &candidates, &LoadBalancer::default()).is_empty(),
                stays,
                "{names} {host}"
            );
        }
    }

    #[test]
    fn a_slice_keeps_the_vms_that_it_names_wherever_they_are() {
        let vmis = [("a", 1, "True"), ("b", 2, "True"), ("paused", 3, "False"), ("other", 4, "True")].map(|(name, host, ready)| {
            let interfaces = json!([{ "name": "n", "ipAddress": format!("10.0.0.{host}") }]);
            let status = json!({ "phase": "Running", "interfaces": interfaces, "conditions": [{ "type": "Ready", "status": ready }] });
            Arc::new(serde_json::from_value(json!({ "metadata": { "name": name }, "status": status })).unwrap())
        });
        let candidates = Candidates::of(&[], &vmis);
        // A negative number is a terminating endpoint.
        let endpoints = |hosts: &[i8]| -> Vec<Endpoint> {
            let endpoint = |host: &i8| {
                let endpoint = Endpoint::ready([10, 0, 0, host.unsigned_abs()].into());
                if *host < 0 {
                    endpoint.terminating()
                } else {
                    endpoint
                }
            };
            hosts.iter().map(endpoint).collect()
        };
        for (names, before, after) in [
            (Some("b,a"), &[2, 1][..], None),
            (Some("a,b"), &[1, 4], Some(("a,b", &[1, 2][..]))),
            (Some("a,gone"), &[1, 9], Some(("a,gone", &[1]))),
            (Some("a,paused"), &[1, 3], Some(("a,paused", &[1]))),
            (Some("paused"), &[3], None),
            (Some("a"), &[1, -2, -9], Some(("a", &[1, -2]))),
            (Some(""), &[], None),
            (None, &[1, 9], Some(("a", &[1]))),
        ] {
            let annotations = names.map(|names| json!({ annotation::SLICE_VMS: names }));
            let slice = json!({ "metadata": { "annotations": annotations }, "addressType": "IPv4", "endpoints": endpoints(before) });
            let slice = serde_json::from_value(slice).unwrap();
            let change = decide(&[&slice], &candidates, &LoadBalancer::default()).pop();
            assert_eq!(
                change.map(|change| (change.vms, change.endpoints)),
                after.map(|(names, hosts)| (names.into(), endpoints(hosts))),
                "{names:?}"
            );
        }
    }
}
