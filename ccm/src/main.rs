//! The cloud controller manager for tenant clusters on KubeVirt: one of them, or a fleet.

mod config;
mod context;
mod controllers;
mod flags;
mod infra;
mod reason;
mod run;

use std::process::ExitCode;

use capkv_runtime::process::{self, Process};

use crate::flags::Flags;
use crate::run::{fleet, single};

fn main() -> ExitCode {
    process::run(&flags::IGNORED, |flags: &Flags| &flags.log, start)
}

async fn start(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    flags.lease.validate()?;
    if flags.fleet {
        fleet::run(flags, process).await
    } else {
        single::run(flags, process).await
    }
}
