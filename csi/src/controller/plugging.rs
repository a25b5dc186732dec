//! Whether a volume may be plugged into a VM or taken out, and when that is done. No I/O.
//!
//! A plugged volume passes through a VM's requests and spec, then its instance's spec and status. It leaves them in
//! the same order, and the guest has it until it has left the last.

use capkv_api::meta::Meta;
use tonic::Status;

use super::errors::not_found;
use super::kinds::{
    InstanceSpec, VirtualMachine, VirtualMachineInstance, Volume, VolumeRequest, VolumeStatus,
};
use super::ownership::Tenant;

const MAX_DISKS: usize = 256;

/// The VMs and instances of a namespace.
#[derive(Debug, Default)]
pub struct Users {
    pub vms: Vec<VirtualMachine>,
    pub instances: Vec<VirtualMachineInstance>,
}

/// A VM and its instance.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub name: &'a str,
    pub vm: Option<&'a VirtualMachine>,
    pub instance: Option<&'a VirtualMachineInstance>,
}

/// What the tenant asks of an attachment.
#[derive(Clone, Copy, Debug)]
pub struct Wish<'a> {
    pub volume: &'a str,
    pub is_multi_node: bool,
    pub is_read_only: bool,
}

/// Which object a volume is to be taken out of.
#[derive(Debug, PartialEq)]
pub enum Removal {
    FromVm,
    /// Early versions of the Go driver plugged volumes into the instance alone.
    FromInstance,
}

impl Users {
    pub fn machine<'a>(&'a self, name: &'a str) -> Machine<'a> {
        Machine {
            name,
            vm: self.vms.iter().find(|vm| vm.name() == name),
            instance: self.instances.iter().find(|instance| instance.name() == name),
        }
    }

    /// Those that have the volume, or are about to.
    pub fn holders<'a>(&'a self, volume: &'a str) -> impl Iterator<Item = Machine<'a>> {
        let names = self
            .vms
            .iter()
            .map(Meta::name)
            .chain(self.instances.iter().map(Meta::name));
        names
            .map(|name| self.machine(name))
            .filter(|machine| machine.holds(volume))
    }
}

impl<'a> Machine<'a> {
    /// A stopped VM gets its volumes again when it starts.
    pub fn holds(self, volume: &str) -> bool {
        let is_in_vm = self.startable_vm().is_some_and(|vm| {
            entry(&vm.spec.template.spec, volume).is_some()
                || requests(vm).any(|request| request.add_volume_options.name == volume)
        });
        is_in_vm || self.guest_holds(volume)
    }

    pub fn guest_holds(self, volume: &str) -> bool {
        self.guest()
            .is_some_and(|guest| entry(&guest.spec, volume).is_some())
            || self.status_of(volume).is_some()
    }

    /// Returns whether the VM must still be asked for the volume.
    pub fn may_attach(self, wish: Wish, users: &Users, tenant: &Tenant) -> Result<bool, Status> {
        let Wish { volume, .. } = wish;
        let vm = self.startable_vm().ok_or_else(|| not_found("VM", self.name))?;
        tenant.require_vm(vm)?;
        let mut others = users.holders(volume).filter(|other| other.name != self.name);
        if let Some(other) = others.next().filter(|_| !wish.is_multi_node) {
            let is_ours = other.vm.is_some_and(|vm| tenant.require_vm(vm).is_ok());
            let holder = if is_ours { other.name } else { "another VM" };
            return Err(Status::failed_precondition(format!(
                "The volume is still attached to {holder}"
            )));
        }
        let spec = &vm.spec.template.spec;
        if self.is_asked_to_remove(volume) {
            return Err(Status::unavailable(
                "The volume is still being detached from this VM",
            ));
        }
        if let Some(entry) = entry(spec, volume) {
            require_plugged(entry, volume)?;
            let disk = spec.domain.devices.disks.iter().find(|disk| disk.name == volume);
            if disk.is_some_and(|disk| disk.disk.readonly != wish.is_read_only) {
                return Err(Status::already_exists(
                    "The volume is attached already, with another right to write",
                ));
            }
            return Ok(false);
        }
        if requests(vm).any(|request| request.add_volume_options.name == volume) {
            return Ok(false);
        }
        if spec.domain.devices.disable_hotplug {
            return Err(Status::failed_precondition(
                "The VM's template sets disableHotplug",
            ));
        }
        if spec.volumes.len() + requests(vm).count() >= MAX_DISKS {
            return Err(Status::resource_exhausted(format!(
                "The VM has its limit of {MAX_DISKS} disks"
            )));
        }
        Ok(true)
    }

