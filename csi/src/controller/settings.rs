//! Reads the flags and files, and connects to the clusters that they name.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use capkv_runtime::client::{Client, Role, kubeconfig};
use capkv_runtime::process::files::Files;
use tonic::Status;

use super::infra::Infra;
use super::ownership::Tenant;
use crate::config::Config;
use crate::flags::{Flags, file};
use crate::volume::{required, topology};

/// The Go driver takes its settings from this variable.
const ENFORCEMENT: &str = "INFRA_STORAGE_CLASS_ENFORCEMENT";

/// They are replaced when a file changes.
pub struct Settings {
    pub config: Config,
    pub has_topology: bool,
    /// The one of the flags comes first.
    pub infras: Vec<Infra>,
    /// `None` unless there is something to write there.
    pub tenant: Option<Client>,
}

impl Settings {
    /// Notes in `files` each one that it reads.
    pub fn load(flags: &Flags, files: &mut Files) -> anyhow::Result<Self> {
        let own = &flags.controller;
        let (home, tenant_file) = (
            file(&own.infra_cluster_kubeconfig),
            file(&flags.tenant_cluster_kubeconfig),
        );
        files.note([own.config.as_deref(), home, tenant_file].into_iter().flatten());
        let (tenant, config) = (Tenant::of(own)?, read_config(own.config.as_deref())?);
        files.note(
            config
                .failure_domains
                .iter()
                .map(|domain| domain.kubeconfig.as_path()),
        );
        ensure!(
            flags.topology || config.failure_domains.is_empty(),
            "failureDomains need --topology"
        );
        if !tenant.knows_its_vms() {
            tracing::warn!(
                "with no --cluster-name, a volume can be attached to any VM of the infra namespace"
            );
        }

        let mut infras = vec![Infra::connect(
            topology::HOME,
            home,
            &own.infra_cluster_namespace,
            &tenant,
        )?];
        for domain in &config.failure_domains {
            let infra = Infra::connect(&domain.name, Some(&domain.kubeconfig), &domain.namespace, &tenant);
            infras.push(infra.with_context(|| format!("failure domain {}", domain.name))?);
        }
        let writes_in_tenant = flags.topology || own.config.is_some();
        let client = writes_in_tenant
            .then(|| kubeconfig::connect_to_tenant(tenant_file, None))
            .transpose()?;
        Ok(Self {
            config,
            has_topology: flags.topology,
            infras,
            tenant: client.map(|client| client.in_role(Role::Tenant)),
        })
    }

    pub fn infra(&self, domain: &str) -> Result<&Infra, Status> {
        let infra = self.infras.iter().find(|infra| infra.domain == domain);
        // Not NotFound, by which a volume would pass for deleted.
        infra.ok_or_else(|| {
            Status::failed_precondition(format!(
                "The driver's configuration has no failure domain {domain:?}"
            ))
        })
    }

    /// Where a volume or a snapshot is, and its name there.
    pub fn locate<'a>(&self, handle: &'a str) -> Result<(&Infra, &'a str), Status> {
        let (domain, name) = required("ID", handle)?
            .split_once('/')
            .unwrap_or((topology::HOME, handle));
        Ok((self.infra(domain)?, name))
    }
}

fn read_config(path: Option<&Path>) -> anyhow::Result<Config> {
    let variable = std::env::var_os(ENFORCEMENT).filter(|text| !text.is_empty());
    match (path, variable) {
        (None, None) => Ok(Config::open()),
        (Some(_), Some(_)) => bail!("give either --config or {ENFORCEMENT}"),
        (None, Some(text)) => {
            let (config, unknown) = Config::parse(text.as_encoded_bytes()).context(ENFORCEMENT)?;
            for key in unknown {
                tracing::warn!(key, "{ENFORCEMENT} has a key that means nothing");
            }
            Ok(config)
        }
        (Some(path), None) => {
            let read = || {
                let (config, unknown) = Config::parse(&std::fs::read(path)?)?;
                // A mistyped class would be the infra cluster's default, and its tenant class be made anew for that.
                ensure!(unknown.is_empty(), "{} is no key", unknown.join(", "));
                Ok(config)
            };
            read().with_context(|| format!("--config {}", path.display()))
        }
    }
}
