//! Plugging volumes into VMs, and taking them out.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::csi::*;
use capkv_lab::kinds::*;
use capkv_lab::stand_in::kubevirt::steer::{self, Command};
use capkv_lab::stand_in::storage::HOLD;
use futures::future::try_join_all;
use serde_json::{Value, json};
use tonic::Code;

use super::stage;

capkv_lab::tests![
    neither_is_reported_before_the_guest_has_done_it,
    of_two_nodes_that_ask_at_once_one_gets_the_volume,
    a_shared_block_volume_is_attached_to_several,
    a_volume_follows_a_restart_and_leaves_a_stopped_or_deleted_vm,
    many_at_once_go_together_or_in_turn_under_either_gate,
];

async fn plugged(api: &Api, vm: &str) -> Result<Vec<String>> {
    let vmi = api.get(VMI, vm).await?;
    Ok(items(&vmi["status"]["volumeStatus"])
        .iter()
        .map(|status| text(&status["name"]).into())
        .collect())
}

async fn neither_is_reported_before_the_guest_has_done_it() -> Result<()> {
    let site = stage().await?.site().await?;
    let (mut driver, api) = (site.controller("", &[]).await?, &site.api);
    tokio::try_join!(site.vm("a", "c"), site.vm("b", "c"))?;
    let volume = driver.csi.create("pvc-1", SMALL).await?;
    api.annotate(VM, "a", HOLD, Some("")).await?;
    let is_held = |vmi: &Value| vmi["status"]["volumeStatus"][0]["phase"] == "AttachedToNode";
    tokio::select! {
        outcome = driver.csi.attach(&volume, "a", EXT4) => panic!("{outcome:?}"),
        held = api.until(VMI, "a", is_held) => held?,
    };
    // The VM's spec names the volume by now, which must not be enough for the next call or the next process.
    driver.process.terminate().await?;
    let Driver { csi, .. } = &site.controller("", &[]).await?;
    assert_refused(
        csi.impatient().attach(&volume, "a", EXT4).await,
        Code::Unavailable,
        "AttachedToNode",
    );
    tokio::try_join!(
        async { Ok(csi.attach(&volume, "a", EXT4).await?) },
        api.annotate(VM, "a", HOLD, None)
    )?;

    api.annotate(VM, "a", HOLD, Some("")).await?;
    assert_refused(csi.impatient().detach(&volume, "a").await, Code::Unavailable, "");
    api.until(VMI, "a", |vmi| items(&vmi["spec"]["volumes"]).is_empty())
        .await?;
    assert_refused(
        csi.impatient().detach(&volume, "a").await,
        Code::Unavailable,
        "to give the volume up",
    );
    assert_refused(
        csi.attach(&volume, "b", EXT4).await,
        Code::FailedPrecondition,
        "still attached to a",
    );
    assert_refused(
        csi.delete(&volume).await,
        Code::FailedPrecondition,
        "still attached",
    );
    tokio::try_join!(
        async { Ok(csi.detach(&volume, "a").await?) },
        api.annotate(VM, "a", HOLD, None)
    )?;
    assert!(plugged(api, "a").await?.is_empty());
    Ok(csi.attach(&volume, "b", EXT4).await?)
}

async fn of_two_nodes_that_ask_at_once_one_gets_the_volume() -> Result<()> {
    let site = stage().await?.site().await?;
    let Driver { csi, .. } = &site.controller("", &[]).await?;
    tokio::try_join!(site.vm("a", "c"), site.vm("b", "c"))?;
    // The last is a tenant that edits a volume's access modes.
    for (name, usage) in [
        ("pvc-1", EXT4),
        ("pvc-2", Use::Block),
        ("pvc-3", Use::SharedBlock),
    ] {
        let volume = csi.create(name, SMALL).await?;
        let (first, second) = tokio::join!(csi.attach(&volume, "a", usage), csi.attach(&volume, "b", usage));
        assert_ne!(first.is_ok(), second.is_ok());
        assert_refused(first.and(second), Code::FailedPrecondition, "still attached");
    }
    assert_eq!(
        plugged(&site.api, "a").await?.len() + plugged(&site.api, "b").await?.len(),
        3
    );
    Ok(())
}

