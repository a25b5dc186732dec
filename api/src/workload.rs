//! The fields of Pods, Deployments and Namespaces that the provider reads. Their whole types take much code, and so memory.

use serde::Deserialize;

use crate::meta::Present;

resource! {
    Deployment(Present) in "apps", "v1", "deployments"
}

resource! {
    Namespace(Present) in "", "v1", "namespaces", ClusterResourceScope
}

resource! {
    Pod(Present, PodStatus) in "", "v1", "pods"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: Option<String>,
}
