//! What `status`, `doctor` and `version` tell of a cluster's CCM.

use anyhow::{Context, Result, ensure};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::tests;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::command::*;
use crate::support::deployed::flavors_ccm;
use crate::support::fixtures::*;

tests![a_ccm_that_is_stopped_lacks_a_right_or_is_older_is_named];

/// Waits until the CCM's line gives this reason, or none. Returns the tree and the doctor's report.
async fn until_ccm(plane: &Plane, api: &Api, reason: &str) -> Result<(Value, Ran)> {
    let tree = eventually(async || {
        let tree = run(plane, api, "status c -o json").await?.json()?;
        let line = descend(&tree, &["CCM"]);
        ensure!(line.is_object() && text(&line["reason"]) == reason, "{tree}");
        Ok(tree)
    });
    let tree = tree.await?;
    assert_eq!(tree["ready"], reason.is_empty(), "{tree}");
    Ok((tree, run(plane, api, "doctor -o json").await?))
}

/// The version of each of capkv's components, and whether it is marked as differing.
async fn versions(plane: &Plane, api: &Api) -> Result<Vec<String>> {
    let report = run(plane, api, "version -o json").await?.json()?;
    let describe = |one: &Value| {
        format!(
            "{} {} {}",
            text(&one["name"]),
            text(&one["version"]),
            one["skewed"]
        )
    };
    Ok(items(&report["components"]).iter().map(describe).collect())
}

async fn a_ccm_that_is_stopped_lacks_a_right_or_is_older_is_named() -> Result<()> {
    let (plane, api) = (management().await?, &namespace().await?);
    let tenant = Plane::start(&unique("tenant")).await?;
    api.create_secret("c-kubeconfig", "value", std::fs::read(&tenant.kubeconfig)?)
        .await?;
    ready_cluster(api, json!({})).await?;
    reach(api, "controlPlaneInitialized").await?;
    flavors_ccm(plane, api, 0).await?;

    let (tree, doctor) = until_ccm(plane, api, "NoReplicas").await?;
    doctor.assert(1, "has no replicas");
    assert_finds(&doctor.json()?, "ccm", "Failed", &["c-ccm has no replicas"]);
    run(plane, api, "status")
        .await?
        .assert(0, "down  CCM: NoReplicas");
    follow(plane, &descend(&tree, &["CCM"])["next"]).await?;
    let (_, doctor) = until_ccm(plane, api, "").await?;
    assert_finds(&doctor.json()?, "ccm", "Passed", &[]);

    let shipped = api.get(ROLE, "c-ccm").await?["rules"].take();
    let mut fewer = items(&shipped).to_vec();
    fewer.retain(|rule| rule["resources"] != json!(["services"]));
    api.patch(ROLE, "c-ccm", json!({ "rules": fewer })).await?;
    let (tree, doctor) = until_ccm(plane, api, "MissingRights").await?;
    assert!(
        text(&descend(&tree, &["CCM"])["messages"][0]).contains("services"),
        "{tree}"
    );
    assert_finds(
        &doctor.json()?,
        "ccm",
        "Failed",
        &["create", "services", "config/ccm/rbac.yaml"],
    );
    api.patch(ROLE, "c-ccm", json!({ "rules": shipped })).await?;

    let own = format!("capkv command {} false", env!("CARGO_PKG_VERSION"));
    let current = [&own, "provider dev false", "fleet CCM dev false", "CCM dev false"];
    assert_eq!(versions(plane, api).await?, current);
    let older = format!(
        "set image -n {} deployment/c-ccm ccm=localhost/capkv:0.1.0",
        api.namespace
    );
    Ran::of(&mut plane.kubectl(&older)).await?.assert(0, "updated");
    let (tree, doctor) = until_ccm(plane, api, "").await?;
    let skew = "It runs capkv:0.1.0, and the provider capkv:dev";
    assert_finds(&doctor.json()?, "ccm", "Warning", &[skew]);
    assert_eq!(versions(plane, api).await?[3], "CCM 0.1.0 true");
    run(plane, api, "version")
        .await?
        .assert(0, "differs from the provider");
    run(plane, api, "status").await?.assert(0, "CCM: VersionSkew");
    follow(plane, &descend(&tree, &["CCM"])["messages"][0]).await?;
    assert_eq!(versions(plane, api).await?, current);

    Ran::of(&mut bare("version --client"))
        .await?
        .assert(0, env!("CARGO_PKG_VERSION"));
    Ran::of(&mut bare("version")).await?.assert(1, "--client");
    api.delete(DEPLOYMENT, "c-ccm").await
}

/// Runs the kubectl command that a piece of advice quotes.
async fn follow(plane: &Plane, advice: &Value) -> Result<()> {
    let quoted = text(advice).split('`').nth(1);
    let arguments = quoted.and_then(|command| command.strip_prefix("kubectl "));
    let arguments = arguments.with_context(|| format!("{advice} quotes no command"))?;
    capkv_lab::process::run(&mut plane.kubectl(arguments))
        .await
        .map(drop)
}
