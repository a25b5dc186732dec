//! Leader election on a Lease, interoperable with client-go's.
//!
//! Every write carries the resource version that was read. Staleness is timed on the local monotonic
//! clock, never from another machine's timestamps. The leader stops at its renewal deadline, which
//! comes before any rival may take over.

use std::cell::Cell;
use std::pin::pin;
use std::sync::OnceLock;
use std::task::Poll;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use ring::rand::SystemRandom;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::flags::duration;
use crate::client::{self, Client, Error, Key};

const RELEASE_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct LeaseFlags {
    /// How long a standby waits after the leader's last renewal
    #[arg(long = "leader-elect-lease-duration", default_value = "15s", value_parser = duration)]
    lease_duration: Duration,
    /// How long the leader goes on without a renewal before it exits
    #[arg(long = "leader-elect-renew-deadline", default_value = "10s", value_parser = duration)]
    renew_deadline: Duration,
    /// The time between attempts to take or renew the lease
    #[arg(long = "leader-elect-retry-period", default_value = "2s", value_parser = duration)]
    retry_period: Duration,
}

impl LeaseFlags {
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            self.lease_duration > self.renew_deadline,
            "--leader-elect-lease-duration must be longer than --leader-elect-renew-deadline"
        );
        ensure!(
            self.renew_deadline > self.retry_period,
            "--leader-elect-renew-deadline must be longer than --leader-elect-retry-period"
        );
        Ok(())
    }
}

pub struct Election {
    client: Client,
    lease: Key,
    identity: String,
    timing: LeaseFlags,
}

enum Attempt {
    Won(Box<Lease>),
    HeldBy(String),
}

impl Election {
    pub fn new(client: &Client, lease: Key, timing: LeaseFlags) -> anyhow::Result<Self> {
        // One for the process, so that it keeps its lease when it reconnects with new credentials.
        static IDENTITY: OnceLock<String> = OnceLock::new();
        let random =
            ring::rand::generate(&SystemRandom::new()).map_err(|_| anyhow!("no source of randomness"))?;
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "capkv".into());
        let identity =
            IDENTITY.get_or_init(|| format!("{host}_{:032x}", u128::from_be_bytes(random.expose())));
        Ok(Self { client: client.clone(), lease, identity: identity.clone(), timing })
    }

    pub(crate) async fn lead(
        &self,
        standing_by: impl Fn(),
        work: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let (lease, asked_at) = self.acquire(standing_by).await;
        tracing::info!(lease = self.lease.to_string(), identity = self.identity, "leading");
        let deadline = Cell::new(asked_at + self.timing.renew_deadline);
        let mut work = pin!(work);
        // A process that was frozen must look at the clock before it does anything else.
        let fenced = std::future::poll_fn(|context| match Instant::now() < deadline.get() {
            true => work.as_mut().poll(context),
            false => Poll::Pending,
        });
        tokio::select! {
            outcome = fenced => outcome,
            cause = self.renew(lease, &deadline) => Err(anyhow!("lost the lease {}: {cause}", self.lease)),
        }
    }

    /// Hands the lease back, so that a standby need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            while let Some(lease) = self.client.get::<Lease>(&self.lease).await?
                && holder(&lease) == self.identity
            {
                match self.client.patch(&lease, json!({ "spec": { "holderIdentity": "" } })).await {
                    // A renewal was still on its way.
                    Err(error) if error.is_conflict() => {}
                    other => return other.map(drop),
                }
            }
            Ok(())
        };
        if !matches!(timeout(RELEASE_DEADLINE, release).await, Ok(Ok(()))) {
            tracing::warn!("could not release the lease; it will expire");
        }
    }

    async fn acquire(&self, standing_by: impl Fn()) -> (Lease, Instant) {
        let mut unchanged_since: Option<(Option<String>, Instant)> = None;
        let mut last_obstacle = String::new();
        loop {
            let asked_at = Instant::now();
            let expired = |lease: &Lease| {
                let version = &lease.metadata.resource_version;
                unchanged_since.take_if(|(seen, _)| seen != version);
                let (_, since) = unchanged_since.get_or_insert_with(|| (version.clone(), Instant::now()));
                since.elapsed() > self.stated_duration(lease)
            };
            let obstacle = match self.attempt(None, expired).await {
                Ok(Attempt::Won(lease)) => return (*lease, asked_at),
                Ok(Attempt::HeldBy(leader)) => {
                    standing_by();
                    format!("held by {leader}")
                }
                Err(error) => error.to_string(),
            };
            if obstacle != last_obstacle {
                tracing::info!(lease = self.lease.to_string(), obstacle, "waiting for the lease");
                last_obstacle = obstacle;
            }
            sleep(self.timing.retry_period).await;
        }
    }

    /// Returns, with the cause, only when the lease is lost.
    async fn renew(&self, lease: Lease, deadline: &Cell<Instant>) -> String {
        let mut known = Some(lease);
        let mut last_error = None;
        loop {
            let renewal = async {
                sleep(self.timing.retry_period).await;
                (Instant::now(), self.attempt(known.take(), |_| false).await)
            };
            match timeout_at(deadline.get(), renewal).await {
                Ok((_, Ok(Attempt::HeldBy(leader)))) => return format!("it is held by {leader}"),
                Ok((asked_at, Ok(Attempt::Won(lease)))) if Instant::now() < deadline.get() => {
                    deadline.set(asked_at + self.timing.renew_deadline);
                    (known, last_error) = (Some(*lease), None);
                }
                Ok((_, Err(error))) => last_error = Some(error),
                _ => return last_error.map_or("not renewed in time".into(), |error| error.to_string()),
            }
        }
    }

    async fn attempt(
        &self,
        known: Option<Lease>,
        expired: impl FnOnce(&Lease) -> bool,
    ) -> client::Result<Attempt> {
        let attempt = async {
            let current = match known {
                Some(lease) => Some(lease),
                None => self.client.get(&self.lease).await?,
            };
            let written = match current {
                Some(lease)
                    if ![self.identity.as_str(), ""].contains(&holder(&lease)) && !expired(&lease) =>
                {
                    return Ok(Attempt::HeldBy(holder(&lease).to_owned()));
                }
                Some(lease) => self.client.patch(&lease, json!({ "spec": self.claim(Some(&lease)) })).await?,
                None => {
                    let lease = json!({ "metadata": { "name": self.lease.name }, "spec": self.claim(None) });
                    self.client.create(&self.lease.namespace, &lease).await?
                }
            };
            Ok(Attempt::Won(Box::new(written)))
        };
        // Half the deadline, so that one stalled connection leaves time for another try.
        let bounded = timeout(self.timing.renew_deadline / 2, attempt).await;
        bounded.unwrap_or_else(|_| Err(Error::other("the API server did not answer in time")))
    }

    fn claim(&self, current: Option<&Lease>) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        let mut spec = current.and_then(|lease| lease.spec.clone()).unwrap_or_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.timing.lease_duration.as_secs_f64().ceil() as i32);
        spec
    }

    fn stated_duration(&self, lease: &Lease) -> Duration {
        let seconds = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        seconds.map_or(self.timing.lease_duration, Duration::from_secs)
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
