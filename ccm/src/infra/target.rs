//! The infra clusters and namespaces in which a tenant has its mirrors and VMs.

use anyhow::Context;
use capkv_runtime::client::{Client, Role, kubeconfig};

use crate::config::cloud_config::{CloudConfig, as_file};

/// An infra cluster and namespace.
#[derive(Clone)]
pub struct InfraTarget {
    pub client: Client,
    pub namespace: String,
    /// `None` where the mirrors are.
    pub domain: Option<Domain>,
}

#[derive(Clone, Debug)]
pub struct Domain {
    pub name: String,
    /// A KubeStellar workload description space, which has VMs and no instances.
    pub is_space: bool,
    /// Whether the addresses that it reports may become backends outside the operator's CIDRs.
    pub is_believed: bool,
    /// The cluster that the provider made the VMs in, if that is known.
    pub identity: Option<String>,
}

/// Where the mirrors are, and the failure domains, as a cloud-config gives them.
pub fn from_config(config: &CloudConfig) -> anyhow::Result<(InfraTarget, Vec<InfraTarget>)> {
    let home = connect(&config.kubeconfig, &config.namespace, None)?;
    let mut domains = Vec::new();
    for stated in &config.failure_domains {
        let domain = Domain {
            name: stated.name.clone(),
            is_space: stated.kube_stellar,
            is_believed: true,
            identity: None,
        };
        let target = connect(&stated.kubeconfig, &stated.namespace, Some(domain));
        domains.push(target.with_context(|| format!("failure domain {:?}", stated.name))?);
    }
    Ok((home, domains))
}

fn connect(kubeconfig: &str, namespace: &str, domain: Option<Domain>) -> anyhow::Result<InfraTarget> {
    let client = match as_file(kubeconfig) {
        Some(path) => kubeconfig::connect(Some(path), None),
        None if kubeconfig.trim().is_empty() => {
            kubeconfig::connect_in_cluster(None).context("it names no kubeconfig")
        }
        None => kubeconfig::connect_inline(kubeconfig),
    }?;
    let namespace = if namespace.is_empty() {
        client.default_namespace()
    } else {
        namespace
    }
    .into();
    Ok(InfraTarget {
        client: client.in_role(Role::Infra),
        namespace,
        domain,
    })
}
