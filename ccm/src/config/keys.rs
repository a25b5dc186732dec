//! The cloud-config's keys, for saying what is wrong with a file in its own terms.

use serde_saphyr::{Error, UserMessageFormatter};

const BOOLEAN: &str = "true or false";
const LIST: &str = "a list of texts";
const MAP: &str = "a map of texts to texts";
const RANGES: &str = "a list of ranges such as 192.0.2.0/24";
const SECTION: &str = "a section of further keys";
const TEXT: &str = "a text";

/// Each with what its value must be.
pub const KEYS: [(&str, &str); 27] = [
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
    ("loadBalancer.maxMirrors", "a whole number, not below 0"),
    ("loadBalancer.readableNames", BOOLEAN),
    ("loadBalancer.externalTrafficPolicy", "Cluster or Local"),
    ("loadBalancer.ipMode", "VIP or Proxy"),
    ("loadBalancer.copyConditions", BOOLEAN),
    ("instancesV2", SECTION),
    ("instancesV2.enabled", BOOLEAN),
    ("instancesV2.zoneAndRegionEnabled", BOOLEAN),
    ("instancesV2.syncLabels", BOOLEAN),
    (
        "instancesV2.addressRules",
        "a list, each item with the type InternalIP or ExternalIP, and optionally network and cidr",
    ),
    ("instancesV2.ignoredAddresses", RANGES),
];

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
