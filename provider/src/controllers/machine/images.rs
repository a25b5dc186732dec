//! Has a new VM clone its disks from the image cache, once that holds their images. No I/O.

use std::cmp::Reverse;
use std::sync::Arc;

use capkv_api::cluster::ImageCache;
use capkv_api::kubevirt::DataVolume;
use capkv_api::meta::Meta;
use capkv_runtime::client::{Error, Key, NewObject, Patch};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

use super::lifecycle::NewMachine;
use crate::status::{Blocked, Reason, Severity, Verdict};
use crate::vm::image_cache::{self, Image};
use crate::vm::readiness;

/// How long an import may take to start, and to finish, before machines that know another way to its image try that.
const TIME_TO_START: SignedDuration = SignedDuration::from_mins(5);
const TIME_TO_FINISH: SignedDuration = SignedDuration::from_mins(30);

#[derive(Debug)]
pub struct Facts {
    pub settings: ImageCache,
    /// All in the VM's namespace.
    pub cached: Vec<Arc<DataVolume>>,
    pub now: Timestamp,
}

#[derive(Debug)]
pub enum Action<'a> {
    Import(Box<NewObject<Value>>),
    /// Adds the cluster's label.
    Use(&'a DataVolume, Patch),
}

/// Also returns what the VM has to wait for, if anything.
pub fn decide<'a>(
    vm_spec: &mut Map<String, Value>,
    new: &NewMachine,
    facts: &'a Facts,
) -> (Vec<Action<'a>>, Option<Blocked>) {
    let cluster = Key::new(new.owner.ns(), &new.owner.spec.cluster_name);
    let (user, mut actions, mut delay) = (image_cache::user_label(&cluster), Vec::new(), None);
    for (index, image) in image_cache::images(vm_spec, &facts.settings) {
        let Some(entry) = choose(&image, &user, facts) else {
            let (import, verdict) = import(&image, &cluster, facts);
            actions.extend(import);
            delay = delay.or(Some(verdict));
            continue;
        };
        // Another's unfinished import gets no label, so that it goes when its owner gives it up.
        let is_needed = image_cache::is_filled(entry) || image.is_imported_by(entry);
        if is_needed && entry.label(&user).is_none() {
            actions.push(Action::Use(
                entry,
                Patch::new().label(&user, cluster.name.as_str()),
            ));
        }
        delay = delay.or(readiness::unfinished(entry));
        vm_spec["dataVolumeTemplates"][index]["spec"]["source"] =
            json!({ "pvc": { "namespace": new.placement.namespace, "name": entry.name() } });
    }
    (actions, delay.map(Blocked::UntilChange))
}

/// The entry to clone or to wait for. Entries of one tag may hold different images, so a cluster stays with the one
/// that it uses. If it uses several, the largest came first: a further one is made only for a disk that none fits.
fn choose<'a>(image: &Image, user: &str, facts: &'a Facts) -> Option<&'a DataVolume> {
    let is_under_way = |entry: &DataVolume| time_left(entry, facts.now).is_some();
    let entries = facts.cached.iter().map(Arc::as_ref);
    entries
        .filter(|entry| image.fits(entry) && !entry.is_deleting())
        .filter(|entry| image_cache::is_filled(entry) || is_under_way(entry) || image.is_imported_by(entry))
        .max_by_key(|entry| {
            let state = (
                image_cache::is_used_by(entry, user),
                image_cache::is_filled(entry),
                is_under_way(entry),
            );
            (
                state,
                image_cache::bytes(entry),
                Reverse(created(entry)),
                entry.name(),
            )
        })
}

/// How much longer an import is worth waiting for. A mistake in somebody's reference or credentials must not hold up
/// those who have the right ones.
pub fn time_left(entry: &DataVolume, now: Timestamp) -> Option<SignedDuration> {
    readiness::unfinished(entry).filter(|verdict| verdict.severity != Severity::Problem)?;
    let mut conditions = entry.status.iter().flat_map(|status| &status.conditions);
    // CDI reports `Completed` between the end of the importer and the phase `Succeeded`.
    let has_started = conditions.any(|condition| {
        condition.kind == "Running" && (condition.is_true() || condition.reason == "Completed")
    });
    let limit = if has_started {
        TIME_TO_FINISH
    } else {
        TIME_TO_START
    };
    Some(limit - now.duration_since(created(entry)?)).filter(SignedDuration::is_positive)
}

fn created(entry: &DataVolume) -> Option<Timestamp> {
    entry.metadata.creation_timestamp.as_ref().map(|time| time.0)
}

/// Makes a new entry, unless one that is being deleted still has its name.
fn import<'a>(image: &Image, cluster: &Key, facts: &Facts) -> (Option<Action<'a>>, Verdict) {
    let named = |name: &str| facts.cached.iter().find(|entry| entry.name() == name);
    let name = match named(&image.shared_name()) {
        Some(stuck) if !stuck.is_deleting() => image.own_name(),
        _ => image.shared_name(),
    };
    let waiting = |what: &str| Verdict::waiting(Reason::DVPending, format!("DataVolume {name} {what}"));
    if named(&name).is_some() {
        return (None, waiting("is being deleted, and will be made anew"));
    }
    let entry = image.data_volume(&name, cluster);
    (Some(Action::Import(Box::new(entry))), waiting("is being made"))
}

