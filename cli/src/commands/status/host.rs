//! `status --host`: what a drain of one host would do to each machine's VM there. No I/O.

use capkv_api::addresses::is_reported;
use capkv_api::control_plane::{Quorum, Signs};
use capkv_api::departure::{Guest, Obstacle, Way, rollout_command};
use capkv_api::kubevirt::{Condition, VirtualMachine, VirtualMachineInstance};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_api::{capi, condition};
use capkv_runtime::client::Key;
use serde::Serialize;

use super::line::Line;
use super::machines::{is_control_plane, provider_id};
use crate::output::{self, harmless, styled};
use crate::read::inventory::find;
use crate::read::kinds::{Cluster, KubevirtMachine, Machine};
use crate::read::reader::known;
use crate::read::survey::{Survey, owns};

#[derive(Debug, Serialize)]
pub struct Report {
    pub host: String,
    /// Whether a drain would end by itself, as far as could be seen.
    pub drainable: bool,
    pub vms: Vec<Forecast>,
    /// The infra clusters that could not be read, and may have VMs on this host too.
    pub unread: Vec<Line>,
}

#[derive(Debug, Serialize)]
pub struct Forecast {
    pub vm: String,
    pub cluster: String,
    pub role: &'static str,
    pub outcome: Outcome,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Outcome {
    Migrated,
    Restarted,
    Replaced,
    /// KubeVirt stops it with no drain of its Node.
    SwitchedOff,
    Blocks,
}

pub fn report(survey: &Survey, host: &str) -> Report {
    let mut vms = Vec::new();
    for machine in &survey.inventory.kubevirt_machines {
        let Some((vm, vmi)) = running(survey, machine).filter(|(_, vmi)| vmi.host() == Some(host)) else {
            continue;
        };
        let name = survey.inventory.cluster_name(machine).unwrap_or_default();
        let cluster = find(&survey.inventory.clusters, machine.ns(), name);
        let is_member = survey.inventory.owner(machine).is_some_and(is_control_plane);
        let (outcome, mut message) = foretell(survey, cluster, machine, (vm, vmi), is_member);
        if let Some(volumes) = unshared_volumes(survey, machine) {
            message += &format!(
                ". It cannot migrate while it has {volumes}, whose infra claim is not ReadWriteMany"
            );
        }
        vms.push(Forecast {
            vm: Key::of(vm).to_string(),
            cluster: Key::new(machine.ns(), name).to_string(),
            role: if is_member { "control plane" } else { "worker" },
            outcome,
            message,
        });
    }
    let mut unread = Vec::new();
    for (place, site) in &survey.sites {
        let line = Line::new("VMs in", place);
        match site
            .as_ref()
            .map(|site| site.vms.as_ref().err().or(site.vmis.as_ref().err()))
        {
            Err(obstacle) => unread.push(line.behind(obstacle)),
            Ok(Some(error)) if !survey.only_delivers(place) => unread.push(line.unreadable(error)),
            Ok(_) => {}
        }
    }
    let drainable = unread.is_empty() && vms.iter().all(|forecast| forecast.outcome != Outcome::Blocks);
    Report {
        host: host.into(),
        drainable,
        vms,
        unread,
    }
}

fn running<'a>(
    survey: &'a Survey,
    machine: &KubevirtMachine,
) -> Option<(&'a VirtualMachine, &'a VirtualMachineInstance)> {
    let place = survey.machine_place(machine);
    let site = survey.site(&place).ok()?;
    let vm = find(known(&site.vms), &place.namespace, machine.name()).filter(|vm| owns(machine, *vm))?;
    Some((
        vm,
        find(known(&site.vmis), &place.namespace, machine.name()).filter(|vmi| !vmi.has_ended())?,
    ))
}

/// Those that the tenant's CSI driver has plugged into the machine's VM.
fn unshared_volumes(survey: &Survey, machine: &KubevirtMachine) -> Option<String> {
    let plugged = survey
        .site(&survey.machine_place(machine))
        .ok()?
        .storage
        .plugged();
    let unshared = plugged.filter(|(vm, volume)| *vm == machine.name() && volume.prevents_migration());
    let names: Vec<_> = unshared.map(|(_, volume)| volume.name.as_str()).collect();
    (!names.is_empty()).then(|| names.join(" or "))
}

