//! The top of the tree, and whether the cluster is ready. No I/O.

use capkv_api::condition::{self, Truth};
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Key;
use serde::Serialize;

use super::line::{Line, State};
use super::reported::as_reported;
use super::{load_balancers, machines, volumes};
use crate::commands::ccm::{self, Ccm};
use crate::read::kinds::Cluster;
use crate::read::survey::Survey;

const CCM: &str = "CCM";

#[derive(Debug, Serialize)]
pub struct Report {
    pub ready: bool,
    pub cluster: Line,
}

pub fn report(survey: &Survey, cluster: &Cluster) -> Report {
    let status = cluster.status.clone().unwrap_or_default();
    let parts: Vec<_> = [infrastructure(survey, cluster)]
        .into_iter()
        .chain(ccm::of_surveyed(survey, cluster).map(ccm_line))
        .chain(machines::lines(survey, cluster))
        .collect();
    let awaited = parts.iter().filter(|part| holds_up(part)).count();
    let existing = survey.inventory.machines.len();
    let workers: usize = survey
        .inventory
        .pools
        .iter()
        .flat_map(|pool| usize::try_from(pool.spec.replicas))
        .sum();
    let wanted = match control_plane_size(survey) {
        // The replicas of a hosted control plane are Pods.
        0 => workers,
        size => workers + status.control_plane.desired_replicas.max(size),
    };

    let line = Line::new("Cluster", Key::of(cluster));
    let mut line = match condition::find(&status.conditions, "Available") {
        _ if cluster.is_deleting() => line.not_ready("Deleting", ""),
        Some(available) if available.status != Truth::True => line.judged_by(available),
        None if !status.initialization.control_plane_initialized => line.not_ready(
            "WaitingForControlPlane",
            "Cluster API has not seen the control plane start",
        ),
        _ if existing < wanted => line
            .not_ready(
                "WaitingForMachines",
                format!("Cluster API has made {existing} of {wanted} Machines"),
            )
            .next(format!(
                "If that lasts, run `clusterctl describe cluster -n {} {}`",
                cluster.ns(),
                cluster.name()
            )),
        _ if awaited > 0 => line.not_ready("", ""),
        _ => line,
    };
    if cluster.spec.paused || cluster.annotation(annotation::PAUSED).is_some() {
        line = line
            .saying("It is paused, so nothing changes until spec.paused and the paused annotation are gone");
    }
    let tenant = survey.inventory.infrastructure(cluster).map(|infrastructure| {
        load_balancers::tenant(survey, cluster, infrastructure).above(volumes::lines(
            survey,
            cluster,
            infrastructure,
        ))
    });
    Report {
        ready: line.state == State::Ready,
        cluster: line.above(parts).above(tenant),
    }
}

fn control_plane_size(survey: &Survey) -> usize {
    survey
        .inventory
        .machines
        .iter()
        .filter(|machine| machine.label(label::CONTROL_PLANE).is_some())
        .count()
}

/// A VM that cannot be seen from this computer does not, since the provider vouches for it. Nor does a CCM that
/// cannot be seen, or a host, which counts through its VMs.
fn holds_up(line: &Line) -> bool {
    let is_excused = line.kind == machines::HOST
        || ([machines::VM, CCM].contains(&line.kind) && line.state == State::Unknown);
    (line.state != State::Ready && !is_excused) || line.children.iter().any(holds_up)
}

fn ccm_line(ccm: Ccm) -> Line {
    let line = Line::new(
        CCM,
        ccm.deployment.as_ref().map_or("elsewhere".into(), Key::to_string),
    );
    let line = match ccm.fault {
        Some(fault) => line.not_ready(fault.reason, fault.message).next(fault.remedy),
        None if ccm.is_unseen && ccm.deployment.is_none() => line.unknown("NotRead", ""),
        None => line,
    };
    ccm.warnings.iter().fold(line, |line, warning| {
        line.saying(format!("{}. {}", warning.message, warning.remedy))
    })
}

