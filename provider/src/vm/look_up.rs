//! Gathers the facts about one KubevirtMachine and its VM.

use std::sync::Arc;

use capkv_api::capi::{self, Machine};
use capkv_api::cluster::KubevirtCluster;
use capkv_api::kubestellar;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_runtime::client::{self, Key};
use capkv_runtime::controller::cache::{Cache, Health};
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::infra::locate_machine;

use super::facts::{Infra, MachineFacts, waiting_for_cluster};
use super::failure_domain;
use crate::connections::connection::Connection;
use crate::connections::target::{InfraTarget, Source, infra_unreachable, require_synced};
use crate::context::Context;
use crate::status::Blocked;

/// What it takes to write to a machine's infra cluster.
#[derive(Clone)]
pub struct InfraClients {
    pub connection: Arc<Connection>,
    pub vms: Arc<Cache<VirtualMachine>>,
}

/// Also returns the clients for the infra cluster, if that could be seen.
pub async fn look_up(
    context: &Context<'_>,
    pass: &Pass,
    machine: &Arc<KubevirtMachine>,
    source: Source,
) -> client::Result<(MachineFacts, Option<InfraClients>)> {
    let beside = |name: &str| Key::new(machine.ns(), name);
    let owner =
        capi::owner(machine.as_ref(), "Machine").and_then(|name| context.machines.get(pass, &beside(name)));
    let cluster_name = owner.as_ref().map(|owner| owner.spec.cluster_name.as_str());
    let cluster = match cluster_name.or(machine.label(label::CLUSTER_NAME)) {
        Some(name) if names::is_object_name(name) => {
            context
                .clusters
                .read(pass, &beside(name), source.is_live())
                .await?
        }
        _ => None,
    };
    let reference = cluster.as_ref().map(|cluster| &cluster.spec.infrastructure_ref);
    let expects_parent = reference.is_none_or(|reference| reference.kind == "KubevirtCluster");
    let parent = match reference {
        Some(reference) if expects_parent => context.kubevirt_clusters.get(pass, &beside(&reference.name)),
        _ => None,
    };

    let found = if expects_parent && parent.is_none() && needs_parent(machine) {
        Err(Blocked::UntilChange(waiting_for_cluster()))
    } else {
        look_up_infra(
            context,
            pass,
            machine,
            owner.as_deref(),
            parent.as_deref(),
            source,
        )
        .await
    };
    let (infra, clients) = match found {
        Ok((infra, clients)) => (Ok(infra), Some(clients)),
        Err(blocked) => (Err(blocked), None),
    };
    Ok((
        MachineFacts {
            machine: machine.clone(),
            owner,
            cluster,
            parent,
            infra,
            is_live: source.is_live(),
        },
        clients,
    ))
}

/// Whether only its KubevirtCluster can tell where the machine belongs. The Go provider copied an inherited
/// Secret into the spec before it made a VM.
fn needs_parent(machine: &KubevirtMachine) -> bool {
    machine.spec.infra_cluster_secret_ref.is_none()
        && machine.annotation(annotation::INFRA_NAMESPACE).is_none()
        && !machine.is_deleting()
        && !machine.is_provisioned()
}

async fn look_up_infra(
    context: &Context<'_>,
    pass: &Pass,
    machine: &KubevirtMachine,
    owner: Option<&Machine>,
    parent: Option<&KubevirtCluster>,
    source: Source,
) -> Result<(Infra, InfraClients), Blocked> {
    let domain = failure_domain::listed(owner, parent);
    let location = locate_machine(
        machine,
        &machine.spec,
        parent.map(|parent| (parent, &parent.spec)),
        domain,
    );
    let target = context.infra(pass, machine, location).await?;
    if failure_domain::is_delivered(machine, domain) {
        return look_up_in_space(pass, target, machine, source).await;
    }
    let vms = target.connection.vms(pass, target.scope());
    let vmis = target.connection.vmis(pass, target.scope());
    require_synced(&vms, pass)?;
    require_synced(&vmis, pass)?;
    if vms.is_polled(pass) || vmis.is_polled(pass) {
        context.warn_of_polling(pass, machine, "VMs and their instances");
    }

    let key = Key::new(&target.namespace, machine.name());
    let placement = target.placement().await?;
    let vm = vms
        .read(pass, &key, source.is_live())
        .await
        .map_err(infra_unreachable)?;
    let vmi = vmis
        .read(pass, &key, source.is_live())
        .await
        .map_err(infra_unreachable)?;
    let mut data_volumes = Vec::new();
    if let Some(vm) = &vm
        && !vmi.as_ref().is_some_and(|vmi| vmi.is_running())
    {
        for template in &vm.spec.data_volume_templates {
            // They only explain a wait, so credentials that cannot see them are no obstacle.
            let volumes = target.connection.data_volumes(pass, &target.namespace);
            data_volumes.extend(volumes.get(pass, &Key::new(&target.namespace, &template.metadata.name)));
        }
    }
    let infra = Infra {
        placement,
        vm,
        vmi,
        data_volumes,
        destinations: None,
    };
    Ok((
        infra,
        InfraClients {
            connection: target.connection,
            vms,
        },
    ))
}

/// A KubeStellar workload description space need not even know the kinds of instances and disks.
async fn look_up_in_space(
    pass: &Pass,
    target: InfraTarget,
    machine: &KubevirtMachine,
    source: Source,
) -> Result<(Infra, InfraClients), Blocked> {
    let vms = target.connection.vms(pass, target.scope());
    let bindings = target.connection.bindings(pass);
    require_synced(&vms, pass)?;
    let key = Key::new(&target.namespace, machine.name());
    let vm = vms
        .read(pass, &key, source.is_live())
        .await
        .map_err(infra_unreachable)?;
    let destinations = match (bindings.health_as_whole(pass), &vm) {
        (Health::Loading, _) => return Err(Blocked::Loading),
        (Health::Synced, Some(vm)) => Some(kubestellar::destinations(
            vm,
            bindings.all(pass).iter().map(Arc::as_ref),
        )),
        _ => None,
    };
    let infra = Infra {
        placement: target.placement().await?,
        vm,
        vmi: None,
        data_volumes: Vec::new(),
        destinations,
    };
    Ok((
        infra,
        InfraClients {
            connection: target.connection,
            vms,
        },
    ))
}
