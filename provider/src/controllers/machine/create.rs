//! Makes a machine's VM, after the Secrets that it needs.

use capkv_api::capi::Machine;
use capkv_api::kubevirt::VirtualMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{self, label};
use capkv_runtime::client::Key;
use capkv_runtime::controller::cache::Cache;
use capkv_runtime::controller::pass::Pass;
use capkv_runtime::controller::queue::Next;
use tokio::sync::RwLock;

use super::{Actor, decide, network_data};
use crate::connections::placement::Placement;
use crate::context::{Context, unreachable};
use crate::status::verdict::{Halt, Verdict};
use crate::vm::{hostname, spec};

pub type NameLock = tokio::sync::Mutex<()>;

impl Actor<'_> {
    pub(super) async fn create_vm(
        &self,
        placement: &Placement,
        owner: &Machine,
        bootstrap_secret: &str,
    ) -> Result<Next, Halt> {
        let Self { context, pass, machine, .. } = *self;
        let vms = &self.access().map_err(unreachable)?.vms;
        let key = Key::new(&placement.namespace, machine.name());
        let user_data = Key::new(&placement.namespace, &names::user_data_secret(bootstrap_secret));
        // Of two machines that state one hostname, at least the later one finds the other in the cache.
        let is_contested = hostname::stated(machine).is_some_and(|stated| {
            context
                .kubevirt_machines
                .any(|it| hostname::is_rival(it, machine, &owner.spec.cluster_name, &stated))
        });
        let vm = spec::build(machine, owner, self.seen.domain(), &user_data.name, is_contested).map_err(
            |cause| {
                Halt::Watched(Verdict::problem("InvalidVMTemplate", format!("Cannot make a VM: {cause}")))
            },
        )?;
        let name = Key::new(&placement.namespace, &owner.spec.cluster_name);
        let name_lock = context.memory.name_locks.get_or_start(pass, name, NameLock::default);
        // Once the cluster has a VM here its machines need not wait for each other.
        let _first = match has_vm_here(context, vms, placement, owner, |namespace| namespace == owner.ns()) {
            true => None,
            false => Some(name_lock.lock().await),
        };
        refuse_namesake(context, vms, placement, owner)?;
        if machine.spec.has_network_data() {
            let data = network_data::gather(context, pass, machine, owner, &vm).await?;
            network_data::write(vms.client(), &context.pending_creates, &key.namespace, machine, data)
                .await?;
        }

        let lock = context.memory.user_data_locks.get_or_start(pass, user_data.clone(), RwLock::default);
        let _in_use = lock.read().await;
        self.write_user_data(owner, bootstrap_secret, &user_data).await?;
        match self.attempt(vms.create(pass, &key.namespace, &vm.object)).await {
            Ok(_) => {
                context.events.normal(machine, "VMCreated", &format!("Created VirtualMachine {key}"));
                Ok(Next::Now)
            }
            Err(error) if error.is_conflict() => match vms.get_live(pass, &key).await.map_err(unreachable)? {
                Some(other) if !decide::owns(machine, other.as_ref()) => Err(decide::name_conflict(&key)),
                _ => Ok(Next::Retry),
            },
            Err(error) => {
                let message = format!("Cannot create VirtualMachine {key}: {error}");
                Err(Halt::Unwatched(Verdict::problem("VMCreateFailed", message)))
            }
        }
    }
}

/// Whether a cluster of this name, from a management namespace that `counts`, has a VM in this place.
fn has_vm_here(
    context: &Context<'_>,
    vms: &Cache<VirtualMachine>,
    placement: &Placement,
    owner: &Machine,
    counts: impl Fn(&str) -> bool,
) -> bool {
    let cluster = Some(owner.spec.cluster_name.as_str());
    if vms.is_polled(&Pass::unwatched()) {
        return context.kubevirt_machines.any(|machine| {
            counts(machine.ns())
                && machine.label(label::CLUSTER_NAME) == cluster
                && machine.is_provisioned()
                && placement.is_recorded_by(machine)
        });
    }
    vms.any(|vm| {
        vm.ns() == placement.namespace
            && counts(vm.label(label::MACHINE_NAMESPACE).unwrap_or_default())
            && vm.label(label::CLUSTER_NAME) == cluster
    })
}

/// The CCM and the Go programs' Services find VMs by their cluster's name alone, so two clusters of one
/// name in one infra namespace would receive each other's traffic. Where both have VMs already, the one whose
/// namespace sorts first may add more.
fn refuse_namesake(
    context: &Context<'_>,
    vms: &Cache<VirtualMachine>,
    placement: &Placement,
    owner: &Machine,
) -> Result<(), Halt> {
    let has_own = has_vm_here(context, vms, placement, owner, |namespace| namespace == owner.ns());
    let wins = |namespace: &str| if has_own { namespace < owner.ns() } else { namespace != owner.ns() };
    if !has_vm_here(context, vms, placement, owner, wins) {
        return Ok(());
    }
    let message = format!(
        "Namespace {} has VMs of another cluster named {}. Use another name or infra namespace",
        placement.namespace, owner.spec.cluster_name
    );
    Err(Halt::Unwatched(Verdict::problem("ClusterNameConflict", message)))
}
