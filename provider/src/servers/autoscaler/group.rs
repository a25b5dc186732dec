//! A MachineDeployment as a node group, and the changes of size that it allows. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::capi::{self, MachineDeployment, PoolMember};
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation};
use capkv_runtime::client::Patch;
use serde::Serialize;
use tonic::Status;

use super::protocol::NodeName;

const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
/// How many Machines stay on record once they have gone, so that a late retry is still recognised.
const REMEMBERED: usize = 32;

pub struct Group {
    pub deployment: Arc<MachineDeployment>,
    pub members: Vec<Arc<PoolMember>>,
    pub min: i32,
    pub max: i32,
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub removed: Vec<&'a PoolMember>,
    /// Lowers the replicas and records for whom, in one write, so that a retry lowers nothing twice.
    pub patch: Option<Patch<Size>>,
    /// Another Machine carries the mark, so a scale-down that came first could take that one.
    pub deletes_first: bool,
}

/// The part of a MachineDeployment's spec that is written.
#[derive(Debug, Serialize)]
pub struct Size {
    replicas: i32,
}

/// The least and the greatest size, if the deployment opts in.
pub fn bounds(deployment: &MachineDeployment) -> Option<(i32, i32)> {
    let size = |key| deployment.annotation(key)?.parse::<i32>().ok();
    let (min, max) = (size(MIN_SIZE)?, size(MAX_SIZE)?);
    let is_ours = deployment.spec.template.spec.infrastructure_ref.kind == "KubevirtMachineTemplate";
    (is_ours && !deployment.is_deleting() && 0 <= min && min <= max).then_some((min, max))
}

pub fn vm_of(member: &PoolMember) -> &str {
    &member.spec.infrastructure_ref.name
}

/// A Node that has just registered has no provider ID yet.
pub fn vm_named_by(node: &NodeName) -> Option<&str> {
    if node.provider_id.is_empty() {
        Some(&node.name)
    } else {
        names::vm_of_provider_id(&node.provider_id)
    }
}

pub fn has_node(member: &PoolMember) -> bool {
    member
        .status
        .as_ref()
        .is_some_and(|status| status.node_ref.is_some())
}

impl Group {
    pub fn increase(&self, delta: i32) -> Result<Patch<Size>, Status> {
        match self.deployment.spec.replicas.checked_add(delta) {
            _ if delta <= 0 => Err(Status::invalid_argument("the increase must be above zero")),
            Some(size) if size <= self.max => Ok(Patch::new().spec(Size { replicas: size })),
            _ => Err(Status::out_of_range(format!(
                "the group's greatest size is {}",
                self.max
            ))),
        }
    }

    /// Gives up Machines that have not been made, then the newest of those that have no Node.
    pub fn decrease(&self, delta: i32) -> Result<Plan<'_>, Status> {
        if delta >= 0 {
            return Err(Status::invalid_argument("the decrease must be below zero"));
        }
        let size = self.deployment.spec.replicas.saturating_add(delta);
        let staying = self
            .members
            .iter()
            .map(Arc::as_ref)
            .filter(|member| !self.is_leaving(member));
        let (with_node, mut waiting): (Vec<_>, Vec<_>) = staying.partition(|member| has_node(member));
        let room = usize::try_from(size)
            .ok()
            .and_then(|size| size.checked_sub(with_node.len()));
        let room = room.ok_or_else(|| Status::failed_precondition("that would remove existing nodes"))?;
        waiting.sort_by_key(|member| member.metadata.creation_timestamp.clone());
        self.shrink(waiting.into_iter().skip(room).collect(), Some(size))
    }

    pub fn remove(&self, nodes: &[NodeName]) -> Result<Plan<'_>, Status> {
        let mut removed = Vec::new();
        for vm in nodes.iter().map(vm_named_by).collect::<BTreeSet<_>>() {
            match self.members.iter().find(|member| Some(vm_of(member)) == vm) {
                Some(member) => removed.push(member.as_ref()),
                None if self.record().any(|entry| entry.split('/').next() == vm) => {}
                None => return Err(Status::not_found("one of the nodes is not in this group")),
            }
        }
        let uncounted = removed.iter().filter(|member| !self.is_counted(member)).count();
        let lowered = self
            .deployment
            .spec
            .replicas
            .saturating_sub(uncounted.try_into().unwrap_or(i32::MAX));
        // Someone else may have lowered the replicas for one of them already.
        let is_spared = |member: &&Arc<PoolMember>| {
            !self.is_leaving(member) && removed.iter().all(|removed| removed.name() != member.name())
        };
        let spared = self
            .members
            .iter()
            .filter(is_spared)
            .count()
            .try_into()
            .unwrap_or(i32::MAX);
        let size = lowered.max(spared.min(self.deployment.spec.replicas));
        self.shrink(removed, (uncounted > 0).then_some(size))
    }

    /// How many Machines a removal could take now.
    pub fn removable(&self) -> usize {
        let above_least = self.deployment.spec.replicas.saturating_sub(self.min);
        if self.is_rolling() {
            0
        } else {
            above_least.try_into().unwrap_or(0)
        }
    }

    fn is_rolling(&self) -> bool {
        let sets: BTreeSet<_> = self
            .members
            .iter()
            .map(|member| capi::owner(member.as_ref(), "MachineSet"))
            .collect();
        sets.len() > 1
    }

    /// Whether the replicas have been lowered for this Machine.
    pub fn is_counted(&self, member: &PoolMember) -> bool {
        let entry = entry(member);
        self.record().any(|recorded| recorded == entry)
    }

    pub fn is_leaving(&self, member: &PoolMember) -> bool {
        member.is_deleting() || self.is_counted(member)
    }

    fn shrink<'a>(&'a self, removed: Vec<&'a PoolMember>, size: Option<i32>) -> Result<Plan<'a>, Status> {
        let Some(size) = size else {
            return Ok(Plan {
                removed,
                patch: None,
                deletes_first: false,
            });
        };
        if size < self.min {
            return Err(Status::out_of_range(format!(
                "the group's least size is {}",
                self.min
            )));
        }
        if self.is_rolling() {
            return Err(Status::unavailable(
                "the group is rolling, and Cluster API could remove other nodes",
            ));
        }
        let present: Vec<_> = self.members.iter().map(|member| entry(member)).collect();
        let (mut record, gone): (Vec<_>, Vec<_>) = self
            .record()
            .map(String::from)
            .partition(|recorded| present.contains(recorded));
        record.extend(
            removed
                .iter()
                .filter(|member| !self.is_counted(member))
                .map(|member| entry(member)),
        );
        let record = [&gone[gone.len().saturating_sub(REMEMBERED)..], &record]
            .concat()
            .join(",");
        let mut spared = self
            .members
            .iter()
            .filter(|member| removed.iter().all(|removed| removed.name() != member.name()));
        Ok(Plan {
            deletes_first: spared.any(|member| {
                member.annotation(annotation::DELETE_MACHINE).is_some() && !self.is_leaving(member)
            }),
            patch: Some(
                Patch::new()
                    .annotation(annotation::SCALED_DOWN, record.as_str())
                    .spec(Size { replicas: size }),
            ),
            removed,
        })
    }

    fn record(&self) -> impl Iterator<Item = &str> {
        self.deployment
            .annotation(annotation::SCALED_DOWN)
            .unwrap_or_default()
            .split(',')
            .filter(|name| !name.is_empty())
    }
}

