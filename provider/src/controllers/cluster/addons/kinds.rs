//! The kinds that add-ons are made of. Only their metadata is read. No I/O.

use capkv_api::meta::Present;
use capkv_api::resource;

/// In the order in which they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::Display)]
pub enum Kind {
    ServiceAccount,
    RoleBinding,
    ConfigMap,
    Deployment,
    ClusterResourceSet,
}

resource! {
    ServiceAccount(Present) in "", "v1", "serviceaccounts"
}

resource! {
    RoleBinding(Present) in "rbac.authorization.k8s.io", "v1", "rolebindings"
}

resource! {
    ConfigMap(Present) in "", "v1", "configmaps"
}

resource! {
    ClusterResourceSet(Present) in "addons.cluster.x-k8s.io", "v1beta2", "clusterresourcesets"
}
