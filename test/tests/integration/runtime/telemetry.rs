//! Metrics, traces and logs.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::body::Bytes;
use capkv_lab::api::*;
use capkv_lab::kinds::*;
use capkv_lab::management::PROVIDER_NAMESPACE;
use capkv_lab::network::{self, next_port};
use capkv_lab::plane::ADMIN_TOKEN;
use capkv_lab::process::Signal;
use capkv_lab::sandbox;
use capkv_lab::stand_in::{Task, addresses::MANUAL};
use capkv_lab::wait::eventually;
use parking_lot::Mutex;
use serde_json::json;

use crate::support::deployed::{flavors_ccm, install_monitoring};
use crate::support::fixtures::*;
use crate::support::metrics::Metrics;
use crate::support::tenant::*;

capkv_lab::tests![
    only_the_monitors_account_reads_the_metrics,
    both_controllers_tell_what_they_do_and_nothing_else,
    a_refused_write_counts_as_an_error,
];

async fn only_the_monitors_account_reads_the_metrics() -> Result<()> {
    let plane = management().await?;
    let api = plane.api.within(PROVIDER_NAMESPACE);
    install_monitoring().await?;
    api.patch(DEPLOYMENT, "capk-fleet", json!({ "spec": { "replicas": 1 } }))
        .await?;
    let monitor = api.get(SERVICE_MONITOR, "capkv").await?;
    let endpoint = &monitor["spec"]["endpoints"][0];
    let credentials = &endpoint["authorization"]["credentials"];
    let secret = api
        .until(SECRET, text(&credentials["name"]), |secret| {
            secret["data"].is_object()
        })
        .await?;
    let token = String::from_utf8(decode(&secret["data"][text(&credentials["key"])])?)?;
    let services = api.list(SERVICE, "app.kubernetes.io/part-of=capkv").await?;
    assert_eq!(services.len(), 2);
    for service in services {
        let url = eventually(|| async {
            let slice = api
                .list(SLICE, &format!("kubernetes.io/service-name={}", name(&service)))
                .await?
                .pop()
                .context("no slice")?;
            let port = items(&slice["ports"])
                .iter()
                .find(|port| port["name"] == endpoint["port"])
                .context("no port")?;
            let url = format!(
                "{}://{}:{}/metrics",
                text(&endpoint["scheme"]),
                text(&slice["endpoints"][0]["addresses"][0]),
                port["port"]
            );
            ensure!(
                network::get_as(Some(&token), &url)
                    .await?
                    .contains("capkv_leases{")
            );
            Ok(url)
        })
        .await?;
        for (token, code) in [
            (None, 401),
            (Some("made-up"), 401),
            (Some(&*api.token("default").await?), 403),
        ] {
            let refusal = network::get_as(token, &url).await.unwrap_err();
            assert!(
                matches!(refusal.downcast_ref(), Some(kube::Error::Api(status)) if status.code == code),
                "{refusal:#}"
            );
        }
    }
    Ok(())
}

/// Takes OTLP over gRPC, and keeps the bytes.
async fn receiver() -> Result<(String, Arc<Mutex<Vec<u8>>>, Task)> {
    let (listener, received) = (
        tokio::net::TcpListener::bind("127.0.0.1:0").await?,
        Arc::<Mutex<Vec<u8>>>::default(),
    );
    let (url, kept) = (format!("http://{}", listener.local_addr()?), received.clone());
    let export = axum::routing::post(async move |body: Bytes| {
        kept.lock().extend(body);
        (
            [("content-type", "application/grpc"), ("grpc-status", "0")],
            [0_u8; 5],
        )
    });
    let routes = axum::Router::new().route(
        "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        export,
    );
    Ok((
        url,
        received,
        Task::new(tokio::spawn(async {
            axum::serve(listener, routes).await.unwrap()
        })),
    ))
}

async fn until_exported(url: &str, lines: &[&str]) -> Result<String> {
    eventually(|| async {
        let text = network::get(url).await?;
        lines.iter().try_for_each(|line| {
            text.lines()
                .find(|other| other == line)
                .map(drop)
                .with_context(|| format!("no {line} in {text}"))
        })?;
        Ok(text)
    })
    .await
}

