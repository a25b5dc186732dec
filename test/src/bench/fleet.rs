//! One CCM for a thousand tenants, and one tenant beside bad neighbours.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::report::Column;
use super::stage::{Moments, PATIENCE, Stage, many, readiness, running};
use super::{machines, services};
use crate::api::{Api, CLUSTER_NAME, uid};
use crate::kinds::*;
use crate::management::PROVIDER_NAMESPACE;
use crate::network::next_port;
use crate::process::{Daemon, command};
use crate::stand_in::cluster_api::{is_provisioned, reference};
use crate::stand_in::tenants::{DEAD, HOSTILE, Tenants};
use crate::wait::within;
use crate::{sandbox, vm_specs};

const TENANTS: usize = 1000;
const NODES: usize = 3;
const STUCK_MACHINES: usize = 40;
const SAMPLES: usize = 15;

fn opted_in() -> Value {
    json!({ "labels": { "capk.cluster.x-k8s.io/cloud-controller": "fleet" } })
}

async fn start_fleet(stage: &Stage) -> Result<Daemon> {
    let kubeconfig = stage.account(PROVIDER_NAMESPACE, "capk-fleet").await?;
    let arguments = format!("--fleet --kubeconfig={kubeconfig} --secure-port=0");
    Daemon::start(
        &format!("fleet-{}", next_port()),
        &mut command(sandbox::built("capkv-ccm"), &arguments),
    )
}

pub async fn many_tenants(column: &mut Column<'_>) -> Result<()> {
    let (stage, tenants) = tokio::try_join!(Stage::start(), Tenants::start())?;
    let infra = stage.management.api.get(NAMESPACE, "kube-system").await?;
    many(TENANTS, async |index| {
        let api = stage.management.namespace(&format!("tenant-{index}")).await?;
        add_tenant(&api, &tenants, uid(&infra)).await
    })
    .await?;
    // The first process makes the mirrors, and hands back the leases.
    let mut first = start_fleet(&stage).await?;
    until_count(&first, "created an EndpointSlice").await?;
    stage.take_requests_until_quiet().await?;
    first.terminate().await?;

    let (fleet, start) = (start_fleet(&stage).await?, Instant::now());
    until_count(&fleet, " started ").await?;
    column.add(
        &format!("From a fleet's start until it serves {TENANTS} tenants"),
        start.elapsed().as_secs_f64(),
        "s",
    );
    let requests = stage.take_requests_until_quiet().await?.len();
    column.add(
        "… requests to the infra cluster for each",
        requests as f64 / TENANTS as f64,
        "",
    );
    let (memory, time) = fleet.usage()?;
    column.add("… CCM peak memory", memory, "MiB");
    column.add("… CCM CPU", time, "s");
    column.add(
        "… leases lost",
        fleet.log().matches("lost the lease").count() as f64,
        "",
    );
    Ok(())
}

async fn until_count(fleet: &Daemon, words: &str) -> Result<()> {
    within(PATIENCE, async || {
        let count = fleet.log().matches(words).count();
        ensure!(count >= TENANTS, "only {count} tenants have logged {words:?}");
        Ok(())
    })
    .await
}

/// With Nodes, their running instances, and one Service.
async fn add_tenant(api: &Api, tenants: &Tenants, infra_uid: &str) -> Result<()> {
    let service = json!({
        "metadata": { "namespace": "default", "name": "web", "uid": api.namespace },
        "spec": { "type": "LoadBalancer", "ports": [{ "port": 80, "protocol": "TCP", "nodePort": 30080 }] },
    });
    let mut objects = vec![("/api/v1/namespaces/default/services/web".into(), service)];
    for name in (0..NODES).map(|index| format!("worker-{index}")) {
        let labels = json!({ CLUSTER_NAME: "c", "cluster.x-k8s.io/role": "worker" });
        let spec = vm_specs::plain()["template"]["spec"].take();
        api.create(
            VMI,
            &name,
            json!({ "metadata": { "labels": labels }, "spec": spec, "status": running() }),
        )
        .await?;
        let identity = json!({ "providerID": format!("kubevirt://{name}") });
        let node = json!({ "metadata": { "name": name }, "spec": identity, "status": readiness(true) });
        objects.push((format!("/api/v1/nodes/{name}"), node));
    }
    api.create_secret("c-kubeconfig", "value", tenants.add(&api.namespace, objects))
        .await?;
    let placed = json!({ "annotations": { "capk.cluster.x-k8s.io/infra-cluster": infra_uid } });
    api.create(KV_CLUSTER, "c", json!({ "metadata": placed, "spec": {} }))
        .await?;
    let spec = json!({ "infrastructureRef": reference(KV_CLUSTER, "c") });
    api.create(CLUSTER, "c", json!({ "metadata": opted_in(), "spec": spec }))
        .await
        .map(drop)
}