    pub fn require_attached(self, volume: &str) -> Result<(), Status> {
        let vm = self.startable_vm().ok_or_else(|| not_found("VM", self.name))?;
        let is_running = |guest: &&VirtualMachineInstance| phase(guest) == "Running" && !guest.is_deleting();
        let Some(guest) = self.guest().filter(is_running) else {
            return Err(Status::unavailable(format!(
                "Waiting for the VM {} to run",
                self.name
            )));
        };
        let is_listed = [&vm.spec.template.spec, &guest.spec]
            .iter()
            .all(|spec| entry(spec, volume).is_some());
        match self.status_of(volume) {
            Some(status) if status.phase != "Ready" => Err(Status::unavailable(format!(
                "Waiting for KubeVirt to plug the volume in: {}: {}",
                status.phase, status.message
            ))),
            Some(_) if is_listed && self.is_settled(volume) => Ok(()),
            _ => Err(Status::unavailable("Waiting for KubeVirt to plug the volume in")),
        }
    }

    /// `None` if nothing is left to ask for.
    pub fn removal(self, volume: &str, tenant: &Tenant) -> Result<Option<Removal>, Status> {
        if !self.holds(volume) || self.is_asked_to_remove(volume) {
            return Ok(None);
        }
        match (self.vm, self.instance) {
            (Some(vm), _) => tenant.require_vm(vm)?,
            (None, instance) => instance
                .into_iter()
                .try_for_each(|instance| tenant.require_vm(instance))?,
        }
        if let Some(entry) = self
            .startable_vm()
            .and_then(|vm| entry(&vm.spec.template.spec, volume))
        {
            return require_plugged(entry, volume).map(|()| Some(Removal::FromVm));
        }
        if !self.is_settled(volume) {
            return Err(Status::unavailable(
                "Waiting for KubeVirt to act on the last change to the VM",
            ));
        }
        // An instance that is going takes the volume with it.
        let staying = self
            .guest()
            .filter(|guest| !guest.is_deleting() && self.vm.is_none_or(|vm| !vm.is_deleting()));
        match staying.and_then(|guest| entry(&guest.spec, volume)) {
            Some(entry) => require_plugged(entry, volume).map(|()| Some(Removal::FromInstance)),
            None => Ok(None),
        }
    }

    pub fn require_detached(self, volume: &str) -> Result<(), Status> {
        if !self.holds(volume) && self.is_settled(volume) {
            return Ok(());
        }
        let state = self.status_of(volume).map(|status| format!(": {}", status.phase));
        Err(Status::unavailable(format!(
            "Waiting for the VM {} to give the volume up{}",
            self.name,
            state.unwrap_or_default()
        )))
    }

    /// Whether KubeVirt has seen the VM as it is. Until then it may still change the instance by an earlier version.
    fn is_settled(self, volume: &str) -> bool {
        let Some(vm) = self.startable_vm() else {
            return true;
        };
        let seen = vm.status.as_ref().and_then(|status| status.desired_generation);
        let is_behind = self.guest().is_some() && seen.is_some() && seen < vm.metadata.generation;
        let is_asked_to_add = requests(vm).any(|request| request.add_volume_options.name == volume);
        !is_behind && !is_asked_to_add && !self.is_asked_to_remove(volume)
    }

    fn is_asked_to_remove(self, volume: &str) -> bool {
        let mut requests = self.startable_vm().into_iter().flat_map(requests);
        requests.any(|request| request.remove_volume_options.name == volume)
    }

    fn startable_vm(self) -> Option<&'a VirtualMachine> {
        self.vm.filter(|vm| !vm.is_deleting())
    }

    /// An instance that has ended keeps its status, and no disk.
    fn guest(self) -> Option<&'a VirtualMachineInstance> {
        self.instance
            .filter(|instance| !["Succeeded", "Failed"].contains(&phase(instance)))
    }

    fn status_of(self, volume: &str) -> Option<&'a VolumeStatus> {
        self.guest()?
            .status
            .as_ref()?
            .volume_status
            .iter()
            .find(|status| status.name == volume)
    }
}

fn phase(instance: &VirtualMachineInstance) -> &str {
    instance.status.as_ref().map_or("", |status| &status.phase)
}

fn requests(vm: &VirtualMachine) -> impl Iterator<Item = &VolumeRequest> {
    vm.status.iter().flat_map(|status| &status.volume_requests)
}

/// By its claim, since an operator may have given it any name.
fn entry<'a>(spec: &'a InstanceSpec, volume: &str) -> Option<&'a Volume> {
    spec.volumes.iter().find(|entry| entry.claim.name == volume)
}

fn require_plugged(entry: &Volume, volume: &str) -> Result<(), Status> {
    if entry.claim.hotpluggable && entry.name == volume {
        return Ok(());
    }
    Err(Status::failed_precondition(
        "Someone else has put the volume into the VM, and must take it out",
    ))
}

#[cfg(test)]
mod tests;
