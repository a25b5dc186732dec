//! Gathers the facts about one KubevirtCluster. It changes no object.

use std::sync::Arc;

use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, finalizer, label};
use capkv_runtime::client::{self, Key, selector};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::infra::locate_cluster;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;

use super::decide::Facts;
use super::lifecycle::{self, ClusterFacts, Infra, Stage, is_managed};
use super::scope::{InfraClients, Scope, State};
use super::service::template::{self, Ownership};
use super::service::{backends, ports};
use super::{addons, cleanup, images, isolation};
use crate::connections::target::{Source, infra_unreachable, require_synced};
use crate::context::Context;
use crate::status::Blocked;
use crate::vm::control_plane;

pub async fn observe<'a>(
    context: &'a Context<'a>,
    state: &'a State,
    pass: &'a Pass,
    object: &Arc<KubevirtCluster>,
) -> client::Result<(Scope<'a>, Facts)> {
    // Asked first, so that whatever lands until then is found by the reads below.
    let is_creation_pending =
        object.is_deleting() && state.pending_creates.delays_deletion(pass, object.as_ref());
    let (mut seen, mut infra) = look_up(context, pass, object, Source::Cache).await?;
    if lifecycle::needs_live_facts(&seen) {
        (seen, infra) = look_up(context, pass, object, Source::Live).await?;
    }
    let scope = Scope {
        context,
        state,
        pass,
        seen,
        infra,
    };
    let mut facts = Facts {
        is_creation_pending,
        ..Facts::default()
    };
    let stage = lifecycle::stage(&scope.seen);
    if let Stage::Creating(cluster) = stage {
        facts.api_server_port = ports::api_server_port(context.client, cluster).await;
    }
    if let Stage::Serving(_, service) = stage {
        facts.backends = observe_backends(&scope, service).await.transpose();
    } else if let Some((cluster, _)) = lifecycle::living_place(&scope.seen, &stage) {
        facts.control_plane = control_plane::observe(context, pass, cluster, Source::Cache)
            .await
            .ok();
    }
    if let Some(extent) = cleanup::decide::extent(object, &stage) {
        facts.leftovers = Some(cleanup::observe::leftovers(&scope, &extent).await);
    }
    // After the leftovers, so that a machine which they no longer show keeps no policy.
    facts.isolation = isolation::observe::observe(&scope, &stage).await;
    facts.addons = addons::observe::observe(&scope, &stage);
    facts.images = images::observe(&scope, &stage).await.transpose();
    Ok((scope, facts))
}

/// Also returns the clients for the infra cluster, if that could be seen.
async fn look_up(
    context: &Context<'_>,
    pass: &Pass,
    object: &Arc<KubevirtCluster>,
    source: Source,
) -> client::Result<(ClusterFacts, Option<InfraClients>)> {
    let mut cluster = None;
    let mut found = Err(Blocked::UntilChange(lifecycle::waiting_for_owner(object)));
    if let Some(name) = lifecycle::cluster_name(object) {
        cluster = context
            .clusters
            .read(pass, &Key::new(object.ns(), name), source.is_live())
            .await?;
        found = look_up_infra(context, pass, object, name, source).await;
    }
    let (infra, clients) = match found {
        Ok((infra, clients)) => (Ok(infra), Some(clients)),
        Err(blocked) => (Err(blocked), None),
    };
    Ok((
        ClusterFacts {
            object: object.clone(),
            cluster,
            infra,
        },
        clients,
    ))
}

async fn look_up_infra(
    context: &Context<'_>,
    pass: &Pass,
    object: &KubevirtCluster,
    cluster: &str,
    source: Source,
) -> Result<(Infra, InfraClients), Blocked> {
    let target = context
        .infra(pass, object, locate_cluster(object, &object.spec))
        .await?;
    let services = target.connection.services(pass, target.scope());
    require_synced(&services, pass)?;
    let place = Key::new(&target.namespace, cluster);
    let mut infra = Infra {
        placement: target.placement().await?,
        service: None,
        selects_our_vms: None,
        needs_cleanup: false,
    };
    if is_managed(object) {
        infra.needs_cleanup = object.has_finalizer(finalizer::MIRRORS)
            || object.spec.csi_volumes.is_some()
            || object.spec.isolation.is_some()
            || object.spec.addons.is_some()
            || object.spec.image_cache.is_some()
            || !services.group(pass, &place).is_empty()
            || cleanup::observe::has_extra_deployment(context.client, &Key::new(object.ns(), cluster))
                .await
                .map_err(infra_unreachable)?;
        return Ok((
            infra,
            InfraClients {
                connection: target.connection,
                services,
            },
        ));
    }
    if services.is_polled(pass) {
        context.warn_of_polling(pass, object, "Services");
    }
    infra.service = find_service(pass, &services, &place, source)
        .await
        .map_err(infra_unreachable)?;
    if let Some(service) = &infra.service
        && template::ownership(service, object, cluster) == Ownership::Unstamped
    {
        let labels = selector([(label::CLUSTER_NAME, Some(cluster))]);
        let vms = match services
            .client()
            .list::<VirtualMachine>(&place.namespace, &labels)
            .await
        {
            Err(error) if error.is_forbidden() => Vec::new(),
            listed => listed.map_err(infra_unreachable)?,
        };
        let is_ours = |vm: &VirtualMachine| vm.label(label::MACHINE_NAMESPACE) == Some(object.ns());
        infra.selects_our_vms = (!vms.is_empty()).then(|| vms.iter().any(is_ours));
    }
    Ok((
        infra,
        InfraClients {
            connection: target.connection,
            services,
        },
    ))
}

/// `place` is the infra namespace and the cluster's name.
async fn find_service(
    pass: &Pass,
    services: &Cache<Service>,
    place: &Key,
    source: Source,
) -> client::Result<Option<Arc<Service>>> {
    let read = async |name: &str| {
        services
            .read(pass, &Key::new(&place.namespace, name), source.is_live())
            .await
    };
    let name = template::name(&place.name);
    let service = read(&name).await?;
    // Some clusters accept a leading digit, and there the Go provider's Service has one.
    match template::plain_name(&place.name) {
        Some(plain) if service.is_none() && plain != name => read(&plain).await,
        _ => Ok(service),
    }
}

async fn observe_backends(scope: &Scope<'_>, service: &Service) -> client::Result<Option<backends::Facts>> {
    let Scope { context, pass, .. } = *scope;
    let Some(cluster) = scope.seen.cluster.as_deref() else {
        return Ok(None);
    };
    let mut slices = None;
    if scope.object().annotation(annotation::REMOTE_BACKENDS).is_some() {
        let cache = scope.infra()?.connection.slices(pass, service.ns());
        slices = match cache.health(pass) {
            Health::Loading => None,
            Health::Synced => Some(Ok(cache.group(pass, &Key::of(service)))),
            Health::Failing(error) => Some(Err(error)),
        };
    }
    Ok(Some(backends::Facts {
        control_plane: control_plane::observe(context, pass, cluster, Source::Cache).await?,
        slices,
        backend_cidrs: context.flags.backend_cidrs.clone(),
        allow_cross_namespace: context.flags.allow_cross_namespace,
        now: Timestamp::now(),
    }))
}
