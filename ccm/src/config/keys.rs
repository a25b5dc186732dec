//! The cloud-config's keys, for saying what is wrong with a file in its own terms.

use serde_json::Value;
use serde_saphyr::{Error, UserMessageFormatter};

const BOOLEAN: &str = "true or false";
const LIST: &str = "a list of texts";
const MAP: &str = "a map of texts to texts";
const NUMBER: &str = "a whole number, not below 0";
const RANGES: &str = "a list of ranges such as 192.0.2.0/24";
const SECTION: &str = "a section of further keys";
const TEXT: &str = "a text";

/// Each with what its value must be.
pub const KEYS: [(&str, &str); 32] = [
    ("kubeconfig", TEXT),
    ("namespace", TEXT),
    ("namespaceFile", TEXT),
    (
        "failureDomains",
        "a list, each item with name, kubeconfig and optionally namespace and kubeStellar",
    ),
    ("infraLabels", MAP),
    ("infraAnnotations", MAP),
    ("loadBalancer", SECTION),
    ("loadBalancer.enabled", BOOLEAN),
    ("loadBalancer.selectorless", BOOLEAN),
    ("loadBalancer.useSelector", BOOLEAN),
    ("loadBalancer.backendCIDRs", RANGES),
    ("loadBalancer.enableEPSController", BOOLEAN),
    ("loadBalancer.network", TEXT),
    ("loadBalancer.allowedAnnotations", LIST),
    ("loadBalancer.deniedAnnotations", LIST),
    ("loadBalancer.classes", MAP),
    ("loadBalancer.maxMirrors", NUMBER),
    ("loadBalancer.maxPorts", NUMBER),
    ("loadBalancer.allocateNodePorts", BOOLEAN),
    ("loadBalancer.allowLoadBalancerIP", BOOLEAN),
    ("loadBalancer.readableNames", BOOLEAN),
    ("loadBalancer.externalTrafficPolicy", "Cluster or Local"),
    ("loadBalancer.ipMode", "VIP or Proxy"),
    ("loadBalancer.copyConditions", BOOLEAN),
    ("instancesV2", SECTION),
    ("instancesV2.enabled", BOOLEAN),
    ("instancesV2.zoneAndRegionEnabled", BOOLEAN),
    ("instancesV2.syncLabels", BOOLEAN),
    ("instancesV2.hostID", BOOLEAN),
    ("instancesV2.hostIDKey", TEXT),
    (
        "instancesV2.addressRules",
        "a list, each item with the type InternalIP or ExternalIP, and optionally network and cidr",
    ),
    ("instancesV2.ignoredAddresses", RANGES),
];

/// The Go CCM polls, and we do not.
pub const ONLY_IN_GO: [&str; 2] = [
    "loadBalancer.creationPollInterval",
    "loadBalancer.creationPollTimeout",
];

/// The keys that restrict a tenant.
const RULES: [&str; 9] = [
    "infraAnnotations",
    "loadBalancer.allocateNodePorts",
    "loadBalancer.allowLoadBalancerIP",
    "loadBalancer.allowedAnnotations",
    "loadBalancer.classes",
    "loadBalancer.deniedAnnotations",
    "loadBalancer.externalTrafficPolicy",
    "loadBalancer.maxMirrors",
    "loadBalancer.maxPorts",
];

/// A key among or below the `unused` ones that may be meant as a rule.
pub fn mistyped_rule(tree: &Value, unused: &[String]) -> Option<String> {
    let mut open: Vec<_> = unused
        .iter()
        .map(|path| {
            (
                path.clone(),
                path.split('.').fold(tree, |section, key| &section[key]),
            )
        })
        .collect();
    while let Some((path, value)) = open.pop() {
        let is_among_rules = path.starts_with("loadBalancer.") && !ONLY_IN_GO.contains(&path.as_str());
        let is_about_annotations = path.to_lowercase().contains("annotation");
        if is_among_rules || is_about_annotations || nearest(&path).is_some_and(|key| RULES.contains(&key)) {
            return Some(path);
        }
        let below = value.as_object().into_iter().flatten();
        open.extend(below.map(|(key, value)| (format!("{path}.{key}"), value)));
    }
    None
}

/// For a file that is YAML, with a wrong value at this path. The value is not quoted, since it may be a kubeconfig.
pub fn explain_value(path: &str, error: &Error) -> String {
    let is_within = |key: &str| {
        path.strip_prefix(key)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    let known = KEYS.into_iter().rfind(|(key, _)| is_within(key));
    let (key, expected) = known.unwrap_or(("the file", "a set of keys, such as `namespace: vms`"));
    match error.location() {
        Some(at) => format!("line {}: {key} must be {expected}", at.line()),
        None => format!("{key} must be {expected}"),
    }
}

pub fn explain_syntax(error: &Error) -> String {
    format!(
        "it is not valid YAML: {}",
        error.render_with_formatter(&UserMessageFormatter)
    )
}

/// The key that was probably meant, whether misspelt or put at the wrong level.
pub fn nearest(unknown: &str) -> Option<&'static str> {
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    let distance = |known: &str| {
        (
            strsim::osa_distance(&last(unknown), &last(known)),
            strsim::osa_distance(unknown, known),
        )
    };
    let keys = KEYS.into_iter().map(|(key, _)| key);
    keys.min_by_key(|known| distance(known))
        .filter(|known| distance(known).0 <= last(known).len() / 3)
}