/// Without their values.
fn series_naming<'a>(text: &'a str, name: &str) -> BTreeSet<&'a str> {
    let lines = text.lines().filter(|line| line.contains(name));
    lines.filter_map(|line| line.split(' ').next()).collect()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("capkv_"))
        .collect()
}

async fn both_controllers_tell_what_they_do_and_nothing_else() -> Result<()> {
    let (plane, (collector, spans, _receiver)) = (unattended().await?, receiver().await?);
    let tenant = Tenant::start_in(plane).await?;
    let (api, ports) = (&tenant.infra, [next_port(), next_port()]);
    let traced = [("OTEL_EXPORTER_OTLP_ENDPOINT", collector.as_str())];
    let arguments = format!(
        "--namespace={} --diagnostics-address=:{} --insecure-diagnostics",
        api.namespace, ports[0]
    );
    let mut provider = provider_with(plane, &arguments, &traced).await?;
    let arguments = format!(
        "--secure-port={} --insecure-diagnostics --leader-elect-retry-period=300ms",
        ports[1]
    );
    let mut ccm = tenant.ccm_with("", &arguments, &traced)?;
    let (of_provider, of_ccm) = (
        format!("http://127.0.0.1:{}/metrics", ports[0]),
        format!("https://127.0.0.1:{}/metrics", ports[1]),
    );

    ready_cluster(api, json!({})).await?;
    api.create_secret(
        "c-kubeconfig",
        "value",
        tenant.plane.kubeconfig_text(ADMIN_TOKEN, "default", None),
    )
    .await?;
    ready_machine(api, "fine").await?;
    flavors_ccm(plane, api, 0).await?;
    reach(api, "controlPlaneInitialized").await?;
    tenant
        .plane
        .api
        .create(NODE, "fine", json!({ "status": readiness("True") }))
        .await?;
    machine(api, "broken", with_vm(json!({ "template": null }))).await?;
    let (web, mirror) = expose(&tenant, "web", json!({})).await?;
    expose(
        &tenant,
        "pending",
        json!({ "metadata": { "annotations": { MANUAL: "" } } }),
    )
    .await?;
    let of_cluster = format!(r#"cluster_namespace="{}",cluster_name="c""#, api.namespace);
    let per_cluster = [
        format!("capkv_cluster_ccm_available{{{of_cluster}}}"),
        format!(r#"capkv_cluster_machines{{{of_cluster},state="not_ready"}}"#),
        format!(r#"capkv_cluster_machines{{{of_cluster},state="ready"}}"#),
        format!(r#"capkv_cluster_problem_start_time_seconds{{{of_cluster},problem="MachineNotReady"}}"#),
    ];
    eventually(async || {
        let text = network::get(&of_provider).await?;
        let named = series_naming(&text, &api.namespace);
        ensure!(named.iter().eq(&per_cluster), "{named:?}");
        Ok(())
    })
    .await?;
    let exported = until_exported(
        &of_provider,
        &[
            r#"capkv_machines{state="ready",reason="Ready"} 1"#,
            r#"capkv_machines{state="failing",reason="InvalidVMTemplate"} 1"#,
            r#"capkv_machine_provision_duration_seconds_count{role="worker"} 1"#,
            r#"capkv_clusters{cluster="tenant",state="reachable"} 1"#,
            r#"capkv_queue_depth{kind="KubevirtMachine"} 0"#,
        ],
    )
    .await?
        + &until_exported(
            &of_ccm,
            &[
                r#"capkv_mirrors{state="pending"} 1"#,
                r#"capkv_mirrors{state="ready"} 1"#,
                r#"capkv_leases{state="held"} 1"#,
                r#"capkv_api_requests_total{cluster="tenant",verb="list",result="ok"} 2"#,
            ],
        )
        .await?;
    let samples: String = exported
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| [line, "\n"])
        .collect();
    assert!(
        series_naming(&samples, &api.namespace).iter().eq(&per_cluster)
            && !samples.contains("fine")
            && !samples.contains("broken"),
        "a name has become a label"
    );
    for file in [
        "config/monitoring/alerts.yaml",
        "config/monitoring/dashboard.json",
        "docs/telemetry.md",
    ] {
        let text = std::fs::read_to_string(sandbox::repository().join(file))?;
        let named = metric_names(&text);
        let mut known = metric_names(if file.ends_with(".md") {
            &exported
        } else {
            &samples
        });
        // Only a fleet's CCM has it. The test with Prometheus raises an alert from it.
        known.insert("capkv_cluster_pending_services");
        assert!(
            named.len() >= 5 && named.is_subset(&known),
            "{file} names {:?}",
            named.difference(&known)
        );
    }

    // Renewals of the lease are the clock.
    let address = tenant.address_of("fine", "").await?;
    until_backends(&tenant, &mirror, &[&address], node_port(&web)).await?;
    let leases = tenant.plane.api.within("kube-system");
    let lines_after_renewals = async || {
        for _ in 0..5 {
            let before = leases.get(LEASE, "cloud-controller-manager").await?;
            leases
                .until(LEASE, name(&before), |lease| lease["spec"] != before["spec"])
                .await?;
        }
        anyhow::Ok(provider.log() + &ccm.log())
    };
    let log = lines_after_renewals().await?;
    assert_eq!(
        lines_after_renewals().await?,
        log,
        "something is logged while idle"
    );
    assert_eq!(log.matches("Created VirtualMachine").count(), 1);

    api.delete(KV_MACHINE, "broken").await?;
    tenant.plane.api_server.signal(Signal::KILL)?;
    let lost = r#"capkv_clusters{cluster="tenant",state="unreachable"} 1"#;
    until_exported(
        &of_provider,
        &[
            lost,
            r#"capkv_machines{state="failing",reason="InvalidVMTemplate"} 0"#,
        ],
    )
    .await?;
    tokio::try_join!(provider.terminate(), ccm.terminate())?;
    let spans = String::from_utf8_lossy(&spans.lock()).into_owned();
    for words in [
        "capkv-provider",
        "capkv-ccm",
        "reconcile",
        "KubevirtMachine",
        "default/web",
        "/virtualmachines",
    ] {
        assert!(spans.contains(words), "no span has {words}");
    }
    assert!(!spans.contains("hush") && !spans.contains(ADMIN_TOKEN));
    Ok(())
}

async fn a_refused_write_counts_as_an_error() -> Result<()> {
    let plane = unattended().await?;
    let tenant = Tenant::start_in(plane).await?;
    let (api, of_provider, of_ccm) = (&tenant.infra, Metrics::of_provider(), Metrics::of_ccm());
    let _provider = provider(
        plane,
        &format!("--namespace={} {}", api.namespace, of_provider.flags()),
    )
    .await?;
    let _ccm = tenant.ccm("", &of_ccm.flags())?;
    let errors = |kind: &str| format!(r#"capkv_reconciles_total{{kind="{kind}",result="error"}}"#);
    ready_cluster(api, json!({})).await?;
    ready_machine(api, "fine").await?;
    tenant
        .plane
        .api
        .create(NODE, "fine", json!({ "status": readiness("True") }))
        .await?;
    let (web, mirror) = expose(&tenant, "web", json!({})).await?;
    until_backends(
        &tenant,
        &mirror,
        &[&tenant.address_of("fine", "").await?],
        node_port(&web),
    )
    .await?;
    assert_eq!(
        (
            of_provider.sum(&errors("KubevirtMachine")).await?,
            of_ccm.sum(&errors("Service")).await?
        ),
        (0, 0)
    );

    machine(api, "misspelt", with_vm(json!({ "runStrategy": "Sometimes" }))).await?;
    api.until_reason(KV_MACHINE, "misspelt", "VMCreateFailed").await?;
    of_provider
        .until(&errors("KubevirtMachine"), |count| count > 0)
        .await?;

    let mut rules = api.get(ROLE, "ccm").await?["rules"].take();
    for rule in rules.as_array_mut().context("no rules")? {
        if rule["resources"] == json!(["endpointslices"]) {
            rule["verbs"] = json!(["list", "watch"]);
        }
    }
    api.patch(ROLE, "ccm", json!({ "rules": rules })).await?;
    tenant.worker("second").await?;
    tenant.api.until_event("web", "SyncLoadBalancerFailed").await?;
    of_ccm.until(&errors("Service"), |count| count > 0).await
}
