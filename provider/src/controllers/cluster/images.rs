//! Lets go of the cached images that a cluster no longer refers to. Its last user deletes an image.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::{DataVolume, DataVolumeStatus};
use capkv_api::machine::KubevirtMachineSpec;
use capkv_api::meta::Meta;
use capkv_api::resource;
use capkv_runtime::client::{Error, Key, Patch, Result};
use capkv_runtime::controller::actions::Outcome;
use capkv_runtime::controller::cache::Health;
use kube::api::DeleteParams;
use serde_json::Value;

use super::lifecycle::{Stage, cluster_name, living_place};
use super::scope::Scope;
use crate::status::{Failure, Reason, Verdict};
use crate::vm::image_cache::{self, Image};

resource! {
    /// A DataVolume, read for what it is filled from.
    Disk(Value, DataVolumeStatus) in "cdi.kubevirt.io", "v1beta1", "datavolumes"
}

pub struct Facts {
    /// The cluster's label on the images that it uses.
    user: String,
    /// Those with that label to which nothing of the cluster refers.
    unused: Vec<Arc<DataVolume>>,
    /// The names of those from which a disk is still being filled, whoever it belongs to.
    being_cloned: BTreeSet<String>,
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    /// Takes this label off.
    Release(&'a DataVolume, &'a str),
    Delete(&'a DataVolume),
}

#[derive(Debug, Default)]
pub struct Plan<'a> {
    pub actions: Vec<Action<'a>>,
    /// Why an image that is not needed is still held. Only trying again shows the end of that.
    pub delay: Option<Verdict>,
}

/// `None` if there is nothing to look for in this stage.
pub async fn observe(scope: &Scope<'_>, stage: &Stage<'_>) -> Result<Option<Facts>> {
    let (object, Some(name)) = (scope.object(), cluster_name(scope.object())) else {
        return Ok(None);
    };
    let cluster = Key::new(object.ns(), name);
    let user = image_cache::user_label(&cluster);
    let (namespace, unused) = match (stage, living_place(&scope.seen, stage), &object.spec.image_cache) {
        // It may have had the cache on earlier.
        (Stage::Releasing(Some(placement)), ..) => {
            let listed = match scope
                .services()?
                .client()
                .list_if_served(&placement.namespace, &user)
                .await
            {
                Err(error) if error.is_forbidden() => Vec::new(),
                listed => listed?,
            };
            (
                &placement.namespace,
                Vec::from_iter(listed.into_iter().map(Arc::new)),
            )
        }
        (_, Some((_, placement)), Some(settings)) => {
            let all = scope
                .infra()?
                .connection
                .cached_images(scope.pass, &placement.namespace)
                .all(scope.pass);
            let is_unused = |entry: &&Arc<DataVolume>| {
                entry.label(&user).is_some()
                    && !may_be_needed(scope, &cluster, settings, |image| image.needs(entry, &all, &user))
            };
            (
                &placement.namespace,
                all.iter().filter(is_unused).cloned().collect(),
            )
        }
        _ => return Ok(None),
    };
    let mut disks = Vec::new();
    if !unused.is_empty() {
        disks = scope.services()?.client().list::<Disk>(namespace, "").await?;
    }
    Ok(Some(Facts {
        user,
        unused,
        being_cloned: disks.iter().filter_map(unfinished_source).collect(),
    }))
}

/// A template counts too, so that a pool with no machine comes back with the image that it had.
fn may_be_needed(
    scope: &Scope<'_>,
    cluster: &Key,
    settings: &ImageCache,
    needs: impl Fn(&Image) -> bool,
) -> bool {
    let Scope { context, pass, .. } = *scope;
    let refers = |spec: &KubevirtMachineSpec| {
        image_cache::images(&spec.vm_spec(), settings).any(|(_, image)| needs(&image))
    };
    let templates = context.templates.group(pass, cluster);
    if context.templates.health(pass) != Health::Synced
        || templates
            .iter()
            .any(|template| refers(&template.spec.template.spec))
    {
        return true;
    }
    let machines = context.machines_of(pass, cluster);
    // With neither, a restore may not have brought them back yet.
    (templates.is_empty() && machines.is_empty()) || machines.iter().any(|machine| refers(&machine.spec))
}

fn unfinished_source(disk: &Disk) -> Option<String> {
    let is_filled = disk
        .status
        .as_ref()
        .is_some_and(|status| status.phase == "Succeeded");
    let source = disk.spec["source"]["pvc"]["name"].as_str();
    source
        .filter(|_| !is_filled && !disk.is_deleting())
        .map(Into::into)
}

pub fn decide(facts: &Result<Facts>) -> Plan<'_> {
    let mut plan = Plan::default();
    let facts = match facts {
        Ok(facts) => facts,
        Err(error) => {
            return Plan {
                delay: Some(failed(error)),
                ..plan
            };
        }
    };
    for image in facts.unused.iter().filter(|image| !image.is_deleting()) {
        if image_cache::users(image).any(|other| other != facts.user) {
            plan.actions.push(Action::Release(image, &facts.user));
        } else if facts.being_cloned.contains(image.name()) {
            let message = format!("Waiting for the clones of DataVolume {} to be made", image.name());
            plan.delay = Some(Verdict::waiting(Reason::Deleting, message));
        } else {
            plan.actions.push(Action::Delete(image));
        }
    }
    plan
}

/// Each write fails if the image has changed, so one that has just got another user stays.
pub async fn act(scope: &Scope<'_>, action: &Action<'_>) -> std::result::Result<Outcome, Failure> {
    let client = scope.services()?.client();
    match action {
        Action::Release(image, user) => client
            .merge(*image, &Patch::new().label(user, None))
            .await
            .map(drop)?,
        Action::Delete(image) => {
            client
                .delete_unchanged(*image, DeleteParams::background())
                .await?;
            let message = format!(
                "Deleted DataVolume {}, an image that nothing refers to",
                Key::of(*image)
            );
            scope.context.tell(scope.object(), Reason::ImageDeleted, &message);
        }
    }
    Ok(Outcome::Settled)
}

fn failed(error: &Error) -> Verdict {
    Verdict::problem(
        Reason::ImageCacheFailed,
        format!("Cannot look for unused images: {error}"),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_its_last_user_deletes_an_image_and_not_while_it_is_cloned() {
        let [own, other] = ["own", "other"].map(|name| image_cache::user_label(&Key::new("team", name)));
        for (labels, clone_phase, expected) in [
            (json!({ &own: "" }), "Succeeded", "delete"),
            (json!({ &own: "" }), "CloneInProgress", "wait"),
            (json!({ &own: "" }), "", "wait"),
            (json!({ &own: "", &other: "" }), "CloneInProgress", "release"),
            (json!({ &own: "", &other: "" }), "Succeeded", "release"),
        ] {
            let image = json!({ "metadata": { "name": "image", "labels": labels } });
            let clone = json!({ "spec": { "source": { "pvc": { "name": "image" } } }, "status": { "phase": clone_phase } });
            let facts = Ok(Facts {
                user: own.clone(),
                unused: vec![Arc::new(serde_json::from_value(image).unwrap())],
                being_cloned: unfinished_source(&serde_json::from_value(clone).unwrap())
                    .into_iter()
                    .collect(),
            });
            let plan = decide(&facts);
            let found = match (&plan.actions[..], &plan.delay) {
                ([Action::Delete(_)], None) => "delete",
                ([Action::Release(..)], None) => "release",
                ([], Some(_)) => "wait",
                _ => "something else",
            };
            assert_eq!(found, expected, "{labels} {clone_phase}");
        }
    }
}
