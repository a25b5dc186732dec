//! Gathers the facts about one KubevirtMachine.

use std::sync::Arc;

use capkv_api::capi::{self, Cluster, Machine};
use capkv_api::kubevirt::{VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, annotation, label};
use capkv_runtime::cache::Cache;
use capkv_runtime::client::{self, Key};
use capkv_runtime::pass::Pass;
use k8s_openapi::api::core::v1::Node;

use super::decide::{self, Infra, Observed};
use crate::context::{Context, require_synced, unreachable};
use crate::placement;
use crate::verdict::Halt;

pub type Vms = Arc<Cache<VirtualMachine>>;

/// Also returns the way to the infra cluster, if it could be seen.
pub async fn observe(
    context: &Context<'_>,
    pass: &Pass,
    machine: &Arc<KubevirtMachine>,
    live: bool,
) -> client::Result<(Observed, Option<Vms>)> {
    let beside = |name: &str| Key::new(machine.ns(), name);
    let owner: Option<Arc<Machine>> =
        capi::owner(machine.as_ref(), "Machine").and_then(|name| context.machines.get(pass, &beside(name)));
    let cluster_name = owner.as_ref().map(|owner| owner.spec.cluster_name.as_str());
    let cluster =
        match cluster_name.or(machine.label(label::CLUSTER_NAME)).filter(|it| names::is_object_name(it)) {
            Some(name) => context.clusters.read(pass, &beside(name), live).await?,
            None => None,
        };
    let (infra, vms) = match observe_infra(context, pass, machine, cluster.as_deref(), live).await {
        Ok((infra, vms)) => (Ok(infra), Some(vms)),
        Err(halt) => (Err(halt), None),
    };
    Ok((Observed { machine: machine.clone(), owner, cluster, infra, live }, vms))
}

async fn observe_infra(
    context: &Context<'_>,
    pass: &Pass,
    machine: &KubevirtMachine,
    cluster: Option<&Cluster>,
    live: bool,
) -> Result<(Infra, Vms), Halt> {
    let reference = cluster.map(|cluster| &cluster.spec.infrastructure_ref);
    let parent =
        reference.and_then(|it| context.kubevirt_clusters.get(pass, &Key::new(machine.ns(), &it.name)));
    let own_secret = machine.spec.infra_cluster_secret_ref.as_ref();
    let inherits_unknown = parent.is_none()
        && reference.is_none_or(|reference| reference.kind == "KubevirtCluster")
        && own_secret.is_none()
        && machine.annotation(annotation::INFRA_NAMESPACE).is_none();
    // The Go provider copied an inherited Secret into the spec before it made a VM.
    if inherits_unknown && !machine.is_deleting() && !machine.is_provisioned() {
        return Err(Halt::Watched(decide::waiting_for_cluster()));
    }

    let inherited = parent.as_ref().and_then(|parent| parent.spec.infra_cluster_secret_ref.as_ref());
    let secret = placement::secret(machine, [own_secret, inherited]);
    let template_namespace = machine.spec.vm_metadata().and_then(|metadata| metadata.namespace.as_deref());
    let site = context.site(pass, machine, secret, template_namespace).await?;
    let (vms, vmis) = (site.connection.vms(pass, site.scope()), site.connection.vmis(pass, site.scope()));
    require_synced(&vms, pass)?;
    require_synced(&vmis, pass)?;

    let key = Key::new(&site.namespace, machine.name());
    let infra = Infra {
        placement: site.placement().await?,
        vm: vms.read(pass, &key, live).await.map_err(unreachable)?,
        vmi: vmis.read(pass, &key, live).await.map_err(unreachable)?,
    };
    Ok((infra, vms))
}

/// The machine's Node: the one with its provider ID, else one named as its kubelet would be.
pub fn node(
    pass: &Pass,
    nodes: &Cache<Node>,
    machine: &KubevirtMachine,
    vmi: Option<&VirtualMachineInstance>,
) -> Option<Arc<Node>> {
    let with_id = nodes.group(pass, &Key::new("", &names::provider_id(machine.name()))).pop();
    let mut names = std::iter::once(machine.name()).chain(vmi.map(VirtualMachineInstance::hostname));
    with_id.or_else(|| names.find_map(|name| nodes.get(pass, &Key::new("", name))))
}
