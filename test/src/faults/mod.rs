//! Injects faults, drawn from a seed, while machines and Services come and go, and checks the guarantees
//! of `docs/reliability.md`.

mod convergence;
mod crash_points;
mod credentials;
mod guarded;
mod inject;
mod invariants;
mod proxy;
mod replicas;
mod request_checks;
mod stage;
pub mod volumes;
mod wire;
mod workload;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::wait::within;
pub use credentials::Credential;
use guarded::{Guarded, Incident};
use inject::Fault;
pub use stage::{Side, Stage};
use workload::Workload;

const CONVERGENCE: Duration = Duration::from_secs(30);
/// Convergence is timed after each so many faults.
const ROUND: usize = 100;
/// For the rounds that are only there so that every incident has its turn.
const LEAST_ROUND: usize = 15;
const LIGHT_FAULTS_AT_ONCE: usize = 4;
/// A round that takes this long is one in which the faults find nothing to hit.
const ROUND_LIMIT: Duration = Duration::from_secs(240);

#[derive(clap::Args)]
pub struct Options {
    /// Chooses the faults and the work; their timing still varies from run to run
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Go on until this many faults have hit, and one of every kind
    #[arg(long, default_value_t = 300)]
    count: usize,
    /// Run the fleet's CCM in place of the tenant's own
    #[arg(long)]
    fleet: bool,
    /// Test the CSI driver instead; with an even seed, under the Go driver's role
    #[arg(long, conflicts_with = "fleet")]
    volumes: bool,
}

pub async fn run(
    Options {
        seed,
        count,
        fleet,
        volumes,
    }: Options,
) -> Result<()> {
    if volumes {
        let runner = volumes::Runner::start(seed.is_multiple_of(2)).await?;
        let outcome = runner.run(seed, count).await;
        println!("Seed {seed}\n{}", runner.summary());
        return outcome;
    }
    let stage = Stage::start(fleet).await?;
    let runner = Runner::new(&stage, seed);
    let outcome = runner.run(count, CONVERGENCE).await;
    println!("Seed {seed}\n{}", runner.summary());
    outcome
}

pub struct Runner<'a> {
    stage: &'a Stage,
    workload: Workload<'a>,
    guarded: Guarded<'a>,
    random: RefCell<Rng>,
    /// The heavy faults still to come before any comes again.
    deck: RefCell<Vec<Fault>>,
    hits: RefCell<BTreeMap<Fault, usize>>,
    convergence: RefCell<Vec<Duration>>,
}

impl<'a> Runner<'a> {
    pub fn new(stage: &'a Stage, seed: u64) -> Self {
        Self {
            stage,
            workload: Workload::new(stage),
            guarded: Guarded::new(stage),
            random: Rng::with_seed(seed).into(),
            deck: RefCell::default(),
            hits: RefCell::default(),
            convergence: RefCell::default(),
        }
    }

    /// Fails at the first broken invariant, or if a round does not converge within `patience`.
    pub async fn run(&self, count: usize, patience: Duration) -> Result<()> {
        let rounds = async {
            self.workload.add_machine_and_service().await?;
            convergence::wait(self.stage, crate::wait::PATIENCE).await?;
            crash_points::run(self.stage, &self.workload).await?;
            self.guarded.create().await;
            within(crate::wait::PATIENCE, || self.guarded.check_whole()).await?;
            while self.total() < count || !self.has_hit(Incident::ALL.map(Fault::Incident)) {
                let goal = self.total() + count.saturating_sub(self.total()).clamp(LEAST_ROUND, ROUND);
                let has_every_kind =
                    || self.has_hit(Fault::HEAVY) && self.has_hit(Fault::LIGHT.map(|(fault, _)| fault));
                self.storm(|| self.total() >= goal && (goal < count || has_every_kind()))
                    .await?;
                let calm = Instant::now();
                convergence::wait(self.stage, patience.saturating_sub(calm.elapsed())).await?;
                // All may look right while a controller sits on a dead connection, so give each new work. That
                // comes second, because it would also wake what had been forgotten.
                self.workload.add_machine_and_service().await?;
                convergence::wait(self.stage, patience.saturating_sub(calm.elapsed())).await?;
                self.convergence.borrow_mut().push(calm.elapsed());
                // A drain replaces its machines one after the other, so it has longer.
                within(patience, || self.guarded.check_whole())
                    .await
                    .context("no convergence")?;
                println!(
                    "{} faults; converged in {:.1?}",
                    self.total(),
                    self.convergence.borrow().last().copied().unwrap_or_default()
                );
            }
            Ok(())
        };
        tokio::select! {
            outcome = rounds => outcome.and(self.stage.breaches.check()),
            breach = self.stage.breaches.first() => Err(breach),
            never = self.workload.run_kubelets() => never,
            never = self.guarded.run() => never,
        }
    }

