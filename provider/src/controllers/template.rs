//! KubevirtMachineTemplate: tells autoscalers what a machine would offer, with no VM running.

use std::sync::Arc;

use capkv_api::capi::{self, Cluster, is_paused};
use capkv_api::condition;
use capkv_api::instancetype::InstancetypeSpec;
use capkv_api::machine::KubevirtMachineTemplate;
use capkv_api::meta::Meta;
use capkv_api::names::{is_object_name, label};
use capkv_runtime::client::{Key, Kind, Result};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use capkv_runtime::infra;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use crate::context::Context;
use crate::controllers::machine::cluster_namespace;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::{capacity, movable};

const KNOWN: &str = "CapacityKnown";

pub async fn reconcile(context: &Context<'_>, key: Key, pass: Pass) -> Result<Next> {
    let template = context.templates.get(&pass, &key);
    let Some(template) = template.filter(|it| context.passes_filter(it.as_ref()) && !it.is_deleting()) else {
        return Ok(Next::Forget);
    };
    let name = capi::owner(template.as_ref(), "Cluster").or(template.label(label::CLUSTER_NAME));
    let cluster = name.and_then(|name| context.clusters.get(&pass, &Key::new(&key.namespace, name)));
    if is_paused(template.as_ref(), cluster.as_deref()) {
        return Ok(Next::OnChange);
    }
    if let Some(name) = template.spec.template.spec.network_data_source().filter(|name| is_object_name(name))
        && let Some(secret) = context.secrets.read(&pass, &Key::new(&key.namespace, name)).await?
    {
        movable::mark(context.client, &secret).await?;
    }
    let vm = Value::Object(template.spec.template.spec.vm_spec());
    let stored = template.status.clone().unwrap_or_default();
    let mut status = stored.clone();
    let (verdict, next) = match instancetype(context, &pass, &template, cluster.as_deref(), &vm).await {
        Err(Halt::Loading) => return Ok(Next::OnChange),
        Err(Halt::Watched(verdict)) => (verdict, Next::OnChange),
        Err(Halt::Unwatched(verdict)) => (verdict, Next::Retry),
        Ok(instancetype) => {
            let capacity = capacity::capacity(&vm, instancetype.as_ref());
            let verdict = match capacity.contains_key("memory") {
                true => Verdict::good(KNOWN, ""),
                false => Verdict::waiting("MemoryNotStated", "The template gives no valid amount of memory"),
            };
            status.capacity =
                Some(capacity.into_iter().map(|(name, it)| (name, IntOrString::String(it))).collect());
            status.node_info = Some(capacity::node_info(&vm, instancetype.as_ref()));
            (verdict, Next::OnChange)
        }
    };
    status.observed_generation = template.metadata.generation;
    status.conditions = condition::merge(
        &stored.conditions,
        [verdict.condition(KNOWN)],
        status.observed_generation,
        Timestamp::now(),
    );
    if status != stored {
        let mut patch = json!(status);
        for (name, _) in stored.capacity.iter().flatten() {
            // Indexing adds a null, by which a merge patch removes what is no longer offered.
            let _ = &mut patch["capacity"][name];
        }
        context.templates.patch_status(&pass, &template, patch).await?;
    }
    Ok(next)
}

/// Looks in the infra cluster of the template's own Secret, else in its cluster's.
async fn instancetype(
    context: &Context<'_>,
    pass: &Pass,
    template: &KubevirtMachineTemplate,
    cluster: Option<&Cluster>,
    vm: &Value,
) -> std::result::Result<Option<InstancetypeSpec>, Halt> {
    let (reference, machine) = (&vm["instancetype"], &template.spec.template.spec);
    if reference.is_null() {
        return Ok(None);
    }
    let name = reference["name"].as_str().filter(|name| is_object_name(name));
    let name = name.ok_or_else(|| unknown("The template gives no name for its instancetype".into()))?;
    if capi::owner(template, "ClusterClass").is_some() {
        return Err(unknown("Only a Cluster's own copy of this template has an infra cluster to ask".into()));
    }
    let parent = cluster.and_then(|it| {
        context.kubevirt_clusters.get(pass, &Key::new(it.ns(), &it.spec.infrastructure_ref.name))
    });
    let inherited = parent.as_ref().and_then(|parent| parent.spec.infra_cluster_secret_ref.as_ref());
    let secret = infra::secret(template, [machine.infra_cluster_secret_ref.as_ref(), inherited]);
    let stated = machine.vm_metadata().and_then(|it| it.namespace.as_deref()).filter(|it| !it.is_empty());
    let namespace = stated.or(cluster_namespace(parent.as_deref(), secret.as_ref()));
    let site = context.site(pass, template, secret, namespace).await?;
    if let Some(refusal) = site.refusal {
        return Err(Halt::Watched(refusal));
    }
    // KubeVirt takes the kind in any case, singular or plural.
    let kind = reference["kind"].as_str().unwrap_or_default().to_lowercase();
    Ok(Some(match kind.starts_with("virtualmachineinstancetype") {
        true => {
            let cache = site.connection.instancetypes(pass, &site.namespace);
            read(&cache, pass, &Key::new(&site.namespace, name))?.spec.clone()
        }
        false => read(&site.connection.cluster_instancetypes(pass), pass, &Key::new("", name))?.spec.clone(),
    }))
}

fn read<K: Kind + PartialEq>(cache: &Cache<K>, pass: &Pass, key: &Key) -> std::result::Result<Arc<K>, Halt> {
    let kind = K::kind(&());
    match cache.health(pass) {
        Health::Loading => Err(Halt::Loading),
        Health::Failing(error) => Err(unknown(format!("Cannot watch {kind}s in the infra cluster: {error}"))),
        Health::Synced => cache.get(pass, key).ok_or_else(|| unknown(format!("{kind} {key} does not exist"))),
    }
}

fn unknown(message: String) -> Halt {
    Halt::Watched(Verdict::waiting("InstancetypeUnknown", message))
}
