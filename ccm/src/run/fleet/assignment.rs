//! Finds a Cluster's tenant and infra clusters.

use capkv_api::cluster::KubevirtCluster;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, is_label_value};
use capkv_runtime::client::{Key, Role};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::{digest, infra};

use super::domains;
use super::state::{Fleet, Obstacle};
use crate::infra::tenant::Tenant;
use crate::reason::Reason;

const CACHE_BUDGET: usize = 16 * 1024 * 1024;

#[derive(Clone)]
pub struct Assignment {
    pub tenant: Tenant,
    /// The infra cluster that the provider made the cluster in, unless something else manages it.
    pub infra_identity: Option<String>,
    /// Changes when anything above does.
    pub fingerprint: Vec<u8>,
}

pub async fn find(
    fleet: &Fleet<'_>,
    pass: &Pass,
    cluster: &str,
    object: &KubevirtCluster,
) -> Result<Assignment, Obstacle> {
    // Until the provider has chosen the place, any other could be wrong.
    let infra_identity = object.annotation(annotation::INFRA_CLUSTER);
    if infra_identity.is_none() && object.annotation(annotation::MANAGED_BY).is_none() {
        return Err(Obstacle::NotYet);
    }
    let tenant_key = Key::new(object.ns(), &names::kubeconfig_secret(cluster));
    let tenant_secret = fleet
        .secrets
        .read(pass, &tenant_key)
        .await
        .map_err(Obstacle::Unreadable)?;
    let tenant =
        infra::connect(&tenant_secret.ok_or(Obstacle::NotYet)?, Role::Tenant).map_err(Obstacle::Invalid)?;
    if !is_label_value(cluster) {
        return Err(Obstacle::Invalid(
            "The Cluster's name goes into labels, so it must be at most 63 characters".into(),
        ));
    }

    let location = infra::locate_cluster(object, &object.spec);
    let (home, home_digest) = fleet.infra(pass, object.ns(), &location).await?;
    let is_believed = fleet.flags.allow_cross_namespace
        || infra::may_choose_backends(object.ns(), location.secret.as_ref());
    let cluster_key = Key::new(object.ns(), cluster);
    let domains = domains::find(
        fleet,
        pass,
        &cluster_key,
        (infra_identity, &home.namespace),
        is_believed,
    )
    .await?;
    for fault in &domains.faults {
        fleet
            .events
            .warn_once(pass, object, Reason::CloudControllerRefused.as_str(), fault);
    }
    let spans_clusters = !domains.fingerprint.is_empty()
        || object
            .spec
            .failure_domains()
            .iter()
            .any(|domain| domain.infra_cluster_secret_ref.is_some());
    Ok(Assignment {
        fingerprint: digest::bytes(&[
            &tenant.digest,
            &home_digest,
            &domains.fingerprint,
            &[spans_clusters.into()],
            home.namespace.as_bytes(),
            infra_identity.unwrap_or_default().as_bytes(),
        ]),
        infra_identity: infra_identity.map(Into::into),
        tenant: Tenant {
            name: cluster.into(),
            namespace: Some(object.ns().into()),
            client: tenant.client,
            home,
            domains: domains.targets,
            spans_clusters,
            has_unusable_domain: !domains.faults.is_empty(),
            cache_budget: Some(CACHE_BUDGET),
        },
    })
}
