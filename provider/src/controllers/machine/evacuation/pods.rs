//! Which Pods a drain evicts, and when, by the rules of Cluster API's own drain. No I/O.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use capkv_api::drain_rule::{Behavior, Drain, MachineDrainRule};
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::workload::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

pub type Labels = BTreeMap<String, String>;

/// Cluster API looks at a Node this often.
const ROUND_INTERVAL: Duration = Duration::from_secs(20);

pub fn applies_to_machine(rule: &MachineDrainRule, machine: &Labels, cluster: &Labels) -> bool {
    let selectors = &rule.spec.machines;
    selectors.is_empty()
        || selectors
            .iter()
            .any(|entry| matches(&entry.selector, machine) && matches(&entry.cluster_selector, cluster))
}

/// The Pod's own label decides, else the first rule that fits it. `rules` are in the order of their names.
pub fn treatment(pod: &Pod, namespace: &Labels, rules: &[Arc<MachineDrainRule>]) -> Drain {
    let fits = |rule: &&Arc<MachineDrainRule>| {
        let selectors = &rule.spec.pods;
        selectors.is_empty()
            || selectors.iter().any(|entry| {
                matches(&entry.selector, pod.labels()) && matches(&entry.namespace_selector, namespace)
            })
    };
    match pod.label(label::POD_DRAIN).map(str::to_lowercase).as_deref() {
        Some("skip") => Drain {
            behavior: Behavior::Skip,
            order: 0,
        },
        Some("wait-completed" | "waitcompleted") => Drain {
            behavior: Behavior::WaitCompleted,
            order: 0,
        },
        _ => rules
            .iter()
            .find(fits)
            .map(|rule| rule.spec.drain)
            .unwrap_or_default(),
    }
}

fn matches(selector: &LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

/// The Pods that a drain waits for.
#[derive(Debug, Default)]
pub struct Remaining(Vec<(Arc<Pod>, Drain)>);

impl Remaining {
    pub fn of(pods: impl IntoIterator<Item = (Arc<Pod>, Drain)>) -> Self {
        Self(
            pods.into_iter()
                .filter(|(_, drain)| drain.behavior != Behavior::Skip)
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those to evict next: of the lowest order, and not on their way out.
    pub fn due(&self) -> impl Iterator<Item = &Pod> {
        let lowest = self.0.iter().map(|(_, drain)| drain.order).min();
        let is_due = move |drain: &Drain| drain.behavior == Behavior::Drain && Some(drain.order) == lowest;
        self.0
            .iter()
            .filter(move |(pod, drain)| is_due(drain) && !pod.is_deleting())
            .map(|(pod, _)| pod.as_ref())
    }
}

/// The Pods that were on the Node at one moment. One that comes back in spite of the cordon waits for the next round.
pub struct Round {
    start: Instant,
    uids: HashSet<String>,
}

impl Round {
    pub fn begin(remaining: &Remaining, now: Instant) -> Self {
        Self {
            start: now,
            uids: remaining
                .0
                .iter()
                .map(|(pod, _)| pod.unique_id().to_owned())
                .collect(),
        }
    }

    pub fn includes(&self, pod: &Pod) -> bool {
        self.uids.contains(pod.unique_id())
    }

    /// `None` once it is over.
    pub fn time_left(&self, now: Instant) -> Option<Duration> {
        ROUND_INTERVAL.checked_sub(now.duration_since(self.start))
    }
}

#[cfg(test)]
mod tests {
    use capkv_api::meta::string_map;
    use serde_json::{Value, json};

    use super::*;

    fn parse<T: serde::de::DeserializeOwned>(value: Value) -> Arc<T> {
        Arc::new(serde_json::from_value(value).unwrap())
    }

    /// The Pods to evict now, and whether the Node counts as empty. Each Pod is named for its label `app`.
    fn due(pods: &[(&str, &str)]) -> (Vec<String>, bool) {
        let rule = |app: &str, drain: Value| {
            let selector =
                json!({ "matchExpressions": [{ "key": "app", "operator": "In", "values": [app] }] });
            let pods =
                json!([{ "selector": selector, "namespaceSelector": { "matchLabels": { "team": "a" } } }]);
            parse(json!({ "spec": { "drain": drain, "pods": pods } }))
        };
        let rules = [
            rule("agent", json!({ "behavior": "Skip" })),
            rule("storage", json!({ "behavior": "Drain", "order": 10 })),
            rule("storage", json!({ "behavior": "Skip" })),
            rule("first", json!({ "behavior": "Drain", "order": -1 })),
        ];
        let remaining = Remaining::of(pods.iter().map(|(app, stated)| {
            let pod: Arc<Pod> = parse(
                json!({ "metadata": { "name": app, "labels": { "app": app, label::POD_DRAIN: stated } } }),
            );
            let drain = treatment(&pod, &string_map([("team", "a")]), &rules);
            (pod, drain)
        }));
        (
            remaining.due().map(|pod| pod.name().to_owned()).collect(),
            remaining.is_empty(),
        )
    }

    #[test]
    fn labels_and_rules_choose_the_pods_and_their_order() {
        for (pods, evicted, is_empty) in [
            (&[("web", "Skip"), ("agent", "")][..], &[][..], true),
            (&[("job", "wait-completed"), ("web", "unknown")], &["web"], false),
            (&[("job", "WaitCompleted"), ("storage", "")], &[], false),
            (&[("storage", ""), ("web", "")], &["web"], false),
            (&[("storage", "")], &["storage"], false),
            (&[("first", ""), ("web", "")], &["first"], false),
        ] {
            let (names, was_empty) = due(pods);
            assert!(names == evicted && was_empty == is_empty, "{pods:?}: {names:?}");
        }
    }

    #[test]
    fn a_rule_may_be_for_some_machines_only() {
        let selector = json!({ "selector": { "matchLabels": { "pool": "a" } }, "clusterSelector": { "matchLabels": { "stage": "b" } } });
        let rule = parse(json!({ "spec": { "machines": [selector] } }));
        let (machine, cluster) = (string_map([("pool", "a")]), string_map([("stage", "b")]));
        assert!(applies_to_machine(&rule, &machine, &cluster));
        assert!(
            !applies_to_machine(&rule, &machine, &machine) && !applies_to_machine(&rule, &cluster, &cluster)
        );
    }
}
