//! The cloud-config file, which describes the infra cluster.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use capkv_api::names::{is_dns_label, is_label_key, is_label_value};
use capkv_runtime::client::Client;
use capkv_runtime::kubeconfig;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

/// A ConfigMap holds no more.
const MAX_BYTES: u64 = 1024 * 1024;

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudConfig {
    /// A path or, in the oldest form, the kubeconfig itself.
    #[serde(deserialize_with = "or_default")]
    kubeconfig: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    /// Gives the namespace if it exists, as the optional key of a mounted infra Secret may.
    namespace_file: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub infra_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub load_balancer: LoadBalancer,
    #[serde(deserialize_with = "or_default")]
    pub instances_v2: Instances,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadBalancer {
    pub enabled: bool,
    /// A third party writes the EndpointSlices.
    pub selectorless: bool,
    /// Mirrors select launcher Pods, and we write no EndpointSlices.
    pub use_selector: bool,
    #[serde(rename = "backendCIDRs", deserialize_with = "or_default")]
    pub backend_cidrs: Vec<IpNet>,
}

impl Default for LoadBalancer {
    fn default() -> Self {
        Self { enabled: true, selectorless: false, use_selector: false, backend_cidrs: Vec::new() }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instances {
    pub enabled: bool,
    pub zone_and_region_enabled: bool,
}

impl Default for Instances {
    fn default() -> Self {
        Self { enabled: true, zone_and_region_enabled: true }
    }
}

impl CloudConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        ensure!(read.context("cannot read it")? as u64 <= MAX_BYTES, "it is larger than 1 MiB");
        let (mut config, unused) =
            Self::parse(&String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text"))?)?;
        for key in unused {
            tracing::warn!(key, "this cloud-config key has no effect in capkv");
        }
        if let Some(file) = config.namespace_file.as_ref().filter(|_| config.namespace.is_empty()) {
            let named = || format!("namespaceFile: {}", file.display());
            config.namespace = match std::fs::read_to_string(file) {
                Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
                read => read.with_context(named)?.trim().to_owned(),
            };
            // Its contents are not quoted, since it may be the wrong key of a Secret.
            ensure!(
                config.namespace.is_empty() || is_dns_label(&config.namespace),
                "{} holds no valid name",
                named()
            );
        }
        Ok(config)
    }

    /// Also returns the keys that were not used.
    fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        let mut unused = Vec::new();
        // A snippet could quote an inline kubeconfig.
        let options = serde_saphyr::options! { with_snippet: false };
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let config: Option<Self> =
            serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
                serde_ignored::deserialize(yaml, |path| unused.push(path.to_string().replace("?.", "")))
            })
            .map_err(|error| anyhow!("{error}"))?;
        let config = config.unwrap_or_default();
        config.validate()?;
        Ok((config, unused))
    }

    fn validate(&self) -> anyhow::Result<()> {
        let namespace = &self.namespace;
        ensure!(
            namespace.is_empty() || is_dns_label(namespace),
            "namespace: {namespace:?} is not a valid name"
        );
        for (key, value) in &self.infra_labels {
            ensure!(
                is_label_key(key) && is_label_value(value),
                "infraLabels: {key:?}: {value:?} is not a valid label"
            );
        }
        ensure!(
            !(self.load_balancer.selectorless && self.load_balancer.use_selector),
            "loadBalancer: selectorless and useSelector exclude each other"
        );
        Ok(())
    }

    pub fn connect(&self) -> anyhow::Result<Client> {
        match self.kubeconfig.trim() {
            "" => kubeconfig::connect_in_cluster(None).context("it names no kubeconfig"),
            text if text.contains(['\n', '{']) => kubeconfig::connect_inline(&self.kubeconfig),
            path => kubeconfig::connect(Some(Path::new(path)), None),
        }
    }
}

/// A key with nothing after it, as when all below it is commented out, means the default.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(yaml: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(yaml)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "namespace: vms\ninfraLabels:\n  tier: 1\nloadBalancer:\n  creationPollInterval: 5\n\
                          instancesV2:\n  zoneAndRegionEnabled: false\n";

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let quoted = SAMPLE.replace("false", "\"false\"");
        for text in
            [SAMPLE.into(), SAMPLE.replace('\n', "\r\n"), format!("\u{feff}---\n{SAMPLE}# end"), quoted]
        {
            let (config, unused) = CloudConfig::parse(&text).unwrap();
            assert_eq!((config.namespace.as_str(), config.infra_labels["tier"].as_str()), ("vms", "1"));
            assert_eq!(config.instances_v2, Instances { enabled: true, zone_and_region_enabled: false });
            assert_eq!(unused, ["loadBalancer.creationPollInterval"]);
        }
    }

    #[test]
    fn nothing_means_the_defaults() {
        for text in ["", "# nothing\n", "{}", "loadBalancer:\nnamespace:\n"] {
            assert_eq!(CloudConfig::parse(text).unwrap().0, CloudConfig::default(), "{text:?}");
        }
    }

    #[test]
    fn a_fault_is_named_on_one_line() {
        for (text, cause) in [
            ("namespace: a\nloadBalancer:\n  enabled: maybe\n", "line 3"),
            ("kubeconfig: |\n  token: hush\nloadBalancer: [\n", "line 3"),
            ("namespace: a\nnamespace: b\n", "namespace"),
            ("loadBalancer: {backendCIDRs: [10.0.0.1]}", "line 1"),
            ("namespace: A/B", "namespace"),
            ("infraLabels: {a: b c}", "infraLabels"),
        ] {
            let error = CloudConfig::parse(text).unwrap_err().to_string();
            assert!(
                error.contains(cause) && !error.contains('\n') && !error.contains("hush"),
                "{text}: {error}"
            );
        }
    }
}
