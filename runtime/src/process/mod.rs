//! The life of a controller process, from its flags to its exit code.

mod connections;
pub mod diagnostics;
pub mod files;
pub mod flags;
pub mod leader;
mod lease;
pub mod server;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Weak};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use crate::telemetry::logging::LogFlags;
use crate::telemetry::metrics::Gauges;
use crate::telemetry::traces;
use flags::Ignored;
use leader::Election;

const USAGE_ERROR: u8 = 2;

static LEASES: LazyLock<Gauges> = LazyLock::new(|| {
    Gauges::new(
        "leases",
        "Leases that this process holds or needs none for, and those that it awaits",
    )
});

#[derive(Default)]
pub struct Process {
    ready: Arc<AtomicBool>,
    /// The leases to hand back at shutdown.
    elections: Mutex<Vec<Weak<Election>>>,
}

impl Process {
    /// `/healthz` answers while the process does. `/readyz` answers once it has filled its caches or,
    /// as a standby, seen the leader's lease.
    pub fn probes(&self) -> Router {
        let ready = self.ready.clone();
        let readiness = move || {
            std::future::ready(if ready.load(Ordering::Relaxed) {
                (StatusCode::OK, "ok")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "starting")
            })
        };
        Router::new()
            .route("/healthz", get(async || "ok"))
            .route("/readyz", get(readiness))
    }

    pub fn set_ready(&self) {
        self.ready.store(true, Ordering::Relaxed);
    }

    /// Runs `work` while this process leads, or at once if there is no election.
    pub async fn lead(
        &self,
        election: Option<Arc<Election>>,
        work: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let awaited = LEASES.count(&[("state", "awaited")]);
        let work = async {
            drop(awaited);
            let _held = LEASES.count(&[("state", "held")]);
            work.await
        };
        let Some(election) = election else {
            return work.await;
        };
        {
            let mut elections = self.elections.lock();
            elections.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(&election));
            elections.push(Arc::downgrade(&election));
        }
        election.lead(|| self.set_ready(), work).await
    }
}

/// Parses the command line and runs `program` until it fails or a signal asks it to stop.
pub fn run<F: clap::Parser>(
    ignored: &Ignored,
    log_flags: fn(&F) -> &LogFlags,
    program: impl AsyncFnOnce(&F, &Process) -> anyhow::Result<()>,
) -> ExitCode {
    run_with(std::env::args_os(), ignored, log_flags, program)
}

/// As [`run`], with another command line than the process's own.
pub fn run_with<F: clap::Parser>(
    arguments: impl IntoIterator<Item = OsString>,
    ignored: &Ignored,
    log_flags: fn(&F) -> &LogFlags,
    program: impl AsyncFnOnce(&F, &Process) -> anyhow::Result<()>,
) -> ExitCode {
    let parsed = match flags::parse::<F>(arguments, ignored) {
        Ok(parsed) => parsed,
        Err(error) => {
            let Some(line) = flags::one_line(&error) else {
                error.exit()
            };
            eprintln!("{line}");
            return ExitCode::from(USAGE_ERROR);
        }
    };
    crate::client::crypto::install_crypto();
    // The work is all waiting on API servers; one thread does it in the least memory.
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            eprintln!("cannot start: {error}");
            return ExitCode::FAILURE;
        }
    };
    let outcome = runtime.block_on(async {
        let traces = traces::start(F::command().get_name());
        log_flags(&parsed.flags).init(traces.as_ref().ok().and_then(Option::as_ref));
        parsed.warn_of_ignored();
        if let Err(error) = &traces {
            tracing::warn!(error = format!("{error:#}"), "not exporting traces");
        }
        LEASES.declare(&[("state", "held")]);
        crate::memory::limit()?;
        let process = Process::default();
        let outcome = until_signalled(&process, program(&parsed.flags, &process)).await;
        if let Ok(Some(traces)) = traces {
            traces::flush(traces).await;
        }
        outcome
    });
    // A stuck DNS look-up must not delay the exit.
    runtime.shutdown_background();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{}", format!("{error:#}").replace(['\n', '\r'], " "));
            ExitCode::FAILURE
        }
    }
}

async fn until_signalled(
    process: &Process,
    program: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut program = Box::pin(program);
    tokio::select! {
        outcome = &mut program => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping");
    let elections: Vec<_> = process
        .elections
        .lock()
        .iter()
        .filter_map(Weak::upgrade)
        .collect();
    drop(program);
    futures::future::join_all(elections.iter().map(|election| election.release())).await;
    Ok(())
}