fn foretell(
    survey: &Survey,
    cluster: Option<&Cluster>,
    machine: &KubevirtMachine,
    (vm, vmi): (&VirtualMachine, &VirtualMachineInstance),
    is_member: bool,
) -> (Outcome, String) {
    let parent = survey.inventory.parent(machine).map(|parent| &parent.spec);
    let guest = Guest::of(machine, &machine.spec, parent, vm, vmi);
    if vmi.spec.eviction_strategy != "External" {
        return left_to_kubevirt(vmi, guest, is_member);
    }
    let owner = survey.inventory.owner(machine);
    let delete = format!(
        "kubectl delete machine -n {} {}",
        machine.ns(),
        owner.map_or(machine.name(), Meta::name)
    );
    let has_health_check = owner
        .and_then(|owner| condition::find(&owner.status.as_ref()?.conditions, "HealthCheckSucceeded"))
        .is_some();
    if cluster.is_some_and(|cluster| cluster.spec.paused) || capi::is_paused(machine, None) {
        return (
            Outcome::Blocks,
            "The provider leaves it alone while it or its Cluster is paused".into(),
        );
    }
    let way = guest.way_out(is_member.then(|| quorum(survey, cluster, machine)));
    if way == Way::Replace
        && !is_member
        && let Some(cause) = cluster.and_then(|cluster| why_no_worker_may_go(survey, cluster, machine))
    {
        return (
            Outcome::Blocks,
            format!("It must be replaced, which waits while {cause}"),
        );
    }
    let is_under_talos =
        cluster.is_some_and(|cluster| cluster.spec.control_plane_ref.kind == "TalosControlPlane");
    match way {
        Way::Replace if is_member && is_under_talos => (
            Outcome::Blocks,
            format!("It must be replaced, which Talos's provider does not do by itself. Run `{delete}`"),
        ),
        Way::Migrate => (Outcome::Migrated, "Its guest goes on running".into()),
        Way::Replace if has_health_check => (
            Outcome::Replaced,
            "In its turn, Cluster API makes a new Machine for it".into(),
        ),
        Way::Replace if is_member && !guest.may_lose_data => (
            Outcome::Blocks,
            format!("It must be replaced, and has no MachineHealthCheck. Run `{delete}`"),
        ),
        Way::Replace | Way::Restart if !vm.starts_by_itself() => (
            Outcome::Blocks,
            "Its Node is drained. With its runStrategy it then needs `virtctl restart`".into(),
        ),
        Way::Replace => {
            let message = format!(
                "It has no MachineHealthCheck, so its disk is wiped. To replace it instead, run `{delete}`"
            );
            (Outcome::Restarted, message)
        }
        Way::Restart => (
            Outcome::Restarted,
            "In its turn, its Node is drained and it starts on another host".into(),
        ),
        Way::Wait(Obstacle::OnlyMember) => {
            let provider = cluster
                .map(|cluster| cluster.spec.control_plane_ref.clone())
                .unwrap_or_default();
            let rollout = rollout_command(machine.ns(), &provider.kind, &provider.name);
            (
                Outcome::Blocks,
                format!(
                    "It is the only etcd member. Cordon the host, then have it replaced with `{rollout}`"
                ),
            )
        }
        Way::Wait(Obstacle::OthersUnsteady) => (
            Outcome::Blocks,
            "Another etcd member is down, joining or leaving. It waits for that one".into(),
        ),
    }
}

/// What keeps a worker from its turn to be replaced, for however long it lasts.
fn why_no_worker_may_go(survey: &Survey, cluster: &Cluster, machine: &KubevirtMachine) -> Option<String> {
    let is_worker = |owner: &&Machine| {
        owner.ns() == cluster.ns()
            && owner.spec.cluster_name == cluster.name()
            && !is_control_plane(owner)
            && !owner.is_deleting()
    };
    let workers: Vec<_> = survey.inventory.machines.iter().filter(is_worker).collect();
    let desired = cluster
        .status
        .as_ref()
        .map_or(0, |status| status.workers.desired_replicas);
    if workers.len() < desired {
        return Some("the cluster has fewer workers than it should".into());
    }
    let nodes = survey
        .tenant(cluster)
        .ok()
        .and_then(|tenant| tenant.nodes.as_ref().ok());
    workers.into_iter().find_map(|owner| {
        let reference = &owner.spec.infrastructure_ref;
        let id = names::provider_id(&reference.name);
        let is_its_node =
            |node| provider_id(node).map_or(Meta::name(node) == reference.name, |stated| *stated == id);
        if reference.kind != "KubevirtMachine" || reference.name == machine.name() {
            None
        } else if owner.annotation(annotation::REMEDIATE_MACHINE).is_some() {
            Some(format!("{} is yet to be replaced", reference.name))
        } else if nodes.is_some_and(|nodes| !nodes.iter().any(is_its_node)) {
            Some(format!("{} has no Node", reference.name))
        } else {
            None
        }
    })
}

/// The provider has no say under any other eviction strategy.
fn left_to_kubevirt(vmi: &VirtualMachineInstance, guest: Guest, is_member: bool) -> (Outcome, String) {
    let strategy = Some(vmi.spec.eviction_strategy.as_str())
        .filter(|strategy| !strategy.is_empty())
        .unwrap_or("None");
    let can_migrate = vmi.condition("LiveMigratable").is_some_and(Condition::is_true);
    let (outcome, harm) = match (strategy, can_migrate) {
        ("LiveMigrate" | "LiveMigrateIfPossible", true) if is_member && !guest.keeps_address_on_migration => {
            (
                Outcome::Migrated,
                ". That changes the address that etcd is bound to",
            )
        }
        ("LiveMigrate" | "LiveMigrateIfPossible", true) => (Outcome::Migrated, ""),
        ("LiveMigrate", false) => (Outcome::Blocks, ", and it cannot migrate"),
        _ if guest.forgets_on_restart => (Outcome::SwitchedOff, ". Its disk is lost"),
        _ if is_member => (Outcome::SwitchedOff, ", whatever that does to etcd's quorum"),
        _ => (Outcome::SwitchedOff, ""),
    };
    (
        outcome,
        format!("With evictionStrategy {strategy} it is left to KubeVirt{harm}"),
    )
}

