//! The Go provider's objects and templates.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::manifest;
use capkv_lab::plane::upstream;
use capkv_lab::process::{feed, run};
use capkv_lab::stand_in::cluster_api::{is_provisioned, part_of, reference};
use capkv_lab::stand_in::go_provider::BOOTSTRAP_DATA;
use capkv_lab::stand_in::ssh_guest::SshGuest;
use capkv_lab::wait::eventually;
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::layout::Layout;

capkv_lab::tests![
    the_go_templates_work_unedited needs capkv_lab::suite::upstream(),
    what_we_store_fits_the_go_schemas needs capkv_lab::suite::upstream(),
];
in_both_layouts![
    running_machines_are_adopted_untouched,
    user_data_left_without_a_vm_is_taken_only_if_it_is_this_machines,
    a_vm_never_seen_is_not_given_up_for_lost,
    user_data_left_without_a_vm_goes_with_its_machine,
];

const MADE: [Kind; 4] = [VM, VMI, SECRET, SERVICE];

async fn running_machines_are_adopted_untouched(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    let pause = async |paused: bool| {
        api.patch(CLUSTER, "c", json!({ "spec": { "paused": paused } }))
            .await
    };
    layout.go_provider().leave_cluster().await?;
    pause(true).await?;
    layout.go_provider().leave_machine("m").await?;
    let old_shape = |kind| json!({ "type": kind, "status": "True", "severity": "", "lastTransitionTime": "2025-01-01T00:00:00Z" });
    let conditions = ["Ready", "VMProvisioned", "BootstrapExecSucceeded"].map(old_shape);
    api.patch_status(
        KV_MACHINE,
        "m",
        json!({ "conditions": conditions, "failureReason": "UpdateError" }),
    )
    .await?;
    let (made, user_data) = (
        infra.identities(&MADE).await?,
        infra.get(SECRET, "m-userdata").await?,
    );
    let (vm, service) = (infra.get(VM, "m").await?, infra.get(SERVICE, "c-lb").await?);
    pause(false).await?;

    assert!(is_provisioned(&api.until_reason(KV_CLUSTER, "c", "Ready").await?));
    let adopted = api.until_reason(KV_MACHINE, "m", "Ready").await?;
    assert!(is_provisioned(&adopted) && adopted["status"]["failureReason"].is_null());
    assert_eq!(
        condition(&adopted, "Ready")["lastTransitionTime"],
        "2025-01-01T00:00:00Z"
    );
    api.annotate(SECRET, "m", "touched", Some("")).await?;
    poke(api, "m").await?;
    assert_eq!(infra.identities(&MADE).await?, made);
    assert_eq!(infra.get(SECRET, "m-userdata").await?["data"], user_data["data"]);
    assert_eq!(infra.get(VM, "m").await?["spec"], vm["spec"]);
    assert_eq!(infra.get(SERVICE, "c-lb").await?["spec"], service["spec"]);

    api.patch(
        SECRET,
        "m",
        json!({ "stringData": { "value": format!("{BOOTSTRAP_DATA}renewed: true\n") } }),
    )
    .await?;
    let rewritten = infra
        .until(SECRET, "m-userdata", |secret| secret["data"] != user_data["data"])
        .await?;
    let rewritten = String::from_utf8(decode(&rewritten["data"]["userdata"])?)?;
    assert!(
        rewritten.contains("renewed") && rewritten.contains("capk"),
        "{rewritten}"
    );
    api.delete(KV_MACHINE, "m").await?;
    api.delete(KV_CLUSTER, "c").await?;
    infra.until_none(&[VM, VMI, SERVICE], "").await?;
    infra.until_gone(SECRET, "m-userdata").await
}

async fn user_data_left_without_a_vm_is_taken_only_if_it_is_this_machines(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    for (name, data, reason) in [
        ("ours", USER_DATA, "Ready"),
        ("theirs", "other", "UserDataNameConflict"),
    ] {
        let left = json!({ "type": "cluster.x-k8s.io/secret", "stringData": { "userdata": data } });
        infra.create(SECRET, &format!("{name}-userdata"), left).await?;
        machine(api, name, json!({})).await?;
        api.until_reason(KV_MACHINE, name, reason).await?;
    }
    Ok(())
}

async fn a_vm_never_seen_is_not_given_up_for_lost(layout: Layout) -> Result<()> {
    let api = &layout.api;
    layout.ready_cluster(json!({})).await?;
    machine(api, "m", json!({ "spec": { "providerID": "kubevirt://m" } })).await?;
    api.until_reason(KV_MACHINE, "m", "VMNotFound").await?;
    poke(api, "m").await?;
    assert!(remediation_request(&api.get(MACHINE, "m").await?).is_null());
    Ok(())
}

