//! Injects faults, drawn from a seed, while machines and Services come and go, and checks the guarantees
//! of `docs/reliability.md`.

mod convergence;
mod credentials;
mod gauntlet;
mod inject;
mod invariants;
mod proxy;
mod referee;
mod replicas;
mod stage;
mod wire;
mod workload;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use tokio::time::sleep;

pub use credentials::Credential;
use inject::Fault;
pub use stage::Stage;
use workload::Workload;

const CONVERGENCE: Duration = Duration::from_secs(30);
/// Convergence is timed after each so many faults.
const ROUND: usize = 100;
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
}

pub async fn run(Options { seed, count }: Options) -> Result<()> {
    let stage = Stage::start().await?;
    let runner = Runner::new(&stage, seed);
    let outcome = runner.run(count, CONVERGENCE).await;
    println!("Seed {seed}\n{}", runner.summary());
    outcome
}

pub struct Runner<'a> {
    stage: &'a Stage,
    workload: Workload<'a>,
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
            gauntlet::run(self.stage, &self.workload).await?;
            while self.total() < count || !self.has_every_kind() {
                let goal = count.min(self.total() + ROUND);
                self.storm(|| self.total() >= goal && (goal < count || self.has_every_kind())).await?;
                let calm = Instant::now();
                convergence::wait(self.stage, patience).await?;
                // All may look right while a controller sits on a dead connection, so give each new work. That
                // comes second, because it would also wake what had been forgotten.
                self.workload.add_machine_and_service().await?;
                convergence::wait(self.stage, patience.saturating_sub(calm.elapsed())).await?;
                self.convergence.borrow_mut().push(calm.elapsed());
                println!("{} faults; converged in {:.1?}", self.total(), calm.elapsed());
            }
            Ok(())
        };
        tokio::select! {
            outcome = rounds => outcome.and(self.stage.breaches.check()),
            breach = self.stage.breaches.first() => Err(breach),
            never = self.workload.run_kubelets() => never,
        }
    }

    /// What keeps the clusters from being as the workload wants them, if anything.
    pub async fn check_convergence(&self) -> Result<()> {
        convergence::check(self.stage).await
    }

    pub fn summary(&self) -> String {
        let mut lines: Vec<_> =
            self.hits.borrow().iter().map(|(kind, n)| format!("{n:6} {kind:?}")).collect();
        lines.push(format!("{:6} in all, during {} changes", self.total(), self.workload.changes()));
        lines.push(self.stage.referee.summary());
        lines.push(format!("Converged in {:.1?}", self.convergence.borrow()));
        lines.join("\n")
    }

    async fn storm(&self, is_over: impl Fn() -> bool) -> Result<()> {
        let (fork, start) = (|| self.random.borrow_mut().fork(), Instant::now());
        let is_calm = Cell::new(false);
        let heavy = async |mut random: Rng| {
            while !is_over() {
                ensure!(start.elapsed() < ROUND_LIMIT, "the faults hit too little: {:?}", self.hits.borrow());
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
        tokio::try_join!(
            heavy(fork()),
            try_join_all((0..LIGHT_FAULTS_AT_ONCE).map(|_| light(fork()))),
            self.workload.churn(fork(), &is_calm),
        )?;
        Ok(())
    }

    fn draw_heavy(&self, random: &mut Rng) -> Fault {
        let mut deck = self.deck.borrow_mut();
        if deck.is_empty() {
            let missed = Fault::HEAVY.into_iter().filter(|it| !self.hits.borrow().contains_key(it));
            deck.extend(missed);
            if deck.is_empty() {
                deck.extend(Fault::HEAVY);
            }
            random.shuffle(&mut deck);
        }
        deck.remove(0)
    }

    async fn inject(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        if let Some(target) = fault.inject(self.stage, &self.workload, random.fork()).await? {
            crate::sandbox::log(format!("fault {fault:?}: {target}"));
            *self.hits.borrow_mut().entry(fault).or_default() += 1;
        }
        Ok(())
    }

    fn total(&self) -> usize {
        self.hits.borrow().values().sum()
    }

    fn has_every_kind(&self) -> bool {
        self.hits.borrow().len() == Fault::HEAVY.len() + Fault::LIGHT.len()
    }
}
