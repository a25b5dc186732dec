//! Flags, logs, probes, leases and exits.

use anyhow::{Context, Result};
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::process::{Signal, command};
use capkv_lab::relay::Relay;
use capkv_lab::wait::eventually;
use capkv_lab::{network, sandbox};
use serde_json::{Value, json};

use crate::support::fixtures::*;
use crate::support::metrics::Metrics;
use crate::support::tenant::Tenant;

capkv_lab::tests![
    bad_input_is_one_line_and_a_failure,
    go_flags_warn_once_in_json_logs,
    an_old_cluster_api_is_named,
    filters_leave_other_objects_alone,
    cross_namespace_use_can_be_allowed,
    a_restart_changes_nothing,
    a_reset_connection_causes_no_list_and_no_read,
    one_provider_leads_until_its_api_server_is_lost,
    the_ccm_waits_for_the_go_ccms_lease,
];

async fn bad_input_is_one_line_and_a_failure() -> Result<()> {
    let config = |text: &str| {
        anyhow::Ok(format!(
            "--cloud-config={}",
            sandbox::write(&unique("config"), text)?
        ))
    };
    for (program, arguments, named) in [
        ("provider", "--leader-elekt".into(), "--leader-elekt"),
        ("provider", "--concurrency=none".into(), "--concurrency"),
        (
            "provider",
            "--leader-elect-renew-deadline=1m".into(),
            "--leader-elect-renew-deadline",
        ),
        (
            "provider",
            "--kubeconfig=/run/lab/absent".into(),
            "/run/lab/absent",
        ),
        ("ccm", String::new(), "--cloud-config"),
        ("ccm", "--cloud-config=/run/lab/absent".into(), "/run/lab/absent"),
        ("ccm", config("")? + " --cloud-provider=aws", "--cloud-provider"),
        ("ccm", config("loadBalancer:\n  enabled: perhaps\n")?, "line 2"),
        ("ccm", config("namespace: a\n")? + " --fleet", "--fleet"),
        ("ccm", config("")? + " --namespace=a", "--fleet"),
        ("ccm", config("namespace: Not/Valid\n")?, "namespace"),
        (
            "ccm",
            config(&format!(
                "namespaceFile: {}",
                sandbox::write(&unique("file"), "a: b")?
            ))?,
            "namespaceFile",
        ),
    ] {
        let output = command(sandbox::built(&format!("capkv-{program}")), &arguments)
            .output()
            .await?;
        let said = String::from_utf8(output.stderr)?;
        assert!(
            matches!(output.status.code(), Some(1 | 2)),
            "{arguments}: {}",
            output.status
        );
        assert!(
            said.lines().count() == 1 && said.contains(named),
            "{arguments}: {said}"
        );
    }
    Ok(())
}

async fn go_flags_warn_once_in_json_logs() -> Result<()> {
    let port = network::next_port();
    let arguments = format!(
        "--namespace=unused --health_addr=:{port} --feature-gates=MachinePool=false --logging-format=json -v 2"
    );
    let mut provider = provider(unattended().await?, &arguments).await?;
    for probe in ["readyz", "healthz"] {
        eventually(|| async { network::get(&format!("http://127.0.0.1:{port}/{probe}")).await }).await?;
    }
    assert_eq!(provider.terminate().await?.code(), Some(0));
    let lines: Vec<Value> = provider.log().lines().map(str::parse).collect::<Result<_, _>>()?;
    let warned: Vec<_> = lines
        .iter()
        .filter(|line| line["level"] == "WARN")
        .map(|line| &line["flag"])
        .collect();
    assert_eq!(warned, ["--feature-gates"]);
    Ok(())
}

async fn an_old_cluster_api_is_named() -> Result<()> {
    let plane = provider_plane(&unique("old"), &[]).await?;
    let old = Kind {
        api_version: "cluster.x-k8s.io/v1beta1",
        ..CLUSTER
    };
    plane
        .api
        .create(CRD, "clusters.cluster.x-k8s.io", old.minimal_crd())
        .await?;
    let mut provider = provider(&plane, "").await?;
    assert_eq!(provider.ended_soon().await?.code(), Some(1));
    until_logged(&provider, "Cluster API 1.11 or later").await
}

