//! Which NetworkPolicies to write or delete, and what the condition Isolated says. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::addresses::backend_ip;
use capkv_api::capi::Cluster;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::isolation::Isolation;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Key, Patch};
use capkv_runtime::controller::actions::Outcome;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use kube::core::ObjectMeta;

use super::place::{self, Place};
use super::rules::{self, Inputs};
use crate::connections::placement::{Placement, is_abandoned, with_abandon_hint};
use crate::status::{Blocked, Reason, Verdict};
use crate::vm::network_policy;

#[derive(Debug)]
pub struct Facts {
    /// The Cluster's, which may be gone.
    pub cluster: Key,
    /// Those that have the cluster's VMs or are to, and those that are recorded.
    pub sites: Vec<Site>,
    pub mirrors: Vec<Arc<Service>>,
    /// The provider's, if some machine has the ssh check.
    pub ssh_from_namespace: Option<String>,
    /// KubeStellar takes some VMs to clusters that cannot be reached from here.
    pub has_delivered_vms: bool,
    pub backend_cidrs: Vec<IpNet>,
}

#[derive(Debug)]
pub struct Site {
    pub place: Place,
    pub is_wanted: bool,
    pub seen: Result<Seen, Blocked>,
}

#[derive(Debug)]
pub struct Seen {
    pub placement: Placement,
    /// Whatever has the name and the labels of a capkv policy, even another cluster's.
    pub policy: Option<Arc<NetworkPolicy>>,
    /// The cluster's, if they can be seen.
    pub instances: Option<Vec<Arc<VirtualMachineInstance>>>,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    RecordPlaces(Patch),
    Create(&'a Place, Box<NetworkPolicy>),
    Update(&'a Place, &'a NetworkPolicy, Box<NetworkPolicySpec>),
    Delete(&'a Place, &'a NetworkPolicy),
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    /// None needs another.
    pub actions: Vec<Action<'a>>,
    /// `None` while there is nothing to tell.
    pub verdict: Option<Verdict>,
    /// What is told in Events only.
    pub notices: Vec<Verdict>,
    /// What is told if the cluster goes now, of the policies that still have VMs.
    pub still_needed: Vec<Verdict>,
    /// A policy that is no longer wanted may still exist.
    pub is_removing: bool,
    pub outcome: Outcome,
}

impl Plan<'_> {
    fn block(&mut self, blocked: &Blocked) {
        self.verdict = self.verdict.take().or(blocked.verdict().cloned());
        self.outcome = self.outcome.max(blocked.outcome());
    }
}

pub fn decide<'a>(
    object: &KubevirtCluster,
    cluster: Option<&Cluster>,
    api_service: Option<&Service>,
    facts: &'a Facts,
) -> Plan<'a> {
    let mut plan = Plan::default();
    let (recorded, mut places) = (place::recorded(object), BTreeSet::new());
    for site in &facts.sites {
        // No policy can be made where none can be read, and a record of such a place would hold up the deletion.
        let may_have_policy = site.seen.is_ok() || recorded.contains(&site.place);
        if may_have_policy && (site.is_wanted || !is_cleared(object, site, facts, &mut plan)) {
            places.insert(site.place.clone());
        }
    }
    if places != recorded {
        plan.actions = vec![Action::RecordPlaces(place::record(&places))];
        plan.is_removing = true;
        return plan;
    }
    if object.is_deleting() {
        let left = |site: &Site| format!("Left the NetworkPolicy in {}, which still has VMs", site.place);
        let notices = wanted(facts).map(|site| Verdict::problem(Reason::NetworkPolicyLeft, left(site)));
        plan.still_needed.extend(notices);
    } else if let (Some(isolation), Some(cluster)) = (&object.spec.isolation, cluster) {
        let mut is_known = true;
        for site in wanted(facts) {
            let written = site.seen.as_ref().map_err(Clone::clone).and_then(|seen| {
                let inputs = inputs(object, cluster, api_service, seen, facts);
                write(isolation, &inputs, &site.place, seen, &facts.cluster)
            });
            is_known &= written != Err(Blocked::Loading);
            match written {
                Ok(action) => plan.actions.extend(action),
                Err(blocked) => plan.block(&blocked),
            }
        }
        if is_known && plan.verdict.is_none() {
            plan.verdict = Some(coverage(object, api_service, facts));
        }
    }
    plan
}

