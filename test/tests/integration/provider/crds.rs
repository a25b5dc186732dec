use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::plane::upstream;
use capkv_lab::process::{feed, run};
use capkv_lab::wait::eventually;
use capkv_lab::{network, pki, sandbox, suite};
use serde_json::{Value, json};

use crate::support::fixtures::*;

capkv_lab::tests![
    every_go_field_and_default_is_kept needs suite::upstream(),
    kubectl_says_why_and_explains,
    a_cluster_template_is_immutable,
    a_machine_template_is_open_only_to_the_topology_dry_run,
    the_webhook_serves_a_renewed_certificate,
    a_template_with_empty_labels_can_be_applied_again_and_used,
];

async fn every_go_field_and_default_is_kept() -> Result<()> {
    fn compare(path: &str, theirs: &Value, ours: &Value) {
        assert!(!ours.is_null(), "{path} is missing");
        let is_open = ours["x-kubernetes-preserve-unknown-fields"] == true;
        assert!(
            ours["type"] == theirs["type"] || (is_open && ours["type"].is_null()),
            "{path} has another type"
        );
        assert_eq!(ours["default"], theirs["default"], "the default of {path}");
        for required in items(&ours["required"]) {
            assert!(
                items(&theirs["required"]).contains(required),
                "{path}.{required} has become required"
            );
        }
        for (name, field) in theirs["properties"].as_object().into_iter().flatten() {
            if !(is_open && ours["properties"][name].is_null()) {
                compare(&format!("{path}.{name}"), field, &ours["properties"][name]);
            }
        }
        if !theirs["items"].is_null() && !is_open {
            compare(&format!("{path}[]"), &theirs["items"], &ours["items"]);
        }
    }
    let api = &management().await?.api;
    for kind in [KV_CLUSTER, KV_CLUSTER_TEMPLATE, KV_MACHINE, KV_MACHINE_TEMPLATE] {
        let (group, plural) = (kind.group_and_version().0, kind.plural());
        let file = upstream()
            .context("no upstream")?
            .join(format!("go-provider/crds/{group}_{plural}.yaml"));
        let theirs: Value = serde_saphyr::from_str(&std::fs::read_to_string(file)?)?;
        let ours = api.get(CRD, &format!("{plural}.{group}")).await?;
        let [theirs, ours] = [&theirs, &ours].map(|crd| &crd["spec"]);
        assert_eq!(ours["names"], theirs["names"]);
        let [theirs, ours] = [theirs, ours].map(|spec| &spec["versions"][0]);
        assert_eq!(ours["subresources"]["status"], theirs["subresources"]["status"]);
        compare(
            kind.name,
            &theirs["schema"]["openAPIV3Schema"],
            &ours["schema"]["openAPIV3Schema"],
        );
    }
    Ok(())
}

async fn kubectl_says_why_and_explains() -> Result<()> {
    let (plane, api) = (management().await?, namespace().await?);
    cluster(&api, json!({})).await?;
    machine(&api, "m", json!({})).await?;
    api.until_reason(KV_MACHINE, "m", "WaitingForClusterInfrastructure")
        .await?;
    let table =
        run(&mut plane.kubectl(&format!("get -n {} kubevirtmachines -o wide", api.namespace))).await?;
    let row: Vec<_> = table
        .lines()
        .nth(1)
        .context("no row")?
        .split_whitespace()
        .collect();
    assert_eq!(
        row[..5],
        ["m", "c", "False", "WaitingForClusterInfrastructure", "False"]
    );
    assert!(table.contains("see its KubevirtCluster"), "{table}");
    let explain =
        async || run(&mut plane.kubectl("explain kubevirtmachine.spec.virtualMachineBootstrapCheck")).await;
    assert!(eventually(explain).await?.contains("checkStrategy"));
    Ok(())
}

async fn a_cluster_template_is_immutable() -> Result<()> {
    let api = namespace().await?;
    let typed = |kind| json!({ "spec": { "template": { "spec": { "controlPlaneServiceTemplate": { "spec": { "type": kind } } } } } });
    api.create(KV_CLUSTER_TEMPLATE, "t", typed("ClusterIP")).await?;
    api.patch(
        KV_CLUSTER_TEMPLATE,
        "t",
        json!({ "metadata": { "labels": { "a": "b" } } }),
    )
    .await?;
    let refusal = api
        .patch(KV_CLUSTER_TEMPLATE, "t", typed("LoadBalancer"))
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("immutable"), "{refusal}");
    Ok(())
}