async fn a_shared_block_volume_is_attached_to_several() -> Result<()> {
    let site = stage().await?.site().await?;
    let Driver { csi, .. } = &site.controller("", &[]).await?;
    tokio::try_join!(site.vm("a", "c"), site.vm("b", "c"))?;
    let usage = Use::SharedBlock;
    let volume = csi
        .create(
            "pvc-1",
            Wanted {
                usage,
                parameters: &[("bus", "virtio")],
                ..SMALL
            },
        )
        .await?;
    tokio::try_join!(
        csi.attach(&volume, "a", usage),
        csi.attach_as(&volume, "b", usage, true)
    )?;
    let disk = &site.api.get(VMI, "b").await?["spec"]["domain"]["devices"]["disks"][0];
    assert_eq!(
        [&disk["shareable"], &disk["disk"]],
        [&json!(true), &json!({ "bus": "virtio", "readonly": true })]
    );
    csi.detach(&volume, "a").await?;
    assert_eq!(plugged(&site.api, "b").await?, ["pvc-1"]);

    for (key, value, words) in [("serial", "a b", "A serial has"), ("nfsVolume", "true", "NFS")] {
        let mut edited = volume.clone();
        edited.context.insert(key.into(), value.into());
        assert!(
            csi.attach(&edited, "a", usage)
                .await
                .unwrap_err()
                .message()
                .contains(words)
        );
    }
    Ok(())
}

async fn a_volume_follows_a_restart_and_leaves_a_stopped_or_deleted_vm() -> Result<()> {
    let site = stage().await?.site().await?;
    let (Driver { csi, .. }, api) = (&site.controller("", &[]).await?, &site.api);
    let (first, _) = tokio::try_join!(site.vm("a", "c"), site.vm("b", "c"))?;
    let volume = csi.create("pvc-1", SMALL).await?;
    csi.attach(&volume, "a", EXT4).await?;
    api.delete(VMI, "a").await?;
    let has_it_again =
        |vmi: &Value| uid(vmi) != uid(&first) && vmi["status"]["volumeStatus"][0]["phase"] == "Ready";
    api.until(VMI, "a", has_it_again).await?;

    steer::virtctl(api, "a", Command::Stop).await?;
    api.until_gone(VMI, "a").await?;
    assert_refused(
        csi.attach(&volume, "b", EXT4).await,
        Code::FailedPrecondition,
        "still attached to a",
    );
    csi.detach(&volume, "a").await?;
    csi.attach(&volume, "b", EXT4).await?;

    api.delete(VM, "b").await?;
    csi.detach(&volume, "b").await?;
    assert!(
        api.find(VMI, "b")
            .await?
            .is_none_or(|vmi| vmi["status"]["phase"] != "Running")
    );
    assert_refused(csi.attach(&volume, "b", EXT4).await, Code::NotFound, "no VM");
    Ok(csi.delete(&volume).await?)
}

/// It has an infra cluster of its own, whose requests it counts and whose gates it changes.
async fn many_at_once_go_together_or_in_turn_under_either_gate() -> Result<()> {
    const COUNT: usize = 20;
    let stage = Stage::start().await?;
    let plug_and_unplug = async |site: &Site| {
        let Driver { csi, .. } = &site.controller("", &[]).await?;
        site.vm("m", "c").await?;
        let volumes =
            try_join_all((0..COUNT).map(async |index| csi.create(&format!("pvc-{index}"), SMALL).await))
                .await?;
        let before = stage.storage.requests();
        try_join_all(volumes.iter().map(|volume| csi.attach(volume, "m", EXT4))).await?;
        assert_eq!(plugged(&site.api, "m").await?.len(), COUNT);
        try_join_all(volumes.iter().map(|volume| csi.detach(volume, "m"))).await?;
        assert!(plugged(&site.api, "m").await?.is_empty());
        let after = stage.storage.requests();
        anyhow::Ok((after.0 - before.0, after.1 - before.1))
    };
    let (requests, collided) = plug_and_unplug(&stage.site().await?).await?;
    assert!(requests < 2 * COUNT && collided == 0, "{requests} {collided}");

    let site = stage.site().await?;
    site.use_go_role().await?;
    assert_eq!(plug_and_unplug(&site).await?, (2 * COUNT, 0));

    // An edit of the spec would plug nothing now. KubeVirt's own writes to its queue may collide with a request.
    stage.storage.use_old_gate().await?;
    let site = stage.site().await?;
    assert!(plug_and_unplug(&site).await?.0 >= 2 * COUNT);

    // Early versions of the Go driver left a volume in the instance alone.
    let Driver { csi, .. } = &site.controller("", &[]).await?;
    let volume = csi.create("pvc-0", SMALL).await?;
    csi.attach(&volume, "m", EXT4).await?;
    let none = json!({ "volumes": [], "domain": { "devices": { "disks": [] } } });
    site.api
        .patch(VM, "m", json!({ "spec": { "template": { "spec": none } } }))
        .await?;
    csi.detach(&volume, "m").await?;
    assert!(plugged(&site.api, "m").await?.is_empty());
    Ok(())
}
