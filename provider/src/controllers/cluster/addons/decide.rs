//! Which of a cluster's add-ons to make, edit or delete. No I/O.

use std::collections::BTreeMap;

use capkv_api::capi::Cluster;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};
use capkv_runtime::client::Error;
use capkv_runtime::digest;
use k8s_openapi::Resource;
use kube::core::ObjectMeta;
use serde_json::{Value, json};

use super::kinds::Kind;
use super::manifests::{self, Setting};
use crate::connections::placement::Placement;
use crate::images::Images;
use crate::status::{Blocked, Reason, Verdict};

/// The metadata of a cluster's add-ons, by kind and name.
pub type Existing = BTreeMap<(Kind, String), ObjectMeta>;

pub struct Facts {
    pub existing: Result<Existing, Blocked>,
    /// The operator lets the cluster's namespace have add-ons, and so their roles.
    pub is_allowed: bool,
    pub images: Images,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    Create(Value),
    Update(&'a ObjectMeta, Value),
    Delete(&'a ObjectMeta),
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub actions: Vec<(Kind, Action<'a>)>,
    /// As it is if no action fails.
    pub verdict: Option<Verdict>,
    /// The cluster has no add-ons and wants none, so its condition goes.
    pub is_finished: bool,
}

pub fn decide<'a>(
    object: &KubevirtCluster,
    cluster: &Cluster,
    placement: &Placement,
    facts: &'a Facts,
) -> Plan<'a> {
    let only = |verdict| Plan {
        verdict,
        ..Plan::default()
    };
    let existing = match &facts.existing {
        Ok(existing) => existing,
        Err(blocked) => return only(blocked.verdict().cloned()),
    };
    // What runs is left as it is while the wish is not valid.
    let wanted = match wanted(object, cluster, placement, facts) {
        Ok(wanted) => wanted,
        Err(cause) => {
            return only(Some(Verdict::problem(
                Reason::InvalidAddons,
                format!("spec.addons: {cause}"),
            )));
        }
    };
    let mut plan = only(Some(Verdict::good(Reason::AddonsInstalled, "")));
    let unwanted = existing
        .iter()
        .filter(|(key, found)| !wanted.contains_key(key) && found.deletion_timestamp.is_none());
    plan.actions
        .extend(unwanted.map(|((kind, _), found)| (*kind, Action::Delete(found))));
    for (key, mut manifest) in wanted {
        let digest = digest::hex(&[manifest.to_string().as_bytes()], 16);
        manifest["metadata"]["annotations"] = json!({ annotation::SOURCE_DIGEST: digest });
        match existing.get(&key) {
            Some(found)
                if found
                    .annotations
                    .iter()
                    .any(|all| all.get(annotation::SOURCE_DIGEST) == Some(&digest)) => {}
            Some(found) => plan.actions.push((key.0, Action::Update(found, manifest))),
            // The sidecars would fail until then, and their kubelet would wait ever longer to start them again.
            None if key.0 == Kind::Deployment && !cluster.initialization().control_plane_initialized => {
                plan.verdict = Some(Verdict::waiting(
                    Reason::WaitingForControlPlaneAvailable,
                    "Waiting for the tenant's API server",
                ));
            }
            None => plan
                .actions
                .push((key.0, Action::Create(owned(manifest, object, cluster)))),
        }
    }
    if object.spec.addons.is_none() && existing.is_empty() {
        (plan.verdict, plan.is_finished) = (None, true);
    }
    plan
}

fn wanted(
    object: &KubevirtCluster,
    cluster: &Cluster,
    placement: &Placement,
    facts: &Facts,
) -> Result<BTreeMap<(Kind, String), Value>, String> {
    let Some(addons) = &object.spec.addons else {
        return Ok(BTreeMap::new());
    };
    if !facts.is_allowed {
        return Err("this namespace is not among the provider's --addon-namespaces".into());
    }
    if addons.cloud_controller.is_some() || addons.storage.is_some() {
        if placement
            .secret
            .as_ref()
            .is_some_and(|secret| secret.namespace != object.ns())
        {
            return Err("a Pod can mount only an infra Secret of its own namespace".into());
        }
        if placement.secret.is_none() && placement.namespace != object.ns() {
            return Err("without an infra Secret, the VMs must be in the cluster's own namespace".into());
        }
        if object
            .spec
            .failure_domains()
            .iter()
            .any(|domain| domain.infra_cluster_secret_ref.is_some())
        {
            return Err(
                "cloudController and storage serve one infra cluster, and a failure domain names another"
                    .into(),
            );
        }
    }
    let setting = Setting {
        cluster,
        infra_secret: placement.secret.as_ref().map(|secret| secret.name.as_str()),
        infra_namespace: &placement.namespace,
        images: &facts.images,
    };
    let keyed = |manifest: Value| {
        let kind = manifest["kind"].as_str()?.parse().ok()?;
        Some((
            (kind, manifest["metadata"]["name"].as_str()?.to_owned()),
            manifest,
        ))
    };
    Ok(manifests::build(addons, &setting)?
        .into_iter()
        .filter_map(keyed)
        .collect())
}

/// By its labels it is deleted with the cluster, and by its owner once `clusterctl move` has taken that away.
fn owned(mut manifest: Value, object: &KubevirtCluster, cluster: &Cluster) -> Value {
    manifest["metadata"]["labels"] = json!({ label::ADDON: "", label::CLUSTER_NAME: cluster.name(), label::TEMPLATE_KIND: "extra-resource" });
    manifest["metadata"]["ownerReferences"] = json!([{
        "apiVersion": KubevirtCluster::API_VERSION, "kind": KubevirtCluster::KIND, "name": object.name(), "uid": object.unique_id(),
    }]);
    manifest
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem(Reason::AddonsFailed, format!("Cannot keep the add-ons: {error}"))
}

#[cfg(test)]
mod tests;
