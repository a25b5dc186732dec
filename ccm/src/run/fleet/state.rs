//! The management cluster, as a fleet's CCM sees it.

use capkv_api::capi::Cluster;
use capkv_api::cluster::KubevirtCluster;
use capkv_api::machine::KubevirtMachine;
use capkv_runtime::client::{self, Client, Role};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::events::Events;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::secrets::Secrets;
use capkv_runtime::infra::{self, Location};
use capkv_runtime::process::Process;

use crate::config::cloud_config::CloudConfig;
use crate::flags::Flags;
use crate::infra::target::InfraTarget;

pub struct Fleet<'a> {
    pub flags: &'a Flags,
    pub process: &'a Process,
    pub config: &'a CloudConfig,
    pub client: &'a Client,
    pub events: Events,
    pub secrets: Secrets,
    pub clusters: Cache<Cluster>,
    pub kubevirt_clusters: Cache<KubevirtCluster>,
    /// Those with a failure domain's own credentials, grouped by their Cluster.
    pub machines: Cache<KubevirtMachine>,
}

/// Why a cluster cannot be reached.
pub enum Obstacle {
    /// Cluster API has not got this far.
    NotYet,
    Invalid(String),
    Unreadable(client::Error),
}

impl Fleet<'_> {
    /// Connects to a location for an object in namespace `requester`, under the provider's rules. Also returns a
    /// digest of the kubeconfig.
    pub async fn infra(
        &self,
        pass: &Pass,
        requester: &str,
        location: &Location,
    ) -> Result<(InfraTarget, Vec<u8>), Obstacle> {
        let (client, grant, digest) = match &location.secret {
            None => (self.client.clone(), None, Vec::new()),
            Some(key) => {
                let secret = self.secrets.read(pass, key).await.map_err(Obstacle::Unreadable)?;
                let secret =
                    secret.ok_or_else(|| Obstacle::Invalid(format!("Secret {key} does not exist")))?;
                let credentials = infra::connect(&secret, Role::Infra).map_err(Obstacle::Invalid)?;
                (credentials.client, Some(credentials.grant), credentials.digest)
            }
        };
        let Some(target) = location.resolve(requester, grant.as_ref(), self.flags.allow_cross_namespace)
        else {
            return Err(Obstacle::Invalid(
                "The infra namespace is not a valid name".into(),
            ));
        };
        match target.refusal {
            Some(refusal) => Err(Obstacle::Invalid(refusal)),
            None => Ok((
                InfraTarget {
                    client,
                    namespace: target.namespace,
                    domain: None,
                },
                digest,
            )),
        }
    }
}
