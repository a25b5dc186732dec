//! A short run of the fault runner, and proof that it notices what it should.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::{Api, name};
use capkv_lab::faults::{Credential, Runner, Stage};
use capkv_lab::kinds::*;
use capkv_lab::wait::{PATIENCE, eventually};
use serde_json::json;

capkv_lab::tests![every_fault_is_survived_and_sabotage_is_caught];

/// One test, because the three API servers take long to start.
async fn every_fault_is_survived_and_sabotage_is_caught() -> Result<()> {
    let stage = Stage::start().await?;
    let runner = Runner::new(&stage, 1);
    runner.run(50, PATIENCE).await.with_context(|| runner.summary())?;

    let rogue = |credential: Credential| {
        let config =
            kube::Config::try_from(kube::config::Kubeconfig::from_yaml(&credential.kubeconfig(&stage)?)?)?;
        let namespace = config.default_namespace.clone();
        anyhow::Ok(Api { client: config.try_into()?, namespace })
    };
    let (provider, ccm) = (rogue(Credential::ProviderInfra)?, rogue(Credential::CcmInfra)?);
    let leaked = json!({ "metadata": { "labels": { "cluster.x-k8s.io/tenant-service-name": "leak" } }, "spec": { "ports": [{ "port": 80 }] } });
    ccm.create(SERVICE, "leak", leaked).await?;
    until_named(|| runner.check_convergence(), "mirrors for [\"leak\"").await?;

    let mirrors = ccm.list(SERVICE, "cluster.x-k8s.io/tenant-service-name=s-0").await?;
    ccm.delete(SERVICE, name(&mirrors[0])).await?;
    rogue(Credential::CcmTenant)?.within("").delete(NODE, "m-0").await?;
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
    until_named(|| runner.run(0, PATIENCE), "a write without the lease").await
}

async fn until_named<F: Future<Output = Result<()>>>(check: impl Fn() -> F, words: &str) -> Result<()> {
    eventually(|| async {
        let complaint = check().await.err().with_context(|| format!("no complaint of {words:?}"))?;
        ensure!(complaint.to_string().contains(words), "{words:?} is not in: {complaint}");
        Ok(())
    })
    .await
}
