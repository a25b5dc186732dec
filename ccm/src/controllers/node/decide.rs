//! What to do for a tenant's Node, from what was observed. No I/O.

use std::sync::Arc;

use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_api::node::{Node, NodeSpecPatch};
use capkv_runtime::client::{Error, Patch};
use k8s_openapi::api::core::v1::{NodeAddress, Taint};

use super::addresses::{self, Step, UNINITIALIZED};
use super::host_id::HostId;
use super::labels::{self, Host};
use crate::infra::instance::NoMatch;
use crate::reason::Reason;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

pub struct Facts<'a> {
    pub cluster: &'a str,
    pub node: Arc<Node>,
    /// `None` if Nodes are not ours to initialise.
    pub instance: Option<Result<Instance, NoMatch>>,
    /// `None` if Nodes' lives are not ours to follow, or this one's provider ID names no VM. Only that is sure
    /// enough a link to act on.
    pub vm: Option<Vm>,
}

pub struct Instance {
    pub vmi: Arc<VirtualMachineInstance>,
    /// `None` where the mirrors are.
    pub domain: Option<String>,
    /// The operator wants labels to follow the VM.
    pub syncs_labels: bool,
    /// The tenant's role allows that.
    pub sets_addresses: bool,
    /// Read only if [`needs_host`].
    pub host: Host,
    pub host_id: HostId,
}

/// What is known of the VM that a Node names.
#[derive(Clone, Debug, PartialEq)]
pub enum Vm {
    /// It runs, or its Node is Ready and so it was not looked for.
    Running,
    Stopped,
    /// Every infra cluster that can be asked has said, live, that it does not exist.
    Absent {
        /// This process has seen it.
        was_seen: bool,
        /// The Node's own failure domain has other VMs of the cluster.
        has_neighbours: bool,
        has_unusable_domain: bool,
    },
    Unknown(Error),
}

#[derive(Debug, PartialEq)]
#[cfg_attr(test, derive(strum::IntoStaticStr, strum::VariantNames))]
pub enum Action {
    SetAddresses(Vec<NodeAddress>),
    /// Notes on the Node which of its VM's addresses it was last given.
    RecordAddresses(Patch),
    /// One patch sets the provider ID and labels and lifts the taint, so no Pod sees the Node half done.
    Initialize(Patch<NodeSpecPatch>),
    SetLabels(Patch),
    /// Adds or removes the shutdown taint.
    SetTaints(Vec<Taint>),
    DeleteNode,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub action: Option<Action>,
    pub warnings: Vec<(Reason, String)>,
    /// Why it is not known whether the VM is gone.
    pub failure: Option<Error>,
}

pub fn decide(facts: &Facts) -> Plan {
    let node = facts.node.as_ref();
    let mut plan = Plan::default();
    match &facts.instance {
        None => {}
        Some(Err(NoMatch::Missing)) if !node.has_taint(UNINITIALIZED) => {}
        Some(Err(cause)) => plan
            .warnings
            .push((Reason::InstanceNotFound, explain(cause, facts.cluster))),
        Some(Ok(instance)) => plan.action = describe(node, instance, &mut plan.warnings),
    }
    if plan.action.is_none()
        && let Some(vm) = &facts.vm
    {
        match follow(node, vm) {
            Ok(action) => plan.action = action,
            Err(error) => plan.failure = Some(error),
        }
    }
    plan
}

/// Whether the next action takes the labels of the VM's host.
pub fn needs_host(node: &Node, instance: &Instance) -> bool {
    match addresses::decide(node, &instance.vmi, instance.sets_addresses) {
        Step::Initialize => true,
        Step::Nothing | Step::WaitForAddress(_) => has_stale_labels(node, instance),
        Step::SetAddresses(_) | Step::RecordAddresses(_) => false,
    }
}

fn has_stale_labels(node: &Node, instance: &Instance) -> bool {
    instance.syncs_labels && instance.vmi.is_running() && labels::are_stale(node, &instance.vmi)
}

