//! The Deployments in which the provider and the CCMs run.

use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_api::program::{CCM_CANDIDATES, Deployment, FLEET, PROVIDER};

use super::kinds::Cluster;
use super::reader::{Reader, Seen, known};

/// On all that an installation of the provider holds, wherever it is.
const INSTALLED: &str = "cluster.x-k8s.io/provider=infrastructure-kubevirt";

pub struct Programs {
    /// The provider and the fleet's CCM, which a team may not read.
    pub installed: Seen<Vec<Deployment>>,
    /// Those that serve one cluster each.
    pub ccms: Seen<Vec<Deployment>>,
}

impl Default for Programs {
    fn default() -> Self {
        Self {
            installed: Ok(Vec::new()),
            ccms: Ok(Vec::new()),
        }
    }
}

impl Programs {
    /// An empty namespace means all of them.
    pub async fn read(reader: &Reader, namespace: &str) -> Self {
        let (installed, mut ccms) = tokio::join!(
            reader.list("", INSTALLED),
            reader.list::<Deployment>(namespace, CCM_CANDIDATES)
        );
        ccms.iter_mut()
            .for_each(|all| all.retain(|deployment| deployment.ccm().is_some()));
        Self { installed, ccms }
    }

    /// Of several, one that runs.
    pub fn ccm_of(&self, cluster: &Cluster) -> Option<&Deployment> {
        let own = known(&self.ccms)
            .iter()
            .filter(|ccm| ccm.ns() == cluster.ns() && ccm.label(label::CLUSTER_NAME) == Some(cluster.name()));
        own.chain(self.named(FLEET).filter(|_| uses_fleet(cluster)))
            .max_by_key(|ccm| ccm.is_available())
    }

    /// `None` if the provider is not capkv, or cannot be seen.
    pub fn provider_image(&self) -> Option<&str> {
        Some(&self.named(PROVIDER)?.running("capkv-provider")?.image)
    }

    fn named(&self, name: &str) -> Option<&Deployment> {
        known(&self.installed)
            .iter()
            .find(|deployment| deployment.name() == name)
    }
}

pub fn uses_fleet(cluster: &Cluster) -> bool {
    cluster.label(label::CLOUD_CONTROLLER) == Some("fleet")
}

/// The name with its tag or digest, which a copy in another registry shares.
pub fn image_name(image: &str) -> &str {
    image.rsplit('/').next().unwrap_or(image)
}
