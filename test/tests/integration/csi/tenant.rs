//! What the controller gives a tenant: its classes, and the places of its Nodes and volumes.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::csi::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::Plane;
use capkv_lab::process::{command, run};
use capkv_lab::sandbox;
use capkv_lab::stand_in::storage::WAITING_CLASS;
use serde_json::{Value, json};
use tonic::Code;

use super::stage;
use crate::support::fixtures::{unique, until_logged};

capkv_lab::tests![
    the_mapping_gives_classes_and_keeps_volumes_in_their_places,
    a_wrong_setting_is_named_at_the_start
];

const DOMAIN: &str = "capk.cluster.x-k8s.io/storage-domain";
const ZONE: &str = "topology.kubernetes.io/zone";

async fn the_mapping_gives_classes_and_keeps_volumes_in_their_places() -> Result<()> {
    let (stage, tenant) = (stage().await?, Plane::start(&unique("tenant")).await?);
    tenant.install(&[SNAPSHOT_CLASS]).await?;
    let (home, annex, api) = (stage.site().await?, stage.site().await?, &tenant.api);
    let (file, domains) = (
        unique("config"),
        format!(
            "failureDomains: [{{name: annex, kubeconfig: {}}}]",
            annex.kubeconfig
        ),
    );
    let write = |classes: &str| sandbox::write(&file, format!("{domains}\nstorageClasses: [{classes}]"));
    let config = write("{name: usual, default: true}, {name: taken}, {name: old}")?;
    let own = api
        .create(STORAGE_CLASS, "taken", json!({ "provisioner": "a.test/b" }))
        .await?;
    let arguments = format!(
        "--topology --config={config} --tenant-cluster-kubeconfig={}",
        tenant.kubeconfig
    );
    let driver = home.controller(&arguments, &[]).await?;

    let usual = api.until_exists(STORAGE_CLASS, "usual").await?;
    assert_eq!(
        usual["metadata"]["annotations"]["storageclass.kubernetes.io/is-default-class"],
        "true"
    );
    assert_eq!(
        [
            &usual["provisioner"],
            &api.until_exists(SNAPSHOT_CLASS, "old").await?["driver"]
        ],
        ["csi.kubevirt.io"; 2]
    );
    api.delete(STORAGE_CLASS, "usual").await?;
    api.until(STORAGE_CLASS, "usual", |class| uid(class) != uid(&usual))
        .await?;

    tokio::try_join!(home.vm("near", "c"), annex.vm("far", "c"), home.vm("far", "d"))?;
    for (node, domain) in [("near", "default"), ("far", "annex")] {
        api.create(
            NODE,
            node,
            json!({ "spec": { "providerID": format!("kubevirt://{node}") } }),
        )
        .await?;
        api.until(NODE, node, |node| node["metadata"]["labels"][DOMAIN] == domain)
            .await?;
    }
    let (csi, far, near) = (
        &driver.csi,
        [(DOMAIN, "annex"), (ZONE, "a")],
        [(DOMAIN, "default"), (ZONE, "a")],
    );
    let volume = csi.create("pvc-1", Wanted { place: &far, ..SMALL }).await?;
    assert_eq!(
        (volume.id.as_str(), json!(volume.place)),
        ("annex/pvc-1", json!({ DOMAIN: "annex", ZONE: "a" }))
    );
    assert_eq!(
        csi.create(
            "pvc-1",
            Wanted {
                place: &near,
                ..SMALL
            }
        )
        .await?,
        volume
    );
    csi.attach(&volume, "far", EXT4).await?;
    assert_refused(csi.attach(&volume, "near", EXT4).await, Code::NotFound, "no VM");
    let (snapshot, _) = csi.snapshot("s", &volume, "").await?;
    let restored = Wanted {
        snapshot: &snapshot,
        place: &near,
        ..SMALL
    };
    assert_refused(
        csi.create("pvc-2", restored).await,
        Code::ResourceExhausted,
        "another zone or infra cluster",
    );
    let anywhere = Wanted {
        place: &far,
        parameters: &[("anyZone", "true")],
        ..restored
    };
    assert_eq!(
        json!(csi.create("pvc-2", anywhere).await?.place),
        json!({ DOMAIN: "annex" })
    );
    assert!(home.api.list(DATA_VOLUME, "").await?.is_empty());

    write("{name: usual, infraStorageClass: a}")?;
    until_logged(&driver.process, "storageClasses.0.infraStorageClass is no key").await?;
    api.get(STORAGE_CLASS, "old").await?;
    write(&format!(
        "{{name: usual, infraStorageClassName: {WAITING_CLASS}}}"
    ))?;
    let is_remapped = |class: &Value| class["parameters"]["infraStorageClassName"] == WAITING_CLASS;
    api.until(STORAGE_CLASS, "usual", is_remapped).await?;
    api.until_gone(STORAGE_CLASS, "old").await?;
    api.until_gone(SNAPSHOT_CLASS, "old").await?;
    assert_refused(
        csi.create("pvc-3", SMALL).await,
        Code::InvalidArgument,
        "default storage class",
    );
    assert_eq!(api.get(STORAGE_CLASS, "taken").await?, own);

    // A volume of a domain that is no longer listed must not pass for deleted.
    sandbox::write(&file, "")?;
    api.until_gone(STORAGE_CLASS, "usual").await?;
    assert_refused(
        csi.delete(&volume).await,
        Code::FailedPrecondition,
        "no failure domain",
    );
    Ok(())
}

async fn a_wrong_setting_is_named_at_the_start() -> Result<()> {
    let controller = "--run-node-service=false --infra-cluster-labels=a=b";
    let config = |text: &str| {
        anyhow::Ok(format!(
            "{controller} --config={}",
            sandbox::write(&unique("config"), text)?
        ))
    };
    for (arguments, words) in [
        ("--run-node-service=false".into(), "needs --infra-cluster-labels"),
        ("--run-controller-service=false".into(), "needs --node-name"),
        (controller.into(), "give --infra-cluster-kubeconfig"),
        (
            format!("{controller} --config={}/absent", sandbox::STATE),
            "absent: No such file",
        ),
        (config("\nallowAll: [a]")?, "line 2"),
        (
            config("failureDomains: [{name: a, kubeconfig: b}]")?,
            "need --topology",
        ),
    ] {
        let error = run(&mut command(sandbox::built("capkv-csi"), &arguments))
            .await
            .unwrap_err()
            .to_string();
        assert!(error.contains(words) && error.lines().count() <= 2, "{error}");
    }
    Ok(())
}
