//! Typed bodies for writes, and label selectors.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::core::{Expression, ObjectMeta, Selector};
use serde::Serialize;
use serde_json::Value;

use super::key::Kind;

/// Labels or annotations to change. `None` removes one.
pub type Changes = BTreeMap<String, Option<String>>;

/// A merge patch of an object's metadata and, if it has one, of its spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Patch<Spec = ()> {
    metadata: MetadataPatch,
    #[serde(skip_serializing_if = "Option::is_none")]
    spec: Option<Spec>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
struct MetadataPatch {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: Changes,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    annotations: Changes,
    #[serde(skip_serializing_if = "Option::is_none")]
    finalizers: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    owner_references: Option<Vec<OwnerReference>>,
}

impl Patch {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a label or, with `None`, removes it.
    pub fn label<'a>(mut self, key: &str, value: impl Into<Option<&'a str>>) -> Self {
        self.metadata
            .labels
            .insert(key.to_owned(), value.into().map(str::to_owned));
        self
    }

    /// Sets an annotation or, with `None`, removes it.
    pub fn annotation<'a>(mut self, key: &str, value: impl Into<Option<&'a str>>) -> Self {
        self.metadata
            .annotations
            .insert(key.to_owned(), value.into().map(str::to_owned));
        self
    }

    pub fn add_finalizer(mut self, object: &impl Resource, finalizer: &str) -> Self {
        self.metadata.finalizers = Some(finalizer_list(object, finalizer, true));
        self
    }

    pub fn remove_finalizer(mut self, object: &impl Resource, finalizer: &str) -> Self {
        self.metadata.finalizers = Some(finalizer_list(object, finalizer, false));
        self
    }

    /// Replaces all owners.
    pub fn owners(mut self, owners: Vec<OwnerReference>) -> Self {
        self.metadata.owner_references = Some(owners);
        self
    }

    pub fn spec<Spec>(self, spec: Spec) -> Patch<Spec> {
        Patch {
            metadata: self.metadata,
            spec: Some(spec),
        }
    }
}

/// The body that creates an object of a kind whose own type holds only the fields that capkv reads.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NewObject<Spec> {
    api_version: String,
    kind: String,
    pub metadata: ObjectMeta,
    pub spec: Spec,
}

impl<Spec> NewObject<Spec> {
    pub fn of<K: Kind>(metadata: ObjectMeta, spec: Spec) -> Self {
        Self {
            api_version: K::api_version(&()).into(),
            kind: K::kind(&()).into(),
            metadata,
            spec,
        }
    }
}

/// Selects the objects that have these labels: each with its value or, for `None`, with any.
pub fn selector<'a>(labels: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> String {
    let expression = |(key, value): (&str, Option<&str>)| match value {
        Some(value) => Expression::Equal(key.into(), value.into()),
        None => Expression::Exists(key.into()),
    };
    labels
        .into_iter()
        .map(expression)
        .collect::<Selector>()
        .to_string()
}

/// The object's finalizers with or without `finalizer`, for a merge patch, which replaces the list.
pub fn finalizers(object: &impl Resource, finalizer: &str, present: bool) -> Value {
    finalizer_list(object, finalizer, present).into()
}

fn finalizer_list(object: &impl Resource, finalizer: &str, present: bool) -> Vec<String> {
    let mut finalizers = object.meta().finalizers.clone().unwrap_or_default();
    finalizers.retain(|held| held != finalizer);
    if present {
        finalizers.push(finalizer.to_owned());
    }
    finalizers
}

#[cfg(test)]
mod tests {
    use capkv_api::node::Node;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_names_only_what_it_changes() {
        let node: Node = serde_json::from_value(json!({ "metadata": { "finalizers": ["a", "b"] } })).unwrap();
        for (patch, metadata) in [
            (
                Patch::new().label("a", "1").label("b", None),
                json!({ "labels": { "a": "1", "b": null } }),
            ),
            (
                Patch::new().annotation("a", ""),
                json!({ "annotations": { "a": "" } }),
            ),
            (
                Patch::new().add_finalizer(&node, "a"),
                json!({ "finalizers": ["b", "a"] }),
            ),
            (
                Patch::new().remove_finalizer(&node, "a"),
                json!({ "finalizers": ["b"] }),
            ),
        ] {
            assert_eq!(json!(patch), json!({ "metadata": metadata }));
        }
        assert_eq!(
            json!(Patch::new().spec([1])),
            json!({ "metadata": {}, "spec": [1] })
        );
        assert_eq!(selector([("a", Some("1")), ("b", None)]), "a=1,b");
    }
}
