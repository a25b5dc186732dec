//! The branches from Machine to VM, host and Node. No I/O.

use capkv_api::addresses::node_addresses;
use capkv_api::condition::{self, READY};
use capkv_api::kubevirt::{Condition, VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{self, OUT_OF_SERVICE_TAINT, label};
use capkv_runtime::client::Key;
use k8s_openapi::api::core::v1::Node;

use super::line::{Line, State};
use super::reported::as_reported;
use crate::read::inventory::find;
use crate::read::kinds::{Cluster, KubevirtMachine, Machine};
use crate::read::reader::known;
use crate::read::survey::{InfraSnapshot, Survey, owns};

pub const VM: &str = "VirtualMachine";
pub const HOST: &str = "Host";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The control plane comes first.
pub fn lines(survey: &Survey, cluster: &Cluster) -> Vec<Line> {
    let inventory = &survey.inventory;
    let mut owners: Vec<_> = inventory.machines.iter().collect();
    owners.sort_by_key(|owner| (!is_control_plane(owner), owner.name()));
    let owned = owners.into_iter().map(|owner| {
        let role = if is_control_plane(owner) {
            "control plane"
        } else {
            "worker"
        };
        let line = Line::new("Machine", owner.name()).showing([role]);
        let reference = &owner.spec.infrastructure_ref;
        let line = match find(&inventory.kubevirt_machines, owner.ns(), &reference.name) {
            _ if reference.kind != "KubevirtMachine" => reported_machine(owner, line)
                .showing([format!("a {}", reference.kind)])
                .above([reported_node(Some(owner), owner.name(), "")]),
            Some(machine) => branch(survey, cluster, machine, line),
            None => line
                .not_ready(
                    "NotFound",
                    format!("KubevirtMachine {} does not exist", reference.name),
                )
                .next("If that lasts, delete the Machine to replace it"),
        };
        match owner
            .status
            .iter()
            .find_map(|status| condition::find(&status.conditions, "Deleting"))
        {
            _ if !owner.is_deleting() => line,
            progress => line.not_ready(
                "Deleting",
                progress
                    .and_then(|condition| condition.message.as_deref())
                    .unwrap_or_default(),
            ),
        }
    });
    let unowned = inventory
        .kubevirt_machines
        .iter()
        .filter(|machine| inventory.owner(machine).is_none());
    owned
        .chain(unowned.map(|machine| {
            branch(
                survey,
                cluster,
                machine,
                Line::new("KubevirtMachine", machine.name()),
            )
        }))
        .collect()
}

pub fn is_control_plane(owner: &Machine) -> bool {
    owner.label(label::CONTROL_PLANE).is_some()
}

fn branch(survey: &Survey, cluster: &Cluster, machine: &KubevirtMachine, line: Line) -> Line {
    let domain = survey
        .inventory
        .domain(machine)
        .map(|domain| format!("failure domain {}", domain.name));
    let line = as_reported(line, machine.status.as_ref()).showing(domain);
    let place = survey.machine_place(machine);
    let site = survey.site(&place);
    let vmi = site
        .iter()
        .find_map(|infra| find(known(&infra.vmis), &place.namespace, machine.name()));
    let vmi = vmi.filter(|vmi| owns(machine, *vmi));
    let stored = site
        .iter()
        .find_map(|infra| find(known(&infra.vms), &place.namespace, machine.name()));
    let hostname = vmi
        .map(|vmi| vmi.hostname())
        .or(stored.filter(|vm| owns(machine, *vm)).map(|vm| vm.hostname()));

    let vm = Line::new(VM, Key::new(&place.namespace, machine.name()));
    let vm = match &site {
        Ok(site) => vm_line(vm, site, &place.namespace, machine, vmi),
        Err(obstacle) => vm.behind(obstacle),
    };
    let has_come_up = line.state == State::Ready || machine.spec.provider_id.is_some();
    // The machine's own condition says why there is no VM yet.
    if vm.reason == "NotFound" && !has_come_up {
        return line;
    }
    let host = site.iter().find_map(|site| host_line(site, vmi?));
    let server = site
        .ok()
        .filter(|_| place.secret.is_some())
        .map(|site| format!("in {}", site.server));
    let node =
        (has_come_up || vm.state == State::Ready).then(|| node_line(survey, cluster, machine, hostname));
    line.above([vm.showing(server).above(host).above(node)])
}

fn host_line(site: &InfraSnapshot, vmi: &VirtualMachineInstance) -> Option<Line> {
    let name = vmi.host()?;
    let line = Line::new(HOST, name).showing(vmi.host_to_leave().map(|_| "being drained"));
    let node = match site.hosts.get(name) {
        Some(Ok(Some(node))) => node,
        Some(Ok(None)) => {
            return Some(line.not_ready("NotFound", "The infra cluster has no Node of this name"));
        }
        Some(Err(error)) if !error.is_forbidden() => return Some(line.unreadable(error)),
        Some(Err(_)) | None => return Some(line.unknown("NotRead", "")),
    };
    let ready = node
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .flatten()
        .find(|condition| condition.type_ == READY);
    let ready = ready.cloned().unwrap_or_default();
    if ready.status == "True" {
        return Some(line);
    }
    Some(line.not_ready(&ready.reason.unwrap_or_default(), ready.message.unwrap_or_default()).next(format!(
        "Bring it back. If it is lost, make sure that it is off, then delete its Node or give it the taint \
         {OUT_OF_SERVICE_TAINT}"
    )))
}

fn vm_line(
    line: Line,
    site: &InfraSnapshot,
    namespace: &str,
    machine: &KubevirtMachine,
    vmi: Option<&VirtualMachineInstance>,
) -> Line {
    let vms = match &site.vms {
        Ok(vms) => vms,
        Err(error) => return line.unreadable(error),
    };
    match (
        find(vms, namespace, machine.name()).filter(|vm| owns(machine, *vm)),
        site.other_cluster(machine),
    ) {
        (Some(vm), _) => {
            let addresses = vmi
                .into_iter()
                .flat_map(|vmi| node_addresses(vmi, None))
                .map(|(_, ip)| ip);
            let line = vm_state(line, vm).showing(addresses);
            match (vm.label(label::DESTINATION), &site.vmis) {
                (Some(destination), _) => line.showing([format!("delivered to {destination}")]),
                (None, Err(error)) => line.saying(format!("Cannot read its instance: {error}")),
                (None, Ok(_)) => line,
            }
        }
        (None, Some(other)) => line
            .unknown(
                "InfraClusterChanged",
                format!("It was made in infra cluster {other}, which this is not"),
            )
            .next("Point infraClusterSecretRef at that cluster"),
        (None, None) => line.not_ready("NotFound", "No VM of this name has the machine's labels"),
    }
}

fn vm_state(line: Line, vm: &VirtualMachine) -> Line {
    let state = vm.state();
    let is_ready = vm.is_ready() || vm.condition(READY).is_some_and(Condition::is_true);
    if is_ready && !vm.is_deleting() {
        return line.showing([state]);
    }
    let line = line.not_ready(state, "");
    if vm.waits_to_be_started() {
        return line.next(format!(
            "Run `virtctl start -n {} {}` in its cluster",
            vm.ns(),
            vm.name()
        ));
    }
    line
}

fn node_line(survey: &Survey, cluster: &Cluster, machine: &KubevirtMachine, hostname: Option<&str>) -> Line {
    let expected = hostname.unwrap_or(machine.name());
    let Some(nodes) = survey
        .tenant(cluster)
        .ok()
        .and_then(|tenant| tenant.nodes.as_ref().ok())
    else {
        return reported_node(
            survey.inventory.owner(machine),
            expected,
            "The tenant cannot be read; see below",
        );
    };
    let id = names::provider_id(machine.name());
    let by_id = nodes.iter().find(|node| provider_id(node) == Some(&id));
    let by_name = |name| find(nodes, "", name);
    let Some(node) = by_id
        .or_else(|| by_name(machine.name()))
        .or_else(|| by_name(expected))
    else {
        return Line::new("Node", expected).not_ready("NotRegistered", "Its kubelet has not joined").next(
            "If that lasts, read the guest's cloud-init and kubelet logs, and check its route to the endpoint",
        );
    };
    let (spec, status) = (
        node.spec.clone().unwrap_or_default(),
        node.status.clone().unwrap_or_default(),
    );
    let line = Line::new("Node", node.name())
        .showing(status.node_info.map(|info| info.kubelet_version))
        .showing((spec.unschedulable == Some(true)).then_some("cordoned"));
    let ready = status
        .conditions
        .into_iter()
        .flatten()
        .find(|condition| condition.type_ == "Ready")
        .unwrap_or_default();
    let message = ready.message.unwrap_or_default();
    if let Some(other) = provider_id(node).filter(|other| *other != id) {
        let cause = format!("Its provider ID is {other}, not {id}");
        let step = if node.name() != machine.name() && names::vm_of_provider_id(other).is_some() {
            "Another VM has this one's hostname. Delete the Machine to replace it"
        } else {
            "Remove --provider-id from the kubelet's flags"
        };
        line.not_ready("ForeignProviderID", cause).next(step)
    } else if ready.status != "True" {
        let step = if message.contains("NetworkPluginNotReady") {
            "Install a network plugin in the tenant"
        } else {
            "Check the kubelet in the guest"
        };
        line.not_ready(&ready.reason.unwrap_or_default(), message)
            .next(step)
    } else if spec
        .taints
        .iter()
        .flatten()
        .any(|taint| taint.key == UNINITIALIZED)
    {
        line.not_ready("Uninitialized", "It waits for a cloud controller manager")
            .next("Check that this cluster's CCM runs")
    } else {
        line
    }
}

/// Another provider's machine, of which only Cluster API's verdict can be read.
fn reported_machine(owner: &Machine, line: Line) -> Line {
    match owner
        .status
        .iter()
        .find_map(|status| condition::find(&status.conditions, READY))
    {
        Some(ready) => line.judged_by(ready),
        None => line.unknown("NotReported", "Cluster API has not said whether it is ready"),
    }
}

/// A Node as Cluster API sees it, which may have a route to the tenant where this computer has none.
fn reported_node(owner: Option<&Machine>, name: &str, why_unseen: &str) -> Line {
    let line = Line::new("Node", name);
    match owner.and_then(|owner| condition::find(&owner.status.as_ref()?.conditions, "NodeReady")) {
        Some(ready) => line.judged_by(ready).showing(["according to Cluster API"]),
        None => line.unknown("", why_unseen),
    }
}

pub fn provider_id(node: &Node) -> Option<&str> {
    node.spec
        .as_ref()
        .and_then(|spec| spec.provider_id.as_deref())
        .filter(|id| !id.is_empty())
}
