//! Reading a Secret.

use k8s_openapi::api::core::v1::Secret;

/// The bytes under one key of a Secret.
pub fn value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    secret.data.as_ref()?.get(key).map(|bytes| bytes.0.as_slice())
}
