//! Cluster API's rules for leaving an object alone.

use capkv_api::capi::Cluster;
use capkv_api::condition::{Condition, PAUSED, Truth};
use capkv_api::meta::Meta;
use capkv_api::names::annotation;

/// `clusterctl move` deletes the source objects before it strips their finalizers, and replaces their
/// annotations with its own mark, so that mark must count too, or a move would destroy the VMs.
pub fn is_paused(object: &impl Meta, cluster: Option<&Cluster>) -> bool {
    cluster.is_some_and(|cluster| cluster.spec.paused)
        || object.annotation(annotation::PAUSED).is_some()
        || object.annotation(annotation::DELETE_FOR_MOVE).is_some()
}

pub fn condition(paused: bool) -> Condition {
    match paused {
        true => Condition::new(PAUSED, Truth::True, "Paused", "Nothing is changed or deleted while paused"),
        false => Condition::new(PAUSED, Truth::False, "NotPaused", ""),
    }
}
