//! Which mirrors are a cluster's. That is found out while its tenant can still be asked. No I/O.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_dns_label, is_label_value, label};
use capkv_runtime::client::{Key, Patch};
use capkv_runtime::controller::actions::Actions;
use k8s_openapi::api::core::v1::Service;

use crate::controllers::cluster::action::Action;

/// A tenant says what its UID is, and may keep changing it.
const MAX_FORMER_UIDS: usize = 32;

/// What the tenant has said.
pub struct TenantFacts {
    pub object: Arc<KubevirtCluster>,
    pub uid: String,
    /// It has the Node of one of the cluster's machines.
    pub has_our_node: bool,
    /// The Go CCM's mirrors, which give only a cluster's name, each with the Service that its labels name.
    pub unstamped: Vec<(Arc<Service>, Service)>,
}

/// Every UID that the cluster's tenant has had, the latest first.
pub fn tenant_uids(object: &KubevirtCluster) -> Vec<&str> {
    let former = object
        .annotation(annotation::FORMER_TENANT_UIDS)
        .unwrap_or_default()
        .split(',');
    object
        .annotation(annotation::TENANT_UID)
        .into_iter()
        .chain(former)
        .filter(|uid| !uid.is_empty())
        .collect()
}

pub fn is_ours(mirror: &Service, object: &KubevirtCluster) -> bool {
    mirror
        .label(label::TENANT_UID)
        .is_some_and(|stamp| tenant_uids(object).contains(&stamp))
}

/// The tenant's Service that a mirror with no stamp names.
pub fn service_of_unstamped(mirror: &Service) -> Option<Key> {
    let named = |key| mirror.label(key).filter(|name| is_dns_label(name));
    let key = Key::new(
        named(label::TENANT_SERVICE_NAMESPACE)?,
        named(label::TENANT_SERVICE_NAME)?,
    );
    mirror.label(label::TENANT_UID).is_none().then_some(key)
}

pub fn recognise(facts: &TenantFacts) -> Actions<Action<'_>> {
    let known = tenant_uids(&facts.object);
    if known.first() == Some(&facts.uid.as_str()) {
        let ours = facts
            .unstamped
            .iter()
            .filter(|(mirror, service)| names::mirror(service.unique_id()) == mirror.name());
        return Actions::in_order(ours.map(|(mirror, _)| Action::StampMirror(mirror, &facts.uid)));
    }
    // A kubeconfig that leads to another cluster must not make that one's mirrors ours.
    if !(known.is_empty() || facts.has_our_node) || !is_label_value(&facts.uid) {
        return Actions::default();
    }
    let former: Vec<_> = known
        .into_iter()
        .filter(|former| *former != facts.uid)
        .take(MAX_FORMER_UIDS)
        .collect();
    let former = (!former.is_empty()).then(|| former.join(","));
    let patch = Patch::new()
        .annotation(annotation::TENANT_UID, facts.uid.as_str())
        .annotation(annotation::FORMER_TENANT_UIDS, former.as_deref());
    Actions::in_order([Action::RecordTenantUid(&facts.object, patch)])
}
