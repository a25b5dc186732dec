//! Where an object's infrastructure lives, and whether it may be created there. No I/O.
//!
//! The place is recorded in annotations before anything is made. After a move, or with a Secret that
//! now points elsewhere, an absent VM is then not mistaken for a deleted one.

use capkv_api::meta::Meta;
use capkv_api::names::annotation;
use capkv_runtime::client::{Key, Patch};
use capkv_runtime::infra::recorded_secret;

use crate::status::{Blocked, Reason, Verdict};

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The infra cluster's `kube-system` UID or, if its credentials cannot read that, its URL or the provider's account.
    pub cluster: String,
    pub namespace: String,
    pub secret: Option<Key>,
    /// Why nothing new may be created here. What exists and is ours is still served and cleaned up.
    pub refusal: Option<Verdict>,
}

impl Placement {
    /// Whether the object has `finalizer` and records exactly this place.
    pub fn is_recorded_with_finalizer(&self, object: &impl Meta, finalizer: &str) -> bool {
        object.has_finalizer(finalizer)
            && self.is_recorded_by(object)
            && recorded_secret(object) == self.secret
    }

    pub fn is_recorded_by(&self, object: &impl Meta) -> bool {
        object.annotation(annotation::INFRA_CLUSTER) == Some(&self.cluster)
            && object.annotation(annotation::INFRA_NAMESPACE) == Some(&self.namespace)
    }

    /// The patch that makes [`Self::is_recorded_with_finalizer`] true.
    pub fn record(&self, object: &impl Meta, finalizer: &str) -> Patch {
        let secret = self.secret.as_ref().map(|secret| {
            if secret.namespace == object.ns() {
                secret.name.clone()
            } else {
                secret.to_string()
            }
        });
        Patch::new()
            .add_finalizer(object, finalizer)
            .annotation(annotation::CLAIMED_BY, object.unique_id())
            .annotation(annotation::INFRA_CLUSTER, self.cluster.as_str())
            .annotation(annotation::INFRA_NAMESPACE, self.namespace.as_str())
            .annotation(annotation::INFRA_SECRET, secret.as_deref())
            .annotation(annotation::NOTHING_MADE, None)
    }

    /// Whether two UIDs show that, so that anything here with the object's labels is a copy. Two URLs, or a URL
    /// and a UID, may be one cluster.
    pub fn is_proven_elsewhere(&self, object: &impl Meta) -> bool {
        let is_uid = |identity: &str| !identity.contains(':');
        let recorded = object.annotation(annotation::INFRA_CLUSTER);
        recorded.is_some_and(|recorded| recorded != self.cluster && is_uid(recorded) && is_uid(&self.cluster))
    }

    /// A verdict if the object's infrastructure was made in another cluster than this one.
    pub fn elsewhere(&self, object: &impl Meta) -> Option<Verdict> {
        let recorded = object
            .annotation(annotation::INFRA_CLUSTER)
            .filter(|recorded| *recorded != self.cluster)?;
        let message = format!(
            "This was made in infra cluster {recorded}, but the credentials in use lead to {}. Point \
             infraClusterSecretRef at the former or, if they are one cluster, remove the annotation {}",
            self.cluster,
            annotation::INFRA_CLUSTER,
        );
        Some(Verdict::unknown(Reason::InfraClusterChanged, message))
    }
}

/// Whether the object recorded its place itself, rather than being a copy of one that did. What a restore has
/// not brought back yet may still come.
pub fn is_original(object: &impl Meta) -> bool {
    object.annotation(annotation::CLAIMED_BY) == Some(object.unique_id())
}

/// A verdict if the object is a restored copy that names an owner of before the restore. The garbage collector
/// deletes such an object, which nobody meant.
pub fn stale_owner(object: &impl Meta, kind: &str, owner: Option<&impl Meta>) -> Option<Verdict> {
    object
        .annotation(annotation::CLAIMED_BY)
        .filter(|_| !is_original(object))?;
    let mut references = object.meta().owner_references.iter().flatten();
    let reference = references.find(|reference| reference.kind == kind)?;
    let message = format!(
        "This was restored with a reference to a {kind} that no longer exists, so nothing of its is changed or \
         deleted. Restore it without ownerReferences. To go on all the same, remove the annotation {}",
        annotation::CLAIMED_BY
    );
    owner
        .is_none_or(|owner| owner.unique_id() != reference.uid)
        .then(|| Verdict::problem(Reason::StaleOwner, message))
}

/// Whether the operator has said to let this object go without cleaning up in an infra cluster that
/// cannot be seen.
pub fn is_abandoned(object: &impl Meta) -> bool {
    object.annotation(annotation::ABANDON) == Some("true")
}

/// For a deletion that waits on an infra cluster which may never be seen again.
pub fn with_abandon_hint(blocked: Blocked) -> Blocked {
    blocked.adding(&format!(
        "If it is lost for good, abandon what is there: annotate this object, or its KubevirtCluster, with {}=true",
        annotation::ABANDON
    ))
}
