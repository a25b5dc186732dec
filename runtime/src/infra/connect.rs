//! From a kubeconfig in a Secret to a client.

use k8s_openapi::api::core::v1::Secret;

use super::grant::Grant;
use crate::client::{self, Client, Key, Role, kubeconfig, secret};

/// What a Secret gives access to.
pub struct Credentials {
    pub client: Client,
    pub grant: Grant,
    /// A digest of the kubeconfig, which tells when a new client is needed.
    pub digest: Vec<u8>,
}

/// Makes no request. The error says what is wrong with the Secret, and quotes none of it.
pub fn connect(secret: &Secret, role: Role) -> Result<Credentials, String> {
    let key = Key::of(secret);
    let field = match role {
        Role::Tenant => "value",
        Role::Infra | Role::Management => "kubeconfig",
    };
    let bytes = secret::value(secret, field).ok_or_else(|| format!("Secret {key} has no key {field}"))?;
    let unusable = |cause: String| format!("The kubeconfig in Secret {key} cannot be used: {cause}");
    let config = kubeconfig::untrusted(bytes).map_err(|refusal| unusable(refusal.to_string()))?;
    let client = Client::untrusted(config)
        .map_err(|error| unusable(error.to_string()))?
        .in_role(role);
    Ok(Credentials {
        grant: Grant::of(secret, &client),
        client,
        digest: crate::digest::bytes(&[bytes]),
    })
}

/// Whether a client leads to the infra cluster that the provider recorded, by its URL or its UID.
pub async fn leads_to(client: &Client, recorded: &str) -> client::Result<bool> {
    Ok(recorded == client.server() || recorded == client.cluster_uid().await?)
}
