//! The fleet's cloud-config, which need not exist. Once it has, its absence must not lift the operator's policy.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use capkv_runtime::client::{Client, Key};
use k8s_openapi::api::core::v1::ConfigMap;

use crate::config::cloud_config::CloudConfig;

/// An empty ConfigMap in the fleet's own namespace, which tells later processes that there has been a file.
const MARKER: &str = "capk-fleet-has-policy";
const RETRY_DELAY: Duration = Duration::from_secs(2);

pub enum Found {
    Nothing,
    Policy(Box<CloudConfig>),
    /// There is a file, or has been, and none has been usable.
    Fault(anyhow::Error),
}

/// What this process has found so far.
#[derive(Default)]
pub struct PolicyFile {
    has_existed: Cell<bool>,
    has_loaded: Cell<bool>,
}

impl PolicyFile {
    /// An error means that the last policy is to stay.
    pub fn load(&self, path: &Path) -> anyhow::Result<Found> {
        // As `kubectl create configmap --from-file` names the key after a file.
        let misnamed = ["yaml", "yml", "conf"].map(|extension| path.with_extension(extension));
        let misnamed = misnamed.into_iter().find(|other| other.exists());
        if !self.has_existed.get() && misnamed.is_none() && matches!(path.try_exists(), Ok(false)) {
            return Ok(Found::Nothing);
        }
        self.has_existed.set(true);
        let named = || match misnamed.filter(|_| !path.exists()) {
            Some(other) => format!(
                "cloud-config {}, which {} should be renamed to",
                path.display(),
                other.display()
            ),
            None => format!("cloud-config {}", path.display()),
        };
        match read(path).with_context(named) {
            Ok(config) => {
                self.has_loaded.set(true);
                Ok(Found::Policy(config.into()))
            }
            Err(error) if self.has_loaded.get() => Err(error),
            Err(error) => Ok(Found::Fault(error)),
        }
    }
}

fn read(path: &Path) -> anyhow::Result<CloudConfig> {
    let config = CloudConfig::load(path)?;
    ensure!(
        !config.names_an_infra_cluster(),
        "with --fleet each Cluster gives its own kubeconfig and namespace; remove them from the cloud-config"
    );
    if let Some(key) = config.unknown_keys.first() {
        bail!("{key} is no key, and may be a rule that is mistyped");
    }
    Ok(config)
}

/// Returns once it is known whether an earlier process has had a file.
pub async fn has_existed(client: &Client) -> bool {
    loop {
        match client
            .get::<ConfigMap>(&Key::new(client.default_namespace(), MARKER))
            .await
        {
            Ok(marker) => return marker.is_some(),
            Err(error) if error.is_forbidden() => return false,
            Err(error) => tracing::warn!(error = error.to_string(), "waiting for the management cluster"),
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Returns once later processes will know that there is a file, or the credentials turn out not to allow that.
pub async fn note_existence(client: &Client) {
    let mut marker = ConfigMap::default();
    marker.metadata.name = Some(MARKER.into());
    loop {
        match client
            .create::<ConfigMap>(client.default_namespace(), &marker)
            .await
        {
            Err(error) if error.is_forbidden() => {
                let fallback = "a restart without the cloud-config would use the defaults";
                return client.warn_of_missing("create configmaps", fallback);
            }
            Err(error) if !error.is_conflict() => tokio::time::sleep(RETRY_DELAY).await,
            _ => return,
        }
    }
}
