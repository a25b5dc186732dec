//! Making, copying, growing and deleting volumes.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::csi::*;
use capkv_lab::kinds::*;
use capkv_lab::network;
use capkv_lab::stand_in::storage::{BROKEN_CLASS, WAITING_CLASS, file_of};
use capkv_lab::stand_in::volumes::VOLUME_CLAIM;
use capkv_lab::wait::eventually;
use serde_json::json;
use tonic::Code;

use super::stage;

capkv_lab::tests![
    a_volume_lives_under_the_shipped_role,
    a_volume_lives_under_the_go_drivers_role,
    the_go_drivers_volumes_and_snapshots_are_taken_over,
    the_infra_clusters_refusal_is_told_and_leaves_nothing,
    a_call_that_is_repeated_under_new_classes_leaks_nothing,
    another_tenants_volumes_and_snapshots_are_not_touched,
    a_source_stays_until_its_copy_is_made,
];

const ENFORCEMENT: &str = "INFRA_STORAGE_CLASS_ENFORCEMENT";

async fn a_volume_lives_under_the_shipped_role() -> Result<()> {
    let log = live(&stage().await?.site().await?).await?;
    assert!(!log.contains("polled"), "{log}");
    Ok(())
}

async fn a_volume_lives_under_the_go_drivers_role() -> Result<()> {
    let site = stage().await?.site().await?;
    site.use_go_role().await?;
    let log = live(&site).await?;
    for right in [
        "list, watch datavolumes",
        "watch virtualmachineinstances",
        "list, watch persistentvolumeclaims",
    ] {
        assert_eq!(log.matches(right).count(), 1, "{right}: {log}");
    }
    Ok(())
}

/// Returns the driver's log.
async fn live(site: &Site) -> Result<String> {
    let address = format!("127.0.0.1:{}", network::next_port());
    let driver = site.controller(&format!("--health-addr={address}"), &[]).await?;
    let (Driver { csi, process, .. }, api) = (&driver, &site.api);
    site.vm("m", "c").await?;
    let volume = csi.create("pvc-1", SMALL).await?;
    let made = api.get(DATA_VOLUME, "pvc-1").await?;
    assert_eq!(
        json!(volume.context),
        json!({ "bus": "scsi", "serial": uid(&made) })
    );
    assert_eq!(
        (volume.id.as_str(), volume.bytes, &made["status"]["phase"]),
        ("pvc-1", 64 * MIB, &json!("Succeeded"))
    );
    assert_eq!(csi.create("pvc-1", SMALL).await?, volume);
    assert_refused(
        csi.create(
            "pvc-1",
            Wanted {
                bytes: 65 * MIB,
                ..SMALL
            },
        )
        .await,
        Code::AlreadyExists,
        "another size",
    );

    csi.attach(&volume, "team/m", EXT4).await?;
    assert_refused(
        csi.delete(&volume).await,
        Code::FailedPrecondition,
        "still attached",
    );
    // A growth that is smaller than the overhead must count too.
    assert_eq!(csi.expand(&volume, 65 * MIB).await?, 65 * MIB);
    assert!(file_of(api, VOLUME_CLAIM, "pvc-1").metadata()?.len() >= 65 << 20);
    assert_eq!(csi.expand(&volume, 64 * MIB).await?, 65 * MIB);

    let (snapshot, size) = csi.snapshot("snapshot-1", &volume, "").await?;
    assert_eq!((snapshot.as_str(), size), ("snapshot-1", 65 * MIB));
    let restored = csi
        .create(
            "pvc-2",
            Wanted {
                bytes: size,
                snapshot: &snapshot,
                ..SMALL
            },
        )
        .await?;
    let clone = csi
        .create(
            "pvc-3",
            Wanted {
                bytes: size,
                clone_of: &volume.id,
                ..SMALL
            },
        )
        .await?;
    csi.detach(&volume, "team/m").await?;
    for _ in 0..2 {
        csi.delete_snapshot(&snapshot).await?;
        for each in [&volume, &restored, &clone] {
            csi.delete(each).await?;
        }
    }
    api.until_none(&[DATA_VOLUME, VOLUME_CLAIM, SNAPSHOT], "").await?;
    let metrics = network::get(&format!("http://{address}/metrics")).await?;
    assert!(
        metrics.contains("capkv_csi_call_duration_seconds_count{"),
        "{metrics}"
    );
    Ok(process.log())
}

