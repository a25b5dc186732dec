//! Two replicas of each program, started again whenever they end, as a kubelet would.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};

use super::invariants::Breaches;
use crate::network::{self, Host};
use crate::process::{Daemon, Signal};
use crate::sandbox;
use crate::stand_in::Task;

const LEASE_FLAGS: &str = "--leader-elect --leader-elect-lease-duration=3s --leader-elect-renew-deadline=2s \
                           --leader-elect-retry-period=250ms";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Program {
    Provider,
    Ccm,
    /// It has one replica, and no lease.
    Csi,
}

/// One process of one replica.
#[derive(Clone, Copy, PartialEq)]
pub struct Life {
    pub program: Program,
    pub(super) pid: Pid,
}

impl Life {
    /// Whether it has done all that it can until more input comes.
    pub fn is_idle(self) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid.as_raw_nonzero()));
        !stat.is_ok_and(|stat| stat.contains(") R ") || stat.contains(") D "))
    }
}

impl fmt::Display for Life {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.program, self.pid.as_raw_nonzero())
    }
}

/// Replicas share their credentials, so each has a network namespace, and is known by its address.
#[derive(Default)]
pub struct Replicas(Mutex<HashMap<IpAddr, Life>>);

impl Replicas {
    pub async fn start(
        self: Arc<Self>,
        program: Program,
        arguments: &str,
        breaches: Breaches,
    ) -> Result<Task> {
        let host = Host::attach(network::next_address()).await?;
        let arguments = match program {
            Program::Csi => arguments.into(),
            _ => format!("{arguments} {LEASE_FLAGS}"),
        };
        Ok(Task::new(tokio::spawn(async move {
            loop {
                if let Err(error) = self.live_once(program, &host, &arguments).await {
                    return breaches.report(format!("{error:#}"));
                }
            }
        })))
    }

    pub fn at(&self, address: IpAddr) -> Option<Life> {
        self.0.lock().get(&address).copied()
    }

    pub fn is_alive(&self, life: Life) -> bool {
        self.0.lock().values().any(|running| *running == life)
    }

    /// Returns whether the process was there to receive it.
    pub fn signal(&self, life: Life, signal: Signal) -> bool {
        self.is_alive(life) && kill_process(life.pid, signal).is_ok()
    }

    async fn live_once(&self, program: Program, host: &Host, arguments: &str) -> Result<()> {
        let binary = format!("capkv-{program:?}").to_lowercase();
        let mut command = host.command(sandbox::built(&binary), arguments);
        let mut process = Daemon::start(&format!("{binary}-{}", host.address), &mut command)?;
        let life = Life {
            program,
            pid: process.pid()?,
        };
        self.0.lock().insert(host.address.into(), life);
        let status = process.ended().await?;
        let log = process.log();
        let last_words = log.lines().last().unwrap_or_default();
        let is_expected = status.signal() == Some(Signal::KILL.as_raw())
            || (program == Program::Provider
                && status.code() == Some(1)
                && last_words.contains("lost the lease"));
        ensure!(is_expected, "{life} ended with {status}: {last_words}");
        Ok(())
    }
}