async fn filters_leave_other_objects_alone() -> Result<()> {
    let (plane, mut namespaces) = (unattended().await?, Vec::new());
    let labelled =
        |value: &str| json!({ "metadata": { "labels": { "cluster.x-k8s.io/watch-filter": value } } });
    let managed = json!({ "metadata": { "annotations": { "cluster.x-k8s.io/managed-by": "" } } });
    for _ in 0..2 {
        namespaces.push(plane.namespace(&unique("test")).await?);
    }
    let (api, outside) = (&namespaces[0], &namespaces[1]);
    let ignored = [
        (outside, outside.create(KV_CLUSTER, "a", labelled("blue")).await?),
        (api, api.create(KV_CLUSTER, "a", labelled("green")).await?),
        (
            api,
            api.create(KV_CLUSTER, "b", merged(labelled("blue"), managed))
                .await?,
        ),
    ];
    cluster(api, labelled("blue")).await?;
    let metrics = Metrics::of_provider();
    let arguments = format!(
        "--namespace={} --watch-filter=blue --concurrency=1 {}",
        api.namespace,
        metrics.flags()
    );
    let _provider = provider(plane, &arguments).await?;
    api.until_reason(KV_CLUSTER, "c", "Ready").await?;
    // Once none waits, the one worker can take a new edit only after it has judged them all.
    metrics
        .until(r#"capkv_queue_depth{kind="KubevirtCluster"}"#, |depth| depth == 0)
        .await?;
    let edited = api
        .patch(
            KV_CLUSTER,
            "c",
            json!({ "spec": { "networkKeepsAddresses": true } }),
        )
        .await?;
    api.until(KV_CLUSTER, "c", |cluster| {
        cluster["status"]["observedGeneration"] == edited["metadata"]["generation"]
    })
    .await?;
    for (api, object) in ignored {
        assert_eq!(api.get(KV_CLUSTER, name(&object)).await?, object);
    }
    Ok(())
}

async fn cross_namespace_use_can_be_allowed() -> Result<()> {
    let plane = unattended().await?;
    let (api, other) = (
        plane.namespace(&unique("test")).await?,
        plane.namespace(&unique("test")).await?,
    );
    let _provider = provider(
        plane,
        &format!("--namespace={} --allow-cross-namespace", api.namespace),
    )
    .await?;
    let elsewhere = json!({ "metadata": { "namespace": other.namespace } });
    ready_cluster(
        &api,
        json!({ "spec": { "controlPlaneServiceTemplate": elsewhere } }),
    )
    .await?;
    machine(
        &api,
        "m",
        json!({ "spec": { "virtualMachineTemplate": elsewhere } }),
    )
    .await?;
    api.until_reason(KV_MACHINE, "m", "Ready").await?;
    tokio::try_join!(other.get(VM, "m"), other.get(SERVICE, "c-lb")).map(drop)
}

async fn a_restart_changes_nothing() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let arguments = format!("--namespace={} --concurrency=1", api.namespace);
    let mut first = provider(plane, &arguments).await?;
    ready_cluster(&api, json!({})).await?;
    ready_machine(&api, "m").await?;
    api.until(VM, "m", |vm| vm["status"]["ready"] == true).await?;
    first.terminate().await?;
    let objects = [
        (KV_CLUSTER, "c"),
        (KV_MACHINE, "m"),
        (SERVICE, "c-lb"),
        (SECRET, "m-userdata"),
        (VM, "m"),
    ];
    let snapshot = || futures::future::try_join_all(objects.map(|(kind, name)| api.get(kind, name)));
    let before = snapshot().await?;
    let _second = provider(plane, &arguments).await?;
    ready_machine(&api, "n").await?;
    assert_eq!(snapshot().await?, before);
    Ok(())
}