fn infrastructure(survey: &Survey, cluster: &Cluster) -> Line {
    let reference = &cluster.spec.infrastructure_ref;
    let line = Line::new("KubevirtCluster", &reference.name);
    let Some(object) = survey.inventory.infrastructure(cluster) else {
        return line
            .not_ready(
                "NotFound",
                "The Cluster's infrastructureRef names no KubevirtCluster that exists",
            )
            .next("Make one, or mend the reference");
    };
    let spec = &object.spec;
    let endpoint = spec
        .endpoint_host()
        .zip(spec.endpoint_port())
        .map(|(host, port)| {
            if host.contains(':') {
                format!("endpoint [{host}]:{port}")
            } else {
                format!("endpoint {host}:{port}")
            }
        });
    as_reported(line, object.status.as_ref()).showing(endpoint)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::read::kinds::{Status, object};
    use crate::read::reader::{Obstacle, Seen};
    use crate::read::survey::tests::{conditions, healthy, here, vm_labels};

    fn status(value: Value) -> Option<Status> {
        serde_json::from_value(value).unwrap()
    }

    fn expose(survey: &mut Survey, status: Value) {
        let service =
            json!({ "metadata": { "uid": "1" }, "spec": { "type": "LoadBalancer" }, "status": status });
        survey.only_tenant().services = Ok(vec![object("default/web", service)]);
    }

    fn mirror(survey: &mut Survey, tenant_uid: &str, status: Value) {
        let labels = json!({
            label::CLUSTER_NAME: "c", label::TENANT_UID: tenant_uid,
            label::TENANT_SERVICE_NAMESPACE: "default", label::TENANT_SERVICE_NAME: "web",
        });
        survey.only_site().services = Ok(vec![object(
            "n/a1",
            json!({ "metadata": { "labels": labels }, "status": status }),
        )]);
    }

    fn want_three_replicas(survey: &mut Survey) {
        survey.inventory.clusters[0]
            .status
            .as_mut()
            .unwrap()
            .control_plane
            .desired_replicas = 3;
    }

    fn addressed() -> Value {
        json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.1" }] } })
    }

    fn set_host(survey: &mut Survey, host: Seen<Option<Value>>) {
        survey
            .only_site()
            .hosts
            .insert("h".into(), host.map(|found| found.map(|host| object("h", host))));
    }

    fn stop_vm(survey: &mut Survey, run_strategy: &str) {
        let vm = &mut survey.only_site().vms.as_mut().unwrap()[0];
        vm.spec.run_strategy = run_strategy.into();
        vm.status = serde_json::from_value(json!({ "printableStatus": "Stopped" })).unwrap();
    }

    #[test]
    fn each_obstacle_shows_where_it_is() {
        type Case = (fn(&mut Survey), bool, &'static str);
        let cases: [Case; 25] = [
            (want_three_replicas, true, "Cluster n/c  Ready"),
            (
                |survey| {
                    want_three_replicas(survey);
                    survey.inventory.machines[0].metadata.labels =
                        Some([(label::CONTROL_PLANE.into(), "".into())].into());
                },
                false,
                "made 1 of 3 Machines",
            ),
            (|_| {}, true, "Host h  Ready"),
            (
                |survey| {
                    set_host(
                        survey,
                        Ok(Some(
                            json!({ "status": conditions("Ready", "Unknown", "Silent") }),
                        )),
                    )
                },
                true,
                "Host h  Not ready: Silent",
            ),
            (
                |survey| set_host(survey, Ok(Some(json!({})))),
                true,
                "out-of-service",
            ),
            (
                |survey| set_host(survey, Ok(None)),
                true,
                "Host h  Not ready: NotFound",
            ),
            (
                |survey| survey.only_site().hosts.clear(),
                true,
                "Host h  Unknown: NotRead",
            ),
            (
                |survey| survey.inventory.machines[0].spec.infrastructure_ref.kind = "Other".into(),
                false,
                "Machine m  Unknown: NotReported",
            ),
            (|survey| stop_vm(survey, "Halted"), false, "virtctl start -n n m"),
            (
                |survey| stop_vm(survey, "Always"),
                false,
                "Not ready: Stopped\n│     ├─ Host",
            ),
            (
                |survey| {
                    survey.only_site().vmis = Ok(vec![]);
                    survey.only_site().vms.as_mut().unwrap()[0]
                        .spec
                        .template
                        .spec
                        .hostname = Some("own".into());
                    survey.only_tenant().nodes.as_mut().unwrap()[0].metadata.name = Some("own".into());
                },
                true,
                "Node own  Ready",
            ),
            (
                |survey| survey.inventory.kubevirt_machines[0].status = status(json!({ "ready": true })),
                true,
                "Machine m  Ready",
            ),
            (
                |survey| survey.inventory.kubevirt_machines[0].status = None,
                false,
                "Machine m  Not ready: NotReported",
            ),
            (
                |survey| {
                    survey.inventory.kubevirt_machines[0].status =
                        status(conditions("Ready", "False", "NotDelivered"))
                },
                false,
                "Do this",
            ),
            (
                |survey| {
                    survey
                        .inventory
                        .pools
                        .push(object("n/p", json!({ "spec": { "replicas": 3 } })))
                },
                false,
                "made 1 of 3 Machines",
            ),
            (
                |survey| survey.only_site().vms = Ok(vec![]),
                false,
                "VirtualMachine n/m  Not ready: NotFound",
            ),
            (
                |survey| {
                    _ = survey
                        .sites
                        .insert(here(), Err(Obstacle::Unreachable("no route".into())))
                },
                true,
                "VirtualMachine n/m  Unknown: Unreachable",
            ),
            (
                |survey| {
                    let metadata = &mut survey.inventory.kubevirt_machines[0].metadata;
                    metadata.annotations = Some([(annotation::INFRA_CLUSTER.into(), "other".into())].into());
                    survey.only_site().vms = Ok(vec![]);
                },
                true,
                "Unknown: InfraClusterChanged",
            ),
            (
                |survey| {
                    let mut vm = json!({ "metadata": { "labels": vm_labels("n", "m") }, "status": conditions("Ready", "True", "") });
                    vm["metadata"]["labels"][label::DESTINATION] = json!("edge");
                    survey.only_site().vms = Ok(vec![object("n/m", vm)]);
                    survey.only_site().vmis = Err(capkv_runtime::client::Error::other("not served"));
                },
                true,
                "VirtualMachine n/m  Ready  delivered to edge",
            ),
            (
                |survey| survey.only_tenant().nodes = Ok(vec![]),
                false,
                "Node m  Not ready: NotRegistered",
            ),
            (Survey::lose_tenant, false, "Node m  Unknown"),
            (
                |survey| {
                    survey.lose_tenant();
                    survey.inventory.machines[0].status = status(conditions("NodeReady", "True", ""));
                },
                true,
                "Tenant c  Unknown: Unreachable",
            ),
            (
                |survey| {
                    expose(survey, json!({}));
                    mirror(survey, "a namesake", addressed());
                },
                true,
                "Service default/web  Not ready: NoMirror",
            ),
            (
                |survey| {
                    expose(survey, json!({}));
                    mirror(survey, "t", json!({}));
                },
                true,
                "Mirror n/a1  Not ready: NoAddress",
            ),
            (
                |survey| {
                    expose(survey, addressed());
                    mirror(survey, "t", addressed());
                },
                true,
                "Mirror n/a1  Not ready: NoBackends  192.0.2.1",
            ),
        ];
        for (change, ready, words) in cases {
            let mut survey = healthy();
            change(&mut survey);
            let report = report(&survey, &survey.inventory.clusters[0]);
            let text = anstream::adapter::strip_str(&report.cluster.draw()).to_string();
            assert!(
                text.contains(words) && report.ready == ready,
                "{words}, {ready}:\n{text}"
            );
        }
    }
}
