//! The kinds of fault, and how each is brought about.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::credentials::Credential;
use super::guarded::Incident;
use super::proxy::{Effect, Proxy};
use super::replicas::Program;
use super::request_checks::{Call, Purpose, WRITES};
use super::stage::{Side, Stage};
use super::wire::Flow;
use super::workload::Workload;
use crate::process::Signal;
use crate::wait::{eventually, within};

/// How long a light fault, and a heavy one, wait for something to hit.
const GLANCE: Duration = Duration::from_millis(400);
const AMBUSH: Duration = Duration::from_secs(3);
const HEAD_START: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    KillBetweenWrites,
    Freeze,
    FreezeCreating(&'static str),
    Restart,
    BlackHole,
    Rotate,
    Revoke,
    Cut,
    Stall,
    LostReply,
    ExpiredWatch,
    Conflict,
    TooManyRequests,
    ServerError,
    GatewayPage,
    /// Only counted here.
    Incident(Incident),
}

impl Fault {
    /// These come one at a time.
    pub const HEAVY: [Self; 10] = [
        Self::Kill,
        Self::KillBetweenWrites,
        Self::Freeze,
        Self::FreezeCreating("secrets"),
        Self::FreezeCreating("services"),
        Self::FreezeCreating("virtualmachines"),
        Self::Restart,
        Self::BlackHole,
        Self::Rotate,
        Self::Revoke,
    ];
    /// With their weights. Those that end watches are rarer, or the programs would see no work to fail at.
    pub const LIGHT: [(Self, usize); 8] = [
        (Self::Cut, 1),
        (Self::Stall, 2),
        (Self::LostReply, 8),
        (Self::ExpiredWatch, 2),
        (Self::Conflict, 5),
        (Self::TooManyRequests, 5),
        (Self::ServerError, 6),
        (Self::GatewayPage, 6),
    ];

    pub fn draw_light(random: &mut Rng) -> Self {
        let lots: Vec<_> = Self::LIGHT
            .into_iter()
            .flat_map(|(fault, weight)| vec![fault; weight])
            .collect();
        lots[random.usize(..lots.len())]
    }

    /// Returns what the fault hit, if anything.
    pub async fn inject(
        self,
        stage: &Stage,
        workload: &Workload<'_>,
        mut random: Rng,
    ) -> Result<Option<String>> {
        let program = if random.bool() {
            Program::Provider
        } else {
            Program::Ccm
        };
        let credential = Credential::ALL[random.usize(..Credential::ALL.len())];
        Ok(match self {
            Self::Kill => {
                let leader = stage.checks.leader(program);
                leader
                    .filter(|life| stage.replicas.signal(*life, Signal::KILL))
                    .map(|life| life.to_string())
            }
            Self::Freeze => freeze(stage, program, (&[Purpose::Change], ""), async |_| Ok(())).await?,
            Self::FreezeCreating(resource) => freeze_creating(stage, workload, resource).await?,
            Self::Restart => Some(restart(stage, &mut random).await?),
            Self::Rotate => rotate(stage, credential).await?,
            Self::Revoke => revoke(stage, credential).await?,
            _ => self.inject_at(&stage.proxy, program, &mut random).await,
        })
    }

    /// The same for the faults that need only the proxy. Any other hits nothing.
    pub async fn inject_at(self, proxy: &Proxy, program: Program, random: &mut Rng) -> Option<String> {
        let (writes, anything) = match random.u8(..10) {
            0 => (&[Purpose::Lease][..], &[Purpose::Lease][..]),
            1..4 => (WRITES, &[Purpose::Read][..]),
            _ => (WRITES, WRITES),
        };
        let trap = async |purposes, effect, patience| {
            proxy
                .trap(program, (purposes, ""), effect, patience)
                .await
                .map(|call| call.to_string())
        };
        match self {
            Self::KillBetweenWrites => trap(WRITES, Effect::KillAuthor, AMBUSH).await,
            Self::BlackHole | Self::Cut | Self::Stall => self.disturb_wire(proxy, random).await,
            Self::LostReply => trap(WRITES, Effect::LoseReply, GLANCE).await,
            Self::ExpiredWatch => proxy.expire_watch(random),
            Self::Conflict => trap(writes, Effect::Refuse(409), GLANCE).await,
            Self::TooManyRequests => trap(anything, Effect::Refuse(429), GLANCE).await,
            Self::ServerError => trap(anything, Effect::Refuse(500), GLANCE).await,
            Self::GatewayPage => {
                let code = [403, 404, 404, 502][random.usize(..4)];
                trap(
                    &[Purpose::Read, Purpose::Create, Purpose::Change],
                    Effect::Page(code),
                    GLANCE,
                )
                .await
            }
            _ => None,
        }
    }