async fn the_go_drivers_volumes_and_snapshots_are_taken_over() -> Result<()> {
    let site = stage().await?.site().await?;
    site.use_go_role().await?;
    let (api, metadata) = (&site.api, json!({ "labels": { "csi-driver/cluster": "tenant" } }));
    let spec = json!({ "source": { "blank": {} }, "storage": { "resources": { "requests": { "storage": "67108864" } } } });
    api.create(
        DATA_VOLUME,
        "pvc-old",
        json!({ "metadata": metadata, "spec": spec }),
    )
    .await?;
    api.until(DATA_VOLUME, "pvc-old", |volume| {
        volume["status"]["phase"] == "Succeeded"
    })
    .await?;
    let spec = json!({ "source": { "persistentVolumeClaimName": "pvc-old" } });
    api.create(
        SNAPSHOT,
        "snapshot-old",
        json!({ "metadata": metadata, "spec": spec }),
    )
    .await?;
    site.vm("m", "c").await?;
    let instance = json!({
        "volumes": [{ "name": "pvc-old", "dataVolume": { "name": "pvc-old", "hotpluggable": true } }],
        "domain": { "devices": { "disks": [{ "name": "pvc-old", "serial": "before-a-restore", "disk": { "bus": "scsi" } }] } },
    });
    let vm = api
        .patch(VM, "m", json!({ "spec": { "template": { "spec": instance } } }))
        .await?;
    let context =
        [("bus", "scsi"), ("serial", "before-a-restore")].map(|(key, value)| (key.into(), value.into()));
    let volume = Volume {
        id: "pvc-old".into(),
        context: context.into(),
        ..Volume::default()
    };

    let Driver { csi, process, .. } = site
        .controller("-infra-cluster-labels csi-driver/cluster=tenant --v=5", &[])
        .await?;
    assert!(process.log().contains("any VM of the infra namespace"));
    csi.attach(&volume, "team/m", EXT4).await?;
    assert_eq!(api.get(VM, "m").await?["spec"], vm["spec"]);
    assert_eq!(csi.create("pvc-old", SMALL).await?.bytes, 64 * MIB);
    let (snapshot, size) = csi.snapshot("snapshot-old", &volume, "").await?;
    assert!(size > 64 * MIB);
    csi.create(
        "pvc-new",
        Wanted {
            bytes: size,
            snapshot: &snapshot,
            ..SMALL
        },
    )
    .await?;
    assert_eq!(csi.expand(&volume, 100 * MIB).await?, 100 * MIB);
    csi.detach(&volume, "team/m").await?;
    csi.attach(&volume, "team/m", EXT4).await?;
    assert_eq!(api.get(VM, "m").await?["spec"], vm["spec"]);
    Ok(())
}

async fn the_infra_clusters_refusal_is_told_and_leaves_nothing() -> Result<()> {
    let site = stage().await?.site().await?;
    let rules = format!(
        "allowDefault: true\nallowList: [absent]\nAllowAll: true\n\
         storageSnapshotMapping: [{{storageClasses: [immediate], volumeSnapshotClasses: [{BROKEN_CLASS}]}}]"
    );
    let (Driver { csi, process, .. }, api) =
        (site.controller("", &[(ENFORCEMENT, &rules)]).await?, &site.api);
    assert!(process.log().contains("AllowAll"));
    api.create(
        QUOTA,
        "storage",
        json!({ "spec": { "hard": { "requests.storage": "100Mi" } } }),
    )
    .await?;
    api.until(QUOTA, "storage", |quota| quota["status"]["used"].is_object())
        .await?;
    let volume = csi.create("pvc-1", SMALL).await?;

    assert_refused(
        csi.create("pvc-2", SMALL).await,
        Code::ResourceExhausted,
        "exceeded quota: storage",
    );
    assert_refused(
        csi.expand(&volume, 200 * MIB).await,
        Code::ResourceExhausted,
        "exceeded quota: storage",
    );
    for (parameter, words) in [
        (("infraStorageClassName", "absent"), "no storageClass"),
        (
            ("infraStorageClassName", WAITING_CLASS),
            "does not allow the infra storage class",
        ),
        (("bus", "sata"), "scsi or virtio"),
    ] {
        let wanted = Wanted {
            parameters: &[parameter],
            ..SMALL
        };
        assert_refused(csi.create("pvc-3", wanted).await, Code::InvalidArgument, words);
    }
    assert_refused(
        csi.snapshot("s", &volume, "other").await,
        Code::InvalidArgument,
        "does not allow the infra snapshot class",
    );
    assert_eq!(api.identities(&[DATA_VOLUME, SNAPSHOT]).await?.len(), 1);

    // The infra cluster tries a snapshot again, so that stays.
    let impatient = csi.impatient();
    eventually(|| async {
        let status = impatient.snapshot("s", &volume, BROKEN_CLASS).await.unwrap_err();
        ensure!(
            status.code() == Code::Unavailable && status.message().contains("the pool is full"),
            status
        );
        Ok(())
    })
    .await?;
    api.get(SNAPSHOT, "s").await?;

    // With a final code, what an earlier call has made would be forgotten.
    api.patch(ROLE, "csi", json!({ "rules": [] })).await?;
    eventually(|| async {
        let status = csi.create("pvc-1", SMALL).await.err().context("still allowed")?;
        ensure!(
            status.code() == Code::Aborted && status.message().contains("forbidden"),
            status
        );
        Ok(())
    })
    .await?;
    assert_refused(
        csi.snapshot("s", &volume, BROKEN_CLASS).await,
        Code::Aborted,
        "forbidden",
    );
    Ok(())
}

