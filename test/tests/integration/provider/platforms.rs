//! Platforms that manage the KubevirtCluster themselves, or bring CRDs of their own.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::{Plane, upstream};
use capkv_lab::process::run;
use capkv_lab::stand_in::cluster_api::is_provisioned;
use capkv_lab::suite;
use serde_json::{Value, json};

use crate::support::fixtures::*;

capkv_lab::tests![
    a_managers_word_provisions_the_cluster_and_its_ccm_goes_with_it,
    statuses_are_valid_where_a_message_may_not_be_empty,
    what_the_go_crds_accept_ours_accept_by_any_kind_of_apply needs suite::upstream(),
];

const GO_KINDS: [Kind; 4] = [KV_CLUSTER, KV_CLUSTER_TEMPLATE, KV_MACHINE, KV_MACHINE_TEMPLATE];

async fn a_managers_word_provisions_the_cluster_and_its_ccm_goes_with_it() -> Result<()> {
    let api = namespace().await?;
    let labels = json!({ CLUSTER_NAME: "c", "capk.cluster.x-k8s.io/template-kind": "extra-resource" });
    let pod = json!({ "metadata": { "labels": labels }, "spec": { "containers": [{ "name": "c", "image": "none" }] } });
    let spec = json!({ "replicas": 0, "selector": { "matchLabels": labels }, "template": pod });
    api.create(
        DEPLOYMENT,
        "ccm",
        json!({ "metadata": { "labels": labels }, "spec": spec }),
    )
    .await?;
    api.create(CONFIG_MAP, "ccm", json!({ "metadata": { "labels": labels } }))
        .await?;
    cluster(
        &api,
        json!({ "metadata": { "annotations": { "cluster.x-k8s.io/managed-by": "kamaji" } } }),
    )
    .await?;
    let held = api
        .until(KV_CLUSTER, "c", |cluster| {
            cluster["metadata"]["finalizers"].is_array()
        })
        .await?;
    assert!(held["status"].is_null());

    api.patch_status(KV_CLUSTER, "c", json!({ "ready": true }))
        .await?;
    let provisioned = api.until(KV_CLUSTER, "c", is_provisioned).await?;
    assert_eq!(
        provisioned["status"],
        json!({ "ready": true, "initialization": { "provisioned": true } })
    );
    api.delete(KV_CLUSTER, "c").await?;
    api.until_gone(KV_CLUSTER, "c").await?;
    assert!(api.find(DEPLOYMENT, "ccm").await?.is_none() && api.find(CONFIG_MAP, "ccm").await?.is_none());
    Ok(())
}

/// As HyperShift's CRDs have them: no empty message, and none of the fields that the newer contract added.
async fn statuses_are_valid_where_a_message_may_not_be_empty() -> Result<()> {
    let (plane, _stand_ins) = start_unattended(&unique("platform")).await?;
    for kind in [KV_CLUSTER, KV_MACHINE] {
        let name = crd_name(kind);
        let mut versions = plane.api.get(CRD, &name).await?["spec"]["versions"].take();
        let status = &mut versions[0]["schema"]["openAPIV3Schema"]["properties"]["status"]["properties"];
        let condition = json!({ "message": { "minLength": 1 }, "reason": { "minLength": 1 }, "observedGeneration": null });
        let older = json!({ "initialization": null, "observedGeneration": null, "conditions": { "items": { "properties": condition } } });
        *status = merged(status.take(), older);
        plane
            .api
            .patch(CRD, &name, json!({ "spec": { "versions": versions } }))
            .await?;
    }
    let (api, _provider) = (plane.namespace("hosted").await?, provider(&plane, "").await?);
    ready_cluster(&api, json!({})).await?;
    let machine = ready_machine(&api, "m").await?;
    assert!(machine["status"]["ready"] == true && machine["status"]["initialization"].is_null());
    Ok(())
}

fn crd_name(kind: Kind) -> String {
    format!("{}.{}", kind.plural(), kind.group_and_version().0)
}

/// The least value that a schema accepts.
fn least(schema: &Value) -> Value {
    match text(&schema["type"]) {
        "object" => items(&schema["required"])
            .iter()
            .map(|name| (text(name), least(&schema["properties"][text(name)])))
            .collect(),
        "array" => json!([]),
        "integer" => json!(1),
        "boolean" => json!(true),
        _ => items(&schema["enum"]).first().cloned().unwrap_or(json!("a")),
    }
}

/// Values for a schema, in each of which one field is null, empty or plain, as a template may leave it.
fn probes(schema: &Value, depth: usize) -> Vec<Value> {
    let mut values = vec![Value::Null, least(schema)];
    match text(&schema["type"]) {
        "string" => values.push(json!("")),
        "object" if schema["x-kubernetes-preserve-unknown-fields"] == true => {
            for field in ["labels", "annotations"] {
                values.extend(
                    [json!(null), json!({ "a": null }), json!({ "a": "b" })].map(|map| json!({ field: map })),
                );
            }
            values.push(json!({ "name": "a", "namespace": null, "creationTimestamp": null }));
        }
        "object" => {
            if schema["additionalProperties"].is_object() {
                values.push(json!({ "a": null }));
            }
            // Ours takes any VM spec, so only the top of that is tried.
            let depth = if schema["properties"]["runStrategy"].is_object() {
                1
            } else {
                depth
            };
            for (name, field) in schema["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .filter(|_| depth > 0)
            {
                for probe in probes(field, depth - 1) {
                    let mut value = least(schema);
                    value[name] = probe;
                    values.push(value);
                }
            }
        }
        _ => {}
    }
    values
}

async fn what_the_go_crds_accept_ours_accept_by_any_kind_of_apply() -> Result<()> {
    let go = Plane::start(&unique("go")).await?;
    run(go
        .kubectl("create -f")
        .arg(upstream().context("no upstream")?.join("go-provider/crds")))
    .await?;
    go.until_crds_established().await?;
    let (theirs, ours) = (
        go.api.within("default"),
        unattended().await?.namespace(&unique("test")).await?,
    );
    let (mut accepted, mut refused) = (0, Vec::new());
    for kind in GO_KINDS {
        let crd = go.api.get(CRD, &crd_name(kind)).await?;
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
        for api in [&theirs, &ours] {
            api.create(kind, "old", json!({ "spec": least(schema) })).await?;
        }
        for spec in probes(schema, usize::MAX) {
            // kubectl's own apply is a creation, and from then on a merge patch.
            let outcomes = async |api: &Api| {
                let object = || json!({ "spec": spec });
                [
                    api.dry_run(kind, "new", object()).await,
                    api.patch(kind, "old?dryRun=All", object()).await,
                    api.dry_run_apply(kind, "new", object()).await,
                ]
            };
            let (theirs, ours) = tokio::join!(outcomes(&theirs), outcomes(&ours));
            for (_, ours) in theirs.iter().zip(ours).filter(|(theirs, _)| theirs.is_ok()) {
                accepted += 1;
                refused.extend(
                    ours.err()
                        .map(|error| format!("{} {spec}: {error:.200}", kind.name)),
                );
            }
        }
    }
    assert!(
        refused.is_empty() && accepted > 300,
        "of {accepted}: {refused:#?}"
    );
    Ok(())
}