pub fn failed(error: &Error) -> Verdict {
    Verdict::problem(
        Reason::ImageCacheFailed,
        format!("Cannot use the image cache: {error}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: &str = "2026-01-01T12:00:00Z";

    fn image(repository: &str, size: &str) -> Image {
        let disk = json!({
            "source": { "registry": { "url": format!("docker://{repository}@sha256:aa") } },
            "storage": { "resources": { "requests": { "storage": size } } },
        });
        let vm = Map::from_iter([("dataVolumeTemplates".into(), json!([{ "spec": disk }]))]);
        image_cache::images(&vm, &ImageCache::default()).next().unwrap().1
    }

    /// From words: its name, repository, size, age in minutes, the state of its import, and the cluster that uses it.
    fn entry(words: &str) -> Arc<DataVolume> {
        let [name, repository, size, age, state, user] = words.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{words}")
        };
        let new = image(repository, size).data_volume(name, &Key::new("team", user));
        let mut entry = serde_json::to_value(new).unwrap();
        let age = SignedDuration::from_mins(age.parse().unwrap());
        entry["metadata"]["creationTimestamp"] = json!((NOW.parse::<Timestamp>().unwrap() - age).to_string());
        let running = if state == "Running" { "True" } else { "False" };
        let condition = json!({ "type": "Running", "status": running, "reason": state, "message": "words" });
        entry["status"] = match state {
            "Succeeded" | "Deleted" => json!({ "phase": "Succeeded" }),
            _ => json!({ "phase": "ImportInProgress", "conditions": [condition] }),
        };
        if state == "Deleted" {
            entry["metadata"]["deletionTimestamp"] = json!(NOW);
        }
        Arc::new(serde_json::from_value(entry).unwrap())
    }

    fn facts(entries: &[&str]) -> Facts {
        Facts {
            settings: ImageCache::default(),
            cached: entries.iter().copied().map(entry).collect(),
            now: NOW.parse().unwrap(),
        }
    }

    #[test]
    fn a_disk_keeps_its_entry_and_waits_for_no_stuck_import_but_its_own() {
        let (image, user) = (
            image("own", "8Gi"),
            image_cache::user_label(&Key::new("team", "we")),
        );
        for (entries, expected) in [
            (&["a other 4Gi 60 Succeeded they"][..], Some("a")),
            (&["a other 9Gi 60 Succeeded they"], None),
            (&["a own 8Gi 60 Deleted we"], None),
            (&["a other 8Gi 29 Running they"], Some("a")),
            (&["a other 8Gi 30 Running they"], None),
            (&["a other 8Gi 29 Completed they"], Some("a")),
            (&["a other 8Gi 4 ContainerCreating they"], Some("a")),
            (&["a other 8Gi 5 ContainerCreating they"], None),
            (&["a other 8Gi 0 ImagePullFailed they"], None),
            (&["a own 4Gi 0 Error we"], None),
            (&["a own 8Gi 60 Error they"], Some("a")),
            (
                &["a own 8Gi 60 Error we", "b other 8Gi 1 Running they"],
                Some("b"),
            ),
            (
                &["a own 8Gi 1 Succeeded we", "b own 4Gi 2 Succeeded we"],
                Some("a"),
            ),
            (
                &["a own 8Gi 1 Succeeded we", "b other 8Gi 2 Succeeded we"],
                Some("b"),
            ),
            (
                &["a own 4Gi 1 Succeeded they", "b own 8Gi 2 Running they"],
                Some("a"),
            ),
            (
                &["a own 8Gi 2 Succeeded they", "b own 4Gi 1 Succeeded we"],
                Some("b"),
            ),
        ] {
            assert_eq!(
                choose(&image, &user, &facts(entries)).map(Meta::name),
                expected,
                "{entries:?}"
            );
        }
    }

    #[test]
    fn a_new_entry_has_the_shared_name_unless_a_stuck_import_holds_it() {
        let image = image("own", "8Gi");
        let (shared, own) = (image.shared_name(), image.own_name());
        let stuck = format!("{shared} other 8Gi 60 Error they");
        let deleted = |name: &str| format!("{name} own 8Gi 60 Deleted we");
        for (entries, expected) in [
            (&[][..], Some(&shared)),
            (&[stuck.as_str()], Some(&own)),
            (&[&deleted(&shared)], None),
            (&[&stuck, &deleted(&own)], None),
        ] {
            let made = match import(&image, &Key::new("team", "we"), &facts(entries)).0 {
                Some(Action::Import(entry)) => entry.metadata.name,
                _ => None,
            };
            assert_eq!(made.as_ref(), expected, "{entries:?}");
        }
    }
}
