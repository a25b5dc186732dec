//! The cloud-config file, which describes the infra cluster.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use capkv_api::names::{is_dns_label, is_label_key, is_label_value};
use capkv_runtime::yaml;
use ipnet::IpNet;
use serde::{Deserialize, Deserializer};

/// A ConfigMap holds no more.
const MAX_BYTES: u64 = 1024 * 1024;
const KEYS: [&str; 22] = [
    "kubeconfig",
    "namespace",
    "namespaceFile",
    "failureDomains",
    "infraLabels",
    "infraAnnotations",
    "loadBalancer",
    "loadBalancer.enabled",
    "loadBalancer.selectorless",
    "loadBalancer.useSelector",
    "loadBalancer.backendCIDRs",
    "loadBalancer.enableEPSController",
    "loadBalancer.network",
    "loadBalancer.allowedAnnotations",
    "loadBalancer.deniedAnnotations",
    "loadBalancer.classes",
    "loadBalancer.maxMirrors",
    "loadBalancer.readableNames",
    "instancesV2",
    "instancesV2.enabled",
    "instancesV2.zoneAndRegionEnabled",
    "instancesV2.syncLabels",
];

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudConfig {
    /// A path or, in the oldest form, the kubeconfig itself.
    #[serde(deserialize_with = "or_default")]
    pub kubeconfig: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    /// Gives the namespace if it exists, as the optional key of a mounted infra Secret may.
    namespace_file: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub failure_domains: Vec<FailureDomain>,
    #[serde(deserialize_with = "or_default")]
    pub infra_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub infra_annotations: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub load_balancer: LoadBalancer,
    #[serde(deserialize_with = "or_default")]
    pub instances_v2: Instances,
}

/// A further infra cluster with VMs of the tenant.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FailureDomain {
    pub name: String,
    pub kubeconfig: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    pub kube_stellar: bool,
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
    /// The Go CCM's way to say that, though `selectorless`, it writes the slices itself.
    #[serde(rename = "enableEPSController")]
    pub enable_eps_controller: bool,
    pub network: Option<String>,
    /// Keys, or their beginnings followed by `*`. With no list, all are allowed.
    pub allowed_annotations: Option<Vec<String>>,
    #[serde(deserialize_with = "or_default")]
    pub denied_annotations: Vec<String>,
    /// Infra classes by tenant class. The empty text stands for no class, on either side.
    #[serde(deserialize_with = "or_default")]
    pub classes: BTreeMap<String, String>,
    max_mirrors: Option<usize>,
    pub readable_names: bool,
}

impl LoadBalancer {
    pub fn max_mirrors(&self) -> usize {
        self.max_mirrors.unwrap_or(2000)
    }
}

