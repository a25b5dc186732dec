//! The least that any program would have to do: the same writes, each as soon as it is due.

use anyhow::Result;
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::stage::{AT_ONCE, Stage, WORK, once_each, readiness, unlimited};
use crate::api::{Api, encode, ingress, is_ready, name, text};
use crate::kinds::*;
use crate::stand_in::Task;

const SERVICE_NAME: &str = "tenant-service";

pub async fn provider(stage: &Stage) -> Result<DropGuard> {
    start(stage, make_machines).await
}

pub async fn ccm(stage: &Stage) -> Result<DropGuard> {
    start(stage, make_mirrors).await
}

/// Like the programs, it has a thread of its own and a ServiceAccount whose requests are logged.
async fn start(stage: &Stage, work: fn(Api, Api) -> Vec<Task>) -> Result<DropGuard> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let (management, tenant) = (
        unlimited(&stage.management, WORK).await?,
        unlimited(&stage.tenant, "default").await?,
    );
    let connect = |path: &str, namespace: &str| {
        let config = kube::Config::try_from(kube::config::Kubeconfig::read_from(path)?)?;
        anyhow::Ok(Api {
            client: config.try_into()?,
            namespace: namespace.into(),
        })
    };
    let tasks = {
        let _on_its_thread = runtime.enter();
        work(connect(&management, WORK)?, connect(&tenant, "default")?)
    };
    let stop = CancellationToken::new();
    let stopped = stop.clone().cancelled_owned();
    std::thread::spawn(move || {
        runtime.block_on(stopped);
        drop(tasks);
    });
    Ok(stop.drop_guard())
}

fn make_machines(api: Api, tenant: Api) -> Vec<Task> {
    let nodes = tenant.within("");
    let (creating, finishing) = (api.clone(), api.clone());
    vec![
        once_each(
            &api,
            KV_MACHINE,
            |_| true,
            AT_ONCE,
            move |machine| create_vm(creating.clone(), machine),
        ),
        once_each(&api, VMI, is_ready, AT_ONCE, move |vmi| {
            finish_machine(finishing.clone(), nodes.clone(), vmi)
        }),
    ]
}

async fn create_vm(api: Api, machine: Value) -> Result<()> {
    let name = name(&machine);
    api.patch(
        KV_MACHINE,
        name,
        json!({ "metadata": { "finalizers": ["bench.test/bare"] } }),
    )
    .await?;
    api.create(
        SECRET,
        &format!("{name}-userdata"),
        json!({ "data": { "userdata": encode(super::machines::user_data()) } }),
    )
    .await?;
    api.create(VM, name, machine["spec"]["virtualMachineTemplate"].clone())
        .await?;
    api.patch_status(KV_MACHINE, name, readiness(false))
        .await
        .map(drop)
}

async fn finish_machine(api: Api, nodes: Api, vmi: Value) -> Result<()> {
    let (name, mut status) = (name(&vmi), readiness(true));
    let identity = json!({ "spec": { "providerID": format!("kubevirt://{name}") } });
    api.patch(KV_MACHINE, name, identity.clone()).await?;
    status["initialization"] = json!({ "provisioned": true });
    api.patch_status(KV_MACHINE, name, status).await?;
    nodes.patch(NODE, name, identity).await.map(drop)
}

fn make_mirrors(infra: Api, tenant: Api) -> Vec<Task> {
    let (clients, publishing) = ((tenant.clone(), infra.clone()), tenant.clone());
    let is_wanted = |service: &Value| service["spec"]["type"] == "LoadBalancer";
    vec![
        once_each(&tenant, SERVICE, is_wanted, AT_ONCE, move |service| {
            create_mirror(clients.clone(), service)
        }),
        once_each(
            &infra,
            SERVICE,
            |mirror| !ingress(mirror).is_empty(),
            AT_ONCE,
            move |mirror| publish(publishing.clone(), mirror),
        ),
    ]
}

async fn create_mirror((tenant, infra): (Api, Api), service: Value) -> Result<()> {
    let (name, node_port) = (name(&service), &service["spec"]["ports"][0]["nodePort"]);
    tenant
        .patch(
            SERVICE,
            name,
            json!({ "metadata": { "finalizers": ["bench.test/bare"] } }),
        )
        .await?;
    let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": 80, "targetPort": node_port }] });
    infra
        .create(
            SERVICE,
            name,
            json!({ "metadata": { "labels": { SERVICE_NAME: name } }, "spec": spec }),
        )
        .await?;
    let endpoints = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(|ip| json!({ "addresses": [ip] }));
    let slice = json!({ "addressType": "IPv4", "ports": [{ "port": node_port }], "endpoints": endpoints });
    infra.create(SLICE, name, slice).await.map(drop)
}

async fn publish(tenant: Api, mirror: Value) -> Result<()> {
    tenant
        .patch_status(
            SERVICE,
            text(&mirror["metadata"]["labels"][SERVICE_NAME]),
            mirror["status"].clone(),
        )
        .await
        .map(drop)
}
