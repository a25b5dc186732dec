//! `capkv status` without a name, and with `-A`.

use anyhow::{Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::stand_in::addresses::MANUAL;
use capkv_lab::stand_in::cluster_api::reference;
use capkv_lab::wait::eventually;
use capkv_lab::{tests, vm_specs};
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::drill::{Drill, RWX};
use crate::support::fixtures::*;
use crate::support::layout::Layout;
use crate::support::tenant::load_balancer;

in_both_layouts![each_cluster_has_a_line_with_its_counts_and_first_problem];
tests![a_quorum_on_one_host_shows_until_a_member_moves];

/// Waits for the namespace's one line, after its namespace and name, to have these words.
async fn until_listed(plane: &Plane, api: &Api, expected: &str) -> Result<()> {
    eventually(async || {
        let ran = run(plane, api, "status").await?;
        let rows = Vec::from_iter(ran.out.lines().skip(1).flat_map(str::split_whitespace)).join(" ");
        ensure!(
            rows == format!("{} c {expected}", api.namespace),
            "expected {expected}: {ran:#?}"
        );
        Ok(())
    })
    .await
}

async fn each_cluster_has_a_line_with_its_counts_and_first_problem(layout: Layout) -> Result<()> {
    let (plane, Layout { api, infra, .. }) = (management_of(&layout).await?, &layout);
    let drill = Drill::start(&layout).await?;
    drill.machine(with_disk(RWX)).await?;
    let template = json!({ "spec": { "infrastructureRef": reference(KV_MACHINE_TEMPLATE, "c") } });
    let spec = json!({ "version": "v1.34.3", "machineTemplate": template });
    api.create(CONTROL_PLANE, "cp", json!({ "spec": spec })).await?;
    api.patch(
        CLUSTER,
        "c",
        json!({ "spec": { "controlPlaneRef": reference(CONTROL_PLANE, "cp") } }),
    )
    .await?;
    // The VM's own disk is no volume of the tenant's.
    until_listed(plane, api, "v1.34.3 1/1 0/0 0/0 none").await?;

    for cluster in ["c", "another"] {
        let labels = json!({ CLUSTER_NAME: cluster });
        let volume =
            json!({ "metadata": { "labels": labels }, "spec": vm_specs::blank_volume("ReadWriteOnce") });
        infra
            .create(DATA_VOLUME, &format!("pvc-{cluster}"), volume)
            .await?;
        let source = json!({ "cluster.x-k8s.io/tenant-service-namespace": "shop", "cluster.x-k8s.io/tenant-service-name": "web" });
        let metadata = json!({ "labels": merged(labels, source), "annotations": { MANUAL: "" } });
        infra
            .create(
                SERVICE,
                &format!("of-{cluster}"),
                load_balancer(json!({ "metadata": metadata })),
            )
            .await?;
    }
    until_listed(plane, api, "v1.34.3 1/1 0/1 0/1 none Service shop/web: NoAddress").await?;
    let address = json!({ "loadBalancer": { "ingress": [{ "ip": "192.0.2.11" }] } });
    infra.patch_status(SERVICE, "of-c", address).await?;
    until_listed(plane, api, "v1.34.3 1/1 1/1 0/1 none Volume pvc-c: Pending").await?;
    infra
        .patch_status(DATA_VOLUME, "pvc-c", json!({ "phase": "Succeeded" }))
        .await?;
    machine(api, "broken", with_vm(json!({ "template": null }))).await?;
    until_listed(
        plane,
        api,
        "v1.34.3 1/2 1/1 1/1 none Machine broken: InvalidVMTemplate",
    )
    .await?;

    let other = plane.namespace(&unique("test")).await?;
    other
        .create(
            CLUSTER,
            "d",
            json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, "d") } }),
        )
        .await?;
    let foreign =
        json!({ "apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "OtherCluster", "name": "e" });
    other
        .create(CLUSTER, "e", json!({ "spec": { "infrastructureRef": foreign } }))
        .await?;
    let all = run(plane, &api.within("default"), "status -A -o json")
        .await?
        .json()?;
    let rows_of = |api: &Api| -> Vec<&Value> {
        items(&all["clusters"])
            .iter()
            .filter(|row| row["namespace"] == api.namespace)
            .collect()
    };
    let ([ours], [theirs]) = (&rows_of(api)[..], &rows_of(&other)[..]) else {
        anyhow::bail!("each namespace should have one line: {all}")
    };
    let counts =
        ["machines", "loadBalancers", "volumes"].map(|column| [&ours[column]["ready"], &ours[column]["all"]]);
    assert_eq!(json!(counts), json!([[1, 2], [1, 1], [1, 1]]));
    assert!(text(&ours["problem"]["message"]).contains("template"), "{ours}");
    assert_eq!(
        theirs["problem"],
        json!({ "subject": "KubevirtCluster", "reason": "NotFound" })
    );
    Ok(())
}

async fn a_quorum_on_one_host_shows_until_a_member_moves() -> Result<()> {
    const WORDS: &str = "2 of the 2 control-plane VMs run on host host";
    let layout = Layout::together().await?;
    let (plane, api, drill) = (
        management_of(&layout).await?,
        &layout.api,
        Drill::start(&layout).await?,
    );
    let [first, _] = drill
        .members(merged(with_disk(RWX), with_vm(vm_specs::masquerade())))
        .await?;
    until_listed(plane, api, "? 2/2 0/0 0/0 none KubevirtCluster: QuorumOnOneHost").await?;
    run(plane, api, "status c").await?.assert(0, WORDS);

    api.create(MIGRATION, "apart", json!({ "spec": { "vmiName": name(&first) } }))
        .await?;
    until_listed(plane, api, "? 2/2 0/0 0/0 none").await?;
    assert!(!run(plane, api, "status c").await?.out.contains(WORDS));
    Ok(())
}
