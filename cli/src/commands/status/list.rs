//! One line for each cluster, with the first thing that is wrong. No I/O.

use capkv_api::capi::is_paused;
use capkv_api::condition::{self, Condition, READY, Truth};
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use k8s_openapi::api::core::v1::Service;
use serde::Serialize;

use super::reported::ASIDES;
use crate::commands::ccm::{self, Ccm, Lease, Trouble};
use crate::output::{self, harmless, styled};
use crate::read::kinds::Status;
use crate::read::overview::{Entry, MachineStatus, Overview};
use crate::read::programs::{Programs, uses_fleet};
use crate::read::survey::ingress;

/// Cluster API's, on a Cluster. They tell of Nodes, which only it and the tenant see.
const OF_CLUSTER_API: [&str; 3] = ["Available", "ControlPlaneMachinesReady", "WorkerMachinesReady"];

#[derive(Debug, Serialize)]
pub struct Report {
    pub clusters: Vec<Row>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    namespace: String,
    name: String,
    version: String,
    machines: Count,
    /// `None` if they could not be read, and likewise below.
    load_balancers: Option<Count>,
    volumes: Option<Count>,
    ccm: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<Problem>,
}

#[derive(Clone, Copy, Debug, Serialize)]
struct Count {
    ready: usize,
    all: usize,
}

#[derive(Debug, Serialize)]
struct Problem {
    /// Such as `Machine demo-md-0-x7k2p`.
    subject: String,
    reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    message: String,
}

impl Count {
    fn of<T>(all: &[T], is_ready: fn(&T) -> bool) -> Self {
        Self {
            ready: all.iter().filter(|one| is_ready(one)).count(),
            all: all.len(),
        }
    }
}

impl Problem {
    fn new(subject: &str, reason: &str, message: &str) -> Self {
        Self {
            subject: subject.into(),
            reason: reason.into(),
            message: message.into(),
        }
    }

    /// The first of these conditions that is there and is not true.
    fn among(subject: &str, status: Option<&Status>, kinds: &[&str]) -> Option<Self> {
        let is_untrue = |condition: &&Condition| condition.status != Truth::True;
        let found = kinds
            .iter()
            .find_map(|kind| condition::find(&status?.conditions, kind).filter(is_untrue))?;
        let [reason, message] =
            [&found.reason, &found.message].map(|text| text.as_deref().unwrap_or_default());
        Some(Self::new(subject, reason, message))
    }
}

pub fn report(overview: &Overview) -> Report {
    Report {
        clusters: overview
            .clusters
            .iter()
            .map(|entry| row(entry, &overview.programs))
            .collect(),
    }
}

fn row(entry: &Entry, programs: &Programs) -> Row {
    let cluster = &entry.cluster;
    let ccm = entry
        .object
        .as_ref()
        .and_then(|object| ccm::judge(cluster, object, programs, Lease::Unseen, &[]));
    Row {
        namespace: cluster.ns().into(),
        name: cluster.name().into(),
        version: entry.version.clone(),
        machines: Count::of(&entry.machines, is_ready),
        load_balancers: entry.mirrors.as_deref().map(|all| Count::of(all, has_address)),
        volumes: entry.volumes.as_deref().map(|all| Count::of(all, is_filled)),
        ccm: match &ccm {
            Some(Ccm { fault: Some(_), .. }) => "down",
            Some(Ccm { deployment: None, .. }) => "?",
            Some(_) if uses_fleet(cluster) => "fleet",
            Some(_) => "running",
            None if programs.ccms.is_err() => "?",
            None => "none",
        },
        problem: first_problem(entry, ccm.unwrap_or_default()),
    }
}

fn is_ready(machine: &MachineStatus) -> bool {
    machine.status.iter().any(|status| status.ready)
}

fn has_address(mirror: &Service) -> bool {
    !ingress(mirror).is_empty()
}

fn is_filled(volume: &DataVolume) -> bool {
    volume.status.iter().any(|status| status.phase == "Succeeded")
}

/// A cause comes before what follows from it.
fn first_problem(entry: &Entry, ccm: Ccm) -> Option<Problem> {
    let cluster = &entry.cluster;
    if cluster.is_deleting() {
        return Some(Problem::new("Cluster", "Deleting", ""));
    }
    if cluster.spec.paused || is_paused(cluster, None) {
        return Some(Problem::new("Cluster", "Paused", ""));
    }
    let Some(object) = &entry.object else {
        return Some(Problem::new("KubevirtCluster", "NotFound", ""));
    };
    let of_object = |kinds: &[&str]| Problem::among("KubevirtCluster", object.status.as_ref(), kinds);
    let subject = |machine: &MachineStatus| format!("Machine {}", machine.name());
    let of_machines = |kinds: &[&str]| {
        let mut machines = entry.machines.iter();
        machines.find_map(|machine| Problem::among(&subject(machine), machine.status.as_ref(), kinds))
    };
    let of_ccm = |trouble: &Trouble| Problem::new("CCM", trouble.reason, &trouble.message);
    let unreported = || {
        let machine = entry.machines.iter().find(|machine| !is_ready(machine))?;
        Some(Problem::new(&subject(machine), "NotReported", ""))
    };
    of_object(&[READY])
        .or_else(|| ccm.fault.as_ref().map(of_ccm))
        .or_else(|| of_machines(&[READY]))
        .or_else(unreported)
        .or_else(|| of_machines(&["NodeProviderIDSet"]))
        .or_else(|| of_machines(&ASIDES))
        .or_else(|| Problem::among("Cluster", cluster.status.as_ref(), &OF_CLUSTER_API))
        .or_else(|| in_infra(entry))
        .or_else(|| of_object(&ASIDES))
        .or_else(|| ccm.warnings.first().map(of_ccm))
}

