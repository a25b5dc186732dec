//! The CSI driver's controller with real hot-plug and the real CDI. The test plays the sidecars, and the guests are idle.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::csi::{Csi, Driver, EXT4, SMALL, Site, Volume, Wanted, assert_refused};
use capkv_lab::wait::eventually;
use futures::future::try_join_all;
use serde_json::Value;
use tonic::Code;

use crate::fixtures::*;

capkv_lab::tests![volumes_are_plugged_moved_and_deleted];

/// Whether the instance's QEMU has a disk with the volume's serial.
async fn has_disk(cluster: &Cluster<'_>, instance: &Value, volume: &Volume) -> Result<bool> {
    let domain = cluster
        .in_launcher(instance, "cat /run/libvirt/qemu/run/*.xml")
        .await?;
    Ok(domain.contains(&format!("<serial>{}</serial>", volume.context["serial"])))
}

/// Returns once the driver says so, which must not be before QEMU has the disks, or has given them up.
async fn plug(
    cluster: &Cluster<'_>,
    csi: &Csi,
    volumes: &[Volume],
    instance: &Value,
    is_wanted: bool,
) -> Result<()> {
    let changes = volumes.iter().map(async |volume| {
        eventually(async || match is_wanted {
            true => Ok(csi.attach(volume, name(instance), EXT4).await?),
            false => Ok(csi.detach(volume, name(instance)).await?),
        })
        .await?;
        ensure!(
            has_disk(cluster, instance, volume).await? == is_wanted,
            "{} was reported too soon",
            volume.id
        );
        Ok(())
    });
    try_join_all(changes).await.map(drop)
}

async fn volumes_are_plugged_moved_and_deleted() -> Result<()> {
    with_cluster(async |cluster| {
        let spec = cluster.worker_of("lb", &IDLE).await?;
        let instances = cluster.add_on_spare_host(&["first", "second"], &spec, "").await?;
        let (first, second) = (&instances[0], &instances[1]);
        let site = Site::new(cluster.plane, cluster.api.clone()).await?;
        let labels = format!("--infra-cluster-labels={CLUSTER_NAME}={NAME}");
        let Driver { csi, .. } = &site.controller(&labels, &[]).await?;

        let volumes = try_join_all(["pvc-a", "pvc-b", "pvc-c"].map(|name| csi.create(name, SMALL))).await?;
        plug(cluster, csi, &volumes, first, true).await?;
        let (moved, file) = (&volumes[..1], "/run/kubevirt/hotplug-disks/pvc-a.img");
        cluster
            .in_launcher(first, &format!("printf data | dd of={file} conv=notrunc,fsync"))
            .await?;
        assert_refused(
            csi.attach(&moved[0], "second", EXT4).await,
            Code::FailedPrecondition,
            "first",
        );
        assert_refused(
            csi.delete(&moved[0]).await,
            Code::FailedPrecondition,
            "still attached",
        );
        plug(cluster, csi, &volumes, first, false).await?;

        // With these rights it polls, and uses only the subresources.
        site.use_go_role().await?;
        let Driver { csi, .. } = &site.controller(&labels, &[]).await?;
        plug(cluster, csi, moved, second, true).await?;
        ensure!(cluster.in_launcher(second, &format!("head -c4 {file}")).await? == "data");
        plug(cluster, csi, moved, second, false).await?;

        let wrong = Wanted {
            parameters: &[("infraStorageClassName", "absent")],
            ..SMALL
        };
        assert_refused(
            csi.create("pvc-wrong", wrong).await,
            Code::InvalidArgument,
            "In the infra cluster",
        );
        try_join_all(volumes.iter().map(|volume| csi.delete(volume))).await?;
        Ok(())
    })
    .await
}
