//! The cluster's objects at about one moment.

use anyhow::Result;
use serde_json::Value;

use super::super::invariants::MACHINE_LABEL;
use super::super::stage::{Side, Stage};
use super::{Guest, NAME};
use crate::api::{CLUSTER_NAME, condition, is_deleting, is_ready, items, name, text, uid};
use crate::kinds::*;

/// What is not there is null.
#[derive(Default)]
pub struct World {
    pub cluster: Value,
    pub kubevirt_cluster: Value,
    pub machines: Vec<Value>,
    pub kubevirt_machines: Vec<Value>,
    pub vms: Vec<Value>,
    pub vmis: Vec<Value>,
    pub pods: Vec<Value>,
    pub secrets: Vec<Value>,
    pub service: Value,
    pub slices: Vec<Value>,
    pub nodes: Vec<Value>,
}

impl World {
    /// Reads Machines, then KubevirtMachines, then VMs. So one that is here was there when its owner was read.
    pub async fn read(stage: &Stage) -> Result<Self> {
        let [management, infra, tenant] = Side::ALL.map(|side| stage.api(side));
        let (ours, everywhere, nodes) = (
            format!("{CLUSTER_NAME}={NAME}"),
            infra.within(""),
            tenant.within(""),
        );
        let (cluster, kubevirt_cluster, machines) = tokio::try_join!(
            management.find(CLUSTER, NAME),
            management.find(KV_CLUSTER, NAME),
            management.list(MACHINE, &ours),
        )?;
        let kubevirt_machines = management.list(KV_MACHINE, &ours).await?;
        let service = format!("{NAME}-lb");
        let (vms, vmis, pods, secrets, service, slices, nodes) = tokio::try_join!(
            everywhere.list(VM, &ours),
            everywhere.list(VMI, &ours),
            everywhere.list(POD, &ours),
            everywhere.list(SECRET, &ours),
            infra.find(SERVICE, &service),
            infra.list(SLICE, &ours),
            nodes.list(NODE, &ours),
        )?;
        Ok(Self {
            cluster: cluster.unwrap_or_default(),
            kubevirt_cluster: kubevirt_cluster.unwrap_or_default(),
            service: service.unwrap_or_default(),
            machines,
            kubevirt_machines,
            vms,
            vmis,
            pods,
            secrets,
            slices,
            nodes,
        })
    }

    /// Whether the guest that joined still runs. For a member, its API server then answers.
    pub fn works(&self, name: &str, guest: &Guest) -> bool {
        let vmi = find(&self.vmis, name);
        guest.joined.as_deref() == Some(uid(vmi))
            && is_ready(vmi)
            && !is_deleting(vmi)
            && !guest.has_left_etcd
    }

    /// Whether the API address leads to the machine's instance. No EndpointSlice controller runs, so the selector
    /// is applied here.
    pub fn is_backend(&self, machine: &str) -> bool {
        let vmi = find(&self.vmis, machine);
        let is_selected = |pod: &Value| {
            let (labels, selector) = (
                &pod["metadata"]["labels"],
                self.service["spec"]["selector"].as_object(),
            );
            labels["kubevirt.io/created-by"] == uid(vmi)
                && pod["metadata"]["namespace"] == self.service["metadata"]["namespace"]
                && selector.is_some_and(|selector| selector.iter().all(|(key, value)| labels[key] == *value))
        };
        let mut listed = self.slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        is_ready(vmi)
            && (self.pods.iter().any(is_selected)
                || listed.any(|endpoint| endpoint["addresses"][0] == *address(vmi)))
    }

    pub fn is_narrowed(&self) -> bool {
        self.service["spec"]["selector"][MACHINE_LABEL].is_string()
    }

    /// For a complaint: what the provider says it is waiting for.
    pub fn conditions(&self) -> String {
        let describe = |object: &Value| {
            let [ready, evacuated] =
                ["Ready", "HostEvacuated"].map(|kind| text(&condition(object, kind)["message"]));
            format!("{}: {ready} {evacuated}", name(object))
        };
        self.kubevirt_machines
            .iter()
            .chain([&self.kubevirt_cluster])
            .map(describe)
            .collect::<Vec<_>>()
            .join("; ")
    }
}

pub fn find<'a>(objects: &'a [Value], wanted: &str) -> &'a Value {
    objects
        .iter()
        .find(|object| name(object) == wanted)
        .unwrap_or(&Value::Null)
}

pub fn address(vmi: &Value) -> &Value {
    &vmi["status"]["interfaces"][0]["ipAddress"]
}

pub fn is_marked(machine: &Value) -> bool {
    machine["metadata"]["annotations"]["cluster.x-k8s.io/remediate-machine"].is_string()
}