    /// What keeps the clusters from being as the workload wants them, if anything.
    pub async fn check_convergence(&self) -> Result<()> {
        convergence::check(self.stage).await
    }

    /// Which guarantees the cluster with a control plane breaks now, if any.
    pub async fn check_guarantees(&self) -> Result<()> {
        self.guarded.check_guarantees().await
    }

    pub fn summary(&self) -> String {
        let mut lines: Vec<_> = self
            .hits
            .borrow()
            .iter()
            .map(|(kind, n)| format!("{n:6} {kind:?}"))
            .collect();
        lines.push(format!(
            "{:6} in all, during {} changes",
            self.total(),
            self.workload.changes()
        ));
        lines.push(self.stage.checks.summary());
        lines.push(format!("Converged in {:.1?}", self.convergence.borrow()));
        lines.join("\n")
    }

    async fn storm(&self, is_over: impl Fn() -> bool) -> Result<()> {
        let (fork, start) = (|| self.random.borrow_mut().fork(), Instant::now());
        let is_calm = Cell::new(false);
        let heavy = async |mut random: Rng| {
            while !is_over() {
                ensure!(
                    start.elapsed() < ROUND_LIMIT,
                    "the faults hit too little: {:?}",
                    self.hits.borrow()
                );
                sleep(Duration::from_millis(random.u64(500..1500))).await;
                self.inject(self.draw_heavy(&mut random), &mut random).await?;
            }
            is_calm.set(true);
            Ok(())
        };
        let light = async |mut random: Rng| {
            while !is_calm.get() {
                sleep(Duration::from_millis(random.u64(0..300))).await;
                self.inject(Fault::draw_light(&mut random), &mut random).await?;
            }
            anyhow::Ok(())
        };
        let incidents = async |mut random: Rng| {
            while !is_calm.get() {
                sleep(Duration::from_millis(250)).await;
                if self.guarded.check_whole().await.is_ok() {
                    let incident = self.draw_incident(&mut random);
                    self.count(
                        Fault::Incident(incident),
                        &self.guarded.bring_about(incident, &mut random).await?,
                    );
                }
            }
            anyhow::Ok(())
        };
        tokio::try_join!(
            heavy(fork()),
            incidents(fork()),
            try_join_all((0..LIGHT_FAULTS_AT_ONCE).map(|_| light(fork()))),
            self.workload.churn(fork(), &is_calm),
        )?;
        Ok(())
    }

    fn draw_heavy(&self, random: &mut Rng) -> Fault {
        let mut deck = self.deck.borrow_mut();
        if deck.is_empty() {
            let missed = Fault::HEAVY
                .into_iter()
                .filter(|fault| !self.hits.borrow().contains_key(fault));
            deck.extend(missed);
            if deck.is_empty() {
                deck.extend(Fault::HEAVY);
            }
            random.shuffle(&mut deck);
        }
        deck.remove(0)
    }

    /// One of those that have happened least.
    fn draw_incident(&self, random: &mut Rng) -> Incident {
        let mut incidents = Incident::ALL;
        random.shuffle(&mut incidents);
        incidents.sort_by_key(|incident| self.hits.borrow().get(&Fault::Incident(*incident)).copied());
        incidents[0]
    }

    fn count(&self, fault: Fault, target: &str) {
        crate::sandbox::log(format!("fault {fault:?}: {target}"));
        *self.hits.borrow_mut().entry(fault).or_default() += 1;
    }

    async fn inject(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        if let Some(target) = fault.inject(self.stage, &self.workload, random.fork()).await? {
            self.count(fault, &target);
        }
        Ok(())
    }

    fn total(&self) -> usize {
        self.hits.borrow().values().sum()
    }

    fn has_hit(&self, faults: impl IntoIterator<Item = Fault>) -> bool {
        faults
            .into_iter()
            .all(|fault| self.hits.borrow().contains_key(&fault))
    }
}
