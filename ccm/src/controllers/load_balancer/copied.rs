//! The settings that a mirror takes from its Service and from the operator. No I/O.
//!
//! The mirror records which it was given. So a removal can follow, and what other controllers set stays.

use std::collections::{BTreeMap, BTreeSet};

use capkv_api::meta::Meta;
use capkv_api::mirror::{FOLLOWED, asked_by};
use capkv_api::names::annotation;
use capkv_runtime::digest;
use k8s_openapi::api::core::v1::Service;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::policy::Policy;

const TRAFFIC_POLICY: &str = "externalTrafficPolicy";
const ALLOCATE_NODE_PORTS: &str = "allocateLoadBalancerNodePorts";

/// By key: nothing if the setting is ours to enforce. The Go CCM did not pass on edits, and applying an old
/// one now could move the address, so such a setting is held back, with its digest, until it changes again.
type Keys = BTreeMap<String, String>;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Record {
    spec: Keys,
    annotations: Keys,
}

/// Merge patches.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub spec: Map<String, Value>,
    pub annotations: Map<String, Value>,
    /// What an adoption leaves as it is, though the Service says otherwise.
    pub held_back: Vec<String>,
}

/// With no mirror, these are the settings of a new one.
pub fn changes(mirror: Option<&Service>, service: &Service, policy: &Policy) -> Changes {
    let stored = mirror.and_then(|mirror| mirror.annotation(annotation::COPIED));
    let old: Record = stored
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let is_adoption = mirror.is_some() && stored.is_none();
    let forced = &policy.config.infra_annotations;

    let mut tenant_spec = json!(asked_by(service));
    let operators = policy.config.load_balancer.external_traffic_policy;
    if let Some(forced) = policy.forced_traffic_policy() {
        tenant_spec[TRAFFIC_POLICY] = json!(<&str>::from(forced));
    }
    // The tenant's own value is about its own NodePorts.
    tenant_spec[ALLOCATE_NODE_PORTS] =
        json!((!policy.config.load_balancer.allocate_node_ports).then_some(false));
    let fields = FOLLOWED
        .into_iter()
        .chain(["externalIPs", ALLOCATE_NODE_PORTS])
        .map(|field| {
            (
                field,
                Setting {
                    value: tenant_spec[field].clone(),
                    is_allowed: field != "externalIPs",
                },
            )
        });
    let current = json!(mirror.and_then(|mirror| mirror.spec.as_ref()));
    let mut enforced = old.spec;
    enforced.extend(operators.map(|_| (TRAFFIC_POLICY.into(), String::new())));
    let (spec, spec_keys) = compare(fields, &current, &enforced, |key| {
        is_adoption && key != ALLOCATE_NODE_PORTS && (key != TRAFFIC_POLICY || operators.is_none())
    });

    let asked = service
        .metadata
        .annotations
        .iter()
        .flatten()
        .map(|(key, value)| (key, value, policy.lets_through(key)));
    let wanted = asked
        .chain(forced.iter().map(|(key, value)| (key, value, true)))
        .filter(|(key, ..)| *key != annotation::COPIED)
        .map(|(key, value, is_allowed)| {
            (
                key.as_str(),
                Setting {
                    value: json!(value),
                    is_allowed,
                },
            )
        });
    let current = json!(mirror.and_then(|mirror| mirror.metadata.annotations.as_ref()));
    let mut enforced = old.annotations;
    enforced.extend(forced.keys().map(|key| (key.clone(), String::new())));
    let (mut annotations, annotation_keys) = compare(wanted, &current, &enforced, |key| {
        is_adoption && !forced.contains_key(key)
    });

    let held = spec_keys
        .iter()
        .chain(&annotation_keys)
        .filter(|(_, digest)| is_adoption && !digest.is_empty());
    let held_back = held.map(|(key, _)| key.clone()).collect();
    let record = json!(Record {
        spec: spec_keys,
        annotations: annotation_keys
    })
    .to_string();
    if stored != Some(&record) {
        annotations.insert(annotation::COPIED.into(), json!(record));
    }
    Changes {
        spec,
        annotations,
        held_back,
    }
}

struct Setting {
    value: Value,
    is_allowed: bool,
}

