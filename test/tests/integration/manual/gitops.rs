//! The Kluctl example, rendered by a Jinja library and applied on the server side, as Kluctl would.

use anyhow::Result;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::process::feed;
use capkv_lab::sandbox;
use capkv_lab::stand_in::cluster_api;
use capkv_runtime::digest;
use serde_json::{Value, json};

use crate::support::fixtures::*;

capkv_lab::tests![the_project_applies_twice_and_prunes_clean];

const TRACKING: &str = "kluctl.io/discriminator";

fn read(file: &str) -> Result<String> {
    Ok(std::fs::read_to_string(
        sandbox::repository().join("examples/kluctl").join(file),
    )?)
}

fn render(target: &str, edit: Value) -> Result<Vec<Value>> {
    let mut jinja = minijinja::Environment::new();
    jinja.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    jinja.add_filter("sha256", |text: &str, digits: usize| {
        digest::hex(&[text.as_bytes()], digits)
    });
    let variables = merged(
        serde_saphyr::from_str(&read(&format!("targets/{target}.yaml"))?)?,
        edit,
    );
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&jinja.render_str(&read("cluster/cluster.yaml")?, variables)?)?;
    let marks =
        json!({ "labels": { TRACKING: target }, "annotations": { "kluctl.io/force-managed": "true" } });
    // Some tools label what looks like a template too.
    let inner = json!({ "spec": { "template": with_vm(json!({ "template": { "metadata": marks } })) } });
    let track = |object: Value| match text(&object["kind"]) {
        "KubevirtMachineTemplate" => merged(object, inner.clone()),
        "KubevirtCluster" => merged(
            object,
            json!({ "spec": { "controlPlaneServiceTemplate": { "metadata": marks } } }),
        ),
        _ => object,
    };
    Ok(objects
        .into_iter()
        .map(|object| merged(track(object), json!({ "metadata": marks })))
        .collect())
}

async fn kubectl(arguments: &str, objects: &[Value]) -> Result<String> {
    let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects });
    feed(
        &mut management().await?.kubectl(&format!("{arguments} -f -")),
        &list.to_string(),
    )
    .await
}

async fn the_project_applies_twice_and_prunes_clean() -> Result<()> {
    const AS_KLUCTL: &str = "--server-side --field-manager=kluctl";
    let plane = management().await?;
    let api = plane.namespace("staging").await?;
    plane.namespace("production").await?;
    for target in ["staging", "production"] {
        kubectl(
            &format!("apply {AS_KLUCTL} --dry-run=server"),
            &render(target, json!({}))?,
        )
        .await?;
    }
    let objects = render("staging", json!({}))?;
    kubectl(&format!("apply {AS_KLUCTL}"), &objects).await?;
    let first = api
        .until(KV_CLUSTER, "staging", |cluster| cluster["status"].is_object())
        .await?;
    assert_eq!(
        json!([
            first["status"]["observedGeneration"],
            condition(&first, "Ready")["status"]
        ]),
        json!([1, "False"])
    );
    let _cluster_api = cluster_api::start(&api, shared_tenant().await?);
    api.until_all_ready(KV_MACHINE, 3).await?;
    for template in api.list(KV_MACHINE_TEMPLATE, "").await? {
        api.until(KV_MACHINE_TEMPLATE, name(&template), |template| {
            template["status"]["observedGeneration"] == 1
        })
        .await?;
    }

    let specs = async || {
        kubectl(
            "get -o jsonpath={range.items[*]}{.metadata.generation}{.spec}{end}",
            &objects,
        )
        .await
    };
    let before = specs().await?;
    kubectl(&format!("apply {AS_KLUCTL}"), &objects).await?;
    assert!(before.contains("controlPlaneEndpoint") && specs().await? == before);
    for kind in [VM, VMI, SECRET, SERVICE] {
        for object in api.list(kind, "").await? {
            assert!(
                !object["metadata"].to_string().contains("kluctl"),
                "{} {} is tracked",
                kind.name,
                name(&object)
            );
        }
    }

    let kept = render("staging", json!({ "cluster": { "pools": { "batch": null } } }))?;
    let pruned: Vec<_> = objects
        .iter()
        .filter(|object| !kept.contains(object))
        .cloned()
        .collect();
    kubectl("delete --wait=false", &pruned).await?;
    api.until_gone(KV_MACHINE, "staging-batch-0").await?;
    assert_eq!(
        (
            api.list(VM, "").await?.len(),
            api.find(SECRET, "staging-batch-0-userdata").await?
        ),
        (2, None)
    );
    kubectl("delete --wait=false", &kept).await?;
    api.until_none(
        &[
            CLUSTER,
            KV_CLUSTER,
            KV_MACHINE,
            KV_MACHINE_TEMPLATE,
            VM,
            VMI,
            SECRET,
            SERVICE,
        ],
        "",
    )
    .await
}