impl Default for LoadBalancer {
    fn default() -> Self {
        Self {
            enabled: true,
            selectorless: false,
            use_selector: false,
            backend_cidrs: Vec::new(),
            enable_eps_controller: false,
            network: None,
            allowed_annotations: None,
            denied_annotations: Vec::new(),
            classes: BTreeMap::new(),
            max_mirrors: None,
            readable_names: false,
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instances {
    pub enabled: bool,
    pub zone_and_region_enabled: bool,
    pub sync_labels: bool,
}

impl Default for Instances {
    fn default() -> Self {
        Self {
            enabled: true,
            zone_and_region_enabled: true,
            sync_labels: true,
        }
    }
}

impl CloudConfig {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        ensure!(
            read.context("cannot read it")? as u64 <= MAX_BYTES,
            "it is larger than 1 MiB"
        );
        let (mut config, unused) =
            Self::parse(&String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text"))?)?;
        for key in unused {
            match nearest_key(&key) {
                Some(nearest) => tracing::warn!(key, "unknown cloud-config key; did you mean {nearest}?"),
                None => tracing::warn!(key, "this cloud-config key has no effect in capkv"),
            }
        }
        if let Some(file) = config
            .namespace_file
            .as_ref()
            .filter(|_| config.namespace.is_empty())
        {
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
        yaml::check_size(text)?;
        let config: Option<Self> =
            serde_saphyr::with_deserializer_from_str_with_options(text, options, |input| {
                serde_ignored::deserialize(input, |path| unused.push(path.to_string().replace("?.", "")))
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
        for FailureDomain {
            name,
            kubeconfig,
            namespace,
            ..
        } in &self.failure_domains
        {
            ensure!(
                !name.is_empty() && !kubeconfig.trim().is_empty(),
                "failureDomains: each needs a name and a kubeconfig"
            );
            ensure!(
                namespace.is_empty() || is_dns_label(namespace),
                "failureDomains: {namespace:?} is not a valid namespace"
            );
        }
        ensure!(
            self.failure_domains.is_empty() || !self.load_balancer.use_selector,
            "loadBalancer: with useSelector no mirror could reach the failureDomains"
        );
        for (key, value) in &self.infra_labels {
            ensure!(
                is_label_key(key) && is_label_value(value),
                "infraLabels: {key:?}: {value:?} is not a valid label"
            );
        }
        for key in self.infra_annotations.keys() {
            ensure!(is_label_key(key), "infraAnnotations: {key:?} is not a valid key");
        }
        let LoadBalancer {
            allowed_annotations,
            denied_annotations,
            classes,
            ..
        } = &self.load_balancer;
        for pattern in allowed_annotations.iter().flatten().chain(denied_annotations) {
            ensure!(
                !pattern.trim_end_matches('*').contains('*'),
                "loadBalancer: in {pattern:?}, * may only come last"
            );
        }
        for class in classes.iter().flat_map(|(tenant, infra)| [tenant, infra]) {
            ensure!(
                class.is_empty() || is_label_key(class),
                "loadBalancer.classes: {class:?} is not a valid class"
            );
        }
        ensure!(
            !(self.load_balancer.selectorless && self.load_balancer.use_selector),
            "loadBalancer: selectorless and useSelector exclude each other"
        );
        Ok(())
    }

    /// The other files that this one names.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let kubeconfigs = self
            .failure_domains
            .iter()
            .map(|domain| &domain.kubeconfig)
            .chain([&self.kubeconfig]);
        kubeconfigs
            .filter_map(|kubeconfig| as_file(kubeconfig))
            .chain(self.namespace_file.as_deref())
    }

    pub fn names_an_infra_cluster(&self) -> bool {
        !self.kubeconfig.is_empty()
            || !self.namespace.is_empty()
            || self.namespace_file.is_some()
            || !self.failure_domains.is_empty()
    }
}

/// A kubeconfig setting is a path, unless it is the kubeconfig itself.
pub fn as_file(kubeconfig: &str) -> Option<&Path> {
    Some(kubeconfig.trim())
        .filter(|text| !text.is_empty() && !text.contains(['\n', '{']))
        .map(Path::new)
}

/// The key that was probably meant, whether misspelt or put at the wrong level.
fn nearest_key(unknown: &str) -> Option<&'static str> {
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    let distance = |known: &str| {
        (
            strsim::osa_distance(&last(unknown), &last(known)),
            strsim::osa_distance(unknown, known),
        )
    };
    KEYS.into_iter()
        .min_by_key(|known| distance(known))
        .filter(|known| distance(known).0 <= last(known).len() / 3)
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
        for text in [
            SAMPLE.into(),
            SAMPLE.replace('\n', "\r\n"),
            format!("\u{feff}---\n{SAMPLE}# end"),
            quoted,
        ] {
            let (config, unused) = CloudConfig::parse(&text).unwrap();
            assert_eq!(
                (config.namespace.as_str(), config.infra_labels["tier"].as_str()),
                ("vms", "1")
            );
            assert_eq!(
                config.instances_v2,
                Instances {
                    zone_and_region_enabled: false,
                    ..Instances::default()
                }
            );
            assert_eq!(unused, ["loadBalancer.creationPollInterval"]);
        }
    }

    #[test]
    fn an_unknown_key_suggests_a_real_one() {
        for (unknown, expected) in [
            ("loadbalancer", Some("loadBalancer")),
            ("instancesV2.enabeld", Some("instancesV2.enabled")),
            ("selectorless", Some("loadBalancer.selectorless")),
            ("loadBalancer.creationPollInterval", None),
        ] {
            assert_eq!(nearest_key(unknown), expected);
        }
        for key in KEYS {
            let text = format!("{}: []", key.replace('.', ":\n  "));
            assert!(
                CloudConfig::parse(&text).map_or(true, |(_, unused)| unused.is_empty()),
                "{key} is no key"
            );
        }
    }

    #[test]
    fn nothing_means_the_defaults() {
        for text in ["", "# nothing\n", "{}", "loadBalancer:\nnamespace:\n"] {
            assert_eq!(
                CloudConfig::parse(text).unwrap().0,
                CloudConfig::default(),
                "{text:?}"
            );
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
            ("infraAnnotations: {a b: c}", "infraAnnotations"),
            ("loadBalancer: {deniedAnnotations: ['*.a/b']}", "only come last"),
            ("loadBalancer: {classes: {a: b c}}", "classes"),
        ] {
            let error = CloudConfig::parse(text).unwrap_err().to_string();
            assert!(
                error.contains(cause) && !error.contains('\n') && !error.contains("hush"),
                "{text}: {error}"
            );
        }
    }

    #[test]
    fn fuzz_cloud_configs() {
        let samples = [
            "kubeconfig: /a\nnamespace: vms\ninfraLabels:\n  a.io/b: c\nfailureDomains:\n- name: a\n  kubeconfig: /b\n  namespace: c\n",
            "loadBalancer: {backendCIDRs: [192.0.2.0/24], maxMirrors: 5, classes: {a: b}, deniedAnnotations: ['a/*']}\ninstancesV2:\n",
        ];
        capkv_fuzz::run(&samples, |input| {
            let Ok((config, unused)) = CloudConfig::parse(&String::from_utf8_lossy(input)) else {
                return false;
            };
            unused.iter().for_each(|key| _ = nearest_key(key));
            let namespaces = config
                .failure_domains
                .iter()
                .map(|domain| &domain.namespace)
                .chain([&config.namespace]);
            assert!(
                namespaces
                    .flat_map(|namespace| namespace.bytes())
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            );
            true
        });
    }
}