fn compare<'a>(
    settings: impl Iterator<Item = (&'a str, Setting)>,
    current: &Value,
    recorded: &Keys,
    may_hold_back: impl Fn(&str) -> bool,
) -> (Map<String, Value>, Keys) {
    // What is not allowed is ours to remove only if it was copied, by us or by the Go CCM.
    let was_copied = |key: &str, setting: &Setting| {
        recorded.contains_key(key) || (may_hold_back(key) && current[key] == setting.value)
    };
    let settings: BTreeMap<&str, Setting> = settings
        .filter(|(key, setting)| !setting.value.is_null() && (setting.is_allowed || was_copied(key, setting)))
        .collect();
    let (mut patch, mut keys) = (Map::new(), Keys::new());
    for key in settings
        .keys()
        .copied()
        .chain(recorded.keys().map(String::as_str))
        .collect::<BTreeSet<_>>()
    {
        let setting = settings.get(key);
        let wanted = setting
            .filter(|setting| setting.is_allowed)
            .map_or(&Value::Null, |setting| &setting.value);
        let mut held = None;
        if *wanted != current[key] {
            let digest = setting.map(|setting| digest::hex(&[setting.value.to_string().as_bytes()], 12));
            held = digest.filter(|digest| may_hold_back(key) || recorded.get(key) == Some(digest));
            patch.extend(held.is_none().then(|| (key.to_owned(), wanted.clone())));
        }
        keys.extend(
            (held.is_some() || !wanted.is_null()).then(|| (key.to_owned(), held.unwrap_or_default())),
        );
    }
    (patch, keys)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controllers::load_balancer::policy::tests::policy;

    fn service(spec: Value, annotations: Value) -> Service {
        serde_json::from_value(json!({ "metadata": { "annotations": annotations }, "spec": spec })).unwrap()
    }

    /// Applies the changes, checks that no more follow, and returns the mirror's settings.
    fn follow(mirror: &mut Service, service: &Service, policy: &Policy) -> Value {
        let Changes {
            spec, annotations, ..
        } = changes(Some(mirror), service, policy);
        let mut object = json!(mirror);
        json_patch::merge(
            &mut object,
            &json!({ "metadata": { "annotations": annotations }, "spec": spec }),
        );
        *mirror = serde_json::from_value(object.clone()).unwrap();
        assert_eq!(changes(Some(mirror), service, policy), Changes::default());
        object["metadata"]["annotations"]
            .as_object_mut()
            .unwrap()
            .remove(annotation::COPIED);
        json!([object["spec"], object["metadata"]["annotations"]])
    }

    #[test]
    fn removals_follow_and_spare_what_others_added() {
        let policy = policy(json!({}));
        let theirs = json!([{ "loadBalancerIP": "192.0.2.9" }, { "theirs": "x" }]);
        let mut mirror = service(
            theirs[0].clone(),
            json!({ "theirs": "x", annotation::COPIED: "{}" }),
        );
        let spec = json!({ "loadBalancerSourceRanges": ["192.0.2.0/24"], "externalIPs": ["192.0.2.1"], "healthCheckNodePort": 1 });
        let annotations = json!({ "pool": "a", annotation::COPIED: r#"{"annotations":{"theirs":""}}"# });
        assert_eq!(
            follow(&mut mirror, &service(spec, annotations), &policy),
            json!([{ "loadBalancerIP": "192.0.2.9", "loadBalancerSourceRanges": ["192.0.2.0/24"] }, { "theirs": "x", "pool": "a" }])
        );
        assert_eq!(
            follow(&mut mirror, &service(json!({}), json!({})), &policy),
            theirs
        );
    }

    #[test]
    fn what_the_go_ccm_should_not_have_copied_goes_with_its_next_edit() {
        let policy = policy(json!({}));
        let settings = |ip| (json!({ "externalIPs": [ip] }), json!({ "kluctl.io/x": ip }));
        let with = |ip| service(settings(ip).0, settings(ip).1);
        let mut mirror = with("192.0.2.1");
        assert_eq!(
            changes(Some(&mirror), &mirror, &policy).held_back,
            ["externalIPs", "kluctl.io/x"]
        );
        assert_eq!(
            follow(&mut mirror, &with("192.0.2.1"), &policy),
            json!(settings("192.0.2.1"))
        );
        assert_eq!(follow(&mut mirror, &with("192.0.2.2"), &policy), json!([{}, {}]));
    }

    #[test]
    fn an_adoption_applies_only_later_edits_and_the_operators_word() {
        let policy = policy(json!({ "infraAnnotations": { "forced": "operator" } }));
        let mut mirror = service(
            json!({ "loadBalancerIP": "192.0.2.1" }),
            json!({ "pool": "old", "forced": "tenant" }),
        );
        let tenant = |pool| {
            service(
                json!({ "loadBalancerIP": "192.0.2.2" }),
                json!({ "pool": pool, "forced": "tenant" }),
            )
        };
        assert_eq!(
            changes(Some(&mirror), &tenant("stale"), &policy).held_back,
            ["loadBalancerIP", "pool"]
        );
        for (asked, given) in [("stale", "old"), ("new", "new"), ("stale", "stale")] {
            let expected =
                json!([{ "loadBalancerIP": "192.0.2.1" }, { "pool": given, "forced": "operator" }]);
            assert_eq!(follow(&mut mirror, &tenant(asked), &policy), expected);
        }
    }
}