/// Our kinds in one of the Go provider's templates, for the cluster `c`.
fn go_template(flavor: &str, namespace: &str) -> Result<Vec<Value>> {
    let file = upstream()
        .context("no upstream")?
        .join(format!("go-provider/templates/cluster-template{flavor}.yaml"));
    let value_of = |variable: &str| match variable {
        "CLUSTER_NAME" => Some("c".into()),
        "NAMESPACE" => Some(namespace.into()),
        "ROOT_VOLUME_SIZE" => Some("1Gi".into()),
        _ => Some("any".into()),
    };
    let mut objects: Vec<Value> =
        serde_saphyr::from_multiple(&manifest::render(&std::fs::read_to_string(file)?, value_of)?)?;
    objects.retain(|object| object["apiVersion"] == KV_CLUSTER.api_version);
    Ok(objects)
}

async fn the_go_templates_work_unedited() -> Result<()> {
    let plane = management().await?;
    for flavor in [
        "",
        "-kccm",
        "-lb-kccm",
        "-persistent-storage-kccm",
        "-ext-infra",
        "-passt-kccm",
    ] {
        let (api, mut infra) = Layout::together()
            .await
            .map(|layout| (layout.api, layout.infra))?;
        if flavor == "-ext-infra" {
            let apart = Layout::apart().await?;
            let metadata =
                json!({ "annotations": { "capk.cluster.x-k8s.io/allowed-namespaces": api.namespace } });
            let secret =
                json!({ "metadata": metadata, "data": apart.api.get(SECRET, "infra").await?["data"] });
            api.within("capk-system")
                .create(SECRET, "external-infra-kubeconfig", secret)
                .await?;
            infra = apart.infra;
        }
        let objects =
            json!({ "apiVersion": "v1", "kind": "List", "items": go_template(flavor, &api.namespace)? });
        plane.apply(&objects.to_string()).await?;
        let owner = api
            .create(
                CLUSTER,
                "c",
                json!({ "spec": { "infrastructureRef": reference(KV_CLUSTER, "c") } }),
            )
            .await?;
        api.patch(KV_CLUSTER, "c", json!({ "metadata": part_of(&owner) }))
            .await?;
        api.until_reason(KV_CLUSTER, "c", "Ready").await?;
        reach(&api, "infrastructureProvisioned").await?;

        let mut guests = Vec::new();
        for template in api.list(KV_MACHINE_TEMPLATE, "").await? {
            let (vm, mut patch) = (name(&template), template["spec"]["template"].clone());
            patch["spec"]
                .as_object_mut()
                .context("no spec")?
                .entry("virtualMachineBootstrapCheck")
                .or_insert(Value::Null);
            machine(&api, vm, patch).await?;
            if flavor == "-passt-kccm" {
                assert_explains(
                    &api.until_reason(KV_MACHINE, vm, "VMCreateFailed").await?,
                    "discontinued",
                );
                continue;
            }
            guests.push(SshGuest::boot(&infra, vm).await?);
            guests.iter().try_for_each(SshGuest::finish_bootstrap)?;
        }
        if flavor != "-passt-kccm" {
            api.until_all_ready(KV_MACHINE, 2).await.context(flavor)?;
        }
    }
    Ok(())
}

async fn what_we_store_fits_the_go_schemas() -> Result<()> {
    let (layout, old) = (
        Layout::together().await?,
        capkv_lab::plane::Plane::start(&unique("go")).await?,
    );
    let crds = upstream().context("no upstream")?.join("go-provider/crds");
    run(old.kubectl("create -f").arg(crds)).await?;
    old.until_crds_established().await?;
    old.namespace(&layout.api.namespace).await?;
    layout.ready_cluster(json!({})).await?;
    ready_machine(&layout.api, "m").await?;
    for (kind, name) in [(KV_CLUSTER, "c"), (KV_MACHINE, "m")] {
        let mut object = layout.api.get(kind, name).await?;
        let status = object["status"].take();
        let object = merged(
            object,
            json!({ "status": null, "metadata": { "resourceVersion": null, "managedFields": null } }),
        );
        eventually(async || {
            feed(
                &mut old.kubectl("create --validate=strict -f -"),
                &object.to_string(),
            )
            .await
        })
        .await?;
        assert_eq!(
            old.api
                .within(&layout.api.namespace)
                .patch_status(kind, name, status)
                .await?["status"]["ready"],
            true
        );
    }
    Ok(())
}

async fn user_data_left_without_a_vm_goes_with_its_machine(layout: Layout) -> Result<()> {
    let Layout { api, infra, .. } = &layout;
    layout.ready_cluster(json!({})).await?;
    infra
        .create(
            SECRET,
            "m-userdata",
            json!({ "type": "cluster.x-k8s.io/secret", "stringData": { "userdata": USER_DATA } }),
        )
        .await?;
    let finalizers = ["kubevirtmachine.infrastructure.cluster.x-k8s.io"];
    machine(
        api,
        "m",
        json!({ "metadata": { "finalizers": finalizers }, "spec": { "providerID": "kubevirt://m" } }),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "VMNotFound").await?;
    api.delete(KV_MACHINE, "m").await?;
    infra.until_gone(SECRET, "m-userdata").await
}
