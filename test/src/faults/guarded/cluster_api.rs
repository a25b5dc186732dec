//! Plays Cluster API and the guests of the guarded cluster. It replaces whatever is marked, at once and with no
//! check of its own, so that only the provider's care keeps the guarantees.

use anyhow::Result;
use serde_json::{Value, json};

use super::super::stage::{FAR, Side, Stage, failure_domains};
use super::world::{World, address, find, is_marked};
use super::{Guest, Harm, NAME, Phase, Role, State};
use crate::api::{CLUSTER_NAME, condition, encode, is_deleting, is_ready, merged, name, owned_by, uid};
use crate::kinds::*;
use crate::stand_in::cluster_api::{is_provisioned, machine_spec, part_of, reference};
use crate::vm_specs;

pub const FINALIZER: &str = "machine.cluster.x-k8s.io";
const HOST_LABEL: &str = "kubernetes.io/hostname";

pub async fn step(stage: &Stage, state: &mut State, world: &World) -> Result<()> {
    if state.phase == Phase::Deleting {
        return finish_deletion(stage, state, world).await;
    }
    if !tend_cluster(stage, world).await? {
        return Ok(());
    }
    scale(state);
    let is_founded = state.guests.values().any(|guest| guest.joined.is_some());
    for (name, guest) in &mut state.guests {
        advance(world, name, guest, is_founded);
    }
    report_to_tenant(stage, state, world).await?;
    for (name, guest) in state.guests.clone() {
        if !guest.is_leaving {
            tend_machine(stage, world, &name, &guest).await?;
        } else if remove(stage, world, &name, &guest).await? {
            state.guests.remove(&name);
        }
    }
    Ok(())
}

/// Returns whether it is ready for machines.
async fn tend_cluster(stage: &Stage, world: &World) -> Result<bool> {
    let api = stage.api(Side::Management);
    if world.cluster.is_null() {
        api.create(
            CLUSTER,
            NAME,
            json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, NAME) } }),
        )
        .await?;
    } else if world.kubevirt_cluster.is_null() {
        let spec = json!({
            "infraClusterSecretRef": { "name": "infra" },
            "evacuation": { "drainTimeoutSeconds": 0 },
            "failureDomains": failure_domains(),
        });
        api.create(
            KV_CLUSTER,
            NAME,
            json!({ "metadata": part_of(&world.cluster), "spec": spec }),
        )
        .await?;
    } else if world.kubevirt_cluster["metadata"]["ownerReferences"].is_null() {
        api.patch(KV_CLUSTER, NAME, json!({ "metadata": part_of(&world.cluster) }))
            .await?;
    } else if world.cluster["status"].is_null() && is_provisioned(&world.kubevirt_cluster) {
        let status = json!({
            "initialization": { "infrastructureProvisioned": true, "controlPlaneInitialized": true },
            "controlPlane": { "desiredReplicas": Role::Member.desired() },
            "workers": { "desiredReplicas": Role::Worker.desired() },
        });
        api.patch_status(CLUSTER, NAME, status).await?;
    }
    Ok(!world.cluster["status"].is_null())
}

/// Adds a machine to each role that lacks one, once those that it has have joined.
fn scale(state: &mut State) {
    for role in [Role::Member, Role::Worker] {
        let present: Vec<_> = state.guests.values().filter(|guest| guest.role == role).collect();
        let is_founded = state.guests.values().any(|guest| guest.joined.is_some());
        let is_due =
            present.iter().all(|guest| guest.joined.is_some()) && (role == Role::Member || is_founded);
        if present.len() < role.desired() && is_due {
            let guest = Guest {
                role,
                is_persistent: role == Role::Member && state.made % 2 == 1,
                is_far: role == Role::Member && is_founded && !present.iter().any(|guest| guest.is_far),
                joined: None,
                harm: None,
                is_left_out: false,
                is_leaving: false,
                has_left_etcd: false,
            };
            state.guests.insert(format!("{NAME}-{}", state.made), guest);
            state.made += 1;
        }
    }
}

/// A first member joins once it can reach itself. Any other stays silent until the API address has left it out,
/// and a leaving one answers until then.
fn advance(world: &World, name: &str, guest: &mut Guest, is_founded: bool) {
    let (vmi, is_backend) = (find(&world.vmis, name), world.is_backend(name));
    let has_booted = is_ready(vmi) && is_ready(find(&world.kubevirt_machines, name));
    let is_for_health_check = guest.harm == Some(Harm::HostLost)
        || (guest.harm == Some(Harm::Crashed) && guest.role == Role::Worker);
    if guest.joined.is_none() {
        let may_join = guest.role == Role::Worker || guest.is_left_out || (!is_founded && is_backend);
        guest.is_left_out = has_booted && is_founded && !is_backend && !may_join;
        guest.joined = (has_booted && may_join).then(|| uid(vmi).to_owned());
    } else if !guest.is_leaving {
        guest.is_leaving = is_for_health_check || is_marked(find(&world.machines, name));
    } else if is_deleting(find(&world.machines, name)) && !is_backend {
        // A member in another domain, or one that is down, is out before the provider has acted.
        (guest.has_left_etcd, guest.is_left_out) = (true, guest.is_left_out || world.works(name, guest));
    }
}

