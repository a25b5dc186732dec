//! What the provider runs for a cluster, beside it and in it. The doc comments become `kubectl explain`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::meta::Opaque;

/// Each part that is given is installed, at the provider's own version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Addons {
    /// Runs a CCM with this cloud-config, which may be empty. The provider says where the infra cluster is.
    pub cloud_controller: Option<Opaque>,
    /// Runs the CSI driver with this configuration, which holds its storageClasses.
    pub storage: Option<Opaque>,
    /// Installs Flannel in the tenant. An empty object gives the defaults.
    pub network: Option<Network>,
    /// Runs Cluster Autoscaler.
    pub autoscaler: Option<Autoscaler>,
}

/// A VXLAN network for the first IPv4 range of the Cluster's Pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Network {
    /// The UDP port of the tunnel. Defaults to 9879, since the infra cluster's own tunnel may use a usual one.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The largest packet that the network between the VMs carries; Pods get 50 bytes less. Defaults to
    /// the MTU of each guest's interface.
    #[schemars(range(min = 576, max = 65535))]
    pub mtu: Option<i32>,
    /// Defaults to Flannel's own image.
    pub image: Option<String>,
}

/// Cluster Autoscaler, for the MachineDeployments that have its annotations.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Autoscaler {
    /// A release of the tenant's minor version, such as v1.34.3.
    #[schemars(regex(pattern = r"^v[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$"))]
    pub version: String,
}