fn in_infra(entry: &Entry) -> Option<Problem> {
    if let Some(mirror) = entry.mirrors.iter().flatten().find(|mirror| !has_address(mirror)) {
        let source = [label::TENANT_SERVICE_NAMESPACE, label::TENANT_SERVICE_NAME]
            .map(|key| mirror.label(key).unwrap_or("?"));
        return Some(Problem::new(
            &format!("Service {}", source.join("/")),
            "NoAddress",
            "",
        ));
    }
    let volume = entry.volumes.iter().flatten().find(|volume| !is_filled(volume))?;
    let phase = volume
        .status
        .as_ref()
        .map(|status| status.phase.as_str())
        .filter(|phase| !phase.is_empty());
    Some(Problem::new(
        &format!("Volume {}", volume.name()),
        phase.unwrap_or("Pending"),
        "",
    ))
}

impl Report {
    pub fn draw(&self) -> String {
        let count =
            |count: Option<Count>| count.map_or("?".into(), |Count { ready, all }| format!("{ready}/{all}"));
        let cells = |row: &Row| {
            let problem = row
                .problem
                .as_ref()
                .map(|problem| format!("{}: {}", problem.subject, problem.reason));
            [
                harmless(&row.namespace),
                harmless(&row.name),
                harmless(if row.version.is_empty() { "?" } else { &row.version }),
                count(Some(row.machines)),
                count(row.load_balancers),
                count(row.volumes),
                row.ccm.into(),
                problem
                    .map(|problem| styled(output::DOUBTFUL, &problem))
                    .unwrap_or_default(),
            ]
        };
        output::table(
            [
                "NAMESPACE",
                "NAME",
                "VERSION",
                "MACHINES",
                "LOAD BALANCERS",
                "VOLUMES",
                "CCM",
                "PROBLEM",
            ],
            &self.clusters.iter().map(cells).collect::<Vec<_>>(),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::read::kinds::object;
    use crate::read::survey::tests::conditions;

    fn machine(kind: &str, reason: &str) -> MachineStatus {
        let mut status = conditions(kind, "False", reason);
        status["ready"] = json!(kind != READY);
        object("n/m", json!({ "status": status }))
    }

    #[test]
    fn the_first_cause_is_shown_until_it_is_mended() {
        let mut entry = Entry {
            cluster: object(
                "n/c",
                json!({ "spec": { "paused": true }, "status": conditions("Available", "False", "NotAvailable") }),
            ),
            object: Some(object(
                "n/c",
                json!({ "status": conditions(READY, "False", "WaitingForLoadBalancer") }),
            )),
            version: "v1.34.3".into(),
            machines: vec![
                machine("HostEvacuated", "EvacuationBlocked"),
                machine("NodeProviderIDSet", "WaitingForNode"),
                machine(READY, "DVPending"),
            ],
            mirrors: Some(vec![object("n/a1", json!({}))]),
            volumes: Some(vec![object("n/pvc-1", json!({}))]),
        };
        let spread = |entry: &mut Entry| {
            entry.object = Some(object(
                "n/c",
                json!({ "status": conditions("ControlPlaneSpread", "False", "QuorumOnOneHost") }),
            ));
        };
        type Step = (&'static str, fn(&mut Entry));
        let steps: [Step; 9] = [
            ("2/3  0/1  0/1  none  Cluster: Paused", |entry| {
                entry.cluster.spec.paused = false
            }),
            ("KubevirtCluster: WaitingForLoadBalancer", spread),
            ("Machine m: DVPending", |entry| drop(entry.machines.pop())),
            ("Machine m: WaitingForNode", |entry| drop(entry.machines.pop())),
            ("Machine m: EvacuationBlocked", |entry| drop(entry.machines.pop())),
            ("Cluster: NotAvailable", |entry| entry.cluster.status = None),
            (": NoAddress", |entry| entry.mirrors = None),
            ("Volume pvc-1: Pending", |entry| entry.volumes = Some(vec![])),
            ("KubevirtCluster: QuorumOnOneHost", |entry| {
                entry.object = Some(object("n/c", json!({})))
            }),
        ];
        let last_line = |entry: &Entry| {
            let text = Report {
                clusters: vec![row(entry, &Programs::default())],
            }
            .draw();
            let text = anstream::adapter::strip_str(&text).to_string();
            let cells = text
                .lines()
                .last()
                .unwrap()
                .split("  ")
                .map(str::trim)
                .filter(|cell| !cell.is_empty());
            cells.collect::<Vec<_>>().join("  ")
        };
        for (ending, mend) in steps {
            assert!(last_line(&entry).ends_with(ending), "{}", last_line(&entry));
            mend(&mut entry);
        }
        assert_eq!(last_line(&entry), "n  c  v1.34.3  0/0  ?  0/0  none");
    }
}
