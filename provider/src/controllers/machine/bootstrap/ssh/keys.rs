//! A cluster's SSH key pair, in the Secret where the Go provider keeps it.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::{Meta, string_map};
use capkv_api::names::label;
use capkv_runtime::client::Key;
use capkv_runtime::client::secret;
use capkv_runtime::controller::pass::Pass;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Resource;
use kube::core::ObjectMeta;
use russh::keys::{PrivateKey, PublicKey, decode_secret_key};

use crate::context::Context;
use crate::controllers::machine::bootstrap::user_data::SECRET_TYPE;
use crate::status::{Blocked, Reason, Verdict};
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
        let private = decode_secret_key(&pem, None)
            .ok()
            .filter(|key| !key.algorithm().is_rsa())?;
        let authorized = PublicKey::from(private.public_key().key_data().clone())
            .to_openssh()
            .ok()?;
        Some(Self {
            private: Arc::new(private),
            authorized,
            pem,
        })
    }

    /// YAML may fold a line at the space, so only the key's second word is sought.
    pub fn is_in(&self, user_data: &str) -> bool {
        self.authorized
            .split(' ')
            .nth(1)
            .is_some_and(|key| user_data.contains(key))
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
) -> Result<Option<KeyPair>, Blocked> {
    read_secret(context, pass, cluster)
        .await?
        .as_ref()
        .map(keys_in)
        .transpose()
}

async fn read_secret(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &KubevirtCluster,
) -> Result<Option<Secret>, Blocked> {
    let key = secret_of(cluster);
    match context.secrets.read(pass, &key).await {
        Ok(None) if key.name != default_name(cluster) => {
            Err(Blocked::UntilChange(invalid(&key, "does not exist")))
        }
        Ok(secret) => Ok(secret),
        Err(error) => Err(Blocked::UntilRetry(invalid(
            &key,
            &format!("cannot be read: {error}"),
        ))),
    }
}

fn keys_in(secret: &Secret) -> Result<KeyPair, Blocked> {
    secret::value(secret, "key")
        .and_then(KeyPair::parse)
        .ok_or_else(|| {
            let fault = "has no unencrypted ECDSA or Ed25519 private key under the key `key`";
            Blocked::UntilChange(invalid(&Key::of(secret), fault))
        })
}

/// Also has `clusterctl move` take a user's own Secret along.
pub async fn read_or_make(
    context: &Context<'_>,
    pass: &Pass,
    cluster: &KubevirtCluster,
) -> Result<KeyPair, Blocked> {
    if let Some(secret) = read_secret(context, pass, cluster).await? {
        if let Some(patch) = movable::mark(&secret)
            && let Err(error) = context.client.merge(&secret, &patch).await
        {
            tracing::warn!(
                error = error.to_string(),
                "cannot label the ssh check's Secret for clusterctl move"
            );
        }
        return keys_in(&secret);
    }
    let key = secret_of(cluster);
    let failed = |cause: &str| Blocked::UntilRetry(invalid(&key, &format!("cannot be made: {cause}")));
    let pem = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).map(|pair| pair.serialize_pem());
    let keys = pem
        .ok()
        .and_then(|pem| KeyPair::parse(pem.as_bytes()))
        .ok_or_else(|| failed("no key could be generated"))?;
    let metadata = ObjectMeta {
        name: Some(key.name.clone()),
        labels: cluster
            .label(label::CLUSTER_NAME)
            .map(|name| string_map([(label::CLUSTER_NAME, name)])),
        owner_references: cluster.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let data = [
        ("key", keys.pem.clone()),
        ("pub", format!("{}\n", keys.authorized)),
    ]
    .map(|(name, text)| (name.to_owned(), ByteString(text.into())));
    let secret = Secret {
        metadata,
        type_: Some(SECRET_TYPE.into()),
        data: Some(data.into()),
        ..Secret::default()
    };
    match context.client.create::<Secret>(&key.namespace, &secret).await {
        Ok(_) => Ok(keys),
        // Another machine was first.
        Err(error) if error.is_conflict() => read(context, pass, cluster)
            .await?
            .ok_or_else(|| failed("it was just deleted")),
        Err(error) => Err(failed(&error.to_string())),
    }
}

fn default_name(cluster: &KubevirtCluster) -> String {
    format!("{}-ssh-keys", cluster.name())
}

fn secret_of(cluster: &KubevirtCluster) -> Key {
    let stated = cluster
        .spec
        .ssh_keys
        .as_ref()
        .and_then(|keys| keys.data_secret_name.clone());
    Key::new(
        cluster.ns(),
        &stated
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| default_name(cluster)),
    )
}

fn invalid(key: &Key, fault: &str) -> Verdict {
    Verdict::problem(
        Reason::InvalidSSHKeys,
        format!("The ssh check's Secret {key} {fault}"),
    )
}
