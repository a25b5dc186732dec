//! Whether an object may use an infra namespace.

use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use k8s_openapi::api::core::v1::Secret;

use crate::client::{Client, Key, secret};

/// What an infra Secret lets its users do.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub secret: Key,
    pub namespace: String,
    /// The Secret's allowed-namespaces annotation.
    pub allowed: String,
}

impl Grant {
    /// `client` is made from the Secret's kubeconfig.
    pub fn of(secret: &Secret, client: &Client) -> Self {
        let stated = String::from_utf8_lossy(secret::value(secret, "namespace").unwrap_or_default());
        let candidates = [stated.trim(), client.default_namespace()];
        Self {
            secret: Key::of(secret),
            namespace: candidates
                .into_iter()
                .find(|name| !name.is_empty())
                .unwrap_or("default")
                .to_owned(),
            allowed: secret
                .annotation(annotation::ALLOWED_NAMESPACES)
                .unwrap_or_default()
                .to_owned(),
        }
    }
}

pub fn is_invited(allowed: &str, namespace: &str) -> bool {
    allowed.split(',').any(|name| name.trim() == namespace)
}

/// Whoever can create objects in one namespace must not gain rights in another through a controller.
pub fn refusal(requester: &str, target: &str, grant: Option<&Grant>) -> Option<String> {
    let remedy = match grant {
        None if target == requester => return None,
        None => {
            format!("Objects in namespace {requester} may not create anything in {target}. Use {requester}")
        }
        Some(grant) if grant.secret.namespace == requester => return None,
        Some(Grant { secret, allowed, .. }) if !is_invited(allowed, requester) => {
            let key = annotation::ALLOWED_NAMESPACES;
            format!(
                "Secret {secret} is not shared with this namespace. List {requester} in its annotation {key}"
            )
        }
        Some(grant) if grant.namespace == target => return None,
        Some(Grant {
            secret, namespace, ..
        }) => {
            format!(
                "Secret {secret} is shared for infra namespace {namespace}, not {target}. Use {namespace}"
            )
        }
    };
    Some(format!(
        "{remedy}, or start the controller with --allow-cross-namespace"
    ))
}

/// A failure domain's API server is the requester's choice, and could report any address. Aiming the
/// cluster's Services at one gains the requester nothing only if it holds their credentials anyway.
pub fn may_choose_backends(requester: &str, home_secret: Option<&Key>) -> bool {
    home_secret.is_some_and(|secret| secret.namespace == requester)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespaces_are_crossed_only_by_invitation() {
        let grant = |secret_namespace, allowed: &str| {
            Some(Grant {
                secret: Key::new(secret_namespace, "s"),
                namespace: "vms".into(),
                allowed: allowed.into(),
            })
        };
        for (target, grant, allowed) in [
            ("team", None, true),
            ("other", None, false),
            ("any", grant("team", ""), true),
            ("vms", grant("shared", ""), false),
            ("vms", grant("shared", "teams,a-team"), false),
            ("vms", grant("shared", "x, team"), true),
            ("other", grant("shared", "team"), false),
        ] {
            assert_eq!(
                refusal("team", target, grant.as_ref()).is_none(),
                allowed,
                "{target} {grant:?}"
            );
        }
    }
}
