//! KubevirtMachineTemplate: tells whether KubeVirt would take its VM, and what a machine would offer to an autoscaler.

mod trial;

use std::collections::BTreeMap;
use std::sync::Arc;

use capkv_api::capi::{self, Cluster, is_paused};
use capkv_api::condition::{self, Condition};
use capkv_api::instancetype::InstancetypeSpec;
use capkv_api::machine::{KubevirtMachineTemplate, KubevirtMachineTemplateStatus, NodeInfo};
use capkv_api::meta::Meta;
use capkv_api::names::is_object_name;
use capkv_runtime::client::{self, Key, Kind, Patch};
use capkv_runtime::controller::actions::{Actions, Outcome};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use capkv_runtime::infra::locate_machine;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Serialize;
use serde_json::Value;

use crate::connections::target::InfraTarget;
use crate::context::{Context, cluster_of_template};
use crate::status::{Blocked, Failure, Reason, Severity, Verdict, conclude};
use crate::vm::{capacity, movable};

const CAPACITY_KNOWN: &str = "CapacityKnown";

struct Facts {
    template: Arc<KubevirtMachineTemplate>,
    network_data: Option<Secret>,
    /// `None` if the template names none.
    instancetype: Result<Option<InstancetypeSpec>, Blocked>,
    /// `None` for a ClusterClass's own template, which its patches have yet to complete.
    trial: Option<Result<Verdict, Blocked>>,
    now: Timestamp,
}

#[derive(Debug, PartialEq)]
enum Action<'a> {
    /// Has `clusterctl move` take the template's network data along.
    MarkMovable(&'a Secret, Patch),
}

struct Plan<'a> {
    actions: Actions<Action<'a>>,
    /// `None` while a watch is starting.
    status: Option<KubevirtMachineTemplateStatus>,
    outcome: Outcome,
}

/// The status as a merge patch, in which a null removes what is no longer offered.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusPatch<'a> {
    capacity: Option<BTreeMap<&'a String, Option<&'a IntOrString>>>,
    node_info: &'a Option<NodeInfo>,
    conditions: &'a [Condition],
    observed_generation: Option<i64>,
}

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> client::Result<Next> {
    let template = match context.templates.get(&pass, &key) {
        Some(template) if context.passes_filter(template.as_ref()) && !template.is_deleting() => template,
        _ => return Ok(Next::Forget),
    };
    let Some(facts) = observe(context, &pass, template).await? else {
        return Ok(Next::OnChange);
    };
    let plan = decide(&facts);
    let performed = plan
        .actions
        .perform(async |action| act(context, action).await)
        .await;
    if let Some(status) = &plan.status {
        report(context, &pass, &facts.template, status).await?;
        if let Some(Ok(verdict)) = &facts.trial
            && verdict.severity == Severity::Problem
        {
            let before = facts
                .template
                .status
                .as_ref()
                .map_or(&[][..], |status| &status.conditions);
            verdict.announce(
                trial::VM_ACCEPTED,
                &context.events,
                facts.template.as_ref(),
                before,
            );
        }
    }
    conclude(plan.outcome, &performed)?.next()
}

/// `None` while the template is paused.
async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    template: Arc<KubevirtMachineTemplate>,
) -> client::Result<Option<Facts>> {
    let beside = |name: &str| Key::new(template.ns(), name);
    let cluster = cluster_of_template(&template).and_then(|key| context.clusters.get(pass, &key));
    if is_paused(template.as_ref(), cluster.as_deref()) {
        return Ok(None);
    }
    let network_data = match template.spec.template.spec.network_data_source() {
        Some(name) if is_object_name(name) => context.secrets.read(pass, &beside(name)).await?,
        _ => None,
    };
    let mut target = None;
    if capi::owner(template.as_ref(), "ClusterClass").is_none() {
        target = Some(infra(context, pass, &template, cluster.as_deref()).await);
    }
    let instancetype = instancetype(pass, &template, target.as_ref());
    let trial = match target {
        Some(Ok(target)) => Some(trial::observe(pass, &template, &target).await),
        Some(Err(blocked)) => Some(Err(blocked)),
        None => None,
    };
    Ok(Some(Facts {
        template,
        network_data,
        instancetype,
        trial,
        now: Timestamp::now(),
    }))
}

