//! Control-plane machines that crash or are drained, with the idle guest. The tests play the control-plane provider.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::HOSTS;
use capkv_lab::process::run;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![
    a_crashed_member_stays_off_and_is_replaced,
    a_drain_replaces_members_one_at_a_time
];

/// Adds members whose VMs start on this host and whose Nodes are ready, and returns their VMIs.
async fn add_members(cluster: &Cluster<'_>, names: &[&str], host: &str) -> Result<Vec<Value>> {
    let mut spec = cluster.worker_of("lb", &IDLE).await?;
    instance(&mut spec)["nodeSelector"] = json!({ "kubernetes.io/hostname": host });
    for name in names {
        cluster.add_member(name, &spec).await?;
    }
    let mut instances = Vec::new();
    for name in names {
        instances.push(cluster.until_ready(name).await?);
        cluster.register(name).await?;
    }
    Ok(instances)
}

async fn until_serving(cluster: &Cluster<'_>, members: &[Value]) -> Result<()> {
    eventually(async || {
        let slices = cluster
            .api
            .list(SLICE, &format!("kubernetes.io/service-name={NAME}-lb"))
            .await?;
        let endpoints = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] == true);
        let found =
            std::collections::BTreeSet::from_iter(ready.map(|endpoint| text(&endpoint["addresses"][0])));
        ensure!(
            found == members.iter().map(address).collect(),
            "the API Service leads to {found:?}"
        );
        Ok(())
    })
    .await
}

async fn a_crashed_member_stays_off_and_is_replaced() -> Result<()> {
    with_cluster(async |cluster| {
        let members = add_members(cluster, &["crash-a", "crash-b", "crash-c"], SPARE_HOST).await?;
        until_serving(cluster, &members).await?;
        let vm = cluster.api.get(VM, "crash-a").await?;
        ensure!(
            vm["spec"]["runStrategy"] == "Manual" && condition(&vm, "RestartRequired").is_null(),
            "{vm}"
        );
        ensure!(
            uid(&cluster.api.get(VMI, "crash-a").await?) == uid(&members[0]),
            "the VM was restarted"
        );

        cluster
            .in_launcher(
                &members[0],
                "kill -KILL $(cat /run/libvirt/qemu/run/*_crash-a.pid)",
            )
            .await?;
        cluster
            .until_told("crash-a", "DiskLost", "replaces its Machine")
            .await?;
        ensure!(cluster.is_marked_for_replacement("crash-a").await?);
        cluster
            .api
            .until(VM, "crash-a", |vm| vm["status"]["printableStatus"] == "Stopped")
            .await?;
        until_serving(cluster, &members[1..]).await?;

        // Not even by hand, and with the selector as wide as it is while the provider is down.
        cluster.virtctl("start", VM, "crash-a").await?;
        let blank = cluster
            .api
            .until(VMI, "crash-a", |vmi| {
                uid(vmi) != uid(&members[0]) && is_ready(vmi)
            })
            .await?;
        let selected = cluster
            .api
            .list(POD, "cluster.x-k8s.io/role=control-plane")
            .await?;
        ensure!(
            selected
                .iter()
                .all(|pod| pod["metadata"]["labels"]["kubevirt.io/created-by"] != uid(&blank))
        );
        cluster.until_told("crash-a", "DiskLost", "").await?;
        until_serving(cluster, &members[1..]).await
    })
    .await
}

async fn a_drain_replaces_members_one_at_a_time() -> Result<()> {
    with_cluster(async |cluster| {
        let mut leaving = add_members(cluster, &["drain-a", "drain-b"], SPARE_HOST).await?;
        let mut staying = add_members(cluster, &["drain-c"], HOSTS[0]).await?;
        let forecast = cluster.capkv(&format!("status --host {SPARE_HOST}")).await?;
        ensure!(
            forecast.matches("has no MachineHealthCheck").count() == 2,
            "{forecast}"
        );

        let replace_each = async {
            while !leaving.is_empty() {
                let marked = eventually(async || {
                    let mut marked = Vec::new();
                    for (index, vmi) in leaving.iter().enumerate() {
                        cluster
                            .api
                            .until(KV_MACHINE, name(vmi), |machine| {
                                !condition(machine, EVACUATED).is_null()
                            })
                            .await?;
                        marked.extend(
                            cluster
                                .is_marked_for_replacement(name(vmi))
                                .await?
                                .then_some(index),
                        );
                    }
                    marked.first().context("none is marked")?;
                    Ok(marked)
                })
                .await?;
                ensure!(marked.len() == 1, "two members are marked at once");
                for vmi in &leaving {
                    let now = cluster.api.get(VMI, name(vmi)).await?;
                    ensure!(
                        uid(&now) == uid(vmi) && is_ready(&now),
                        "{} was stopped",
                        name(vmi)
                    );
                }
                // With no control-plane provider, Cluster API wants as many members as there are. So the new one comes first.
                let old = leaving.remove(marked[0]);
                staying.extend(add_members(cluster, &[&format!("{}-next", name(&old))], HOSTS[0]).await?);
                run(&mut cluster.plane.kubectl(&format!(
                    "delete -n {} machine {}",
                    cluster.api.namespace,
                    name(&old)
                )))
                .await?;
            }
            Ok(())
        };
        tokio::try_join!(cluster.drain(), replace_each)?;
        until_serving(cluster, &staying).await
    })
    .await
}
