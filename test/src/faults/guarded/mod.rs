//! A second cluster, with three members and two workers, to which incidents happen while the faults go on.
//! One member is in another failure domain. Each VM has a host of its own, so that one can be lost.

mod cluster_api;
mod guarantees;
mod incidents;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::Mutex;

use super::stage::Stage;
use crate::api::{is_ready, name};
use crate::sandbox;
pub use incidents::Incident;
use world::World;

/// The cluster's name. With a hyphen, it begins the names of all its objects.
pub const NAME: &str = "g";
const TICK: Duration = Duration::from_millis(150);

/// Whether an object of this name is the cluster's.
pub fn owns(name: &str) -> bool {
    name.split('-').next() == Some(NAME)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Member,
    Worker,
}

impl Role {
    fn desired(self) -> usize {
        if self == Self::Member { 3 } else { 2 }
    }
}

/// What Cluster API and the guest know of one machine.
#[derive(Clone, Debug)]
struct Guest {
    role: Role,
    is_persistent: bool,
    is_far: bool,
    /// The UID of the instance that joined the cluster. No other can.
    joined: Option<String>,
    harm: Option<Harm>,
    /// The API address has been seen to leave it out, for as long as it does not answer.
    is_left_out: bool,
    /// Its Machine is being deleted.
    is_leaving: bool,
    has_left_etcd: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Crashed,
    Evicted,
    HostLost,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    NotWanted,
    Wanted,
    Deleting,
}

#[derive(Default)]
struct State {
    phase: Phase,
    guests: BTreeMap<String, Guest>,
    /// It starts anew with each cluster, so that names are used again.
    made: usize,
}

pub struct Guarded<'a> {
    stage: &'a Stage,
    /// Held during a tick, and while an incident is brought about.
    state: Mutex<State>,
}

impl<'a> Guarded<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        Self {
            stage,
            state: Mutex::default(),
        }
    }

    pub async fn create(&self) {
        let mut state = self.state.lock().await;
        if state.phase == Phase::NotWanted {
            state.phase = Phase::Wanted;
        }
    }

    /// Checks the guarantees, and plays Cluster API and the guests. Never returns.
    pub async fn run(&self) -> Result<()> {
        loop {
            if let Err(error) = self.tick().await {
                sandbox::log(format!("cluster {NAME}: {error:#}"));
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn tick(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        if state.phase == Phase::NotWanted {
            return Ok(());
        }
        let world = World::read(self.stage).await?;
        let breaches = guarantees::breaches(&state, &world);
        if breaches.is_empty() {
            return cluster_api::step(self.stage, &mut state, &world).await;
        }
        breaches
            .into_iter()
            .for_each(|breach| self.stage.breaches.report(breach));
        Ok(())
    }

    /// Checks the guarantees once, with nothing else done.
    pub async fn check_guarantees(&self) -> Result<()> {
        let breaches = guarantees::breaches(&*self.state.lock().await, &World::read(self.stage).await?);
        ensure!(breaches.is_empty(), "{}", breaches.join("; "));
        Ok(())
    }

    /// Whether the last incident has been made good.
    pub async fn check_whole(&self) -> Result<()> {
        let state = self.state.lock().await;
        if state.phase == Phase::NotWanted {
            return Ok(());
        }
        let world = World::read(self.stage).await?;
        ensure!(
            state.phase == Phase::Wanted,
            "cluster {NAME} is still being deleted: {}",
            world.conditions()
        );
        let is_sound = |guest: &Guest| guest.joined.is_some() && guest.harm.is_none();
        ensure!(
            state.guests.len() == Role::Member.desired() + Role::Worker.desired()
                && state.guests.values().all(is_sound)
                && world.kubevirt_machines.iter().all(is_ready),
            "cluster {NAME} is not whole: {:?} {}",
            state.guests,
            world.conditions()
        );
        for machine in &world.kubevirt_machines {
            let (name, metadata) = (name(machine), &machine["metadata"]);
            ensure!(
                metadata["labels"]["capk.cluster.x-k8s.io/evacuating"].is_null(),
                "{name} keeps the turn"
            );
            let is_member = state
                .guests
                .get(name)
                .is_some_and(|guest| guest.role == Role::Member);
            ensure!(
                world.is_backend(name) == is_member,
                "the API address is wrong about {name}"
            );
        }
        ensure!(
            !world.is_narrowed(),
            "the API Service's selector is still narrowed"
        );
        Ok(())
    }
}