/// Gives the Node its VM's addresses, provider ID and labels.
fn describe(node: &Node, instance: &Instance, warnings: &mut Vec<(Reason, String)>) -> Option<Action> {
    let vmi = instance.vmi.as_ref();
    if instance.host == Host::Forbidden {
        let message = "The CCM may not get infra Nodes, so only a VM's node selector can give its zone and \
                       region. Allow that, or set instancesV2.zoneAndRegionEnabled to false";
        warnings.push((Reason::ZoneUnknown, message.into()));
    }
    if instance.host_id == HostId::NoKey {
        let message = "The CCM's infra credentials have no account, so Nodes get no host ID until \
                       instancesV2.hostIDKey is set";
        warnings.push((Reason::HostIDUnknown, message.into()));
    }
    let all_labels = || instance.host_id.apply(node, labels::from_vm(vmi, &instance.host));
    match addresses::decide(node, vmi, instance.sets_addresses) {
        Step::SetAddresses(addresses) => return Some(Action::SetAddresses(addresses)),
        Step::RecordAddresses(record) => {
            let patch = Patch::new().annotation(annotation::VM_ADDRESSES, record.as_str());
            return Some(Action::RecordAddresses(
                patch.annotation(annotation::FAILURE_DOMAIN, instance.domain.as_deref()),
            ));
        }
        Step::Initialize => {
            let spec = NodeSpecPatch {
                provider_id: Some(names::provider_id(vmi.name())),
                taints: Some(taints_without(node, UNINITIALIZED)),
                unschedulable: None,
            };
            return Some(Action::Initialize(all_labels().spec(spec)));
        }
        Step::WaitForAddress(ip) if vmi.is_running() => {
            let message = format!("The kubelet was given the address {ip}, which its VM does not report");
            warnings.push((Reason::NodeIPNotFound, message));
        }
        Step::WaitForAddress(_) | Step::Nothing => {}
    }
    if has_stale_labels(node, instance) {
        return Some(Action::SetLabels(all_labels()));
    }
    if instance.host_id.differs(node) {
        return Some(Action::SetLabels(instance.host_id.apply(node, Patch::new())));
    }
    labels::from_twins(node).map(Action::SetLabels)
}

