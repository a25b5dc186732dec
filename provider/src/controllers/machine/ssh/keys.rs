//! A cluster's SSH key pair, in the Secret where the Go provider keeps it.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::Key;
use capkv_runtime::client::secret;
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use russh::keys::{PrivateKey, PublicKey, decode_secret_key};
use serde_json::json;

use crate::context::Context;
use crate::controllers::machine::user_data::SECRET_TYPE;
use crate::status::verdict::{Halt, Verdict};
use crate::vm::movable;
use capkv_runtime::digest;

pub struct KeyPair {
    pub private: Arc<PrivateKey>,
    /// The public key as `authorized_keys` has it, with no comment.
    pub authorized: String,
    pem: String,
}

impl KeyPair {
    fn parse(pem: &[u8]) -> Option<Self> {
        let pem = String::from_utf8(pem.to_vec()).ok()?;
        let private = decode_secret_key(&pem, None).ok().filter(|key| !key.algorithm().is_rsa())?;
        let authorized = PublicKey::from(private.public_key().key_data().clone()).to_openssh().ok()?;
        Some(Self { private: Arc::new(private), authorized, pem })
    }

    /// YAML may fold a line at the space, so only the key's second word is sought.
    pub fn is_in(&self, user_data: &str) -> bool {
        self.authorized.split(' ').nth(1).is_some_and(|key| user_data.contains(key))
    }

    /// A secret that only the private key's holder can compute.
    pub fn derive(&self, purpose: &str) -> String {
        digest::hex(&[purpose.as_bytes(), self.pem.as_bytes()], 32)
    }
}

/// `None` if the cluster names no Secret and has none yet.
pub async fn read(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &KubevirtCluster,
) -> Result<Option<KeyPair>, Halt> {
    let key = secret_of(cluster);
    let read = context.secrets.read(pass, &key).await;
    let secret = read.map_err(|error| Halt::Unwatched(invalid(&key, &format!("cannot be read: {error}"))))?;
    if let Some(secret) = &secret
        && let Err(error) = movable::mark(context.client, secret).await
    {
        tracing::warn!(error = error.to_string(), "cannot label the ssh check's Secret for clusterctl move");
    }
    match secret {
        Some(secret) => secret::value(&secret, "key").and_then(KeyPair::parse).map(Some).ok_or_else(|| {
            Halt::Watched(invalid(
                &key,
                "has no unencrypted ECDSA or Ed25519 private key under the key `key`",
            ))
        }),
        None if key.name == default_name(cluster) => Ok(None),
        None => Err(Halt::Watched(invalid(&key, "does not exist"))),
    }
}

pub async fn read_or_make(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &KubevirtCluster,
) -> Result<KeyPair, Halt> {
    if let Some(keys) = read(context, pass, cluster).await? {
        return Ok(keys);
    }
    let key = secret_of(cluster);
    let failed = |cause: &str| Halt::Unwatched(invalid(&key, &format!("cannot be made: {cause}")));
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).map(|it| it.serialize_pem());
    let keys = pem
        .ok()
        .and_then(|pem| KeyPair::parse(pem.as_bytes()))
        .ok_or_else(|| failed("no key could be generated"))?;
    let labels = cluster.label(label::CLUSTER_NAME).map(|name| json!({ label::CLUSTER_NAME: name }));
    let secret = json!({
        "metadata": { "name": key.name, "labels": labels, "ownerReferences": [cluster.owner_ref(&())] },
        "type": SECRET_TYPE,
        "data": {
            "key": ByteString(keys.pem.clone().into()),
            "pub": ByteString(format!("{}\n", keys.authorized).into()),
        },
    });
    match context.client.create::<Secret>(&key.namespace, &secret).await {
        Ok(_) => Ok(keys),
        // Another machine was first.
        Err(error) if error.is_conflict() => {
            read(context, pass, cluster).await?.ok_or_else(|| failed("it was just deleted"))
        }
        Err(error) => Err(failed(&error.to_string())),
    }
}

fn default_name(cluster: &KubevirtCluster) -> String {
    format!("{}-ssh-keys", cluster.name())
}

fn secret_of(cluster: &KubevirtCluster) -> Key {
    let stated = cluster.spec.ssh_keys.as_ref().and_then(|keys| keys.data_secret_name.clone());
    Key::new(cluster.ns(), &stated.filter(|name| !name.is_empty()).unwrap_or_else(|| default_name(cluster)))
}

fn invalid(key: &Key, fault: &str) -> Verdict {
    Verdict::problem("InvalidSSHKeys", format!("The ssh check's Secret {key} {fault}"))
}
