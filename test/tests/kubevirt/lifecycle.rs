//! Stops, crashes, drains and disks, with the idle guest.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::{HOSTS, REGISTRY, uses_kvm};
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::fixtures::*;

capkv_lab::tests![
    kvm_is_used_only_on_request,
    a_stop_a_pause_and_a_crash_are_reported_and_waited_out,
    a_persistent_root_disk_outlives_a_restart_and_goes_with_its_machine,
    a_vm_that_cannot_migrate_holds_a_drain_until_its_deadline,
    four_vms_migrate_through_kubevirts_queue,
];

async fn until_boot(cluster: &Cluster<'_>, vmi: &Value, number: u8) -> Result<()> {
    eventually(async || {
        let console = cluster.console(vmi).await?;
        ensure!(
            console.contains(&format!("boot {number}")),
            "the console shows {console:?}"
        );
        Ok(())
    })
    .await
}

async fn until_restarted(cluster: &Cluster<'_>, old: &Value) -> Result<Value> {
    cluster
        .api
        .until(VMI, name(old), |new| uid(new) != uid(old) && is_ready(new))
        .await?;
    cluster.until_ready(name(old)).await
}

async fn kvm_is_used_only_on_request() -> Result<()> {
    with_cluster(async |cluster| {
        cluster
            .add_machine("m", &cluster.worker_of("lb", &IDLE).await?, "")
            .await?;
        let domain = cluster
            .in_launcher(&cluster.until_ready("m").await?, "virsh dumpxml 1")
            .await?;
        let kind = if uses_kvm() { "kvm" } else { "qemu" };
        ensure!(domain.contains(&format!("<domain type='{kind}'")), "{domain}");
        // Every process of the lab is listed here, privileged ones too, each with its own root.
        let processes = std::fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
        let is_in_a_host = |process: &std::path::PathBuf| !process.join("root/run/lab").exists();
        let devices: Vec<_> = processes
            .filter(is_in_a_host)
            .map(|process| process.join("root/dev"))
            .filter(|devices| devices.exists())
            .collect();
        ensure!(
            devices.len() > 20,
            "only {} processes were found in the hosts",
            devices.len()
        );
        ensure!(devices.iter().any(|folder| folder.join("kvm").exists()) == uses_kvm());
        Ok(())
    })
    .await
}

async fn a_stop_a_pause_and_a_crash_are_reported_and_waited_out() -> Result<()> {
    with_cluster(async |cluster| {
        cluster
            .add_machine("m", &cluster.worker_of("lb", &IDLE).await?, "")
            .await?;
        let first = cluster.until_ready("m").await?;
        let vm = cluster.api.get(VM, "m").await?;
        until_boot(cluster, &first, 1).await?;

        cluster.virtctl("pause", VMI, "m").await?;
        cluster.until_told("m", "VMNotReady", "Paused").await?;
        cluster.virtctl("unpause", VMI, "m").await?;
        ensure!(
            uid(&cluster.until_ready("m").await?) == uid(&first),
            "a pause restarted the VM"
        );

        cluster.virtctl("stop", VM, "m").await?;
        cluster.until_told("m", "VMNotReady", "Stopped").await?;
        cluster.virtctl("start", VM, "m").await?;
        let second = until_restarted(cluster, &first).await?;
        // A container disk has lost what the first boot wrote.
        until_boot(cluster, &second, 1).await?;

        cluster
            .in_launcher(&second, "kill -KILL $(cat /run/libvirt/qemu/run/*_m.pid)")
            .await?;
        let third = until_restarted(cluster, &second).await?;
        let has_address = |machine: &Value| {
            items(&machine["status"]["addresses"])
                .iter()
                .any(|entry| entry["address"] == address(&third))
        };
        cluster.api.until(KV_MACHINE, "m", has_address).await?;
        ensure!(
            uid(&cluster.api.get(VM, "m").await?) == uid(&vm),
            "the VM was made anew"
        );
        ensure!(!cluster.is_marked_for_replacement("m").await?);
        Ok(())
    })
    .await
}

async fn a_persistent_root_disk_outlives_a_restart_and_goes_with_its_machine() -> Result<()> {
    with_cluster(async |cluster| {
        let image = format!("{REGISTRY}/lab/idle:1");
        let variables = [
            ("NODE_VM_IMAGE_TEMPLATE", image.as_str()),
            IDLE[1],
            ("ROOT_VOLUME_SIZE", "64Mi"),
        ];
        cluster
            .add_machine(
                "m",
                &cluster.worker_of("persistent-storage", &variables).await?,
                "",
            )
            .await?;
        cluster.until_told("m", "DVNotReady", "m-root").await?;
        let first = cluster.until_ready("m").await?;
        ensure!(cluster.api.get(DATA_VOLUME, "m-root").await?["status"]["phase"] == "Succeeded");
        until_boot(cluster, &first, 1).await?;

        cluster.virtctl("restart", VM, "m").await?;
        until_boot(cluster, &until_restarted(cluster, &first).await?, 2).await
    })
    .await
}

async fn a_vm_that_cannot_migrate_holds_a_drain_until_its_deadline() -> Result<()> {
    with_cluster(async |cluster| {
        let spec = cluster.worker_of("lb", &IDLE).await?;
        let vmi = cluster
            .add_on_spare_host(&["bridged"], &spec, "")
            .await?
            .remove(0);
        cluster.register("bridged").await?;
        cluster
            .api
            .until_condition(
                KV_MACHINE,
                "bridged",
                "VMLiveMigratable",
                "InterfaceNotLiveMigratable",
            )
            .await?;
        cluster
            .limit_evacuations(json!({ "drainTimeoutSeconds": 30 }))
            .await?;

        let asks_for_replacement = async {
            cluster
                .api
                .until_condition(KV_MACHINE, "bridged", EVACUATED, "WaitingForReplacement")
                .await?;
            eventually(async || {
                ensure!(cluster.is_marked_for_replacement("bridged").await?);
                Ok(())
            })
            .await?;
            let waiting = cluster.api.get(VMI, "bridged").await?;
            ensure!(
                uid(&waiting) == uid(&vmi) && is_ready(&waiting),
                "the drain ended the VM at once"
            );
            Ok(())
        };
        // No health check replaces it, so the deadline does.
        tokio::try_join!(cluster.drain(), asks_for_replacement)?;
        ensure!(until_restarted(cluster, &vmi).await?["status"]["nodeName"] == HOSTS[0]);
        ensure!(cluster.api.list(MIGRATION, "").await?.is_empty());
        Ok(())
    })
    .await
}

async fn four_vms_migrate_through_kubevirts_queue() -> Result<()> {
    with_cluster(async |cluster| {
        let mut spec = cluster.worker_of("lb", &IDLE).await?;
        bind(&mut spec, "masquerade");
        let instances = cluster
            .add_on_spare_host(&["a", "b", "c", "d"], &spec, "")
            .await?;
        cluster.drain().await?;
        for vmi in &instances {
            let moved = cluster.until_ready(name(vmi)).await?;
            ensure!(
                uid(&moved) == uid(vmi) && moved["status"]["nodeName"] == HOSTS[0],
                "{} did not migrate",
                name(vmi)
            );
            ensure!(!cluster.is_marked_for_replacement(name(vmi)).await?);
        }
        ensure!(
            cluster.api.list(MIGRATION, "").await?.len() <= instances.len(),
            "a VM migrated twice"
        );
        Ok(())
    })
    .await
}
