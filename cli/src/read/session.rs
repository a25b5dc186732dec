//! The operator's own cluster and namespace, found as kubectl finds them.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use capkv_runtime::client::Client;
use capkv_runtime::client::kubeconfig::{connect_in_cluster, describe, resolve};
use kube::config::{Cluster, Kubeconfig, NamedCluster};

use super::reader::Reader;
use crate::flags::Target;

pub struct Session {
    pub reader: Reader,
    pub namespace: String,
    /// Empty in a Pod.
    file: Kubeconfig,
}

impl Session {
    pub fn open(target: &Target) -> Result<Self> {
        let paths = target
            .kubeconfig
            .clone()
            .map_or_else(usual_files, |path| vec![path]);
        let mut file = Kubeconfig::default();
        for path in &paths {
            let merged = Kubeconfig::read_from(path).and_then(|next| file.merge(next));
            file = merged
                .map_err(|error| anyhow!(describe(error)))
                .with_context(|| named(path))?;
        }
        file.current_context = target
            .context
            .clone()
            .or(file.current_context)
            .filter(|name| !name.is_empty());
        let client = match &file.current_context {
            Some(name) => {
                ensure!(
                    file.contexts.iter().any(|context| context.name == *name),
                    "there is no context {name:?}"
                );
                Client::new(resolve(file.clone(), None).map_err(|error| anyhow!(describe(error)))?)?
            }
            None if paths.is_empty() => connect_in_cluster(None)
                .map_err(|_| anyhow!("found no kubeconfig; give --kubeconfig, or set KUBECONFIG"))?,
            None => return Err(anyhow!("the kubeconfig has no current context; give --context")),
        };
        let stated = target.namespace.as_deref().unwrap_or(client.default_namespace());
        let namespace = if stated.is_empty() { "default" } else { stated }.to_owned();
        Ok(Self {
            reader: Reader {
                client,
                patience: target.request_timeout,
            },
            namespace,
            file,
        })
    }

    /// The name and settings of the context's cluster.
    pub fn cluster(&self) -> Option<(&str, &Cluster)> {
        let current = self.file.current_context.as_ref()?;
        let context = self
            .file
            .contexts
            .iter()
            .find(|context| context.name == *current)?
            .context
            .as_ref()?;
        let NamedCluster { name, cluster, .. } = self
            .file
            .clusters
            .iter()
            .find(|cluster| cluster.name == context.cluster)?;
        Some((name, cluster.as_ref()?))
    }
}

/// kubectl passes over those that do not exist.
fn usual_files() -> Vec<PathBuf> {
    let mut paths: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir()
            .iter()
            .map(|home| home.join(".kube/config"))
            .collect(),
    };
    paths.retain(|path| path.exists());
    paths
}

fn named(path: &Path) -> String {
    format!("kubeconfig {}", path.display())
}
