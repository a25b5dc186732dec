//! The cloud-config file, which describes the infra cluster.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use capkv_api::addresses::AddressRule;
use capkv_api::names::{is_dns_label, is_label_key, is_label_value};
use capkv_runtime::yaml::{self, or_default, without_empty_last_documents};
use ipnet::IpNet;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::keys;

/// A ConfigMap holds no more.
const MAX_BYTES: u64 = 1024 * 1024;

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
    #[serde(deserialize_with = "texts")]
    pub infra_labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "texts")]
    pub infra_annotations: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub load_balancer: LoadBalancer,
    #[serde(deserialize_with = "or_default")]
    pub instances_v2: Instances,
    /// Those that neither we nor the Go CCM know.
    #[serde(skip)]
    pub unknown_keys: Vec<String>,
}

/// A further infra cluster with VMs of the tenant.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FailureDomain {
    pub name: String,
    pub kubeconfig: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "or_default")]
    pub kube_stellar: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadBalancer {
    #[serde(deserialize_with = "or_true")]
    pub enabled: bool,
    /// A third party writes the EndpointSlices.
    #[serde(deserialize_with = "or_default")]
    pub selectorless: bool,
    /// Mirrors select launcher Pods, and we write no EndpointSlices.
    #[serde(deserialize_with = "or_default")]
    pub use_selector: bool,
    #[serde(rename = "backendCIDRs", deserialize_with = "or_default")]
    pub backend_cidrs: Vec<IpNet>,
    /// The Go CCM's way to say that, though `selectorless`, it writes the slices itself.
    #[serde(rename = "enableEPSController", deserialize_with = "or_default")]
    pub enable_eps_controller: bool,
    pub network: Option<String>,
    /// Keys, or their beginnings followed by `*`. Without this key all are allowed, and with nothing after it none.
    #[serde(deserialize_with = "given")]
    pub allowed_annotations: Option<Vec<String>>,
    #[serde(deserialize_with = "or_default")]
    pub denied_annotations: Vec<String>,
    /// Infra classes by tenant class. The empty text stands for no class, on either side.
    #[serde(deserialize_with = "texts")]
    pub classes: BTreeMap<String, String>,
    max_mirrors: Option<usize>,
    max_ports: Option<usize>,
    pub allocate_node_ports: bool,
    #[serde(rename = "allowLoadBalancerIP")]
    pub allow_load_balancer_ip: bool,
    #[serde(deserialize_with = "or_default")]
    pub readable_names: bool,
    /// Of every mirror, whatever its Service says.
    pub external_traffic_policy: Option<TrafficPolicy>,
    /// Of every address that is published, whatever its mirror says.
    pub ip_mode: Option<IpMode>,
    #[serde(deserialize_with = "or_default")]
    pub copy_conditions: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, strum::IntoStaticStr)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, strum::IntoStaticStr)]
pub enum IpMode {
    #[serde(rename = "VIP")]
    #[strum(serialize = "VIP")]
    Vip,
    Proxy,
}

impl LoadBalancer {
    pub fn max_mirrors(&self) -> usize {
        self.max_mirrors.unwrap_or(2000)
    }

    /// By default every mirror can have one.
    pub fn max_ports(&self) -> usize {
        self.max_ports.unwrap_or(self.max_mirrors().max(2000))
    }