/// That of the template's own Secret, else its cluster's.
async fn infra(
    context: &Context<'_>,
    pass: &Pass,
    template: &KubevirtMachineTemplate,
    cluster: Option<&Cluster>,
) -> Result<InfraTarget, Blocked> {
    let parent_key = cluster.map(|cluster| Key::new(cluster.ns(), &cluster.spec.infrastructure_ref.name));
    let parent = parent_key.and_then(|key| context.kubevirt_clusters.get(pass, &key));
    let parent = parent.as_deref().map(|parent| (parent, &parent.spec));
    let location = locate_machine(template, &template.spec.template.spec, parent, None);
    let target = context.infra(pass, template, location).await?;
    match target.refusal {
        Some(refusal) => Err(Blocked::UntilChange(refusal)),
        None => Ok(target),
    }
}

fn instancetype(
    pass: &Pass,
    template: &KubevirtMachineTemplate,
    target: Option<&Result<InfraTarget, Blocked>>,
) -> Result<Option<InstancetypeSpec>, Blocked> {
    let reference = template
        .spec
        .template
        .spec
        .vm_spec()
        .remove("instancetype")
        .unwrap_or_default();
    if reference.is_null() {
        return Ok(None);
    }
    let Some(name) = reference["name"].as_str().filter(|name| is_object_name(name)) else {
        return Err(unknown("The template gives no name for its instancetype".into()));
    };
    let target = target.ok_or_else(|| {
        unknown("Only a Cluster's own copy of this template has an infra cluster to ask".into())
    })?;
    let target = target.as_ref().map_err(Clone::clone)?;
    // KubeVirt takes the kind in any case, singular or plural.
    let kind = reference["kind"].as_str().unwrap_or_default().to_lowercase();
    let spec = if kind.starts_with("virtualmachineinstancetype") {
        let cache = target.connection.instancetypes(pass, &target.namespace);
        read(&cache, pass, &Key::new(&target.namespace, name))?
            .spec
            .clone()
    } else {
        read(
            &target.connection.cluster_instancetypes(pass),
            pass,
            &Key::new("", name),
        )?
        .spec
        .clone()
    };
    Ok(Some(spec))
}

fn read<K: Kind + PartialEq>(cache: &Cache<K>, pass: &Pass, key: &Key) -> Result<Arc<K>, Blocked> {
    let kind = K::kind(&());
    match cache.health(pass) {
        Health::Loading => Err(Blocked::Loading),
        Health::Failing(error) => Err(unknown(format!(
            "Cannot watch {kind}s in the infra cluster: {error}"
        ))),
        Health::Synced => cache
            .get(pass, key)
            .ok_or_else(|| unknown(format!("{kind} {key} does not exist"))),
    }
}

fn unknown(message: String) -> Blocked {
    Blocked::UntilChange(Verdict::waiting(Reason::InstancetypeUnknown, message))
}

fn decide(facts: &Facts) -> Plan<'_> {
    let mark = facts
        .network_data
        .as_ref()
        .and_then(|secret| Some(Action::MarkMovable(secret, movable::mark(secret)?)));
    let obstacles = [
        facts.instancetype.as_ref().err(),
        facts.trial.as_ref().and_then(|trial| trial.as_ref().err()),
    ];
    Plan {
        actions: Actions::in_order(mark),
        status: status(facts),
        outcome: obstacles
            .into_iter()
            .flatten()
            .map(Blocked::outcome)
            .max()
            .unwrap_or_default(),
    }
}

