//! Finds a Cluster's tenant and infra credentials, under the provider's rules for namespaces.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_dns_label, is_label_value};
use capkv_runtime::client::{self, Client, Key, Role};
use capkv_runtime::client::{kubeconfig, secret};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::digest;
use capkv_runtime::infra::{self, Grant};
use k8s_openapi::api::core::v1::Secret;

use super::Fleet;
use crate::infra::vms::Place;
use crate::run::tenant::Tenant;

const CACHE_BUDGET: usize = 16 * 1024 * 1024;

#[derive(Clone)]
pub struct Assignment {
    pub tenant: Tenant,
    /// The infra cluster that the provider made the cluster in, unless something else manages it.
    pub infra_identity: Option<String>,
    /// Changes when anything above does.
    pub fingerprint: Vec<u8>,
}

pub enum Obstacle {
    /// Cluster API has not got this far.
    NotYet,
    Invalid(String),
    Unreadable(client::Error),
}

impl Fleet<'_> {
    pub(super) async fn assign(
        &self,
        pass: &Pass,
        cluster: &str,
        object: &KubevirtCluster,
    ) -> Result<Assignment, Obstacle> {
        // Until the provider has chosen the place, any other could be wrong.
        let infra_identity = object.annotation(annotation::INFRA_CLUSTER);
        infra_identity.or(object.annotation(annotation::MANAGED_BY)).ok_or(Obstacle::NotYet)?;
        let tenant_key = Key::new(object.ns(), &names::kubeconfig_secret(cluster));
        let tenant_secret = self
            .secrets
            .read(pass, &tenant_key)
            .await
            .map_err(Obstacle::Unreadable)?
            .ok_or(Obstacle::NotYet)?;
        let (client, tenant_kubeconfig) = connect(&tenant_secret, Role::Tenant)?;

        let mut infra_secret = None;
        if let Some(key) = infra::secret(object, [object.spec.infra_cluster_secret_ref.as_ref(), None]) {
            let secret = self.secrets.read(pass, &key).await.map_err(Obstacle::Unreadable)?;
            infra_secret =
                Some(secret.ok_or_else(|| Obstacle::Invalid(format!("Secret {key} does not exist")))?);
        }
        let (infra, infra_kubeconfig) = match &infra_secret {
            Some(secret) => connect(secret, Role::Infra)?,
            None => (self.client.clone(), &[][..]),
        };
        let grant = infra_secret.as_ref().map(|secret| Grant::of(secret, &infra));
        let namespace = infra::namespace(
            object,
            object.spec.service_metadata().and_then(|it| it.namespace.as_deref()),
            grant.as_ref().map_or(object.ns(), |grant| &grant.namespace),
        );
        if !is_dns_label(namespace) || !is_label_value(cluster) {
            return Err(Obstacle::Invalid("The Cluster's name or its infra namespace is not valid".into()));
        }
        if let Some(refusal) = infra::refusal(object.ns(), namespace, grant.as_ref())
            .filter(|_| !self.flags.allow_cross_namespace)
        {
            return Err(Obstacle::Invalid(refusal));
        }
        let is_believed = self.flags.allow_cross_namespace
            || infra::may_choose_backends(object.ns(), grant.as_ref().map(|grant| &grant.secret));
        let domains = self
            .domains(pass, &Key::new(object.ns(), cluster), (infra_identity, namespace), is_believed)
            .await?;
        domains.faults.iter().for_each(|fault| self.events.warning(object, "CloudControllerRefused", fault));
        let spans_clusters = !domains.fingerprint.is_empty()
            || object.spec.failure_domains().iter().any(|it| it.infra_cluster_secret_ref.is_some());
        Ok(Assignment {
            fingerprint: digest::bytes(&[
                tenant_kubeconfig,
                infra_kubeconfig,
                &domains.fingerprint,
                &[spans_clusters.into()],
                namespace.as_bytes(),
                infra_identity.unwrap_or_default().as_bytes(),
            ]),
            infra_identity: infra_identity.map(Into::into),
            tenant: Tenant {
                name: cluster.into(),
                client,
                home: Place { client: infra, namespace: namespace.into(), domain: None },
                domains: domains.places,
                spans_clusters,
                has_unusable_domain: !domains.faults.is_empty(),
                cache_budget: Some(CACHE_BUDGET),
            },
        })
    }
}

pub fn connect(secret: &Secret, role: Role) -> Result<(Client, &[u8]), Obstacle> {
    let (key, field) = (Key::of(secret), if matches!(role, Role::Tenant) { "value" } else { "kubeconfig" });
    let bytes = secret::value(secret, field)
        .ok_or_else(|| Obstacle::Invalid(format!("Secret {key} has no key {field}")))?;
    let unusable =
        |cause: String| Obstacle::Invalid(format!("The kubeconfig in Secret {key} cannot be used: {cause}"));
    let config = kubeconfig::untrusted(bytes).map_err(|refusal| unusable(refusal.to_string()))?;
    Ok((Client::untrusted(config).map_err(|error| unusable(error.to_string()))?.in_role(role), bytes))
}