    pub fn leaves_slices_to_others(&self) -> bool {
        self.selectorless && !self.enable_eps_controller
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
            max_ports: None,
            allocate_node_ports: true,
            allow_load_balancer_ip: true,
            readable_names: false,
            external_traffic_policy: None,
            ip_mode: None,
            copy_conditions: false,
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instances {
    #[serde(deserialize_with = "or_true")]
    pub enabled: bool,
    #[serde(deserialize_with = "or_true")]
    pub zone_and_region_enabled: bool,
    #[serde(deserialize_with = "or_true")]
    pub sync_labels: bool,
    /// Label each Node with an ID of its VM's host.
    #[serde(rename = "hostID", deserialize_with = "or_default")]
    pub host_id: bool,
    /// The secret that those IDs derive from. Without it, the UID of the infra credentials' account is used.
    #[serde(rename = "hostIDKey", deserialize_with = "or_default")]
    pub host_id_key: String,
    /// For VMs that have no rules of their own.
    #[serde(deserialize_with = "or_default")]
    pub address_rules: Vec<AddressRule>,
    #[serde(deserialize_with = "or_default")]
    pub ignored_addresses: Vec<IpNet>,
}

impl Default for Instances {
    fn default() -> Self {
        Self {
            enabled: true,
            zone_and_region_enabled: true,
            sync_labels: true,
            host_id: false,
            host_id_key: String::new(),
            address_rules: Vec::new(),
            ignored_addresses: Vec::new(),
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
        let (mut config, unused) = Self::parse(&yaml::decode(&bytes)?)?;
        for key in unused {
            match keys::nearest(&key) {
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
        // A snippet could quote an inline kubeconfig.
        let options = || serde_saphyr::options! { with_snippet: false };
        let text = without_empty_last_documents(text);
        yaml::check_size(text)?;
        let tree = serde_saphyr::from_str_with_options::<Value>(text, options())
            .map_err(|error| anyhow!(keys::explain_syntax(&error)))?;

        let mut unused = Vec::new();
        let mut fault = serde_path_to_error::Track::new();
        let config: Result<Option<Self>, _> =
            serde_saphyr::with_deserializer_from_str_with_options(text, options(), |input| {
                let input = serde_path_to_error::Deserializer::new(input, &mut fault);
                serde_ignored::deserialize(input, |path| unused.push(path.to_string().replace("?.", "")))
            });
        let config =
            config.map_err(|error| anyhow!(keys::explain_value(&fault.path().to_string(), &error)))?;
        let mut config = config.unwrap_or_default();
        if let Some(mistyped) = keys::mistyped_rule(&tree, &unused) {
            let hint = keys::nearest(&mistyped).map(|meant| format!("; did you mean {meant}?"));
            bail!(
                "{mistyped} is no key, and may be a rule that is mistyped{}",
                hint.unwrap_or_default()
            );
        }
        config.unknown_keys = unused.clone();
        config
            .unknown_keys
            .retain(|key| !keys::ONLY_IN_GO.contains(&key.as_str()));
        config.load_balancer.network.take_if(|name| name.is_empty());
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
        for pattern in denied_annotations {
            let as_key = pattern
                .strip_suffix('*')
                .map_or(pattern.clone(), |start| format!("{start}a"));
            ensure!(
                is_label_key(&as_key.replace('*', "").to_lowercase()),
                "loadBalancer.deniedAnnotations: {pattern:?} matches no annotation; give each its own item, and end a beginning with *"
            );
        }
        for class in classes.iter().flat_map(|(tenant, infra)| [tenant, infra]) {
            ensure!(
                class.is_empty() || is_label_key(class),
                "loadBalancer.classes: {class:?} is not a valid class"
            );
        }
        for cidr in self.instances_v2.address_rules.iter().flat_map(|rule| &rule.cidr) {
            ensure!(
                cidr.parse::<IpNet>().is_ok(),
                "instancesV2.addressRules: {cidr:?} is not a range such as 192.0.2.0/24"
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

/// A key with nothing after it is still there.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(yaml: D) -> Result<Option<T>, D::Error> {
    or_default(yaml).map(Some)
}

fn or_true<'de, D: Deserializer<'de>>(yaml: D) -> Result<bool, D::Error> {
    Ok(Option::deserialize(yaml)?.unwrap_or(true))
}

/// A key of the map with nothing after it has the empty text.
fn texts<'de, D: Deserializer<'de>>(yaml: D) -> Result<BTreeMap<String, String>, D::Error> {
    let map: BTreeMap<String, Option<String>> = or_default(yaml)?;
    Ok(map
        .into_iter()
        .map(|(key, text)| (key, text.unwrap_or_default()))
        .collect())
}

#[cfg(test)]
mod tests;
