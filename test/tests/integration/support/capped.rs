//! Programs that may take only so much memory.

use anyhow::{Context, Result};
use capkv_lab::plane::Plane;
use capkv_lab::process::{Daemon, command};
use capkv_lab::sandbox;
use capkv_lab::stand_in::pods::memory_limit;
use serde_json::Value;
use tokio::process::Command;

use super::fixtures::{provider_arguments, unique};
use super::tenant::Tenant;

/// In bytes, of the Deployment in this folder of `config`.
pub fn shipped_limit(part: &str) -> Result<u64> {
    let path = sandbox::repository().join(format!("config/{part}/deployment.yaml"));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(path)?)?;
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment");
    memory_limit(&deployment.context("no Deployment")?["spec"]["template"]["spec"]["containers"][0])
}

pub fn capped_at(bytes: u64, program: &str, arguments: &str) -> Command {
    let mut capped = command("prlimit", &format!("--data={bytes}"));
    capped
        .env("CAPKV_MEMORY_LIMIT", bytes.to_string())
        .arg(sandbox::built(program))
        .args(arguments.split_whitespace());
    capped
}

pub async fn capped_provider(plane: &Plane, bytes: u64, arguments: &str) -> Result<Daemon> {
    let arguments = provider_arguments(plane, arguments).await?;
    Daemon::start(
        &unique("capped"),
        &mut capped_at(bytes, "capkv-provider", &arguments),
    )
}

/// At the shipped limit, with `config` added to its cloud-config.
pub fn ccm_at_its_limit(tenant: &Tenant, config: &str) -> Result<Daemon> {
    let arguments = tenant.ccm_arguments(config, "")?;
    Daemon::start(
        &unique("capped"),
        &mut capped_at(shipped_limit("ccm")?, "capkv-ccm", &arguments),
    )
}
