//! Where an object's infrastructure lives, and whether it may be created there. No I/O.
//!
//! The place is recorded in annotations before anything is made. After a move, or with a Secret that
//! now points elsewhere, an absent VM is then not mistaken for a deleted one.

use capkv_api::meta::{Meta, ObjectReference};
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, finalizers};
use serde_json::{Value, json};

use crate::verdict::{Halt, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The infra cluster's `kube-system` UID or, if its credentials cannot read that, its URL.
    pub cluster: String,
    pub namespace: String,
    pub secret: Option<Key>,
    /// Why nothing new may be created here. What exists and is ours is still served and cleaned up.
    pub refusal: Option<Verdict>,
}

impl Placement {
    /// Whether the object has `finalizer` and records exactly this place.
    pub fn is_claimed_by(&self, object: &impl Meta, finalizer: &str) -> bool {
        object.has_finalizer(finalizer)
            && self.is_recorded_by(object)
            && recorded_secret(object) == self.secret
    }

    pub fn is_recorded_by(&self, object: &impl Meta) -> bool {
        object.annotation(annotation::INFRA_CLUSTER) == Some(&self.cluster)
            && object.annotation(annotation::INFRA_NAMESPACE) == Some(&self.namespace)
    }

    /// The merge patch that makes [`Self::is_claimed_by`] true.
    pub fn claim(&self, object: &impl Meta, finalizer: &str) -> Value {
        let secret = self.secret.as_ref().map(|secret| match secret.namespace == object.ns() {
            true => secret.name.clone(),
            false => secret.to_string(),
        });
        json!({ "metadata": {
            "finalizers": finalizers(object, finalizer, true),
            "annotations": {
                annotation::INFRA_CLUSTER: self.cluster,
                annotation::INFRA_NAMESPACE: self.namespace,
                annotation::INFRA_SECRET: secret,
                annotation::NOTHING_MADE: null,
            },
        } })
    }

    /// A verdict if the object's infrastructure was made in another cluster than this one.
    pub fn elsewhere(&self, object: &impl Meta) -> Option<Verdict> {
        let recorded = object.annotation(annotation::INFRA_CLUSTER).filter(|it| *it != self.cluster)?;
        let message = format!(
            "This was made in infra cluster {recorded}, but the credentials in use lead to {}. Point \
             infraClusterSecretRef at the former or, if they are one cluster, remove the annotation {}",
            self.cluster,
            annotation::INFRA_CLUSTER,
        );
        Some(Verdict::unknown("InfraClusterChanged", message))
    }
}

/// The infra Secret: the one referred to, else the one recorded, so that clean-up outlives a
/// KubevirtCluster. `None` means the management cluster.
pub fn secret(object: &impl Meta, references: [Option<&ObjectReference>; 2]) -> Option<Key> {
    let named = references.into_iter().flatten().find_map(|reference| {
        let namespace = non_empty(reference.namespace.as_deref()).unwrap_or(object.ns());
        Some(Key::new(namespace, non_empty(reference.name.as_deref())?))
    });
    named.or_else(|| recorded_secret(object))
}

pub fn recorded_secret(object: &impl Meta) -> Option<Key> {
    let recorded = object.annotation(annotation::INFRA_SECRET)?;
    let (namespace, name) = recorded.split_once('/').unwrap_or((object.ns(), recorded));
    Some(Key::new(namespace, name))
}

/// The recorded namespace, else the template's, else the credentials' own.
pub fn namespace<'a>(object: &'a impl Meta, from_template: Option<&'a str>, default: &'a str) -> &'a str {
    object.annotation(annotation::INFRA_NAMESPACE).or(non_empty(from_template)).unwrap_or(default)
}

/// What an infra Secret lets its users do.
#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub secret: Key,
    pub namespace: String,
    /// The Secret's allowed-namespaces annotation.
    pub allowed: String,
}

pub fn is_invited(allowed: &str, namespace: &str) -> bool {
    allowed.split(',').any(|name| name.trim() == namespace)
}

/// Whether the operator has said to let this object go without cleaning up in an infra cluster that
/// cannot be seen.
pub fn is_abandoned(object: &impl Meta) -> bool {
    object.annotation(annotation::ABANDON) == Some("true")
}

/// For a deletion that waits on an infra cluster which may never be seen again.
pub fn with_way_out(halt: Halt) -> Halt {
    halt.adding(&format!(
        "If it is lost for good, abandon what is there: annotate this object, or its KubevirtCluster, with {}=true",
        annotation::ABANDON
    ))
}

/// Whoever can create objects in one namespace must not gain rights in another through the provider.
pub fn refusal(requester: &str, target: &str, grant: Option<&Grant>) -> Option<Verdict> {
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
        Some(Grant { secret, namespace, .. }) => {
            format!(
                "Secret {secret} is shared for infra namespace {namespace}, not {target}. Use {namespace}"
            )
        }
    };
    let message = format!("{remedy}, or start the provider with --allow-cross-namespace");
    Some(Verdict::problem("NamespaceNotAllowed", message))
}

fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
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
            assert_eq!(refusal("team", target, grant.as_ref()).is_none(), allowed, "{target} {grant:?}");
        }
    }
}