fn wanted(facts: &Facts) -> impl Iterator<Item = &Site> {
    facts.sites.iter().filter(|site| site.is_wanted)
}

/// Whether a place that needs no policy can be forgotten. If not, `plan` gets what leads there.
fn is_cleared<'a>(object: &KubevirtCluster, site: &'a Site, facts: &Facts, plan: &mut Plan<'a>) -> bool {
    let seen = match &site.seen {
        Ok(seen) => seen,
        Err(blocked) => {
            // A failure domain's Secret is free to go with its last machine, and nothing would bring it back.
            let lacks_credentials = |verdict: &Verdict| verdict.reason == Reason::InvalidInfraCredentials;
            if blocked
                .verdict()
                .is_some_and(|verdict| lacks_credentials(verdict) || is_abandoned(object))
            {
                let message = format!("Cannot reach {}, so its NetworkPolicy is left", site.place);
                plan.notices
                    .push(Verdict::problem(Reason::NetworkPolicyLeft, message));
                return true;
            }
            plan.block(&with_abandon_hint(blocked.clone()));
            plan.is_removing = true;
            return false;
        }
    };
    let ours = seen
        .policy
        .as_deref()
        .filter(|policy| network_policy::is_of(policy, &facts.cluster));
    let Some(policy) = ours else { return true };
    // Two Secrets may lead to one namespace, and the VMs of the other still need its policy.
    let mut namesakes = wanted(facts).filter(|other| other.place.namespace == site.place.namespace);
    match namesakes.find(|other| {
        !other
            .seen
            .as_ref()
            .is_ok_and(|other| !is_same_cluster(other, seen))
    }) {
        Some(other) if other.seen.is_ok() => return true,
        Some(_) => {}
        None => plan.actions.push(Action::Delete(&site.place, policy)),
    }
    plan.is_removing = true;
    false
}

fn is_same_cluster(first: &Seen, second: &Seen) -> bool {
    first.placement.cluster == second.placement.cluster
}

fn inputs<'a>(
    object: &'a KubevirtCluster,
    cluster: &'a Cluster,
    api_service: Option<&'a Service>,
    here: &'a Seen,
    facts: &'a Facts,
) -> Inputs<'a> {
    let mut inputs = Inputs {
        object,
        cluster,
        api_service,
        mirrors: &facts.mirrors,
        is_management_cluster: false,
        ssh_from_namespace: facts.ssh_from_namespace.as_deref(),
        other_namespaces: BTreeSet::new(),
        remote_vms: BTreeSet::new(),
    };
    for site in wanted(facts) {
        match &site.seen {
            Ok(seen) if is_same_cluster(seen, here) => {
                inputs.is_management_cluster |= site.place.secret.is_none();
                inputs.other_namespaces.insert(&site.place.namespace);
            }
            Ok(Seen {
                instances: Some(instances),
                ..
            }) => inputs.remote_vms.extend(addresses(instances, facts)),
            // VMs go on running while their API server is down.
            _ => {
                let stored = here.policy.iter().flat_map(|policy| &policy.spec);
                inputs.remote_vms.extend(stored.flat_map(rules::remote_vms));
            }
        }
    }
    inputs.other_namespaces.remove(here.placement.namespace.as_str());
    inputs
}