fn entry(member: &PoolMember) -> String {
    format!("{}/{:.8}", vm_of(member), member.unique_id())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tonic::Code;

    use super::*;

    /// Each member is a name and flags: n has a Node, m is marked, o is of an older set.
    fn group(replicas: i32, record: &str, members: &[(&str, &str)]) -> Group {
        let member = |(name, flags): &(&str, &str)| {
            let set = json!({ "apiVersion": "cluster.x-k8s.io/v1", "kind": "MachineSet", "uid": "", "name": flags.contains('o').to_string() });
            let marks = flags
                .contains('m')
                .then(|| json!({ annotation::DELETE_MACHINE: "" }));
            Arc::new(
                serde_json::from_value(json!({
                    "metadata": { "name": name, "uid": "u", "ownerReferences": [set], "annotations": marks },
                    "spec": { "infrastructureRef": { "name": name } },
                    "status": { "nodeRef": flags.contains('n').then(|| json!({})) },
                }))
                .unwrap(),
            )
        };
        let deployment = json!({ "metadata": { "annotations": { annotation::SCALED_DOWN: record } }, "spec": { "replicas": replicas } });
        Group {
            deployment: Arc::new(serde_json::from_value(deployment).unwrap()),
            members: members.iter().map(member).collect(),
            min: 1,
            max: 5,
        }
    }

    fn outcome(plan: Result<Plan, Status>) -> Result<(String, Option<i64>, bool), Code> {
        let plan = plan.map_err(|status| status.code())?;
        let size = plan
            .patch
            .and_then(|patch| json!(patch)["spec"]["replicas"].as_i64());
        Ok((
            plan.removed.iter().map(|member| member.name()).collect(),
            size,
            plan.deletes_first,
        ))
    }

    #[test]
    fn a_removal_counts_each_machine_once() {
        let three = [("a", "n"), ("b", "n"), ("c", "n")];
        for (group, nodes, expected) in [
            (group(3, "", &three), "aab", Ok(("ab", Some(1), false))),
            (group(2, "a/u", &three), "a", Ok(("a", None, false))),
            (group(2, "a/u", &three), "ab", Ok(("ab", Some(1), false))),
            (group(3, "a/namesake", &three), "a", Ok(("a", Some(2), false))),
            (group(2, "a/u", &three[1..]), "a", Ok(("", None, false))),
            (
                group(3, "", &[("a", ""), ("b", "m")]),
                "a",
                Ok(("a", Some(2), true)),
            ),
            (group(2, "", &three), "a", Ok(("a", Some(2), false))),
            (group(3, "", &three), "ax", Err(Code::NotFound)),
            (group(3, "", &three), "abc", Err(Code::OutOfRange)),
            (
                group(3, "", &[("a", "o"), ("b", "")]),
                "a",
                Err(Code::Unavailable),
            ),
        ] {
            let named: Vec<_> = nodes
                .chars()
                .map(|letter| NodeName {
                    name: letter.into(),
                    ..NodeName::default()
                })
                .collect();
            assert_eq!(
                outcome(group.remove(&named)),
                expected.map(|(a, b, c)| (a.to_owned(), b, c)),
                "{nodes}"
            );
        }
    }

    #[test]
    fn a_decrease_takes_no_node() {
        let group = group(5, "", &[("a", "n"), ("b", "n"), ("c", ""), ("d", "")]);
        assert_eq!(outcome(group.decrease(-1)), Ok((String::new(), Some(4), false)));
        assert_eq!(outcome(group.decrease(-3)), Ok(("cd".into(), Some(2), false)));
        assert_eq!(outcome(group.decrease(-4)), Err(Code::FailedPrecondition));
        assert_eq!(outcome(group.decrease(i32::MIN)), Err(Code::FailedPrecondition));
        assert_eq!(group.increase(i32::MAX).unwrap_err().code(), Code::OutOfRange);
    }
}
