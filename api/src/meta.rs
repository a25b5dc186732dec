//! Pieces of metadata that several kinds share.

use std::borrow::Cow;
use std::collections::BTreeMap;

use kube::Resource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// Borrowing look-ups in any object's metadata.
pub trait Meta: Resource {
    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn ns(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn unique_id(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.meta().annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn has_finalizer(&self, finalizer: &str) -> bool {
        self.meta()
            .finalizers
            .iter()
            .flatten()
            .any(|held| held == finalizer)
    }

    fn is_deleting(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }
}

impl<K: Resource> Meta for K {}

/// Drops every annotation but these, to keep a cached object small.
pub fn keep_annotations(object: &mut impl Resource, keys: &[&str]) {
    keep(&mut object.meta_mut().annotations, keys);
}

/// Likewise for labels.
pub fn keep_labels(object: &mut impl Resource, keys: &[&str]) {
    keep(&mut object.meta_mut().labels, keys);
}

fn keep(map: &mut Option<BTreeMap<String, String>>, keys: &[&str]) {
    map.iter_mut()
        .for_each(|all| all.retain(|key, _| keys.contains(&key.as_str())));
    map.take_if(|all| all.is_empty());
}

/// Builds a label or annotation map.
pub fn string_map<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> BTreeMap<String, String> {
    pairs
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

/// Whether a label or annotation key is one by which kubectl or a GitOps tool recognises its own objects.
/// On a copy, such a key would invite that tool to prune it.
pub fn is_tracking_key(key: &str) -> bool {
    const DOMAINS: [&str; 7] = [
        "applyset.kubernetes.io",
        "argocd.argoproj.io",
        "helm.toolkit.fluxcd.io",
        "kluctl.io",
        "kubectl.kubernetes.io",
        "kustomize.toolkit.fluxcd.io",
        "meta.helm.sh",
    ];
    key.split_once('/')
        .is_some_and(|(domain, _)| DOMAINS.contains(&domain))
}

/// For labels or annotations that a template passes on.
pub fn without_tracking_keys(all: Option<BTreeMap<String, String>>) -> BTreeMap<String, String> {
    all.into_iter()
        .flatten()
        .filter(|(key, _)| !is_tracking_key(key))
        .collect()
}

/// Names another object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct ObjectReference {
    /// Name of the object.
    pub name: Option<String>,
    /// Namespace of the object. Defaults to that of the object which holds this reference.
    pub namespace: Option<String>,
    /// Accepted and not used.
    pub api_version: Option<String>,
    /// Accepted and not used.
    pub kind: Option<String>,
    /// Accepted and not used.
    pub uid: Option<String>,
    /// Accepted and not used.
    pub resource_version: Option<String>,
    /// Accepted and not used.
    pub field_path: Option<String>,
}

/// Metadata for an object that the provider makes in the infra cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct InfraMetadata {
    /// Namespace in the infra cluster. Defaults to the one that the infra Secret gives or, without
    /// such a Secret, to this object's own.
    pub namespace: Option<String>,
    /// Labels to add. The provider's ownership labels take precedence.
    #[serde(default, deserialize_with = "texts", skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations to add.
    #[serde(default, deserialize_with = "texts", skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
}

/// As in Go, a null value is the empty text.
fn texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<BTreeMap<String, String>>, D::Error> {
    let map = Option::<BTreeMap<String, Option<String>>>::deserialize(deserializer)?;
    Ok(map.map(|map| {
        map.into_iter()
            .map(|(key, text)| (key, text.unwrap_or_default()))
            .collect()
    }))
}

/// Metadata that Cluster API puts on each object made from a template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    /// Labels to add.
    pub labels: Option<BTreeMap<String, String>>,
    /// Annotations to add.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// Progress of the first provisioning, as Cluster API reads it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Initialization {
    /// True once the infrastructure has been usable. It does not return to false.
    pub provisioned: Option<bool>,
}

/// An object of which only the presence matters.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Present {}

/// A JSON object that passes through unread. It is kept as text, a fraction of the size of a tree.
#[derive(Clone, Debug, PartialEq)]
pub struct Opaque(Box<str>);

impl Opaque {
    pub fn to_object(&self) -> Map<String, Value> {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl Serialize for Opaque {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_object().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Opaque {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(
            Value::Object(Map::deserialize(deserializer)?).to_string().into(),
        ))
    }
}

impl JsonSchema for Opaque {
    fn schema_name() -> Cow<'static, str> {
        "Opaque".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
    }
}
