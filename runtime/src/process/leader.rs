//! Leader election on a Lease, interoperable with client-go's.
//!
//! Every write carries the resource version that was read. Staleness is timed on the local monotonic
//! clock, never from another machine's timestamps. The leader stops at its renewal deadline, which
//! comes before any rival may take over.

use std::cell::Cell;
use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::core::ObjectMeta;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::flags::duration;
use super::lease::{self, Standby, holder};
use crate::client::{self, Client, Error, Key, Patch};

const RELEASE_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct LeaseFlags {
    /// How long a standby waits after the leader's last renewal
    #[arg(long = "leader-elect-lease-duration", default_value = "15s", value_parser = duration)]
    lease_duration: Duration,
    /// How long the leader goes on without a renewal before it stops working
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
    /// This process does not lead, and cannot see whether another does.
    is_out_of_reach: watch::Sender<bool>,
}

enum Attempt {
    Won(Box<Lease>),
    HeldBy(String),
}

impl Election {
    pub fn new(client: &Client, lease: Key, timing: LeaseFlags) -> anyhow::Result<Self> {
        // One for the process, so that it keeps its lease when it reconnects with new credentials.
        static IDENTITY: OnceLock<String> = OnceLock::new();
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| anyhow!("no source of randomness"))?;
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "capkv".into());
        let identity = IDENTITY.get_or_init(|| format!("{host}_{:032x}", u128::from_be_bytes(random)));
        Ok(Self {
            client: client.clone(),
            lease,
            identity: identity.clone(),
            timing,
            is_out_of_reach: watch::Sender::new(false),
        })
    }

    /// Never returns. Runs `work` whenever the lease cannot be read, so that maybe nobody leads. Several processes
    /// may then run it at once.
    pub async fn while_out_of_reach(&self, work: impl AsyncFn()) {
        let mut is_out_of_reach = self.is_out_of_reach.subscribe();
        loop {
            // The sender lives as long as `self`.
            let _ = is_out_of_reach.wait_for(|is_out| *is_out).await;
            let work = async {
                work().await;
                std::future::pending::<()>().await
            };
            tokio::select! {
                biased;
                _ = is_out_of_reach.wait_for(|is_out| !is_out) => {}
                () = work => {}
            }
        }
    }

    pub(crate) async fn lead(
        &self,
        standing_by: impl Fn(),
        work: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let (lease, asked_at) = self.acquire(standing_by).await;
        tracing::info!(
            lease = self.lease.to_string(),
            identity = self.identity,
            "leading"
        );
        let deadline = Cell::new(asked_at + self.timing.renew_deadline);
        tokio::select! {
            outcome = fenced(&deadline, work) => outcome,
            cause = self.renew(lease, &deadline) => Err(anyhow!("lost the lease {}: {cause}", self.lease)),
        }
    }

    /// Hands the lease back, so that a standby need not wait for it to expire.
    pub async fn release(&self) {
        let release = async {
            while let Some(lease) = self.client.get::<Lease>(&self.lease).await?
                && holder(&lease) == self.identity
            {
                let free = LeaseSpec {
                    holder_identity: Some(String::new()),
                    ..LeaseSpec::default()
                };
                match self.client.merge(&lease, &Patch::new().spec(free)).await {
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
        let mut standby = Standby::default();
        let mut last_obstacle = String::new();
        loop {
            let asked_at = Instant::now();
            let expired =
                |lease: &Lease| standby.finds_expired(lease, self.timing.lease_duration, Instant::now());
            let attempt = self.attempt(None, expired).await;
            // A conflict shows that another process is at work.
            self.is_out_of_reach
                .send_replace(attempt.as_ref().is_err_and(|error| !error.is_conflict()));
            let obstacle = match attempt {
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
                _ => {
                    self.is_out_of_reach.send_replace(true);
                    return last_error.map_or("not renewed in time".into(), |error| error.to_string());
                }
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
                Some(lease) => {
                    self.client
                        .merge(&lease, &Patch::new().spec(self.claim(Some(&lease))))
                        .await?
                }
                None => {
                    let metadata = ObjectMeta {
                        name: Some(self.lease.name.clone()),
                        ..ObjectMeta::default()
                    };
                    let lease = Lease {
                        metadata,
                        spec: Some(self.claim(None)),
                    };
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
        lease::claim(
            current,
            &self.identity,
            self.timing.lease_duration,
            Timestamp::now(),
        )
    }
}

/// Runs `work` only before the deadline. A process that was frozen must look at the clock before anything else.
async fn fenced<T>(deadline: &Cell<Instant>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    let poll = |context: &mut Context<'_>| {
        if Instant::now() < deadline.get() {
            work.as_mut().poll(context)
        } else {
            Poll::Pending
        }
    };
    std::future::poll_fn(poll).await
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn no_work_is_done_after_the_deadline_unless_it_was_renewed() {
        for (renewal, expected) in [(None, 4), (Some(19 * SECOND / 2), 9)] {
            let (start, writes) = (Instant::now(), Cell::new(0));
            let deadline = Cell::new(start + 9 * SECOND / 2);
            let work = async {
                loop {
                    sleep(SECOND).await;
                    writes.update(|count| count + 1);
                    renewal.inspect(|renewal| deadline.set(start + *renewal));
                }
            };
            timeout(60 * SECOND, fenced::<()>(&deadline, work))
                .await
                .unwrap_err();
            assert_eq!(writes.get(), expected);
        }
    }

    #[test]
    fn the_leader_must_stop_before_a_standby_may_start() {
        for (seconds, is_valid) in [([15, 10, 2], true), ([10, 10, 2], false), ([15, 2, 2], false)] {
            let [lease_duration, renew_deadline, retry_period] = seconds.map(Duration::from_secs);
            let flags = LeaseFlags {
                lease_duration,
                renew_deadline,
                retry_period,
            };
            assert_eq!(flags.validate().is_ok(), is_valid, "{seconds:?}");
        }
    }
}
