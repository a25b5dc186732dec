//! The operator's command.
//!
//! `status` and `doctor` each gather a survey of the three clusters, judge it with pure functions, and print.

mod commands;
mod flags;
mod output;
mod read;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use crate::commands::credentials::{self, Existing};
use crate::commands::{doctor, kubeconfig, status, version};
use crate::flags::{Arguments, Command, Credentials, Get, Status};
use crate::read::session::Session;

/// What a shell reports of a program that a closed pipe has ended.
const CLOSED_PIPE: u8 = 141;

/// Runs the command that this process was given.
pub fn main() -> ExitCode {
    let arguments = Arguments::of_this_process();
    capkv_runtime::install_crypto();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        // Dropping it would wait for a DNS look-up that has been given up.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| match error.downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == ErrorKind::BrokenPipe => ExitCode::from(CLOSED_PIPE),
        _ => {
            output::note(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    })
}

async fn run(Arguments { target, command }: Arguments) -> anyhow::Result<ExitCode> {
    let session = || Session::open(&target);
    match command {
        Command::Doctor(options) => return doctor::run(&session()?, &options).await,
        Command::Status(Status {
            host: Some(host),
            output,
            ..
        }) => {
            status::run_for_host(&session()?, target.namespace.as_deref(), &host, output).await?;
        }
        Command::Status(Status {
            cluster: None,
            all_namespaces,
            output,
            ..
        }) => {
            let session = session()?;
            let namespace = if all_namespaces { "" } else { &session.namespace };
            status::run_for_all(&session, namespace, output).await?;
        }
        Command::Version(options) => version::run(session, &options).await?,
        Command::Status(options) => status::run(&session()?, &options).await?,
        Command::Create(Credentials::Credentials) => credentials::run(&session()?, Existing::Refuse).await?,
        Command::Apply(Credentials::Credentials) => credentials::run(&session()?, Existing::Update).await?,
        Command::Get(Get::Kubeconfig {
            output_kubeconfig, ..
        }) => {
            kubeconfig::run(&session()?, output_kubeconfig.as_deref()).await?;
        }
        Command::Completion { shell } => output::print(&flags::completion(shell))?,
    }
    Ok(ExitCode::SUCCESS)
}
