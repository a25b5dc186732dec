//! The bodies of writes.

use kube::Resource;
use serde_json::Value;

/// The object's finalizers with or without `finalizer`, for a merge patch, which replaces the list.
pub fn finalizers(object: &impl Resource, finalizer: &str, present: bool) -> Value {
    let others =
        object.meta().finalizers.iter().flatten().map(String::as_str).filter(|held| *held != finalizer);
    others.chain(present.then_some(finalizer)).collect()
}
