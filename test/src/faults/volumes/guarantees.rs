//! No volume is lost, leaked or attached twice.

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use anyhow::{Result, ensure};
use futures::StreamExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use super::VMS;
use super::claims::Claim;
use crate::api::{Api, items, name, text, uid};
use crate::faults::invariants::Breaches;
use crate::kinds::{DATA_VOLUME, SNAPSHOT, VM, VMI};
use crate::stand_in::{Task, watchable};

/// The tenant's volumes that a VM or an instance has, is to get, or has not let go yet.
pub fn holds(object: &Value) -> BTreeSet<&str> {
    let lists = [
        &object["spec"]["template"]["spec"]["volumes"],
        &object["spec"]["volumes"],
        &object["status"]["volumeStatus"],
    ];
    let names = lists
        .into_iter()
        .flat_map(items)
        .map(|entry| text(&entry["name"]));
    names.filter(|name| name.starts_with("pvc-")).collect()
}

pub fn is_ready_in(instance: &Value, volume: &str) -> bool {
    let statuses = items(&instance["status"]["volumeStatus"]);
    statuses
        .iter()
        .any(|status| status["name"] == volume && status["phase"] == "Ready")
}

/// One watch shows the changes of all instances in their order. A new list replaces all that it has shown.
pub fn watch_attachments(api: &Api, breaches: Breaches) -> Task {
    let events = watcher(watchable(api, VMI), watcher::Config::default()).default_backoff();
    Task::new(tokio::spawn(async move {
        let (mut events, mut instances) = (pin!(events), BTreeMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => instances.clear(),
                Ok(watcher::Event::InitApply(instance) | watcher::Event::Apply(instance)) => {
                    instances.insert(instance.metadata.name.clone(), json!(instance));
                }
                _ => continue,
            }
            let mut seen = BTreeSet::new();
            for volume in instances.values().flat_map(holds) {
                if !seen.insert(volume) {
                    breaches.report(format!("{volume} is attached twice"));
                }
            }
        }
    }))
}

/// For when no call is under way.
pub async fn check(api: &Api, claims: &[Claim]) -> Result<()> {
    let mut found = api.list(DATA_VOLUME, "").await?;
    for volume in claims.iter().flat_map(|claim| &claim.volume) {
        let same = found.extract_if(.., |found| uid(found) == volume.context["serial"]);
        ensure!(same.count() == 1, "{} was lost", volume.id);
    }
    found.extend(api.list(SNAPSHOT, "").await?);
    ensure!(
        found.is_empty(),
        "leaked: {:?}",
        Vec::from_iter(found.iter().map(name))
    );
    for vm in VMS {
        let attached = claims.iter().filter(|claim| claim.vm == Some(vm));
        let attached =
            BTreeSet::from_iter(attached.flat_map(|claim| &claim.volume).map(|volume| &*volume.id));
        for kind in [VM, VMI] {
            let object = api.get(kind, vm).await?;
            let held = holds(&object);
            ensure!(
                held == attached,
                "{} {vm} has {held:?}, and should have {attached:?}",
                kind.name
            );
        }
    }
    Ok(())
}