/// Taints the Node of a stopped VM, and deletes that of a VM which is gone.
fn follow(node: &Node, vm: &Vm) -> Result<Option<Action>, Error> {
    if node.is_ready() {
        return Ok(node
            .has_taint(SHUTDOWN)
            .then(|| Action::SetTaints(taints_without(node, SHUTDOWN))));
    }
    Ok(match *vm {
        Vm::Stopped if !node.has_taint(SHUTDOWN) => {
            let mut taints = taints_without(node, SHUTDOWN);
            taints.push(Taint {
                key: SHUTDOWN.into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
            Some(Action::SetTaints(taints))
        }
        Vm::Running | Vm::Stopped => None,
        Vm::Absent {
            was_seen,
            has_neighbours,
            has_unusable_domain,
        } => {
            // A VM in a cluster that we were not told of seems gone too, and with the wrong namespace all do.
            let was_here = has_neighbours && node.annotation(annotation::VM_ADDRESSES).is_some();
            ((was_seen || was_here) && !has_unusable_domain).then_some(Action::DeleteNode)
        }
        Vm::Unknown(ref error) => return Err(error.clone()),
    })
}

fn taints_without(node: &Node, key: &str) -> Vec<Taint> {
    node.spec
        .taints
        .iter()
        .flatten()
        .filter(|taint| taint.key != key)
        .cloned()
        .collect()
}

fn explain(cause: &NoMatch, cluster: &str) -> String {
    match cause {
        NoMatch::Missing => format!("No running VM of cluster {cluster} matches this Node"),
        NoMatch::Ambiguous => {
            "Several VMs have this Node's hostname or system UUID; give each its own".into()
        }
        NoMatch::ForeignProviderId => "This Node's provider ID does not name a KubeVirt VM".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::{RngSeed, TestRunner};
    use serde_json::json;
    use strum::VariantNames;

    use super::*;

    fn vms() -> impl Strategy<Value = Vm> {
        let absent =
            any::<[bool; 3]>().prop_map(|[was_seen, has_neighbours, has_unusable_domain]| Vm::Absent {
                was_seen,
                has_neighbours,
                has_unusable_domain,
            });
        prop_oneof![
            Just(Vm::Running),
            Just(Vm::Stopped),
            Just(Vm::Unknown(Error::other(""))),
            absent
        ]
    }

    #[test]
    fn no_state_deletes_the_node_of_a_vm_that_may_exist_or_drops_a_foreign_taint() {
        let config = ProptestConfig {
            cases: 5_000,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        };
        let kinds = RefCell::new(BTreeSet::<&str>::new());
        let check = |(flags, vm): ([bool; 8], Option<Vm>)| {
            let [
                is_ready,
                is_new,
                is_shut_down,
                has_address,
                is_recorded,
                has_old_label,
                has_instance,
                runs,
            ] = flags;
            let taints = [
                Some("theirs"),
                is_new.then_some(UNINITIALIZED),
                is_shut_down.then_some(SHUTDOWN),
            ];
            let taints: Vec<_> = taints
                .iter()
                .flatten()
                .map(|key| json!({ "key": key, "effect": "NoSchedule" }))
                .collect();
            let node = json!({
                "metadata": {
                    "annotations": is_recorded.then(|| json!({ annotation::VM_ADDRESSES: "10.0.0.1" })),
                    "labels": has_old_label.then(|| json!({ "beta.kubernetes.io/instance-type": "small" })),
                },
                "spec": { "taints": taints },
                "status": {
                    "conditions": [{ "type": "Ready", "status": if is_ready { "True" } else { "Unknown" } }],
                    "addresses": Vec::from_iter(has_address.then(|| json!({ "type": "InternalIP", "address": "10.0.0.1" }))),
                },
            });
            let interfaces = json!([{ "name": "default", "ipAddress": "10.0.0.1" }]);
            let vmi = json!({ "status": { "phase": if runs { "Running" } else { "Scheduled" }, "interfaces": interfaces } });
            let vmi = Arc::new(serde_json::from_value(vmi).unwrap());
            let instance = Instance {
                vmi,
                domain: None,
                syncs_labels: true,
                sets_addresses: true,
                host: Host::NotWanted,
                host_id: HostId::NotWanted,
            };
            let node = Arc::new(serde_json::from_value(node).unwrap());
            let reads_host = has_instance && needs_host(&node, &instance);
            let instance = Some(has_instance.then_some(instance).ok_or(NoMatch::Missing));
            let Some(action) = decide(&Facts {
                cluster: "c",
                node,
                instance,
                vm: vm.clone(),
            })
            .action
            else {
                return Ok(());
            };

            kinds.borrow_mut().insert((&action).into());
            let is_right = match &action {
                Action::SetAddresses(_) => has_instance && !has_address,
                Action::RecordAddresses(_) => has_instance && has_address,
                Action::Initialize(patch) => {
                    let kept = json!(patch)["spec"]["taints"].as_array().map(Vec::len);
                    is_new
                        && runs
                        && has_address
                        && is_recorded
                        && reads_host
                        && kept == Some(taints.len() - 1)
                }
                Action::SetLabels(_) => has_instance && has_old_label && reads_host == runs,
                Action::SetTaints(new) => {
                    let is_added = new.iter().any(|taint| taint.key == SHUTDOWN);
                    let is_due = if is_added {
                        !is_ready && vm == Some(Vm::Stopped)
                    } else {
                        is_ready
                    };
                    is_due && is_added != is_shut_down && new.len().abs_diff(taints.len()) == 1
                }
                Action::DeleteNode => match vm {
                    Some(Vm::Absent {
                        was_seen,
                        has_neighbours,
                        has_unusable_domain: false,
                    }) => !is_ready && (was_seen || (has_neighbours && is_recorded)),
                    _ => false,
                },
            };
            prop_assert!(is_right, "{action:?}");
            Ok(())
        };
        TestRunner::new(config)
            .run(&(any::<[bool; 8]>(), proptest::option::of(vms())), check)
            .unwrap();
        assert_eq!(kinds.take(), Action::VARIANTS.iter().copied().collect());
    }
}
