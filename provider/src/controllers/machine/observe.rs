//! Gathers the facts about one KubevirtMachine.

use std::sync::Arc;

use capkv_api::capi::{self, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubestellar;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, finalizer, label};
use capkv_api::node::Node;
use capkv_runtime::client::{self, Key};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;

use super::decide::{self, Infra, Observed};
use crate::connections::connection::Connection;
use crate::context::{Context, Site, require_synced, unreachable};
use crate::status::verdict::Halt;
use crate::vm::failure_domain;

/// The way to a machine's infra cluster.
pub struct Access {
    pub connection: Arc<Connection>,
    pub vms: Arc<Cache<VirtualMachine>>,
}

/// Also returns the way to the infra cluster, if it could be seen.
pub async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    machine: &Arc<KubevirtMachine>,
    live: bool,
) -> client::Result<(Observed, Option<Access>)> {
    let beside = |name: &str| Key::new(machine.ns(), name);
    let owner: Option<Arc<Machine>> =
        capi::owner(machine.as_ref(), "Machine").and_then(|name| context.machines.get(pass, &beside(name)));
    let cluster_name = owner.as_ref().map(|owner| owner.spec.cluster_name.as_str());
    let cluster =
        match cluster_name.or(machine.label(label::CLUSTER_NAME)).filter(|it| names::is_object_name(it)) {
            Some(name) => context.clusters.read(pass, &beside(name), live).await?,
            None => None,
        };
    let reference = cluster.as_ref().map(|cluster| &cluster.spec.infrastructure_ref);
    let has_parent = reference.is_none_or(|reference| reference.kind == "KubevirtCluster");
    let parent = reference
        .filter(|_| has_parent)
        .and_then(|it| context.kubevirt_clusters.get(pass, &beside(&it.name)));

    let inherits_unknown = has_parent
        && parent.is_none()
        && machine.spec.infra_cluster_secret_ref.is_none()
        && machine.annotation(annotation::INFRA_NAMESPACE).is_none();
    // The Go provider copied an inherited Secret into the spec before it made a VM.
    let found = match inherits_unknown && !machine.is_deleting() && !machine.is_provisioned() {
        true => Err(Halt::Watched(decide::waiting_for_cluster())),
        false => observe_infra(context, pass, machine, owner.as_deref(), parent.as_deref(), live).await,
    };
    let (infra, access) = match found {
        Ok((infra, access)) => (Ok(infra), Some(access)),
        Err(halt) => (Err(halt), None),
    };
    Ok((
        Observed {
            machine: machine.clone(),
            owner,
            cluster,
            parent,
            infra,
            check: None,
            last_error: None,
            live,
        },
        access,
    ))
}

async fn observe_infra(
    context: &Context<'_>,
    pass: &Pass,
    machine: &KubevirtMachine,
    owner: Option<&Machine>,
    parent: Option<&KubevirtCluster>,
    live: bool,
) -> Result<(Infra, Access), Halt> {
    let (secret, destination) = failure_domain::whereabouts(machine, owner, parent);
    // A machine that the Go provider has handled has its VM where that would have put it.
    let beside_service = decide::cluster_namespace(parent, secret.as_ref())
        .filter(|_| !machine.has_finalizer(finalizer::MACHINE));
    let stated = machine.spec.vm_metadata().and_then(|metadata| metadata.namespace.as_deref());
    let site =
        context.site(pass, machine, secret, stated.filter(|it| !it.is_empty()).or(beside_service)).await?;
    if destination.is_some() {
        return observe_space(pass, site, machine, live).await;
    }
    let (vms, vmis) = (site.connection.vms(pass, site.scope()), site.connection.vmis(pass, site.scope()));
    require_synced(&vms, pass)?;
    require_synced(&vmis, pass)?;
    if vms.is_polled(pass) || vmis.is_polled(pass) {
        context.warn_of_polling(pass, machine, "VMs and their instances");
    }

    let key = Key::new(&site.namespace, machine.name());
    let placement = site.placement().await?;
    let vm = vms.read(pass, &key, live).await.map_err(unreachable)?;
    let vmi = vmis.read(pass, &key, live).await.map_err(unreachable)?;
    let mut data_volumes = Vec::new();
    let starting = vm.iter().filter(|_| !vmi.as_ref().is_some_and(|vmi| vmi.is_running()));
    for template in starting.flat_map(|vm| &vm.spec.data_volume_templates) {
        // They only explain a wait, so credentials that cannot see them are no obstacle.
        let volumes = site.connection.data_volumes(pass, &site.namespace);
        data_volumes.extend(volumes.get(pass, &Key::new(&site.namespace, &template.metadata.name)));
    }
    let infra = Infra { placement, vm, vmi, data_volumes, destinations: None };
    Ok((infra, Access { connection: site.connection, vms }))
}

/// A KubeStellar workload description space, which need not even know the kinds of instances and disks.
async fn observe_space(
    pass: &Pass,
    site: Site,
    machine: &KubevirtMachine,
    live: bool,
) -> Result<(Infra, Access), Halt> {
    let (vms, bindings) = (site.connection.vms(pass, site.scope()), site.connection.bindings(pass));
    require_synced(&vms, pass)?;
    let vm = vms.read(pass, &Key::new(&site.namespace, machine.name()), live).await.map_err(unreachable)?;
    let destinations = match (bindings.health_as_whole(pass), &vm) {
        (Health::Loading, _) => return Err(Halt::Loading),
        (Health::Synced, Some(vm)) => {
            Some(kubestellar::destinations(vm, bindings.all(pass).iter().map(Arc::as_ref)))
        }
        _ => None,
    };
    let infra =
        Infra { placement: site.placement().await?, vm, vmi: None, data_volumes: Vec::new(), destinations };
    Ok((infra, Access { connection: site.connection, vms }))
}

/// The tenant cluster, and the machine's Node there.
pub struct Tenant {
    pub connection: Arc<Connection>,
    pub nodes: Arc<Cache<Node>>,
    pub node: Option<Arc<Node>>,
}

pub(super) async fn tenant(context: &Context<'_>, pass: &Pass, seen: &Observed) -> Result<Tenant, Halt> {
    let (connection, nodes) = context.tenant(pass, seen.cluster.as_deref().ok_or(Halt::Loading)?).await?;
    Ok(Tenant { node: node(pass, &nodes, &seen.machine, seen.hostname()), connection, nodes })
}

/// The machine's Node: the one with its provider ID, else one named as its kubelet would be.
pub fn node(
    pass: &Pass,
    nodes: &Cache<Node>,
    machine: &KubevirtMachine,
    hostname: Option<&str>,
) -> Option<Arc<Node>> {
    let with_id = nodes.group(pass, &Key::new("", &names::provider_id(machine.name()))).pop();
    let mut names = std::iter::once(machine.name()).chain(hostname);
    with_id.or_else(|| names.find_map(|name| nodes.get(pass, &Key::new("", name))))
}
