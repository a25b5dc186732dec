//! Attaches volumes to Nodes, and detaches them.

use std::time::Duration;

use capkv_api::meta::Meta;
use capkv_api::names::is_object_name;
use serde_json::json;
use tokio::time::Instant;
use tonic::Status;

use super::errors::not_found;
use super::hotplug::{Change, Disk};
use super::infra::Infra;
use super::kinds::{DataVolume, VirtualMachineInstance};
use super::plugging::{Machine, Removal, Wish};
use super::state::Call;
use super::unanswered::Request;
use super::wait::{Attempt, until};
use crate::protocol::{Attached, Attachment, Detachment, Empty};
use crate::volume::{self, Access, Attributes, key};

/// KubeVirt refuses a request that meets another change of the VM as it does a wrong one. So each is tried again,
/// but not for so long that the tenant waits minutes for the words.
const TIME_TO_BE_ACCEPTED: Duration = Duration::from_secs(20);

pub async fn attach(call: Call, request: Attachment) -> Result<Attached, Status> {
    let (infra, name) = call.settings.locate(&request.volume)?;
    let (vm_name, access) = (vm_of(&request.node)?, Access::of(request.usage.as_ref())?);
    volume::refuse_nfs(&request.context)?;
    let (call, request, access) = (&call, &request, &access);
    let (handle, asked) = (&infra.handle(name), &Request::Attach(vm_name.into()));

    let ask = |_| async move {
        let _lock = call.state.volumes.lock(handle, call.deadline).await?;
        call.state.unanswered.require_none_but(handle, asked)?;
        let (volume, users) = tokio::try_join!(infra.volume(name), infra.users())?;
        if volume.is_deleting() {
            return Err(not_found("volume", name));
        }
        let wish = Wish {
            volume: name,
            is_multi_node: access.is_multi_node && volume.is_multi_node(),
            is_read_only: request.is_read_only,
        };
        let (machine, disk) = (users.machine(vm_name), disk(&request.context, &volume, wish)?);
        let serial = disk.serial.clone();
        if machine.may_attach(wish, &users, &infra.tenant)?
            && let Some(vm) = machine.vm
        {
            let addition = call.state.hotplugs.submit(infra, vm, Change::Add(disk));
            call.state.unanswered.record(handle, asked, addition.await)?;
        }
        Ok(serial)
    };
    let serial = until(call.deadline.min(Instant::now() + TIME_TO_BE_ACCEPTED), ask).await?;
    let attached = until(call.deadline, |attempt| {
        look_at(infra, vm_name, attempt, |machine| machine.require_attached(name))
    });
    if let Err(status) = attached.await {
        return Err(with_cause(infra, name, status).await);
    }
    tracing::info!(volume = request.volume, vm = vm_name, "attached");
    let lacks_serial = volume::value(&request.context, key::SERIAL).is_none();
    Ok(Attached {
        context: lacks_serial
            .then(|| (key::SERIAL.into(), serial))
            .into_iter()
            .collect(),
    })
}

pub async fn detach(call: Call, request: Detachment) -> Result<Empty, Status> {
    let (infra, name) = call.settings.locate(&request.volume)?;
    let vm_name = vm_of(&request.node)?;
    // This refuses another's volume. One that has been deleted under its VM is known only by its name.
    infra.find_volume(name).await?;
    if !infra.tenant.is_volume_name(name) || !is_object_name(vm_name) {
        return Ok(Empty {});
    }
    let (call, handle, asked) = (&call, &infra.handle(name), &Request::Detach(vm_name.into()));

    let ask = |_| async move {
        let _lock = call.state.volumes.lock(handle, call.deadline).await?;
        call.state.unanswered.require_none_but(handle, asked)?;
        let (vm, instance) = (infra.vms.get(vm_name).await?, infra.instances.get(vm_name).await?);
        let machine = Machine {
            name: vm_name,
            vm: vm.as_ref(),
            instance: instance.as_ref(),
        };
        let removal = async |removal| match (removal, &vm) {
            (Removal::FromVm, Some(vm)) => {
                call.state
                    .hotplugs
                    .submit(infra, vm, Change::Remove(name.into()))
                    .await
            }
            _ => {
                let (key, body) = (infra.instances.key(vm_name), json!({ "name": name }));
                infra
                    .client
                    .ask_kubevirt::<VirtualMachineInstance>(&key, "removevolume", &body)
                    .await
            }
        };
        match machine.removal(name, &infra.tenant)? {
            Some(needed) => call.state.unanswered.record(handle, asked, removal(needed).await),
            None => Ok(()),
        }
    };
    until(call.deadline.min(Instant::now() + TIME_TO_BE_ACCEPTED), ask).await?;
    until(call.deadline, |attempt| {
        look_at(infra, vm_name, attempt, |machine| machine.require_detached(name))
    })
    .await?;
    tracing::info!(volume = request.volume, vm = vm_name, "detached");
    Ok(Empty {})
}

/// The namespace before it may be the management cluster's, so it says nothing.
fn vm_of(node: &str) -> Result<&str, Status> {
    volume::required("node ID", node.rsplit('/').next().unwrap_or_default())
}

async fn look_at(
    infra: &Infra,
    name: &str,
    attempt: Attempt,
    check: impl Fn(Machine) -> Result<(), Status>,
) -> Result<(), Status> {
    let vm = infra.vms.follow(&attempt, name).await?;
    let instance = infra.instances.follow(&attempt, name).await?;
    check(Machine {
        name,
        vm: vm.as_deref(),
        instance: instance.as_deref(),
    })
}

/// A DataVolume that was restored from a backup has a new UID, so the context's serial comes first.
fn disk(context: &Attributes, volume: &DataVolume, wish: Wish) -> Result<Disk, Status> {
    let serial = volume::value(context, key::SERIAL).unwrap_or(volume.unique_id());
    // QEMU refuses a longer one, and the VM would then not start again.
    if serial.len() > 36
        || !serial
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "_.+-".contains(letter))
    {
        return Err(Status::invalid_argument(
            "A serial has up to 36 letters, digits and signs of _.+-",
        ));
    }
    Ok(Disk {
        volume: wish.volume.into(),
        serial: serial.into(),
        bus: volume::bus(context)?.into(),
        is_read_only: wish.is_read_only,
        is_shared: wish.is_multi_node,
    })
}

/// A class that waits for a consumer provisions only now, and only the DataVolume says why it cannot.
async fn with_cause(infra: &Infra, name: &str, status: Status) -> Status {
    match infra.volume(name).await {
        Ok(volume) if volume.phase() != "Succeeded" => Status::new(
            status.code(),
            format!("{}. Its DataVolume says: {}", status.message(), volume.progress()),
        ),
        _ => status,
    }
}
