//! Gathers the facts about one KubevirtCluster.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::label;
use capkv_runtime::client::{self, Key};
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::infra;
use k8s_openapi::api::core::v1::Service;

use super::decide::{self, Infra, Observed};
use super::service::{self, Ownership};
use crate::connections::connection::Connection;
use crate::context::{Context, require_synced, unreachable};
use crate::status::verdict::Halt;

/// The way to a cluster's infra cluster.
pub struct Access {
    pub connection: Arc<Connection>,
    pub services: Arc<Cache<Service>>,
}

/// Also returns the way to the infra cluster, if it could be seen.
pub async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    object: &Arc<KubevirtCluster>,
    live: bool,
) -> client::Result<(Observed, Option<Access>)> {
    let no_owner = Err(Halt::Watched(decide::waiting_for_owner(object)));
    let mut seen = Observed { object: object.clone(), cluster: None, infra: no_owner, live };
    let Some(name) = decide::cluster_name(object) else { return Ok((seen, None)) };
    seen.cluster = context.clusters.read(pass, &Key::new(object.ns(), name), live).await?;
    let found = observe_infra(context, pass, object, name, live).await;
    let mut access = None;
    seen.infra = found.map(|(infra, way)| {
        access = Some(way);
        infra
    });
    Ok((seen, access))
}

async fn observe_infra(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    cluster: &str,
    live: bool,
) -> Result<(Infra, Access), Halt> {
    let secret = infra::secret(object, [object.spec.infra_cluster_secret_ref.as_ref(), None]);
    let template_namespace =
        object.spec.service_metadata().and_then(|metadata| metadata.namespace.as_deref());
    let site = context.site(pass, object, secret, template_namespace).await?;
    let services = site.connection.services(pass, site.scope());
    require_synced(&services, pass)?;

    if services.is_polled(pass) {
        context.warn_of_polling(pass, object, "Services");
    }

    let read = async |name: &str| {
        services.read(pass, &Key::new(&site.namespace, name), live).await.map_err(unreachable)
    };
    let name = service::name(cluster);
    let mut service = read(&name).await?;
    // Some clusters accept a leading digit, and there the Go provider's Service has one.
    if let Some(plain) = service::plain_name(cluster).filter(|plain| service.is_none() && *plain != name) {
        service = read(&plain).await?;
    }
    let mut selects_our_vms = None;
    if service.as_deref().is_some_and(|it| service::ownership(it, object, cluster) == Ownership::Unstamped) {
        let selector = format!("{}={cluster}", label::CLUSTER_NAME);
        let vms = match services.client().list::<VirtualMachine>(&site.namespace, &selector).await {
            Err(error) if error.is_forbidden() => Vec::new(),
            listed => listed.map_err(unreachable)?,
        };
        let is_ours = |vm: &VirtualMachine| vm.label(label::MACHINE_NAMESPACE) == Some(object.ns());
        selects_our_vms = (!vms.is_empty()).then(|| vms.iter().any(is_ours));
    }
    Ok((
        Infra { placement: site.placement().await?, service, selects_our_vms },
        Access { connection: site.connection, services },
    ))
}