/// While the instancetype cannot be read, the last known capacity stays.
fn status(
    Facts {
        template,
        instancetype,
        trial,
        now,
        ..
    }: &Facts,
) -> Option<KubevirtMachineTemplateStatus> {
    let mut status = template.status.clone().unwrap_or_default();
    let verdict = match instancetype {
        Err(blocked) => blocked.verdict()?.clone(),
        Ok(instancetype) => {
            let vm = Value::Object(template.spec.template.spec.vm_spec());
            let capacity = capacity::capacity(&vm, instancetype.as_ref());
            let has_memory = capacity.contains_key("memory");
            let amounts = capacity
                .into_iter()
                .map(|(name, amount)| (name, IntOrString::String(amount)));
            status.capacity = Some(amounts.collect());
            status.node_info = Some(capacity::node_info(&vm, instancetype.as_ref()));
            if has_memory {
                Verdict::good(Reason::CapacityKnown, "")
            } else {
                Verdict::waiting(
                    Reason::MemoryNotStated,
                    "The template gives no valid amount of memory",
                )
            }
        }
    };
    status.observed_generation = template.metadata.generation;
    let tried = trial
        .as_ref()
        .and_then(|trial| trial.as_ref().map_or_else(Blocked::verdict, Some));
    let fresh = [verdict.condition(CAPACITY_KNOWN)]
        .into_iter()
        .chain(tried.map(|tried| tried.condition(trial::VM_ACCEPTED)));
    // A ClusterClass's template may have been tried before it had that owner.
    let outdated = Vec::from_iter(trial.is_none().then_some(trial::VM_ACCEPTED));
    status.conditions = condition::merge_transient(
        &status.conditions,
        fresh.collect(),
        &outdated,
        status.observed_generation,
        *now,
    );
    Some(status)
}

async fn act(context: &Context<'_>, action: &Action<'_>) -> Result<Outcome, Failure> {
    match action {
        Action::MarkMovable(secret, patch) => context.client.merge(*secret, patch).await?,
    };
    Ok(Outcome::Settled)
}

async fn report(
    context: &Context<'_>,
    pass: &Pass,
    template: &KubevirtMachineTemplate,
    status: &KubevirtMachineTemplateStatus,
) -> client::Result<()> {
    let stored = template.status.clone().unwrap_or_default();
    if *status == stored {
        return Ok(());
    }
    let capacity = status.capacity.as_ref().map(|capacity| {
        let names = capacity
            .keys()
            .chain(stored.capacity.iter().flat_map(BTreeMap::keys));
        names.map(|name| (name, capacity.get(name))).collect()
    });
    let KubevirtMachineTemplateStatus {
        capacity: _,
        node_info,
        conditions,
        observed_generation,
    } = status;
    let patch = StatusPatch {
        capacity,
        node_info,
        conditions,
        observed_generation: *observed_generation,
    };
    context
        .templates
        .merge_status(pass, template, &patch)
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use capkv_api::names::label;
    use serde_json::json;

    use super::*;

    fn facts(instancetype: Result<Option<InstancetypeSpec>, Blocked>, metadata: Value) -> Facts {
        let template = json!({ "status": { "capacity": { "memory": "1Gi" } } });
        Facts {
            template: Arc::new(serde_json::from_value(template).unwrap()),
            network_data: serde_json::from_value(json!({ "metadata": metadata })).unwrap(),
            instancetype,
            trial: None,
            now: Timestamp::UNIX_EPOCH,
        }
    }

    #[test]
    fn the_last_known_capacity_stays_only_while_the_instancetype_is_unknown() {
        for (instancetype, expected) in [
            (Err(Blocked::Loading), None),
            (
                Err(unknown(String::new())),
                Some(("InstancetypeUnknown".into(), true)),
            ),
            (Ok(None), Some(("MemoryNotStated".into(), false))),
        ] {
            let status = decide(&facts(instancetype, json!({}))).status;
            let found = status.map(|status| {
                (
                    status.conditions[0].reason.clone().unwrap(),
                    status.capacity.unwrap().contains_key("memory"),
                )
            });
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn network_data_is_marked_only_if_nothing_else_moves_it() {
        let owner =
            json!({ "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "c", "uid": "u" });
        for (metadata, marks) in [
            (json!({}), 1),
            (json!({ "labels": { label::MOVE: "" } }), 0),
            (json!({ "ownerReferences": [owner] }), 0),
        ] {
            assert_eq!(decide(&facts(Ok(None), metadata)).actions.iter().count(), marks);
        }
    }
}
