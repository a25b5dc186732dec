//! The whole status of a KubevirtMachine. No I/O.

use capkv_api::addresses;
use capkv_api::condition::{self, Condition, READY, Truth};
use capkv_api::kubestellar::presumed_instance;
use capkv_api::kubevirt::VirtualMachineInstance;
use capkv_api::machine::{KubevirtMachine, KubevirtMachineStatus, MachineAddress};
use capkv_api::meta::{Initialization, Meta};
use capkv_api::names;
use capkv_api::node::{Node, NodeStatus};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeAddress;

use crate::status::{Verdict, pause};
use crate::vm::facts::MachineFacts;
use crate::vm::size::{self, RESIZED};
use crate::vm::version::VERSION_MATCHES;

const EVACUATED: &str = "HostEvacuated";
const MEMBER_SAFE: &str = "MemberSafe";
const USER_DATA: &str = "UserDataUpToDate";

/// What the conditions of a machine are to say.
#[derive(Clone, Debug, Default)]
pub struct Findings<'a> {
    /// Without it there is nothing to tell yet, and no status is written.
    pub vm: Option<Verdict>,
    pub bootstrap: Option<Verdict>,
    pub node: Option<&'a Node>,
    /// Without it, the stored verdict on the Node stays.
    pub node_verdict: Option<Verdict>,
    pub evacuation: Option<Verdict>,
    pub resize: Option<Verdict>,
    pub member: Option<Verdict>,
    pub user_data: Option<Verdict>,
    /// While the Node cannot be seen, the stored verdict stays.
    pub version: Option<Verdict>,
}

impl Findings<'_> {
    /// The conditions that are not always there.
    pub fn transient(&self) -> impl Iterator<Item = (&'static str, &Verdict)> {
        [
            (EVACUATED, &self.evacuation),
            (RESIZED, &self.resize),
            (MEMBER_SAFE, &self.member),
            (USER_DATA, &self.user_data),
            (VERSION_MATCHES, &self.version),
        ]
        .into_iter()
        .filter_map(|(kind, verdict)| Some((kind, verdict.as_ref()?)))
    }
}

/// Also returns the verdict on readiness.
pub fn status(
    seen: &MachineFacts,
    found: &Findings,
    now: Timestamp,
) -> Option<(KubevirtMachineStatus, Verdict)> {
    let (vm, bootstrap) = found.vm.as_ref().zip(found.bootstrap.as_ref())?;
    let machine = seen.machine.as_ref();
    let node = found.node_verdict.as_ref();
    let stored = machine.status.clone().unwrap_or_default();
    let ready = Verdict::summary([vm, bootstrap]);
    let conditions = [
        Some(ready.condition(READY)),
        Some(vm.condition("VMProvisioned")),
        Some(bootstrap.condition("BootstrapExecSucceeded")),
        seen.our_vmi().and_then(live_migratable),
        node.map(|node| node.condition("NodeProviderIDSet")),
        Some(pause::condition(false)),
    ];
    let transient = found.transient().map(|(kind, verdict)| verdict.condition(kind));
    let conditions = conditions.into_iter().flatten().chain(transient).collect();
    // A rebooting guest reports no addresses, so an empty list is not news.
    let delivered = seen.our_vm().filter(|_| seen.is_delivered());
    let presumed = delivered.and_then(|vm| presumed_instance(vm, found.node, None));
    let addresses = seen
        .our_vmi()
        .or(presumed.as_ref())
        .and_then(|vmi| reported_addresses(machine, vmi, found.node, stored.addresses.as_deref()));
    let mut passing = vec![EVACUATED, RESIZED, MEMBER_SAFE, USER_DATA];
    passing.extend(found.node.map(|_| VERSION_MATCHES));
    let generation = machine.metadata.generation;
    let status = KubevirtMachineStatus {
        ready: ready.is_good(),
        initialization: machine.is_provisioned().then_some(Initialization {
            provisioned: Some(true),
        }),
        addresses: addresses.or(stored.addresses),
        conditions: condition::merge_transient(&stored.conditions, conditions, &passing, generation, now),
        failure_domain: machine
            .annotation(names::annotation::FAILURE_DOMAIN)
            .map(Into::into),
        resize_limits: size::limits(seen),
        node_updated: node.map(Verdict::is_good).or(stored.node_updated),
        load_balancer_configured: stored.load_balancer_configured,
        failure_reason: stored.failure_reason.filter(|_| !ready.is_good()),
        failure_message: stored.failure_message.filter(|_| !ready.is_good()),
        observed_generation: generation,
    };
    Some((status, ready))
}

/// Whether the new status differs from the stored one in nothing but messages.
pub fn is_progress(machine: &KubevirtMachine, new: &KubevirtMachineStatus) -> bool {
    let wordless = |mut status: KubevirtMachineStatus| {
        status
            .conditions
            .iter_mut()
            .for_each(|condition| condition.message = None);
        status
    };
    machine
        .status
        .clone()
        .is_some_and(|stored| stored != *new && wordless(stored) == wordless(new.clone()))
}

pub fn paused(machine: &KubevirtMachine, now: Timestamp) -> KubevirtMachineStatus {
    let mut status = machine.status.clone().unwrap_or_default();
    status.conditions = condition::merge(
        &status.conditions,
        [pause::condition(true)],
        machine.metadata.generation,
        now,
    );
    status
}

/// While the Node cannot be seen, the address that led before stands in for its kubelet's.
fn reported_addresses(
    machine: &KubevirtMachine,
    vmi: &VirtualMachineInstance,
    node: Option<&Node>,
    stored: Option<&[MachineAddress]>,
) -> Option<Vec<MachineAddress>> {
    let machine_state = stored.map(|stored| {
        let addresses = stored.iter().map(|entry| NodeAddress {
            type_: entry.kind.clone(),
            address: entry.address.clone(),
        });
        Node {
            status: Some(NodeStatus {
                addresses: addresses.collect(),
                ..NodeStatus::default()
            }),
            ..Node::default()
        }
    });
    let entry = |kind: &str, address: String| MachineAddress {
        kind: kind.into(),
        address,
    };
    let ips = addresses::node_addresses(vmi, node.or(machine_state.as_ref()));
    let hostname = vmi
        .spec
        .hostname
        .as_deref()
        .filter(|hostname| !hostname.is_empty())
        .unwrap_or(machine.name());
    (!ips.is_empty()).then(|| {
        std::iter::once(entry("Hostname", hostname.into()))
            .chain(ips.iter().map(|(kind, ip)| entry(kind.as_str(), ip.to_string())))
            .chain([entry("InternalDNS", hostname.into())])
            .collect()
    })
}

fn live_migratable(vmi: &VirtualMachineInstance) -> Option<Condition> {
    const KIND: &str = "VMLiveMigratable";
    let reported = vmi.condition("LiveMigratable")?;
    Some(match reported.reason.as_str() {
        _ if reported.is_true() => Condition::new(KIND, Truth::True, KIND, ""),
        "" => Condition::new(KIND, Truth::False, "NotMigratable", &reported.message),
        reason => Condition::new(KIND, Truth::False, reason, &reported.message),
    })
}