pub async fn bad_neighbours(column: &mut Column<'_>) -> Result<()> {
    let (stage, tenants) = tokio::try_join!(Stage::start(), Tenants::start())?;
    let (api, (served, _watch)) = (&stage.api, services::prepare(&stage, NODES).await?);
    let (provisioned, _other_watch) = Moments::watch(api, KV_MACHINE, is_provisioned);
    let (provider, fleet) = (machines::capkv(&stage).await?, start_fleet(&stage).await?);
    stage.cluster("c", opted_in()).await?;
    services::time_one(&stage, &served, "first").await?;
    let mut measure = async |when: &str| {
        let (mut of_services, mut of_machines) = (Vec::new(), Vec::new());
        let names = || (0..SAMPLES).map(|index| format!("{}-{index}", &when[..4]));
        // Not in turn with the machines, since each new Node has every Service's slice written again.
        for name in names() {
            of_services.push(services::time_one(&stage, &served, &name).await?);
        }
        for name in names() {
            machines::add_owner(api, &name).await?;
            machines::add_machine(api, &name).await?;
            let start = Instant::now();
            of_machines.push((provisioned.of(&name).await? - start).saturating_sub(super::stage::BOOT_TIME));
        }
        for (what, times) in [("Service", of_services), ("machine, less its boot", of_machines)] {
            let slowest = times.iter().max().map_or(0.0, Duration::as_secs_f64);
            column.add_median(&format!("A new {what}, {when}"), times);
            column.add(&format!("… the slowest {what}, {when}"), slowest * 1000.0, "ms");
        }
        anyhow::Ok(())
    };
    measure("when all is quiet").await?;

    for name in [HOSTILE, DEAD] {
        stage.cluster(name, opted_in()).await?;
        let kubeconfig = json!({ "stringData": { "value": tenants.add(name, []) } });
        api.patch(SECRET, &format!("{name}-kubeconfig"), kubeconfig)
            .await?;
        machines::add_whole(api, name, name).await?;
        provisioned.of(name).await?;
    }
    let webhook = hang_creations(&stage, "stuck").await?;
    stage.cluster("stuck", json!({})).await?;
    many(STUCK_MACHINES, async |index| {
        machines::add_whole(api, "stuck", &format!("stuck-{index}")).await
    })
    .await?;
    let _held = webhook.accept().await?;
    measure("beside a hostile tenant, a dead one and VM creations that hang").await?;
    column.add("… provider peak memory then", provider.usage()?.0, "MiB");
    column.add("… CCM peak memory then", fleet.usage()?.0, "MiB");
    Ok(())
}

/// Has the API server ask a webhook that never answers about each VM of this cluster.
async fn hang_creations(stage: &Stage, cluster: &str) -> Result<TcpListener> {
    let webhook = TcpListener::bind((Ipv4Addr::LOCALHOST, next_port())).await?;
    let hanging = json!({
        "name": "hang.lab.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": { "url": format!("https://{}/", webhook.local_addr()?) },
        "objectSelector": { "matchLabels": { CLUSTER_NAME: cluster } },
        "rules": [{ "apiGroups": ["kubevirt.io"], "apiVersions": ["*"], "resources": ["virtualmachines"], "operations": ["CREATE"] }],
    });
    stage
        .management
        .api
        .create(VALIDATING_WEBHOOKS, "hang", json!({ "webhooks": [hanging] }))
        .await?;
    Ok(webhook)
}