async fn one_provider_leads_until_its_api_server_is_lost() -> Result<()> {
    let mut plane = provider_plane(&unique("leases"), &[&CLUSTER_API, &KUBEVIRT]).await?;
    let leases = plane.api.within(PROVIDER_NAMESPACE);
    let holder = async || {
        anyhow::Ok(
            leases.get(LEASE, "controller-leader-election-capk").await?["spec"]["holderIdentity"].take(),
        )
    };

    // So long a lease that only its release can explain the handover.
    let mut first = provider(&plane, "--leader-elect --leader-elect-lease-duration=1h").await?;
    until_logged(&first, "started").await?;
    let (first_holder, port) = (holder().await?, network::next_port());
    let mut second = provider(&plane, &format!("--leader-elect --health-addr=:{port}")).await?;
    eventually(|| async { network::get(&format!("http://127.0.0.1:{port}/readyz")).await }).await?;
    until_logged(&second, "waiting for the lease").await?;
    assert!(!second.log().contains("started"));
    assert!(first.terminate().await?.success());
    until_logged(&second, "started").await?;
    assert_ne!(holder().await?, first_holder);

    plane.api_server.signal(Signal::KILL)?;
    assert_eq!(second.ended_soon().await?.code(), Some(1));
    until_logged(&second, "lost the lease").await?;
    plane.restart().await?;
    until_logged(&provider(&plane, "--leader-elect").await?, "started").await
}

async fn the_ccm_waits_for_the_go_ccms_lease() -> Result<()> {
    const NAME: &str = "cloud-controller-manager";
    let (tenant, port) = (Tenant::start().await?, network::next_port());
    let leases = tenant.plane.api.within("kube-system");
    leases
        .create(
            LEASE,
            NAME,
            json!({ "spec": { "holderIdentity": "go", "leaseDurationSeconds": 3600 } }),
        )
        .await?;
    let mut ccm = tenant.ccm(
        "",
        &format!("--cloud-provider=kubevirt --authentication-skip-lookup=true --secure-port={port}"),
    )?;
    until_logged(&ccm, "held by go").await?;
    network::get(&format!("https://127.0.0.1:{port}/healthz")).await?;
    assert!(!ccm.log().contains("started"));
    leases
        .patch(LEASE, NAME, json!({ "spec": { "leaseDurationSeconds": 1 } }))
        .await?;
    until_logged(&ccm, "started").await?;
    assert!(ccm.terminate().await?.success());
    let lease = leases.get(LEASE, NAME).await?;
    assert_eq!(lease["spec"]["holderIdentity"].as_str().context("no holder")?, "");
    Ok(())
}

async fn a_reset_connection_causes_no_list_and_no_read() -> Result<()> {
    let plane = unattended().await?;
    let api = plane.namespace(&unique("test")).await?;
    let (relay, metrics) = (Relay::to(plane).await?, Metrics::of_provider());
    let kubeconfig = relay.kubeconfig_of(PROVIDER_NAMESPACE, "capk-manager").await?;
    let arguments = format!(
        "--kubeconfig={kubeconfig} --namespace={} {}",
        api.namespace,
        metrics.flags()
    );
    let _provider = provider(plane, &arguments).await?;
    ready_cluster(&api, json!({})).await?;
    ready_machine(&api, "m").await?;
    poke(&api, "m").await?;
    let requests = |verb: &str| format!(r#"capkv_api_requests_total{{cluster="management",verb="{verb}","#);
    let reads = async || {
        anyhow::Ok((
            metrics.sum(&requests("list")).await?,
            metrics.sum(&requests("get")).await?,
        ))
    };
    let (before, watches) = (reads().await?, metrics.sum(&requests("watch")).await?);
    assert!(before.0 > 0 && watches > 0);

    relay.reset();
    metrics
        .until(&requests("watch"), |count| count >= 2 * watches)
        .await?;
    poke(&api, "m").await?;
    assert_eq!(reads().await?, before);
    Ok(())
}