async fn a_machine_template_is_open_only_to_the_topology_dry_run() -> Result<()> {
    let api = namespace().await?;
    api.create(
        KV_MACHINE_TEMPLATE,
        "t",
        json!({ "spec": { "template": { "spec": kubevirt_machine_spec() } } }),
    )
    .await?;
    eventually(|| {
        api.patch(
            KV_MACHINE_TEMPLATE,
            "t",
            json!({ "metadata": { "labels": { "a": "b" } } }),
        )
    })
    .await?;
    for (target, marked, allowed) in [
        ("t", false, false),
        ("t", true, false),
        ("t?dryRun=All", false, false),
        ("t?dryRun=All", true, true),
    ] {
        let edit = json!({
            "metadata": { "annotations": { "topology.cluster.x-k8s.io/dry-run": marked.then_some("") } },
            "spec": { "template": with_vm(json!({ "runStrategy": "Halted" })) },
        });
        match api.patch(KV_MACHINE_TEMPLATE, target, edit).await {
            Ok(_) => assert!(allowed, "{target} {marked}"),
            Err(refusal) => assert!(!allowed && refusal.to_string().contains("immutable"), "{refusal}"),
        }
    }
    Ok(())
}

async fn a_template_with_empty_labels_can_be_applied_again_and_used() -> Result<()> {
    let (plane, api) = (management().await?, namespace().await?);
    let mut spec = kubevirt_machine_spec();
    spec["virtualMachineTemplate"]["metadata"] = json!({ "labels": null, "annotations": { "a": "b" } });
    for (name, how) in [("client", ""), ("server", "--server-side")] {
        let template = json!({
            "apiVersion": KV_MACHINE_TEMPLATE.api_version, "kind": KV_MACHINE_TEMPLATE.name,
            "metadata": { "namespace": api.namespace, "name": name }, "spec": { "template": { "spec": spec } },
        });
        for _ in 0..2 {
            feed(
                &mut plane.kubectl(&format!("apply {how} -f -")),
                &template.to_string(),
            )
            .await?;
        }
    }
    ready_cluster(&api, json!({})).await?;
    machine(&api, "m", json!({})).await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    let object = json!({
        "apiVersion": KV_MACHINE.api_version, "kind": KV_MACHINE.name, "metadata": { "namespace": api.namespace, "name": "m" },
        "spec": { "virtualMachineTemplate": { "metadata": { "labels": { "empty": null }, "annotations": null } } },
    });
    feed(
        &mut plane.kubectl("apply --server-side --force-conflicts -f -"),
        &object.to_string(),
    )
    .await?;
    let seen = poke(&api, "m").await?;
    assert_eq!(
        seen["spec"]["virtualMachineTemplate"]["metadata"]["labels"],
        json!({ "empty": null })
    );
    Ok(())
}

async fn the_webhook_serves_a_renewed_certificate() -> Result<()> {
    let (folder, port) = (unique("certificates"), network::next_port());
    let renew = || {
        let identity = pki::issue(["127.0.0.1"])?;
        sandbox::write(&format!("{folder}/tls.key"), identity.key)?;
        sandbox::write(&format!("{folder}/tls.crt"), identity.certificate)?;
        anyhow::Ok(identity.authority)
    };
    // Any HTTP answer shows that the handshake passed.
    let is_trusted_by = async |authority: &str| {
        let file = capkv_lab::plane::kubeconfig(&format!("127.0.0.1:{port}"), authority, "", "");
        let mut config = kube::Config::try_from(kube::config::Kubeconfig::from_yaml(&file)?)?;
        (config.tls_server_name, config.default_retry) = (None, false);
        anyhow::Ok(
            kube::Client::try_from(config)?
                .send(http::Request::new(kube::client::Body::empty()))
                .await
                .is_ok(),
        )
    };
    let first = renew()?;
    let arguments = format!(
        "--namespace=unused --webhook-port={port} --webhook-cert-dir={}/{folder}",
        sandbox::STATE
    );
    let provider = provider(unattended().await?, &arguments).await?;
    until_logged(&provider, "started").await?;
    assert!(is_trusted_by(&first).await?);
    let second = renew()?;
    assert!(is_trusted_by(&second).await? && !is_trusted_by(&first).await?);
    sandbox::write(&format!("{folder}/tls.crt"), "half written")?;
    assert!(is_trusted_by(&second).await?);
    Ok(())
}
