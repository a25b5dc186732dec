//! A KubevirtMachine, the objects that it belongs to, and its VM. No I/O.

use std::collections::BTreeSet;
use std::sync::Arc;

use capkv_api::capi::{Cluster, Machine};
use capkv_api::cluster::{DomainSpec, KubevirtCluster};
use capkv_api::departure::Guest;
use capkv_api::kubevirt::{DataVolume, VirtualMachine, VirtualMachineInstance};
use capkv_api::machine::KubevirtMachine;
use capkv_api::meta::Meta;
use capkv_api::names::{annotation, label};

use super::failure_domain;
use crate::connections::placement::Placement;
use crate::status::{Blocked, Reason, Verdict};

#[derive(Clone, Debug)]
pub struct MachineFacts {
    pub machine: Arc<KubevirtMachine>,
    pub owner: Option<Arc<Machine>>,
    pub cluster: Option<Arc<Cluster>>,
    pub parent: Option<Arc<KubevirtCluster>>,
    pub infra: Result<Infra, Blocked>,
    /// The Cluster, VM and VMI were read from their API servers rather than from caches.
    pub is_live: bool,
}

/// What has the machine's name in the infra cluster, whoever it belongs to.
#[derive(Clone, Debug)]
pub struct Infra {
    pub placement: Placement,
    pub vm: Option<Arc<VirtualMachine>>,
    pub vmi: Option<Arc<VirtualMachineInstance>>,
    /// The VM's own, while it is not ready.
    pub data_volumes: Vec<Arc<DataVolume>>,
    /// The clusters that KubeStellar sends the VM to, if it does the sending and they can be seen.
    pub destinations: Option<BTreeSet<String>>,
}

impl MachineFacts {
    pub fn domain(&self) -> Option<&DomainSpec> {
        failure_domain::listed(self.owner.as_deref(), self.parent.as_deref())
    }

    /// Whether KubeStellar delivers the VM, so that it has no instance in sight.
    pub fn is_delivered(&self) -> bool {
        self.machine.annotation(annotation::DESTINATION).is_some()
    }

    pub fn our_vm(&self) -> Option<&VirtualMachine> {
        let vm = self.believed_infra()?.vm.as_deref();
        vm.filter(|vm| owns(&self.machine, *vm))
    }

    pub fn our_vmi(&self) -> Option<&VirtualMachineInstance> {
        let vmi = self.believed_infra()?.vmi.as_deref();
        vmi.filter(|vmi| owns(&self.machine, *vmi))
    }

    fn believed_infra(&self) -> Option<&Infra> {
        let infra = self.infra.as_ref().ok()?;
        (!infra.placement.is_proven_elsewhere(self.machine.as_ref())).then_some(infra)
    }

    /// Whether nothing is known of the VM: its infra cluster does not answer, or the credentials lead to another.
    pub fn is_unreachable(&self) -> bool {
        let is_elsewhere = |infra: &Infra| infra.placement.elsewhere(self.machine.as_ref()).is_some();
        self.our_vm().is_none() && self.infra.as_ref().map_or(true, is_elsewhere)
    }

    /// `None` while there is no instance.
    pub fn guest(&self) -> Option<Guest> {
        let cluster = self.parent.as_ref().map(|parent| &parent.spec);
        Some(Guest::of(
            self.machine.as_ref(),
            &self.machine.spec,
            cluster,
            self.our_vm()?,
            self.our_vmi()?,
        ))
    }

    /// The guest's, or the one that it will have.
    pub fn hostname(&self) -> Option<&str> {
        self.our_vmi()
            .map(VirtualMachineInstance::hostname)
            .or(self.our_vm().map(VirtualMachine::hostname))
    }
}

pub fn owns(machine: &KubevirtMachine, object: &impl Meta) -> bool {
    object.label(label::MACHINE_NAME) == Some(machine.name())
        && object.label(label::MACHINE_NAMESPACE) == Some(machine.ns())
}

pub fn waiting_for_cluster() -> Verdict {
    let message = "Waiting for the Cluster's infrastructure; see its KubevirtCluster";
    Verdict::waiting(Reason::WaitingForClusterInfrastructure, message)
}
