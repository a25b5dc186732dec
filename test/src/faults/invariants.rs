//! The invariants that show in objects, checked at each change.

use std::collections::{HashMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::StreamExt;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::guarded;
use super::stage::{Side, Stage};
use super::workload::{Wishes, namespace_of};
use crate::api::Api;
use crate::kinds::{KV_MACHINE, Kind, MACHINE, NODE, SERVICE, VM};
use crate::stand_in::{Task, watchable};
use crate::wait::eventually;

pub const MACHINE_LABEL: &str = "capk.cluster.x-k8s.io/kubevirt-machine-name";
pub const SERVICE_LABEL: &str = "cluster.x-k8s.io/tenant-service-name";

/// The invariants that have been broken.
#[derive(Clone, Default)]
pub struct Breaches(watch::Sender<Vec<String>>);

impl Breaches {
    pub(super) fn report(&self, breach: String) {
        crate::sandbox::log(format!("breach: {breach}"));
        self.0.send_modify(|all| all.push(breach));
    }

    pub fn check(&self) -> Result<()> {
        let all = self.0.borrow();
        ensure!(all.is_empty(), "{}", all.join("; "));
        Ok(())
    }

    pub(super) async fn first(&self) -> anyhow::Error {
        let _ = self.0.subscribe().wait_for(|all| !all.is_empty()).await;
        anyhow!("{}", self.0.borrow().join("; "))
    }
}

pub fn watch(stage: &Stage) -> Vec<Task> {
    let [management, infra, tenant] = Side::ALL.map(|side| stage.api(side));
    let watched = [
        (management, KV_MACHINE),
        (management, MACHINE),
        (&infra.within(""), VM),
        (infra, SERVICE),
        (&tenant.within(""), NODE),
    ];
    let start = |(api, kind): (&Api, Kind)| {
        let judge = Judge {
            kind,
            infra: infra.clone(),
            wishes: stage.wishes.clone(),
            breaches: stage.breaches.clone(),
            first_uids: HashMap::new(),
        };
        Task::new(tokio::spawn(judge.follow(watchable(api, kind))))
    };
    watched.into_iter().map(start).collect()
}

struct Judge {
    kind: Kind,
    infra: Api,
    wishes: Arc<Mutex<Wishes>>,
    breaches: Breaches,
    /// By the machine or Service that the object was made for.
    first_uids: HashMap<String, Option<String>>,
}

impl Judge {
    /// The watch resumes where it broke off. If it cannot, a new list shows what went meanwhile.
    async fn follow(mut self, api: kube::Api<DynamicObject>) {
        let mut events = pin!(watcher::watcher(api, watcher::Config::default()));
        let (mut known, mut listed) = (HashMap::new(), HashSet::new());
        while let Some(event) = events.next().await {
            let mut changes = Vec::new();
            match event {
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    listed.insert(object.uid());
                    known.insert(object.uid(), object.clone());
                    changes.push((object, false));
                }
                Ok(Event::InitDone) => {
                    changes.extend(
                        known
                            .extract_if(|uid, _| !listed.contains(uid))
                            .map(|(_, object)| (object, true)),
                    );
                }
                Ok(Event::Delete(object)) => {
                    known.remove(&object.uid());
                    changes.push((object, true));
                }
            }
            for (object, is_gone) in changes {
                if let Err(breach) = self.judge(&object, is_gone).await {
                    self.breaches.report(format!("{breach:#}"));
                }
            }
        }
    }

    async fn judge(&mut self, object: &DynamicObject, is_gone: bool) -> Result<()> {
        let name = object.name_any();
        if guarded::owns(&name) {
            return Ok(());
        }
        match self.kind {
            VM | SERVICE => {
                let (what, label) = if self.kind == VM {
                    ("VM", MACHINE_LABEL)
                } else {
                    ("mirror", SERVICE_LABEL)
                };
                let Some(owner) = object.labels().get(label) else {
                    return Ok(());
                };
                let first = self.first_uids.entry(owner.clone()).or_insert(object.uid());
                ensure!(*first == object.uid(), "{owner} got a second {what}");
                let is_going = is_gone || object.metadata.deletion_timestamp.is_some();
                ensure!(
                    !(is_going && self.is_wanted(owner)),
                    "the {what} of {owner} was deleted, and should live"
                );
            }
            MACHINE => {
                let is_condemned = object
                    .annotations()
                    .contains_key("cluster.x-k8s.io/remediate-machine");
                ensure!(
                    !(is_condemned && self.is_wanted(&name)),
                    "{name} is to be replaced, and its VM lives"
                );
            }
            // A VM never returns, so one that is there now was there then.
            _ if is_gone => {
                let infra = self.infra.within(namespace_of(&name));
                let is_live = self.is_wanted(&name) || eventually(|| infra.find(VM, &name)).await?.is_some();
                ensure!(!is_live, "{} {name} went before its VM", self.kind.name);
            }
            _ => {}
        }
        Ok(())
    }

    fn is_wanted(&self, name: &str) -> bool {
        let wishes = self.wishes.lock();
        wishes.machines.contains_key(name) || wishes.services.contains_key(name)
    }
}
