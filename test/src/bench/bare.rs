//! The least that any program would have to do: the same writes, each as soon as it is due.

use anyhow::Result;
use serde_json::{Value, json};

use super::stage::{AT_ONCE, Stage, WORK, administrator, once_each, readiness};
use crate::api::{Api, encode, ingress, is_ready, name, text};
use crate::kinds::*;
use crate::stand_in::Task;

const SERVICE_NAME: &str = "tenant-service";

pub fn provider(stage: &Stage) -> Result<Vec<Task>> {
    let (api, nodes) = (administrator(&stage.management, WORK)?, administrator(&stage.tenant, "")?);
    let (creating, finishing) = (api.clone(), api.clone());
    Ok(vec![
        once_each(&api, KV_MACHINE, |_| true, AT_ONCE, move |it| create_vm(creating.clone(), it)),
        once_each(&api, VMI, is_ready, AT_ONCE, move |it| {
            finish_machine(finishing.clone(), nodes.clone(), it)
        }),
    ])
}

async fn create_vm(api: Api, machine: Value) -> Result<()> {
    let name = name(&machine);
    api.patch(KV_MACHINE, name, json!({ "metadata": { "finalizers": ["bench.test/bare"] } })).await?;
    api.create(
        SECRET,
        &format!("{name}-userdata"),
        json!({ "data": { "userdata": encode(super::machines::user_data()) } }),
    )
    .await?;
    api.create(VM, name, machine["spec"]["virtualMachineTemplate"].clone()).await?;
    api.patch_status(KV_MACHINE, name, readiness(false)).await.map(drop)
}

async fn finish_machine(api: Api, nodes: Api, vmi: Value) -> Result<()> {
    let (name, mut status) = (name(&vmi), readiness(true));
    let identity = json!({ "spec": { "providerID": format!("kubevirt://{name}") } });
    api.patch(KV_MACHINE, name, identity.clone()).await?;
    status["initialization"] = json!({ "provisioned": true });
    api.patch_status(KV_MACHINE, name, status).await?;
    nodes.patch(NODE, name, identity).await.map(drop)
}

pub fn ccm(stage: &Stage) -> Result<Vec<Task>> {
    let clients = (administrator(&stage.tenant, "default")?, administrator(&stage.management, WORK)?);
    let ((tenant, infra), publishing) = (clients.clone(), clients.0.clone());
    let is_wanted = |it: &Value| it["spec"]["type"] == "LoadBalancer";
    Ok(vec![
        once_each(&tenant, SERVICE, is_wanted, AT_ONCE, move |it| create_mirror(clients.clone(), it)),
        once_each(
            &infra,
            SERVICE,
            |it| !ingress(it).is_empty(),
            AT_ONCE,
            move |it| publish(publishing.clone(), it),
        ),
    ])
}

async fn create_mirror((tenant, infra): (Api, Api), service: Value) -> Result<()> {
    let (name, node_port) = (name(&service), &service["spec"]["ports"][0]["nodePort"]);
    tenant.patch(SERVICE, name, json!({ "metadata": { "finalizers": ["bench.test/bare"] } })).await?;
    let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": 80, "targetPort": node_port }] });
    infra
        .create(SERVICE, name, json!({ "metadata": { "labels": { SERVICE_NAME: name } }, "spec": spec }))
        .await?;
    let endpoints = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(|ip| json!({ "addresses": [ip] }));
    let slice = json!({ "addressType": "IPv4", "ports": [{ "port": node_port }], "endpoints": endpoints });
    infra.create(SLICE, name, slice).await.map(drop)
}

async fn publish(tenant: Api, mirror: Value) -> Result<()> {
    tenant
        .patch_status(SERVICE, text(&mirror["metadata"]["labels"][SERVICE_NAME]), mirror["status"].clone())
        .await
        .map(drop)
}
