//! What happens to the guarded cluster, one at a time and once it is whole.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use super::super::stage::{FAR, NAMESPACE, Side};
use super::{Guarded, Harm, NAME, Phase, Role, State};
use crate::api::{Api, merged};
use crate::kinds::{CLUSTER, KV_CLUSTER, KV_MACHINE, Kind, MACHINE, VMI};
use crate::stand_in::kubevirt::steer::{self, Command, Ending};
use crate::wait::{eventually, within};

/// For what the provider does while faults go on.
const STORM_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    Crash,
    Drain,
    DrainAfterCrash,
    LostHost,
    Restore,
    DeleteCluster,
}

impl Incident {
    pub const ALL: [Self; 6] = [
        Self::Crash,
        Self::Drain,
        Self::DrainAfterCrash,
        Self::LostHost,
        Self::Restore,
        Self::DeleteCluster,
    ];
}

impl Guarded<'_> {
    /// Returns what it hit.
    pub async fn bring_about(&self, incident: Incident, random: &mut Rng) -> Result<String> {
        let mut state = self.state.lock().await;
        let mut names: Vec<String> = state.guests.keys().cloned().collect();
        random.shuffle(&mut names);
        let (harm, count) = match incident {
            Incident::Restore => return self.restore(&state, random).await,
            Incident::DeleteCluster => return self.delete_cluster(&mut state, random).await,
            Incident::DrainAfterCrash => {
                names.retain(|name| state.guests[name].role == Role::Member);
                drop(state);
                return self.drain_after_crash(&names, random).await;
            }
            Incident::Crash => (Harm::Crashed, 1),
            Incident::LostHost => (Harm::HostLost, 1),
            Incident::Drain => (Harm::Evicted, random.usize(2..=4)),
        };
        names.truncate(count);
        self.harm(&mut state, &names, harm, random).await?;
        Ok(names.join(" "))
    }

    /// The first member crashes. The others are evicted once the provider has shown that it knows of that.
    async fn drain_after_crash(&self, members: &[String], random: &mut Rng) -> Result<String> {
        let (crashed, others) = members.split_at(1);
        self.harm(&mut *self.state.lock().await, crashed, Harm::Crashed, random)
            .await?;
        within(STORM_PATIENCE, async || {
            let state = self.state.lock().await;
            let is_known = state.guests.get(&crashed[0]).is_none_or(|guest| guest.is_leaving);
            ensure!(is_known, "{} is not yet to be replaced", crashed[0]);
            Ok(())
        })
        .await?;
        self.harm(&mut *self.state.lock().await, others, Harm::Evicted, random)
            .await?;
        Ok(members.join(" "))
    }

    async fn harm(&self, state: &mut State, names: &[String], harm: Harm, random: &mut Rng) -> Result<()> {
        for name in names {
            let guest = state.guests.get_mut(name).context("no such guest")?;
            guest.harm = Some(harm);
            let infra = self
                .stage
                .api(Side::Infra)
                .within(if guest.is_far { FAR } else { NAMESPACE });
            match harm {
                Harm::HostLost => eventually(|| steer::lose_host(&infra, name, true)).await?,
                // This is KubeVirt's answer to an eviction. The host has the machine's name.
                Harm::Evicted => {
                    _ = eventually(|| steer::report(&infra, name, json!({ "evacuationNodeName": name })))
                        .await?
                }
                Harm::Crashed => {
                    eventually(|| steer::end_guest(&infra, name, Ending::Crash)).await?;
                    if guest.role == Role::Member && !guest.is_persistent && random.bool() {
                        infra
                            .until(VMI, name, |vmi| vmi["status"]["phase"] == "Failed")
                            .await?;
                        eventually(|| steer::virtctl(&infra, name, Command::Start)).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Every management object is lost, and comes back in any order with a new UID, no owner and no status.
    async fn restore(&self, state: &State, random: &mut Rng) -> Result<String> {
        let api = self.stage.api(Side::Management);
        let mut backup = Vec::new();
        for (kind, name) in objects(state, random) {
            let object = eventually(|| api.get(kind, &name)).await?;
            let metadata = &object["metadata"];
            let kept = ["labels", "annotations", "finalizers"].map(|field| (field, metadata[field].clone()));
            let copy = json!({ "metadata": Value::from_iter(kept), "spec": object["spec"] });
            // The provider must not take the loss for a deletion.
            eventually(|| api.annotate(kind, &name, "cluster.x-k8s.io/paused", Some(""))).await?;
            eventually(|| erase(api, kind, &name)).await?;
            backup.push((kind, name, merged(json!({}), copy)));
        }
        random.shuffle(&mut backup);
        for (kind, name, copy) in &backup {
            tokio::time::sleep(Duration::from_millis(random.u64(..150))).await;
            eventually(|| api.ensure(*kind, name, copy.clone())).await?;
        }
        Ok(format!("{} objects", backup.len()))
    }

    /// The next cluster has the same name, and so have its machines.
    async fn delete_cluster(&self, state: &mut State, random: &mut Rng) -> Result<String> {
        let api = self.stage.api(Side::Management);
        state.phase = Phase::Deleting;
        for (kind, name) in objects(state, random) {
            match kind {
                MACHINE => eventually(|| erase(api, kind, &name)).await?,
                _ => eventually(|| api.delete(kind, &name)).await?,
            }
        }
        Ok(NAME.into())
    }
}

/// In a random order.
fn objects(state: &State, random: &mut Rng) -> Vec<(Kind, String)> {
    let machines = state
        .guests
        .keys()
        .flat_map(|name| [(MACHINE, name.clone()), (KV_MACHINE, name.clone())]);
    let mut objects: Vec<_> = machines
        .chain([(CLUSTER, NAME.into()), (KV_CLUSTER, NAME.into())])
        .collect();
    random.shuffle(&mut objects);
    objects
}

/// Deletes an object whatever its finalizers.
async fn erase(api: &Api, kind: Kind, name: &str) -> Result<()> {
    api.delete(kind, name).await?;
    if api.find(kind, name).await?.is_some() {
        api.patch(kind, name, json!({ "metadata": { "finalizers": null } }))
            .await?;
    }
    Ok(())
}
