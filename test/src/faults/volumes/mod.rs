//! Injects faults between the CSI driver's controller and the infra cluster, while volumes come, move and go.

mod claims;
mod guarantees;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use futures::future::try_join_all;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::inject::Fault;
use super::invariants::Breaches;
use super::proxy::Proxy;
use super::replicas::{Program, Replicas};
use super::request_checks::RequestChecks;
use super::stage::Side;
use super::{LIGHT_FAULTS_AT_ONCE, ROUND};
use crate::api::Api;
use crate::csi::{self, Csi};
use crate::process::Signal;
use crate::sandbox::{self, STATE};
use crate::stand_in::Task;
use crate::wait::eventually;
use claims::Claim;

const VMS: [&str; 3] = ["m-0", "m-1", "m-2"];
const CLAIMS: usize = 8;
const HEAVY: [Fault; 4] = [
    Fault::Kill,
    Fault::KillBetweenWrites,
    Fault::Restart,
    Fault::BlackHole,
];

pub struct Runner {
    /// An administrator's, past the proxy.
    pub api: Api,
    stage: Mutex<csi::Stage>,
    proxy: Arc<Proxy>,
    replicas: Arc<Replicas>,
    breaches: Breaches,
    claims: Mutex<Vec<Claim>>,
    hits: RefCell<BTreeMap<Fault, usize>>,
    _tasks: [Task; 3],
}

impl Runner {
    /// Under the Go driver's role the driver polls, and plugs volumes one by one.
    pub async fn start(has_go_role: bool) -> Result<Self> {
        let stage = csi::Stage::start().await?;
        let mut site = stage.site().await?;
        if has_go_role {
            site.use_go_role().await?;
        }
        try_join_all(VMS.map(|name| site.vm(name, "c"))).await?;
        let (api, breaches, replicas) = (site.api.clone(), Breaches::default(), Arc::<Replicas>::default());
        let proxy = Proxy::new(replicas.clone(), RequestChecks::new(breaches.clone()))?;
        let kubeconfig = proxy.kubeconfig(Side::Infra, &api.token("csi").await?, &api.namespace);
        site.kubeconfig = sandbox::write(&format!("{}.proxied", api.namespace), kubeconfig)?;
        let endpoint = format!("unix://{STATE}/{}.sock", api.namespace);
        let arguments = format!(
            "--run-node-service=false --endpoint={endpoint} {}",
            site.controller_arguments()
        );
        let tasks = [
            proxy.clone().listen(Side::Infra, &stage.plane).await?,
            replicas
                .clone()
                .start(Program::Csi, &arguments, breaches.clone())
                .await?,
            guarantees::watch_attachments(&api, breaches.clone()),
        ];
        let csi = Csi::connect(&endpoint).await?;
        let claims = (0..CLAIMS).map(|index| Claim::new(index, &csi, &api));
        Ok(Self {
            claims: Mutex::new(claims.collect()),
            api,
            stage: stage.into(),
            proxy,
            replicas,
            breaches,
            hits: RefCell::default(),
            _tasks: tasks,
        })
    }

    /// Goes on until this many faults have hit, and each heavy one. Fails at the first broken guarantee.
    pub async fn run(&self, seed: u64, count: usize) -> Result<()> {
        let mut random = Rng::with_seed(seed);
        let rounds = async {
            while self.total() < count {
                self.storm((self.total() + ROUND).min(count), &mut random).await?;
                eventually(|| self.check()).await.context("no convergence")?;
                println!("{} faults", self.total());
            }
            Ok(())
        };
        tokio::select! {
            outcome = rounds => outcome,
            breach = self.breaches.first() => Err(breach),
        }
    }

    /// Whether no guarantee has been broken, and the infra cluster is as the driver's answers have said.
    pub async fn check(&self) -> Result<()> {
        self.breaches.check()?;
        guarantees::check(&self.api, &self.claims.lock().await).await
    }

    pub fn summary(&self) -> String {
        let hits = self.hits.borrow();
        let lines = hits.iter().map(|(kind, count)| format!("{count:6} {kind:?}\n"));
        format!("{}{:6} in all", String::from_iter(lines), self.total())
    }

    async fn storm(&self, goal: usize, random: &mut Rng) -> Result<()> {
        let is_calm = &Cell::new(false);
        let heavy = async |mut random: Rng| {
            loop {
                let mut faults = HEAVY;
                random.shuffle(&mut faults);
                let missed = faults
                    .into_iter()
                    .find(|fault| !self.hits.borrow().contains_key(fault));
                if missed.is_none() && self.total() >= goal {
                    is_calm.set(true);
                    return anyhow::Ok(());
                }
                sleep(Duration::from_millis(random.u64(2000..6000))).await;
                self.inject(missed.unwrap_or(faults[0]), &mut random).await?;
            }
        };
        let light = async |mut random: Rng| {
            while !is_calm.get() {
                sleep(Duration::from_millis(random.u64(0..600))).await;
                self.inject(Fault::draw_light(&mut random), &mut random).await?;
            }
            anyhow::Ok(())
        };
        let work = async |claim: &mut Claim, mut random: Rng| {
            while !is_calm.get() {
                claim.change(&mut random).await?;
                sleep(Duration::from_millis(random.u64(..500))).await;
            }
            anyhow::Ok(())
        };
        let mut claims = self.claims.lock().await;
        tokio::try_join!(
            heavy(random.fork()),
            try_join_all((0..LIGHT_FAULTS_AT_ONCE).map(|_| light(random.fork()))),
            try_join_all(claims.iter_mut().map(|claim| work(claim, random.fork()))),
        )?;
        Ok(())
    }

    async fn inject(&self, fault: Fault, random: &mut Rng) -> Result<()> {
        let target = match fault {
            Fault::Kill => {
                let author = self.proxy.wires().iter().rev().find_map(|wire| wire.author);
                let killed = author.filter(|life| self.replicas.signal(*life, Signal::KILL));
                killed.map(|life| life.to_string())
            }
            Fault::Restart => {
                let plane = &mut self.stage.lock().await.plane;
                self.proxy.restart(Side::Infra, plane).await?;
                Some("Infra".into())
            }
            _ => fault.inject_at(&self.proxy, Program::Csi, random).await,
        };
        if let Some(target) = target {
            sandbox::log(format!("fault {fault:?}: {target}"));
            *self.hits.borrow_mut().entry(fault).or_default() += 1;
        }
        Ok(())
    }

    fn total(&self) -> usize {
        self.hits.borrow().values().sum()
    }
}
