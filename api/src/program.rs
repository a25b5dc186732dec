//! The Deployments that run capkv's programs, and the Go CCM.

use serde::Deserialize;

/// The Deployments in the provider's namespace.
pub const PROVIDER: &str = "capk-controller-manager";
pub const FLEET: &str = "capk-fleet";
/// Selects the Deployments that belong to one cluster and may be its CCM. The Go templates give theirs no name label.
pub const CCM_CANDIDATES: &str = "capk.cluster.x-k8s.io/template-kind=extra-resource,app.kubernetes.io/name notin (capkv-csi,cluster-autoscaler)";

resource! {
    Deployment(DeploymentSpec, DeploymentStatus) in "apps", "v1", "deployments"
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DeploymentSpec {
    pub replicas: Option<u32>,
    pub template: PodTemplate,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodTemplate {
    pub spec: PodSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub service_account_name: String,
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub image: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentStatus {
    pub available_replicas: u32,
}

impl Deployment {
    /// The container that runs a program of this name.
    pub fn running(&self, program: &str) -> Option<&Container> {
        let runs = |container: &&Container| {
            let path = container.command.first();
            path.is_some_and(|path| path.rsplit('/').next() == Some(program))
        };
        self.spec.template.spec.containers.iter().find(runs)
    }

    /// The container of capkv's CCM or of the Go one.
    pub fn ccm(&self) -> Option<&Container> {
        self.running("capkv-ccm")
            .or_else(|| self.running("kubevirt-cloud-controller-manager"))
    }

    pub fn is_available(&self) -> bool {
        self.spec.replicas != Some(0) && self.status.iter().any(|status| status.available_replicas > 0)
    }
}
