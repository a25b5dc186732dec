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

/// `None` if there is no file, and this process `has_seen` none.
pub fn load(path: &Path, has_seen: &Cell<bool>) -> anyhow::Result<Option<CloudConfig>> {
    let named = || format!("cloud-config {}", path.display());
    if has_seen.get() || path.try_exists().with_context(named)? {
        has_seen.set(true);
        let config = CloudConfig::load(path).with_context(named)?;
        ensure!(
            !config.names_an_infra_cluster(),
            "with --fleet each Cluster gives its own kubeconfig and namespace; remove them from the cloud-config"
        );
        if let Some(key) = config.unknown_keys.first() {
            bail!("{}: {key} is no key, and may be a rule that is mistyped", named());
        }
        return Ok(Some(config));
    }
    // As `kubectl create configmap --from-file` names the key after a file.
    for misnamed in ["yaml", "yml", "conf"].map(|extension| path.with_extension(extension)) {
        ensure!(
            !misnamed.exists(),
            "{} is missing; rename {}",
            named(),
            misnamed.display()
        );
    }
    Ok(None)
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