async fn report_to_tenant(stage: &Stage, state: &State, world: &World) -> Result<()> {
    let tenant = stage.api(Side::Tenant);
    let (nodes, default) = (tenant.within(""), tenant.within("default"));
    let mut endpoints = Vec::new();
    for (name, guest) in state.guests.iter().filter(|(_, guest)| guest.joined.is_some()) {
        let (works, node) = (world.works(name, guest), find(&world.nodes, name));
        if works && guest.role == Role::Member {
            endpoints.push(json!({ "addresses": [address(find(&world.vmis, name))] }));
        }
        let status =
            json!({ "conditions": [{ "type": "Ready", "status": if works { "True" } else { "Unknown" } }] });
        if node.is_null() && works {
            let (metadata, id) = (
                json!({ "labels": { CLUSTER_NAME: NAME } }),
                format!("kubevirt://{name}"),
            );
            nodes
                .create(
                    NODE,
                    name,
                    json!({ "metadata": metadata, "spec": { "providerID": id }, "status": status }),
                )
                .await?;
        } else if !node.is_null() && is_ready(node) != works {
            nodes.patch_status(NODE, name, status).await?;
        }
    }
    let labels = json!({ "kubernetes.io/service-name": "kubernetes" });
    let slice = json!({ "metadata": { "labels": labels }, "addressType": "IPv4", "endpoints": endpoints });
    default.ensure(SLICE, NAME, slice.clone()).await?;
    default.patch(SLICE, NAME, slice).await.map(drop)
}

async fn tend_machine(stage: &Stage, world: &World, name: &str, guest: &Guest) -> Result<()> {
    let api = stage.api(Side::Management);
    let (owner, machine) = (find(&world.machines, name), find(&world.kubevirt_machines, name));
    let mut labels = json!({ CLUSTER_NAME: NAME });
    if owner.is_null() {
        let host = json!({ "metadata": { "labels": { HOST_LABEL: name } } });
        stage.api(Side::Infra).within("").ensure(NODE, name, host).await?;
        api.ensure(
            SECRET,
            name,
            json!({ "data": { "value": encode("no word of how it joins") } }),
        )
        .await?;
        let mut spec = machine_spec(NAME, name, json!({ "dataSecretName": name }));
        if guest.is_far {
            spec["failureDomain"] = json!(FAR);
        }
        if guest.role == Role::Member {
            labels["cluster.x-k8s.io/control-plane"] = json!("");
        }
        let metadata = json!({ "labels": labels, "finalizers": [FINALIZER] });
        api.create(MACHINE, name, json!({ "metadata": metadata, "spec": spec }))
            .await?;
    } else if machine.is_null() {
        let metadata = json!({ "labels": labels, "ownerReferences": owned_by(owner) });
        api.create(
            KV_MACHINE,
            name,
            json!({ "metadata": metadata, "spec": kubevirt_machine_spec(name, guest) }),
        )
        .await?;
    } else if machine["metadata"]["ownerReferences"].is_null() {
        api.patch(
            KV_MACHINE,
            name,
            json!({ "metadata": { "ownerReferences": owned_by(owner) } }),
        )
        .await?;
    } else if guest.joined.is_some() && owner["status"]["nodeRef"].is_null() {
        let checked = json!({
            "type": "HealthCheckSucceeded", "status": "True", "reason": "Checked", "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        api.patch_status(
            MACHINE,
            name,
            json!({ "nodeRef": { "name": name }, "conditions": [checked] }),
        )
        .await?;
    }
    Ok(())
}

/// Members could migrate, but to another address.
fn kubevirt_machine_spec(name: &str, guest: &Guest) -> Value {
    let disk = if guest.is_persistent {
        vm_specs::data_volume("ReadWriteMany")
    } else {
        vm_specs::container_disk(vm_specs::NODE_IMAGE)
    };
    let binding = if guest.role == Role::Member {
        "passtBinding"
    } else {
        "bridge"
    };
    let instance = vm_specs::instance(json!({
        "evictionStrategy": "External",
        "nodeSelector": { HOST_LABEL: name },
        "networks": [{ "name": "default", "pod": {} }],
        "domain": { "devices": { "interfaces": [{ "name": "default", binding: {} }] } },
    }));
    json!({
        "virtualMachineBootstrapCheck": { "checkStrategy": "none" },
        "virtualMachineTemplate": { "spec": vm_specs::with([merged(disk, instance)]) },
    })
}

/// Takes the next step in deleting a Machine, and returns whether it has gone.
async fn remove(stage: &Stage, world: &World, name: &str, guest: &Guest) -> Result<bool> {
    let (api, hosts) = (stage.api(Side::Management), stage.api(Side::Infra).within(""));
    let (owner, machine) = (find(&world.machines, name), find(&world.kubevirt_machines, name));
    if owner.is_null() {
        hosts.delete(NODE, name).await?;
        stage.api(Side::Tenant).within("").delete(NODE, name).await?;
        return Ok(true);
    }
    if !is_deleting(owner) {
        api.delete(MACHINE, name).await?;
    } else if machine.is_null() {
        api.set_finalizer(MACHINE, owner, FINALIZER, false).await?;
    } else if !is_deleting(machine) && guest.has_left_etcd {
        api.delete(KV_MACHINE, name).await?;
    } else if guest.harm == Some(Harm::HostLost) && condition(machine, "Ready")["reason"] == "Deleting" {
        // As the condition advises.
        hosts.delete(NODE, name).await?;
    }
    Ok(false)
}

/// Once the provider has let everything go, does the garbage collector's part and wants the cluster again.
async fn finish_deletion(stage: &Stage, state: &mut State, world: &World) -> Result<()> {
    if !world.kubevirt_cluster.is_null() || !world.kubevirt_machines.is_empty() {
        return Ok(());
    }
    let (infra, nodes) = (stage.api(Side::Infra), stage.api(Side::Tenant).within(""));
    for slice in &world.slices {
        infra.delete(SLICE, name(slice)).await?;
    }
    for machine in state.guests.keys() {
        infra.within("").delete(NODE, machine).await?;
        nodes.delete(NODE, machine).await?;
    }
    *state = State {
        phase: Phase::Wanted,
        ..State::default()
    };
    Ok(())
}
