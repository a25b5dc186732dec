//! A short run of the fault runner, and proof that it notices what it should.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::{Api, name};
use capkv_lab::faults::{Credential, Runner, Side, Stage, volumes};
use capkv_lab::kinds::*;
use capkv_lab::wait::{PATIENCE, eventually};
use serde_json::json;

use crate::support::fixtures::is_seen_paused;

capkv_lab::tests![
    every_fault_is_survived_and_sabotage_is_caught,
    volumes_survive_faults_and_sabotage_is_caught
];

async fn volumes_survive_faults_and_sabotage_is_caught() -> Result<()> {
    let runner = volumes::Runner::start(false).await?;
    runner.run(1, 30).await.with_context(|| runner.summary())?;

    let api = &runner.api;
    let kept = api.list(DATA_VOLUME, "").await?;
    let storage = json!({ "resources": { "requests": { "storage": "1048576" } } });
    let spec = json!({ "source": { "blank": {} }, "storage": storage });
    api.create(DATA_VOLUME, "pvc-leak", json!({ "spec": spec }))
        .await?;
    until_named(|| runner.check(), "leaked: [\"pvc-leak").await?;
    let volume = kept.first().context("no claim has a volume")?;
    api.delete(DATA_VOLUME, name(volume)).await?;
    until_named(|| runner.check(), "was lost").await?;
    for vm in ["m-0", "m-1"] {
        let volumes =
            json!([{ "name": "pvc-leak", "dataVolume": { "name": "pvc-leak", "hotpluggable": true } }]);
        let spec =
            json!({ "volumes": volumes, "domain": { "devices": { "disks": [{ "name": "pvc-leak" }] } } });
        api.patch(VM, vm, json!({ "spec": { "template": { "spec": spec } } }))
            .await?;
    }
    until_named(|| runner.check(), "pvc-leak is attached twice").await
}

/// One test, because the three API servers take long to start.
async fn every_fault_is_survived_and_sabotage_is_caught() -> Result<()> {
    let stage = Stage::start(false).await?;
    let runner = Runner::new(&stage, 1);
    runner.run(50, PATIENCE).await.with_context(|| runner.summary())?;

    let rogue = |credential: Credential| {
        let config = kube::Config::try_from(kube::config::Kubeconfig::from_yaml(
            &credential.kubeconfig(&stage)?,
        )?)?;
        let namespace = config.default_namespace.clone();
        anyhow::Ok(Api {
            client: config.try_into()?,
            namespace,
        })
    };
    let (provider, ccm) = (rogue(Credential::ProviderInfra)?, rogue(Credential::CcmInfra)?);
    let leaked = json!({ "metadata": { "labels": { "cluster.x-k8s.io/tenant-service-name": "leak" } }, "spec": { "ports": [{ "port": 80 }] } });
    ccm.create(SERVICE, "leak", leaked).await?;
    until_named(|| runner.check_convergence(), "mirrors for [\"leak\"").await?;

    let mirrors = ccm
        .list(SERVICE, "cluster.x-k8s.io/tenant-service-name=s-0")
        .await?;
    ccm.delete(SERVICE, name(&mirrors[0])).await?;
    rogue(Credential::CcmTenant)?
        .within("")
        .delete(NODE, "m-0")
        .await?;
    provider.delete(VM, "m-0").await?;
    for breach in [
        "a write without the lease",
        "a write without a precondition",
        "the mirror of s-0 was deleted",
        "s-0 got a second mirror",
        "Node m-0 went before its VM",
        "the VM of m-0 was deleted",
        "m-0 is to be replaced",
    ] {
        until_named(|| async { stage.breaches.check() }, breach).await?;
    }
    until_named(|| runner.run(0, PATIENCE), "a write without the lease").await?;
    sabotage_the_control_plane(&stage, &runner).await
}

/// With the cluster paused, does what a careless provider would.
async fn sabotage_the_control_plane(stage: &Stage, runner: &Runner<'_>) -> Result<()> {
    let (api, infra) = (stage.api(Side::Management), stage.api(Side::Infra));
    let is_named = |words: &'static str| until_named(|| runner.check_guarantees(), words);
    runner.check_guarantees().await?;
    api.patch(CLUSTER, "g", json!({ "spec": { "paused": true } }))
        .await?;
    for machine in api.list(KV_MACHINE, "cluster.x-k8s.io/cluster-name=g").await? {
        api.until(KV_MACHINE, name(&machine), is_seen_paused).await?;
    }
    api.until(KV_CLUSTER, "g", is_seen_paused).await?;

    for machine in api.list(MACHINE, "cluster.x-k8s.io/cluster-name=g").await? {
        api.annotate(
            MACHINE,
            name(&machine),
            "cluster.x-k8s.io/remediate-machine",
            Some(""),
        )
        .await?;
    }
    is_named("two machines are to be replaced at once").await?;
    is_named("is to be replaced with no cause").await?;

    let select = |role: &str| json!({ "spec": { "selector": { "cluster.x-k8s.io/role": role } } });
    infra.patch(SERVICE, "g-lb", select("worker")).await?;
    for slice in infra.list(SLICE, "cluster.x-k8s.io/cluster-name=g").await? {
        infra.delete(SLICE, name(&slice)).await?;
    }
    is_named("leads to no member that answers").await?;

    // A worker's disk is lost in the same way as a member's.
    let worker = infra
        .list(VM, "cluster.x-k8s.io/cluster-name=g,cluster.x-k8s.io/role=worker")
        .await?
        .remove(0);
    infra.delete(VMI, name(&worker)).await?;
    is_named("was restarted").await?;
    is_named("has lost its disk, and is behind the API address").await?;

    api.delete(KV_MACHINE, name(&worker)).await?;
    api.patch(
        KV_MACHINE,
        name(&worker),
        json!({ "metadata": { "finalizers": null } }),
    )
    .await?;
    is_named("went before its VM").await?;
    infra.delete(VM, name(&worker)).await?;
    is_named("had its VM deleted").await
}

async fn until_named<F: Future<Output = Result<()>>>(check: impl Fn() -> F, words: &str) -> Result<()> {
    eventually(|| async {
        let complaint = check()
            .await
            .err()
            .with_context(|| format!("no complaint of {words:?}"))?;
        ensure!(
            complaint.to_string().contains(words),
            "{words:?} is not in: {complaint}"
        );
        Ok(())
    })
    .await
}
