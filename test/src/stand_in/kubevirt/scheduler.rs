//! Finds a host for a launcher Pod. Size, affinity and priority play no part, unless the real scheduler is asked for.

use serde_json::Value;

use super::REAL_SCHEDULER_LABEL;
use crate::api::{condition, items, name};
use crate::management::{HOST, SPARE_HOST};

pub fn is_lost(host: &Value) -> bool {
    condition(host, "Ready")["status"] == "Unknown"
}

pub fn is_real(hosts: &[Value]) -> bool {
    hosts
        .iter()
        .any(|host| host["metadata"]["labels"][REAL_SCHEDULER_LABEL].is_string())
}

/// The first host that fits, other than the one that a migration leaves. The Nodes that tests add take only the
/// Pods that select them, so that tests which share a cluster stay off each other's hosts.
pub fn choose<'a>(hosts: &'a [Value], pod: &Value, leaving: &str) -> Option<&'a str> {
    let is_selected = |host: &Value| match pod["spec"]["nodeSelector"].as_object() {
        Some(selector) => selector
            .iter()
            .all(|(key, value)| host["metadata"]["labels"][key] == *value),
        None => [HOST, SPARE_HOST].contains(&name(host)),
    };
    let is_tolerated = |taint: &Value| {
        items(&pod["spec"]["tolerations"])
            .iter()
            .any(|toleration| (&toleration["key"], &toleration["value"]) == (&taint["key"], &taint["value"]))
    };
    let is_open = |host: &Value| {
        !is_lost(host)
            && host["spec"]["unschedulable"] != true
            && items(&host["spec"]["taints"]).iter().all(is_tolerated)
    };
    hosts
        .iter()
        .find(|host| name(host) != leaving && is_selected(host) && is_open(host))
        .map(name)
}