/// Where this computer cannot reach the tenant, Cluster API's word on the Nodes stands in.
fn quorum(survey: &Survey, cluster: Option<&Cluster>, machine: &KubevirtMachine) -> Quorum {
    let inventory = &survey.inventory;
    let is_fellow = |owner: &&Machine| {
        is_control_plane(owner)
            && owner.ns() == machine.ns()
            && inventory.cluster_name(machine) == Some(&owner.spec.cluster_name)
    };
    let tenant = cluster.and_then(|cluster| survey.tenant(cluster).ok());
    let (mut members, mut all_signs) = (Vec::new(), Vec::new());
    for owner in inventory.machines.iter().filter(is_fellow) {
        let name = &owner.spec.infrastructure_ref.name;
        let member = find(&inventory.kubevirt_machines, owner.ns(), name);
        let vmi = member
            .and_then(|member| running(survey, member))
            .map(|(_, vmi)| vmi);
        let id = names::provider_id(name);
        let has_ready_node = match tenant.and_then(|tenant| tenant.nodes.as_ref().ok()) {
            Some(nodes) => nodes
                .iter()
                .filter(|node| provider_id(node) == Some(&id))
                .any(|node| {
                    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
                    conditions
                        .any(|condition| condition.type_ == condition::READY && condition.status == "True")
                }),
            None => owner
                .status
                .iter()
                .filter_map(|status| condition::find(&status.conditions, "NodeReady"))
                .any(|ready| ready.status == condition::Truth::True),
        };
        let mut api_servers = tenant.iter().flat_map(|tenant| &tenant.api_servers);
        let is_listed = api_servers.any(|address| vmi.is_some_and(|vmi| is_reported(vmi, *address)));
        let is_up = member.is_some_and(|member| member.status.as_ref().is_some_and(|status| status.ready));
        let is_leaving = owner.is_deleting()
            || owner.annotation(annotation::REMEDIATE_MACHINE).is_some()
            || member.is_some_and(|member| member.label(label::EVACUATING).is_some());
        all_signs.push(Signs {
            is_listed,
            has_ready_node,
        });
        members.push((name.as_str(), is_up, is_leaving));
    }
    let desired = cluster
        .and_then(|cluster| cluster.status.as_ref())
        .map_or(0, |status| status.control_plane.desired_replicas);
    let mut quorum = Quorum {
        members: members.len(),
        desired,
        steady: 0,
        answers: false,
    };
    for ((name, is_up, is_leaving), signs) in members.into_iter().zip(&all_signs) {
        let answers = is_up && signs.answers(&all_signs);
        if name == machine.name() {
            quorum.answers = answers;
        } else if answers && !is_leaving {
            quorum.steady += 1;
        }
    }
    quorum
}

impl Report {
    pub fn draw(&self) -> String {
        let (style, verdict) = match (
            self.drainable,
            self.vms.iter().any(|vm| vm.outcome == Outcome::Blocks),
        ) {
            (_, true) => (output::DOUBTFUL, "A drain would wait"),
            (false, false) => (output::UNKNOWN, "Not all of its VMs could be read"),
            (true, false) if self.vms.is_empty() => {
                (output::UNKNOWN, "No machine's VM runs on a host of this name")
            }
            (true, false) => (output::GOOD, "Nothing blocks a drain"),
        };
        let mut text = format!(
            "Host {}  {}\n",
            styled(output::STRONG, &self.host),
            styled(style, verdict)
        );
        for Forecast {
            vm,
            cluster,
            role,
            outcome,
            message,
        } in &self.vms
        {
            let (style, word) = match outcome {
                Outcome::Migrated => (output::GOOD, "Migrated"),
                Outcome::Restarted => (output::GOOD, "Restarted"),
                Outcome::Replaced => (output::GOOD, "Replaced"),
                Outcome::SwitchedOff => (output::BAD, "Switched off"),
                Outcome::Blocks => (output::DOUBTFUL, "Blocks"),
            };
            let (vm, details) = (
                styled(output::STRONG, vm),
                harmless(&format!("{role} of {cluster}")),
            );
            text += &format!("  VM {vm}  {}  {details}\n", styled(style, word));
            text += &output::paragraph("      ", "      ", &harmless(message));
        }
        self.unread.iter().fold(text, |text, line| text + &line.draw())
    }
}
