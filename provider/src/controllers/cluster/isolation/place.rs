//! The infra namespaces that may hold a cluster's NetworkPolicy. No I/O.
//!
//! Each is recorded on the KubevirtCluster before its policy is made, so that the policy is still found once
//! the last machine there has gone.

use std::collections::BTreeSet;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Patch};
use capkv_runtime::infra::{Location, recorded_secret};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// `None` means the management cluster.
    pub secret: Option<Key>,
    pub namespace: String,
}

impl Place {
    /// Where a cluster or a machine has recorded that it is.
    pub fn of(object: &impl Meta) -> Option<Self> {
        Some(Self {
            secret: recorded_secret(object),
            namespace: object.annotation(annotation::INFRA_NAMESPACE)?.into(),
        })
    }

    pub fn location(&self) -> Location {
        Location {
            secret: self.secret.clone(),
            namespace: Some(self.namespace.clone()),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (namespace, secret) = match text.split_once('@') {
            None => (text, None),
            Some((namespace, secret)) => (namespace, Some(secret.split_once('/')?)),
        };
        Some(Self {
            secret: secret.map(|(namespace, name)| Key::new(namespace, name)),
            namespace: Some(namespace).filter(|name| !name.is_empty())?.into(),
        })
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.secret {
            None => f.write_str(&self.namespace),
            Some(secret) => write!(f, "{}@{secret}", self.namespace),
        }
    }
}

pub fn recorded(object: &KubevirtCluster) -> BTreeSet<Place> {
    let text = object.annotation(annotation::ISOLATED_IN).unwrap_or_default();
    text.split(',').filter_map(Place::parse).collect()
}

pub fn record(places: &BTreeSet<Place>) -> Patch {
    let text = places.iter().map(Place::to_string).collect::<Vec<_>>().join(",");
    Patch::new().annotation(
        annotation::ISOLATED_IN,
        Some(text.as_str()).filter(|text| !text.is_empty()),
    )
}
