//! An object as a watch delivers it.
//!
//! Watching this one type, and decoding afterwards, spares the binary a copy of the whole watch machinery
//! for each kind. Code is most of the process's resident memory.

use std::borrow::Cow;

use kube::Resource;
use kube::core::error_boundary::InvalidObject;
use kube::core::{DeserializeGuard, DynamicResourceScope, ObjectMeta};
use kube::runtime::watcher::Event;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// The server is asked for nothing else.
pub type RawMetadata = Raw<true>;

#[derive(Clone, Debug)]
pub struct Raw<const IS_ONLY_METADATA: bool = false> {
    /// Only the name, the namespace and the version.
    identity: ObjectMeta,
    json: Box<RawValue>,
}

pub fn decode<K: DeserializeOwned>(event: Event<Raw>) -> Event<DeserializeGuard<K>> {
    let guarded = |Raw { identity, json }| {
        // The decoder's message may quote the object.
        DeserializeGuard(serde_json::from_str(json.get()).map_err(|_| InvalidObject {
            error: String::new(),
            metadata: identity,
        }))
    };
    match event {
        Event::Init => Event::Init,
        Event::InitApply(raw) => Event::InitApply(guarded(raw)),
        Event::InitDone => Event::InitDone,
        Event::Apply(raw) => Event::Apply(guarded(raw)),
        Event::Delete(raw) => Event::Delete(guarded(raw)),
    }
}

#[derive(Deserialize)]
struct Head {
    metadata: Identity,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    name: Option<String>,
    namespace: Option<String>,
    resource_version: Option<String>,
}

impl<'de, const IS_ONLY_METADATA: bool> Deserialize<'de> for Raw<IS_ONLY_METADATA> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Identity {
            name,
            namespace,
            resource_version,
        } = serde_json::from_str::<Head>(json.get())
            .map_err(|_| D::Error::custom("an object has no metadata"))?
            .metadata;
        Ok(Self {
            identity: ObjectMeta {
                name,
                namespace,
                resource_version,
                ..ObjectMeta::default()
            },
            json,
        })
    }
}

/// A watch needs nothing of its kind but the collection's path.
impl<const IS_ONLY_METADATA: bool> Resource for Raw<IS_ONLY_METADATA> {
    type DynamicType = String;
    type Scope = DynamicResourceScope;

    fn metadata_api() -> bool {
        IS_ONLY_METADATA
    }

    fn url_path(path: &String, _: Option<&str>) -> String {
        path.clone()
    }

    fn kind(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn group(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn version(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn plural(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.identity
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.identity
    }
}