async fn a_call_that_is_repeated_under_new_classes_leaks_nothing() -> Result<()> {
    let site = stage().await?.site().await?;
    let api = &site.api;
    for (name, class) in [("pvc-made", WAITING_CLASS), ("pvc-stuck", "absent")] {
        let storage =
            json!({ "storageClassName": class, "resources": { "requests": { "storage": "67108864" } } });
        let volume = json!({
            "metadata": { "labels": { CLUSTER_NAME: "c" } }, "spec": { "source": { "blank": {} }, "storage": storage },
        });
        api.create(DATA_VOLUME, name, volume).await?;
    }
    let Driver { csi, .. } = &site
        .controller("", &[(ENFORCEMENT, "allowDefault: true")])
        .await?;
    let as_before = Wanted {
        parameters: &[("infraStorageClassName", WAITING_CLASS)],
        ..SMALL
    };
    let made = csi.create("pvc-made", as_before).await?;
    assert_refused(csi.create("pvc-made", SMALL).await, Code::AlreadyExists, "class");
    let corrected = eventually(|| async { Ok(csi.create("pvc-stuck", SMALL).await?) }).await?;
    for volume in [made, corrected] {
        csi.delete(&volume).await?;
    }
    api.until_none(&[DATA_VOLUME, VOLUME_CLAIM], "").await
}

async fn another_tenants_volumes_and_snapshots_are_not_touched() -> Result<()> {
    let site = stage().await?.site().await?;
    let ours = site.controller("", &[]).await?;
    let theirs = site
        .controller(&format!("--infra-cluster-labels={CLUSTER_NAME}=d"), &[])
        .await?;
    tokio::try_join!(site.vm("ours", "c"), site.vm("theirs", "d"))?;
    let (own, foreign) = (
        ours.csi.create("pvc-own", SMALL).await?,
        theirs.csi.create("pvc-foreign", SMALL).await?,
    );
    let (snapshot, _) = theirs.csi.snapshot("foreign", &foreign, "").await?;
    theirs.csi.attach(&foreign, "theirs", EXT4).await?;
    let kinds = [DATA_VOLUME, SNAPSHOT];
    let (before, vm) = (
        site.api.identities(&kinds).await?,
        site.api.get(VM, "theirs").await?,
    );

    let csi = &ours.csi;
    for outcome in [
        csi.attach(&foreign, "ours", Use::SharedBlock).await,
        csi.attach(&own, "theirs", EXT4).await,
        csi.detach(&foreign, "theirs").await,
        csi.delete(&foreign).await,
        csi.expand(&foreign, 100 * MIB).await.map(drop),
        csi.snapshot("new", &foreign, "").await.map(drop),
        csi.snapshot(&snapshot, &own, "").await.map(drop),
        csi.delete_snapshot(&snapshot).await,
        csi.create(&foreign.id, SMALL).await.map(drop),
        csi.create(
            "pvc-new",
            Wanted {
                snapshot: &snapshot,
                ..SMALL
            },
        )
        .await
        .map(drop),
        csi.create(
            "pvc-new",
            Wanted {
                clone_of: &foreign.id,
                ..SMALL
            },
        )
        .await
        .map(drop),
    ] {
        assert_refused(outcome, Code::PermissionDenied, "is not this cluster's");
    }
    assert!(
        csi.call("Controller/ListSnapshots", Default::default())
            .await?
            .all(1)
            .is_empty()
    );
    assert_eq!(site.api.identities(&kinds).await?, before);
    assert_eq!(site.api.get(VM, "theirs").await?["spec"], vm["spec"]);
    Ok(())
}

async fn a_source_stays_until_its_copy_is_made() -> Result<()> {
    let site = stage().await?.site().await?;
    let Driver { csi, .. } = &site.controller("", &[]).await?;
    site.vm("m", "c").await?;
    let source = csi.create("pvc-source", SMALL).await?;
    let (snapshot, _) = csi.snapshot("s", &source, "").await?;
    let waiting = Wanted {
        parameters: &[("infraStorageClassName", WAITING_CLASS)],
        ..SMALL
    };
    let restored = csi
        .create(
            "pvc-restored",
            Wanted {
                snapshot: &snapshot,
                ..waiting
            },
        )
        .await?;
    let clone = csi
        .create(
            "pvc-clone",
            Wanted {
                clone_of: &source.id,
                ..waiting
            },
        )
        .await?;
    assert_refused(
        csi.delete_snapshot(&snapshot).await,
        Code::FailedPrecondition,
        "pvc-restored has yet to be filled",
    );
    assert_refused(
        csi.delete(&source).await,
        Code::FailedPrecondition,
        "pvc-clone has yet to be filled",
    );
    assert_refused(
        csi.snapshot("early", &clone, "").await,
        Code::FailedPrecondition,
        "wait for a Pod",
    );

    for copy in [&restored, &clone] {
        csi.attach(copy, "m", EXT4).await?;
        site.api
            .until(DATA_VOLUME, &copy.id, |volume| {
                volume["status"]["phase"] == "Succeeded"
            })
            .await?;
    }
    csi.delete_snapshot(&snapshot).await?;
    Ok(csi.delete(&source).await?)
}
