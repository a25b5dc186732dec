//! Serves the one tenant that files describe, and starts over when they change.

use std::path::Path;

use anyhow::{Context, ensure};
use capkv_runtime::client::Role;
use capkv_runtime::client::kubeconfig;
use capkv_runtime::process::Process;
use capkv_runtime::process::files::Files;

use super::probes;
use super::tenant::{election, serve};
use crate::config::cloud_config::CloudConfig;
use crate::flags::Flags;
use crate::infra::target;
use crate::infra::tenant::Tenant;

pub async fn run(flags: &Flags, process: &Process) -> anyhow::Result<()> {
    let path = flags
        .cloud_config
        .as_deref()
        .context("give --cloud-config, or --fleet")?;
    ensure!(
        flags.namespace.is_none() && !flags.allow_cross_namespace,
        "--namespace and --allow-cross-namespace need --fleet"
    );
    let mut files = Files::default();
    let loaded = load(flags, path, &mut files)?;
    probes::serve(flags, process)?;
    let work = async |(config, tenant): &(CloudConfig, Tenant)| {
        let election = flags.leader_elect.then(|| election(tenant, flags)).transpose()?;
        serve(tenant, election, flags, config, process).await
    };
    files.follow(loaded, |files| load(flags, path, files), work).await
}

fn load(flags: &Flags, path: &Path, files: &mut Files) -> anyhow::Result<(CloudConfig, Tenant)> {
    let in_config = || format!("cloud-config {}", path.display());
    files.note([path].into_iter().chain(flags.kubeconfig.as_deref()));
    let config = CloudConfig::load(path).with_context(in_config)?;
    files.note(config.files());
    let (home, domains) = target::from_config(&config).with_context(in_config)?;
    let tenant = Tenant {
        name: flags.cluster_name.clone(),
        namespace: None,
        client: kubeconfig::connect_to_tenant(flags.kubeconfig.as_deref(), flags.master.as_ref())?
            .in_role(Role::Tenant),
        spans_clusters: !domains.is_empty(),
        home,
        domains,
        has_unusable_domain: false,
        cache_budget: None,
    };
    Ok((config, tenant))
}
