//! The settings that a mirror takes from its Service and from the operator. No I/O.
//!
//! The mirror records which it was given. So a removal can follow, and what other controllers set stays.

use std::collections::{BTreeMap, BTreeSet};

use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::digest;
use k8s_openapi::api::core::v1::Service;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::policy::Policy;

/// `externalIPs` and `healthCheckNodePort` are not among them: they would let a tenant claim addresses and
/// ports of the infra cluster.
const FOLLOWED: [&str; 6] = [
    "externalTrafficPolicy",
    "ipFamilyPolicy",
    "loadBalancerIP",
    "loadBalancerSourceRanges",
    "sessionAffinity",
    "sessionAffinityConfig",
];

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
    let stored = mirror.and_then(|it| it.annotation(annotation::COPIED));
    let old: Record = stored.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let is_adoption = mirror.is_some() && stored.is_none();
    let forced = &policy.config.infra_annotations;

    let tenant_spec = json!(service.spec);
    let fields = FOLLOWED.into_iter().map(|field| (field, tenant_spec[field].clone()));
    let current = json!(mirror.and_then(|it| it.spec.as_ref()));
    let (spec, spec_keys) = compare(fields, &current, &old.spec, |_| is_adoption);

    let allowed = service.metadata.annotations.iter().flatten().filter(|(key, _)| policy.lets_through(key));
    let wanted = allowed.chain(forced).map(|(key, value)| (key.as_str(), json!(value)));
    let current = json!(mirror.and_then(|it| it.metadata.annotations.as_ref()));
    let mut enforced = old.annotations;
    enforced.extend(forced.keys().map(|key| (key.clone(), String::new())));
    let (mut annotations, annotation_keys) =
        compare(wanted, &current, &enforced, |key| is_adoption && !forced.contains_key(key));

    let held =
        spec_keys.iter().chain(&annotation_keys).filter(|(_, digest)| is_adoption && !digest.is_empty());
    let held_back = held.map(|(key, _)| key.clone()).collect();
    let record = json!(Record { spec: spec_keys, annotations: annotation_keys }).to_string();
    if stored != Some(&record) {
        annotations.insert(annotation::COPIED.into(), json!(record));
    }
    Changes { spec, annotations, held_back }
}

fn compare<'a>(
    wanted: impl Iterator<Item = (&'a str, Value)>,
    current: &Value,
    recorded: &Keys,
    may_hold_back: impl Fn(&str) -> bool,
) -> (Map<String, Value>, Keys) {
    let wanted: BTreeMap<&str, Value> = wanted.filter(|(_, value)| !value.is_null()).collect();
    let (mut patch, mut keys) = (Map::new(), Keys::new());
    for key in wanted.keys().copied().chain(recorded.keys().map(String::as_str)).collect::<BTreeSet<_>>() {
        let value = wanted.get(key).unwrap_or(&Value::Null);
        let mut held = String::new();
        if *value != current[key] {
            let digest = digest::hex(&[value.to_string().as_bytes()], 12);
            match may_hold_back(key) || recorded.get(key) == Some(&digest) {
                true => held = digest,
                false => _ = patch.insert(key.into(), value.clone()),
            }
        }
        keys.extend((!value.is_null()).then(|| (key.to_owned(), held)));
    }
    (patch, keys)
}

#[cfg(test)]
mod tests {
    use super::super::policy::tests::policy;
    use super::*;

    fn service(spec: Value, annotations: Value) -> Service {
        serde_json::from_value(json!({ "metadata": { "annotations": annotations }, "spec": spec })).unwrap()
    }

    /// Applies the changes, checks that no more follow, and returns the mirror's settings.
    fn follow(mirror: &mut Service, service: &Service, policy: &Policy) -> Value {
        let Changes { spec, annotations, .. } = changes(Some(mirror), service, policy);
        let mut object = json!(mirror);
        json_patch::merge(&mut object, &json!({ "metadata": { "annotations": annotations }, "spec": spec }));
        *mirror = serde_json::from_value(object.clone()).unwrap();
        assert_eq!(changes(Some(mirror), service, policy), Changes::default());
        object["metadata"]["annotations"].as_object_mut().unwrap().remove(annotation::COPIED);
        json!([object["spec"], object["metadata"]["annotations"]])
    }

    #[test]
    fn removals_follow_and_spare_what_others_added() {
        let policy = policy(json!({}));
        let theirs = json!([{ "loadBalancerIP": "192.0.2.9" }, { "theirs": "x" }]);
        let mut mirror = service(theirs[0].clone(), json!({ "theirs": "x", annotation::COPIED: "{}" }));
        let spec = json!({ "loadBalancerSourceRanges": ["192.0.2.0/24"], "externalIPs": ["192.0.2.1"], "healthCheckNodePort": 1 });
        let annotations = json!({ "pool": "a", annotation::COPIED: r#"{"annotations":{"theirs":""}}"# });
        assert_eq!(
            follow(&mut mirror, &service(spec, annotations), &policy),
            json!([{ "loadBalancerIP": "192.0.2.9", "loadBalancerSourceRanges": ["192.0.2.0/24"] }, { "theirs": "x", "pool": "a" }])
        );
        assert_eq!(follow(&mut mirror, &service(json!({}), json!({})), &policy), theirs);
    }

    #[test]
    fn an_adoption_applies_only_later_edits_and_the_operators_word() {
        let policy = policy(json!({ "infraAnnotations": { "forced": "operator" } }));
        let mut mirror =
            service(json!({ "loadBalancerIP": "192.0.2.1" }), json!({ "pool": "old", "forced": "tenant" }));
        let tenant = |pool| {
            service(json!({ "loadBalancerIP": "192.0.2.2" }), json!({ "pool": pool, "forced": "tenant" }))
        };
        assert_eq!(changes(Some(&mirror), &tenant("stale"), &policy).held_back, ["loadBalancerIP", "pool"]);
        for (asked, given) in [("stale", "old"), ("new", "new"), ("stale", "stale")] {
            let expected =
                json!([{ "loadBalancerIP": "192.0.2.1" }, { "pool": given, "forced": "operator" }]);
            assert_eq!(follow(&mut mirror, &tenant(asked), &policy), expected);
        }
    }
}
