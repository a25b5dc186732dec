//! What a user is told when a VM cannot run.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::kubevirt::REGISTRY;
use capkv_lab::network;
use capkv_lab::process::run;
use capkv_lab::wait::eventually;
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use crate::fixtures::*;

capkv_lab::tests![
    each_obstacle_is_named,
    a_full_quota_is_named_and_the_vm_starts_once_it_is_lifted,
    passt_starts_or_its_need_for_files_is_named,
    a_lost_host_is_named_while_it_holds_up_a_deletion,
    the_doctor_notices_that_kubevirt_is_down,
];

async fn each_obstacle_is_named() -> Result<()> {
    with_cluster(async |cluster| {
        let sound = cluster.worker_of("lb", &IDLE).await?;
        let faults = [
            (
                "image",
                "/volumes/0/containerDisk/image",
                json!("localhost/lab/misspelt:1"),
                "VMNotReady",
                "misspelt",
            ),
            (
                "size",
                "/domain/memory/guest",
                json!("4Ti"),
                "Unschedulable",
                "Insufficient memory",
            ),
            (
                "claim",
                "/volumes/0",
                json!({ "name": "root", "persistentVolumeClaim": { "claimName": "absent" } }),
                "VMNotReady",
                "absent",
            ),
            // KubeVirt accepts this, and libvirt does not.
            (
                "libvirt",
                "/domain/cpu",
                json!({ "features": [{ "name": "misspelt", "policy": "disable" }] }),
                "VMNotReady",
                "feature: misspelt",
            ),
        ];
        for (machine, field, value, ..) in &faults {
            let mut spec = sound.clone();
            *instance(&mut spec)
                .pointer_mut(field)
                .expect("the flavor has this field") = value.clone();
            cluster.add_machine(machine, &spec, "").await?;
        }
        let absent = format!("{REGISTRY}/lab/misspelt:1");
        let variables = [
            ("NODE_VM_IMAGE_TEMPLATE", absent.as_str()),
            IDLE[1],
            ("ROOT_VOLUME_SIZE", "64Mi"),
        ];
        cluster
            .add_machine(
                "import",
                &cluster.worker_of("persistent-storage", &variables).await?,
                "",
            )
            .await?;

        for (machine, _, _, reason, words) in faults {
            let told = cluster.until_told(machine, reason, words).await?;
            println!("{machine}: {}", condition(&told, "Ready")["message"]);
            ensure!(!cluster.is_marked_for_replacement(machine).await?);
        }
        cluster
            .until_told("import", "DVImagePullFailed", "import-root")
            .await
            .map(drop)
    })
    .await
}

async fn a_full_quota_is_named_and_the_vm_starts_once_it_is_lifted() -> Result<()> {
    with_cluster(async |cluster| {
        cluster
            .api
            .create(
                QUOTA,
                "tight",
                json!({ "spec": { "hard": { "requests.memory": "1Mi" } } }),
            )
            .await?;
        cluster
            .api
            .until(QUOTA, "tight", |quota| !quota["status"]["used"].is_null())
            .await?;
        cluster
            .add_machine("m", &cluster.worker_of("lb", &IDLE).await?, "")
            .await?;
        cluster
            .until_told("m", "VMNotReady", "exceeded quota: tight")
            .await?;
        cluster.api.delete(QUOTA, "tight").await?;
        cluster.until_ready("m").await.map(drop)
    })
    .await
}

async fn passt_starts_or_its_need_for_files_is_named() -> Result<()> {
    with_cluster(async |cluster| {
        cluster
            .add_machine("m", &cluster.worker_of("passt-kccm", &IDLE).await?, "")
            .await?;
        // The hosts' containers inherit this limit. passt needs a file for each TCP and UDP port.
        if getrlimit(Resource::Nofile)
            .maximum
            .is_some_and(|files| files < 2 * 65_536)
        {
            cluster
                .until_told("m", "VMNotReady", "limit of open files")
                .await
                .map(drop)
        } else {
            cluster.until_ready("m").await.map(drop)
        }
    })
    .await
}

async fn a_lost_host_is_named_while_it_holds_up_a_deletion() -> Result<()> {
    with_cluster(async |cluster| {
        cluster
            .add_on_spare_host(&["m"], &cluster.worker_of("lb", &IDLE).await?, "")
            .await?;
        let hosts = &cluster.plane.api;
        let host = text(&hosts.get(NODE, SPARE_HOST).await?["status"]["addresses"][0]["address"]).parse()?;
        network::disconnect(host).await?;
        let told = async {
            hosts.until(NODE, SPARE_HOST, |node| !is_ready(node)).await?;
            cluster.api.delete(MACHINE, "m").await?;
            let told = cluster.until_told("m", "Deleting", SPARE_HOST).await?;
            println!("{}", condition(&told, "Ready")["message"]);
            cluster.capkv(&format!("status {NAME}")).await
        }
        .await;
        network::reconnect(host).await?;
        let status = told?;
        let host_line = status
            .lines()
            .find(|line| line.contains(&format!("Host {SPARE_HOST}")));
        ensure!(host_line.is_some_and(|line| !line.contains(" Ready")), "{status}");
        hosts.until(NODE, SPARE_HOST, is_ready).await.map(drop)
    })
    .await
}

async fn the_doctor_notices_that_kubevirt_is_down() -> Result<()> {
    with_cluster(async |cluster| {
        let until_verdict = async |verdict: &str| {
            eventually(async || {
                let report = cluster.capkv("doctor").await?;
                let says = |line: &str| line.split_whitespace().take(2).eq([verdict, "kubevirt"]);
                ensure!(report.lines().any(says), "{report}");
                Ok(())
            })
            .await
        };
        let scale = async |deployments: &str, replicas: u8| {
            let arguments =
                format!("scale --namespace=kubevirt --replicas={replicas} deployments {deployments}");
            run(&mut cluster.plane.kubectl(&arguments)).await
        };
        until_verdict("passed").await?;
        // The operator would bring the others back.
        scale("virt-operator", 0).await?;
        cluster
            .plane
            .api
            .within("kubevirt")
            .until_none(&[POD], "kubevirt.io=virt-operator")
            .await?;
        scale("virt-api virt-controller", 0).await?;
        let noticed = until_verdict("FAILED").await;
        scale("virt-operator virt-api virt-controller", 1).await?;
        noticed.and(until_verdict("passed").await)
    })
    .await
}