/// Only a guest's word for an address must be inside the operator's ranges. Whoever chose the infra cluster could
/// open any address anyway.
fn addresses(instances: &[Arc<VirtualMachineInstance>], facts: &Facts) -> Vec<IpNet> {
    let is_vouched_for = |ip: &std::net::IpAddr| facts.backend_cidrs.iter().any(|range| range.contains(ip));
    let is_believed = true;
    let of = |vmi| [false, true].map(|is_ipv6| backend_ip(vmi, None, is_ipv6, is_believed, is_vouched_for));
    let living = instances.iter().filter(|vmi| !vmi.has_ended());
    living
        .flat_map(|vmi| of(vmi))
        .flatten()
        .map(IpNet::from)
        .collect()
}

fn write<'a>(
    isolation: &Isolation,
    inputs: &Inputs,
    place: &'a Place,
    seen: &'a Seen,
    cluster: &Key,
) -> Result<Option<Action<'a>>, Blocked> {
    let problem = |reason, message: String| Blocked::UntilChange(Verdict::problem(reason, message));
    let spec = rules::spec(isolation, inputs)
        .map_err(|cause| problem(Reason::InvalidIsolation, format!("In spec.isolation, {cause}")))?;
    let key = network_policy::key(cluster, &place.namespace);
    match (seen.policy.as_deref(), &seen.placement.refusal) {
        (Some(other), _) if !network_policy::is_of(other, cluster) => {
            Err(Blocked::UntilChange(name_is_taken(&key)))
        }
        (Some(policy), _) if policy.spec.as_ref() == Some(&spec) => Ok(None),
        (Some(policy), _) => Ok(Some(Action::Update(place, policy, Box::new(spec)))),
        (None, Some(refusal)) => Err(Blocked::UntilChange(refusal.clone())),
        (None, None) => {
            let policy = NetworkPolicy {
                metadata: ObjectMeta {
                    name: Some(key.name),
                    labels: Some(network_policy::labels(cluster)),
                    ..ObjectMeta::default()
                },
                spec: Some(spec),
            };
            Ok(Some(Action::Create(place, Box::new(policy))))
        }
    }
}

pub fn name_is_taken(policy: &Key) -> Verdict {
    let message = format!("NetworkPolicy {policy} exists and is not this cluster's. Remove or rename it");
    Verdict::problem(Reason::NetworkPolicyFailed, message)
}

/// What the policies cannot cover, once they are all in place.
fn coverage(object: &KubevirtCluster, api_service: Option<&Service>, facts: &Facts) -> Verdict {
    let seen = || wanted(facts).flat_map(|site| &site.seen);
    let instances = seen().flat_map(|seen| &seen.instances).flatten();
    let networks = instances.flat_map(|vmi| &vmi.spec.networks);
    let multus: BTreeSet<_> = networks
        .filter(|network| network.multus.is_some())
        .map(|network| network.name.as_str())
        .collect();
    let gap = |message: String| Verdict::problem(Reason::PartlyIsolated, message);
    if !multus.is_empty() {
        let names = Vec::from_iter(multus.into_iter().take(5)).join(", ");
        return gap(format!(
            "A NetworkPolicy does not cover Multus networks. Separate these by other means: {names}"
        ));
    }
    if facts.has_delivered_vms {
        return gap("VMs that KubeStellar delivers get no NetworkPolicy. Make one in their clusters".into());
    }
    if seen().any(|seen| seen.instances.is_none()) {
        let message = "The policy is in place, but the VMs cannot be listed, so their networks are not known";
        return Verdict::unknown(Reason::PartlyIsolated, message);
    }
    let is_a_name = |host: &str| host.parse::<std::net::IpAddr>().is_err();
    let hint = if api_service.is_none() && object.spec.endpoint_host().is_some_and(is_a_name) {
        ". If the API endpoint's name leads into a closed range, open that in spec.isolation.egress"
    } else {
        ""
    };
    let message =
        format!("The NetworkPolicy is in place. It holds only if the infra cluster enforces policies{hint}");
    Verdict::good(Reason::Isolated, message)
}

#[cfg(test)]
mod tests;