    async fn disturb_wire(self, proxy: &Proxy, random: &mut Rng) -> Option<String> {
        let wire = random.choice(proxy.open_wires())?;
        match self {
            Self::Cut => wire.closed.cancel(),
            Self::Stall => wire.stall(Duration::from_millis(random.u64(100..1200))).await,
            _ => wire.change(Flow::Open, Flow::Dead),
        }
        Some(format!("{} to {:?}", wire.author?, wire.side))
    }
}

/// Stops the leader with a write in flight. That lands once the standby has taken over and had time to see to
/// what happens `meanwhile`, and then the old leader wakes to all the replies and events that it has missed.
async fn freeze(
    stage: &Stage,
    program: Program,
    write: (&'static [Purpose], &'static str),
    meanwhile: impl AsyncFn(&Call) -> Result<()>,
) -> Result<Option<String>> {
    let release = CancellationToken::new();
    let held = release.clone().drop_guard();
    let call = stage
        .proxy
        .trap(program, write, Effect::Hold(release), AMBUSH)
        .await;
    let Some((leader, call)) = call.and_then(|call| Some((call.wire.author?, call))) else {
        return Ok(None);
    };
    // It first sends all that it has begun, so that any write after the thaw is a new one.
    let wires: Vec<_> = stage
        .proxy
        .open_wires()
        .into_iter()
        .filter(|wire| wire.author == Some(leader))
        .collect();
    wires.iter().for_each(|wire| wire.change(Flow::Open, Flow::Deaf));
    eventually(|| async { leader.is_idle().then_some(()).context("the leader is still busy") }).await?;
    let is_frozen = stage.replicas.signal(leader, Signal::STOP);
    wires.iter().for_each(|wire| wire.change(Flow::Deaf, Flow::Open));
    if !is_frozen {
        return Ok(None);
    }
    eventually(|| async {
        ensure!(
            stage.checks.leader(program) != Some(leader),
            "nobody has taken over from {leader}"
        );
        Ok(())
    })
    .await?;
    sleep(HEAD_START).await;
    meanwhile(&call).await?;
    sleep(HEAD_START).await;
    drop(held);
    stage.replicas.signal(leader, Signal::CONT);
    eventually(|| async {
        // A CCM waits for the lease again. Each write that it makes meanwhile is checked.
        ensure!(
            program == Program::Ccm || !stage.replicas.is_alive(leader),
            "{leader} runs on without its lease"
        );
        Ok(Some(call.to_string()))
    })
    .await
}

/// The object's machine or Service is deleted before the creation lands.
async fn freeze_creating(
    stage: &Stage,
    workload: &Workload<'_>,
    resource: &'static str,
) -> Result<Option<String>> {
    let program = if resource == "services" {
        Program::Ccm
    } else {
        Program::Provider
    };
    let frozen = freeze(stage, program, (&[Purpose::Create], resource), async |call| {
        workload.withdraw(&call.body).await
    });
    Ok(tokio::try_join!(frozen, workload.add_machine_and_service())?.0)
}

/// Takes the API servers in turn, from a random first.
async fn restart(stage: &Stage, random: &mut Rng) -> Result<String> {
    let turn = stage
        .restarts
        .get()
        .map_or(random.usize(..3), |last| (last + 1) % 3);
    stage.restarts.set(Some(turn));
    let (side, plane) = (Side::ALL[turn], &mut stage.planes.lock().await[turn]);
    stage.proxy.restart(side, plane).await?;
    Ok(format!("{side:?}"))
}

/// The old token works until the new one is in use.
async fn rotate(stage: &Stage, credential: Credential) -> Result<Option<String>> {
    let old = credential.token(stage)?;
    let is_used = is_presented(stage, &credential.issue(stage).await?).await;
    stage.proxy.revoked.lock().insert(old);
    Ok(is_used.then(|| format!("{credential:?}")))
}

/// The new token comes only after the old one has been refused.
async fn revoke(stage: &Stage, credential: Credential) -> Result<Option<String>> {
    let old = credential.token(stage)?;
    stage.proxy.revoked.lock().insert(old.clone());
    stage.proxy.presented.lock().remove(&old);
    let is_refused = is_presented(stage, &old).await;
    credential.issue(stage).await?;
    Ok(is_refused.then(|| format!("{credential:?}")))
}

async fn is_presented(stage: &Stage, token: &str) -> bool {
    let seen = || async {
        stage
            .proxy
            .presented
            .lock()
            .contains(token)
            .then_some(())
            .context("not yet")
    };
    within(AMBUSH, seen).await.is_ok()
}
