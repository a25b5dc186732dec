//! The Node that a new member of a group would become. No I/O.
//!
//! The annotations are those of the autoscaler's clusterapi provider, so a group can change between the two.

use capkv_api::quantity;
use std::collections::BTreeMap;

use capkv_api::capi::MachineDeployment;
use capkv_api::machine::KubevirtMachineTemplateStatus;
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::{is_label_key, is_label_value};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::protocol::{Metadata, Node, NodeCondition, NodeSpec, NodeStatus, Quantity, Taint};

const PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io/";
const TOPOLOGY: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

/// `selector` is that of the group's failure domain. The error says what to mend.
pub fn build(
    deployment: &MachineDeployment,
    offered: &KubevirtMachineTemplateStatus,
    selector: &BTreeMap<String, String>,
) -> Result<Node, String> {
    let stated = |suffix: &str| deployment.annotation(&format!("{PREFIX}{suffix}"));
    let listed = |suffix| {
        stated(suffix)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
    };
    let invalid = |suffix: &str| format!("the annotation {PREFIX}{suffix} is not valid");

    let mut capacity = string_map([("pods", "110")]);
    capacity.extend(
        offered
            .capacity
            .iter()
            .flatten()
            .map(|(name, amount)| match amount {
                IntOrString::Int(number) => (name.clone(), number.to_string()),
                IntOrString::String(text) => (name.clone(), text.clone()),
            }),
    );
    let gpu = stated("gpu-type").unwrap_or("nvidia.com/gpu");
    for (suffix, name) in [
        ("cpu", "cpu"),
        ("memory", "memory"),
        ("ephemeral-disk", "ephemeral-storage"),
        ("maxPods", "pods"),
        ("gpu-count", gpu),
    ] {
        match stated(suffix) {
            None => {}
            Some("0") => _ = capacity.remove(name),
            Some(amount) if quantity::parse(amount).is_some() => {
                _ = capacity.insert(name.into(), amount.into())
            }
            Some(_) => return Err(invalid(suffix)),
        }
    }
    if !capacity.contains_key("cpu") || !capacity.contains_key("memory") {
        return Err(
            "its KubevirtMachineTemplate reports no capacity; see the condition CapacityKnown".into(),
        );
    }

    let (name, platform) = (
        format!("{}-template", deployment.name()),
        offered.node_info.clone().unwrap_or_default(),
    );
    let mut labels = string_map([
        (
            "kubernetes.io/arch",
            platform.architecture.as_deref().unwrap_or("amd64"),
        ),
        (
            "kubernetes.io/os",
            platform.operating_system.as_deref().unwrap_or("linux"),
        ),
        ("kubernetes.io/hostname", &name),
    ]);
    labels.extend(
        selector
            .clone()
            .into_iter()
            .filter(|(key, _)| TOPOLOGY.contains(&key.as_str())),
    );
    let template = &deployment.spec.template;
    labels.extend(
        template
            .metadata
            .labels
            .clone()
            .into_iter()
            .flatten()
            .filter(|(key, _)| reaches_the_node(key)),
    );
    for label in listed("labels") {
        let (key, value) = pair(label).ok_or_else(|| invalid("labels"))?;
        labels.insert(key, value);
    }

    let own = template.spec.taints.iter().cloned();
    let mut taints: Vec<_> = own
        .map(|taint| Taint {
            key: taint.key,
            value: taint.value.unwrap_or_default(),
            effect: taint.effect,
        })
        .collect();
    for text in listed("taints") {
        taints.push(taint(text).ok_or_else(|| invalid("taints"))?);
    }

    let capacity: BTreeMap<_, _> = capacity
        .into_iter()
        .map(|(name, text)| (name, Quantity { text }))
        .collect();
    let conditions = vec![NodeCondition {
        kind: "Ready".into(),
        status: "True".into(),
    }];
    Ok(Node {
        metadata: Some(Metadata { name, labels }),
        spec: Some(NodeSpec { taints }),
        status: Some(NodeStatus {
            allocatable: capacity.clone(),
            capacity,
            conditions,
        }),
    })
}

/// Cluster API copies these of a Machine's labels.
fn reaches_the_node(key: &str) -> bool {
    let domain = format!(".{}", key.split('/').next().unwrap_or_default());
    domain == ".node-role.kubernetes.io"
        || [".node-restriction.kubernetes.io", ".node.cluster.x-k8s.io"]
            .iter()
            .any(|suffix| domain.ends_with(suffix))
}

fn pair(text: &str) -> Option<(String, String)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    (is_label_key(key) && is_label_value(value)).then(|| (key.into(), value.into()))
}

fn taint(text: &str) -> Option<Taint> {
    let (label, effect) = text.split_once(':')?;
    let (key, value) = pair(label)?;
    ["NoSchedule", "PreferNoSchedule", "NoExecute"]
        .contains(&effect)
        .then(|| Taint {
            key,
            value,
            effect: effect.into(),
        })
}
